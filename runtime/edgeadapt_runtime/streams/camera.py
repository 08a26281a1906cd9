"""Open a local camera: with FFmpeg's V4L2 input on Linux, and with OpenCV elsewhere."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from edgeadapt_runtime.errors import StreamError
from edgeadapt_runtime.streams.container import UnsupportedSourceError, describe_ffmpeg_error
from edgeadapt_runtime.streams.frame_conversion import BT601_MATRIX, UNSPECIFIED
from edgeadapt_runtime.streams.video_decoder import DecodedFrame
from edgeadapt_runtime.utils.imports import import_av, import_opencv

_CAMERA_PATTERN = re.compile(r"(?:camera:(\d{1,3})|(/dev/video\d+|/dev/v4l/[^@]+))(?:@(.*))?")
_SIZE_PATTERN = re.compile(r"([1-9]\d{0,4})[xX]([1-9]\d{0,4})")
# Without a size, V4L2 would keep the one that the previous program set.
_DEFAULT_SIZE = (640, 480)
_OPEN_ADVICE = (
    "Check that it is connected, that no other process is using it, and that this user has "
    "permission to read it."
)


@dataclass(frozen=True)
class Camera:
    """A local camera.

    Attributes:
        name: The name for messages.
        device: Its index, or the path of its V4L2 device.
        required_size: The (width, height) in its name, if any.
    """

    name: str
    device: int | str
    required_size: tuple[int, int] | None = None

    def check_size(self, width: int, height: int) -> None:
        """Raise StreamError if the driver substituted its nearest size for `required_size`."""
        if self.required_size not in (None, (width, height)):
            raise UnsupportedSourceError(
                f"Cannot open {self.name}: the camera does not have that size, and its nearest is "
                f"{width}x{height}."
            )


def is_camera_name(name: str) -> bool:
    """Return whether `name` is "camera:N" or a V4L2 path, with an optional "@" and size."""
    return bool(_CAMERA_PATTERN.fullmatch(name))


def parse_camera(name: str) -> Camera:
    """Parse a name for which `is_camera_name` is true, or raise StreamError."""
    match = _CAMERA_PATTERN.fullmatch(name)
    assert match
    device = match[2] or int(match[1])
    if match[3] is None:
        return Camera(name, device)
    if not (size := _SIZE_PATTERN.fullmatch(match[3])):
        raise UnsupportedSourceError(
            f"A camera's size must be WIDTHxHEIGHT, as in camera:0@1920x1080, got {name}."
        )
    return Camera(name, device, (int(size[1]), int(size[2])))


def open_v4l2_camera(camera: Camera, preferred_size: tuple[int, int] | None) -> Any:
    """Return a PyAV container, at the required size or else the nearest to `preferred_size`."""
    av = import_av()
    path = camera.device if isinstance(camera.device, str) else f"/dev/video{camera.device}"
    size = camera.required_size or preferred_size or _DEFAULT_SIZE
    size_option = {"video_size": f"{size[0]}x{size[1]}"}
    # Uncompressed 1080p saturates USB 2 at 5 frames per second, and some sizes are only in MJPEG.
    formats = [{"input_format": "mjpeg"}, {}]
    if size[0] * size[1] <= _DEFAULT_SIZE[0] * _DEFAULT_SIZE[1]:
        formats.reverse()
    actual_size = None
    for format_option in formats:
        try:
            container = av.open(path, format="v4l2", options=size_option | format_option)
        except av.FFmpegError as error:
            reason = describe_ffmpeg_error(error)
            continue
        codec = container.streams.video[0].codec_context
        if codec.colorspace == UNSPECIFIED:  # A webcam uses BT.601 at every size.
            codec.colorspace = BT601_MATRIX
        actual_size = (codec.width, codec.height)
        if camera.required_size in (None, actual_size):
            return container
        container.close()
    if actual_size:
        camera.check_size(*actual_size)
    raise StreamError(f"Cannot open {camera.name}: {reason}. {_OPEN_ADVICE}")


class OpenCvCamera:
    """A camera on macOS or Windows, where FFmpeg identifies devices differently."""

    live = True

    def __init__(self, camera: Camera, preferred_size: tuple[int, int] | None) -> None:
        cv2 = import_opencv()
        self._camera = camera
        self._capture = cv2.VideoCapture(camera.device, cv2.CAP_ANY)
        if not self._capture.isOpened():
            raise StreamError(f"Cannot open {camera.name}. {_OPEN_ADVICE}")
        if size := camera.required_size or preferred_size:
            self._capture.set(cv2.CAP_PROP_FRAME_WIDTH, size[0])
            self._capture.set(cv2.CAP_PROP_FRAME_HEIGHT, size[1])

    def __iter__(self) -> Iterator[DecodedFrame]:
        while True:
            succeeded, frame = self._capture.read()
            if not succeeded:
                raise StreamError(f"{self._camera.name} stopped delivering frames.")
            self._camera.check_size(frame.shape[1], frame.shape[0])
            yield DecodedFrame(frame, "bgr")

    def close(self) -> None:
        """Release the device."""
        self._capture.release()
