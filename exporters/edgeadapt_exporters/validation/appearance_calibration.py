"""Derive the runtime's appearance thresholds from the images that `fit` used.

The constants were chosen on the `train` splits of docs/benchmarks.md, and on the room video's
frames before 730.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from edgeadapt_runtime.monitoring.appearance import Appearance
from edgeadapt_runtime.monitoring.appearance_reference import (
    QUARTER_TURN_COUNT,
    AppearanceReference,
    ShiftTest,
    displace_edge_map,
)
from edgeadapt_runtime.utils.types import Array


class _Margins(NamedTuple):
    """The terms of a tolerance, in standard deviations of one image's measurement.

    Attributes:
        varied: How far the mean of a varied window moves with the weather and the class mix.
        static: How far a single ordinary image deviates.
        reference: The margin on the reference mean, in standard errors.
    """

    varied: float
    static: float
    reference: float


_BRIGHTNESS_MARGINS = _Margins(varied=0.7, static=2.0, reference=2.0)
_SHARPNESS_MARGINS = _Margins(varied=0.5, static=2.6, reference=1.8)
_SIMILARITY_MARGINS = _Margins(varied=0.4, static=2.6, reference=2.8)
_DISPLACEMENT_MARGINS = _Margins(varied=0.6, static=6.0, reference=0.0)
_DESCRIPTOR_MARGINS = _Margins(varied=0.35, static=1.9, reference=1.3)

# Factors on the displacement tolerances. Ordinary windows often resemble a pan of the reference,
# and almost never a quarter turn.
_QUARTER_TURN_FACTOR = 0.7
_PAN_FACTOR = 1.15

# The smallest shifts that are worth an alarm. Images of a static scene vary less than a new
# visitor changes them, so their variance alone would give too narrow a tolerance.
_MIN_LOG_BRIGHTNESS_SHIFT = 0.45
_MIN_SHARPNESS_SHIFT = 0.17
_MIN_SIMILARITY_LOSS = 0.35
_MIN_DISPLACEMENT_GAIN = 0.02
_MIN_DESCRIPTOR_SHIFTS = np.repeat([0.048, 0.03, 0.026, 0.03, 0.035], [2, 3, 8, 6, 6])
# Each variance includes one pseudo-observation of these deviations, which matters with few images.
_PRIOR_LOG_BRIGHTNESS_STD = 0.2
_PRIOR_SHARPNESS_STD = 0.2
_PRIOR_SIMILARITY_STD = 0.08
_PRIOR_EDGE_VARIANCE = 0.3
_PRIOR_DESCRIPTOR_FACTOR = 3.5
# The darkest and the brightest images are these quantiles.
_BRIGHTNESS_QUANTILES = (0.1, 0.9)

# A frame is blank below this fraction of the least detailed support image, but not above the level.
_BLANK_DETAIL_FRACTION = 0.45
_MAX_BLANK_DETAIL = 5.0
# Likewise for the detail ratio of a covered side, relative to a low quantile of that side's ratios.
_COVERED_RATIO_FRACTION = 0.6
_COVERED_RATIO_QUANTILE = 0.05
_MAX_COVERED_RATIO = 0.2
# A single frame shows another view if its similarity is lower than the mean by both of these.
_FRAME_SIMILARITY_LOSS = 0.3
_FRAME_SIMILARITY_STD_COUNT = 4.0
_DECIMALS = 4


def calibrate_appearance(
    support: Sequence[Appearance], frames: Sequence[Appearance]
) -> AppearanceReference:
    """Pool the appearance of the fit's images, and set every threshold on it.

    Args:
        support: The support images.
        frames: The unlabeled frames. Those that the support images show to be blank are ignored.
    """
    least_detail = min(image.detail for image in support)
    min_detail = min(_BLANK_DETAIL_FRACTION * least_detail, _MAX_BLANK_DETAIL)
    images = [*support, *(frame for frame in frames if frame.detail >= min_detail)]
    count = len(images)
    edge_maps = np.stack([image.edge_map for image in images]).astype(np.float64)
    edge_map = edge_maps.mean(0)
    edge_variance = float(edge_maps.var(0).sum()) + _PRIOR_EDGE_VARIANCE / count
    # Each image's similarity to the mean of the others, which a new image is expected to have.
    other_maps = (count * edge_map - edge_maps) / (count - 1) if count > 1 else edge_maps
    similarities = (edge_maps * other_maps).sum((1, 2, 3))
    similarity = max(float(similarities.mean()), 0.0)
    similarity_std = _estimate_std(similarities, _PRIOR_SIMILARITY_STD)
    frame_similarity_margin = max(
        _FRAME_SIMILARITY_LOSS * similarity, _FRAME_SIMILARITY_STD_COUNT * float(similarity_std)
    )
    displacements = (displace_edge_map(edge_map) - edge_map).reshape(-1, edge_map.size)
    is_quarter_turn = np.arange(len(displacements)) < QUARTER_TURN_COUNT
    factors = np.where(is_quarter_turn, _QUARTER_TURN_FACTOR, _PAN_FACTOR)
    displacement_norms = factors * np.linalg.norm(displacements, axis=1)
    log_brightness = np.array([image.log_brightness for image in images])
    brightness_std = _estimate_std(log_brightness, _PRIOR_LOG_BRIGHTNESS_STD)
    sharpness = np.array([image.sharpness for image in images])
    descriptors = np.stack([image.descriptor for image in images])
    descriptor_stds = _estimate_std(descriptors, _PRIOR_DESCRIPTOR_FACTOR * _MIN_DESCRIPTOR_SHIFTS)
    side_ratios = np.stack([image.side_detail_ratios for image in images])
    low_side_ratios = np.quantile(side_ratios, _COVERED_RATIO_QUANTILE, axis=0)

    def create_test(
        expected: ArrayLike, std: Array, min_shift: Array | float, margins: _Margins
    ) -> ShiftTest:
        shared_term = min_shift**2 + (margins.reference * std) ** 2 / count
        return ShiftTest(
            expected=_round_values(expected),
            varied_tolerance=_round_values(np.sqrt(shared_term + (margins.varied * std) ** 2)),
            static_tolerance=_round_values(np.sqrt(shared_term + (margins.static * std) ** 2)),
        )

    darkness_test, brightness_test = (
        create_test(level, brightness_std, _MIN_LOG_BRIGHTNESS_SHIFT, _BRIGHTNESS_MARGINS)
        for level in np.quantile(log_brightness, _BRIGHTNESS_QUANTILES)
    )
    return AppearanceReference(
        edge_map=_round_values(edge_map),
        edge_variance=edge_variance,
        descriptor_variances=_round_values(descriptor_stds) ** 2,
        min_detail=round(min_detail, 1),
        min_side_detail_ratios=_round_values(
            np.minimum(_COVERED_RATIO_FRACTION * low_side_ratios, _MAX_COVERED_RATIO)
        ),
        min_similarity=similarity - frame_similarity_margin,
        darkness=darkness_test,
        brightness=brightness_test,
        sharpness=create_test(
            sharpness.mean(),
            _estimate_std(sharpness, _PRIOR_SHARPNESS_STD),
            _MIN_SHARPNESS_SHIFT,
            _SHARPNESS_MARGINS,
        ),
        similarity=create_test(
            similarity, similarity_std, _MIN_SIMILARITY_LOSS * similarity, _SIMILARITY_MARGINS
        ),
        displacement=create_test(
            np.zeros(len(displacements)),
            displacement_norms * (edge_variance / edge_map.size) ** 0.5,
            factors * _MIN_DISPLACEMENT_GAIN * float(np.linalg.norm(edge_map)) + 10**-_DECIMALS,
            _DISPLACEMENT_MARGINS,
        ),
        descriptor=create_test(
            descriptors.mean(0), descriptor_stds, _MIN_DESCRIPTOR_SHIFTS, _DESCRIPTOR_MARGINS
        ),
    )


def _estimate_std(values: Array, prior_std: Array | float) -> Array:
    """Return the standard deviation over axis 0, with one pseudo-observation of `prior_std`."""
    return np.sqrt(values.var(0) + prior_std**2 / len(values))


def _round_values(values: ArrayLike) -> Array:
    return np.atleast_1d(np.asarray(values, np.float64)).round(_DECIMALS)
