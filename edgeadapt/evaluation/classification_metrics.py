"""Classification metrics on labelled images. NumPy only, so that `eval` needs no torch."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgeadapt_runtime.utils.types import Float32Array

ClassIndices = NDArray[np.int64]

SCORE_THRESHOLDS = (0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95)
_CONFIDENCE_BIN_COUNT = 10


@dataclass(frozen=True)
class ClassMetrics:
    """The metrics of one class.

    Attributes:
        label: The class name.
        count: Number of images of this class.
        recall: Fraction of those images that were predicted as this class.
        precision: Fraction of the predictions of this class that were correct; 0 if there are none.
        f1: Harmonic mean of precision and recall.
    """

    label: str
    count: int
    recall: float
    precision: float
    f1: float

    def to_json(self) -> dict[str, Any]:
        """Return the record that `findings.json` stores."""
        return {
            "label": self.label,
            "count": self.count,
            "recall": self.recall,
            "precision": self.precision,
            "f1": self.f1,
        }


@dataclass(frozen=True)
class Confusion:
    """An off-diagonal cell of the confusion matrix.

    Attributes:
        actual: The true class.
        predicted: The predicted class.
        count: Number of images.
    """

    actual: str
    predicted: str
    count: int

    def to_json(self) -> dict[str, Any]:
        """Return the record that `findings.json` stores."""
        return {"actual": self.actual, "predicted": self.predicted, "count": self.count}


@dataclass(frozen=True)
class ThresholdMetrics:
    """The errors of an application that acts when one class's score reaches a threshold.

    Attributes:
        label: The class name.
        threshold: The score at or above which the application acts.
        misses: False negatives: images of this class that score below the threshold.
        miss_rate: `misses` as a fraction of this class's images.
        false_alarms: False positives: images of other classes that reach the threshold.
        false_alarm_rate: `false_alarms` as a fraction of the other images; None if there are none.
    """

    label: str
    threshold: float
    misses: int
    miss_rate: float
    false_alarms: int
    false_alarm_rate: float | None


def compute_class_metrics(
    targets: ClassIndices, predictions: ClassIndices, labels: Sequence[str]
) -> list[ClassMetrics]:
    """Return recall, precision and F1 for each class that occurs in `targets`.

    Args:
        targets: True class indices, shape (N,).
        predictions: Predicted class indices, shape (N,).
        labels: Class names by index.
    """
    target_counts = np.bincount(targets, minlength=len(labels)).tolist()
    prediction_counts = np.bincount(predictions, minlength=len(labels)).tolist()
    correct_counts = np.bincount(targets[targets == predictions], minlength=len(labels)).tolist()
    rows = zip(labels, target_counts, prediction_counts, correct_counts, strict=True)
    return [
        ClassMetrics(
            label=label,
            count=target_count,
            recall=correct_count / target_count,
            precision=correct_count / max(1, prediction_count),
            f1=2 * correct_count / (target_count + prediction_count),
        )
        for label, target_count, prediction_count, correct_count in rows
        if target_count
    ]


def compute_balanced_accuracy(targets: ClassIndices, predictions: ClassIndices) -> float:
    """Return the mean recall of the classes that occur in `targets`. Both have shape (N,)."""
    return fmean((predictions[targets == target] == target).mean() for target in np.unique(targets))


def count_confusions(
    targets: ClassIndices, predictions: ClassIndices, labels: Sequence[str]
) -> list[Confusion]:
    """Return the nonzero off-diagonal cells of the confusion matrix, largest first."""
    pair_counts = Counter(zip(targets.tolist(), predictions.tolist(), strict=True))
    return [
        Confusion(labels[target], labels[prediction], count)
        for (target, prediction), count in pair_counts.most_common()
        if target != prediction
    ]


class ThresholdCounter:
    """Accumulates true and false positives per class at each of `SCORE_THRESHOLDS`.

    Images are added one at a time, so memory does not grow with images times classes.
    """

    def __init__(self, labels: Sequence[str]) -> None:
        self._labels = labels
        self._thresholds = np.array(SCORE_THRESHOLDS, np.float32)[:, None]
        self._image_counts = np.zeros(len(labels), np.int64)
        self._positive_counts = np.zeros((len(SCORE_THRESHOLDS), len(labels)), np.int64)
        self._true_positive_counts = np.zeros_like(self._positive_counts)

    def add(self, target: int, scores: Float32Array) -> None:
        """Count one image of class `target` with probabilities `scores`, shape (class_count,)."""
        is_positive = scores >= self._thresholds
        self._image_counts[target] += 1
        self._positive_counts += is_positive
        self._true_positive_counts[:, target] += is_positive[:, target]

    def compute_metrics(self) -> list[ThresholdMetrics]:
        """Return the metrics at every threshold, for each class that has images."""
        rows = []
        total_count = int(self._image_counts.sum())
        for target in np.flatnonzero(self._image_counts).tolist():
            image_count = int(self._image_counts[target])
            negative_count = total_count - image_count
            for index, threshold in enumerate(SCORE_THRESHOLDS):
                true_positives = int(self._true_positive_counts[index, target])
                false_negatives = image_count - true_positives
                false_positives = int(self._positive_counts[index, target]) - true_positives
                rows.append(
                    ThresholdMetrics(
                        label=self._labels[target],
                        threshold=threshold,
                        misses=false_negatives,
                        miss_rate=false_negatives / image_count,
                        false_alarms=false_positives,
                        false_alarm_rate=false_positives / negative_count
                        if negative_count
                        else None,
                    )
                )
        return rows


def compute_calibration_error(confidences: Float32Array, is_correct: NDArray[np.bool_]) -> float:
    """Return the expected calibration error (ECE) over ten equal-width confidence bins.

    Args:
        confidences: Each image's top probability, shape (N,).
        is_correct: Whether each top prediction is correct, shape (N,).
    """
    bins = np.minimum((confidences * _CONFIDENCE_BIN_COUNT).astype(int), _CONFIDENCE_BIN_COUNT - 1)
    bin_errors = np.bincount(bins, weights=confidences - is_correct)
    return float(np.abs(bin_errors).sum() / len(is_correct))


def adjust_for_chance(score: float, chance_score: float, perfect_score: float = 1) -> float:
    """Rescale `score` linearly, so that `chance_score` becomes 0 and `perfect_score` becomes 1."""
    return (score - chance_score) / (perfect_score - chance_score)
