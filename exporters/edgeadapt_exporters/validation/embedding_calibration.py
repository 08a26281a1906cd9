"""Pool the embeddings of the fit's images into group means, and set the threshold on them.

The constants were chosen on the `train` splits of docs/benchmarks.md, and on the room video's
frames before 730.
"""

import math

import numpy as np

from edgeadapt_runtime.monitoring.embedding_reference import EmbeddingReference, sketch_embeddings
from edgeadapt_runtime.monitoring.ridge_subspace import RidgeSubspace
from edgeadapt_runtime.utils.types import Array, Float32Array

# No stored vector is a mean over fewer images than this.
MIN_GROUP_SIZE = 5
_MAX_GROUP_COUNT = 48
# As a fraction of the total variance of the sketches.
_RELATIVE_RIDGE = 0.05
_MIN_RIDGE = 1e-6
# The threshold is this quantile of the held-out residuals, times 1 + _SMALL_SAMPLE_MARGIN / N.
_THRESHOLD_QUANTILE = 0.97
_SMALL_SAMPLE_MARGIN = 0.8
_FOLD_COUNT = 64
# An image is held out with this fraction of the images that is nearest to it. Frames of one video
# have near-duplicates among the references, and a frame from another day does not.
_NEIGHBOR_FRACTION = 0.08


def calibrate_embeddings(
    embeddings: Float32Array, augmented_embeddings: Float32Array
) -> EmbeddingReference | None:
    """Return the reference for `embeddings`, or None if there are too few to pool.

    Args:
        embeddings: Of the in-distribution images, shape (N, D).
        augmented_embeddings: Of augmented support images, shape (M, D). Their median residual is
            the lowest threshold, because a new visitor changes a static scene more than its
            images differ from one another.
    """
    if len(embeddings) < MIN_GROUP_SIZE:
        return None
    sketches = sketch_embeddings(embeddings)
    groups = _assign_groups(sketches)
    ridge = max(_RELATIVE_RIDGE * float(sketches.var(0).sum()), _MIN_RIDGE)
    residuals = []
    for sketch in sketches[:: math.ceil(len(sketches) / _FOLD_COUNT)]:
        held_out_count = 1 + int(_NEIGHBOR_FRACTION * len(sketches))
        retained = np.linalg.norm(sketches - sketch, axis=1).argsort()[held_out_count:]
        subspace = RidgeSubspace(_average_groups(sketches[retained], groups[retained]), ridge)
        residuals.append(subspace.compute_residual(sketch))
    group_means = _average_groups(sketches, groups)
    subspace = RidgeSubspace(group_means, ridge)
    augmented_residuals = list(
        map(subspace.compute_residual, sketch_embeddings(augmented_embeddings))
    )
    margin = 1 + _SMALL_SAMPLE_MARGIN / len(sketches)
    threshold = margin * float(np.quantile(residuals, _THRESHOLD_QUANTILE))
    max_residual = max(threshold, float(np.median(augmented_residuals)))
    return EmbeddingReference(group_means, ridge, max_residual)


def _assign_groups(sketches: Array) -> Array:
    """Return a group index per sketch, by microaggregation.

    The sketch farthest from the mean of the remaining ones forms a group with its nearest
    neighbors. The last group also takes the remainder.
    """
    group_size = max(MIN_GROUP_SIZE, math.ceil(len(sketches) / _MAX_GROUP_COUNT))
    groups = np.zeros(len(sketches), np.int64)
    for group in range(1, len(sketches) // group_size):
        indices = np.flatnonzero(groups == 0)
        remaining = sketches[indices]
        farthest = remaining[np.linalg.norm(remaining - remaining.mean(0), axis=1).argmax()]
        groups[indices[np.linalg.norm(remaining - farthest, axis=1).argsort()[:group_size]]] = group
    return groups


def _average_groups(sketches: Array, groups: Array) -> Array:
    return np.stack([sketches[groups == group].mean(0) for group in np.unique(groups)])
