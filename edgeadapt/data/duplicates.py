"""Duplicate and near-duplicate detection.

Each use has its own rule, because the cost of a wrong decision differs:

- `has_matching_thumbnail`: skip repeated frames among the unlabeled images.
- `find_copies`: remove support images from the validation set.
- `find_label_conflicts`: report one image that has two labels.
- `group_near_duplicates`, `find_near_duplicates`: keep similar images in one cross-validation fold.
- `DuplicateFrameFilter`: skip repeated full-resolution frames during collection.
- `find_duplicate_files`: remove byte-identical training files from a validation split.

Images are uint8 tensors of shape (N, H, W, 3), and tolerances are in gray levels from 0 to 255.
"""

import hashlib
import math
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from pathlib import Path

import cv2
import torch
from torch import Tensor
from torch.nn import functional as F

from edgeadapt_runtime.image.resize import resize_image
from edgeadapt_runtime.utils.types import Uint8Array

# At an input size of 224, a thumbnail cell is 7 pixels wide: sensor noise and JPEG blocks average
# out, while a small defect remains visible.
_THUMBNAIL_SIDE = 32
THUMBNAIL_LENGTH = 3 * _THUMBNAIL_SIDE**2
# The largest difference in any cell that is attributed to noise or re-encoding.
_DUPLICATE_TOLERANCE = 8
# The same, for re-encoding alone.
_REENCODING_TOLERANCE = 5
# Coarse enough to ignore a few pixels of camera shake.
_COARSE_THUMBNAIL_SIDE = 16
# A duplicate must be within this fraction of the distance to the nearest distinct image.
_MAX_DISTANCE_RATIO = 0.5
# Comparing only every 37th value first rejects nearly all candidates at a fraction of the cost.
_PREFILTER_STRIDE = 37
_CHUNK_SIZE = 64

# For full-resolution frames, a cell is 7 pixels wide, or 15 in a 1080p frame.
_MIN_FRAME_CELL_SIZE = 7
_MAX_FRAME_CELLS_PER_SIDE = 128
_FRAME_DUPLICATE_TOLERANCE = 10
_FRAME_HISTORY_LENGTH = 2000


def compute_thumbnails(images: Tensor, side: int = _THUMBNAIL_SIDE) -> Tensor:
    """Average-pool each image to `side` x `side`. Returns float32, shape (N, 3 * side**2)."""
    chunks = (chunk.permute(0, 3, 1, 2).float() for chunk in images.split(_CHUNK_SIZE))
    return torch.cat([F.adaptive_avg_pool2d(chunk, side).flatten(1) for chunk in chunks])


def has_matching_thumbnail(
    thumbnail: Tensor, others: Tensor, tolerance: float = _DUPLICATE_TOLERANCE
) -> bool:
    """Return whether any of the (N, D) `others` is within `tolerance` of `thumbnail` everywhere."""
    sparse_differences = others[:, ::_PREFILTER_STRIDE] - thumbnail[::_PREFILTER_STRIDE]
    candidates = others[sparse_differences.abs().amax(1) <= tolerance]
    return bool(((candidates - thumbnail).abs().amax(1) <= tolerance).any())


def find_copies(images: Tensor, originals: Tensor) -> Tensor:
    """Find the `images` that are copies of one of the `originals`, even if resized or re-encoded.

    In a static scene all frames nearly match, so a copy must also be much closer to its original
    than the other originals are.

    Returns:
        A boolean mask, shape (len(images),).
    """
    thumbnails = compute_thumbnails(images)
    original_thumbnails = compute_thumbnails(originals)
    distances, nearest_indices = _compute_distances(thumbnails, original_thumbnails).min(1)
    original_distances = _compute_distances(original_thumbnails, original_thumbnails)
    neighbor_distances = original_distances.masked_fill(original_distances == 0, torch.inf).amin(1)
    max_differences = (thumbnails - original_thumbnails[nearest_indices]).abs().amax(1)
    is_much_closer = distances <= _MAX_DISTANCE_RATIO * neighbor_distances[nearest_indices]
    return (max_differences <= _DUPLICATE_TOLERANCE) & is_much_closer


def find_label_conflicts(images: Tensor, targets: Tensor) -> list[tuple[int, int]]:
    """Find images of different classes that differ by no more than re-encoding would cause.

    Returns:
        Pairs of (earlier index, later index), the most similar first.
    """
    thumbnails = compute_thumbnails(images)
    sparse_thumbnails = thumbnails[:, ::_PREFILTER_STRIDE].contiguous()
    pairs = []
    for index in range(1, len(thumbnails)):
        sparse_differences = (sparse_thumbnails[:index] - sparse_thumbnails[index]).abs().amax(1)
        is_close = sparse_differences <= _REENCODING_TOLERANCE
        candidates = (is_close & (targets[:index] != targets[index])).nonzero()[:, 0]
        if len(candidates):
            differences = (thumbnails[candidates] - thumbnails[index]).abs().amax(1)
            difference, nearest = differences.min(0)
            pairs.append((float(difference), int(candidates[nearest]), index))
    return [
        (first_index, second_index)
        for difference, first_index, second_index in sorted(pairs)
        if difference <= _REENCODING_TOLERANCE
    ]


