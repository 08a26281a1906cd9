"""Simulate camera faults on uint8 RGB images."""

from collections.abc import Callable

import cv2
import numpy as np

Fault = Callable[[np.ndarray, np.random.Generator], np.ndarray]


def add_noise(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Add Gaussian sensor noise of 2 gray levels, and return uint8."""
    return (image + 2 * rng.standard_normal(image.shape, np.float32)).clip(0, 255).astype(np.uint8)


def cover_lens(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a shaded surface of a random color, with sensor noise."""
    color = rng.uniform(30, 200) * rng.uniform(0.7, 1.2, 3)
    corners = (color * rng.uniform(0.85, 1.15, (2, 2, 1))).astype(np.float32)
    return add_noise(cv2.resize(corners, image.shape[1::-1]), rng)


def cover_half(image: np.ndarray, cover: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Replace a random half of `image` with that of `cover`, which has the same shape."""
    row, column = len(image) // 2, image.shape[1] // 2
    half = [np.s_[:row], np.s_[row:], np.s_[:, :column], np.s_[:, column:]][rng.integers(4)]
    covered = image.copy()
    covered[half] = cover[half]
    return covered


def defocus(image: np.ndarray) -> np.ndarray:
    """Convolve `image` with a disk whose radius is 2% of its height, and at least 2 pixels."""
    diameter = 2 * max(2, round(0.02 * len(image))) + 1
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (diameter, diameter)).astype(np.float32)
    return cv2.filter2D(image, -1, kernel / kernel.sum())


def move_camera(image: np.ndarray, degrees: float, pan_fraction: float) -> np.ndarray:
    """Rotate and pan `image`, filling the exposed area with its reflection."""
    height, width = image.shape[:2]
    matrix = cv2.getRotationMatrix2D((width / 2, height / 2), degrees, 1)
    matrix[0, 2] += pan_fraction * width
    return cv2.warpAffine(image, matrix, (width, height), borderMode=cv2.BORDER_REFLECT)


# By name: the `Drift.cause` that describes the fault, and the function that applies it.
FAULTS: dict[str, tuple[str, Fault]] = {
    "black": ("black", lambda image, rng: add_noise(np.full_like(image, 4), rng)),
    "covered": ("covered", cover_lens),
    "half covered, black": ("covered", lambda image, rng: cover_half(image, 0 * image, rng)),
    "half covered, shaded": (
        "covered",
        lambda image, rng: cover_half(image, cover_lens(image, rng), rng),
    ),
    "night": ("dark", lambda image, rng: add_noise(image // 4, rng)),
    "defocused": ("defocused", lambda image, _: defocus(image)),
    "turned by 90 degrees": ("turned", lambda image, _: np.rot90(image).copy()),
    "turned by 180 degrees": ("turned", lambda image, _: np.rot90(image, 2).copy()),
    "turned by 20 degrees": ("turned", lambda image, _: move_camera(image, 20, 0)),
    "panned by 20%": ("turned", lambda image, _: move_camera(image, 0, 0.2)),
}
