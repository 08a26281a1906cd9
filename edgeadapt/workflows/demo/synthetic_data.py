"""Generate images of shapes in a clean source domain and a degraded target domain."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from edgeadapt_runtime.utils.types import Uint8Array

CLASS_NAMES = ("disc", "ring", "square", "triangle")
IMAGE_SIZE = 48
_SUPERSAMPLING = 2


def generate_dataset(
    images_per_class: int, rng: np.random.Generator, *, target_domain: bool
) -> tuple[Uint8Array, list[int]]:
    """Generate a class-balanced data set.

    Args:
        images_per_class: Number of images of each shape.
        rng: The source of randomness.
        target_domain: Whether to simulate a dim, tinted and noisy camera.

    Returns:
        RGB images of shape (N, IMAGE_SIZE, IMAGE_SIZE, 3), and their N class indices.
    """
    targets = list(range(len(CLASS_NAMES))) * images_per_class
    images = np.stack([_render_shape(CLASS_NAMES[target], rng) for target in targets])
    if target_domain:
        dimmed = images * np.array([0.36, 0.3, 0.2]) + np.array([70, 45, 25])
        images = (dimmed + rng.normal(0, 2, dimmed.shape)).clip(0, 255).astype(np.uint8)
    return images, targets


def write_dataset(directory: Path, images: Uint8Array, targets: list[int]) -> Path:
    """Write `images` as PNG files into one subdirectory per class, and return `directory`."""
    for index, (image, target) in enumerate(zip(images, targets, strict=True)):
        class_directory = directory / CLASS_NAMES[target]
        class_directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(class_directory / f"{index:04}.png")
    return directory


def _render_shape(shape: str, rng: np.random.Generator) -> Uint8Array:
    side = _SUPERSAMPLING * IMAGE_SIZE
    image = Image.new("RGB", (side, side), tuple(rng.integers(20, 90, 3).tolist()))
    canvas = ImageDraw.Draw(image)
    color = tuple(rng.integers(150, 255, 3).tolist())
    x, y = rng.uniform(0.4, 0.6, 2) * side
    radius = rng.uniform(0.24, 0.36) * side
    if shape in ("disc", "ring"):
        canvas.circle((x, y), radius, color if shape == "disc" else None, color, width=side // 12)
    else:
        side_count = 4 if shape == "square" else 3
        rotation = rng.uniform(-20, 20)
        canvas.regular_polygon((x, y, radius), side_count, rotation=rotation, fill=color)
    return np.asarray(image.reduce(_SUPERSAMPLING))
