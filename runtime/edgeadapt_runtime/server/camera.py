"""One camera's state: its latest frame and results, confirmed labels, drift and counters."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from edgeadapt_runtime.drift import Drift, DriftMonitor
from edgeadapt_runtime.image.preprocessing import Frame
from edgeadapt_runtime.results import FrameResult, Result
from edgeadapt_runtime.server.config import CameraConfig
from edgeadapt_runtime.server.event_record import EventRecord, create_event_record
from edgeadapt_runtime.server.shared_model import SharedModel
from edgeadapt_runtime.streams.events import Event, Smoother
from edgeadapt_runtime.streams.video_image import VideoImage
from edgeadapt_runtime.utils.logging import logger

_DRIFT_CHECK_INTERVAL_SECONDS = 10.0


@dataclass
class CameraCounters:
    """Totals since the server started. `predictions` counts the results of each label."""

    frames: int = 0
    dropped: int = 0
    reconnections: int = 0
    events: int = 0
    predictions: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class CameraSnapshot:
    """A consistent copy of a camera's state.

    Attributes:
        state: "connecting", "waiting" (for its first HTTP frame), "streaming", "finished",
            "stalled", "disconnected" or "failed".
        message: The cause of the last three, without credentials.
        frame: The latest frame, as BGR pixels or an encoded image, with its results.
        events: The latest event of each region.
        counters: The totals.
    """

    state: str
    message: str | None
    frame: FrameResult | None
    events: dict[str | None, EventRecord]
    counters: CameraCounters


class Camera:
    """Classifies a camera's frames, and turns the results into events. It is thread-safe.

    Args:
        name: The camera's key in the configuration.
        config: Its table.
        model: The model of its bundle.
        on_event: Receives each event, in order. It must not block.
        on_frame: Receives each classified frame, with its latency in seconds. It must not block.

    Raises:
        EdgeAdaptError: `config.threshold` names a class that the model does not have.
    """

    def __init__(
        self,
        name: str,
        config: CameraConfig,
        model: SharedModel,
        on_event: Callable[[EventRecord], object],
        on_frame: Callable[[str, FrameResult, float], object],
    ) -> None:
        self.name = name
        self.config = config
        self.model = model
        self._on_event = on_event
        self._on_frame = on_frame
        self._smoother = Smoother(
            config.event_seconds,
            config.event_frames,
            threshold=config.threshold,
            detect_covered=config.detect_covered,
        )
        self._smoother.check_labels(model.classifier.labels)
        self._drift_monitor = DriftMonitor()
        self._drift: Drift | None = None
        self._drift_check_time = 0.0
        self._lock = threading.Lock()
        self._state = "connecting" if config.source else "waiting"
        self._message: str | None = None
        self._frame: FrameResult | None = None
        self._events: dict[str | None, EventRecord] = {}
        self._counters = CameraCounters()

    def process_frame(
        self, frame: Frame | VideoImage, received_at: float, dropped_count: int = 0
    ) -> dict[str | None, Result]:
        """Classify the camera's next frame, record the results, and return them.

        Args:
            frame: A video frame, BGR pixels, or an encoded image.
            received_at: The `time.monotonic()` at which the frame arrived.
            dropped_count: The number of frames that were dropped since the previous one.
        """
        results = self.model.predict(frame, "bgr", self.config.regions)
        with self._lock:
            latency = time.monotonic() - received_at
            # Concurrent HTTP requests finish out of order, so theirs is the time of completion.
            unix_time = time.time() - (latency if self.config.source else 0)
            counters = self._counters
            item = FrameResult(counters.frames, unix_time, frame, dropped_count, False, results)  # type: ignore[arg-type]
            self._frame = item
            self._set_state("streaming", None)
            counters.frames += 1
            counters.dropped += dropped_count
            counters.predictions.update(result.label for result in results.values())
            self._emit_events(self._smoother.update(item), "covered")
        if all(result.reference_statistics for result in results.values()):
            self._drift_monitor.add(item)
        self._on_frame(self.name, item, latency)
        return results

    def report_failure(self, state: str, message: str) -> None:
        """Make every region unavailable. `state` is "stalled", "disconnected" or "failed"."""
        with self._lock:
            self._counters.reconnections += state == "disconnected"
            self._set_state(state, message)
            events = self._smoother.mark_unavailable(time.time(), self.config.region_names)
            self._emit_events(events, state)

    def report_end(self) -> None:
        """Record that a video file has ended. Its last labels remain."""
        with self._lock:
            self._set_state("finished", None)

    def get_snapshot(self) -> CameraSnapshot:
        """Return the current state."""
        with self._lock:
            counters = replace(self._counters, predictions=self._counters.predictions.copy())
            events = dict(self._events)
            return CameraSnapshot(self._state, self._message, self._frame, events, counters)

    def check_drift(self) -> Drift | None:
        """Return the drift of the last 200 results, or None before that many. It is cached."""
        if self._drift is None or time.monotonic() >= self._drift_check_time:
            self._drift_check_time = time.monotonic() + _DRIFT_CHECK_INTERVAL_SECONDS
            self._drift = self._drift_monitor.check()
        return self._drift

    def to_json(self) -> dict[str, Any]:
        """Return the response to `GET /cameras/NAME`."""
        snapshot = self.get_snapshot()
        frame = snapshot.frame
        drift = self.check_drift()
        return {
            "name": self.name,
            "state": snapshot.state,
            "message": snapshot.message,
            "frames": snapshot.counters.frames,
            "dropped": snapshot.counters.dropped,
            "time": frame.time if frame else None,
            "result": format_results(self.name, frame.results) if frame else None,
            "events": list(snapshot.events.values()),
            "drift": asdict(drift) if drift else None,
            "bundle_error": self.model.reload_error,
        }

    def _set_state(self, state: str, message: str | None) -> None:
        if message and (state, message) != (self._state, self._message):
            logger.warning("%s: %s. %s", self.name, state, message)
        elif state != self._state:
            logger.info("%s: %s.", self.name, state)
        self._state = state
        self._message = message

    def _emit_events(self, events: list[Event], unavailable_reason: str) -> None:
        for event in events:
            record = create_event_record(self.name, event, unavailable_reason)
            self._events[event.region] = record
            self._counters.events += 1
            self._on_event(record)


def format_results(
    camera_name: str, results: dict[str | None, Result]
) -> dict[str, Any] | list[dict[str, Any]]:
    """Return the record that `predict --json` prints, or with regions a list of one per region."""
    if None in results:
        return {"input": camera_name, **results[None].to_dict()}
    return [
        {"input": camera_name, "region": region, **result.to_dict()}
        for region, result in results.items()
    ]
