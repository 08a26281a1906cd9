"""Detect camera faults and data drift: a shift from the images that `fit` used."""

from __future__ import annotations

import threading
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edgeadapt_runtime.bundle.metadata import MonitorReference
from edgeadapt_runtime.errors import BundleError, InvalidOptionError
from edgeadapt_runtime.monitoring.reference_statistics import Observation
from edgeadapt_runtime.results import FrameResult, Result

MIN_FRAMES = 10
_MAX_WINDOW = 10_000
# A monitor without a window drops every second frame when it has more results than this.
_MAX_UNWINDOWED_RESULTS = 1024
# A camera is frozen if one picture fills more than this fraction of the frames. An idle scene also
# repeats pixels, but only until its encoder's next key frame.
_MAX_REPEATED_FRACTION = 0.75


@dataclass(frozen=True)
class Drift:
    """The result of `DriftMonitor.check`.

    Attributes:
        drifted: Whether `score` exceeds 1.
        score: The largest measured shift, divided by its threshold.
        frames: The number of results that the score covers. Each region counts as one.
        cause: "black", "covered", "frozen", "dark", "bright", "defocused" or "turned"; "changed"
            for any other shift, such as another camera; or None if `drifted` is false.
    """

    drifted: bool
    score: float
    frames: int
    cause: str | None = None


class DriftMonitor:
    """Detects when a camera's frames no longer resemble the images that `fit` used.

    It responds to a black, covered, frozen, defocused or turned camera, and to another camera. New
    objects, an idle scene and a change in class proportions are not drift, nor is brightness
    between the darkest and brightest images of the fit.

    The monitor never affects predictions. It is thread-safe, and it discards its results when it
    receives one from another model, as after `Classifier.reload`.

    Args:
        window: The number of most recent results to evaluate, from 10 to 10,000. Each region of a
            frame counts as one result. None evaluates an evenly spaced sample of all frames.
        every: Keep only one in this many calls to `add`. A window that spans many different scenes
            detects smaller shifts than a few seconds of video do.

    Raises:
        EdgeAdaptError: `window` or `every` is out of range.

    Example:
        ```python
        monitor = DriftMonitor(window=200, every=100)
        for frame in classifier.stream("day.mp4"):
            monitor.add(frame)
        if (drift := monitor.check()) and drift.drifted:
            print(f"Drift: {drift.cause}, with a score of {drift.score:.1f}")
        ```
    """

    def __init__(self, window: int | None = 200, every: int = 1) -> None:
        if every < 1:
            raise InvalidOptionError("every", every, "must be at least 1")
        if window is not None and not MIN_FRAMES <= window <= _MAX_WINDOW:
            raise InvalidOptionError(
                "window", window, f"must be from {MIN_FRAMES} to {_MAX_WINDOW}"
            )
        self._window_size = window
        self._stride = every
        self._call_count = 0
        self._lock = threading.Lock()
        self._reset_samples(None)

    def add(self, *results: Result | FrameResult) -> None:
        """Record the predictions for one frame.

        Args:
            *results: An item of `Classifier.stream`, a result of `Classifier.predict`, or the
                results for several regions of one frame. A box with an `error` is skipped.

        Raises:
            BundleError: The results are from a format 1 bundle, which has no reference statistics.
        """
        with self._lock:
            self._call_count += 1
            if (self._call_count - 1) % self._stride:
                return
            for item in results:
                for result in item.results.values() if isinstance(item, FrameResult) else [item]:
                    if result.error is None:
                        self._add_sample(result)
            self._frame_count += 1
            if self._window_size is None and len(self._samples) > _MAX_UNWINDOWED_RESULTS:
                self._halve_samples()

    def check(self) -> Drift | None:
        """Evaluate the recorded results.

        This takes up to about 50 milliseconds, so call it periodically and not for every frame.

        Returns:
            The drift, or None until the window is full. With `window=None`, 10 results suffice.
        """
        with self._lock:
            samples = list(self._samples)
            reference = self._reference
            result_count = self._result_count
        if reference is None or len(samples) < (self._window_size or MIN_FRAMES):
            return None
        scores = reference.compute_drift_scores(samples)
        # After the test for blank frames, which are identical too.
        scores.insert(1, ("frozen", _compute_repeated_fraction(samples) / _MAX_REPEATED_FRACTION))
        cause = next((name for name, score in scores if score > 1), None)
        return Drift(
            drifted=cause is not None,
            score=max(score for _, score in scores),
            frames=self._window_size or result_count,
            cause=cause,
        )

    def _reset_samples(self, reference: MonitorReference | None) -> None:
        self._reference = reference
        self._result_count = 0
        self._frame_count = 0
        self._sampling_interval = 1
        self._samples: deque[Observation] = deque(maxlen=self._window_size)

    def _add_sample(self, result: Result) -> None:
        reference = result.reference_statistics
        if reference is None or result.statistics is None or result.appearance is None:
            raise BundleError(
                "This bundle has format 1, which stores no reference statistics. Fit it again."
            )
        if reference is not self._reference:
            self._reset_samples(reference)
        if self._frame_count % self._sampling_interval == 0:
            observation = Observation(
                frame_index=self._frame_count,
                result_index=self._result_count,
                appearance=result.appearance,
                statistics=result.statistics.copy(),  # The original is a view of its whole batch.
                class_index=int(result.scores.argmax()),
            )
            self._samples.append(observation)
        self._result_count += 1

    def _halve_samples(self) -> None:
        """Double the sampling interval, unless too few frames would remain."""
        if self._frame_count >= 2 * MIN_FRAMES * self._sampling_interval:
            self._sampling_interval *= 2
            self._samples = deque(
                item for item in self._samples if item.frame_index % self._sampling_interval == 0
            )


def _compute_repeated_fraction(samples: Sequence[Observation]) -> float:
    """Return the fraction of the frames in which the median result's picture appears."""
    checksums = [sample.appearance.checksum for sample in samples]
    counts = Counter(checksums)
    frame_count = max(len({sample.frame_index for sample in samples}), MIN_FRAMES)
    return min(float(np.median([counts[checksum] for checksum in checksums])) / frame_count, 1.0)
