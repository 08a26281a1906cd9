"""The parity check: the fp32 ONNX model must reproduce PyTorch's probabilities."""

from collections.abc import Callable
from typing import Any

import numpy as np

from edgeadapt_exporters.bundle.samples import BundleSamples
from edgeadapt_runtime.backends.onnxruntime_cpu import OnnxRuntimeCpuEngine
from edgeadapt_runtime.bundle.manifest import Variant
from edgeadapt_runtime.errors import EdgeAdaptError
from edgeadapt_runtime.utils.text import summarize_error

PARITY_TOLERANCE = 1e-4
# A model that amplifies float32 rounding is allowed this multiple of its own rounding error
# instead, up to `MAX_PARITY_TOLERANCE`. Correct exports have differed by up to 4 times that error.
ROUNDING_ERROR_FACTOR = 10
MAX_PARITY_TOLERANCE = 1e-2
# Splits the images into batches of 1, 3 and the remainder, to detect a dependence on batch size.
_BATCH_BOUNDARIES = (1, 4)
_LIKELY_CAUSE = "It may branch on its input or on the batch size, which an export cannot follow."


def check_parity(
    session: OnnxRuntimeCpuEngine, samples: BundleSamples, get_rounding_error: Callable[[], float]
) -> float:
    """Compare the exported model with PyTorch's stored probabilities, at several batch sizes.

    Args:
        session: The fp32 ONNX model.
        samples: Provides the augmented images and PyTorch's probabilities for them.
        get_rounding_error: Returns the error that float32 rounding causes in this model's
            probabilities. It must not run `session`, or an incorrect graph could raise its own
            tolerance. It is called only if the difference exceeds `PARITY_TOLERANCE`.

    Returns:
        The maximum absolute difference of any probability.

    Raises:
        EdgeAdaptError: Inference fails, or the difference exceeds the tolerance.
    """
    try:
        batches = np.split(samples.augmented_images, _BATCH_BOUNDARIES)
        scores = np.concatenate([session.infer_scores(batch) for batch in batches])
        difference = float(np.abs(scores - samples.augmented_scores).max())
    except Exception as error:  # ONNX Runtime's exceptions have no narrower base class.
        raise EdgeAdaptError(
            f"The exported model fails: {summarize_error(error)}. {_LIKELY_CAUSE}"
        ) from error
    if difference <= PARITY_TOLERANCE:
        return difference
    rounding_tolerance = ROUNDING_ERROR_FACTOR * get_rounding_error()
    tolerance = min(max(PARITY_TOLERANCE, rounding_tolerance), MAX_PARITY_TOLERANCE)
    if not difference <= tolerance:  # Also true for NaN.
        raise EdgeAdaptError(
            f"The exported model differs from PyTorch by {difference:.2g}, which exceeds the "
            f"tolerance of {tolerance:.2g}. {_LIKELY_CAUSE}"
        )
    return difference


def build_parity_record(largest_difference: float) -> dict[str, Any]:
    """Return the manifest's `check` object for the fp32 variant."""
    return {"against": "pytorch", "largest_difference": largest_difference}


def get_recorded_difference(fp32_variant: Variant) -> float:
    """Return the difference that `fit` accepted: the rounding error for a check without PyTorch."""
    difference = fp32_variant.check.get("largest_difference")
    return difference if isinstance(difference, float) else 0.0
