"""Select the input normalization of a model that does not state it, from its outputs on the shots.

Two signals are added. One is the evidence of the labels. The other needs no labels, so it also
works for a backbone: a network that gets the wrong pixel range maps all images to similar features.
The constants were tuned on the `train` splits of the camera tasks and PACS, at 1 to 5 shots.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

from edgeadapt.engine.inference import ModelOutputs
from edgeadapt.methods.class_order import compute_label_evidence
from edgeadapt.models.normalization import Normalization

# Scores and margins are in nats.
_FEATURE_SPREAD_WEIGHT = 6.0
_COLOR_CHANGE_PENALTY = 1.0
_OVERRIDE_MARGIN = 4.0
# Candidates whose scores differ by less than this fit equally well.
_TIE_MARGIN = 1.5
# A scaling with less label evidence than this is not confirmed, even if no other one is better.
_MIN_CONFIRMING_EVIDENCE = 1.0
# An input range far too wide gives logits with a larger standard deviation, and arbitrary features.
_MAX_LOGIT_SCALE = 30.0
# A default that is this accurate on this many shots is confirmed without running the alternatives.
_SUFFICIENT_ACCURACY = 0.9
_SUFFICIENT_SHOT_COUNT = 10


@dataclass(frozen=True)
class InputSelection:
    """The result of `select_normalization`.

    Attributes:
        normalization: The candidate to use.
        is_confirmed: Whether the labels show that it fits. If not, the model may be misfed.
    """

    normalization: Normalization
    is_confirmed: bool


def select_normalization(
    candidates: Sequence[Normalization],
    run_model: Callable[[Normalization], ModelOutputs],
    targets: Tensor,
    source_class_count: int,
    *,
    has_default: bool = True,
    allow_reordering: bool = False,
) -> InputSelection:
    """Return the first candidate, unless another one clearly fits the shots better.

    Args:
        candidates: The normalizations to try.
        run_model: Returns the features and logits of two or more shots under a normalization.
        targets: The int64 class indices of those shots, shape (N,).
        source_class_count: Targets from this index on are classes that the model lacks.
        has_default: Whether the first candidate is a default. If not, the best one is returned.
        allow_reordering: Whether the order of the class names may be wrong too.
    """
    default = candidates[0]
    is_known = targets < source_class_count
    known_targets = targets[is_known]
    has_labels = len(known_targets.unique()) > 1
    evidence = {}
    scores = {}
    for candidate in candidates:
        outputs = run_model(candidate)
        logits = outputs.get_logits()
        if candidate != default and not logits.std(1).mean() <= _MAX_LOGIT_SCALE:
            continue
        evidence[candidate] = 0.0
        if has_labels:
            if (
                has_default
                and candidate == default
                and _is_accurate(logits[is_known], known_targets)
            ):
                return InputSelection(default, is_confirmed=True)
            evidence[candidate] = compute_label_evidence(
                logits[is_known], known_targets, allow_reordering=allow_reordering
            )
        scores[candidate] = (
            evidence[candidate]
            + _FEATURE_SPREAD_WEIGHT * _compute_log_spread(outputs.features)
            - _COLOR_CHANGE_PENALTY * (candidate.color != default.color)
        )
    best = max(scores, key=scores.__getitem__)
    if has_default and scores[best] - scores[default] < _OVERRIDE_MARGIN:
        selected = default
        is_confirmed = scores[best] - scores[default] < _TIE_MARGIN
    else:
        selected = best
        # The two channel orders tie on gray images, where the choice does not matter.
        is_confirmed = all(
            scores[best] - score >= _TIE_MARGIN
            for candidate, score in scores.items()
            if _has_other_scaling(candidate, best)
        )
    if any(_has_other_scaling(candidate, default) for candidate in candidates):
        is_confirmed &= evidence[selected] >= _MIN_CONFIRMING_EVIDENCE
    return InputSelection(selected, is_confirmed)


def _is_accurate(logits: Tensor, targets: Tensor) -> bool:
    """Return whether the balanced accuracy is too high for a misfed model."""
    is_correct = (logits.argmax(1) == targets).double()
    recalls = [float(is_correct[targets == index].mean()) for index in targets.unique()]
    accuracy = sum(recalls) / len(recalls)
    return len(targets) >= _SUFFICIENT_SHOT_COUNT and accuracy >= _SUFFICIENT_ACCURACY


def _compute_log_spread(features: Tensor) -> float:
    """Return the log of the standard deviation of the L2-normalized features, of shape (N, D)."""
    return math.log(float(F.normalize(features.double()).var(0).sum().sqrt()) + 1e-6)


def _has_other_scaling(first: Normalization, second: Normalization) -> bool:
    """Return whether the two differ in more than their channel order."""
    return (sorted(first.mean), sorted(first.std)) != (sorted(second.mean), sorted(second.std))
