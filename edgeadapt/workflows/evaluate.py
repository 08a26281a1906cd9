"""`evaluate`: measure a bundle on labelled images, through the runtime. Must not import torch."""

import itertools
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from edgeadapt.config import EvaluateConfig
from edgeadapt.data.class_mapping import match_known_classes
from edgeadapt.data.labels.label_set import LabelSet
from edgeadapt.data.labels.reading import read_label_set
from edgeadapt.data.samples import iter_valid_images
from edgeadapt.evaluation.classification_metrics import (
    ClassMetrics,
    Confusion,
    ThresholdCounter,
    ThresholdMetrics,
    compute_balanced_accuracy,
    compute_calibration_error,
    compute_class_metrics,
    count_confusions,
)
from edgeadapt.option_schema import accept_options
from edgeadapt_runtime import Classifier
from edgeadapt_runtime.image.loader import BATCH_SIZE


@dataclass(frozen=True)
class EvaluationResult:
    """The result of `evaluate`. Means over classes include only the classes that have images.

    Attributes:
        accuracy: Fraction of images classified correctly.
        balanced_accuracy: Mean of the per-class recalls.
        macro_f1: Mean of the per-class F1 scores.
        count: Number of images or boxes.
        data_notes: Which split of the labelled data was used, and what was left out.
        calibration_error: Expected calibration error over ten confidence bins.
        per_class: Recall, precision and F1 of each class.
        confusions: Off-diagonal cells of the confusion matrix, most frequent first.
        thresholds: False negatives and false positives per class and score threshold.
        classes_without_images: The bundle's classes that the test set lacks.
        backend: The backend that ran the model.
        precision: The precision of the variant that ran.
    """

    accuracy: float
    balanced_accuracy: float
    macro_f1: float
    count: int
    data_notes: list[str]
    calibration_error: float
    per_class: list[ClassMetrics]
    confusions: list[Confusion]
    thresholds: list[ThresholdMetrics]
    classes_without_images: list[str]
    backend: str
    precision: str


@accept_options(EvaluateConfig)
def evaluate(config: EvaluateConfig) -> EvaluationResult:
    """Measure a bundle's accuracy on labelled images, running it as a device would.

    Returns:
        An `EvaluationResult` with overall, per-class and per-threshold metrics.

    Raises:
        EdgeAdaptError: The bundle or an image cannot be read, or `data` has an unknown class.
    """
    label_set = read_label_set(config.data, "data")
    with Classifier(
        config.bundle, backend=config.backend, precision=config.precision
    ) as classifier:
        return _evaluate_classifier(classifier, label_set)


def _evaluate_classifier(classifier: Classifier, label_set: LabelSet) -> EvaluationResult:
    class_mapping = match_known_classes(label_set, classifier.labels)
    labels = class_mapping.labels
    targets = np.array(
        [
            class_mapping.directory_to_index[name]
            for name, members in label_set.classes.items()
            for _ in members
        ]
    )
    predictions = np.empty_like(targets)
    confidences = np.empty(len(targets), np.float32)
    threshold_counter = ThresholdCounter(labels)
    inputs = iter_valid_images(label_set.samples, classifier.preprocessing, "Evaluating")
    for batch in itertools.batched(inputs, BATCH_SIZE):
        indices, images = zip(*batch, strict=True)
        results = classifier.predict_preprocessed(np.stack(images))
        for index, result in zip(indices, results, strict=True):
            predictions[index] = result.scores.argmax()
            confidences[index] = result.scores.max()
            threshold_counter.add(targets[index], result.scores)
    class_metrics = compute_class_metrics(targets, predictions, labels)
    return EvaluationResult(
        accuracy=float((predictions == targets).mean()),
        balanced_accuracy=compute_balanced_accuracy(targets, predictions),
        macro_f1=fmean(metrics.f1 for metrics in class_metrics),
        count=len(targets),
        data_notes=list(label_set.notes),
        calibration_error=compute_calibration_error(confidences, predictions == targets),
        per_class=class_metrics,
        confusions=count_confusions(targets, predictions, labels),
        thresholds=threshold_counter.compute_metrics(),
        classes_without_images=class_mapping.absent_classes,
        backend=classifier.backend,
        precision=classifier.precision,
    )
