"""The thread that passes a source's frames to its camera."""

from __future__ import annotations

import contextlib
import threading

from edgeadapt_runtime.errors import EdgeAdaptError, ImageError
from edgeadapt_runtime.inference.frame_inference import get_expected_frame_size
from edgeadapt_runtime.server.camera import Camera
from edgeadapt_runtime.streams.reader import (
    FrameReader,
    ReceivedFrame,
    StreamOptions,
    StreamStatus,
)
from edgeadapt_runtime.streams.sources import is_camera_or_url
from edgeadapt_runtime.utils.text import summarize_error

# The reader retries a disconnection itself. This is the delay after any other error.
_RESTART_DELAY_SECONDS = 5.0


class CameraWorker:
    """Reads `source` for `camera` until `request_stop`, or until a video file ends."""

    def __init__(self, camera: Camera, source: str) -> None:
        self._camera = camera
        self._source = source
        self._options = StreamOptions(
            fps=camera.config.fps,
            realtime=True,
            timeout=camera.config.timeout,
            wait_for_source=True,
            ca_file=camera.config.ca_file,
            preferred_frame_size=get_expected_frame_size(
                camera.model.classifier.preprocessing, camera.config.regions
            ),
        )
        self._reader: FrameReader | None = None
        self._stop_requested = threading.Event()
        self.thread = threading.Thread(target=self._run, name="edgeadapt camera", daemon=True)

    def request_stop(self) -> None:
        """Make the thread exit after its current frame. This does not block."""
        self._stop_requested.set()
        if reader := self._reader:
            reader.close(timeout=0)

    def _run(self) -> None:
        while True:
            try:
                self._read_source()
                return
            except Exception as error:  # No error may end a camera permanently.
                self._report_error(error)
            is_file = not is_camera_or_url(self._source)
            if is_file or self._stop_requested.wait(_RESTART_DELAY_SECONDS):
                return

    def _read_source(self) -> None:
        self._reader = FrameReader(self._source, self._options)
        with contextlib.closing(self._reader) as reader:
            if self._stop_requested.is_set():
                return
            for item in reader:
                if not isinstance(item, StreamStatus):
                    self._process_frame(item)
                elif item.state != "resumed":
                    self._camera.report_failure(item.state, item.message)
        if not self._stop_requested.is_set():
            self._camera.report_end()

    def _process_frame(self, received: ReceivedFrame) -> None:
        try:
            image = received.decoded.image
            self._camera.process_frame(image, received.received_at, received.dropped_count)
        except ImageError as error:  # The source is intact, but its frame size may be wrong.
            self._report_error(error)

    def _report_error(self, error: Exception) -> None:
        if not isinstance(error, EdgeAdaptError):
            error = EdgeAdaptError(f"{type(error).__name__}: {summarize_error(error)}.")
        self._camera.report_failure("failed", str(error))
