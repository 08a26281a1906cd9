"""Out-of-distribution and drift detection for a bundle of format 2, which is only ever read.

Its `statistics` output is the channel means of up to three layers, followed by the embedding, and
it stores that vector for each reference image. A frame is out of distribution if its vector is far
from their span, and drift is a similar test on the mean over a window.
"""

from __future__ import annotations

import base64
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgeadapt_runtime.monitoring.appearance import Appearance
from edgeadapt_runtime.monitoring.appearance_reference import CauseScore, score_blank_frames
from edgeadapt_runtime.monitoring.reference_statistics import Observation
from edgeadapt_runtime.monitoring.ridge_subspace import RidgeSubspace
from edgeadapt_runtime.utils.types import Array, Float32Array

_RIDGE = 0.3
# Scales the illumination directions, so that the ridge penalty barely restricts their use.
_ILLUMINATION_WEIGHT = 10.0
# Fraction of the layer's mean variance added to each channel's variance before standardization,
# so that low-variance channels do not dominate the residual.
_VARIANCE_SHRINKAGE = 0.3
# The floor on the standard deviation, relative to the magnitude of the values. Images of a static
# scene are nearly identical, and without a floor sensor noise would count as an anomaly.
_MIN_RELATIVE_STD = 0.03

# A frame is blank if its contrast is below this fraction of the lowest reference contrast.
_BLANK_CONTRAST_RATIO = 0.5
# In gray levels. If an empty scene itself has little contrast, this much difference is noise.
_CONTRAST_TOLERANCE = 1.0

# The drift score is the larger of two tests. Their thresholds are the smallest shifts that are
# worth acting on, in units of one image's squared residual.
#
# The extended test adds the directions in which the window itself varies to the reference
# subspace. It samples at most _MAX_WINDOW_DIRECTIONS, which in total have the weight of
# _WINDOW_DIRECTIONS_WEIGHT reference images.
_EXTENDED_RIDGE = 0.05
_EXTENDED_THRESHOLD = 0.06
_MAX_WINDOW_DIRECTIONS = 256
_WINDOW_DIRECTIONS_WEIGHT = 32
# The base test omits those directions, because they hide a shift that only some frames have.
_BASE_RIDGE = 0.3
_BASE_THRESHOLD = 0.6

# The sampling variance of the window mean is multiplied by this and added to both thresholds.
_SAMPLING_VARIANCE_FACTOR = 1.2
# A window with less total variance than this is effectively a single image, which may deviate as
# much as any single image does. The thresholds then rise by up to _SINGLE_IMAGE_VARIANCE.
_STATIC_SCENE_VARIANCE = 0.03
_SINGLE_IMAGE_VARIANCE = 2.5
# Backends quantize a uniform background to different levels, each about equally far from fp32, so
# two backends differ by about this multiple of the variant's quantization shift.
_QUANTIZATION_SHIFT_FACTOR = 1.4


