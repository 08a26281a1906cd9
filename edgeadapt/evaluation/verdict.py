"""The verdict: balanced accuracy before and after adaptation, on held-out images."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from edgeadapt.config import SUFFICIENT_SHOTS_PER_CLASS
from edgeadapt.evaluation.classification_metrics import adjust_for_chance
from edgeadapt.evaluation.significance import (
    CONFIDENCE_LEVEL,
    Z_SCORE,
    compute_wilson_interval,
    compute_z_score,
    is_significant_gain,
)
from edgeadapt_runtime.errors import format_option
from edgeadapt_runtime.utils.text import format_list

# From this cross-validated accuracy, the summary warns that the shots may lack diversity.
_OPTIMISM_WARNING_ACCURACY = 0.95
# The assumed correlation between the errors on two images of one scene.
_SCENE_CORRELATION = 0.5
# Adapting seldom harms, so deploying needs less than significance: two net wins and no loss do.
_MIN_DEPLOY_Z_SCORE = 1.1
# Without a baseline, the interval must exclude more than half the errors of random guessing.
_MIN_SKILL_WITHOUT_SOURCE = 0.5
# The source suffices if an interval of at most this width leaves at most this much to gain.
_MAX_SETTLED_WIDTH = 0.25
_NEGLIGIBLE_GAIN = 0.05
# Limit on the suggested growth of a class. A smaller difference than that would reveal is minor.
_MAX_GROWTH_FACTOR = 4


@dataclass(frozen=True)
class PairedPredictions:
    """The predictions of the source and adapted models on the same held-out images.

    Attributes:
        basis: "validation" or "cross-validation".
        targets: True class indices, shape (N,).
        group_ids: The scene of each image, shape (N,).
        before: The source model's class indices, shape (N,). A backbone, which predicts none of
            the classes, has `len(labels)` throughout.
        after: The adapted model's class indices, shape (N,).
        source_class_count: The number of leading classes that the source model has.
        source_may_be_misfed: Whether the source model's input normalization is a guess.
    """

    basis: str
    targets: Tensor
    group_ids: Tensor
    before: Tensor
    after: Tensor
    source_class_count: int
    source_may_be_misfed: bool = False


@dataclass(frozen=True)
class Verdict:
    """Whether adaptation helped. Accuracies are balanced accuracies from 0 to 1.

    Attributes:
        outcome: "better", "unclear", "worse", "source kept" or "unknown". With "unknown", the
            accuracies and `basis` are None.
        summary: The verdict as text.
        before: Accuracy of the source model.
        after: Accuracy of the model in the bundle.
        low: Lower bound of the 90% confidence interval of `after`.
        high: Upper bound of that interval.
        rejected: Accuracy of the adapted model if it was discarded for the source; otherwise None.
        basis: "validation" or "cross-validation".
        count: Number of held-out images.
        scenes: Number of distinct scenes among those images. A scene is a burst, visit or object.
        unjudged: Classes with no held-out image.
        recommendation: "deploy", "label more" or "keep source".
        more_shots: With "label more", how many more images of each class should settle it.
    """

    outcome: str
    summary: str
    before: float | None = None
    after: float | None = None
    low: float | None = None
    high: float | None = None
    rejected: float | None = None
    basis: str | None = None
    count: int = 0
    scenes: int = 0
    unjudged: list[str] = field(default_factory=list)
    recommendation: str = "label more"
    more_shots: dict[str, int] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        """Return the record that `findings.json` stores."""
        return {
            "outcome": self.outcome,
            "summary": self.summary,
            "before": self.before,
            "after": self.after,
            "low": self.low,
            "high": self.high,
            "rejected": self.rejected,
            "basis": self.basis,
            "count": self.count,
            "scenes": self.scenes,
            "unjudged": self.unjudged,
            "recommendation": self.recommendation,
            "more_shots": self.more_shots,
        }


def create_unknown_verdict(labels: list[str]) -> Verdict:
    """Return the verdict for a fit that has no held-out images."""
    verdict = Verdict(
        "unknown",
        "",
        unjudged=labels,
        more_shots=dict.fromkeys(labels, SUFFICIENT_SHOTS_PER_CLASS - 1),
    )
    summary = (
        "No shot can be held out, because all are from one frame or each new class has only one. "
        f"Give more, or labelled images as {format_option('validation')}. "
        f"{_format_recommendation(verdict)}"
    )
    return replace(verdict, summary=summary)


def compute_verdict(predictions: PairedPredictions, labels: list[str]) -> Verdict:
    """Compare the two models, and return a verdict of "better", "unclear" or "worse".

    Args:
        predictions: Both models' predictions on the held-out images.
        labels: Class names by index.
    """
    targets = predictions.targets
    evaluated_classes = targets.unique().tolist()
    accuracy = compute_balanced_accuracy(targets, predictions.after)
    # Errors within a scene are correlated, so the interval uses an effective sample size.
    weights = _compute_weighted_correctness(targets, targets)
    group_weights = predictions.group_ids.bincount(weights)
    variance = weights.square().sum().lerp(group_weights.square().sum(), _SCENE_CORRELATION)
    low, high = compute_wilson_interval(accuracy, 1 / float(variance))
    outcome = "unclear"
    if not predictions.source_class_count:
        is_above_chance = low > 1 / len(evaluated_classes)
        outcome = "better" if is_above_chance else "unclear"
    elif is_significantly_better(predictions, predictions.after, predictions.before):
        outcome = "unclear" if predictions.source_may_be_misfed else "better"
    elif is_significantly_better(predictions, predictions.before, predictions.after):
        outcome = "worse"
    verdict = Verdict(
        outcome,
        summary="",
        before=compute_balanced_accuracy(targets, predictions.before),
        after=accuracy,
        low=low,
        high=high,
        basis=predictions.basis,
        count=len(targets),
        scenes=len(predictions.group_ids.unique()),
        unjudged=[label for index, label in enumerate(labels) if index not in evaluated_classes],
    )
    gain_score = compute_z_score(
        _compute_group_gains(predictions, predictions.after, predictions.before)
    )
    verdict = replace(
        verdict, recommendation=_select_recommendation(verdict, predictions, gain_score, labels)
    )
    if verdict.recommendation == "label more":
        verdict = replace(verdict, more_shots=_count_more_shots(predictions, gain_score, labels))
    return replace(verdict, summary=_format_summary(verdict, predictions))


def compute_source_kept_verdict(
    predictions: PairedPredictions, source_predictions: Tensor, labels: list[str]
) -> Verdict:
    """Return the verdict for a bundle that holds the source model instead of the adapted one.

    Args:
        predictions: The predictions in which `after` is the discarded adapted model's.
        source_predictions: The source model's class indices at the bundle's input size, shape (N,).
        labels: Class names by index.
    """
    verdict = replace(
        compute_verdict(replace(predictions, after=source_predictions), labels),
        outcome="source kept",
        rejected=compute_balanced_accuracy(predictions.targets, predictions.after),
        recommendation="keep source",
        more_shots={},
    )
    return replace(verdict, summary=_format_summary(verdict, predictions))


def is_significantly_better(predictions: PairedPredictions, first: Tensor, second: Tensor) -> bool:
    """Return whether `first` has a significantly higher balanced accuracy than `second`.

    The test is paired by image, which has far more power than comparing two intervals.

    Args:
        predictions: Supplies the targets and the scenes.
        first: Predicted class indices, shape (N,).
        second: Predicted class indices, shape (N,).
    """
    return is_significant_gain(_compute_group_gains(predictions, first, second))


def compute_balanced_accuracy(targets: Tensor, predictions: Tensor) -> float:
    """Return the mean recall over the classes in `targets`. Both arguments have shape (N,)."""
    return round(float(_compute_weighted_correctness(targets, predictions).sum()), 12)


def _compute_group_gains(
    predictions: PairedPredictions, first: Tensor, second: Tensor
) -> list[float]:
    """Return each scene's contribution to the balanced accuracy of `first` minus `second`'s."""
    first_scores = _compute_weighted_correctness(predictions.targets, first)
    second_scores = _compute_weighted_correctness(predictions.targets, second)
    return predictions.group_ids.bincount(first_scores - second_scores).tolist()


def _compute_weighted_correctness(targets: Tensor, predictions: Tensor) -> Tensor:
    """Return each image's contribution to the balanced accuracy, float64 of shape (N,)."""
    class_counts = targets.bincount()
    is_correct = (predictions == targets).to(torch.float64)
    return is_correct / class_counts[targets] / (class_counts > 0).sum()


