"""Validate frame arrays and convert their color formats (BGR, BGRA, gray, NV12) to RGB."""

from __future__ import annotations

import numpy as np

from edgeadapt_runtime.errors import ImageError
from edgeadapt_runtime.image.decoding import ImageDecoding, ImageSource, read_image
from edgeadapt_runtime.image.kernels import import_kernels
from edgeadapt_runtime.utils.types import Uint8Array


def load_pixels(
    frame: ImageSource | Uint8Array,
    color: str | None,
    decoding: ImageDecoding,
    min_side: int | None = None,
) -> tuple[Uint8Array, str]:
    """Return a frame as an array that can be cropped and resized.

    An array is returned without a copy, unless it is NV12.

    Args:
        frame: A uint8 array, or anything that `read_image` accepts.
        color: The color format of an array, one of `COLOR_FORMATS`. Other inputs ignore it.
        decoding: The rules for any input other than an array.
        min_side: Allows reduced-scale JPEG decoding; see `read_image`.

    Returns:
        A uint8 array of shape (H, W) or (H, W, C), with C of 3 or 4, and its channel order:
        "rgb" or "bgr".

    Raises:
        ImageError: The frame cannot be decoded, its dtype or shape is invalid, or it is an array
            and `color` is None.
    """
    if not isinstance(frame, np.ndarray):
        return read_image(frame, min_side, decoding), "rgb"
    if frame.dtype != np.uint8:
        raise ImageError(f"The frame's dtype is {frame.dtype}. Pass uint8 values from 0 to 255.")
    channel_count = _count_channels(frame)
    if channel_count not in (1, 3, 4) or not frame.size:
        raise ImageError(
            f"The frame's shape is {frame.shape}. Pass one frame of shape (height, width, 3), "
            "(height, width, 4) or (height, width)."
        )
    if color is None:
        raise ImageError(
            "An array does not specify its channel order. Create the Classifier with color='bgr' "
            "(frames from OpenCV) or color='rgb'."
        )
    if channel_count == 1:
        frame = frame.reshape(frame.shape[:2])
    if color == "nv12":
        return _convert_nv12_to_rgb(frame), "rgb"
    if color == "gray" and channel_count > 1:
        raise ImageError(f"color is 'gray', but the frame's shape is {frame.shape}.")
    return frame, "bgr" if color.startswith("bgr") else "rgb"


def convert_to_rgb(pixels: Uint8Array, channel_order: str) -> Uint8Array:
    """Convert the output of `load_pixels` to RGB.

    A fourth channel is dropped, not composited: in a camera buffer it is padding, and often zero.

    Args:
        pixels: uint8, shape (H, W) or (H, W, C), with C of 3 or 4.
        channel_order: "rgb" or "bgr".

    Returns:
        uint8, shape (H, W, 3). This is `pixels` itself if no conversion is needed.
    """
    if pixels.ndim == 2:
        return import_kernels().convert_gray_to_rgb(pixels)
    if (channel_order, pixels.shape[2]) == ("rgb", 3):
        return pixels
    return import_kernels().reorder_to_rgb(pixels, channel_order)


def is_single_frame_array(value: object) -> bool:
    """Return whether `value` is one frame, which iteration would wrongly split into pixel rows."""
    return isinstance(value, np.ndarray) and value.ndim < 4 and value.shape[-1] <= 4


def _count_channels(pixels: Uint8Array) -> int:
    """Return the channel count of an image array, or 0 if it has neither 2 nor 3 dimensions."""
    if pixels.ndim == 2:
        return 1
    return pixels.shape[2] if pixels.ndim == 3 else 0


def _convert_nv12_to_rgb(frame: Uint8Array) -> Uint8Array:
    if _count_channels(frame) > 1 or frame.shape[0] % 3 or frame.shape[1] % 2:
        raise ImageError(
            f"The frame's shape is {frame.shape}. An NV12 frame has the shape "
            "(height * 3 / 2, width), with an even height and width."
        )
    return import_kernels().convert_nv12_to_rgb(frame)
