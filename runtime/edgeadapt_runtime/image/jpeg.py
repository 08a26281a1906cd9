"""Encode images as JPEG."""

import io

from PIL import Image

from edgeadapt_runtime.utils.types import Uint8Array


def encode_jpeg(
    pixels: Uint8Array, quality: int, *, max_side: int | None = None, subsample_chroma: bool = True
) -> bytes:
    """Encode an image without any metadata.

    Args:
        pixels: uint8 RGB, shape (H, W, 3).
        quality: The JPEG quality, from 0 to 100.
        max_side: If given, a larger image is downscaled to this many pixels on its longer side.
        subsample_chroma: Whether to use 4:2:0 chroma subsampling instead of 4:4:4.

    Returns:
        The content of the file.
    """
    image = Image.fromarray(pixels)
    if max_side:
        image.thumbnail((max_side, max_side))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality, subsampling=-1 if subsample_chroma else 0)
    return buffer.getvalue()
