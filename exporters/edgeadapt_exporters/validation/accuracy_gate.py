"""The accuracy gate: decide whether an int8 or fp16 variant is close enough to the fp32 model.

The loop that accepts a candidate, or retries with more layers in fp32, is in `variant_builder.py`.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edgeadapt_exporters.validation.accuracy_cost import AccuracyCost
from edgeadapt_runtime.bundle.manifest import Variant
from edgeadapt_runtime.utils.types import Float32Array

# Flips tolerated in a small sample, where a near tie would otherwise exceed any rate.
TOLERATED_FLIP_COUNT = 2


@dataclass(frozen=True)
class GateLimits:
    """The maximum accepted value of each metric in `GateResult`."""

    flip_rate: float
    class_flip_rate: float
    mean_total_variation: float

    def relax_for_sample_size(self, image_count: int) -> GateLimits:
        """Return limits under which a few near ties among `image_count` images still pass."""
        return replace(self, flip_rate=max(self.flip_rate, TOLERATED_FLIP_COUNT / image_count))


# Most flips are near ties, which correct a prediction as often as they break one, so these limits
# cost well under one point of accuracy.
INT8_LIMITS = GateLimits(flip_rate=0.05, class_flip_rate=0.15, mean_total_variation=0.04)
FP16_LIMITS = GateLimits(flip_rate=0.015, class_flip_rate=0.05, mean_total_variation=0.008)


@dataclass(frozen=True)
class GateResult:
    """How far a variant's predictions are from the fp32 model's.

    Attributes:
        image_count: Number of images compared.
        flip_rate: Fraction of images whose top-1 label changes.
        class_flip_rate: The highest flip rate of any class, ignoring two flips per class.
        mean_total_variation: Mean total variation distance between the two distributions, that
            is, the fraction of probability mass that moves to other classes.
        passed: Whether all three metrics are within their limits.
    """

    image_count: int
    flip_rate: float
    class_flip_rate: float
    mean_total_variation: float
    passed: bool


def evaluate_gate(
    reference_scores: Float32Array, scores: Float32Array, limits: GateLimits
) -> GateResult:
    """Compare a variant's probabilities with the fp32 model's on the same images.

    Args:
        reference_scores: The fp32 model's probabilities, shape (N, class_count).
        scores: The variant's probabilities, same shape. Any non-finite value fails the gate.
        limits: The maximum accepted value of each metric.

    Returns:
        The metrics, and whether they are within `limits`.
    """
    if not np.isfinite(scores).all():
        return GateResult(len(scores), 1.0, 1.0, 1.0, passed=False)
    reference_predictions = reference_scores.argmax(1)
    flipped = reference_predictions != scores.argmax(1)
    image_counts = np.bincount(reference_predictions)
    flip_counts = np.bincount(reference_predictions, weights=flipped)
    excess_flip_counts = (flip_counts - TOLERATED_FLIP_COUNT).clip(0)
    flip_rate = float(flipped.mean())
    class_flip_rate = float((excess_flip_counts / image_counts.clip(1)).max())
    mean_total_variation = float(np.abs(reference_scores - scores).sum(1).mean() / 2)
    passed = (
        flip_rate <= limits.flip_rate
        and class_flip_rate <= limits.class_flip_rate
        and mean_total_variation <= limits.mean_total_variation
    )
    return GateResult(len(scores), flip_rate, class_flip_rate, mean_total_variation, passed)


def build_gate_record(
    result: GateResult, fp32_layer_count: int, cost: AccuracyCost
) -> dict[str, Any]:
    """Return the manifest's `check` object for a variant that passed the gate."""
    return {
        "against": "fp32",
        "float_layers": fp32_layer_count,
        "views": result.image_count,
        "flips": result.flip_rate,
        "class_flips": result.class_flip_rate,
        "drift": result.mean_total_variation,
        "passed": result.passed,
        "cost": cost.to_json(),
    }


def get_fp32_layer_count(variant: Variant) -> int:
    """Return how many leading convolutions of a gated variant were kept in fp32."""
    return variant.check["float_layers"]
