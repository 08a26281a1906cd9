"""Replay a bundle's stored support images, so that adding a class does not degrade the others."""

from dataclasses import replace
from pathlib import Path

import torch

from edgeadapt.data.class_mapping import ClassMapping
from edgeadapt.data.dataset import ImageDataset
from edgeadapt_exporters.bundle.samples import BundleSamples
from edgeadapt_runtime.bundle.manifest import read_variants
from edgeadapt_runtime.image.preprocessing import Preprocessing


def load_replay_set(
    bundle_directory: Path | None, class_mapping: ClassMapping, preprocessing: Preprocessing
) -> ImageDataset | None:
    """Load the bundle's support images of the classes that the current support set lacks.

    Args:
        bundle_directory: The bundle that the source model was loaded from, if any.
        class_mapping: The classes of the current fit.
        preprocessing: The preprocessing of the current fit.

    Returns:
        The images at their stored size. None if there is no bundle, the fit adds no class, no
        stored class is absent, or the bundle's preprocessing differs in more than its size.
    """
    if bundle_directory is None or not class_mapping.new_classes:
        return None
    stored = read_variants(bundle_directory)["fp32"].verify().preprocessing
    stored = replace(stored, decoding=preprocessing.decoding)  # The images are already decoded.
    if replace(stored, height=preprocessing.height, width=preprocessing.width) != preprocessing:
        return None
    samples = BundleSamples.read(bundle_directory)
    images = torch.tensor(samples.support_images)
    targets = torch.tensor(samples.support_targets)
    dataset = ImageDataset(images, targets, [None] * len(images))
    present_classes = torch.tensor(list(class_mapping.directory_to_index.values()))
    return dataset[~torch.isin(targets, present_classes)] or None
