"""Save uncertain and out-of-distribution frames to a workspace, for labeling."""

from __future__ import annotations

import contextlib
import re
import threading
import time
from collections import deque
from datetime import datetime, timezone
from pathlib import Path

import numpy as np

from edgeadapt_runtime.errors import EdgeAdaptError
from edgeadapt_runtime.image.color import convert_to_rgb, load_pixels
from edgeadapt_runtime.image.decoding import DEFAULT_DECODING
from edgeadapt_runtime.image.jpeg import encode_jpeg
from edgeadapt_runtime.image.resize import resize_image
from edgeadapt_runtime.results import FrameResult, Result
from edgeadapt_runtime.server.config import CameraConfig, describe_error
from edgeadapt_runtime.streams.events import is_covered
from edgeadapt_runtime.utils.logging import logger
from edgeadapt_runtime.utils.types import Uint8Array
from edgeadapt_runtime.workspace import SUPPORT_SPLIT, UNLABELED_DIRECTORY, Prediction, Workspace

_JPEG_QUALITY = 95
_MAX_NAME_PART_LENGTH = 24
# An image is a duplicate if no pixel of its thumbnail differs by more than this many levels from
# that of a recently saved one. Without this test, a static scene would use the whole quota.
_MAX_DUPLICATE_DIFFERENCE = 12
_THUMBNAIL_SIZE = 16
_THUMBNAIL_COUNT = 256


class FrameSaver:
    """Writes one camera's images to `to-label/`, on its own thread. It deletes nothing.

    Attributes:
        saved_count: The number of images written.
        error: Why the latest image was not written, or None.

    Raises:
        EdgeAdaptError: The workspace would mix full frames with crops.
        OSError: The workspace cannot be read.
    """

    def __init__(self, camera_name: str, config: CameraConfig, directory: Path) -> None:
        self.saved_count = 0
        self.error: str | None = None
        self._camera_name = camera_name
        self._config = config
        self._workspace = Workspace(directory)
        self._check_workspace()
        self._thumbnails: deque[Uint8Array] = deque(maxlen=_THUMBNAIL_COUNT)
        self._next_save_time = 0.0
        self._frame: FrameResult | None = None
        self._is_stopping = False
        self._condition = threading.Condition()
        self.thread = threading.Thread(target=self._run, name="edgeadapt saver", daemon=True)

    def submit_frame(self, frame: FrameResult) -> None:
        """Make `frame` the next candidate, unless `save_interval` has not elapsed."""
        with self._condition:
            if time.monotonic() >= self._next_save_time:
                self._frame = frame
                self._condition.notify()

    def request_stop(self) -> None:
        """Make the thread exit after its current image. This does not block."""
        with self._condition:
            self._is_stopping = True
            self._condition.notify()

    def _check_workspace(self) -> None:
        has_crops = self._workspace.read_state().regions is not None
        has_images = self._workspace.list_images(UNLABELED_DIRECTORY, *SUPPORT_SPLIT)
        if has_images and has_crops != (self._config.regions is not None):
            raise EdgeAdaptError(
                f"{self._workspace.root} contains {'crops' if has_crops else 'full frames'}, but "
                f"this camera has {'no ' if has_crops else ''}regions. Use a new directory."
            )

    def _has_fit_images(self) -> bool:
        return bool(self._workspace.list_images(UNLABELED_DIRECTORY, SUPPORT_SPLIT.labeled))

    def _run(self) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._frame or self._is_stopping)
                frame = self._frame
                self._frame = None
            if frame is None:
                return
            try:
                self._save_least_certain_image(frame)
            except (EdgeAdaptError, OSError) as error:
                if self.error is None:
                    message = describe_error(error)
                    logger.warning("%s is not saving frames: %s", self._camera_name, message)
                self.error = describe_error(error)

    def _save_least_certain_image(self, frame: FrameResult) -> None:
        candidates = [
            (region, result)
            for region, result in frame.results.items()
            if (result.score < self._config.save_below or result.unfamiliar)
            and not is_covered(result)
        ]
        if not candidates:
            return
        pixels, channel_order = load_pixels(frame.frame, "bgr", DEFAULT_DECODING)
        regions = self._config.regions
        boxes = (
            dict(zip(frame.results, regions.get_boxes(*pixels.shape[:2]), strict=True))
            if regions
            else {}
        )
        for region, result in sorted(candidates, key=lambda candidate: candidate[1].score):
            x, y, width, height = boxes.get(region, (0, 0, pixels.shape[1], pixels.shape[0]))
            image = convert_to_rgb(pixels[y : y + height, x : x + width], channel_order)
            thumbnail = resize_image(image, _THUMBNAIL_SIZE, _THUMBNAIL_SIZE)
            if not self._is_duplicate(thumbnail):
                with self._condition:
                    self._next_save_time = time.monotonic() + self._config.save_interval
                    self._frame = None
                self._write_image(image, self._format_file_name(frame.time, region), result)
                self._thumbnails.append(thumbnail)
                return

    def _is_duplicate(self, thumbnail: Uint8Array) -> bool:
        if not self._thumbnails:
            return False
        differences = np.abs(np.array(self._thumbnails, np.int16) - thumbnail)
        return bool(differences.max((1, 2, 3)).min() <= _MAX_DUPLICATE_DIFFERENCE)

    def _format_file_name(self, unix_time: float, region: str | None) -> str:
        timestamp = datetime.fromtimestamp(unix_time, timezone.utc).strftime("%Y-%m-%d_%Hh%Mm%Ss")
        parts = filter(None, (self._camera_name, timestamp, region))
        return (
            "_".join(re.sub(r"[^\w-]", "-", part)[:_MAX_NAME_PART_LENGTH] for part in parts)
            + ".jpg"
        )

    def _write_image(self, image: Uint8Array, file_name: str, result: Result) -> None:
        content = encode_jpeg(image, _JPEG_QUALITY, subsample_chroma=False)
        directory = self._workspace.root / SUPPORT_SPLIT.pending
        if self._measure_pending_bytes() + len(content) > self._config.save_quota_mb * 1e6:
            raise EdgeAdaptError(
                f"{directory} has reached save_quota_mb = {self._config.save_quota_mb}. "
                "Label or remove its images."
            )
        self._workspace.root.mkdir(parents=True, exist_ok=True)
        # The regions are stored first, so that the workspace never has crops without them.
        with self._workspace.edit_state() as state:
            state.class_names = list(dict.fromkeys([*state.class_names, *result.labels]))
            if self._config.regions and state.regions is None:
                state.regions = self._config.regions.to_json()
            # Without --model, `fit` would start from ImageNet, and discard the served model.
            if not state.model_arguments and not self._has_fit_images():
                state.model_arguments = ["--model", str(self._config.bundle)]
                state.model_class_names = list(result.labels)
        path = self._workspace.write_file(content, directory / file_name)
        with self._workspace.edit_state() as state:
            state.predictions[path.name] = Prediction(result.label, result.score)
        self.saved_count += 1
        self.error = None

    def _measure_pending_bytes(self) -> int:
        byte_count = 0
        for path in self._workspace.list_images(SUPPORT_SPLIT.pending):
            with contextlib.suppress(FileNotFoundError):  # `label` has just moved it.
                byte_count += path.stat().st_size
        return byte_count
