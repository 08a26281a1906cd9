"""Write the float32 model of a new bundle, and verify it against PyTorch."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from torch import nn

from edgeadapt_exporters.bundle.layout import PRIVATE_DIRECTORY
from edgeadapt_exporters.bundle.model_file import write_model_file
from edgeadapt_exporters.bundle.samples import BundleSamples
from edgeadapt_exporters.graph.torch_export import export_to_onnx
from edgeadapt_exporters.validation.augmentation import generate_augmented_images
from edgeadapt_exporters.validation.parity import build_parity_record, check_parity
from edgeadapt_exporters.validation.reference_scores import (
    compute_reference_scores,
    measure_rounding_error,
)
from edgeadapt_exporters.validation.reference_statistics import measure_reference_statistics
from edgeadapt_exporters.validation.self_check_inputs import (
    MAX_SEARCH_ROUNDS,
    find_self_check_mosaics,
)
from edgeadapt_runtime.backends.onnxruntime_cpu import OnnxRuntimeCpuEngine
from edgeadapt_runtime.bundle.manifest import Variant, write_manifest
from edgeadapt_runtime.bundle.metadata import ModelMetadata
from edgeadapt_runtime.bundle.schema import MODEL_FILES
from edgeadapt_runtime.bundle.self_check import SelfCheck, upscale_mosaics
from edgeadapt_runtime.image.preprocessing import Preprocessing
from edgeadapt_runtime.utils.types import Uint8Array

MAX_STORED_SUPPORT_IMAGES = 128
MAX_STORED_VALIDATION_IMAGES = 512
PARITY_IMAGE_COUNT = 12


def write_initial_bundle(
    output_directory: Path,
    model: nn.Module,
    labels: Sequence[str],
    preprocessing: Preprocessing,
    support_images: Uint8Array,
    support_targets: NDArray[np.int64],
    *,
    frames: tuple[Uint8Array, NDArray[np.bool_]] | None = None,
    validation: tuple[Uint8Array, NDArray[np.int64]] | None = None,
    timing_only: bool = False,
) -> float:
    """Export `model`, and write `model.onnx`, the manifest and the samples that `export` needs.

    All images are preprocessed RGB, shape (N, height, width, 3).

    Args:
        output_directory: An existing, empty directory.
        model: The classifier, on the CPU, as `export_to_onnx` requires it.
        labels: The class names, in the order of the model's logits.
        preprocessing: The preprocessing that the runtime must apply to frames.
        support_images: The labeled images, with the classes interleaved. The first ones are stored.
        support_targets: Their class indices, shape (N,).
        frames: Unlabeled images, and a mask of those that may belong to one of the classes.
        validation: Validation images and their class indices.
        timing_only: The bundle is only used to measure latency, so the search for sensitive
            self-check inputs is skipped.

    Returns:
        The maximum absolute difference between the ONNX and the PyTorch probabilities.

    Raises:
        EdgeAdaptError: The model cannot be exported, or the export fails the parity check.
    """
    samples = _build_samples(model, support_images, support_targets, frames, validation)
    onnx_model = export_to_onnx(model, samples.augmented_images[:2], len(labels))
    session = OnnxRuntimeCpuEngine(onnx_model.SerializeToString())
    max_difference = check_parity(
        session, samples, lambda: measure_rounding_error(model, samples.augmented_images)
    )
    self_check = _build_self_check(session, preprocessing, 0 if timing_only else MAX_SEARCH_ROUNDS)
    reference_statistics = measure_reference_statistics(session, samples)
    metadata = ModelMetadata(tuple(labels), preprocessing, "fp32", self_check, reference_statistics)
    model_path = output_directory / MODEL_FILES["fp32"]
    checksum = write_model_file(onnx_model, metadata, model_path)
    (output_directory / PRIVATE_DIRECTORY).mkdir()
    samples.write(output_directory)
    variant = Variant("fp32", model_path, checksum, build_parity_record(max_difference))
    write_manifest(output_directory, {"fp32": variant})
    return max_difference


def _build_samples(
    model: nn.Module,
    support_images: Uint8Array,
    support_targets: NDArray[np.int64],
    frames: tuple[Uint8Array, NDArray[np.bool_]] | None,
    validation: tuple[Uint8Array, NDArray[np.int64]] | None,
) -> BundleSamples:
    """Select the images to store in the bundle, and score the parity images with PyTorch."""
    stored_count = max(MAX_STORED_SUPPORT_IMAGES, len(np.unique(support_targets)))
    support_images = support_images[:stored_count]
    support_targets = support_targets[:stored_count]
    # Support images score close to 1, where an incorrect graph could still match PyTorch.
    # Augmented images have less saturated scores.
    augmented = generate_augmented_images(support_images, support_targets, seed=0)
    augmented_images = np.stack(list(itertools.islice(augmented, PARITY_IMAGE_COUNT)))
    augmented_scores = compute_reference_scores(model, augmented_images)
    samples = BundleSamples(support_images, support_targets, augmented_images, augmented_scores)
    if frames is not None and len(frames[0]):
        samples = replace(samples, unlabeled_images=frames[0], inlier_mask=frames[1])
    if validation is not None:
        samples = replace(
            samples,
            validation_images=validation[0][:MAX_STORED_VALIDATION_IMAGES],
            validation_targets=validation[1][:MAX_STORED_VALIDATION_IMAGES],
        )
    return samples


def _build_self_check(
    session: OnnxRuntimeCpuEngine, preprocessing: Preprocessing, max_rounds: int
) -> SelfCheck:
    """Find the inputs for the runtime's self-check, and record their expected scores."""
    height = preprocessing.height
    width = preprocessing.width
    mosaics = find_self_check_mosaics(session.infer_scores, height, width, max_rounds)
    return SelfCheck(mosaics, session.infer_scores(upscale_mosaics(mosaics, height, width)))
