"""The iterator that `Classifier.stream` returns: it runs inference on each frame it receives."""

from __future__ import annotations

import contextlib
import time
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from edgeadapt_runtime.errors import StreamError
from edgeadapt_runtime.results import FrameResult, Result
from edgeadapt_runtime.streams.reader import (
    FrameReader,
    ReceivedFrame,
    StreamOptions,
    StreamStatus,
    get_batch_size,
)
from edgeadapt_runtime.streams.sources import Source
from edgeadapt_runtime.utils.latency import LatencyPercentiles, LatencyRecorder
from edgeadapt_runtime.utils.logging import logger

# Maps frames and their color format to each frame's results by region name.
PredictFunction = Callable[["list[Any]", "str | None"], "list[dict[str | None, Result]]"]

# A recording that arrives slowly, as over a network, does not hold back the frames of a batch.
_BATCH_TIMEOUT_SECONDS = 0.25


@dataclass(frozen=True)
class StreamStats:
    """The counters that a stream's `stats` returns.

    Attributes:
        frames: The number of frames classified.
        dropped: The number of frames dropped in favor of a newer one, or skipped as corrupt.
        stalls: The number of times that no frame arrived within the timeout.
        reconnections: The number of times that the source disconnected and was retried.
        age_ms: The `p50`, `p95` and `p99` time from receiving a frame to its result, over the last
            1,000 frames, in milliseconds. None before the first frame.
    """

    frames: int
    dropped: int
    stalls: int
    reconnections: int
    age_ms: LatencyPercentiles | None


class ResultStream:
    """An iterator of `FrameResult`, created by `Classifier.stream`.

    Inference runs on the iterating thread. The source is released by `close`, at the end of a
    `with` block, or when the stream is garbage-collected.

    Attributes:
        name: The source's name, with any credentials redacted.
    """

    def __init__(self, source: Source, predict: PredictFunction, options: StreamOptions) -> None:
        self._reader = FrameReader(source, options)
        self._items = iter(self._reader)
        self._pending_items: deque[ReceivedFrame | StreamStatus] = deque()
        # The results of the first frames in `_pending_items`.
        self._pending_results: deque[dict[str | None, Result]] = deque()
        self._predict = predict
        self._on_status = options.on_status
        self._age_recorder = LatencyRecorder()
        self._dropped_count = 0
        self._last_connection_index = 0
        self._finalizer = weakref.finalize(self, self._reader.close)
        self.name = self._reader.name

    def __enter__(self) -> ResultStream:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def __iter__(self) -> ResultStream:
        return self

    def __next__(self) -> FrameResult:
        while isinstance(item := self._get_next_item(), StreamStatus):
            logger.warning("%s", item.message)
            if self._on_status:
                self._on_status(item)
        if not self._pending_results:
            images = [frame.decoded.image for frame in self._get_batch(item)]
            self._pending_results.extend(self._predict(images, item.decoded.color))
        return self._create_result(item, self._pending_results.popleft())

    def close(self) -> None:
        """End the iteration and release the source. Any thread may call this, repeatedly."""
        self._finalizer()

    def stats(self) -> StreamStats:
        """Return the counters since the stream was opened, and the recent frame age.

        Returns:
            A snapshot with `frames`, `dropped`, `stalls`, `reconnections` and `age_ms`.
        """
        health = self._reader.get_health()
        return StreamStats(
            frames=self._age_recorder.count,
            dropped=self._dropped_count,
            stalls=health.stall_count,
            reconnections=health.reconnection_count,
            age_ms=self._age_recorder.get_percentiles(),
        )

    def _get_next_item(self) -> ReceivedFrame | StreamStatus:
        if not self._finalizer.alive:
            self._pending_items.clear()
        return self._pending_items.popleft() if self._pending_items else next(self._items)

    def _get_batch(self, first_frame: ReceivedFrame) -> list[ReceivedFrame]:
        """Return `first_frame`, and for a recording the following frames that have its size."""
        image = first_frame.decoded.image
        batch = [first_frame]
        batch_size = get_batch_size(first_frame.decoded)
        if first_frame.live or batch_size == 1:
            return batch
        deadline = time.monotonic() + _BATCH_TIMEOUT_SECONDS
        # The reader raises its error again when the pending items have been consumed.
        with contextlib.suppress(StreamError):
            while len(self._pending_items) + 1 < batch_size and (
                item := self._reader.poll(deadline - time.monotonic())
            ):
                self._pending_items.append(item)
        for item in self._pending_items:
            if isinstance(item, StreamStatus):
                break
            if (item.decoded.image.height, item.decoded.image.width) != (image.height, image.width):
                break
            batch.append(item)
        return batch

    def _create_result(
        self, received: ReceivedFrame, results: dict[str | None, Result]
    ) -> FrameResult:
        dropped = received.dropped_count
        resumed = received.connection_index > self._last_connection_index
        self._last_connection_index = received.connection_index
        self._dropped_count += dropped
        self._age_recorder.record(time.monotonic() - received.received_at)
        image = received.decoded.image
        return FrameResult(received.index, received.time, image, dropped, resumed, results)
