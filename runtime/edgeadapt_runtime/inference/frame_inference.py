"""Run a model on frames of any kind, a `VideoImage` included, or on their regions."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from edgeadapt_runtime.image.color import load_pixels
from edgeadapt_runtime.image.preprocessing import Frame, Preprocessing
from edgeadapt_runtime.image.regions import Box, Regions
from edgeadapt_runtime.inference.loaded_model import LoadedModel
from edgeadapt_runtime.results import Result
from edgeadapt_runtime.streams.video_image import VideoImage
from edgeadapt_runtime.utils.types import Uint8Array


def get_expected_frame_size(
    preprocessing: Preprocessing, regions: Regions | None
) -> tuple[int, int] | None:
    """Return the (width, height) on which the regions, or else the bundle's crop, were set."""
    if regions:
        return regions.width, regions.height
    crop = preprocessing.crop
    return (crop.frame_width, crop.frame_height) if crop else None


def preprocess_frame(
    preprocessing: Preprocessing, frame: Frame | VideoImage, color: str | None
) -> Uint8Array:
    """Return the model's input. `color` is the color format of an array."""
    if isinstance(frame, VideoImage):
        return frame.preprocess(preprocessing)
    return preprocessing.apply(frame, color)


def infer_frames(
    model: LoadedModel,
    frames: Sequence[Frame | VideoImage],
    color: str | None,
    regions: Regions | None,
) -> list[Result]:
    """Return the result of each frame, or of each region of each frame, in order."""
    preprocessing = model.metadata.preprocessing
    if regions is not None:
        return [
            result
            for frame in frames
            for result in model.infer_boxes(*load_regions(preprocessing, frame, color, regions))
        ]
    images = [preprocess_frame(preprocessing, frame, color) for frame in frames]
    return model.infer(images[0][np.newaxis] if len(images) == 1 else np.stack(images))


def load_regions(
    preprocessing: Preprocessing, frame: Frame | VideoImage, color: str | None, regions: Regions
) -> tuple[Uint8Array, str, list[Box]]:
    """Return pixels that contain every region, their channel order, and the boxes within them."""
    if isinstance(frame, VideoImage):
        pixels, boxes = frame.convert_boxes(regions.get_boxes(frame.height, frame.width))
        return pixels, "bgr", boxes
    pixels, channel_order = load_pixels(frame, color, preprocessing.decoding)
    return pixels, channel_order, regions.get_boxes(*pixels.shape[:2])
