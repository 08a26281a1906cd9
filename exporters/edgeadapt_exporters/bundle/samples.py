"""The images that `fit` stores in a bundle, on which `export` calibrates and validates."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from edgeadapt_exporters.bundle.layout import SAMPLES_FILE, get_private_file
from edgeadapt_runtime.bundle.schema import create_damaged_bundle_error
from edgeadapt_runtime.utils.types import Float32Array, Uint8Array

MAX_STORED_FRAMES = 256

# The schema of SAMPLES_FILE: tensor name on disk -> field of BundleSamples.
_FIELDS_BY_KEY = {
    "shots": "support_images",
    "targets": "support_targets",
    "views": "augmented_images",
    "view_scores": "augmented_scores",
    "frames": "unlabeled_images",
    "related": "inlier_mask",
    "validation": "validation_images",
    "validation_targets": "validation_targets",
}


@dataclass(frozen=True)
class BundleSamples:
    """The content of `private/samples.safetensors`. Images are uint8 RGB, shape (N, H, W, 3).

    Attributes:
        support_images: Labeled images that the model was adapted on.
        support_targets: Their class indices, shape (N,).
        augmented_images: Augmented support images for the parity check.
        augmented_scores: PyTorch's probabilities for them, float32, shape (N, class_count).
        unlabeled_images: Frames from the target camera.
        inlier_mask: True for each frame that may belong to one of the model's classes.
        validation_images: Held-out images. They measure a variant's accuracy cost, and never
            decide whether it is accepted.
        validation_targets: Their class indices, shape (N,).
    """

    support_images: Uint8Array
    support_targets: NDArray[np.int64]
    augmented_images: Uint8Array
    augmented_scores: Float32Array
    unlabeled_images: Uint8Array | None = None
    inlier_mask: NDArray[np.bool_] | None = None
    validation_images: Uint8Array | None = None
    validation_targets: NDArray[np.int64] | None = None

    def write(self, bundle_directory: Path) -> None:
        """Write the samples into `bundle_directory`, whose `private/` must exist."""
        tensors = {
            key: tensor
            for key, field_name in _FIELDS_BY_KEY.items()
            if (tensor := getattr(self, field_name)) is not None
        }
        (bundle_directory / SAMPLES_FILE).write_bytes(safetensors.numpy.save(tensors))

    @classmethod
    def read(cls, bundle_directory: Path) -> BundleSamples:
        """Read the samples of a bundle.

        Raises:
            BundleError: The file is missing or damaged.
        """
        path = get_private_file(bundle_directory, SAMPLES_FILE)
        try:
            tensors = safetensors.numpy.load_file(path)
            return cls(**{_FIELDS_BY_KEY[key]: tensor for key, tensor in tensors.items()})
        except (safetensors.SafetensorError, KeyError, TypeError) as error:
            raise create_damaged_bundle_error(path, "cannot be read") from error
