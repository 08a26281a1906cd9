"""Class centroids of L2-normalized features, and leave-one-out cosine similarities to them."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from edgeadapt.models.heads import l2_normalize

# Inverse temperature that turns cosine similarities to centroids into logits.
COSINE_LOGIT_SCALE = 20.0


def sum_features_by_class(features: Tensor, targets: Tensor) -> Tensor:
    """Sum the L2-normalized features of each class, which gives the direction of its centroid.

    Args:
        features: Shape (N, D).
        targets: Class indices, shape (N,).

    Returns:
        Shape (targets.max() + 1, D).
    """
    return F.one_hot(targets).T.to(features.dtype) @ l2_normalize(features)


def has_other_class_member(targets: Tensor) -> Tensor:
    """Return a mask, shape (N,), of the samples whose class has at least one more sample."""
    return targets.bincount()[targets] > 1


def create_leave_one_out_similarity(
    features: Tensor, targets: Tensor
) -> Callable[[Tensor, Tensor], Tensor]:
    """Build a function for the cosine similarity of samples to every class centroid.

    Each sample is excluded from the centroid of its own class.

    Args:
        features: The features that define the centroids, shape (N, D).
        targets: Consecutive class indices from 0, shape (N,).

    Returns:
        A function from the features of some of these samples, shape (B, D), and their indices,
        shape (B,), to similarities, shape (B, class_count).
    """
    class_sums = sum_features_by_class(features, targets)
    centroids = l2_normalize(class_sums)
    leave_one_out_centroids = l2_normalize(class_sums[targets] - l2_normalize(features))

    def compute_similarities(batch_features: Tensor, indices: Tensor) -> Tensor:
        products = l2_normalize(batch_features) * leave_one_out_centroids[indices]
        target_similarities = products.sum(1, keepdim=True)
        is_target = targets[indices, None] == torch.arange(len(centroids), device=centroids.device)
        similarities = l2_normalize(batch_features) @ centroids.T
        return torch.where(is_target, target_similarities, similarities)

    return compute_similarities


def compute_leave_one_out_similarities(features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Evaluate `create_leave_one_out_similarity` on the samples that can be left out.

    Args:
        features: Shape (N, D).
        targets: Consecutive class indices from 0, shape (N,).

    Returns:
        The indices of the samples that are not alone in their class, shape (M,), and their
        similarities to each centroid, shape (M, class_count).
    """
    indices = has_other_class_member(targets).nonzero()[:, 0]
    return indices, create_leave_one_out_similarity(features, targets)(features[indices], indices)


def compute_leave_group_out_logits(features: Tensor, targets: Tensor, group_ids: Tensor) -> Tensor:
    """Classify each sample by the centroids of the samples outside its group.

    Args:
        features: CPU features, shape (N, D).
        targets: Consecutive class indices from 0, shape (N,).
        group_ids: Shape (N,). A group may have several classes.

    Returns:
        Logits, shape (N, class_count). A class with no remaining sample has a logit of 0.
    """
    directions = l2_normalize(features)
    class_sums = sum_features_by_class(features, targets)
    pairs, pair_indices = torch.stack([group_ids, targets], 1).unique(dim=0, return_inverse=True)
    pair_groups, pair_classes = pairs.T
    remaining_sums = class_sums[pair_classes] - sum_features_by_class(features, pair_indices)
    rows, row_pairs = (group_ids[:, None] == pair_groups).nonzero(as_tuple=True)
    own_similarities = (directions[rows] * l2_normalize(remaining_sums)[row_pairs]).sum(1)
    similarities = directions @ l2_normalize(class_sums).T
    return COSINE_LOGIT_SCALE * similarities.index_put(
        (rows, pair_classes[row_pairs]), own_similarities
    )