def group_near_duplicates(images: Tensor, targets: Tensor) -> Tensor:
    """Group the near-duplicates within each class into connected components.

    Returns:
        int64 group ids, shape (N,).
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    thumbnails = _compute_centered_thumbnails(images)
    radii = _compute_duplicate_radii(thumbnails, targets)
    edge_chunks = []
    for indices in torch.arange(len(thumbnails)).split(_CHUNK_SIZE):
        distances = _compute_distances(thumbnails[indices], thumbnails)
        is_close = distances <= torch.minimum(radii[indices, None], radii)
        rows, columns = (is_close & (targets[indices, None] == targets)).nonzero().T
        edge_chunks.append(torch.stack([indices[rows], columns]))
    edges = torch.cat(edge_chunks, 1).numpy()
    edge_weights = torch.ones(edges.shape[1]).numpy()
    adjacency = coo_array((edge_weights, tuple(edges)), (len(thumbnails), len(thumbnails)))
    _, group_ids = connected_components(adjacency, directed=False)
    return torch.from_numpy(group_ids).long()


def find_near_duplicates(images: Tensor, support_images: Tensor, support_targets: Tensor) -> Tensor:
    """Find the unlabeled `images` that lie within a support image's near-duplicate radius.

    Returns:
        A boolean matrix, shape (len(images), len(support_images)).
    """
    support_thumbnails = _compute_centered_thumbnails(support_images)
    distances = _compute_distances(_compute_centered_thumbnails(images), support_thumbnails)
    return distances <= _compute_duplicate_radii(support_thumbnails, support_targets)


def _compute_centered_thumbnails(images: Tensor) -> Tensor:
    """Return coarse thumbnails with each image's mean brightness subtracted."""
    thumbnails = compute_thumbnails(images, _COARSE_THUMBNAIL_SIDE)
    return thumbnails - thumbnails.mean(1, keepdim=True)


def _compute_duplicate_radii(thumbnails: Tensor, targets: Tensor) -> Tensor:
    """Return the distance within which another image is a near-duplicate of each thumbnail.

    The radius is relative to the image's own contrast. It is also bounded by the distance to the
    nearest image of another class, because on a fixed background all images are similar.
    """
    other_class_distances = [
        _compute_distances(thumbnails[indices], thumbnails)
        .masked_fill(targets[indices, None] == targets, torch.inf)
        .amin(1)
        for indices in torch.arange(len(thumbnails)).split(_CHUNK_SIZE)
    ]
    channels = thumbnails.view(len(thumbnails), 3, -1)
    contrast = (channels - channels.mean(2, keepdim=True)).flatten(1).norm(dim=1)
    contrast = contrast.clamp(min=_DUPLICATE_TOLERANCE * _COARSE_THUMBNAIL_SIDE)
    return _MAX_DISTANCE_RATIO * torch.minimum(torch.cat(other_class_distances), contrast)


def _compute_distances(first: Tensor, second: Tensor) -> Tensor:
    """Return the pairwise Euclidean distances between two sets of row vectors."""
    # `cdist` uses a matrix product, which in float32 loses small distances to cancellation.
    return torch.cdist(first.double(), second.double()).round(decimals=2).float()


def compute_frame_thumbnail(pixels: Uint8Array) -> Uint8Array:
    """Downscale a uint8 (H, W, 3) frame of any size for `DuplicateFrameFilter`."""
    height, width = pixels.shape[:2]
    cell_size = max(_MIN_FRAME_CELL_SIZE, max(height, width) / _MAX_FRAME_CELLS_PER_SIDE)
    return resize_image(pixels, math.ceil(height / cell_size), math.ceil(width / cell_size))


class DuplicateFrameFilter:
    """Detect repeated frames in a stream, with a bounded history for each frame size."""

    def __init__(self) -> None:
        self._history_by_shape: dict[tuple[int, ...], deque[tuple[int, Uint8Array]]] = defaultdict(
            lambda: deque(maxlen=_FRAME_HISTORY_LENGTH)
        )
        self._view_count = 0

    def identify_view(self, thumbnail: Uint8Array) -> tuple[int, bool]:
        """Match a `compute_frame_thumbnail` result with the earlier ones, and record it if new.

        Returns:
            An id that a frame shares with its duplicates, and whether this frame is the first.
        """
        history = self._history_by_shape[thumbnail.shape]
        for view_id, other in history:
            if cv2.norm(thumbnail, other, cv2.NORM_INF) <= _FRAME_DUPLICATE_TOLERANCE:
                return view_id, False
        self._view_count += 1
        history.appendleft((self._view_count, thumbnail))
        return self._view_count, True


def find_duplicate_files(paths: Sequence[Path], reference_paths: Iterable[Path]) -> set[Path]:
    """Return the `paths` whose bytes equal those of a file in `reference_paths`.

    A reference file is read only if one of the `paths` has the same size.
    """
    sizes = {path.stat().st_size for path in paths}
    reference_digests = {
        _hash_file(path) for path in reference_paths if path.stat().st_size in sizes
    }
    return {path for path in paths if _hash_file(path) in reference_digests}


def _hash_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
