"""Measure a `transformers` image processor's settings by running it on test images.

Its config keys do not determine them: each model family gives `size`, `crop_pct` and
`rescale_factor` a meaning of its own, and some normalize twice or reverse the channels.
"""

from typing import Any

import numpy as np
from PIL import Image

from edgeadapt.models.input_config import PretrainedConfig
from edgeadapt_runtime.utils.types import Array

_SOLID_IMAGE_SIDE = 64
# The gradient images are larger than the output by this factor, to limit rounding errors.
_GRADIENT_SCALE = 4
_GRADIENT_RANGE = 239
_BICUBIC_FILTERS = (Image.Resampling.BICUBIC, Image.Resampling.LANCZOS)


def measure_image_processor(processor: Any, channel_count: int) -> PretrainedConfig:
    """Return the config that is equivalent to `processor`, for images of 1 or 3 channels."""

    def process(image: Image.Image) -> Array:
        converted = image.convert("L" if channel_count == 1 else "RGB")
        return processor(converted, return_tensors="pt")["pixel_values"][0].double().numpy()

    black, white, red = (
        process(Image.new("RGB", (_SOLID_IMAGE_SIDE,) * 2, name))
        for name in ("black", "white", "red")
    )
    _, height, width = black.shape
    center = (slice(None), height // 2, width // 2)
    std = 1 / (white - black)[center]
    mean = -black[center] * std
    color = "gray" if channel_count == 1 else "rgb"
    if channel_count == 3 and ((red - black)[center] * std).argmax() == 2:
        color = "bgr"

    def measure_visible_fraction(relative_width: int) -> float:
        """Return the fraction of the width that remains, from the slope of a gradient."""
        column_count = relative_width * _GRADIENT_SCALE * width
        gradient = np.linspace(0, _GRADIENT_RANGE, column_count, endpoint=False)
        # Each row has another offset, so that rounding errors cancel in the average of the rows.
        offsets = np.linspace(0, 255 - _GRADIENT_RANGE, _GRADIENT_SCALE * height)[:, None]
        output = process(Image.fromarray((gradient + offsets).astype(np.uint8)))
        columns = np.arange(width // 8, width - width // 8)
        profile = output[0, height // 8 : height - height // 8].mean(0)[columns] * std[0]
        return float(np.polyfit(columns, profile, 1)[0] * width * 255 / _GRADIENT_RANGE)

    fraction = measure_visible_fraction(1)
    # A center crop keeps half as much of an image that is twice as wide.
    is_stretched = measure_visible_fraction(2) > 0.75 * fraction
    is_bicubic = getattr(processor, "resample", None) in _BICUBIC_FILTERS
    return PretrainedConfig(
        input_size=(channel_count, height, width),
        color=color,
        mean=_round_float32_errors(mean),
        std=_round_float32_errors(std),
        resize="squash" if is_stretched else "center",
        crop_pct=width / round(width / fraction),
        interpolation="bicubic" if is_bicubic else "bilinear",
    )


def _round_float32_errors(values: Array) -> list[float]:
    return [float(f"{value:.6g}") + 0.0 for value in values]  # The addition turns -0.0 into 0.0.
