"""Fast anti-aliased image resizing.

OpenCV's linear interpolation skips pixels when it downscales, which aliases fine stripes, and its
area interpolation is slow at every ratio but exactly 1/2. So images are halved repeatedly, with one
linear step of a small ratio to reach a multiple of the target size.
"""

from edgeadapt_runtime.image.kernels import import_kernels
from edgeadapt_runtime.utils.types import Uint8Array

RESIZE_MODES = ("squash", "center", "pad")
INTERPOLATIONS = ("bilinear", "bicubic")
# The largest downscaling factor that one interpolation step applies without visible aliasing.
_MAX_DIRECT_DOWNSCALE = 1.125


def resize_image(
    image: Uint8Array, height: int, width: int, interpolation: str = "bilinear"
) -> Uint8Array:
    """Resize an image, ignoring its aspect ratio.

    Args:
        image: uint8, shape (H, W) or (H, W, C), with C of 3 or 4.
        height: Output height in pixels.
        width: Output width in pixels.
        interpolation: One of `INTERPOLATIONS`. It applies to upscaling and to slight
            downscaling; stronger downscaling averages pixels.

    Returns:
        uint8, shape (height, width) or (height, width, C). This is `image` itself if it already has
        that size.
    """
    resample_image = import_kernels().resample_image
    while _can_halve_image(image, height, width):
        image = _halve_image(image)
    image_height, image_width = image.shape[:2]
    if (image_height, image_width) == (height, width):
        return image
    downscale_factor = max(image_height / height, image_width / width)
    if downscale_factor <= _MAX_DIRECT_DOWNSCALE:
        return resample_image(image, height, width, interpolation)
    if downscale_factor <= 2 * _MAX_DIRECT_DOWNSCALE:
        return _halve_image(resample_image(image, 2 * height, 2 * width, "bilinear"))
    if downscale_factor <= 4 * _MAX_DIRECT_DOWNSCALE:
        return _halve_image(_halve_image(resample_image(image, 4 * height, 4 * width, "bilinear")))
    # An extreme aspect ratio. Area interpolation averages only when neither side is upscaled.
    image = resample_image(image, min(height, image_height), min(width, image_width), "area")
    return resample_image(image, height, width, interpolation)


def _can_halve_image(image: Uint8Array, height: int, width: int) -> bool:
    image_height, image_width = image.shape[:2]
    factors = (image_height / height, image_width / width)
    has_even_sides = image_height % 2 == image_width % 2 == 0
    # Halving an odd side shifts its far edge by a pixel, which matters only near the target size.
    return min(factors) >= 2 and (has_even_sides or max(factors) > 4 * _MAX_DIRECT_DOWNSCALE)


def _halve_image(image: Uint8Array) -> Uint8Array:
    """Average 2 x 2 blocks. An odd side gives the nearest even output size."""
    import numpy as np  # `--help` imports this module, and must start quickly.

    height = image.shape[0] // 2
    width = image.shape[1] // 2
    # OpenCV gets whole blocks only. Given an odd side, its Arm kernels skip pixels, and alias.
    halved = import_kernels().average_blocks(image[: 2 * height, : 2 * width])
    if round(image.shape[0] / 2) > height:
        halved = np.concatenate([halved, _average_pairs(image[-1, : 2 * width])[None]])
    if round(image.shape[1] / 2) > width:
        halved = np.concatenate([halved, _average_pairs(image[: 2 * len(halved), -1])[:, None]], 1)
    return halved


def _average_pairs(pixels: Uint8Array) -> Uint8Array:
    """Halve a row or column of pixels. An unpaired last pixel is kept."""
    averages = pixels[::2].astype("float32")
    second_pixels = pixels[1::2]
    averages[: len(second_pixels)] = (averages[: len(second_pixels)] + second_pixels) / 2
    return averages.round().astype("uint8")
