"""Lay out the report's plot of accuracy against latency.

Coordinates are percentages of the plot area, from its top left corner. The plot therefore fits any
page width without scaling its text.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

_MAX_TICK_COUNT = 7
_MIN_MILLISECONDS = 0.01
# In percent. Each divides 100.
_ACCURACY_TICK_STEPS = (2, 5, 10, 20)


def layout_latency_plot(
    candidates: Sequence[Mapping[str, Any]], budget: float | None
) -> dict[str, Any] | None:
    """Compute the coordinates of the ticks, the candidates and the budget.

    Args:
        candidates: The `latency_candidates` of `findings.json`.
        budget: The latency budget in milliseconds, if there is one.

    Returns:
        The layout, or None if no candidate has an accuracy. Ticks are (coordinate, value) pairs.
        `points` has an (x, y) pair for each candidate, whose y is None without an accuracy.
    """
    accuracies = [item["accuracy"] for item in candidates if item["accuracy"] is not None]
    if not accuracies:
        return None
    latencies = [max(item["ms"], _MIN_MILLISECONDS) for item in candidates]
    x_ticks = _compute_logarithmic_ticks([*latencies, budget] if budget else latencies)
    y_ticks = _compute_accuracy_ticks(accuracies)

    def compute_x(milliseconds: float) -> float:
        return round(100 * math.log(milliseconds / x_ticks[0], x_ticks[-1] / x_ticks[0]), 2)

    def compute_y(accuracy: float) -> float:
        return round(100 * (y_ticks[-1] - accuracy) / (y_ticks[-1] - y_ticks[0]), 2)

    return {
        "x_ticks": [(compute_x(tick), tick) for tick in x_ticks],
        "y_ticks": [(compute_y(tick), tick) for tick in y_ticks],
        "budget_x": compute_x(budget) if budget else None,
        "points": [
            (compute_x(latency), None if item["accuracy"] is None else compute_y(item["accuracy"]))
            for item, latency in zip(candidates, latencies, strict=True)
        ],
    }


def _compute_logarithmic_ticks(values: Sequence[float]) -> list[float]:
    """Return round numbers that enclose the positive `values`."""
    low = min(values)
    high = max(values)
    exponents = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
    for mantissas in ((1, 2, 5), (1, 3), (1,)):
        grid = [mantissa * 10.0**exponent for exponent in exponents for mantissa in mantissas]
        first = max(tick for tick in grid if tick < low)
        last = min(tick for tick in grid if tick > high)
        ticks = [tick for tick in grid if first <= tick <= last]
        if len(ticks) <= _MAX_TICK_COUNT:
            break
    return ticks


def _compute_accuracy_ticks(accuracies: Sequence[float]) -> list[float]:
    """Return at least two evenly spaced fractions from 0 to 1 that enclose `accuracies`."""
    for step in _ACCURACY_TICK_STEPS:
        first = max(0, step * (math.ceil(100 * min(accuracies) / step) - 1))
        last = min(100, step * (math.floor(100 * max(accuracies) / step) + 1))
        ticks = [percentage / 100 for percentage in range(first, last + 1, step)]
        if len(ticks) <= _MAX_TICK_COUNT:
            break
    return ticks