@dataclass(frozen=True, eq=False)
class Format2Reference:
    """The `statistics` output for the reference images, with the thresholds derived from it.

    Attributes:
        statistics: One float32 vector per reference image, shape (N, D).
        layer_widths: The number of channel means for each layer at the start of a vector. The rest
            of the vector is the embedding.
        predictions: The predicted class index of each reference image.
        in_distribution_count: How many images, from the first on, belong to the model's classes.
            The others are unlabeled frames of no class, which only drift detection uses.
        min_contrast: The lowest contrast of a support image.
        illumination_directions: How the statistics at intermediate brightness deviate from a linear
            interpolation between the darkest and the brightest images. float32, shape (K, D).
        residual_thresholds: The residuals of the embedding and of the layer means above which a
            frame is out of distribution.
        quantization_shift: The distance by which reduced precision moved the mean of the
            standardized layer means. It is 0 for fp32.
    """

    statistics: Float32Array
    layer_widths: tuple[int, ...]
    predictions: tuple[int, ...]
    in_distribution_count: int
    min_contrast: float
    illumination_directions: Float32Array
    residual_thresholds: tuple[float, ...]
    quantization_shift: float

    @property
    def vector_length(self) -> int:
        """D, the length of one image's `statistics` output."""
        return self.statistics.shape[1]

    @property
    def embedding_offset(self) -> int:
        """The index at which the embedding starts in the `statistics` output."""
        return sum(self.layer_widths)

    @property
    def weighted_illumination_directions(self) -> Array:
        """`illumination_directions`, scaled for a `RidgeSubspace` of standardized layer means."""
        return _ILLUMINATION_WEIGHT * self.standardize_layer_means(self.illumination_directions)

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Format2Reference:
        """Parse the `expected` object of the model metadata."""
        return cls(
            statistics=_decode_matrix(document["rows"]),
            layer_widths=tuple(document["widths"]),
            predictions=tuple(document["answers"]),
            in_distribution_count=document["familiar"],
            min_contrast=document["least_contrast"],
            illumination_directions=_decode_matrix(document["dusk"]),
            residual_thresholds=tuple(document["limits"]),
            quantization_shift=document.get("rounding", 0.0),
        )

    def compute_drift_scores(self, window: Sequence[Observation]) -> list[CauseScore]:
        """Return the score of each test. Of those above 1, the first explains the others."""
        appearances = [item.appearance for item in window]
        statistics = np.stack([item.statistics for item in window])
        predictions = np.array([item.class_index for item in window])
        return [
            score_blank_frames(appearances, list(map(self.is_blank, appearances))),
            ("changed", _compute_drift_score(self, statistics, predictions)),
        ]

    def is_out_of_distribution(self, statistics: Float32Array, appearance: Appearance) -> bool:
        """Return whether a frame is blank, or its `statistics` output is unlike the reference."""
        if self.is_blank(appearance):
            return True
        vectors = self._standardize_embeddings(statistics), self.standardize_layer_means(statistics)
        return any(
            subspace.compute_residual(vector) > threshold
            for subspace, vector, threshold in zip(
                self._subspaces, vectors, self.residual_thresholds, strict=True
            )
        )

    def standardize_layer_means(self, statistics: Float32Array) -> Array:
        """Extract the layer means and scale them.

        Each layer gets equal weight, and a reference image lies at a distance of about 1 from the
        mean of all of them.

        Args:
            statistics: float32, shape (..., D).

        Returns:
            float64, shape (..., sum(layer_widths)), or (..., D) if there are no layers.
        """
        return statistics[..., : len(self._layer_scales)] / self._layer_scales

    def is_blank(self, appearance: Appearance) -> bool:
        """Return whether the frame has almost no contrast."""
        return appearance.contrast + _CONTRAST_TOLERANCE < _BLANK_CONTRAST_RATIO * self.min_contrast

    def extract_embeddings(self, statistics: Float32Array) -> Float32Array:
        """Return the columns of the `statistics` output that follow the layer means."""
        return statistics[..., self.embedding_offset :]

    def _standardize_embeddings(self, statistics: Float32Array) -> Array:
        return self._extract_unit_embeddings(statistics) / self._embedding_scale

    def _extract_unit_embeddings(self, statistics: Float32Array) -> Array:
        embeddings = self.extract_embeddings(statistics)
        return embeddings / (np.linalg.norm(embeddings, axis=-1, keepdims=True) + 1e-12)

    @property
    def _in_distribution_statistics(self) -> Float32Array:
        return self.statistics[: self.in_distribution_count]

    @functools.cached_property
    def _embedding_scale(self) -> float:
        embeddings = self._extract_unit_embeddings(self._in_distribution_statistics)
        return max(float(embeddings.var(0).sum()) ** 0.5, _MIN_RELATIVE_STD)

    @functools.cached_property
    def _layer_scales(self) -> Array:
        # A model without feature maps has no layer means, so its embedding serves as one layer.
        layer_count = len(self.layer_widths) or 1
        layers = np.split(self.statistics, np.cumsum(self.layer_widths), 1)[:layer_count]
        scales = []
        for layer in layers:
            min_variance = _MIN_RELATIVE_STD**2 * np.square(layer, dtype=np.float64).mean() + 1e-20
            variance = np.maximum(layer.var(0, dtype=np.float64), min_variance)
            regularized = variance + _VARIANCE_SHRINKAGE * variance.mean()
            scales.append(np.sqrt(regularized * (variance / regularized).sum() * layer_count))
        return np.concatenate(scales)

    @functools.cached_property
    def _subspaces(self) -> tuple[RidgeSubspace, RidgeSubspace]:
        statistics = self._in_distribution_statistics
        layer_means = self.standardize_layer_means(statistics)
        return (
            RidgeSubspace(self._standardize_embeddings(statistics), _RIDGE),
            RidgeSubspace(layer_means, _RIDGE, self.weighted_illumination_directions),
        )


