"""Compare the appearance of a frame, or of a window of frames, with that of the fit's images.

Neighboring video frames are not independent, so no test here counts frames as evidence. Each has
two tolerances: one for a window as varied as the fit's images, and a wider one for a window that
shows a single picture. The window's own variance interpolates between them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgeadapt_runtime.monitoring.appearance import EDGE_GRID_SIZE, Appearance, rotate_edge_map
from edgeadapt_runtime.utils.types import Array

# A cause of drift, and its measure divided by its threshold.
CauseScore = tuple[str, float]

# A per-frame fault is drift if more than this fraction of a window has it.
_MAX_FAULT_FRACTION = 0.5
# A blank frame below this mean gray level is reported as black, and otherwise as covered.
_MAX_BLACK_LEVEL = 24
# One element's variance is a noisy estimate, so only an almost complete loss of it counts.
_LOST_VARIANCE_EXPONENT = 4
QUARTER_TURN_COUNT = 3
# In cells of the edge map.
_PAN_OFFSETS = (-2, -1, 1, 2)


@dataclass(frozen=True, eq=False)
class ShiftTest:
    """The expected mean of one or more measurements, and how far a window's mean may deviate.

    Attributes:
        expected: Shape (K,), as are the tolerances.
        varied_tolerance: For a window that is as varied as the fit's images.
        static_tolerance: For a window that shows one picture.
    """

    expected: Array
    varied_tolerance: Array
    static_tolerance: Array

    def compute_scores(self, measured: Array | float, homogeneity: Array | float) -> Array:
        """Return the signed deviations of `measured`, as multiples of the tolerance.

        Args:
            measured: The window's means, shape (K,).
            homogeneity: From 0 for a varied window to 1 for a static one.
        """
        varied_term = (1 - homogeneity) * self.varied_tolerance**2
        static_term = homogeneity * self.static_tolerance**2
        return (measured - self.expected) / np.sqrt(varied_term + static_term)

    def to_json(self) -> dict[str, Any]:
        """Return the test's object in the model metadata."""
        return {
            "expected": self.expected.tolist(),
            "varied_tolerance": self.varied_tolerance.tolist(),
            "static_tolerance": self.static_tolerance.tolist(),
        }

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> ShiftTest:
        """Parse the output of `to_json`."""
        return cls(
            expected=np.array(document["expected"]),
            varied_tolerance=np.array(document["varied_tolerance"]),
            static_tolerance=np.array(document["static_tolerance"]),
        )


