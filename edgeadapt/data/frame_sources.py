"""Read frames from a camera, a URL, a video file or a directory, and subsample videos.

There are two ways to subsample a video:

- `sample_video_frames` decodes every frame and keeps a bounded number of them in memory, at a
  constant stride. `fit` uses it for an unlabelled video.
- `open_frame_source` streams timestamped frames to a caller that selects among them, and makes the
  decoder skip frames of a long video. `collect` uses it.

PyAV is imported only when a video or a stream is opened.
"""

import contextlib
import functools
import itertools
import math
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from edgeadapt_runtime.errors import EdgeAdaptError, StreamError, format_option
from edgeadapt_runtime.image.color import convert_to_rgb
from edgeadapt_runtime.image.decoding import read_image
from edgeadapt_runtime.image.discovery import expand_image_paths
from edgeadapt_runtime.streams.reader import FrameReader, StreamOptions, StreamStatus
from edgeadapt_runtime.streams.sources import is_camera_or_url
from edgeadapt_runtime.streams.video_decoder import DecodedFrame, VideoDecoder, VideoSummary
from edgeadapt_runtime.utils.logging import logger
from edgeadapt_runtime.utils.progress import show_spinner
from edgeadapt_runtime.utils.types import StrPath, Uint8Array

# Decoding dominates the run time of `collect`. Of a longer video, only the key frames are decoded
# if there are at least MIN_KEY_FRAMES, and otherwise only the reference frames.
MAX_FULLY_DECODED_FRAMES = 2000
MIN_KEY_FRAMES = 200
# Common encoders put at most three frames that nothing refers to between two reference frames.
_REFERENCE_FRAME_STRIDE = 4


@dataclass(frozen=True)
class TimestampedFrame:
    """A frame whose pixels are produced on demand.

    Attributes:
        timestamp: Seconds since the start of the source. In a directory, the index of the file.
        name: A file name stem that identifies the frame.
        read_rgb: Returns the pixels, uint8 with shape (H, W, 3).
        path: The image file, if the source is a directory.
    """

    timestamp: float
    name: str
    read_rgb: Callable[[], Uint8Array]
    path: Path | None = None


@dataclass(frozen=True)
class FrameSource:
    """A sequence of frames in order of time.

    Attributes:
        frames: The frames. They can be iterated once.
        end_timestamp: The timestamp at which the sequence ends, if it is known.
        frame_count: The number of frames before any are skipped, if it is known.
        source_id: Identifies a recording across runs, and is stored in the workspace. None for a
            live source.
        start_timestamp: The timestamp at which the sequence starts.
        frame_interval: The longest time between two frames to expect, or 0 if it is unknown.
        segment_starts: The timestamps at which a directory's files move to another subdirectory.
    """

    frames: Iterator[TimestampedFrame]
    end_timestamp: float | None
    frame_count: int | None = None
    source_id: str | None = None
    start_timestamp: float = 0
    frame_interval: float = 0
    segment_starts: Sequence[float] = ()


@dataclass(frozen=True)
class VideoSample:
    """The result of `sample_video_frames`.

    Attributes:
        frames: The preprocessed frames, in order of time.
        found_count: The number of decoded frames, plus one if the video is damaged.
        error: The message of the error for a damaged video, if any.
    """

    frames: list[Uint8Array]
    found_count: int
    error: str | None


def sample_video_frames(
    path: Path, preprocess: Callable[[Uint8Array, str | None], Uint8Array], min_frame_count: int
) -> VideoSample:
    """Sample a whole video at a constant stride, in one pass and in bounded memory.

    The frame count in a video's header can be wrong, so the stride is not computed from it.
    Instead, it doubles whenever the sample reaches twice `min_frame_count`.

    Args:
        path: The video file.
        preprocess: Maps a frame's uint8 pixels and their color format to the array to keep.
        min_frame_count: The sample has at least this many frames, if the video does, and fewer
            than twice as many.

    Returns:
        The sample. If the video is damaged, it covers the intact frames.

    Raises:
        StreamError: The file cannot be opened as a video.
    """
    frames: list[Uint8Array] = []
    stride = 1
    frame_count = 0
    with show_spinner("Reading the video"), _open_video(path) as video:
        try:
            for decoded in video:
                index = frame_count
                frame_count += 1
                if index % stride == 0:
                    frames.append(preprocess(decoded.get_pixels(), decoded.color))
                if len(frames) == 2 * min_frame_count:
                    frames = frames[::2]
                    stride *= 2
        except StreamError as error:
            return VideoSample(frames, frame_count + 1, str(error))
    return VideoSample(frames, frame_count, None)


def open_frame_source(
    source: str | int,
    duration: float | None,
    min_frame_count: int,
    ca_file: StrPath | None = None,
    start: float = 0,
) -> contextlib.AbstractContextManager[FrameSource]:
    """Open a camera, a URL, a video file or a directory of images.

    Args:
        source: A camera index or device name, a URL, or a path.
        duration: The number of seconds to read, or None to read to the end.
        min_frame_count: The number of frames that the caller needs. A long video is not
            subsampled so much that fewer remain.
        ca_file: The PEM certificates to trust for a URL, instead of the system's.
        start: The number of seconds of a video file to skip.

    Returns:
        A context manager that yields the `FrameSource`, and closes the source on exit.

    Raises:
        EdgeAdaptError: `duration` is given for a directory, or `start` is given for anything but
            a video file or is past its end.
    """
    is_stream = isinstance(source, int) or is_camera_or_url(source)
    path = Path(str(source))
    if not is_stream and not path.is_dir():
        return _open_recording(path, start, duration, min_frame_count)
    if start:
        raise EdgeAdaptError(
            f"{format_option('start')} applies to a video file, but the source is "
            f"{'a camera or a URL' if is_stream else 'a directory'}. Omit it."
        )
    if is_stream:
        return _open_stream(source, duration, StreamOptions(ca_file=ca_file))
    if duration:
        raise EdgeAdaptError(
            f"{format_option('duration')} applies to a video or a camera, but {path} is a "
            "directory. Omit it."
        )
    return contextlib.nullcontext(_scan_directory(path))