def _select_recommendation(
    verdict: Verdict, predictions: PairedPredictions, gain_score: float, labels: list[str]
) -> str:
    assert verdict.low is not None and verdict.high is not None
    new_classes = labels[predictions.source_class_count :]
    class_count = len(labels) - len(verdict.unjudged)
    if verdict.outcome == "worse" and not new_classes:
        return "keep source"
    # A new class always gains, but may do so at the cost of a class that was not evaluated.
    if class_count < 2 or (new_classes and verdict.unjudged):
        return "label more"
    skill = adjust_for_chance(verdict.low, chance_score=1 / class_count)
    if not predictions.source_class_count or predictions.source_may_be_misfed:
        return "deploy" if skill >= _MIN_SKILL_WITHOUT_SOURCE else "label more"
    if gain_score >= _MIN_DEPLOY_Z_SCORE and skill > 0:
        return "deploy"
    has_little_to_gain = verdict.high - (verdict.before or 0) <= _NEGLIGIBLE_GAIN
    is_settled = has_little_to_gain and verdict.high - verdict.low <= _MAX_SETTLED_WIDTH
    return "keep source" if is_settled and not new_classes else "label more"


def _count_more_shots(
    predictions: PairedPredictions, gain_score: float, labels: list[str]
) -> dict[str, int]:
    """Return the scenes to add to each class for the observed difference to become significant.

    A z-score grows with the square root of the sample size. Classes that both models always get
    right add nothing to it, so they are only brought up to the minimum.
    """
    factor = min(max((Z_SCORE / (abs(gain_score) + 1e-9)) ** 2, 2), _MAX_GROWTH_FACTOR)
    targets = predictions.targets
    has_error = predictions.after != targets
    if predictions.source_class_count:
        has_error |= predictions.before != targets
    counts = {}
    for index, label in enumerate(labels):
        scene_count = len(predictions.group_ids[targets == index].unique())
        is_informative = has_error[targets == index].any() or not has_error.any()
        required_count = max(
            math.ceil(scene_count * (factor if is_informative else 1)), SUFFICIENT_SHOTS_PER_CLASS
        )
        if required_count > scene_count:
            counts[label] = required_count - scene_count
    return counts


