"""Measure call durations and summarize them as percentiles."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from edgeadapt_runtime.utils.fork import ForkSafeLock

_WINDOW_SIZE = 1000


@dataclass(frozen=True)
class LatencyPercentiles:
    """The 50th, 95th and 99th percentiles of a latency, in milliseconds."""

    p50: float
    p95: float
    p99: float

    @classmethod
    def from_seconds(cls, durations: Sequence[float]) -> LatencyPercentiles:
        """Compute the percentiles of `durations`, which are in seconds."""
        return cls(*(1000 * np.percentile(durations, (50, 95, 99))).tolist())


class LatencyRecorder:
    """A thread-safe item counter with a sliding window of durations, in constant memory."""

    def __init__(self) -> None:
        self.count = 0
        self._durations: deque[float] = deque(maxlen=_WINDOW_SIZE)
        self._lock = ForkSafeLock()

    def record(self, seconds: float, count: int = 1) -> None:
        """Record one call that processed `count` items in `seconds`."""
        with self._lock:
            self.count += count
            self._durations.append(seconds)

    def get_percentiles(self) -> LatencyPercentiles | None:
        """Return the percentiles of the last 1,000 calls, or None before the first call."""
        with self._lock:
            durations = list(self._durations)
        return LatencyPercentiles.from_seconds(durations) if durations else None


def time_calls(
    function: Callable[[], object], min_seconds: float, min_runs: int, warmup_runs: int = 3
) -> list[float]:
    """Call `function` repeatedly and time each call.

    Args:
        function: The work to time.
        min_seconds: Keep calling until this much time has passed after the warmup.
        min_runs: Minimum number of timed calls.
        warmup_runs: Number of untimed calls made first.

    Returns:
        The duration of each timed call, in seconds.
    """
    for _ in range(warmup_runs):
        function()
    durations: list[float] = []
    deadline = time.perf_counter() + min_seconds
    while len(durations) < min_runs or time.perf_counter() < deadline:
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return durations