def _open_video(path: Path) -> contextlib.closing[VideoDecoder]:
    return contextlib.closing(VideoDecoder(path))


def _scan_directory(directory: Path) -> FrameSource:
    paths = sorted(expand_image_paths([directory]), key=_get_natural_sort_key)
    frames = (
        TimestampedFrame(index, path.stem, functools.partial(read_image, path), path)
        for index, path in enumerate(paths)
    )
    return FrameSource(
        frames,
        end_timestamp=len(paths),
        frame_count=len(paths),
        source_id=f"{directory.resolve()} {len(paths)}",
        frame_interval=1,
        segment_starts=[
            index
            for index in range(1, len(paths))
            if paths[index].parent != paths[index - 1].parent
        ],
    )


def _get_natural_sort_key(path: Path) -> str:
    """Zero-pad the numbers in `path`, so that frame9 sorts before frame10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), str(path))


@contextlib.contextmanager
def _open_recording(
    path: Path, start: float, duration: float | None, min_frame_count: int
) -> Iterator[FrameSource]:
    end = start + (duration or math.inf)
    skipped = _scan_video(path, start) if start else VideoSummary(0, 0, 0)
    summary = _scan_video(path, end)
    frame_count = summary.frame_count - skipped.frame_count
    key_frame_count = summary.key_frame_count - skipped.key_frame_count
    if start and not frame_count:
        raise EdgeAdaptError(
            f"{format_option('start')} is {start:g} s, but {path} has no frame "
            f"{'after' if summary.duration < end else 'that soon after'} that. It was read up to "
            f"{summary.duration:g} s."
        )
    decoded_count = frame_count
    with _open_video(path) as video:
        # A file without an index marks every packet as a key frame, so it is decoded in full.
        if skipped.key_frame_count < skipped.frame_count:
            # An intra-refresh stream takes a whole interval between key packets to recover.
            video.skip_to_key_frame(skipped.key_frame_count - 2)
        if frame_count > max(MAX_FULLY_DECODED_FRAMES, _REFERENCE_FRAME_STRIDE * min_frame_count):
            if key_frame_count >= max(MIN_KEY_FRAMES, min_frame_count):
                video.skip_frames("NONKEY")
                decoded_count = key_frame_count
            else:
                video.skip_frames("NONREF")
                decoded_count = frame_count // _REFERENCE_FRAME_STRIDE
        frames = (
            _create_recorded_frame(decoded, decoded.time or 0, f"{path.stem}_")
            for decoded in video
            if (decoded.time or 0) >= start
        )
        yield FrameSource(
            frames=itertools.takewhile(lambda frame: frame.timestamp < end, frames),
            end_timestamp=summary.duration,
            frame_count=frame_count,
            source_id=f"{path.name} {path.stat().st_size}",
            start_timestamp=start,
            frame_interval=(summary.duration - start) / max(decoded_count, 1),
        )


def _scan_video(path: Path, end: float) -> VideoSummary:
    with _open_video(path) as video:
        return video.scan_packets(end)


@contextlib.contextmanager
def _open_stream(
    source: str | int, duration: float | None, options: StreamOptions
) -> Iterator[FrameSource]:
    with contextlib.closing(FrameReader(source, options)) as reader:
        # A stalled camera delivers no timestamp to compare with `duration`, so a timer closes it.
        timer = threading.Timer(duration or 0, reader.close)
        if duration:
            timer.start()
        try:
            yield FrameSource(_iter_stream_frames(reader), duration)
        finally:
            timer.cancel()


def _iter_stream_frames(reader: FrameReader) -> Iterator[TimestampedFrame]:
    start_time = time.monotonic()
    for item in reader:
        if isinstance(item, StreamStatus):
            logger.warning("%s", item.message)
        elif item.live:
            wall_time = datetime.fromtimestamp(item.time).strftime("%Y-%m-%d_%Hh%Mm%S.%f")[:-3]
            read_rgb = functools.partial(_read_rgb, item.decoded)
            yield TimestampedFrame(item.received_at - start_time, f"{wall_time}s", read_rgb)
        else:  # The URL serves a recording, which has its own timestamps.
            yield _create_recorded_frame(item.decoded, item.time, "")


def _create_recorded_frame(
    decoded: DecodedFrame, timestamp: float, name_prefix: str
) -> TimestampedFrame:
    name = name_prefix + _format_timestamp(timestamp)
    return TimestampedFrame(timestamp, name, functools.partial(_read_rgb, decoded))


def _read_rgb(decoded: DecodedFrame) -> Uint8Array:
    return convert_to_rgb(decoded.get_pixels(), "bgr")


def _format_timestamp(seconds: float) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}h{minutes % 60:02}m{milliseconds / 1000:06.3f}s"
