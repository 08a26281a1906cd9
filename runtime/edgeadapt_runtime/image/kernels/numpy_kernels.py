"""The functions of `opencv_kernels` in NumPy, for an install without OpenCV.

The integer arithmetic is that of OpenCV on x86-64, so that a bundle gives the same scores with
either. Only "bicubic" and "area" resampling use floats, and they may differ by one level.
"""

from __future__ import annotations

import functools

import numpy as np

from edgeadapt_runtime.utils.types import Array, Float32Array, Uint8Array

_BILINEAR_WEIGHT_SUM = 1 << 11
# The free parameter of Keys' cubic kernel.
_CUBIC_SLOPE = -0.75
# BT.601's coefficients. Those from RGB to luma have 15 fractional bits, and the others have 20.
_LUMA_WEIGHTS = (9798, 19235, 3735)
_LUMA_GAIN = 1220542
_CHROMA_GAINS = ((0, 1673527), (-409993, -852492), (2116026, 0))


def disable_thread_pool() -> None:
    """Do nothing, because these operations already run on their caller's thread."""


def resample_image(image: Uint8Array, height: int, width: int, interpolation: str) -> Uint8Array:
    """See `opencv_kernels.resample_image`."""
    if interpolation == "bilinear":
        return _resample_bilinear(image, height, width)
    compute_taps = _compute_cubic_taps if interpolation == "bicubic" else _compute_area_taps
    values: Array = image
    for length in (height, width):
        taps = zip(*compute_taps(len(values), length), strict=True)
        weighted_rows = [values[indices].T * weights for indices, weights in taps]
        values = functools.reduce(np.add, weighted_rows).T.swapaxes(0, 1)
    return np.rint(values).clip(0, 255).astype(np.uint8, order="C")


def average_blocks(image: Uint8Array) -> Uint8Array:
    """See `opencv_kernels.average_blocks`."""
    height, width = image.shape[:2]
    channel_count = image[0, 0].size
    # Whole rows are added at once, because NumPy is slow on an innermost axis of 3 elements.
    rows = np.add(image[::2], image[1::2], dtype=np.uint16).reshape(height // 2, -1)
    sums = rows[:, :-channel_count] + rows[:, channel_count:]
    sums += 2
    sums >>= 2
    averages = np.empty((height // 2, width // 2, channel_count), np.uint8)
    for channel in range(channel_count):
        averages[..., channel] = sums[:, channel :: 2 * channel_count]
    return averages.reshape(height // 2, width // 2, *image.shape[2:])


def reorder_to_rgb(image: Uint8Array, channel_order: str) -> Uint8Array:
    """See `opencv_kernels.reorder_to_rgb`."""
    return np.stack([image[..., channel_order.index(channel)] for channel in "rgb"], -1)


def convert_gray_to_rgb(image: Array) -> Array:
    """See `opencv_kernels.convert_gray_to_rgb`."""
    return np.stack([image] * 3, -1)


def convert_rgb_to_gray(image: Uint8Array) -> Uint8Array:
    """See `opencv_kernels.convert_rgb_to_gray`."""
    red, green, blue = (
        image[..., channel].astype(np.int32) * weight
        for channel, weight in enumerate(_LUMA_WEIGHTS)
    )
    return ((red + green + blue + (1 << 14)) >> 15).astype(np.uint8)


def convert_nv12_to_rgb(frame: Uint8Array) -> Uint8Array:
    """See `opencv_kernels.convert_nv12_to_rgb`."""
    height = len(frame) * 2 // 3
    luma = (frame[:height].astype(np.int32) - 16).clip(0) * _LUMA_GAIN + (1 << 19)
    row_pairs = luma.reshape(height // 2, 2, -1)
    u, v = (frame[height:, offset::2].astype(np.int32) - 128 for offset in (0, 1))
    pixels = np.empty((*luma.shape, 3), np.uint8)
    for channel, (u_gain, v_gain) in enumerate(_CHROMA_GAINS):
        chroma = (u_gain * u + v_gain * v).repeat(2, 1)[:, np.newaxis]
        pixels[..., channel] = ((row_pairs + chroma) >> 20).clip(0, 255).reshape(luma.shape)
    return pixels


def transform_colors(image: Float32Array, matrix: Array) -> Float32Array:
    """See `opencv_kernels.transform_colors`."""
    transformed = image @ matrix.T.astype(np.float32)
    return transformed[..., 0] if len(matrix) == 1 else transformed


def _resample_bilinear(image: Uint8Array, height: int, width: int) -> Uint8Array:
    channel_count = image[0, 0].size
    rows = image.reshape(len(image), -1)
    indices, weights = _compute_bilinear_taps(image.shape[1], width, channel_count)
    columns = rows.take(indices[0], 1) * weights[0]
    columns += rows.take(indices[1], 1) * weights[1]
    columns >>= 4
    indices, weights = _compute_bilinear_taps(len(image), height, 1)
    upper, lower = (columns[indices[tap]] * weights[tap, :, np.newaxis] >> 16 for tap in (0, 1))
    return ((upper + lower + 2) >> 2).astype(np.uint8).reshape(height, width, *image.shape[2:])


@functools.lru_cache(maxsize=256)
def _compute_bilinear_taps(old_length: int, length: int, channel_count: int) -> tuple[Array, Array]:
    """Return the indices and integer weights for interleaved channels, each of shape (2, N)."""
    starts, fractions = _compute_sample_positions(old_length, length)
    pixel_indices = np.stack([starts, starts + 1]).clip(0, old_length - 1)
    indices = pixel_indices[..., np.newaxis] * channel_count + np.arange(channel_count)
    weights = np.rint(np.stack([1 - fractions, fractions]) * _BILINEAR_WEIGHT_SUM)
    return indices.reshape(2, -1), weights.astype(np.int32).repeat(channel_count, 1)


def _compute_cubic_taps(old_length: int, length: int) -> tuple[Array, Array]:
    """Return the indices and the weights, each of shape (4, length)."""
    starts, fractions = _compute_sample_positions(old_length, length)
    offsets = np.arange(-1, 3)[:, np.newaxis]
    distances = np.abs(offsets - fractions).astype(np.float32)
    inner_weights = ((_CUBIC_SLOPE + 2) * distances - _CUBIC_SLOPE - 3) * distances**2 + 1
    outer_weights = _CUBIC_SLOPE * (distances - 1) * (distances - 2) ** 2
    weights = np.where(distances <= 1, inner_weights, outer_weights)
    return (starts + offsets).clip(0, old_length - 1), weights


def _compute_area_taps(old_length: int, length: int) -> tuple[Array, Array]:
    """Return the indices of the pixels that each output pixel covers, and their weights."""
    scale = old_length / length
    edges = np.arange(length + 1) * scale
    indices = edges[:-1].astype(int) + np.arange(int(scale) + 2)[:, np.newaxis]
    overlaps = np.minimum(indices + 1, edges[1:]) - np.maximum(indices, edges[:-1])
    return indices.clip(0, old_length - 1), (overlaps.clip(0) / scale).astype(np.float32)


def _compute_sample_positions(old_length: int, length: int) -> tuple[Array, Float32Array]:
    """Return the integer and fractional parts of each output pixel's center in the input."""
    positions = ((np.arange(length) + 0.5) * (1 / (length / old_length)) - 0.5).astype(np.float32)
    starts = np.floor(positions)
    return starts.astype(np.intp), positions - starts
