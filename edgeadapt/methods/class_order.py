"""Detect class names that are listed in the wrong order, an error that adaptation would hide.

The constants were tuned on the `train` splits of the camera tasks and PACS, at 1 to 5 shots.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

# Logits are rescaled to this standard deviation, because models differ widely in confidence. Their
# measured scale is shrunk towards a typical one, so that a few uncertain predictions stay weak.
_LOGIT_SCALE = 2.0
_PRIOR_LOGIT_SCALE = 3.0
_PRIOR_SAMPLE_COUNT = 2
# The share of predictions that are treated as random. It bounds the effect of one confident error.
_OUTLIER_RATE = 0.1
# Domain shift makes the errors within a class correlated, so its shots are not independent.
_INTRACLASS_CORRELATION = 0.2
# The penalty for each reassigned class, in units of log(class_count). An output whose class has no
# shots costs more, because no shot can contradict its reassignment.
_REASSIGNMENT_PENALTY = 1.0
_ABSENT_CLASS_PENALTY = 2.0


def find_class_order(logits: Tensor, targets: Tensor) -> list[int]:
    """Return the class index for each output. It is the identity unless the shots contradict that.

    Args:
        logits: CPU logits, shape (N, class_count).
        targets: int64 class indices in the given order, shape (N,).
    """
    class_indices = range(logits.shape[1])
    classes = targets.unique().tolist()
    if len(classes) < 2:  # Domain shift alone can map one class to another output.
        return list(class_indices)
    outputs, _ = _assign_outputs(logits, targets)
    output_to_class = dict(zip(outputs, classes, strict=True))
    class_to_output = dict(zip(classes, outputs, strict=True))
    for absent_class in set(class_indices) - set(classes):
        # A displaced class takes the output that its chain of reassignments has vacated.
        output = absent_class
        while output in output_to_class:
            output = output_to_class[output]
        class_to_output[absent_class] = output
    order = sorted(class_indices, key=class_to_output.__getitem__)
    predictions = logits.argmax(1)
    gain = (torch.tensor(order)[predictions] == targets).sum() - (predictions == targets).sum()
    return order if gain > 0 else list(class_indices)


def compute_label_evidence(logits: Tensor, targets: Tensor, *, allow_reordering: bool) -> float:
    """Return the log-likelihood ratio of `targets` under `logits` against random guessing.

    Args:
        logits: CPU logits, shape (N, class_count).
        targets: int64 class indices, shape (N,).
        allow_reordering: Whether to use the order of `find_class_order`, less its penalty.
    """
    if allow_reordering:
        return _assign_outputs(logits, targets)[1]
    evidence = _compute_evidence_matrix(logits, targets)
    return float(evidence.gather(1, targets.unique()[:, None]).sum())


def _assign_outputs(logits: Tensor, targets: Tensor) -> tuple[list[int], float]:
    """Return the most probable output of each class in `targets`, and the penalized evidence."""
    from scipy.optimize import linear_sum_assignment

    class_count = logits.shape[1]
    classes = targets.unique()
    penalties = torch.full((len(classes), class_count), _REASSIGNMENT_PENALTY)
    penalties[:, ~torch.isin(torch.arange(class_count), classes)] += _ABSENT_CLASS_PENALTY
    penalties.scatter_(1, classes[:, None], 0)
    scores = (_compute_evidence_matrix(logits, targets) - penalties * math.log(class_count)).numpy()
    rows, outputs = linear_sum_assignment(scores, maximize=True)
    return outputs.tolist(), float(scores[rows, outputs].sum())


def _compute_evidence_matrix(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the log-likelihood ratio of each class in `targets` (rows) for each output."""
    sample_count, class_count = logits.shape
    logits = logits.double()
    squared_sum = logits.var(1, correction=0).sum() + _PRIOR_SAMPLE_COUNT * _PRIOR_LOGIT_SCALE**2
    scale = (squared_sum / (sample_count + _PRIOR_SAMPLE_COUNT)).sqrt()
    probabilities = (logits * _LOGIT_SCALE / scale).softmax(1)
    log_ratios = ((1 - _OUTLIER_RATE) * class_count * probabilities + _OUTLIER_RATE).log()
    _, rows, shot_counts = targets.unique(return_inverse=True, return_counts=True)
    design_effects = 1 + _INTRACLASS_CORRELATION * (shot_counts - 1)
    return F.one_hot(rows).T.double() @ log_ratios / design_effects[:, None]
