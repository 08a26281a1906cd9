"""Fit classification heads to fixed features: nearest-centroid and linear."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edgeadapt.data.class_mapping import ClassMapping
from edgeadapt.engine.loop import train_with_adam
from edgeadapt.evaluation.classification_metrics import adjust_for_chance
from edgeadapt.methods.calibration import fit_logit_scale, search_logit_scale
from edgeadapt.methods.centroids import (
    compute_leave_one_out_similarities,
    create_leave_one_out_similarity,
    sum_features_by_class,
)
from edgeadapt.methods.linear_models import fit_logistic_regression
from edgeadapt.methods.losses import compute_class_balanced_weights
from edgeadapt.methods.new_classes import MIN_NEW_CLASS_SIMILARITY
from edgeadapt.models.heads import CentroidHead, LinearHead, PartialHead, l2_normalize

# Candidate logit scales of a centroid head. The range is bounded, because on a separable support
# set the loss keeps decreasing as the scale grows.
_CENTROID_SCALES = torch.logspace(1, 1.7, 15)


@dataclass(frozen=True)
class HeadHyperparameters:
    """Hyperparameters of head fitting, chosen on the `train` splits of docs/benchmarks.md.

    Attributes:
        finetuning_steps: Full-batch Adam steps for the "finetuned" head.
        finetuning_learning_rate: Their learning rate.
        novelty_margin: How far below its support images' similarity an image of a new class may
            be. A larger margin lowers the recall of the source classes.
        min_source_skill: Chance-adjusted support accuracy above which fine-tuning starts from the
            source head as it is.
        max_source_scale: Otherwise, the largest factor on the source head's logits.
        initial_l2_penalty: Regularization of the head that fine-tuning starts from. It is strong,
            because a head that already fits the support set leaves the backbone no gradient.
    """

    finetuning_steps: int = 200
    finetuning_learning_rate: float = 1e-3
    novelty_margin: float = 0.02
    min_source_skill: float = 0.25
    max_source_scale: float = 0.6
    initial_l2_penalty: float = 0.4


HYPERPARAMETERS = HeadHyperparameters()


def fit_head(
    head_type: str,
    source_head: nn.Module,
    features: Tensor,
    targets: Tensor,
    class_mapping: ClassMapping,
) -> nn.Module:
    """Fit a head with one output for each of `class_mapping.labels`.

    Args:
        head_type: "centroid" or "finetuned".
        source_head: The source model's head, on the CPU.
        features: CPU features of the support set, shape (N, D).
        targets: Class indices, shape (N,).
        class_mapping: The classes, and which of them the support set has.

    Returns:
        The fitted head. If some classes have no support images, it is wrapped in a `PartialHead`
        that leaves those classes to `source_head`.
    """
    present_classes, compact_targets = targets.unique(return_inverse=True)
    centroid_head = fit_centroid_head(features, compact_targets)
    head: nn.Module = centroid_head
    if head_type == "finetuned":
        if isinstance(source_head, LinearHead) and not class_mapping.new_classes:
            weight = source_head.weight[present_classes]
            bias = source_head.bias[present_classes]
        else:
            weight = centroid_head.centroids / _compute_mean_norm(features)
            bias = weight.new_zeros(len(weight))
        head = _finetune_linear_head(LinearHead(weight, bias), features, compact_targets)
    return complete_head(head, source_head, features, targets, class_mapping)


def complete_head(
    head: nn.Module,
    source_head: nn.Module,
    features: Tensor,
    targets: Tensor,
    class_mapping: ClassMapping,
) -> nn.Module:
    """Extend a head for the classes in `targets` to all classes. See `fit_head` for the rest."""
    if not class_mapping.absent_classes:
        return head
    present_classes, compact_targets = targets.unique(return_inverse=True)
    novelty_head = None
    if class_mapping.new_classes:
        is_new = present_classes >= class_mapping.source_class_count
        novelty_head = _fit_novelty_head(features, compact_targets, is_new)
    return PartialHead(source_head, head, novelty_head, present_classes)


def initialize_linear_head(
    source_head: nn.Module, features: Tensor, targets: Tensor, class_mapping: ClassMapping
) -> LinearHead:
    """Return the linear head that fine-tuning starts from.

    The source head is kept if it is clearly better than chance, because a few support images
    estimate a decision boundary less accurately than the source data did. Otherwise, and for new
    classes, logistic regression starts from a scaled-down copy of it.

    Args:
        source_head: The source model's head, on the CPU.
        features: CPU features of the support set, shape (N, D).
        targets: Class indices, shape (N,).
        class_mapping: The source classes and the new ones.
    """
    source_count = class_mapping.source_class_count
    weight = features.new_zeros(len(class_mapping.labels), features.shape[1])
    bias = features.new_zeros(len(weight))
    if source_count and isinstance(source_head, LinearHead):
        weight[:source_count] = source_head.weight
        bias[:source_count] = source_head.bias
    elif source_count and isinstance(source_head, CentroidHead):
        weight[:source_count] = source_head.centroids / _compute_mean_norm(features)
    # Center the source logits, so that a new class's zero logit equals their mean.
    for parameter in (weight[:source_count], bias[:source_count]):
        parameter -= parameter.mean(0)
    logits = F.linear(features, weight, bias)
    accuracy = float((logits.argmax(1) == targets).float().mean())
    skill = adjust_for_chance(accuracy, chance_score=1 / len(weight))
    if not class_mapping.new_classes and skill > HYPERPARAMETERS.min_source_skill:
        return LinearHead(weight, bias)
    is_source_class = targets < source_count
    max_scale = HYPERPARAMETERS.max_source_scale
    scale = fit_logit_scale(logits[is_source_class], targets[is_source_class], max_scale, 1)
    scale = min(max_scale, scale)
    return fit_logistic_regression(
        LinearHead(scale * weight, scale * bias),
        features,
        targets,
        HYPERPARAMETERS.initial_l2_penalty,
    )


def fit_centroid_head(features: Tensor, targets: Tensor) -> CentroidHead:
    """Fit centroids. The logit scale, which changes no prediction, is set by leave-one-out loss."""
    indices, similarities = compute_leave_one_out_similarities(features, targets)
    scale = _CENTROID_SCALES[len(_CENTROID_SCALES) // 2]
    if len(indices):
        scale = search_logit_scale(similarities, targets[indices], _CENTROID_SCALES)
    return CentroidHead(scale * l2_normalize(sum_features_by_class(features, targets)))


def _finetune_linear_head(head: LinearHead, features: Tensor, targets: Tensor) -> LinearHead:
    """Train `head` in place with class-balanced cross-entropy."""
    sample_weights = compute_class_balanced_weights(targets)

    def compute_losses(indices: Tensor, progress: float) -> Tensor:
        losses = F.cross_entropy(head(features[indices]), targets[indices], reduction="none")
        return losses * sample_weights[indices]

    train_with_adam(
        head.requires_grad_().parameters(),
        compute_losses,
        [torch.arange(len(features))] * HYPERPARAMETERS.finetuning_steps,
        learning_rate=HYPERPARAMETERS.finetuning_learning_rate,
        description="Fine-tuning the head",
        micro_batch_size=len(features),
    )
    return head.requires_grad_(False)


def _fit_novelty_head(features: Tensor, targets: Tensor, is_new_class: Tensor) -> LinearHead:
    """Fit the log-odds of each new class against all source classes.

    They are zero where the cosine similarity to the class's centroid equals its threshold.
    """
    compute_similarities = create_leave_one_out_similarity(features, targets)
    similarities = compute_similarities(features, torch.arange(len(features)))
    thresholds = []
    for class_index in is_new_class.nonzero()[:, 0].tolist():
        positives = similarities[targets == class_index, class_index]
        negatives = similarities[targets != class_index, class_index]
        threshold = MIN_NEW_CLASS_SIMILARITY
        if len(positives) > 1:
            threshold = max(threshold, float(positives.mean()) - HYPERPARAMETERS.novelty_margin)
        if len(negatives):
            threshold = max(threshold, (threshold + float(negatives.mean())) / 2)
        thresholds.append(threshold)
    scale = _CENTROID_SCALES[-1]
    weight = scale * l2_normalize(sum_features_by_class(features, targets)[is_new_class])
    return LinearHead(weight, -scale * torch.tensor(thresholds))


def _compute_mean_norm(features: Tensor) -> Tensor:
    return features.norm(dim=1).mean().clamp(min=1e-6)
