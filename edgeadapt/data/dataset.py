"""An in-memory dataset of labeled, preprocessed images."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from edgeadapt.data.class_mapping import ClassMapping
from edgeadapt.data.labels.label_set import LabelSet
from edgeadapt.data.pixel_limit import check_pixel_limit
from edgeadapt.data.samplers import compute_class_ranks
from edgeadapt.data.samples import Sample, iter_valid_images
from edgeadapt_runtime.image.preprocessing import Preprocessing


@dataclass(frozen=True)
class ImageDataset:
    """Labeled images, interleaved by class so that every prefix is as class-balanced as possible.

    Attributes:
        images: uint8 RGB images, shape (N, H, W, 3).
        targets: int64 class indices, shape (N,).
        samples: The origin of each image, or None for an image replayed from a bundle.
    """

    images: Tensor
    targets: Tensor
    samples: Sequence[Sample | None]

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, selection: slice | Tensor) -> ImageDataset:
        """Return the subset that a slice, an index tensor or a boolean mask selects."""
        indices = torch.arange(len(self))[selection].tolist()
        samples = [self.samples[index] for index in indices]
        return ImageDataset(self.images[selection], self.targets[selection], samples)

    def merge(self, other: ImageDataset) -> ImageDataset:
        """Return the samples of both datasets, interleaved by class again."""
        images = torch.cat([self.images, other.images])
        targets = torch.cat([self.targets, other.targets])
        merged = ImageDataset(images, targets, [*self.samples, *other.samples])
        return merged[compute_class_ranks(targets).argsort(stable=True)]


def load_dataset(
    label_set: LabelSet,
    class_mapping: ClassMapping,
    preprocessing: Preprocessing,
    seed: int,
    max_images: int | None = None,
) -> ImageDataset:
    """Decode and preprocess labeled images, shuffled within each class and interleaved by class.

    Args:
        label_set: The samples of each class.
        class_mapping: Gives the class index of each class name.
        preprocessing: The crop and resize to apply.
        seed: Seeds the shuffle. The order does not depend on `preprocessing`.
        max_images: If given, only this many leading images are loaded.

    Raises:
        EdgeAdaptError: If the images would exceed `MAX_DATASET_PIXELS`.
        ImageError: If any image cannot be decoded. The message lists all such files.
    """
    rng = np.random.default_rng(seed)
    entries = sorted(
        (rank, class_mapping.directory_to_index[name], sample)
        for name, members in label_set.classes.items()
        for rank, sample in zip(rng.permutation(len(members)).tolist(), members, strict=True)
    )[:max_images]
    _, targets, samples = zip(*entries, strict=True)
    height = preprocessing.height
    width = preprocessing.width
    check_pixel_limit(len(samples), width, height)
    images = np.empty((len(samples), height, width, 3), np.uint8)
    for index, image in iter_valid_images(samples, preprocessing, "Reading images"):
        images[index] = image
    return ImageDataset(torch.from_numpy(images), torch.tensor(targets), samples)