def _compute_drift_score(
    reference: Format2Reference, statistics: Float32Array, predictions: Array
) -> float:
    """Return the residual of the window's mean as a multiple of its threshold.

    Args:
        reference: The model's reference statistics.
        statistics: The window's `statistics` outputs, float32, shape (N, D).
        predictions: The window's predicted class indices, shape (N,).
    """
    reference_means = reference.standardize_layer_means(reference.statistics)
    frame_means = reference.standardize_layer_means(statistics)
    window_mean = frame_means.mean(0)
    distances = np.linalg.norm(reference_means - window_mean, axis=1)
    nearest_indices = distances.argsort()[: max(len(reference_means) // 3, 1)]
    sampling_variance = _estimate_sampling_variance(reference, frame_means, predictions)
    quantization_variance = (_QUANTIZATION_SHIFT_FACTOR * reference.quantization_shift) ** 2

    def compute_test_score(subspace: RidgeSubspace, threshold: float) -> float:
        squared_shift = max(subspace.compute_residual(window_mean) ** 2 - quantization_variance, 0)
        residual_scale = _compute_residual_scale(subspace.leave_one_out_residuals, nearest_indices)
        return (squared_shift / (threshold + sampling_variance)) ** 0.5 / residual_scale

    illumination_directions = reference.weighted_illumination_directions
    sampled_means = np.random.default_rng(0).permutation(frame_means)[:_MAX_WINDOW_DIRECTIONS]
    direction_scale = (_WINDOW_DIRECTIONS_WEIGHT / len(sampled_means)) ** 0.5
    window_directions = (sampled_means - window_mean) * direction_scale
    extended_directions = np.concatenate([illumination_directions, window_directions])
    extended_subspace = RidgeSubspace(reference_means, _EXTENDED_RIDGE, extended_directions)
    base_subspace = RidgeSubspace(reference_means, _BASE_RIDGE, illumination_directions)
    return max(
        compute_test_score(extended_subspace, _EXTENDED_THRESHOLD),
        compute_test_score(base_subspace, _BASE_THRESHOLD),
    )


def _estimate_sampling_variance(
    reference: Format2Reference, frame_means: Array, predictions: Array
) -> float:
    """Return the squared shift that a window can show by chance, without any drift."""
    frame_count = len(predictions)
    classes, class_counts = np.unique(predictions, return_counts=True)
    # A class mean is only as precise as its reference image count allows, at any window size.
    reference_counts = np.equal.outer(classes, reference.predictions).sum(1)
    reference_counts = reference_counts.clip(min(5, len(reference.statistics) / 2))
    reference_variance = float((np.square(class_counts / frame_count) / reference_counts).sum())
    variance = _SAMPLING_VARIANCE_FACTOR * (reference_variance + 1 / frame_count)
    static_weight = max(0.0, 1 - float(frame_means.var(0).sum()) / _STATIC_SCENE_VARIANCE)
    return variance + _SINGLE_IMAGE_VARIANCE * static_weight


def _compute_residual_scale(residuals: Array, nearest_indices: Array) -> float:
    """Return the RMS residual of the nearest reference images or of all, whichever is larger.

    Daytime images vary more than nighttime images, so the local scale can exceed the global one.
    """
    squared_residuals = np.square(residuals)
    return float(max(squared_residuals[nearest_indices].mean(), squared_residuals.mean())) ** 0.5


def _decode_matrix(rows: list[str]) -> Float32Array:
    return np.stack([np.frombuffer(base64.b64decode(row), "<f4") for row in rows])
