"""Synthetic images, in memory and as directories."""

import numpy as np
import torch
from PIL import Image

from runtime_fixtures import IMAGE_SIZE, generate_images

MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)


def write_class_directories(directory, counts, seed=0, size=IMAGE_SIZE):
    """Write `counts[name]` images into `directory/name`. A name's index selects the tint."""
    for class_index, (name, count) in enumerate(counts.items()):
        for image_index, image in enumerate(generate_images(class_index, count, seed, size)):
            (directory / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(directory / name / f"{image_index:03}.png")
    return directory


def write_images(directory, images):
    """Add `images` to `directory` as consecutively numbered PNG files."""
    directory.mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(images, len(list(directory.iterdir()))):
        Image.fromarray(image).save(directory / f"{index:04}.png")
    return directory


def generate_labeled_images(count, seed=0, class_count=3, size=IMAGE_SIZE):
    """Return `count` uint8 images per class, sorted by class, and their class indices."""
    images = [generate_images(index, count, seed, size) for index in range(class_count)]
    return np.concatenate(images), torch.arange(class_count).repeat_interleave(count)


def normalize_images(images, mean=MEAN, std=STD):
    """Convert uint8 NHWC images to normalized float NCHW, without the product's code."""
    pixels = torch.tensor(np.ascontiguousarray(images)) / 255
    return ((pixels - torch.tensor(mean)) / torch.tensor(std)).permute(0, 3, 1, 2).contiguous()