@dataclass(frozen=True, eq=False)
class AppearanceReference:
    """Aggregates of the `Appearance` of the fit's images, and the thresholds derived from them.

    Attributes:
        edge_map: The mean edge map. A frame's similarity is its inner product with this.
        edge_variance: The total variance of the edge maps.
        descriptor_variances: The variance of each element of the descriptor.
        min_detail: A frame with less detail is blank.
        min_side_detail_ratios: A frame with a lower ratio on any side is covered. Shape (4,).
        min_similarity: A frame with a lower similarity shows another view.
        darkness: Tests the median log brightness against that of the darkest images.
        brightness: Tests it against that of the brightest images.
        sharpness: Tests the mean sharpness.
        similarity: Tests the mean similarity.
        displacement: Tests how much better the window matches each of `displace_edge_map`.
        descriptor: Tests the mean descriptor.
    """

    edge_map: Array
    edge_variance: float
    descriptor_variances: Array
    min_detail: float
    min_side_detail_ratios: Array
    min_similarity: float
    darkness: ShiftTest
    brightness: ShiftTest
    sharpness: ShiftTest
    similarity: ShiftTest
    displacement: ShiftTest
    descriptor: ShiftTest

    def is_blank(self, appearance: Appearance) -> bool:
        """Return whether the frame has almost no detail."""
        return appearance.detail < self.min_detail

    def is_covered(self, appearance: Appearance) -> bool:
        """Return whether one side of the frame has almost no detail."""
        return bool((appearance.side_detail_ratios < self.min_side_detail_ratios).any())

    def is_out_of_distribution(self, appearance: Appearance) -> bool:
        """Return whether the frame is blank, is covered, or shows another view."""
        if self.is_blank(appearance) or self.is_covered(appearance):
            return True
        return self._compute_similarity(appearance.edge_map) < self.min_similarity

    def compute_drift_scores(self, window: Sequence[Appearance]) -> list[CauseScore]:
        """Return the score of each test. Of those above 1, the first explains the others."""
        edge_maps = np.stack([frame.edge_map for frame in window])
        edge_map = edge_maps.mean(0)
        homogeneity = max(0.0, 1 - float(edge_maps.var(0).sum()) / self.edge_variance)
        log_brightness = float(np.median([frame.log_brightness for frame in window]))
        sharpness = float(np.mean([frame.sharpness for frame in window]))
        similarity = self._compute_similarity(edge_map)
        is_occluded = [self.is_blank(frame) or self.is_covered(frame) for frame in window]
        return [
            score_blank_frames(window, [self.is_blank(frame) for frame in window]),
            ("covered", float(np.mean(is_occluded)) / _MAX_FAULT_FRACTION),
            ("dark", -self.darkness.compute_scores(log_brightness, homogeneity).item()),
            ("bright", self.brightness.compute_scores(log_brightness, homogeneity).item()),
            self._score_displacement(edge_map, similarity, homogeneity),
            ("changed", -self.similarity.compute_scores(similarity, homogeneity).item()),
            ("defocused", -self.sharpness.compute_scores(sharpness, homogeneity).item()),
            ("changed", self._score_descriptor(window, homogeneity)),
        ]

    def _compute_similarity(self, edge_map: Array) -> float:
        return float((edge_map * self.edge_map).sum())

    def _score_descriptor(self, window: Sequence[Appearance], homogeneity: float) -> float:
        """Return the RMS deviation of the window's mean descriptor, in tolerances."""
        descriptors = np.stack([frame.descriptor for frame in window])
        # An element that depends on the class, such as color, loses its variance in a window of one
        # class, even if the edges still vary.
        lost_variances = (1 - descriptors.var(0) / self.descriptor_variances).clip(0)
        homogeneities = np.maximum(homogeneity, lost_variances**_LOST_VARIANCE_EXPONENT)
        scores = self.descriptor.compute_scores(descriptors.mean(0), homogeneities)
        return float(np.square(scores).mean()) ** 0.5

    def _score_displacement(
        self, edge_map: Array, similarity: float, homogeneity: float
    ) -> CauseScore:
        """Test whether the window matches the reference better after a rotation or a pan."""
        similarities = (displace_edge_map(self.edge_map) * edge_map).sum((1, 2, 3))
        scores = self.displacement.compute_scores(similarities - similarity, homogeneity)
        # Another camera matches some displacement better by chance, but matches none of them well.
        is_same_scene = self.similarity.compute_scores(similarities.max(), 0).item() > -1
        return "turned" if is_same_scene else "changed", float(scores.max())

    def to_json(self) -> dict[str, Any]:
        """Return the `appearance` object of the model metadata."""
        return {
            "edge_map": self.edge_map.ravel().tolist(),
            "edge_variance": self.edge_variance,
            "descriptor_variances": self.descriptor_variances.tolist(),
            "min_detail": self.min_detail,
            "min_side_detail_ratios": self.min_side_detail_ratios.tolist(),
            "min_similarity": self.min_similarity,
            "darkness": self.darkness.to_json(),
            "brightness": self.brightness.to_json(),
            "sharpness": self.sharpness.to_json(),
            "similarity": self.similarity.to_json(),
            "displacement": self.displacement.to_json(),
            "descriptor": self.descriptor.to_json(),
        }

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> AppearanceReference:
        """Parse the output of `to_json`."""
        return cls(
            edge_map=np.reshape(document["edge_map"], (-1, EDGE_GRID_SIZE, EDGE_GRID_SIZE)),
            edge_variance=document["edge_variance"],
            descriptor_variances=np.array(document["descriptor_variances"]),
            min_detail=document["min_detail"],
            min_side_detail_ratios=np.array(document["min_side_detail_ratios"]),
            min_similarity=document["min_similarity"],
            darkness=ShiftTest.from_json(document["darkness"]),
            brightness=ShiftTest.from_json(document["brightness"]),
            sharpness=ShiftTest.from_json(document["sharpness"]),
            similarity=ShiftTest.from_json(document["similarity"]),
            displacement=ShiftTest.from_json(document["displacement"]),
            descriptor=ShiftTest.from_json(document["descriptor"]),
        )


def score_blank_frames(window: Sequence[Appearance], is_blank: Sequence[bool]) -> CauseScore:
    """Score the fraction of `window` that `is_blank`, as a black or a covered camera."""
    is_black = np.median([frame.brightness for frame in window]) < _MAX_BLACK_LEVEL
    return "black" if is_black else "covered", float(np.mean(is_blank)) / _MAX_FAULT_FRACTION


def displace_edge_map(edge_map: Array) -> Array:
    """Return `edge_map` after each quarter turn and each pan, with its norm, stacked on axis 0."""
    displaced = [rotate_edge_map(edge_map)]
    for _ in range(QUARTER_TURN_COUNT - 1):
        displaced.append(rotate_edge_map(displaced[-1]))
    for offset in _PAN_OFFSETS:
        indices = (np.arange(EDGE_GRID_SIZE) + offset).clip(0, EDGE_GRID_SIZE - 1)
        displaced += [edge_map[:, indices], edge_map[:, :, indices]]
    norm = np.linalg.norm(edge_map)
    return np.stack([item * norm / (np.linalg.norm(item) + 1e-12) for item in displaced])
