"""Read a GStreamer pipeline, such as that of a CSI camera, from a `gst-launch-1.0` process.

The wheels of PyAV and OpenCV are built without GStreamer, and a process isolates a driver's crash.
"""

from __future__ import annotations

import contextlib
import os
import re
import select
import shlex
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from urllib.parse import unquote

from edgeadapt_runtime.errors import StreamError, redact_url_credentials
from edgeadapt_runtime.streams.container import UnsupportedSourceError
from edgeadapt_runtime.streams.video_decoder import DecodedFrame, VideoDecoder
from edgeadapt_runtime.utils.imports import import_av

_PREFIX = "gstreamer:"
_LAUNCHER = "gst-launch-1.0"
# A source element, with any properties, and a link.
_SOURCE_PATTERN = re.compile(r"\s*\w+src(\s+[\w-]+=.*|\s*)!", re.S)
# A pipeline that was written for OpenCV ends in this element, which is replaced.
_APPSINK_PATTERN = re.compile(r"!\s*appsink\b[^!]*$")
# Matroska carries the size, the timestamps and the color tags with the uncompressed frames.
_SINK = "! videoconvert ! video/x-raw,format={I420,BGR} ! matroskamux streamable=true ! fdsink"
_PROPERTY_PATTERN = re.compile(r"""([\w-]+)\s*=\s*("[^"]*"|'[^']*'|[^\s!]+)""")
_SECRET_NAME_PATTERN = re.compile(r"pw|pass|secret|token|key|auth|user|cookie|header|stream-?id")
_CAMERA_PROPERTIES = ("sensor-id", "device", "camera-name")
_URL_PATTERN = re.compile(r"(?:://[^\s/:]*:(\S+)@)|(?:\?(\S+))")
_POLL_SECONDS = 0.25
_EXIT_TIMEOUT_SECONDS = 0.5
# Camera drivers take several seconds to start.
_STARTUP_TIMEOUT_FACTOR = 3
_BUFFER_BYTES = 1 << 16
_MAX_LOG_LINES = 50


def is_pipeline(name: str) -> bool:
    """Return whether `name` has the prefix "gstreamer:", a source element or an `appsink`."""
    has_element = _SOURCE_PATTERN.match(name) or _APPSINK_PATTERN.search(name)
    return name.startswith(_PREFIX) or bool(has_element)


def get_pipeline_name(pipeline: str) -> str:
    """Return the first element and the property that selects its camera. The rest may be secret."""
    description = pipeline.removeprefix(_PREFIX).partition("!")[0].strip()
    element = re.split(r"[^\w-]", description, maxsplit=1)[0]
    properties = _PROPERTY_PATTERN.finditer(description)
    selectors = [match[0] for match in properties if match[1] in _CAMERA_PROPERTIES]
    return " ".join([_PREFIX + element, *selectors])


