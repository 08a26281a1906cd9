"""Select the frames to label: greedy facility location, with quotas for states and outliers."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from edgeadapt.active_learning.dominant_states import find_dominant_states
from edgeadapt.active_learning.embeddings import PoolEmbeddings
from edgeadapt.config import SUFFICIENT_SHOTS_PER_CLASS
from edgeadapt.data.duplicates import compute_thumbnails


@dataclass(frozen=True)
class SelectionHyperparameters:
    """Hyperparameters of `select_frames`, chosen on the `train` splits of docs/benchmarks.md.

    Attributes:
        model_feature_weight: Weight of the model's features in a descriptor that also has the
            teacher's, whose weight is 1.
        edge_weight: Weight of the layout of the edges, which a network's pooled features lose.
        brightness_weight: Weight of the mean brightness in a descriptor.
        time_weight: Weight of the capture order in a descriptor.
        density_exponent: A frame's weight is divided by its neighborhood density to this power.
            Frames in dense clusters then count less, which leaves selections for rare classes.
        neighbor_count: A source model's prediction is compared with those of this many frames.
        min_disagreement_weight: Weight of a frame whose prediction all those frames share.
        min_uncertainty_weight: Weight of a frame that a bundle predicts with full confidence.
        out_of_distribution_weight: Weight added to a frame that a bundle flags as unfamiliar.
        max_state_fraction: Limit on the quota of one dominant state, as a part of the selection.
        outlier_distance_ratio: A frame is an outlier if its pixel distance to the selected frames
            exceeds the median distance by this factor.
        max_outlier_fraction: The part of the selection that outliers may fill.
        outlier_spacing: The least distance in capture order between two outliers, as a fraction of
            the mean distance between selected frames. Closer ones are probably one event.
    """

    model_feature_weight: float = 0.5
    edge_weight: float = 0.75
    brightness_weight: float = 0.25
    time_weight: float = 0.15
    density_exponent: float = 0.25
    neighbor_count: int = 10
    min_disagreement_weight: float = 0.3
    min_uncertainty_weight: float = 0.05
    out_of_distribution_weight: float = 0.5
    max_state_fraction: float = 0.15
    outlier_distance_ratio: float = 2.0
    max_outlier_fraction: float = 0.2
    outlier_spacing: float = 1.0


HYPERPARAMETERS = SelectionHyperparameters()


def select_frames(
    embeddings: PoolEmbeddings, preselected_count: int, count: int, screen_times: Tensor
) -> tuple[list[int], Tensor]:
    """Select representative frames by greedy facility location.

    Each step adds the frame that most increases the total similarity between every frame and its
    most similar selected frame. The selected frames are therefore typical, and no cluster is left
    uncovered. One frame covers a state that never changes, but training needs several, so the last
    steps fill a quota for each dominant state. Those before them prefer pixel-level outliers.

    Args:
        embeddings: The embeddings of N frames.
        preselected_count: The number of leading frames that earlier runs selected. They count as
            covered, and are not selected again.
        count: The maximum number of frames to select.
        screen_times: The time that each frame stands for, shape (N,).

    Returns:
        The indices of the K selected frames, in order of selection, and their unit-length
        descriptors, float32 with shape (K, D).
    """
    content = _compute_content_descriptors(embeddings)
    frame_count = len(content)
    # File names contain the timestamp, so they sort in capture order.
    paths = embeddings.paths
    ranks = torch.tensor(sorted(range(frame_count), key=lambda index: paths[index].name)).argsort()
    relative_time = HYPERPARAMETERS.time_weight * _encode_as_angle(ranks / frame_count)
    descriptors = F.normalize(torch.cat([content, relative_time], 1))
    similarity = (descriptors @ descriptors.T).clamp(min=0)
    density = similarity.square().sum(0).clamp(min=1e-6)
    uncertainty = _compute_uncertainty_weights(embeddings)
    similarity *= uncertainty / density**HYPERPARAMETERS.density_exponent
    coverage = torch.cat([torch.zeros(1, frame_count), similarity[:preselected_count]]).amax(0)
    quota = min(SUFFICIENT_SHOTS_PER_CLASS, int(HYPERPARAMETERS.max_state_fraction * count))
    states = find_dominant_states(content, screen_times, quota)
    quotas = states.sum(1).clamp(max=quota)
    count = min(count, frame_count - preselected_count)
    spacing = math.floor(HYPERPARAMETERS.outlier_spacing * frame_count / max(count, 1))
    outlier_finder = _PixelOutlierFinder(embeddings.thumbnails, ranks, spacing)
    selected_indices = list(range(preselected_count))
    for remaining_count in range(count, 0, -1):
        deficits = (quotas - states[:, selected_indices].sum(1)).clamp(min=0)
        free_count = remaining_count - int(deficits.sum())
        index = None
        if 0 < free_count <= HYPERPARAMETERS.max_outlier_fraction * count:
            index = outlier_finder.find_outlier(selected_indices)
        if index is None:
            gains = (similarity - coverage).clamp(min=0).sum(1)
            if free_count <= 0:
                gains[~states[deficits.argmax()]] = -1
            gains[selected_indices] = -1
            index = int(gains.argmax())
        coverage = torch.maximum(coverage, similarity[index])
        selected_indices.append(index)
    new_indices = selected_indices[preselected_count:]
    return new_indices, descriptors[new_indices]


def _compute_content_descriptors(embeddings: PoolEmbeddings) -> Tensor:
    """Return unit vectors (N, D) whose dot products compare features, edges and brightness."""
    model_weight = 1.0 if embeddings.teacher is None else HYPERPARAMETERS.model_feature_weight
    components = [
        weight * _center_and_normalize(F.normalize(outputs.features))
        for outputs, weight in ((embeddings.teacher, 1.0), (embeddings.model, model_weight))
        if outputs is not None
    ]
    if not components:
        components.append(_center_and_normalize(compute_thumbnails(embeddings.thumbnails, 16)))
    edges = _center_and_normalize(_compute_edge_histograms(embeddings.thumbnails))
    brightness = compute_thumbnails(embeddings.thumbnails, 1).mean(1) / 255
    components.append(HYPERPARAMETERS.edge_weight * edges)
    components.append(HYPERPARAMETERS.brightness_weight * _encode_as_angle(brightness))
    return F.normalize(torch.cat(components, 1))


def _compute_edge_histograms(thumbnails: Tensor) -> Tensor:
    """Return the gradient strength in four directions on a 6 x 6 grid, as unit vectors (N, 144)."""
    gray = compute_thumbnails(thumbnails, 32).view(-1, 3, 32, 32).mean(1, keepdim=True)
    dx = gray.diff(dim=3)[:, :, 1:]
    dy = gray.diff(dim=2)[:, :, :, 1:]
    gradients = torch.cat([dx, dy, (dx + dy) / 2**0.5, (dx - dy) / 2**0.5], 1)
    return F.normalize(F.adaptive_avg_pool2d(gradients.abs(), 6).sqrt().flatten(1))


def _center_and_normalize(features: Tensor) -> Tensor:
    return F.normalize(features - features.mean(0))


def _encode_as_angle(values: Tensor) -> Tensor:
    """Map values (N,) in [0, 1] to points (N, 2) on the unit half circle."""
    angles = torch.pi * values
    return torch.stack([angles.cos(), angles.sin()], 1)


def _compute_uncertainty_weights(embeddings: PoolEmbeddings) -> Tensor:
    """Weight each frame by how likely the user's model is to be wrong on it.

    For a bundle, that follows from its top-2 margin and its out-of-distribution flag. A model that
    has not been adapted is often confidently wrong, so its prediction is instead compared with
    those of the frames that the teacher finds most similar.
    """
    outputs = embeddings.model
    if outputs is None or outputs.scores is None:
        return torch.ones(1)
    if outputs.unfamiliar is None:
        if embeddings.teacher is None:
            return torch.ones(1)
        features = _center_and_normalize(F.normalize(embeddings.teacher.features))
        neighbor_count = min(HYPERPARAMETERS.neighbor_count, len(features))
        neighbors = (features @ features.T).topk(neighbor_count).indices
        agreement = (outputs.scores * outputs.scores[neighbors].mean(1)).sum(1)
        return HYPERPARAMETERS.min_disagreement_weight + 1 - agreement
    top_scores, second_scores = outputs.scores.topk(2).values.T
    margins = top_scores - second_scores
    return (
        HYPERPARAMETERS.min_uncertainty_weight
        + (1 - margins).square()
        + HYPERPARAMETERS.out_of_distribution_weight * outputs.unfamiliar
    )


class _PixelOutlierFinder:
    """Finds outliers by the L-infinity distance between brightness-normalized thumbnails.

    A small defect on a static background barely changes a network's features, but has a large
    distance in this metric.

    Args:
        thumbnails: uint8, shape (N, H, W, 3).
        ranks: Each frame's index in capture order, shape (N,).
        spacing: The least difference between the ranks of two outliers.
    """

    def __init__(self, thumbnails: Tensor, ranks: Tensor, spacing: int) -> None:
        self._ranks = ranks
        self._spacing = spacing
        self._is_eligible = torch.ones(len(ranks), dtype=torch.bool)
        pixels = thumbnails.flatten(1).float()
        self._pixels = pixels / pixels.mean(1, keepdim=True).clamp(min=1)
        self._min_distances = torch.full((len(pixels),), torch.inf)
        self._compared_count = 0

    def find_outlier(self, selected_indices: list[int]) -> int | None:
        """Return the index of the frame farthest from the selection, if it is an outlier.

        `selected_indices` must extend the list of the previous call.
        """
        for index in selected_indices[self._compared_count :]:
            distances = (self._pixels - self._pixels[index]).abs().amax(1)
            self._min_distances = self._min_distances.minimum(distances)
        self._compared_count = len(selected_indices)
        nonzero_distances = self._min_distances[self._min_distances > 0]
        if not len(nonzero_distances):
            return None
        threshold = HYPERPARAMETERS.outlier_distance_ratio * nonzero_distances.median()
        distance, outlier_index = (self._min_distances * self._is_eligible).max(0)
        if distance <= threshold:
            return None
        self._is_eligible &= (self._ranks - self._ranks[outlier_index]).abs() >= self._spacing
        return int(outlier_index)
