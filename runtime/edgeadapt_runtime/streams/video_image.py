"""A decoded video frame that converts only the pixels that are asked for."""

from __future__ import annotations

from typing import Any

import numpy as np

from edgeadapt_runtime.image.color_space import needs_srgb_conversion
from edgeadapt_runtime.image.preprocessing import Preprocessing
from edgeadapt_runtime.image.regions import Box
from edgeadapt_runtime.image.resize import resize_image
from edgeadapt_runtime.results import DeferredImage
from edgeadapt_runtime.streams.frame_conversion import ColorTags, FrameConverter, Orientation
from edgeadapt_runtime.utils.imports import import_av
from edgeadapt_runtime.utils.types import Uint8Array

# The luma rows and columns per chroma sample, for the 8-bit planar formats.
_CHROMA_STEPS = {
    **dict.fromkeys(("yuv420p", "yuvj420p"), (2, 2)),
    **dict.fromkeys(("yuv422p", "yuvj422p"), (1, 2)),
    **dict.fromkeys(("yuv444p", "yuvj444p"), (1, 1)),
}
# Below this factor, resizing the planes would interpolate chroma that a conversion repeats.
_MIN_DOWNSCALE = 2
# Copying a larger part of the planes takes as long as converting the rest of them.
_MAX_COPIED_FRACTION = 0.5


class VideoImage(DeferredImage):
    """One frame in the decoder's own planes. Sizes and boxes are those of the displayed image.

    `Classifier` accepts it wherever it accepts a frame. An instance is thread-safe.

    Args:
        frame: A PyAV frame.
        orientation: How the frame is displayed.
        converter: The converter of the frame's video.
    """

    def __init__(self, frame: Any, orientation: Orientation, converter: FrameConverter) -> None:
        self._frame = frame
        self._tags = ColorTags.from_frame(frame)
        self._orientation = orientation
        self._converter = converter
        self._pixels: Uint8Array | None = None
        self.height, self.width = orientation.orient_size(frame.height, frame.width)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self.to_bgr(),)  # A PyAV frame cannot be pickled.

    def to_bgr(self) -> Uint8Array:
        """Return uint8 of shape (height, width, 3). Every call returns the same array."""
        if self._pixels is None:
            self._pixels = self._convert_frame(self._frame, "bgr")
        return self._pixels

    def preprocess(self, preprocessing: Preprocessing) -> Uint8Array:
        """Return the model's input, resizing the visible part of the planes before converting it.

        YUV to RGB is affine, so it commutes with resizing, up to rounding and clipping. Any other
        conversion, such as tone mapping, runs first on the whole frame.
        """
        box = Box(*preprocessing.get_visible_box(self.height, self.width))
        height, width = preprocessing.get_resized_size(self.height, self.width)
        if (
            not self._has_8_bit_planes()
            or needs_srgb_conversion(self._tags.primaries, self._tags.transfer)
            or min(box.height / height, box.width / width) < _MIN_DOWNSCALE
        ):
            return preprocessing.apply(self.to_bgr(), "bgr")
        size = self._orientation.orient_size(height, width)
        planes = [
            resize_image(plane, *size, preprocessing.interpolation)
            for plane in self._crop_planes(box)
        ]
        pixel_format = "yuvj444p" if self._frame.format.name.startswith("yuvj") else "yuv444p"
        return preprocessing.apply_padding(self._convert_planes(planes, pixel_format, "rgb"))

    def convert_boxes(self, boxes: list[Box]) -> tuple[Uint8Array, list[Box]]:
        """Return uint8 BGR pixels that contain every one of `boxes`, and the boxes within them."""
        left, right = _align_range([(box.x, box.x + box.width) for box in boxes], self.width)
        top, bottom = _align_range([(box.y, box.y + box.height) for box in boxes], self.height)
        bounds = Box(left, top, right - left, bottom - top)
        if (
            not self._has_8_bit_planes()
            or self.height % 2
            or self.width % 2
            or bounds.height * bounds.width > _MAX_COPIED_FRACTION * self.height * self.width
        ):
            return self.to_bgr(), boxes
        pixels = self._convert_planes(self._crop_planes(bounds), self._frame.format.name, "bgr")
        return pixels, [box._replace(x=box.x - left, y=box.y - top) for box in boxes]

    def _has_8_bit_planes(self) -> bool:
        return self._frame.format.name in _CHROMA_STEPS

    def _crop_planes(self, box: Box) -> list[Uint8Array]:
        """Return views of the Y, U and V samples that cover a displayed box."""
        x, y, width, height = self._orientation.get_stored_box(box, self.height, self.width)
        luma, *chroma_planes = _view_planes(self._frame)
        row_step, column_step = _CHROMA_STEPS[self._frame.format.name]
        rows = slice(y // row_step, -(-(y + height) // row_step))
        columns = slice(x // column_step, -(-(x + width) // column_step))
        return [luma[y : y + height, x : x + width], *(uv[rows, columns] for uv in chroma_planes)]

    def _convert_planes(
        self, planes: list[Uint8Array], pixel_format: str, channel_order: str
    ) -> Uint8Array:
        height, width = planes[0].shape
        frame = import_av().VideoFrame(width, height, pixel_format)
        for destination, plane in zip(_view_planes(frame), planes, strict=True):
            destination[:] = plane
        return self._convert_frame(frame, channel_order)

    def _convert_frame(self, frame: Any, channel_order: str) -> Uint8Array:
        return self._orientation.orient(self._converter.convert(frame, self._tags, channel_order))


def _view_planes(frame: Any) -> list[Uint8Array]:
    return [
        np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:, : plane.width]
        for plane in frame.planes
    ]


def _align_range(ranges: list[tuple[int, int]], side: int) -> tuple[int, int]:
    """Return the bounds of `ranges`, widened to the 16-pixel blocks that FFmpeg converts."""
    starts, ends = zip(*ranges, strict=True)
    return min(starts) // 16 * 16, min(-(-max(ends) // 16) * 16, side)