def _format_summary(verdict: Verdict, predictions: PairedPredictions) -> str:
    opening = {
        "better": "Adapting helped.",
        "unclear": "These images show no significant change.",
        "worse": "Adapting made it worse.",
        "source kept": f"Adapting made it worse ({verdict.rejected or 0:.0%}), so the bundle keeps "
        "the source model.",
    }[verdict.outcome]
    if verdict.outcome in ("better", "unclear") and len(predictions.targets.unique()) < 2:
        opening = "One class alone says nothing about the model."
    elif verdict.outcome == "unclear" and predictions.source_may_be_misfed:
        opening = "The source model's input scaling is a guess, so it is no reliable baseline."
    elif verdict.outcome == "unclear" and verdict.recommendation == "deploy":
        opening = "Adapting probably helped, although the gain is not significant."
    opening += f" Balanced accuracy was {verdict.before:.0%} and is"
    if not predictions.source_class_count:
        comparison = "The result is not clearly above chance."
        if verdict.outcome == "better":
            comparison = "The result is above chance."
        elif len(predictions.targets.unique()) < 2:
            comparison = "One class alone says nothing about the model."
        opening = f"The source model has none of these classes. {comparison} Balanced accuracy is"
    samples = "validation images" if verdict.basis == "validation" else "cross-validated shots"
    summary = (
        f"{opening} {verdict.after:.0%} "
        f"({CONFIDENCE_LEVEL:.0%} confidence interval {verdict.low:.0%} to {verdict.high:.0%}), "
        f"on {verdict.count} {samples}."
    )
    if verdict.scenes < verdict.count:
        summary += (
            f" Some are near-duplicates or from one visit: they show {verdict.scenes} scenes."
        )
    if verdict.basis != "validation" and (verdict.after or 0) >= _OPTIMISM_WARNING_ACCURACY:
        summary += (
            " That holds only for images as similar as the shots are to each other. If a class's "
            "shots show one object or one moment, accuracy on others will be far lower: check with "
            f"{format_option('validation')}."
        )
    if verdict.unjudged:
        summary += f" Not evaluated: {format_list(verdict.unjudged)}."
    return f"{summary} {_format_recommendation(verdict)}"


def _format_recommendation(verdict: Verdict) -> str:
    if not verdict.more_shots:
        return f"Recommendation: {verdict.recommendation}."
    counts = format_list(f"{count} of {label}" for label, count in verdict.more_shots.items())
    return f"Recommendation: {verdict.recommendation} images, from other moments: about {counts}."
