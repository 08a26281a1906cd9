"""Measure how a lower-precision variant changes the predictions, for reporting."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgeadapt_runtime.bundle.manifest import Variant
from edgeadapt_runtime.utils.types import Float32Array


@dataclass(frozen=True)
class AccuracyCost:
    """The effect of a variant's lower precision on its predictions, for reporting.

    Attributes:
        basis: "validation images", "unlabelled frames" or "augmented images".
        image_count: Number of images compared.
        flip_rate: Fraction of images whose top-1 label differs from the fp32 model's.
        fp32_balanced_accuracy: Of the fp32 model. None without validation images.
        variant_balanced_accuracy: Of the variant. None without validation images.
        summary: The same figures as a phrase.
    """

    basis: str
    image_count: int
    flip_rate: float
    fp32_balanced_accuracy: float | None
    variant_balanced_accuracy: float | None
    summary: str

    def to_json(self) -> dict[str, Any]:
        """Return the manifest's `check.cost` object."""
        return {
            "basis": self.basis,
            "count": self.image_count,
            "changed": self.flip_rate,
            "before": self.fp32_balanced_accuracy,
            "after": self.variant_balanced_accuracy,
            "summary": self.summary,
        }

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> AccuracyCost:
        """Parse the manifest's `check.cost` object."""
        return cls(
            basis=record["basis"],
            image_count=record["count"],
            flip_rate=record["changed"],
            fp32_balanced_accuracy=record["before"],
            variant_balanced_accuracy=record["after"],
            summary=record["summary"],
        )


def compute_accuracy_cost(
    basis: str,
    reference_scores: Float32Array,
    scores: Float32Array,
    targets: NDArray[np.int64] | None = None,
) -> AccuracyCost:
    """Measure how a variant changes the predictions and, given labels, the balanced accuracy.

    Args:
        basis: The kind of images, as a plural noun phrase for the summary.
        reference_scores: The fp32 model's probabilities, shape (N, class_count).
        scores: The variant's probabilities, same shape.
        targets: True class indices, shape (N,), if the images are labeled.

    Returns:
        The figures and their summary.
    """
    reference_predictions = reference_scores.argmax(1)
    predictions = scores.argmax(1)
    flip_rate = float((reference_predictions != predictions).mean())
    summary = f"{flip_rate:.1%} of labels change on {len(scores)} {basis}"
    if targets is None:
        return AccuracyCost(basis, len(scores), flip_rate, None, None, summary)
    class_counts = np.bincount(targets)
    sample_weights = 1 / class_counts[targets] / np.count_nonzero(class_counts)
    fp32_accuracy = float(sample_weights @ (reference_predictions == targets))
    variant_accuracy = float(sample_weights @ (predictions == targets))
    summary += f", and balanced accuracy goes from {fp32_accuracy:.1%} to {variant_accuracy:.1%}"
    return AccuracyCost(basis, len(scores), flip_rate, fp32_accuracy, variant_accuracy, summary)


def get_accuracy_cost(variant: Variant) -> AccuracyCost | None:
    """Return the cost recorded in the manifest. The fp32 variant and older bundles have none."""
    return AccuracyCost.from_json(variant.check["cost"]) if "cost" in variant.check else None
