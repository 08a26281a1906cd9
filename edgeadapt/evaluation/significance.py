"""Confidence intervals and a paired significance test for accuracies on small samples."""

from collections.abc import Sequence
from math import hypot
from statistics import NormalDist, fmean

CONFIDENCE_LEVEL = 0.9
Z_SCORE = NormalDist().inv_cdf((1 + CONFIDENCE_LEVEL) / 2)


def compute_wilson_interval(proportion: float, sample_count: float) -> tuple[float, float]:
    """Return the bounds of the Wilson score interval, which keeps its coverage near 0 and 1.

    Args:
        proportion: The observed success rate, from 0 to 1.
        sample_count: The sample size. An effective sample size may be fractional.
    """
    shrinkage = Z_SCORE**2 / sample_count
    center = (proportion + shrinkage / 2) / (1 + shrinkage)
    variance = shrinkage * proportion * (1 - proportion) + shrinkage**2 / 4
    half_width = variance**0.5 / (1 + shrinkage)
    lower = max(0.0, min(proportion, center - half_width))
    upper = min(1.0, max(proportion, center + half_width))
    return lower, upper


def compute_z_score(gains: Sequence[float]) -> float:
    """Return `sum(gains)` in standard errors under random signs, or 0 if every gain is 0."""
    return sum(gains) / (hypot(*gains) or 1)


def is_significant_gain(gains: Sequence[float]) -> bool:
    """Return whether `sum(gains)` exceeds what random signs would give (weighted McNemar test).

    Args:
        gains: The paired difference in score for each independent sample or group.
    """
    magnitudes = [abs(gain) for gain in gains if gain]
    if not magnitudes:
        return False
    # Subtracting the mean magnitude is the continuity correction. Without it, three differences of
    # the same sign would be significant.
    return sum(gains) - fmean(magnitudes) > Z_SCORE * hypot(*magnitudes)