class GStreamerConnection:
    """A running pipeline, which is always live.

    Args:
        pipeline: The pipeline as `gst-launch-1.0` takes it, without a sink. No shell reads it.
        timeout: The number of seconds without data after which the pipeline has failed.
        fps: The maximum mean frame rate.
        should_stop: Polled while waiting. When it returns true, the pipeline is taken to end.

    Raises:
        StreamError: GStreamer is not installed, or the pipeline fails before its first frame.
    """

    live = True

    def __init__(
        self, pipeline: str, timeout: float, fps: float | None, should_stop: Callable[[], bool]
    ) -> None:
        av = import_av()
        self._name = get_pipeline_name(pipeline)
        self._pipeline = _APPSINK_PATTERN.sub("", pipeline.removeprefix(_PREFIX))
        self._timeout = _STARTUP_TIMEOUT_FACTOR * timeout
        self._should_stop = should_stop
        self._log_lines: deque[bytes] = deque(maxlen=_MAX_LOG_LINES)
        self._resources = contextlib.ExitStack()
        with self._resources:
            self._start_process()
            try:
                options = {"analyzeduration": "1", "fpsprobesize": "0"}
                container = av.open(self, "r", "matroska", options, buffer_size=_BUFFER_BYTES)
            except av.FFmpegError:
                raise StreamError(f"Cannot open {self._name}: {self._describe_exit()}") from None
            self._decoder = VideoDecoder(container, self._name, fps=fps, should_stop=should_stop)
            self._resources.callback(self._decoder.close)
            self._resources = self._resources.pop_all()
        self._timeout = timeout

    def __iter__(self) -> Iterator[DecodedFrame]:
        with contextlib.suppress(StreamError):
            yield from self._decoder
        raise StreamError(f"{self._name} stopped: {self._describe_exit()}")

    def read(self, size: int) -> bytes:
        """Return up to `size` bytes for FFmpeg, or none at the end or after the timeout."""
        deadline = time.monotonic() + self._timeout
        poller = select.poll()
        poller.register(self._read_descriptor, select.POLLIN)
        while not self._should_stop() and time.monotonic() < deadline:
            if poller.poll(1000 * _POLL_SECONDS):
                return os.read(self._read_descriptor, size)
        self._timeout = 0  # FFmpeg reads again after the end.
        return b""

    def close(self) -> None:
        """End the process."""
        self._resources.close()

    def _start_process(self) -> None:
        # Drivers print to stdout, so the frames have their own pipe.
        self._read_descriptor, write_descriptor = os.pipe()
        self._resources.callback(os.close, self._read_descriptor)
        try:
            arguments = [*shlex.split(self._pipeline), *_SINK.split(), f"fd={write_descriptor}"]
            self._process = subprocess.Popen(
                [_LAUNCHER, "--quiet", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=[write_descriptor],
                env=os.environ | {"LC_ALL": "C.UTF-8"},
                start_new_session=True,  # Ctrl-C must not look like a disconnection.
            )
        except ValueError as error:
            raise UnsupportedSourceError(f"Cannot parse {self._name}: {error}.") from None
        except FileNotFoundError:
            raise UnsupportedSourceError(
                f"{self._name} requires {_LAUNCHER}, which is not on the PATH. On Debian or "
                "Ubuntu: apt install gstreamer1.0-tools gstreamer1.0-plugins-good"
            ) from None
        finally:
            os.close(write_descriptor)
        self._resources.callback(self._stop_process)
        self._log_thread = threading.Thread(target=self._read_log, daemon=True)
        self._log_thread.start()

    def _read_log(self) -> None:
        assert self._process.stderr
        with self._process.stderr as log:
            self._log_lines.extend(log)

    def _stop_process(self) -> None:
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_TIMEOUT_SECONDS)
        self._process.kill()
        self._process.wait()

    def _describe_exit(self) -> str:
        """Return the first error that the process printed, without the pipeline's secrets."""
        self._log_thread.join(_EXIT_TIMEOUT_SECONDS)
        if self._log_thread.is_alive():
            return "it timed out. Check that its source is sending video."
        lines = (line.decode(errors="replace").strip() for line in self._log_lines)
        error_line = next(
            (line for line in lines if line.startswith(("ERROR:", "WARNING: err"))), ""
        )
        reason = error_line.partition(": ")[2].rstrip(".") or "the pipeline ended"
        for secret in _find_secrets(self._pipeline):
            reason = reason.replace(secret, "***")
        return f"{redact_url_credentials(reason)}. Test it with {_LAUNCHER}."


def _find_secrets(pipeline: str) -> list[str]:
    """Return the passwords, queries and secret property values of `pipeline`, longest first."""
    properties = _PROPERTY_PATTERN.findall(pipeline)
    values = [value for name, value in properties if _SECRET_NAME_PATTERN.search(name)]
    values += [password or query for password, query in _URL_PATTERN.findall(pipeline)]
    secrets = {text.strip("\"'") for value in values for text in (value, unquote(value))}
    return sorted(filter(None, secrets), key=len, reverse=True)
