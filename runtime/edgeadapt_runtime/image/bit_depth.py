"""Scale 16-bit image files to 8 bits.

Industrial cameras store 10- or 12-bit values in 16-bit files without scaling them, and without
stating the bit depth. It is therefore inferred from the largest value.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from edgeadapt_runtime.utils.imports import import_optional

if TYPE_CHECKING:
    from PIL.Image import Image

BIT_DEPTHS = (10, 12, 14, 16)
_TIFF_BITS_PER_SAMPLE_TAG = 258
_TIFF_PLANAR_CONFIGURATION_TAG = 284


def measure_bit_depth(image: Image) -> int | None:
    """Return the smallest of `BIT_DEPTHS` that holds an unloaded image's values.

    Returns:
        None if the file has 8 bits per channel, or states its bit depth.
    """
    if _get_stated_bit_depth(image):
        return None
    values = np.asarray(image) if image.mode.startswith("I") else _read_16_bit_color(image)
    return None if values is None else _select_bit_depth(values, BIT_DEPTHS)


def reduce_to_8_bits(image: Image, min_bit_depth: int) -> Image:
    """Return an 8-bit copy of an unloaded image, or `image` itself if Pillow scales it correctly.

    Args:
        image: An image from `Image.open`. Once a color image is loaded, its low bits are lost.
        min_bit_depth: The bit depth of values that fit in it. Larger values have 12 or 16 bits.
            14 is not inferred from one image, which is more likely a dark 16-bit one.

    Raises:
        ValueError: The image has floating-point or 32-bit values.
    """
    import PIL.Image

    stated_depth = _get_stated_bit_depth(image)
    depths = (stated_depth,) if stated_depth else (min_bit_depth, max(min_bit_depth, 12), 16)
    if image.mode == "F" or image.mode.startswith("I"):
        # Pillow's own conversion clips these values to white.
        values = np.asarray(image)
        white_level = 2 ** _select_bit_depth(values, depths) - 1
        if image.mode == "F" or values.min() < 0 or values.max() > white_level:
            raise ValueError(
                "its 32-bit values have no standard white level (save it as 8 or 16 bits)"
            )
        if "transparency" in image.info:
            values = np.where(values == image.info["transparency"], white_level, values)
        return PIL.Image.fromarray(_scale_values(values, white_level))
    color_values = _read_16_bit_color(image) if depths[0] < 16 else None
    if color_values is None or (depth := _select_bit_depth(color_values, depths)) == 16:
        return image
    reduced = PIL.Image.fromarray(_scale_values(color_values, 2**depth - 1))
    if image.has_transparency_data:
        reduced.putalpha(image.convert("RGBA").getchannel("A"))
    return reduced


def _select_bit_depth(values: Any, depths: tuple[int, ...]) -> int:
    max_value = float(values.max())
    return next((depth for depth in depths if max_value < 2**depth), depths[-1])


def _scale_values(values: Any, white_level: int) -> Any:
    return np.rint(values * np.float32(255 / white_level)).astype(np.uint8)


def _get_decoder_arguments(image: Image) -> tuple[Any, ...]:
    """Return the arguments of an unloaded image's decoder. The first is usually its raw mode."""
    tiles = getattr(image, "tile", None)
    arguments = tiles[0].args if tiles else ""
    return arguments if isinstance(arguments, tuple) else (arguments,)


def _get_stated_bit_depth(image: Image) -> int | None:
    """Return the bit depth of Pillow's values, if the file states a white level."""
    tiff_depth = getattr(image, "tag_v2", {}).get(_TIFF_BITS_PER_SAMPLE_TAG, (16,))[0]
    if tiff_depth < 16:
        return int(tiff_depth)
    ppm_white_level = _get_decoder_arguments(image)[-1] if image.format == "PPM" else None
    is_scaled = isinstance(ppm_white_level, int) and ppm_white_level != 65535
    return 16 if is_scaled or image.format in ("JPEG2000", "HEIF", "AVIF") else None


def _read_16_bit_color(image: Any) -> Any:
    """Return uint16 RGB, shape (H, W, 3), or None unless `image` is an unloaded 16-bit color file.

    Pillow has no such mode, and keeps only the high byte.
    """
    arguments = _get_decoder_arguments(image)
    has_16_bits = ";16" in str(arguments[0]) or arguments[-1] == 65535
    is_planar = getattr(image, "tag_v2", {}).get(_TIFF_PLANAR_CONFIGURATION_TAG) == 2
    is_supported = image.format in ("PNG", "TIFF", "PPM") and image.mode in ("RGB", "RGBA")
    if not has_16_bits or not is_supported or is_planar:  # OpenCV misreads a planar TIFF.
        return None
    cv2 = import_optional("cv2", "opencv-python-headless", "Reading a 16-bit color image")
    image.fp.seek(0)
    values = cv2.imdecode(np.frombuffer(image.fp.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None or values.dtype != np.uint16 or values.ndim != 3:
        return None
    return values[..., 2::-1]
