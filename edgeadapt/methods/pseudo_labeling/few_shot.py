"""Pseudo-label unlabeled frames with an ensemble of the source model and the teacher."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from edgeadapt.engine.inference import ModelOutputs
from edgeadapt.methods.label_propagation import center_features
from edgeadapt.methods.linear_models import solve_ridge_regression
from edgeadapt.methods.losses import limit_class_weights
from edgeadapt.methods.residual_head import compute_source_logit_scale


@dataclass(frozen=True)
class FewShotHyperparameters:
    """Hyperparameters of the pseudo-labeler, chosen on the `train` splits of docs/benchmarks.md.

    Attributes:
        model_feature_weight: Weight of the source model's features; the teacher's have weight 1.
        prior_weight: Weight of the source model's probabilities in the prior. The rest is uniform.
        l2_penalty: Regularization of the kernel ridge regression on the prior's residuals.
        logit_scale: Factor that turns the prior plus the regression into logits.
        iteration_count: Rounds of refitting on the support set and the frames' pseudo-labels.
        frame_weight_per_class: The frames of one class together weigh at most as much as this many
            support images, however common the class is.
        outlier_similarity_ratio: A frame's inlier weight is 0 up to this ratio between its highest
            similarity to a support image and the typical similarity between classes.
        inlier_similarity_ratio: The weight is 1 from this ratio on.
        min_between_class_similarity: Lower bound on the denominator of that ratio.
    """

    model_feature_weight: float = 0.4
    prior_weight: float = 0.45
    l2_penalty: float = 0.5
    logit_scale: float = 10.0
    iteration_count: int = 2
    frame_weight_per_class: float = 8.0
    outlier_similarity_ratio: float = 0.6
    inlier_similarity_ratio: float = 0.9
    min_between_class_similarity: float = 0.25


HYPERPARAMETERS = FewShotHyperparameters()


class PseudoLabeler:
    """A ridge regression on both networks' features, which corrects the source's probabilities.

    Args:
        model_outputs: The source model's CPU outputs for S support images followed by F frames.
            The logits cover the source's classes, and are None for a backbone.
        teacher_outputs: The teacher's features of the same images, or None without a teacher.
        support_targets: Class indices, shape (S,).
        class_count: Number of classes, including new ones.

    Attributes:
        inlier_weights: Shape (F,). 0 for a frame that appears to be of none of the classes.
    """

    def __init__(
        self,
        model_outputs: ModelOutputs,
        teacher_outputs: ModelOutputs | None,
        support_targets: Tensor,
        class_count: int,
    ) -> None:
        support_count = len(support_targets)
        self._one_hot = F.one_hot(support_targets, class_count).float()
        embeddings = center_features(model_outputs.features, support_count)
        if teacher_outputs is not None:
            teacher_embeddings = center_features(teacher_outputs.features, support_count)
            model_embeddings = HYPERPARAMETERS.model_feature_weight * embeddings
            embeddings = F.normalize(torch.cat([teacher_embeddings, model_embeddings], 1))
        self._kernel = embeddings @ embeddings.T
        self._prior = torch.full((len(embeddings), class_count), 1 / class_count)
        if (logits := model_outputs.logits) is not None:
            probabilities = (compute_source_logit_scale(logits[:support_count]) * logits).softmax(1)
            source_count = logits.shape[1]
            deviations = probabilities - 1 / source_count
            self._prior[:, :source_count] += HYPERPARAMETERS.prior_weight * deviations
        features = (teacher_outputs or model_outputs).features
        self.inlier_weights = _compute_inlier_weights(features, support_targets)

    def predict(self, support_mask: Tensor, frame_mask: Tensor) -> Tensor:
        """Self-train on some of the images, and return the logits of all, shape (S + F, C).

        Args:
            support_mask: Shape (S,). The support images whose labels may be used.
            frame_mask: Shape (F,). The frames to self-train on.
        """
        support_count = len(support_mask)
        targets = torch.cat([self._one_hot, self._prior[support_count:]])
        class_sizes = support_mask.float() @ self._one_hot
        # Classes with many support images must not outweigh the others.
        median_size = class_sizes[class_sizes > 0].quantile(0.5) if support_mask.any() else 1
        support_weights = (median_size / (self._one_hot @ class_sizes).clamp(min=1)).clamp(max=1)
        weights = F.pad(support_mask * support_weights, (0, len(frame_mask)))
        logits = self._fit_and_predict(targets, weights)
        for _ in range(HYPERPARAMETERS.iteration_count):
            probabilities = logits[support_count:].softmax(1)
            confidence = probabilities.amax(1) * self.inlier_weights * frame_mask
            targets[support_count:] = probabilities
            weights[support_count:] = limit_class_weights(
                confidence, probabilities, HYPERPARAMETERS.frame_weight_per_class
            )
            logits = self._fit_and_predict(targets, weights)
        return logits

    def _fit_and_predict(self, targets: Tensor, weights: Tensor) -> Tensor:
        is_used = weights > 0
        sqrt_weights = weights[is_used, None].sqrt()
        kernel = self._kernel[:, is_used] * sqrt_weights.T
        residuals = sqrt_weights * (targets - self._prior)[is_used]
        gram = sqrt_weights * kernel[is_used]
        coefficients = solve_ridge_regression(gram, residuals, HYPERPARAMETERS.l2_penalty)
        return HYPERPARAMETERS.logit_scale * (self._prior + kernel @ coefficients)


def _compute_inlier_weights(features: Tensor, support_targets: Tensor) -> Tensor:
    """Score the frames, which follow the support images in `features`, from 0 to 1.

    An out-of-distribution frame gets 0: it is far less similar to every support image than support
    images of different classes are to each other.
    """
    support_count = len(support_targets)
    embeddings = F.normalize(features)
    similarity = embeddings @ embeddings[:support_count].T
    is_same_class = support_targets[:, None] == support_targets
    between_classes = similarity[:support_count].masked_fill(is_same_class, -1).amax(1)
    reference = between_classes.median().clamp(min=HYPERPARAMETERS.min_between_class_similarity)
    ratio = similarity[support_count:].amax(1) / reference
    lower = HYPERPARAMETERS.outlier_similarity_ratio
    upper = HYPERPARAMETERS.inlier_similarity_ratio
    return ((ratio - lower) / (upper - lower)).clamp(0, 1)
