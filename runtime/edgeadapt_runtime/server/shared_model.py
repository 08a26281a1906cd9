"""One bundle's classifier, shared by its cameras: dynamic batching and automatic reloading."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import timeit
from collections import deque
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edgeadapt_runtime.backends.base import THREADS_ENVIRONMENT_VARIABLE
from edgeadapt_runtime.errors import EdgeAdaptError, ImageError
from edgeadapt_runtime.image.loader import BATCH_SIZE
from edgeadapt_runtime.image.preprocessing import Frame, Preprocessing
from edgeadapt_runtime.image.regions import Regions
from edgeadapt_runtime.inference.classifier import Classifier
from edgeadapt_runtime.inference.frame_inference import load_regions, preprocess_frame
from edgeadapt_runtime.results import Result
from edgeadapt_runtime.server.config import InferenceConfig, describe_error
from edgeadapt_runtime.streams.video_image import VideoImage
from edgeadapt_runtime.utils.logging import logger
from edgeadapt_runtime.utils.text import summarize_error
from edgeadapt_runtime.utils.types import Uint8Array

# A rejected bundle is also retried when its files are unchanged, in case the disk was full.
_RELOAD_RETRY_SECONDS = 60.0
# Splitting an image across cores costs CPU time, because the pool's threads busy-wait. So a model
# runs on one thread if its cameras then use at most this fraction of a core.
_MAX_SINGLE_THREAD_UTILIZATION = 0.5


class _Request(NamedTuple):
    images: list[Uint8Array]
    future: Future[list[Result]]


class SharedModel:
    """A classifier that combines the images of concurrent callers into batches.

    No call waits for a batch to fill: a batch has the images that arrived during the previous
    one. Callers decode and resize on their own threads.

    Args:
        path: The bundle.
        config: The `[inference]` table.
        image_rate: The images per second that its cameras need, or None if that is unknown.

    Attributes:
        path: The bundle.
        classifier: The classifier, for its labels and counters.
        inference_error: Why the latest batch failed, or None if it succeeded.
        reload_error: Why the bundle on disk is not the one in use, or None.
        batch_count: The number of batches that have run.
        reload_count: The number of times that a new bundle was loaded.
        thread_count: The classifier's `threads` argument.
    """

    def __init__(
        self, path: Path, config: InferenceConfig, image_rate: float | None = None
    ) -> None:
        self.path = path
        self._file_metadata = _read_file_metadata(path)
        self._config = config
        is_automatic = not config.threads and THREADS_ENVIRONMENT_VARIABLE not in os.environ
        self._image_rate = image_rate if is_automatic else None
        self.thread_count = 1 if self._image_rate else config.threads
        self.classifier = self._load_classifier(self.thread_count)
        self._remove_thread_limit_if_slow()
        self.reload_count = 0
        self.inference_error: str | None = None
        self.reload_error: str | None = None
        self.batch_count = 0
        self._retry_time = 0.0
        self._requests: deque[_Request] = deque()
        self._batch_lock = threading.Lock()

    def predict(
        self, frame: Frame | VideoImage, color: str | None, regions: Regions | None
    ) -> dict[str | None, Result]:
        """Return the results by region name, or the whole frame's result under the key None."""
        # A reload between preprocessing and inference can change the input size or the crop.
        while True:
            preprocessing = self.classifier.preprocessing
            try:
                results = self._predict_with(preprocessing, frame, color, regions)
            except ImageError:
                if preprocessing == self.classifier.preprocessing:
                    raise
            else:
                if preprocessing == self.classifier.preprocessing:
                    return results

    def reload_if_changed(self) -> bool:
        """Load the bundle again if its files have changed. Return whether the model is new."""
        file_metadata = _read_file_metadata(self.path)
        is_retry_due = self.reload_error and time.monotonic() >= self._retry_time
        if file_metadata == self._file_metadata and not is_retry_due:
            return False
        self._file_metadata = file_metadata
        try:
            is_reloaded = self.classifier.reload(allow_new_labels=True)
        except (EdgeAdaptError, OSError) as error:
            if (message := describe_error(error)) != self.reload_error:
                logger.warning("The previous model remains in use: %s", message)
            self.reload_error = message
            self._retry_time = time.monotonic() + _RELOAD_RETRY_SECONDS
            return False
        self.reload_error = None
        if is_reloaded:
            logger.info("Loaded the new bundle at %s.", self.path)
            self.reload_count += 1
            # On an error, the new model keeps serving on one thread.
            with contextlib.suppress(EdgeAdaptError, OSError):
                self._remove_thread_limit_if_slow()
        return is_reloaded

    def _load_classifier(self, threads: int | None) -> Classifier:
        config = self._config
        return Classifier(
            self.path, backend=config.backend, precision=config.precision, threads=threads
        )

    def _remove_thread_limit_if_slow(self) -> None:
        """Load the model with the default thread count if one thread is too slow for its rate."""
        if not self._image_rate or self.thread_count is None:
            return
        classifier = self.classifier
        preprocessing = classifier.preprocessing
        images = np.zeros((1, preprocessing.height, preprocessing.width, 3), np.uint8)
        seconds = min(
            timeit.repeat(lambda: classifier.predict_preprocessed(images), repeat=5, number=1)
        )
        if seconds * self._image_rate > _MAX_SINGLE_THREAD_UTILIZATION:
            self.classifier = self._load_classifier(None)
            self.thread_count = None

    def _predict_with(
        self,
        preprocessing: Preprocessing,
        frame: Frame | VideoImage,
        color: str | None,
        regions: Regions | None,
    ) -> dict[str | None, Result]:
        if regions is None:
            return {None: self._infer([preprocess_frame(preprocessing, frame, color)])[0]}
        pixels, channel_order, boxes = load_regions(preprocessing, frame, color, regions)
        crops = [pixels[y : y + height, x : x + width] for x, y, width, height in boxes]
        box_preprocessing = replace(preprocessing, crop=None)
        results = []
        for start in range(0, len(crops), BATCH_SIZE):
            batch = crops[start : start + BATCH_SIZE]
            results += self._infer([box_preprocessing.apply(crop, channel_order) for crop in batch])
        return dict(zip(regions.boxes, results, strict=True))

    def _infer(self, images: list[Uint8Array]) -> list[Result]:
        request = _Request(images, Future())
        self._requests.append(request)
        with self._batch_lock:
            while not request.future.done():
                self._run_batch(self._dequeue_batch())
        return request.future.result()

    def _dequeue_batch(self) -> list[_Request]:
        """Remove the oldest requests that have one image shape, up to about `BATCH_SIZE` images."""
        batch = [self._requests.popleft()]
        shape = batch[0].images[0].shape
        while self._requests and self._requests[0].images[0].shape == shape:
            if sum(len(request.images) for request in batch) >= BATCH_SIZE:
                break
            batch.append(self._requests.popleft())
        return batch

    def _run_batch(self, batch: list[_Request]) -> None:
        try:
            images = np.stack([image for request in batch for image in request.images])
            results = iter(self.classifier.predict_preprocessed(images))
        except Exception as error:  # Each caller raises it on its own thread.
            if not isinstance(error, ImageError):
                self.inference_error = summarize_error(error)
            for request in batch:
                request.future.set_exception(error)
            return
        self.inference_error = None
        self.batch_count += 1
        for request in batch:
            request.future.set_result([next(results) for _ in request.images])


def _read_file_metadata(bundle: Path) -> set[tuple[str, int, int, int]]:
    """Return a value that changes when a file of the bundle is written, replaced or removed."""
    metadata = set()
    with contextlib.suppress(OSError):  # The bundle is being replaced.
        for path in bundle.iterdir() if bundle.is_dir() else [bundle]:
            status = path.stat()
            metadata.add((path.name, status.st_ino, status.st_size, status.st_ctime_ns))
    return metadata
