"""Measurements of one model input that depend on neither the network nor its precision.

A bundle's thresholds refer to these definitions, so changing one needs a new bundle format.
"""

from __future__ import annotations

import functools
import zlib
from typing import Any

import numpy as np

from edgeadapt_runtime.image.kernels import import_kernels
from edgeadapt_runtime.utils.types import Array, Float32Array, Uint8Array

THUMBNAIL_SIZE = 64
EDGE_GRID_SIZE = 8
# Rows or columns of the 14 x 14 Laplacian that form one side: the outer 7/16 of the image.
_SIDE_LENGTH = 5
# In gray levels. These offsets keep sensor noise from dominating a ratio or a logarithm.
_BRIGHTNESS_OFFSET = 4.0
_COLOR_OFFSET = 8.0
_LAPLACIAN_OFFSET = 0.5
_GRADIENT_OFFSET = 1.0
# The gradient magnitude at which a pixel has half its full weight in the orientation moments.
_EDGE_MAGNITUDE = 4.0
# The number of appearances that are measured together, and that one result keeps in memory.
_MAX_GROUP_SIZE = 16


class _ThumbnailGroup:
    """Several thumbnails, and the measurements that `unfamiliar` needs, with the image axis first.

    On one thumbnail, NumPy's overhead per call would exceed the arithmetic.
    """

    def __init__(self, images: Uint8Array) -> None:
        size = (THUMBNAIL_SIZE, THUMBNAIL_SIZE)
        if images.shape[1:3] == size:
            self.thumbnails = images.copy()
            return
        resample_image = import_kernels().resample_image
        # Without anti-aliasing, which is faster and keeps the fine detail that defocus removes.
        self.thumbnails = np.array([resample_image(image, *size, "bilinear") for image in images])

    @functools.cached_property
    def structure(self) -> tuple[Array, Float32Array]:
        """The detail of each image and of its four sides, shape (N, 5), and the edge maps."""
        gray = _downscale(_compute_gray(self.thumbnails), THUMBNAIL_SIZE // 2)
        return _compute_details(_downscale(gray, THUMBNAIL_SIZE // 4)), _compute_edge_maps(gray)


class Appearance:
    """A thumbnail of one image, and measurements of it that are computed on first access.

    `create_appearances` constructs it.
    """

    def __init__(self, group: _ThumbnailGroup, index: int) -> None:
        self._group = group
        self._index = index

    def __reduce__(self) -> tuple[Any, ...]:
        return Appearance, (_ThumbnailGroup(self._thumbnail[np.newaxis]), 0)

    @functools.cached_property
    def checksum(self) -> int:
        """The CRC-32 of the thumbnail, which is equal for repeated frames."""
        return zlib.crc32(self._thumbnail.tobytes())

    @functools.cached_property
    def contrast(self) -> float:
        """The largest per-channel standard deviation, in gray levels."""
        return float(np.ascontiguousarray(self._thumbnail.reshape(-1, 3).T).std(1).max())

    @functools.cached_property
    def brightness(self) -> float:
        """The mean gray level, from 0 to 255."""
        return float(_compute_gray(self._thumbnail).mean())

    @property
    def log_brightness(self) -> float:
        """The logarithm of `brightness`, in which a gain is a shift."""
        return float(np.log(self.brightness + _BRIGHTNESS_OFFSET))

    @property
    def detail(self) -> float:
        """The mean absolute Laplacian at 16 x 16 pixels. Noise and shading add little to it."""
        return float(self._details[0])

    @property
    def side_detail_ratios(self) -> Array:
        """The detail of the top, bottom, left and right sides divided by `detail`, shape (4,)."""
        return self._details[1:] / max(self.detail, 1e-6)

    @property
    def edge_map(self) -> Float32Array:
        """The direction of the edges in each cell of a grid, as a vector of norm 1 or 0.

        Its shape is (4, EDGE_GRID_SIZE, EDGE_GRID_SIZE): the x and y gradients, then the cosine
        and sine of twice the gradient's angle, which opposite edges share.
        """
        return self._group.structure[1][self._index]

    @property
    def sharpness(self) -> float:
        """The log ratio of the Laplacian's energy at 64 pixels to that at 16 pixels."""
        return float(self.descriptor[:2].sum())

    @functools.cached_property
    def descriptor(self) -> Array:
        """Statistics that identify a camera and vary little with brightness, shape (25,).

        They are 2 ratios between frequency bands, 3 sparsities of those bands, 8 orientation
        moments, 6 chroma quantiles, and 6 spatial trends.
        """
        gray = _compute_gray(self._thumbnail)
        pyramid = [gray, *(_downscale(gray, THUMBNAIL_SIZE // factor) for factor in (2, 4))]
        laplacians = [_compute_absolute_laplacian(level) for level in pyramid]
        energies = np.log(
            [np.square(band).mean() ** 0.5 + _LAPLACIAN_OFFSET for band in laplacians]
        )
        sparsities = np.log([band.mean() + _LAPLACIAN_OFFSET for band in laplacians]) - energies
        fine_gradients, coarse_gradients = map(_compute_gradients, pyramid[:2])
        planes = self._thumbnail.transpose(2, 0, 1).astype(np.float32, order="C")
        red, green, blue = np.log(np.rint(_downscale(planes, THUMBNAIL_SIZE // 4)) + _COLOR_OFFSET)
        chromas = np.sort(np.stack([red - green, blue - green]).reshape(2, -1))
        quantile_indices = (np.array([0.1, 0.5, 0.9]) * chromas.shape[1]).astype(int)
        texture = np.log(_downscale(coarse_gradients[2], 4) + _GRADIENT_OFFSET)
        return np.concatenate(
            [
                -np.diff(energies),
                sparsities,
                _compute_orientation_moments(*fine_gradients),
                _compute_orientation_moments(*coarse_gradients),
                chromas[:, quantile_indices].ravel(),
                *map(_compute_trends, (green, blue - red, texture)),
            ]
        )

    @property
    def _thumbnail(self) -> Uint8Array:
        return self._group.thumbnails[self._index]

    @property
    def _details(self) -> Array:
        return self._group.structure[0][self._index]


def create_appearances(images: Uint8Array) -> list[Appearance]:
    """Return the appearance of each of `images`: uint8 RGB (N, H, W, 3), which is not retained."""
    starts = range(0, len(images), _MAX_GROUP_SIZE)
    groups = (_ThumbnailGroup(images[start : start + _MAX_GROUP_SIZE]) for start in starts)
    return [Appearance(group, index) for group in groups for index in range(len(group.thumbnails))]


def rotate_edge_map(edge_map: Array) -> Array:
    """Return the `Appearance.edge_map` of the image rotated counterclockwise by 90 degrees."""
    x, y, cosine, sine = np.rot90(edge_map, axes=(1, 2))
    return np.stack([y, -x, -cosine, -sine])


def _compute_gray(thumbnails: Uint8Array) -> Float32Array:
    gray = import_kernels().convert_rgb_to_gray(thumbnails.reshape(-1, THUMBNAIL_SIZE, 3))
    return gray.reshape(thumbnails.shape[:-1]).astype(np.float32)


def _compute_details(gray: Array) -> Array:
    band = _compute_absolute_laplacian(gray)
    profiles = band.mean(2), band.mean(1)
    sides = [
        side for line in profiles for side in (line[:, :_SIDE_LENGTH], line[:, -_SIDE_LENGTH:])
    ]
    return np.concatenate([profiles[0].mean(1)[np.newaxis], np.mean(sides, 2)]).T


def _compute_edge_maps(gray: Array) -> Array:
    x, y, magnitude = _compute_gradients(gray)
    divisor = magnitude + 1e-6
    planes = [x, y, (x * x - y * y) / divisor, 2 * x * y / divisor, magnitude]
    cells = _downscale(np.stack(planes, 1), EDGE_GRID_SIZE)
    edges = cells[:, :4] / (cells[:, 4:] + _GRADIENT_OFFSET)
    return edges / (np.sqrt(np.square(edges).sum((1, 2, 3), keepdims=True)) + 1e-6)


def _downscale(planes: Array, size: int) -> Array:
    """Average the last two axes, which are square, down to `size`, a divisor of their length."""
    weights = _get_averaging_matrix(planes.shape[-1], size)
    return weights.T @ planes @ weights


@functools.cache
def _get_averaging_matrix(length: int, size: int) -> Array:
    return np.eye(size, dtype=np.float32).repeat(length // size, 0) * (size / length)


def _compute_absolute_laplacian(gray: Array) -> Array:
    """Apply the five-point Laplacian to the last two axes, without their border."""
    rows = gray[..., 1:-1, :]
    neighbors = gray[..., :-2, 1:-1] + gray[..., 2:, 1:-1] + rows[..., :-2] + rows[..., 2:]
    return np.abs(neighbors - 4 * rows[..., 1:-1])


def _compute_gradients(gray: Array) -> tuple[Array, Array, Array]:
    """Return Sobel's x gradient, y gradient and magnitude, in gray levels per pixel."""
    smoothing, difference = _get_sobel_matrices(gray.shape[-1])
    x = smoothing.T @ gray @ difference
    y = difference.T @ gray @ smoothing
    return x, y, np.sqrt(x * x + y * y)


@functools.cache
def _get_sobel_matrices(length: int) -> tuple[Array, Array]:
    """Return the two filters as matrices that multiply a row. The border is reflected."""
    shifts = np.pad(np.eye(length, dtype=np.float32), ((0, 0), (1, 1)), "reflect")
    previous, current, following = shifts[:, :-2], shifts[:, 1:-1], shifts[:, 2:]
    return (previous + 2 * current + following) / 4, (following - previous) / 2


def _compute_orientation_moments(x: Array, y: Array, magnitude: Array) -> Array:
    """Return the weighted means of the cosine and sine of 2 and 4 times the gradient's angle."""
    divisor = magnitude * magnitude + 1e-6
    cosine = (x * x - y * y) / divisor
    sine = 2 * x * y / divisor
    weights = magnitude / (magnitude + _EDGE_MAGNITUDE)
    moments = np.stack([cosine, sine, cosine * cosine - sine * sine, 2 * cosine * sine])
    return np.einsum("kij,ij->k", moments, weights) / (weights.sum() + 1e-6)


def _compute_trends(plane: Array) -> Array:
    """Return the covariance of a square array with its vertical and horizontal position."""
    positions = np.linspace(-1, 1, len(plane))
    return (np.stack([plane.mean(1), plane.mean(0)]) * positions).mean(1)
