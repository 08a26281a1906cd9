"""Poll a URL that serves one still image, as most IP cameras have."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from edgeadapt_runtime.errors import ImageError, StreamError
from edgeadapt_runtime.image.decoding import read_image
from edgeadapt_runtime.streams import tls
from edgeadapt_runtime.streams.http_client import DownloadError, HttpClient
from edgeadapt_runtime.streams.video_decoder import DecodedFrame
from edgeadapt_runtime.utils.imports import import_av

_DEFAULT_FPS = 1.0
_STOP_POLL_SECONDS = 0.25


def has_image_format(container: Any) -> bool:
    """Return whether FFmpeg identified the content of a PyAV container as still images."""
    return bool(container.format.name == "image2" or container.format.name.endswith("_pipe"))


def has_single_image(container: Any) -> bool:
    """Return whether a container ends after one image, unlike a stream of JPEGs. This reads it."""
    with contextlib.suppress(import_av().FFmpegError):
        packets = (packet for packet in container.demux() if packet.size)
        return len(list(itertools.islice(packets, 2))) < 2
    return True


class SnapshotConnection:
    """Downloads an image `fps` times a second, and decodes it as `Classifier.predict` would.

    Args:
        url: An http or https URL.
        name: How error messages refer to `url`.
        timeout: The connection and read timeout in seconds.
        ca_file: The PEM certificates to trust instead of the system's.
        fps: The polling rate. None means once a second.
        should_stop: Polled between requests. When it returns true, the iteration ends.
    """

    live = True

    def __init__(
        self,
        url: str,
        name: str,
        timeout: float,
        ca_file: str | None,
        fps: float | None,
        should_stop: Callable[[], bool],
    ) -> None:
        is_pinned = bool(ca_file and tls.find_pinned_name(url, ca_file, timeout))
        trusted_file = ca_file or tls.find_system_ca_file()
        context = tls.create_tls_context(trusted_file, checks_hostname=not is_pinned)
        self._client = HttpClient(context, timeout)
        self._url = url
        self._name = name
        self._period = 1 / (fps or _DEFAULT_FPS)
        self._should_stop = should_stop

    def __iter__(self) -> Iterator[DecodedFrame]:
        due_time = time.monotonic()
        while not self._should_stop():
            if (delay := due_time - time.monotonic()) > 0:
                time.sleep(min(delay, _STOP_POLL_SECONDS))
                continue
            due_time = time.monotonic() + self._period
            try:
                pixels = read_image(self._client.download(self._url, {"Cache-Control": "no-cache"}))
            except (DownloadError, ImageError) as error:
                reason = str(error).rstrip(".")
                raise StreamError(f"Cannot read an image from {self._name}: {reason}.") from None
            yield DecodedFrame(np.ascontiguousarray(pixels[..., ::-1]), "bgr")

    def close(self) -> None:
        """Do nothing: each request closes its own connection."""
