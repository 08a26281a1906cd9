"""Open a video file, a network stream, a camera or an iterable through one interface."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np

from edgeadapt_runtime.errors import StreamError, redact_url_credentials
from edgeadapt_runtime.image.color import is_single_frame_array
from edgeadapt_runtime.image.preprocessing import Frame
from edgeadapt_runtime.streams.camera import (
    Camera,
    OpenCvCamera,
    is_camera_name,
    open_v4l2_camera,
    parse_camera,
)
from edgeadapt_runtime.streams.container import UnsupportedSourceError, open_url
from edgeadapt_runtime.streams.gstreamer import GStreamerConnection, get_pipeline_name, is_pipeline
from edgeadapt_runtime.streams.sampling import FrameSampler
from edgeadapt_runtime.streams.video_decoder import DecodedFrame, VideoDecoder

Source: TypeAlias = "str | os.PathLike[str] | int | Iterable[Frame]"

_URL_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "http", "https", "udp", "tcp", "srt")
_URL_PATTERN = re.compile(r"([a-z][a-z0-9+.-]+)://", re.I)
_VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".wmv", ".asf", ".flv", ".3gp", ".ogv"),
    *(".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".mxf", ".dav", ".y4m"),
    *(".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg"),
}


@dataclass(frozen=True)
class ConnectionOptions:
    """How to open a source.

    Attributes:
        timeout: The connection and read timeout in seconds.
        ca_file: The PEM certificates to trust for a URL, instead of the system's.
        fps: The maximum mean frame rate. None yields every frame.
        preferred_frame_size: The (width, height) to request from a camera whose name has no size.
        should_stop: Polled between frames. When it returns true, the source is taken to end.
    """

    timeout: float
    ca_file: str | None
    fps: float | None
    preferred_frame_size: tuple[int, int] | None
    should_stop: Callable[[], bool]


class Connection(Protocol):
    """An open source. Iteration raises `StreamError` if it fails, or if a camera or live URL ends.

    Attributes:
        live: Whether frames arrive at their own rate, regardless of the consumer.
    """

    live: bool

    def __iter__(self) -> Iterator[DecodedFrame]: ...

    def close(self) -> None:
        """Release the file, socket or device."""


def is_camera_or_url(source: object) -> bool:
    """Return whether `source` is a camera, a pipeline or a URL, which can be reopened."""
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        return bool(_URL_PATTERN.match(name) or is_camera_name(name) or is_pipeline(name))
    return isinstance(source, int)


def is_stream_source(name: str) -> bool:
    """Return whether a command-line input is a video file, a camera or a URL, and not images."""
    path = Path(name)
    return is_camera_or_url(name) or (path.suffix.lower() in _VIDEO_SUFFIXES and not path.is_dir())


def get_display_name(source: Source) -> str:
    """Return the name of `source` for messages and output, with any credentials redacted."""
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        if is_pipeline(name):
            return get_pipeline_name(name)
        return redact_url_credentials(name, is_single_url=True)
    return f"camera:{source}" if isinstance(source, int) else "the frame iterable"


def check_source_name(name: str) -> None:
    """Raise `StreamError` for a malformed camera name or an unknown URL scheme."""
    if is_camera_name(name):
        parse_camera(name)
    elif (url_match := _URL_PATTERN.match(name)) and url_match[1].lower() not in _URL_SCHEMES:
        raise UnsupportedSourceError(
            f"The URL scheme must be one of {', '.join(_URL_SCHEMES)}, got {url_match[1]}."
        )


def open_source(source: Source, options: ConnectionOptions) -> Connection:
    """Open any source that `Classifier.stream` accepts.

    Returns:
        The connection, which the caller must close.

    Raises:
        StreamError: The source is of an unsupported type or cannot be opened.
    """
    if isinstance(source, int):
        return _open_camera(Camera(get_display_name(source), source), options)
    if not isinstance(source, str | os.PathLike):
        return _SampledConnection(_IterableConnection(source), options.fps)
    name = os.fspath(source)
    if is_camera_name(name):
        return _open_camera(parse_camera(name), options)
    if is_pipeline(name):
        return GStreamerConnection(name, options.timeout, options.fps, options.should_stop)
    if url_match := _URL_PATTERN.match(name):
        check_source_name(name)
        return _open_url(url_match[0].lower() + name[url_match.end() :], options)
    return VideoDecoder(Path(name), fps=options.fps, should_stop=options.should_stop)


def _open_camera(camera: Camera, options: ConnectionOptions) -> Connection:
    if sys.platform == "linux":
        container = open_v4l2_camera(camera, options.preferred_frame_size)
        return VideoDecoder(
            container, camera.name, fps=options.fps, should_stop=options.should_stop
        )
    return _SampledConnection(OpenCvCamera(camera, options.preferred_frame_size), options.fps)


def _open_url(url: str, options: ConnectionOptions) -> Connection:
    from edgeadapt_runtime.streams import snapshot  # Imported here, because files do not need ssl.

    name = get_display_name(url)
    container = open_url(url, name, options.timeout, options.ca_file)
    if url.startswith("http") and snapshot.has_image_format(container):
        with contextlib.closing(container):
            is_snapshot = snapshot.has_single_image(container)
        if is_snapshot:
            return snapshot.SnapshotConnection(
                url, name, options.timeout, options.ca_file, options.fps, options.should_stop
            )
        container = open_url(url, name, options.timeout, options.ca_file)
    return VideoDecoder(container, name, fps=options.fps, should_stop=options.should_stop)


class _IterableConnection:
    """The application's own iterable of frames."""

    live = False

    def __init__(self, frames: Any) -> None:
        is_single_frame = isinstance(frames, bytes) or is_single_frame_array(frames)
        if is_single_frame or not isinstance(frames, Iterable):
            raise StreamError(
                f"Cannot stream from a {type(frames).__name__}. "
                "Pass a video file, a URL, a camera index or an iterable of frames."
            )
        self._frames = frames

    def __iter__(self) -> Iterator[DecodedFrame]:
        for frame in self._frames:
            yield DecodedFrame(frame)

    def close(self) -> None:
        """Do nothing: the application owns the iterable."""


class _SampledConnection:
    """Limits a connection without timestamps to `fps`, by the frames' time of arrival."""

    def __init__(self, connection: Connection, fps: float | None) -> None:
        self.live = connection.live
        self._connection = connection
        self._sampler = FrameSampler(fps)

    def __iter__(self) -> Iterator[DecodedFrame]:
        unsampled_count = 0
        for frame in self._connection:
            if not self._sampler.select_frame(time.monotonic()):
                unsampled_count += 1
                continue
            # A live iterator is read ahead, and may overwrite its buffer before inference runs.
            needs_copy = self.live and frame.color is None and isinstance(frame.image, np.ndarray)
            image = frame.image.copy() if needs_copy else frame.image
            yield replace(frame, image=image, unsampled_count=unsampled_count)
            unsampled_count = 0

    def close(self) -> None:
        self._connection.close()
