"""Compare two models by their predictions on the same held-out images."""

import torch
from torch import Tensor
from torch.nn import functional as F

from edgeadapt.methods.losses import compute_class_balanced_weights

# Each model is scored at its best inverse temperature, so that confidence alone is no evidence.
_LOGIT_SCALES = (0.5, 1.0, 2.0, 4.0)
# Added to the variance of the total gain, so that consistent but negligible gains are no evidence.
_VARIANCE_FLOOR = 0.1


def compute_evidence(challenger_logits: Tensor, incumbent_logits: Tensor, targets: Tensor) -> float:
    """Return the challenger's gain in class-balanced Brier score, in standard errors.

    The Brier score is less noisy than accuracy, and unlike cross-entropy it bounds the effect of
    one mislabeled image.

    Args:
        challenger_logits: Held-out logits, shape (N, class_count).
        incumbent_logits: The other model's, of the same shape.
        targets: Class indices, shape (N,). The result is 0 if N is 0.
    """
    gains = _compute_losses(incumbent_logits, targets) - _compute_losses(challenger_logits, targets)
    return float(gains.sum() / (gains.square().sum() + _VARIANCE_FLOOR).sqrt())


def _compute_losses(logits: Tensor, targets: Tensor) -> Tensor:
    one_hot = F.one_hot(targets, logits.shape[1])
    errors = ((scale * logits).softmax(1) - one_hot for scale in _LOGIT_SCALES)
    weights = compute_class_balanced_weights(targets)
    return min((weights * error.square().sum(1) for error in errors), key=torch.sum)
