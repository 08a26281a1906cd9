"""Cut many boxes from one frame, and resize them into one batch."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from edgeadapt_runtime.image.color import convert_to_rgb
from edgeadapt_runtime.image.preprocessing import Preprocessing
from edgeadapt_runtime.image.regions import MAX_REGIONS, Box
from edgeadapt_runtime.image.resize import resize_image
from edgeadapt_runtime.utils.types import Uint8Array


class BoxCropper:
    """Gives the same pixels as `Preprocessing.apply` on each box, with less work for each.

    Args:
        preprocessing: The model's preprocessing. A box replaces its `crop`.
    """

    def __init__(self, preprocessing: Preprocessing) -> None:
        self._preprocessing = replace(preprocessing, crop=None)
        self._get_geometry = functools.lru_cache(MAX_REGIONS)(
            functools.partial(_compute_geometry, self._preprocessing)
        )

    def crop_boxes(
        self, pixels: Uint8Array, channel_order: str, boxes: Sequence[Box]
    ) -> Uint8Array:
        """Return the model's input for each box.

        Args:
            pixels: A frame from `load_pixels`.
            channel_order: Its channel order.
            boxes: At least one box, each inside the frame.

        Returns:
            uint8 RGB, shape (len(boxes), height, width, 3).
        """
        preprocessing = self._preprocessing
        images = np.empty((len(boxes), preprocessing.height, preprocessing.width, 3), np.uint8)
        for index, (x, y, box_width, box_height) in enumerate(boxes):
            visible, size = self._get_geometry(box_height, box_width)
            top = y + visible.y
            left = x + visible.x
            crop = pixels[top : top + visible.height, left : left + visible.width]
            resized = resize_image(crop, *size, preprocessing.interpolation)
            # Converting the whole batch would start OpenCV's threads, which then busy-wait.
            images[index] = preprocessing.apply_padding(convert_to_rgb(resized, channel_order))
        return images


def _compute_geometry(
    preprocessing: Preprocessing, box_height: int, box_width: int
) -> tuple[Box, tuple[int, int]]:
    """Return the part of a box that reaches the model, and the size to which it is resized."""
    visible = Box(*preprocessing.get_visible_box(box_height, box_width))
    return visible, preprocessing.get_resized_size(box_height, box_width)
