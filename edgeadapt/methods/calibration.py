"""Temperature scaling: find the factor on logits that minimizes held-out cross-entropy."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from edgeadapt.methods.losses import compute_class_balanced_weights

_CANDIDATE_SCALES = torch.logspace(-2, 1, 121)
_PRIOR_DEGREES_OF_FREEDOM = 7


def search_logit_scale(
    logits: Tensor,
    targets: Tensor,
    candidate_scales: Tensor,
    *,
    compute_loss: Callable[[Tensor, Tensor], Tensor] = F.cross_entropy,
    compute_penalty: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Grid-search the inverse temperature that minimizes a loss.

    Args:
        logits: Held-out logits, shape (N, class_count).
        targets: Class indices, shape (N,).
        candidate_scales: The factors to try, shape (K,).
        compute_loss: Maps scaled logits and `targets` to a scalar.
        compute_penalty: Maps a factor to a scalar that is added to its loss.

    Returns:
        The first best element of `candidate_scales`, as a 0-dimensional tensor.
    """

    def compute_objective(scale: Tensor) -> float:
        loss = compute_loss(scale * logits, targets)
        return float(loss if compute_penalty is None else loss + compute_penalty(scale))

    return min(candidate_scales, key=compute_objective)


def fit_logit_scale(
    logits: Tensor, targets: Tensor, prior_scale: float, prior_log_std: float
) -> float:
    """Return the inverse temperature that minimizes class-balanced cross-entropy, with a prior.

    The prior on the logarithm of the scale is Student's t. It dominates when N is small, and its
    heavy tails let the data override it when N is large.

    Args:
        logits: Held-out logits, shape (N, class_count).
        targets: Class indices, shape (N,).
        prior_scale: Center of the prior. Returned when N is 0.
        prior_log_std: Width of the prior in log space.
    """
    if not len(targets):
        return prior_scale
    sample_weights = compute_class_balanced_weights(targets)

    def compute_balanced_loss(scaled_logits: Tensor, targets: Tensor) -> Tensor:
        return (F.cross_entropy(scaled_logits, targets, reduction="none") * sample_weights).sum()

    def compute_negative_log_prior(scale: Tensor) -> Tensor:
        z_score = (scale / prior_scale).log() / prior_log_std
        exponent = (_PRIOR_DEGREES_OF_FREEDOM + 1) / 2
        return exponent * (z_score.square() / _PRIOR_DEGREES_OF_FREEDOM).log1p()

    scale = search_logit_scale(
        logits,
        targets,
        _CANDIDATE_SCALES,
        compute_loss=compute_balanced_loss,
        compute_penalty=compute_negative_log_prior,
    )
    return float(scale)
