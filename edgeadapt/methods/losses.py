"""Per-sample classification losses for LCCS, fine-tuning and the baselines."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edgeadapt.methods.centroids import (
    COSINE_LOGIT_SCALE,
    create_leave_one_out_similarity,
    has_other_class_member,
)

LABEL_SMOOTHING = 0.1

# Maps a batch's features, shape (B, D), and its indices in the support set to losses, shape (B,).
Criterion = Callable[[Tensor, Tensor], Tensor]
# Builds a criterion from the support set's current features, shape (N, D), and its targets.
CriterionFactory = Callable[[Tensor, Tensor], Criterion]


def compute_class_balanced_weights(targets: Tensor) -> Tensor:
    """Return sample weights with mean 1, shape (N,), that give every class the same total."""
    weights = 1 / targets.bincount()[targets]
    return weights / weights.mean()


def limit_class_weights(weights: Tensor, probabilities: Tensor, max_total: float) -> Tensor:
    """Scale `weights` down so that each predicted class has a total of at most `max_total`."""
    classes = probabilities.argmax(1)
    return weights * max_total / classes.bincount(weights).clamp(min=max_total)[classes]


def create_head_criterion(
    head: nn.Module, present_classes: Tensor, features: Tensor, targets: Tensor
) -> Criterion:
    """Build the cross-entropy of `head`, restricted to the classes in the support set.

    The restriction keeps training from suppressing classes that have no support images.

    Args:
        head: Maps features to logits.
        present_classes: Sorted indices of the classes in `targets`.
        features: Support features, shape (N, D). Only their device is used.
        targets: Class indices, shape (N,).
    """
    present_classes = present_classes.to(features.device)
    compact_targets = torch.searchsorted(present_classes, targets)

    def compute_losses(batch_features: Tensor, indices: Tensor) -> Tensor:
        logits = head(batch_features)[:, present_classes]
        return F.cross_entropy(logits, compact_targets[indices], reduction="none")

    return compute_losses


def create_centroid_criterion(features: Tensor, targets: Tensor) -> Criterion:
    """Build the leave-one-out cross-entropy of a nearest-centroid classifier.

    It needs no head, so it also serves classes that the source model lacks. A sample that is alone
    in its class cannot be left out, and has zero loss.

    Args:
        features: Support features that define the centroids, shape (N, D).
        targets: Class indices, shape (N,).
    """
    compact_targets = targets.unique(return_inverse=True)[1]
    is_evaluated = has_other_class_member(compact_targets)
    compute_similarities = create_leave_one_out_similarity(features, compact_targets)

    def compute_losses(batch_features: Tensor, indices: Tensor) -> Tensor:
        logits = COSINE_LOGIT_SCALE * compute_similarities(batch_features, indices)
        losses = F.cross_entropy(logits, compact_targets[indices], reduction="none")
        return losses * is_evaluated[indices]

    return compute_losses
