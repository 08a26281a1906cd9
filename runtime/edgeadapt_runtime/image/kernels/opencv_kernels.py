"""The pixel operations in OpenCV. An image has the shape (H, W) or (H, W, C), with C of 3 or 4."""

from edgeadapt_runtime.utils.imports import import_opencv
from edgeadapt_runtime.utils.types import Array, Float32Array, Uint8Array

cv2 = import_opencv()

_INTERPOLATION_FLAGS = {
    "bilinear": cv2.INTER_LINEAR,
    "bicubic": cv2.INTER_CUBIC,
    "area": cv2.INTER_AREA,
}
# By channel order and channel count.
_RGB_CONVERSIONS = {
    ("bgr", 3): cv2.COLOR_BGR2RGB,
    ("bgr", 4): cv2.COLOR_BGRA2RGB,
    ("rgb", 4): cv2.COLOR_RGBA2RGB,
}


def disable_thread_pool() -> None:
    """Run every operation of this process on its caller's thread."""
    cv2.setNumThreads(1)


def resample_image(image: Uint8Array, height: int, width: int, interpolation: str) -> Uint8Array:
    """Resize in one step: "bilinear" and "bicubic" skip pixels, and "area" only downscales."""
    return cv2.resize(image, (width, height), interpolation=_INTERPOLATION_FLAGS[interpolation])


def average_blocks(image: Uint8Array) -> Uint8Array:
    """Average the 2 x 2 blocks of an image with even sides."""
    return resample_image(image, image.shape[0] // 2, image.shape[1] // 2, "area")


def reorder_to_rgb(image: Uint8Array, channel_order: str) -> Uint8Array:
    """Convert BGR, BGRA or RGBA to RGB. `channel_order` is "bgr" or "rgb"."""
    return cv2.cvtColor(image, _RGB_CONVERSIONS[channel_order, image.shape[2]])


def convert_gray_to_rgb(image: Array) -> Array:
    """Repeat the one channel of a uint8 or float32 image three times."""
    return cv2.cvtColor(image, cv2.COLOR_GRAY2RGB)


def convert_rgb_to_gray(image: Uint8Array) -> Uint8Array:
    """Return the BT.601 luma, shape (H, W)."""
    return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)


def convert_nv12_to_rgb(frame: Uint8Array) -> Uint8Array:
    """Convert limited-range BT.601 NV12, of shape (H * 3 / 2, W), to RGB."""
    return cv2.cvtColor(frame, cv2.COLOR_YUV2RGB_NV12)


def transform_colors(image: Float32Array, matrix: Array) -> Float32Array:
    """Multiply each pixel by a matrix of shape (3, 3), or of shape (1, 3) for an (H, W) result."""
    return cv2.transform(image, matrix)
