"""Stratified group splits of the support set, with each scene kept in one fold."""

import torch
from torch import Tensor


def assign_folds(targets: Tensor, group_ids: Tensor, fold_count: int) -> Tensor:
    """Spread each class's groups evenly over the folds.

    Args:
        targets: Class indices, shape (N,).
        group_ids: The group of each image, shape (N,). A group may have several classes.
        fold_count: The number of folds. Some stay empty if there are fewer groups.

    Returns:
        The fold of each image, shape (N,).
    """
    fold_indices = torch.zeros_like(targets)
    fold_sizes = [0] * fold_count
    class_sizes = torch.zeros(fold_count, len(targets.bincount()), dtype=torch.long)
    assigned_groups = set()
    for target in targets.unique():
        class_groups, sizes = group_ids[targets == target].unique(return_counts=True)
        for group in class_groups[sizes.argsort(descending=True, stable=True)].tolist():
            if group in assigned_groups:
                continue
            assigned_groups.add(group)
            is_member = group_ids == group
            classes, counts = targets[is_member].unique(return_counts=True)
            # How much of the group's classes each fold already has. A rare class weighs more.
            loads = (class_sizes[:, classes] / targets.bincount()[classes].square() * counts).sum(1)
            fold = min(zip(loads.tolist(), fold_sizes, range(fold_count), strict=True))[2]
            fold_indices[is_member] = fold
            class_sizes[fold, classes] += counts
            fold_sizes[fold] += int(counts.sum())
    return fold_indices


def create_holdout_groups(targets: Tensor, scene_ids: Tensor, source_class_count: int) -> Tensor:
    """Return the groups that are held out together, shape (N,), or -1 for an image that never is.

    Each scene is a group. A class that the source model lacks must stay in the training data, so
    its only scene is split into images, and its only image is not held out. Neither is a group
    that has all the images, such as the boxes of a single frame.

    Args:
        targets: Class indices, shape (N,).
        scene_ids: Non-negative scene ids, shape (N,).
        source_class_count: Classes with a lower index are known to the source model.
    """
    is_new = targets >= source_class_count
    class_sizes = targets.bincount()[targets]
    pairs = torch.stack([targets, scene_ids], 1)
    _, pair_indices, pair_sizes = pairs.unique(dim=0, return_inverse=True, return_counts=True)
    is_only_scene = pair_sizes[pair_indices] == class_sizes
    single_ids = scene_ids.max() + 1 + torch.arange(len(targets))
    group_ids = torch.where(is_new & is_only_scene, single_ids, scene_ids)
    if len(group_ids.unique()) == 1 < len(targets.unique()):
        return torch.full_like(group_ids, -1)
    return group_ids.masked_fill(is_new & (class_sizes == 1), -1)
