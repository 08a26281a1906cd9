"""Crop, resize and pad a frame to the model's input size. Training and inference share this."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from edgeadapt_runtime.errors import EdgeAdaptError, ImageError, check_choice, format_option
from edgeadapt_runtime.image.color import convert_to_rgb, load_pixels
from edgeadapt_runtime.image.decoding import (
    DEFAULT_DECODING,
    ImageDecoding,
    ImageSource,
    describe_image,
)
from edgeadapt_runtime.image.regions import Box, scale_boxes
from edgeadapt_runtime.image.resize import INTERPOLATIONS, RESIZE_MODES, resize_image
from edgeadapt_runtime.utils.types import Uint8Array

Frame: TypeAlias = "ImageSource | Uint8Array"

MAX_INPUT_SIDE = 4096
# A large JPEG is decoded at 1/2, 1/4 or 1/8 scale if its sides then remain at least
# _DECODE_SIZE_FACTOR times the input size and at least _MIN_DECODE_SIDE pixels.
_DECODE_SIZE_FACTOR = 1.6
_MIN_DECODE_SIDE = 300


@dataclass(frozen=True)
class Crop:
    """The rectangle to classify, in pixels of a `frame_width` x `frame_height` frame."""

    x: int
    y: int
    width: int
    height: int
    frame_width: int
    frame_height: int

    def __post_init__(self) -> None:
        fits_horizontally = 0 <= self.x < self.x + self.width <= self.frame_width
        fits_vertically = 0 <= self.y < self.y + self.height <= self.frame_height
        if not (fits_horizontally and fits_vertically):
            raise EdgeAdaptError(
                f"The crop {self} does not lie inside the {self.frame_width}x{self.frame_height} "
                f"frame. Specify {format_option('crop')} as X,Y,WIDTH,HEIGHT in pixels."
            )

    def __str__(self) -> str:
        return f"{self.x},{self.y},{self.width},{self.height}"

    def to_json(self) -> dict[str, int]:
        """Return the `preprocessing.crop` object of the model metadata."""
        return {
            "x": self.x,
            "y": self.y,
            "width": self.width,
            "height": self.height,
            "frame_width": self.frame_width,
            "frame_height": self.frame_height,
        }

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Crop:
        """Parse the output of `to_json`."""
        return cls(
            x=document["x"],
            y=document["y"],
            width=document["width"],
            height=document["height"],
            frame_width=document["frame_width"],
            frame_height=document["frame_height"],
        )


@dataclass(frozen=True)
class Preprocessing:
    """The transform from a frame to the model's input. The graph does the normalization.

    Attributes:
        height: Input height in pixels.
        width: Input width in pixels.
        resize: "squash" stretches the frame to the input size, "center" keeps the aspect ratio and
            center-crops, and "pad" keeps the aspect ratio and letterboxes.
        crop_pct: The fraction of each side that a further center crop keeps, as in timm.
        interpolation: "bilinear" or "bicubic".
        fill: The RGB color of the padding.
        crop: A fixed rectangle that is cropped from the frame before everything else. It scales to
            a frame of another size with the same aspect ratio.
        decoding: The rules for the color profile and the bit depth of an image file.
        box_margin: The fraction of a bounding box's width or height by which each side is extended
            before it is cropped. `apply` does not use it.
    """

    height: int
    width: int
    resize: str = "squash"
    crop_pct: float = 1.0
    interpolation: str = "bilinear"
    fill: tuple[int, ...] = (0, 0, 0)
    crop: Crop | None = None
    decoding: ImageDecoding = DEFAULT_DECODING
    box_margin: float = 0.0

    def __post_init__(self) -> None:
        check_choice("resize", self.resize, RESIZE_MODES)
        check_choice("interpolation", self.interpolation, INTERPOLATIONS)
        if not all(1 <= side <= MAX_INPUT_SIDE for side in (self.height, self.width)):
            raise EdgeAdaptError(
                f"The input size must be from 1 to {MAX_INPUT_SIDE} pixels per side, "
                f"got width {self.width} and height {self.height}."
            )
        if not 0 < self.crop_pct <= 2:
            raise EdgeAdaptError(f"crop_pct must be above 0 and at most 2, got {self.crop_pct}.")
        if not 0 <= self.box_margin <= 1:
            raise EdgeAdaptError(f"box_margin must be from 0 to 1, got {self.box_margin}.")

    def to_json(self) -> dict[str, Any]:
        """Return the `preprocessing` object of the model metadata."""
        return {
            "height": self.height,
            "width": self.width,
            "resize": self.resize,
            "crop_pct": self.crop_pct,
            "interpolation": self.interpolation,
            "fill": list(self.fill),
            "crop": self.crop.to_json() if self.crop else None,
            "decoding": self.decoding.to_json(),
            "box_margin": self.box_margin,
        }

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Preprocessing:
        """Parse the output of `to_json`."""
        return cls(
            height=document["height"],
            width=document["width"],
            resize=document["resize"],
            crop_pct=document["crop_pct"],
            interpolation=document["interpolation"],
            fill=tuple(document["fill"]),
            crop=Crop.from_json(document["crop"]) if document["crop"] else None,
            decoding=ImageDecoding.from_json(document.get("decoding")),
            box_margin=document.get("box_margin", 0.0),
        )

    def apply(self, frame: Frame, color: str | None = None) -> Uint8Array:
        """Decode, crop, resize and pad a frame.

        Args:
            frame: A uint8 array, a Pillow image, a path or encoded bytes.
            color: The color format of an array, one of `COLOR_FORMATS`. Other inputs ignore it.

        Returns:
            Contiguous uint8 RGB, shape (height, width, 3).

        Raises:
            ImageError: The frame is invalid, or `crop` cannot be scaled to its size.
        """
        pixels, channel_order = load_pixels(frame, color, self.decoding, self.get_min_decode_side())
        if self.crop:
            x, y, width, height = self._get_crop_box(pixels.shape[0], pixels.shape[1], frame)
            pixels = pixels[y : y + height, x : x + width]
        frame_height, frame_width = pixels.shape[:2]
        scale_y, scale_x = self._compute_scales(frame_height, frame_width)
        top, visible_height, resized_height = _compute_window(frame_height, scale_y, self.height)
        left, visible_width, resized_width = _compute_window(frame_width, scale_x, self.width)
        pixels = pixels[top : top + visible_height, left : left + visible_width]
        # Convert the color before or after resizing, whichever has fewer pixels.
        if visible_height * visible_width < resized_height * resized_width:
            pixels = convert_to_rgb(pixels, channel_order)
            channel_order = "rgb"
        pixels = resize_image(pixels, resized_height, resized_width, self.interpolation)
        return self.apply_padding(convert_to_rgb(pixels, channel_order))

    def get_visible_box(self, frame_height: int, frame_width: int) -> tuple[int, int, int, int]:
        """Return the (x, y, width, height) of the part of a frame that reaches the model."""
        crop = self._get_crop_box(frame_height, frame_width)
        scale_y, scale_x = self._compute_scales(crop.height, crop.width)
        top, height, _ = _compute_window(crop.height, scale_y, self.height)
        left, width, _ = _compute_window(crop.width, scale_x, self.width)
        return crop.x + left, crop.y + top, width, height

    def get_resized_size(self, frame_height: int, frame_width: int) -> tuple[int, int]:
        """Return the (height, width) to which `get_visible_box` is resized, before padding."""
        _, _, frame_width, frame_height = self._get_crop_box(frame_height, frame_width)
        scale_y, scale_x = self._compute_scales(frame_height, frame_width)
        height = _compute_window(frame_height, scale_y, self.height)[2]
        return height, _compute_window(frame_width, scale_x, self.width)[2]

    def get_min_decode_side(self) -> int | None:
        """Return `min_side` for `read_image`. A crop needs the full resolution, so it has None."""
        if self.crop:
            return None
        side = round(_DECODE_SIZE_FACTOR * max(self.height, self.width) / self.crop_pct)
        return max(side, _MIN_DECODE_SIDE)

    def _get_crop_box(self, frame_height: int, frame_width: int, frame: Frame | None = None) -> Box:
        """Return `crop` scaled to a frame, or the whole frame. `frame` is named in an error."""
        crop = self.crop
        if crop is None:
            return Box(0, 0, frame_width, frame_height)
        box = Box(crop.x, crop.y, crop.width, crop.height)
        original_size = (crop.frame_width, crop.frame_height)
        size = (frame_width, frame_height)
        boxes = scale_boxes([box], original_size, size)
        # An image of exactly the crop's size has probably been cropped already.
        if boxes is None or original_size != size == (crop.width, crop.height):
            name = "the frame" if frame is None else describe_image(frame)
            raise ImageError(
                f"The crop was set on {crop.frame_width}x{crop.frame_height} frames, but {name} is "
                f"{frame_width}x{frame_height}. Use uncropped frames with the same aspect ratio, "
                "and not of the crop's own size."
            )
        return boxes[0]

    def _compute_scales(self, frame_height: int, frame_width: int) -> tuple[float, float]:
        """Return the vertical and horizontal scale factors from the frame to the input."""
        scale_y = self.height / frame_height / self.crop_pct
        scale_x = self.width / frame_width / self.crop_pct
        if self.resize == "squash":
            return scale_y, scale_x
        scale = max(scale_y, scale_x) if self.resize == "center" else min(scale_y, scale_x)
        return scale, scale

    def apply_padding(self, pixels: Uint8Array) -> Uint8Array:
        """Center resized uint8 RGB pixels on `fill`, giving the shape (height, width, 3)."""
        image_height, image_width = pixels.shape[:2]
        if (image_height, image_width) == (self.height, self.width):
            return np.ascontiguousarray(pixels)
        top = (self.height - image_height) // 2
        left = (self.width - image_width) // 2
        padded = np.empty((self.height, self.width, 3), np.uint8)
        padded[:] = np.tile(np.clip(self.fill, 0, 255).astype(np.uint8), (self.width, 1))
        padded[top : top + image_height, left : left + image_width] = pixels
        return padded


def _compute_window(length: int, scale: float, target_length: int) -> tuple[int, int, int]:
    """Return the centered visible range of one axis: its start, length and resized length."""
    visible_length = max(1, min(length, round(target_length / scale)))
    resized_length = max(1, min(target_length, round(length * scale)))
    return (length - visible_length) // 2, visible_length, resized_length
