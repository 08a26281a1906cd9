"""Debounce a stream's predictions into label change events."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from edgeadapt_runtime.errors import EdgeAdaptError
from edgeadapt_runtime.results import FrameResult, Result
from edgeadapt_runtime.utils.text import format_list, normalize_class_name

UNAVAILABLE = "unavailable"


@dataclass(frozen=True)
class Event:
    """A label change that `Smoother.update` confirmed.

    Attributes:
        region: The region's name, or None for the whole frame.
        label: The new label, or "unavailable" if `available` is false.
        previous: The previously confirmed label, or None for the region's first event.
        index: The `FrameResult.index` of the frame at which the new label began. This precedes the
            frame that confirmed it, unless one frame suffices.
        time: The `FrameResult.time` of that frame, in seconds.
        score: The mean score of the results that confirmed the label. None if `available` is false.
        available: False if the camera is covered, or after `Smoother.mark_unavailable`.
    """

    region: str | None
    label: str
    previous: str | None
    index: int
    time: float
    score: float | None = None
    available: bool = True


@dataclass
class _LabelRun:
    """Consecutive results that have the same label, which is None if they are covered."""

    label: str | None
    start_index: int
    start_time: float
    frame_count: int = 0
    score_sum: float = 0.0


class Smoother:
    """Debounces a stream's predictions, so that brief misclassifications cause no event.

    A label is confirmed once it has been predicted without interruption for both `seconds` and
    `frames`. Regions are tracked independently, and a reconnection restarts both counts. Use one
    instance per stream; it is not thread-safe.

    Args:
        seconds: The minimum duration of a label, measured with `FrameResult.time`.
        frames: The minimum number of consecutive results that have the label.
        threshold: The minimum score, for every class or by class name. A result with a lower score
            restarts both counts, and leaves the confirmed label as it is.
        detect_covered: Whether a black or covered image counts as "unavailable", instead of as the
            class that the model predicts for it. A format 1 bundle cannot detect one.

    Attributes:
        labels: The confirmed label of each region, or of the whole frame under the key None. A key
            is absent until its first event.

    Raises:
        EdgeAdaptError: `seconds` is negative, `frames` is less than 1, or a threshold is not from 0
            to 1.

    Example:
        ```python
        smoother = Smoother(seconds=2, threshold={"open": 0.9})
        for frame in classifier.stream("rtsp://camera/live"):
            for event in smoother.update(frame):
                print(event.previous, "->", event.label, event.score)
        ```
    """

    def __init__(
        self,
        seconds: float = 0.0,
        frames: int = 3,
        *,
        threshold: float | Mapping[str, float] = 0.0,
        detect_covered: bool = True,
    ) -> None:
        # Not InvalidOptionError: the command line has no options with these names.
        if not seconds >= 0:
            raise EdgeAdaptError(f"seconds must be at least 0, got {seconds}.")
        if frames < 1:
            raise EdgeAdaptError(f"frames must be at least 1, got {frames}.")
        class_thresholds = threshold if isinstance(threshold, Mapping) else {}
        self._default_threshold = 0.0 if isinstance(threshold, Mapping) else threshold
        for value in (self._default_threshold, *class_thresholds.values()):
            if not 0 <= value <= 1:
                raise EdgeAdaptError(f"threshold must be from 0 to 1, got {value}.")
        self._thresholds = {
            normalize_class_name(name): value for name, value in class_thresholds.items()
        }
        self._unchecked_class_names = list(class_thresholds)
        self._min_seconds = seconds
        self._min_frames = frames
        self._detect_covered = detect_covered
        self._runs: dict[str | None, _LabelRun] = {}
        # A model may have a class that is named "unavailable", so `labels` cannot record this.
        self._unavailable_regions: set[str | None] = set()
        self._last_index = 0
        self.labels: dict[str | None, str] = {}

    def update(self, frame: FrameResult) -> list[Event]:
        """Process the next frame of the stream.

        Args:
            frame: An item of `Classifier.stream`.

        Returns:
            The label changes that this frame confirms: at most one per region, and usually none.

        Raises:
            EdgeAdaptError: `frame` is not a `FrameResult`, or `threshold` names an unknown class.
        """
        if not isinstance(frame, FrameResult):
            raise EdgeAdaptError(
                f"frame must be an item of classifier.stream(frames), got a {type(frame).__name__}."
            )
        if frame.resumed:  # The labels during the disconnection are unknown.
            self._runs.clear()
        self._last_index = frame.index
        events = (
            self._add_result(region, result, frame.index, frame.time)
            for region, result in frame.results.items()
        )
        return [event for event in events if event]

    def mark_unavailable(
        self, time: float, regions: Sequence[str | None] | None = None
    ) -> list[Event]:
        """Confirm "unavailable" at once, for example when the source disconnects.

        Args:
            time: The time of the events, in seconds.
            regions: The regions to mark. By default, those that have had an event.

        Returns:
            One event for each region that was not already unavailable.
        """
        self._runs.clear()
        run = _LabelRun(None, self._last_index, time)
        events = [self._confirm_run(region, run) for region in regions or list(self.labels)]
        return [event for event in events if event]

    def check_labels(self, labels: Sequence[str]) -> None:
        """Check the class names of `threshold`. Otherwise the first `update` does.

        Args:
            labels: The model's class names.

        Raises:
            EdgeAdaptError: `threshold` names a class that is not in `labels`.
        """
        keys = set(map(normalize_class_name, labels))
        for name in self._unchecked_class_names:
            if normalize_class_name(name) not in keys:
                raise EdgeAdaptError(
                    f"threshold names the class {name!r}, but the model has {format_list(labels)}."
                )
        self._unchecked_class_names = []

    def _add_result(
        self, region: str | None, result: Result, index: int, time: float
    ) -> Event | None:
        if self._unchecked_class_names and result.labels:
            self.check_labels(result.labels)
        label = None if self._detect_covered and is_covered(result) else result.label
        if label is not None and result.score < self._get_threshold(label):
            self._runs.pop(region, None)
            return None
        run = self._runs.get(region)
        if run is None or run.label != label or time < run.start_time:
            run = _LabelRun(label, index, time)
            self._runs[region] = run
        run.frame_count += 1
        run.score_sum += result.score
        if run.frame_count >= self._min_frames and time - run.start_time >= self._min_seconds:
            return self._confirm_run(region, run)
        return None

    def _get_threshold(self, label: str) -> float:
        return self._thresholds.get(normalize_class_name(label), self._default_threshold)

    def _confirm_run(self, region: str | None, run: _LabelRun) -> Event | None:
        """Make the run's label the confirmed one, and return an event if that is a change."""
        available = run.label is not None
        label = UNAVAILABLE if run.label is None else run.label
        previous = self.labels.get(region)
        if label == previous and available == (region not in self._unavailable_regions):
            return None
        self.labels[region] = label
        if available:
            self._unavailable_regions.discard(region)
        else:
            self._unavailable_regions.add(region)
        score = run.score_sum / run.frame_count if available else None
        return Event(region, label, previous, run.start_index, run.start_time, score, available)


def is_covered(result: Result) -> bool:
    """Return whether the result's image has far less detail than any image that `fit` used."""
    reference = result.reference_statistics
    if reference is None or result.appearance is None:
        return False
    return reference.is_blank(result.appearance)
