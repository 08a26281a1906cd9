"""Convert a still image from its embedded color profile to sRGB."""

from __future__ import annotations

import functools
import io
import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from edgeadapt_runtime.image.color_space import convert_to_srgb, needs_srgb_conversion

if TYPE_CHECKING:
    from PIL.Image import Image

_MODES_BY_COLOR_SPACE = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}
# Colors on which a profile is compared with sRGB, shape (1, 216, 3).
_PROBE_COLORS = np.array([list(itertools.product(range(0, 256, 51), repeat=3))], np.uint8)


def apply_color_profile(image: Image, info: Mapping[Any, Any]) -> Image:
    """Return an 8-bit image in sRGB, or `image` itself if it has no usable profile or needs none.

    Args:
        image: The image. Its transparency is kept.
        info: Pillow's `info` for its file, with an ICC profile or a HEIF color description.
    """
    import PIL.Image

    profile = info.get("icc_profile")
    description = info.get("nclx_profile") or {}
    codes = (description.get("color_primaries", 0), description.get("transfer_characteristics", 0))
    # Converting a palette with transparency directly to RGB emits a warning.
    source = image.convert("RGBA") if image.has_transparency_data else image
    if isinstance(profile, bytes) and (transform := _build_transform(profile)):
        # A program that changes an image's mode often leaves the former profile in it.
        base_mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
        if transform.input_mode != ("CMYK" if image.mode == "CMYK" else base_mode):
            return image
        converted = transform.apply(source.convert(transform.input_mode))
    elif needs_srgb_conversion(*codes) and not profile:
        converted = PIL.Image.fromarray(convert_to_srgb(np.asarray(source.convert("RGB")), *codes))
    else:
        return image
    if image.has_transparency_data:
        converted.putalpha(source.getchannel("A"))
    return converted


@functools.lru_cache(maxsize=8)
def _build_transform(profile_content: bytes) -> Any:
    """Return the transform to sRGB, or None if the profile is invalid or equivalent to sRGB."""
    from PIL import Image, ImageCms

    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(profile_content))
        mode = _MODES_BY_COLOR_SPACE[profile.profile.xcolor_space.strip()]
        transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, KeyError, ValueError, ImageCms.PyCMSError):
        return None
    if mode == "RGB":
        probe_output = np.asarray(transform.apply(Image.fromarray(_PROBE_COLORS)), int)
        if np.abs(probe_output - _PROBE_COLORS).max() <= 1:
            return None
    return transform
