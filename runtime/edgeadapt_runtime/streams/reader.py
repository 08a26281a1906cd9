"""Read a source on a background thread into a frame queue, reconnecting when it fails."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from edgeadapt_runtime.errors import InvalidOptionError, StreamError, StreamOverflow
from edgeadapt_runtime.streams.container import UnsupportedSourceError
from edgeadapt_runtime.streams.sources import (
    Connection,
    ConnectionOptions,
    Source,
    get_display_name,
    is_camera_or_url,
    open_source,
)
from edgeadapt_runtime.streams.video_decoder import DecodedFrame
from edgeadapt_runtime.streams.video_image import VideoImage

# The delay between connection attempts doubles from the initial value to the maximum.
_INITIAL_RETRY_SECONDS = 0.25
_MAX_RETRY_SECONDS = 2.0
# A recording is classified in batches, in which each core runs its own frames, while the next batch
# is decoded. Its frames stay in memory, so a batch is limited in pixels too.
_MAX_BATCH_SIZE = 16
_MAX_BATCH_PIXELS = _MAX_BATCH_SIZE * 1920 * 1088
_MAX_QUEUED_STATUSES = 16
_JOIN_TIMEOUT_SECONDS = 1.0
_MIN_FPS = 1e-5
# The multiple of the timeout within which the first frame must arrive. It is above 1 because a
# stream is joined between key frames, which some cameras send only every 10 to 20 seconds.
_FIRST_FRAME_TIMEOUT_FACTOR = 6


@dataclass(frozen=True)
class StreamStatus:
    """A change in the state of a source, which `Classifier.stream` passes to `on_status`.

    Attributes:
        state: "stalled" (no frame within the timeout), "disconnected" or "resumed".
        message: A description for a log, without credentials.
    """

    state: str
    message: str


@dataclass(frozen=True)
class SourceHealth:
    """The snapshot that `FrameReader.get_health` returns.

    Attributes:
        state: "connecting", "streaming", "stalled" or "disconnected"; or, once nothing more will be
            read, "finished", "failed" or "closed".
        message: The cause of "stalled", "disconnected" or "failed", without credentials.
        frame_count: The number of frames received, after `fps` is applied.
        dropped_count: The number of frames replaced by a newer one, or skipped as corrupt.
        stall_count: The number of times that no frame arrived within the timeout.
        reconnection_count: The number of times that the source disconnected.
    """

    state: str
    message: str | None
    frame_count: int
    dropped_count: int
    stall_count: int
    reconnection_count: int


@dataclass(frozen=True)
class StreamOptions:
    """The keyword arguments of `Classifier.stream`, which documents them.

    Attributes:
        preferred_frame_size: The (width, height) to request from a camera whose name has no size.
    """

    fps: float | None = None
    realtime: bool = False
    live: bool | None = None
    every_frame: bool = False
    backlog: int = 64
    timeout: float = 5.0
    wait_for_source: bool = False
    on_status: Callable[[StreamStatus], object] | None = None
    ca_file: str | os.PathLike[str] | None = None
    preferred_frame_size: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        if self.fps is not None and not _MIN_FPS <= self.fps < math.inf:
            raise InvalidOptionError("fps", self.fps, f"must be finite and at least {_MIN_FPS:.5f}")
        if self.backlog < 1:
            raise InvalidOptionError("backlog", self.backlog, "must be at least 1")
        if not 0 < self.timeout <= threading.TIMEOUT_MAX:
            requirement = f"must be above 0 and at most {threading.TIMEOUT_MAX:.0f} seconds"
            raise InvalidOptionError("timeout", self.timeout, requirement)
        if self.ca_file is not None:
            from edgeadapt_runtime.streams.tls import check_ca_file

            check_ca_file(self.ca_file)


@dataclass(frozen=True)
class ReceivedFrame:
    """A decoded frame with its position in the stream.

    Attributes:
        decoded: The frame.
        index: The zero-based frame number, which counts omitted and corrupt frames too.
        time: Seconds from the start of a video file, or else the Unix time of receipt.
        connection_index: The number of reconnections before this frame.
        received_at: The `time.monotonic()` of receipt.
        live: Whether the source is live.
        dropped_count: The number of frames replaced by a newer one, or skipped as corrupt, since
            the previous frame that the consumer got. It excludes those that `fps` omitted.
    """

    decoded: DecodedFrame
    index: int
    time: float
    connection_index: int
    received_at: float
    live: bool
    dropped_count: int


class FrameReader:
    """An iterable of a source's frames and status changes, for a single consumer thread.

    One thread can consume several readers: give them the same `on_ready`, such as an event's `set`,
    and call `poll` on each.

    Args:
        source: Any source that `open_source` accepts.
        options: The rate, queueing, timeout and retry behavior. With `wait_for_source`, the
            constructor does not block on a camera or a URL.
        on_ready: Called on the reader's thread when `poll` has something new. It must not block.

    Attributes:
        name: The source's name, without credentials.

    Raises:
        StreamError: The source cannot be opened, unless `options.wait_for_source` applies.
    """

    def __init__(
        self, source: Source, options: StreamOptions, on_ready: Callable[[], object] = lambda: None
    ) -> None:
        self.name = get_display_name(source)
        self._source = source
        self._options = options
        self._on_ready = on_ready
        # The sampler selects a frame up to half a period early, and the next as late.
        self._stall_timeout = options.timeout + (2 / options.fps if options.fps else 0)
        self._frame_index = -1
        # Guards the queues, counters and flags below, and is notified when any of them changes.
        self._condition = threading.Condition()
        self._frame_queue: deque[ReceivedFrame] = deque()
        self._status_queue: deque[StreamStatus] = deque(maxlen=_MAX_QUEUED_STATUSES)
        self._frame_count = 0
        self._dropped_count = 0
        self._stall_count = 0
        self._reconnection_count = 0
        self._is_closed = False
        self._is_finished = False
        # The stall or disconnection since the last frame, if any.
        self._interruption: StreamStatus | None = None
        self._error: BaseException | None = None
        self._can_reopen = is_camera_or_url(source)
        self._requires_first_frame = self._can_reopen and not options.wait_for_source
        defer_connection = options.wait_for_source and self._can_reopen
        self._initial_connection = None if defer_connection else self._open_connection()
        self._last_frame_time = time.monotonic()
        self._thread = threading.Thread(
            target=self._run_reader_thread, name="edgeadapt reader", daemon=True
        )
        # The application's own iterable is consumed on its thread, without prefetching.
        self._is_synchronous = not options.live and not isinstance(source, int | str | os.PathLike)
        if not self._is_synchronous:
            self._thread.start()

    def __iter__(self) -> Iterator[ReceivedFrame | StreamStatus]:
        if self._is_synchronous:
            connection = self._initial_connection or ()
            for decoded in itertools.takewhile(lambda _: not self._is_closed, connection):
                yield self._create_received_frame(decoded, live=False)
            return
        while item := self.poll(math.inf):
            yield item

    @property
    def is_exhausted(self) -> bool:
        """Whether the reader is closed, or `poll` has returned the last item of the source."""
        with self._condition:
            has_pending_item = bool(self._frame_queue or self._status_queue or self._error)
            return self._is_closed or (self._is_finished and not has_pending_item)

    def poll(self, timeout: float = 0.0) -> ReceivedFrame | StreamStatus | None:
        """Return the next status or frame, or None after `timeout` seconds or if `is_exhausted`.

        A stall is detected here and in `get_health`, and does not call `on_ready`.

        Raises:
            StreamError: The source failed and will not be retried.
        """
        deadline = time.monotonic() + timeout
        with self._condition:
            while not self.is_exhausted:
                next_check_time = self._check_timeouts()
                if self._status_queue:
                    return self._status_queue.popleft()
                if self._frame_queue:
                    self._condition.notify_all()
                    return self._frame_queue.popleft()
                if self._error:
                    raise self._error
                if time.monotonic() >= deadline:
                    break
                wait_seconds = min(deadline, next_check_time) - time.monotonic()
                self._condition.wait(min(wait_seconds, threading.TIMEOUT_MAX))
        return None

    def get_health(self) -> SourceHealth:
        """Return the source's state and counters. Any thread may call this; it does not block."""
        with self._condition:
            self._check_timeouts()
            message = None
            if self._is_closed:
                state = "closed"
            elif self._error:
                state = "failed"
                message = str(self._error)
            elif self._is_finished:
                state = "finished"
            elif self._interruption:
                state = self._interruption.state
                message = self._interruption.message
            else:
                state = "streaming" if self._frame_count else "connecting"
            return SourceHealth(
                state,
                message,
                self._frame_count,
                self._dropped_count,
                self._stall_count,
                self._reconnection_count,
            )

    def close(self, timeout: float = _JOIN_TIMEOUT_SECONDS) -> None:
        """End the iteration at once, and release the source. Any thread may call this, repeatedly.

        Args:
            timeout: The number of seconds to wait for the release. A blocked read cannot be
                interrupted, so its daemon thread releases the source when the read times out.
        """
        with self._condition:
            self._is_closed = True
            self._frame_queue.clear()
            self._condition.notify_all()
        if not self._is_synchronous and self._thread is not threading.current_thread():
            self._thread.join(timeout)

    def _should_stop(self) -> bool:
        return self._is_closed or self._error is not None

    def _check_timeouts(self) -> float:
        """Report an overdue frame, and return the monotonic time at which to check again.

        The caller holds `_condition`.
        """
        if self._is_finished or self._is_synchronous or self._should_stop():
            return math.inf
        is_first_frame_missing = self._requires_first_frame and not self._frame_count
        if self._interruption and not is_first_frame_missing:
            return math.inf
        if self._frame_queue and not self._frame_queue[0].live:  # The reader awaits the consumer.
            return math.inf
        timeout = self._stall_timeout
        if is_first_frame_missing:
            timeout = _FIRST_FRAME_TIMEOUT_FACTOR * self._options.timeout
        if time.monotonic() < self._last_frame_time + timeout:
            return self._last_frame_time + timeout
        message = f"{self.name} delivered no frame for {timeout:g} s."
        if is_first_frame_missing:
            self._error = _create_no_frame_error(message)
        else:
            self._stall_count += 1
            self._report_interruption("stalled", message)
        return math.inf

    def _report_interruption(self, state: str, message: str) -> None:
        """Queue a status. The caller holds `_condition`."""
        self._interruption = StreamStatus(state, message)
        self._status_queue.append(self._interruption)
        self._condition.notify_all()

    def _open_connection(self) -> Connection:
        options = self._options
        ca_file = None if options.ca_file is None else os.fspath(options.ca_file)
        connection_options = ConnectionOptions(
            options.timeout, ca_file, options.fps, options.preferred_frame_size, self._should_stop
        )
        return open_source(self._source, connection_options)

    def _run_reader_thread(self) -> None:
        try:
            self._read_with_reconnection()
        except BaseException as error:  # The application's iterator may raise any exception.
            self._error = self._error or error
        with self._condition:
            self._is_finished = True
            self._condition.notify_all()
        self._on_ready()

    def _read_with_reconnection(self) -> None:
        connection = self._initial_connection
        self._initial_connection = None
        retry_seconds = _INITIAL_RETRY_SECONDS
        reported_frame_count = -1
        while True:
            is_recording = False
            try:
                connection = connection or self._open_connection()
                is_recording = not connection.live
                with contextlib.closing(connection):
                    self._read_connection(connection)
                return
            except StreamError as error:
                is_permanent = isinstance(error, StreamOverflow | UnsupportedSourceError)
                if is_permanent or is_recording or not self._can_reopen:
                    raise
                message = str(error)
            connection = None
            with self._condition:
                if self._should_stop():
                    return
                if self._requires_first_frame and not self._frame_count:
                    raise _create_no_frame_error(message)
                if self._frame_count > reported_frame_count:  # Once per outage.
                    reported_frame_count = self._frame_count
                    retry_seconds = _INITIAL_RETRY_SECONDS
                    self._check_timeouts()
                    self._reconnection_count += 1
                    self._report_interruption("disconnected", message)
            self._on_ready()
            with self._condition:
                if self._condition.wait_for(self._should_stop, retry_seconds):
                    return
            retry_seconds = min(2 * retry_seconds, _MAX_RETRY_SECONDS)

    def _read_connection(self, connection: Connection) -> None:
        is_paced = self._options.realtime and not connection.live
        connection.live = connection.live or is_paced or bool(self._options.live)
        start_time = None
        for decoded in connection:
            if is_paced and decoded.time is not None:
                start_time = start_time or time.monotonic() - decoded.time
                delay = start_time + decoded.time - time.monotonic()
                with self._condition:
                    self._last_frame_time += max(delay, 0)  # A gap in a recording is not a stall.
                    self._condition.wait_for(self._should_stop, delay)
            self._enqueue_frame(decoded, connection.live)
            if self._should_stop():
                return
            self._on_ready()

    def _enqueue_frame(self, decoded: DecodedFrame, live: bool) -> None:
        with self._condition:
            frame = self._create_received_frame(decoded, live)
            if not live:
                capacity = get_batch_size(decoded)
                self._condition.wait_for(
                    lambda: len(self._frame_queue) < capacity or self._is_closed
                )
            elif not self._options.every_frame:
                if self._frame_queue:
                    self._dropped_count += 1
                    replaced_count = 1 + self._frame_queue.pop().dropped_count
                    frame = replace(frame, dropped_count=frame.dropped_count + replaced_count)
            elif len(self._frame_queue) >= self._options.backlog:
                raise StreamOverflow(
                    f"Frame {frame.index} of {self.name} was lost, because the backlog of "
                    f"{len(self._frame_queue)} frames is full. "
                    "Lower the frame rate, or use a faster model."
                )
            if self._interruption:
                self._interruption = None
                message = f"{self.name} is delivering frames."
                self._status_queue.append(StreamStatus("resumed", message))
            self._last_frame_time = time.monotonic()
            self._frame_queue.append(frame)
            self._condition.notify_all()

    def _create_received_frame(self, decoded: DecodedFrame, live: bool) -> ReceivedFrame:
        self._frame_index += 1 + decoded.skipped_count + decoded.unsampled_count
        self._frame_count += 1
        self._dropped_count += decoded.skipped_count
        return ReceivedFrame(
            decoded=decoded,
            index=self._frame_index,
            time=time.time() if live or decoded.time is None else decoded.time,
            connection_index=self._reconnection_count,
            received_at=time.monotonic(),
            live=live,
            dropped_count=decoded.skipped_count,
        )


def get_batch_size(decoded: DecodedFrame) -> int:
    """Return the number of such frames of a recording to prefetch, and to classify together."""
    if not isinstance(decoded.image, VideoImage):
        return 1
    pixel_count = decoded.image.height * decoded.image.width
    return max(1, min(_MAX_BATCH_SIZE, _MAX_BATCH_PIXELS // pixel_count))


def _create_no_frame_error(message: str) -> StreamError:
    return StreamError(
        f"The source opened but never gave a frame: {message} Check that it is sending video."
    )
