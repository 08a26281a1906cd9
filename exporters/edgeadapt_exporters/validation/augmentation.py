"""Augment the support set, to compare two versions of a model on images it has not memorized."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from edgeadapt_runtime.image.resize import resize_image
from edgeadapt_runtime.utils.types import Uint8Array

_MIXUP_PROBABILITY = 0.75
_MIXUP_WEIGHT_RANGE = (0.2, 0.5)
_CROP_SIDE_RANGE = (0.4, 1)
_FLIP_PROBABILITY = 0.5
_GAIN_RANGE = (0.75, 1.2)
_OFFSET_RANGE = (-15, 15)


def generate_augmented_images(
    images: Uint8Array, targets: NDArray[np.int64], seed: int
) -> Iterator[Uint8Array]:
    """Yield augmented images indefinitely, cycling through the classes.

    Each image gets a random crop, flip and brightness change. Most are also mixed with an image
    of another class (mixup), which moves them near a decision boundary, where hard frames lie.
    They need no labels, because they only compare two versions of one model.

    Args:
        images: uint8 images, shape (N, H, W, 3).
        targets: Class indices, shape (N,).
        seed: Seed of the random generator.

    Yields:
        uint8 images, shape (H, W, 3).
    """
    rng = np.random.default_rng(seed)
    indices_by_class = [np.flatnonzero(targets == target) for target in np.unique(targets)]
    class_count = len(indices_by_class)
    while True:
        for class_index, indices in enumerate(indices_by_class):
            image = _augment_image(images[rng.choice(indices)], rng)
            if class_count > 1 and rng.random() < _MIXUP_PROBABILITY:
                other_class = (class_index + rng.integers(1, class_count)) % class_count
                mixup_weight = rng.uniform(*_MIXUP_WEIGHT_RANGE)
                other_image = _augment_image(images[rng.choice(indices_by_class[other_class])], rng)
                image += mixup_weight * (other_image - image)
            yield image.clip(0, 255).round().astype(np.uint8)


def _augment_image(image: Uint8Array, rng: np.random.Generator) -> NDArray[np.float32]:
    """Apply a random resized crop, a horizontal flip, and a gain and an offset."""
    height, width = image.shape[:2]
    crop_height = max(1, round(height * rng.uniform(*_CROP_SIDE_RANGE)))
    crop_width = max(1, round(width * rng.uniform(*_CROP_SIDE_RANGE)))
    top = rng.integers(height - crop_height + 1)
    left = rng.integers(width - crop_width + 1)
    crop = resize_image(image[top : top + crop_height, left : left + crop_width], height, width)
    if rng.random() < _FLIP_PROBABILITY:
        crop = crop[:, ::-1]
    return crop.astype(np.float32) * rng.uniform(*_GAIN_RANGE) + rng.uniform(*_OFFSET_RANGE)
