"""Generate pseudo-labels for a target domain without labels, from predictions and clustering."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from edgeadapt.engine.inference import ModelOutputs
from edgeadapt.methods.label_propagation import build_propagation_matrix, center_features

# Maps indices of target images to a model's CPU features and logits for them.
Predictor = Callable[[Tensor], ModelOutputs]


@dataclass(frozen=True)
class UnsupervisedHyperparameters:
    """Hyperparameters of the pseudo-labeler of `train --target`.

    They were chosen on Office-31 webcam to Amazon and on the `train` splits of PACS and parking
    (docs/papers.md).

    Attributes:
        inverse_temperature: Sharpens the ensemble's logits before propagation.
        iteration_count: Rounds of centroid refinement followed by label propagation.
        centroid_logit_scale: Inverse temperature of the similarities to the centroids.
        prior_weight: Weight of the ensemble's log-probabilities in each round.
        teacher_weight: Weight of a fully reliable teacher in the ensemble; the model's is 1.
        label_shift_threshold: Predictions show label shift once one class has gained this fraction
            of the probability that the source distribution gives to the other classes.
        min_sample_count: Minimum images per update. Fewer would have too few neighbors.
        max_chunk_size: Maximum images per graph, whose cost is cubic in their number.
        consistency_neighbor_count: Nearest neighbors in the comparison of teacher and model.
        min_quality_margin: Lead that the teacher needs when both make the same predictions.
    """

    inverse_temperature: float = 2.0
    iteration_count: int = 2
    centroid_logit_scale: float = 10.0
    prior_weight: float = 0.5
    teacher_weight: float = 2.0
    label_shift_threshold: float = 0.2
    min_sample_count: int = 512
    max_chunk_size: int = 2048
    consistency_neighbor_count: int = 6
    min_quality_margin: float = 0.12


HYPERPARAMETERS = UnsupervisedHyperparameters()


class TargetPseudoLabels:
    """The current pseudo-label of each of N target images.

    Attributes:
        predictions: Class indices, shape (N,).
        confidence: Probability of each pseudo-label, shape (N,). 0 until it has been generated.
        class_weights: Importance weights, shape (class_count,): the estimated target class
            distribution divided by the source's.
    """

    def __init__(self, target_count: int, source_targets: Tensor) -> None:
        self._source_distribution = source_targets.bincount() / len(source_targets)
        self.predictions = torch.zeros(target_count, dtype=torch.long)
        self.confidence = torch.zeros(target_count)
        self.class_weights = torch.ones_like(self._source_distribution)

    def update(
        self,
        required_indices: Tensor,
        predict_with_model: Predictor,
        predict_with_teacher: Predictor | None = None,
        teacher_reliability: float = 1.0,
    ) -> None:
        """Regenerate pseudo-labels, and re-estimate the target class distribution.

        Args:
            required_indices: Target images to pseudo-label. Random others are added if they are
                fewer than `min_sample_count`.
            predict_with_model: Runs the model that is being trained.
            predict_with_teacher: Runs the teacher, if one is used.
            teacher_reliability: Scales the teacher's weight, from 0 to 1.
        """
        permutation = torch.randperm(len(self.predictions))
        is_required = torch.isin(permutation, required_indices)
        sample_count = max(int(is_required.sum()), HYPERPARAMETERS.min_sample_count)
        indices = torch.cat([permutation[is_required], permutation[~is_required]])[:sample_count]
        teacher_weight = HYPERPARAMETERS.teacher_weight * teacher_reliability
        for chunk in indices.tensor_split(math.ceil(len(indices) / HYPERPARAMETERS.max_chunk_size)):
            ensemble = [(predict_with_model(chunk), 1.0)]
            if predict_with_teacher is not None:
                ensemble.append((predict_with_teacher(chunk), teacher_weight))
            self.confidence[chunk], self.predictions[chunk] = self._refine_predictions(
                ensemble
            ).max(1)
        target_distribution = self._compute_class_distribution(self.predictions[indices])
        self.class_weights = target_distribution.clamp(min=1e-6) / self._source_distribution

    def has_label_shift(self, scores: Tensor) -> bool:
        """Return whether `scores`, shape (N, class_count), overpredict a class vs. the source."""
        excess = self._compute_class_distribution(scores.argmax(1)) - self._source_distribution
        relative_excess = excess / (1 - self._source_distribution)
        return bool(relative_excess.max() > HYPERPARAMETERS.label_shift_threshold)

    def _compute_class_distribution(self, predictions: Tensor) -> Tensor:
        return predictions.bincount(minlength=len(self._source_distribution)) / len(predictions)

    def _refine_predictions(self, ensemble: list[tuple[ModelOutputs, float]]) -> Tensor:
        """Return class probabilities, by alternating label propagation and centroid refinement.

        No class-balance constraint is applied, because a camera may see mostly one class.
        """
        logits = torch.stack([weight * outputs.get_logits() for outputs, weight in ensemble]).sum(0)
        has_label_shift = self.has_label_shift(logits)

        def normalize(features: Tensor) -> Tensor:
            # Centering separates the clusters, but would split a dominant class at the mean.
            if has_label_shift:
                return F.normalize(features)
            return center_features(features, len(features))

        weighted_features = [weight * normalize(outputs.features) for outputs, weight in ensemble]
        embeddings = F.normalize(torch.cat(weighted_features, 1))
        propagation = build_propagation_matrix(embeddings @ embeddings.T)
        log_prior = (HYPERPARAMETERS.inverse_temperature * logits).log_softmax(1)
        probabilities = propagation @ log_prior.exp()
        for _ in range(HYPERPARAMETERS.iteration_count):
            centroids = F.normalize(probabilities.square().T @ embeddings)
            centroid_logits = HYPERPARAMETERS.centroid_logit_scale * embeddings @ centroids.T
            refined_logits = centroid_logits + HYPERPARAMETERS.prior_weight * log_prior
            probabilities = propagation @ refined_logits.softmax(1)
        return probabilities


def exceeds_quality_margin(candidate: ModelOutputs, baseline: ModelOutputs) -> bool:
    """Compare two classifiers on the same images, without labels.

    Each is scored by its mean confidence plus the consistency of its predictions among nearest
    neighbors in the other's feature space.

    Args:
        candidate: One classifier's features and logits.
        baseline: The other's.

    Returns:
        Whether `candidate` leads by a margin. The margin grows with the agreement of the two,
        because the more they agree, the less there is to gain.
    """
    candidate_logits = candidate.get_logits()
    baseline_logits = baseline.get_logits()
    agreement = float((candidate_logits.argmax(1) == baseline_logits.argmax(1)).float().mean())
    margin = HYPERPARAMETERS.min_quality_margin * agreement
    candidate_quality = _estimate_quality(candidate_logits, baseline.features)
    return candidate_quality > _estimate_quality(baseline_logits, candidate.features) + margin


def _estimate_quality(logits: Tensor, reference_features: Tensor) -> float:
    """Return the neighborhood consistency above chance, plus the mean confidence."""
    predictions = logits.argmax(1)
    embeddings = F.normalize(reference_features)
    count_with_self = min(1 + HYPERPARAMETERS.consistency_neighbor_count, len(embeddings))
    neighbors = (embeddings @ embeddings.T).topk(count_with_self).indices[:, 1:]
    chance_consistency = float((predictions.bincount() / len(predictions)).square().sum())
    consistency = float((predictions[neighbors] == predictions[:, None]).float().mean())
    # Not divided by 1 - chance_consistency, which would favor a model that predicts one class.
    return consistency - chance_consistency + float(logits.softmax(1).amax(1).mean())
