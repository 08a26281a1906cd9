"""Error analysis of a fit: per-class metrics, likely label errors and classes that need shots."""

from dataclasses import dataclass, field
from statistics import median
from typing import Any

import torch
from torch import Tensor

from edgeadapt.config import SUFFICIENT_SHOTS_PER_CLASS
from edgeadapt.evaluation.classification_metrics import (
    ClassMetrics,
    Confusion,
    compute_class_metrics,
    count_confusions,
)
from edgeadapt.evaluation.verdict import PairedPredictions

_LOW_RECALL = 0.8
# A label is reported when another class is at least this many times as probable.
_MIN_LABEL_ISSUE_ODDS = 5.0
# A model that errs more often than this is more likely to be wrong than a label is.
_MAX_ERROR_RATE_FOR_LABEL_ISSUES = 0.15
_MAX_LABEL_ISSUES = 24


@dataclass(frozen=True)
class LabelIssue:
    """A support image that may be mislabelled.

    Attributes:
        file: Path of the image, relative to the support directory.
        label: The class that it is filed under.
        predicted_label: The class predicted by a model that was not trained on it.
        score: The probability of `predicted_label`.
    """

    file: str
    label: str
    predicted_label: str
    score: float

    def to_json(self) -> dict[str, Any]:
        """Return the record that `findings.json` stores."""
        return {
            "file": self.file,
            "label": self.label,
            "looks_like": self.predicted_label,
            "score": self.score,
        }


@dataclass(frozen=True)
class ErrorAnalysis:
    """What the held-out predictions show about each class and each support image.

    Attributes:
        before: Per-class metrics of the source model; empty if no image was held out.
        after: Per-class metrics of the model in the bundle; likewise.
        confusions: That model's confusions, most frequent first.
        label_issues: Support images that may be mislabelled, most confident first.
        needs_shots: For each class that more shots would help most, the reason. How many images to
            add, if any, is the verdict's `more_shots`.
    """

    before: list[ClassMetrics] = field(default_factory=list)
    after: list[ClassMetrics] = field(default_factory=list)
    confusions: list[Confusion] = field(default_factory=list)
    label_issues: list[LabelIssue] = field(default_factory=list)
    needs_shots: dict[str, str] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        """Return the record that `findings.json` stores."""
        return {
            "before": [metrics.to_json() for metrics in self.before],
            "after": [metrics.to_json() for metrics in self.after],
            "confusions": [confusion.to_json() for confusion in self.confusions],
            "suspects": [issue.to_json() for issue in self.label_issues],
            "needs_shots": self.needs_shots,
        }

    def to_result_json(self) -> dict[str, Any]:
        """Return `error_analysis` of `report.json`, whose keys differ from `findings.json`'s."""
        return {
            "before": [metrics.to_json() for metrics in self.before],
            "after": [metrics.to_json() for metrics in self.after],
            "confusions": [confusion.to_json() for confusion in self.confusions],
            "label_issues": [
                {
                    "file": issue.file,
                    "label": issue.label,
                    "predicted_label": issue.predicted_label,
                    "score": issue.score,
                }
                for issue in self.label_issues
            ],
            "needs_shots": self.needs_shots,
        }


def analyze_errors(
    predictions: PairedPredictions | None,
    labels: list[str],
    support_targets: Tensor,
    support_group_ids: Tensor,
    label_issues: list[LabelIssue],
) -> ErrorAnalysis:
    """Compute per-class metrics and confusions, and find the classes that need more shots.

    Args:
        predictions: Held-out predictions, or None if no image was held out.
        labels: Class names by index.
        support_targets: Class indices of the support set, shape (N,).
        support_group_ids: The scene of each support image, shape (N,).
        label_issues: The result of `find_label_issues`, which is included unchanged.
    """
    if predictions is None:
        needs_shots = _find_classes_needing_shots(labels, support_targets, support_group_ids, [])
        return ErrorAnalysis(label_issues=label_issues, needs_shots=needs_shots)
    targets = predictions.targets.numpy()
    adapted_predictions = predictions.after.numpy()
    # The extra label stands for a backbone's prediction, which is none of the classes.
    before = compute_class_metrics(targets, predictions.before.numpy(), [*labels, ""])
    after = compute_class_metrics(targets, adapted_predictions, labels)
    return ErrorAnalysis(
        before=before,
        after=after,
        confusions=count_confusions(targets, adapted_predictions, labels),
        label_issues=label_issues,
        needs_shots=_find_classes_needing_shots(labels, support_targets, support_group_ids, after),
    )


def find_label_issues(
    probabilities: Tensor, targets: Tensor, files: list[str], labels: list[str]
) -> list[LabelIssue]:
    """Return the images whose label is far less probable than another, most confident first.

    A label is questioned only if the model is reliable on the other images: on all of them, on
    those with that label, and on those that get the same prediction.

    Args:
        probabilities: Out-of-sample class probabilities, shape (N, class_count).
        targets: The given class indices, shape (N,).
        files: Each image's path, relative to the support directory.
        labels: Class names by index.
    """
    confidences, predictions = probabilities.max(1)
    odds = confidences / probabilities.gather(1, targets[:, None])[:, 0]
    is_error = (predictions != targets).float()
    for group_ids in (torch.zeros_like(targets), targets, predictions):
        other_counts = group_ids.bincount()[group_ids] - 1
        other_error_counts = group_ids.bincount(is_error)[group_ids] - is_error
        is_reliable = other_error_counts <= _MAX_ERROR_RATE_FOR_LABEL_ISSUES * other_counts
        odds = odds.masked_fill(~is_reliable | (other_counts == 0), 0)
    return [
        LabelIssue(
            file=files[index],
            label=labels[targets[index]],
            predicted_label=labels[predictions[index]],
            score=float(confidences[index]),
        )
        for index in odds.argsort(descending=True)[:_MAX_LABEL_ISSUES].tolist()
        if odds[index] >= _MIN_LABEL_ISSUE_ODDS
    ]


def _find_classes_needing_shots(
    labels: list[str], targets: Tensor, group_ids: Tensor, class_metrics: list[ClassMetrics]
) -> dict[str, str]:
    """Return a reason for each class with low recall, few shots or few distinct shots."""
    recalls = [metrics.recall for metrics in class_metrics]
    low_recall_classes = {
        metrics.label: metrics
        for metrics in class_metrics
        if metrics.recall < _LOW_RECALL and metrics.recall <= median(recalls)
    }
    reasons = {}
    for target, label in enumerate(labels):
        class_groups = group_ids[targets == target]
        shot_count = len(class_groups)
        if metrics := low_recall_classes.get(label):
            correct_count = round(metrics.recall * metrics.count)
            reasons[label] = f"only {correct_count} of {metrics.count} were classified correctly"
        elif shot_count < SUFFICIENT_SHOTS_PER_CLASS:
            plural = "" if shot_count == 1 else "s"
            reasons[label] = f"it has {f'only {shot_count}' if shot_count else 'no'} shot{plural}"
        elif 2 * len(class_groups.unique()) <= SUFFICIENT_SHOTS_PER_CLASS:
            reasons[label] = f"its {shot_count} shots are near-duplicates or from one visit"
    return reasons
