"""Smooth the predictions for an object across the frames in which a tracker follows it."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edgeadapt_runtime.errors import EdgeAdaptError
from edgeadapt_runtime.results import Result
from edgeadapt_runtime.utils.types import Float32Array


@dataclass
class _Track:
    labels: tuple[str, ...]
    recent_scores: deque[Float32Array]
    last_frame_index: int = 0


class TrackSmoother:
    """Averages each tracked object's scores over its latest frames, so that its label is stable.

    Use one instance per stream; it is not thread-safe.

    Args:
        frames: The number of an object's latest results to average.
        max_age: The number of consecutive `update` calls without an object after which it is
            forgotten. Make it at least as long as the tracker keeps a lost track.

    Raises:
        EdgeAdaptError: `frames` is less than 1, or `max_age` is negative.

    Example:
        ```python
        smoother = TrackSmoother(frames=10)
        for detections in detector.track(source, stream=True):
            results = classifier.predict_boxes(detections.orig_img, detections)
            results = smoother.update(results, detections)
        ```
    """

    def __init__(self, frames: int = 10, max_age: int = 30) -> None:
        if frames < 1:
            raise EdgeAdaptError(f"frames must be at least 1, got {frames}.")
        if max_age < 0:
            raise EdgeAdaptError(f"max_age must be at least 0, got {max_age}.")
        self._window_size = frames
        self._max_age = max_age
        self._frame_index = 0
        self._tracks: dict[Hashable, _Track] = {}

    def update(self, results: Sequence[Result], track_ids: Any) -> list[Result]:
        """Process one frame. Call it for frames without detections too.

        Args:
            results: The frame's results, from `Classifier.predict_boxes`.
            track_ids: One id per result, in a sequence, an array or a tensor; or the tracked
                `Results`, `Boxes` or `OBB` of Ultralytics, or `Detections` of supervision. None or
                a negative number marks a box that has no track yet.

        Returns:
            One result per box, whose `label`, `score` and `scores` are those of its track's mean.
            A result with an `error`, or without a track, is returned unchanged.

        Raises:
            EdgeAdaptError: `track_ids` does not have one number or string per result.
        """
        ids = _parse_track_ids(track_ids, len(results))
        self._frame_index += 1
        smoothed_results = [
            result if track_id is None or result.error else self._add_result(track_id, result)
            for track_id, result in zip(ids, results, strict=True)
        ]
        self._tracks = {
            track_id: track
            for track_id, track in self._tracks.items()
            if self._frame_index - track.last_frame_index <= self._max_age
        }
        return smoothed_results

    def _add_result(self, track_id: Hashable, result: Result) -> Result:
        track = self._tracks.get(track_id)
        if track is None or track.labels != result.labels:  # A reload can change the labels.
            track = _Track(result.labels, deque(maxlen=self._window_size))
            self._tracks[track_id] = track
        track.recent_scores.append(result.scores)
        track.last_frame_index = self._frame_index
        scores = np.mean(track.recent_scores, axis=0)
        index = int(scores.argmax())
        return replace(
            result, label=result.labels[index], score=float(scores[index]), scores=scores
        )


def _parse_track_ids(value: Any, result_count: int) -> list[Hashable | None]:
    candidates = (value, getattr(value, "boxes", None), getattr(value, "obb", None))
    for candidate in candidates:
        if hasattr(candidate, "xyxy"):
            value = getattr(candidate, "tracker_id", getattr(candidate, "id", None))
            break
    if value is None:  # A tracker has no ids until it confirms a track.
        return [None] * result_count
    items = value if isinstance(value, list | tuple | range) else _to_python(value)
    ids = list(map(_to_python, items)) if isinstance(items, list | tuple | range) else None
    if ids is None or not all(isinstance(item, int | float | str | None) for item in ids):
        raise EdgeAdaptError(
            f"track_ids must be a tracker's result, or a list of numbers or strings, got {value!r}."
        )
    if len(ids) != result_count:
        raise EdgeAdaptError(f"track_ids has {len(ids)} ids for {result_count} results.")
    return [item if isinstance(item, str) or (item or 0) >= 0 else None for item in ids]


def _to_python(value: Any) -> Any:
    """Convert an array or a tensor, of any rank, to Python values."""
    return value.tolist() if hasattr(value, "tolist") else value
