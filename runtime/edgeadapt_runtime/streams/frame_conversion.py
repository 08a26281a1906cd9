"""Convert a decoded video frame to 8-bit pixels, as an SDR display shows it."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from edgeadapt_runtime.image.color_space import convert_to_srgb, needs_srgb_conversion
from edgeadapt_runtime.image.regions import Box
from edgeadapt_runtime.utils.imports import import_av
from edgeadapt_runtime.utils.types import Uint8Array

# ITU-T H.273 codes. The matrices that FFmpeg's scaler supports map to themselves, and BT.2020's
# constant-luminance variant to its closest approximation.
UNSPECIFIED = 2
BT601_MATRIX = 6
_BT709_MATRIX = 1
_YCGCO_MATRIX = 8
_BT2020_MATRIX = 9
_SUPPORTED_MATRICES = {1: 1, 4: 4, 5: 5, 6: 6, 7: 7, 9: 9, 10: _BT2020_MATRIX}
_BT2020_PRIMARIES = 9


class ColorTags(NamedTuple):
    """A frame's ITU-T H.273 codes, and FFmpeg's code of its range."""

    matrix: int
    primaries: int
    transfer: int
    color_range: int

    @classmethod
    def from_frame(cls, frame: Any) -> ColorTags:
        """Read the tags of a PyAV frame. A missing or unsupported matrix is inferred."""
        matrix = frame.colorspace
        if matrix != _YCGCO_MATRIX or frame.format.is_rgb:
            matrix = _SUPPORTED_MATRICES.get(matrix) or _guess_matrix(frame)
        return cls(matrix, frame.color_primaries, frame.color_trc, frame.color_range)


@dataclass(frozen=True)
class Orientation:
    """How a stored frame is displayed: optionally transposed, and then flipped."""

    is_transposed: bool = False
    flips_rows: bool = False
    flips_columns: bool = False

    @classmethod
    def from_frame(cls, frame: Any) -> Orientation:
        """Read a PyAV frame's display matrix, which shows (x, y) at (ax + cy, bx + dy)."""
        side_data = frame.side_data.get("DISPLAYMATRIX")
        if side_data is None:
            return cls()
        a, b, _, c, d, *_ = np.frombuffer(side_data, np.int32).tolist()
        return cls(True, b < 0, c < 0) if abs(b) > abs(a) else cls(False, d < 0, a < 0)

    def orient(self, pixels: Uint8Array) -> Uint8Array:
        """Return stored pixels, of shape (H, W, 3), as a contiguous displayed image."""
        if self.is_transposed:
            pixels = pixels.swapaxes(0, 1)
        row_step = -1 if self.flips_rows else 1
        column_step = -1 if self.flips_columns else 1
        return np.ascontiguousarray(pixels[::row_step, ::column_step])

    def orient_size(self, height: int, width: int) -> tuple[int, int]:
        """Convert a stored (height, width) to the displayed one, or the reverse."""
        return (width, height) if self.is_transposed else (height, width)

    def get_stored_box(self, box: Box, displayed_height: int, displayed_width: int) -> Box:
        """Return the box of the stored frame that is displayed at `box`."""
        x = displayed_width - box.x - box.width if self.flips_columns else box.x
        y = displayed_height - box.y - box.height if self.flips_rows else box.y
        if self.is_transposed:
            return Box(y, x, box.height, box.width)
        return Box(x, y, box.width, box.height)


class FrameConverter:
    """Converts the frames of one video. An instance is thread-safe."""

    def __init__(self) -> None:
        # A reformatter is slow to set up for a format, so each kind of conversion has its own.
        self._reformatters: dict[tuple[str, str], Any] = {}
        self._lock = threading.Lock()

    def convert(self, frame: Any, tags: ColorTags, channel_order: str) -> Uint8Array:
        """Return a PyAV frame as uint8 "rgb" or "bgr" of shape (H, W, 3), replacing its tags."""
        if tags.matrix == _YCGCO_MATRIX:
            planes = self._reformat(frame, tags, format="yuv444p", dst_color_range="JPEG")
            y, cg, co = planes.astype(np.int16)
            channels = np.dstack([y - cg + co, y + cg - 128, y - cg - co + 256])
            pixels = channels.clip(0, 255).astype(np.uint8)
        elif needs_srgb_conversion(tags.primaries, tags.transfer):
            deep_pixels = self._reformat(frame, tags, format="rgb48le")
            pixels = convert_to_srgb(deep_pixels, tags.primaries, tags.transfer)
        else:
            return self._reformat(frame, tags, format=f"{channel_order}24")
        return pixels if channel_order == "rgb" else pixels[..., ::-1]

    def _reformat(self, frame: Any, tags: ColorTags, **options: str) -> Uint8Array:
        key = (frame.format.name, options["format"])
        with self._lock:
            if key not in self._reformatters:
                self._reformatters[key] = import_av().video.reformatter.VideoReformatter()
            # The scaler applies only the matrix, but rejects a frame with a rare value in any tag.
            frame.colorspace = _SUPPORTED_MATRICES.get(tags.matrix, BT601_MATRIX)
            frame.color_range = tags.color_range
            frame.color_primaries = UNSPECIFIED
            frame.color_trc = UNSPECIFIED
            # The cores are already shared between the decoder and the network.
            return self._reformatters[key].reformat(frame, threads=1, **options).to_ndarray()


def _guess_matrix(frame: Any) -> int:
    """Return the YUV matrix of a frame without a usable tag: BT.709 for HD, and BT.601 for SD."""
    if frame.color_primaries == _BT2020_PRIMARIES:
        return _BT2020_MATRIX
    short_side, long_side = sorted((frame.width, frame.height))
    return _BT709_MATRIX if long_side >= 1280 or short_side > 576 else BT601_MATRIX
