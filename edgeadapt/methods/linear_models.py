"""Logistic regression and ridge regression on fixed features."""

import torch
from torch import Tensor
from torch.nn import functional as F

from edgeadapt.methods.losses import compute_class_balanced_weights
from edgeadapt.methods.residual_head import MIN_RELATIVE_DEVIATION
from edgeadapt.models.heads import LinearHead

_LBFGS_MAX_ITERATIONS = 100
_LBFGS_MIN_HISTORY_SIZE = 5
# L-BFGS stores two copies of the head per history entry, which is gigabytes at 1,000 classes. This
# bounds the history size times the number of weights.
LBFGS_MAX_HISTORY_ELEMENTS = 1 << 23


def fit_logistic_regression(
    initial_head: LinearHead, features: Tensor, targets: Tensor, l2_penalty: float
) -> LinearHead:
    """Fit class-balanced multinomial logistic regression, regularized toward `initial_head`.

    The update is fitted on features standardized by their RMS deviation, so that a small
    difference in a static scene counts as much as a large one in a varied scene.

    Args:
        initial_head: The starting point and the center of the penalty. It is not modified.
        features: Shape (N, D).
        targets: Class indices, shape (N,).
        l2_penalty: Coefficient of half the squared norm of the update.

    Returns:
        A new head that takes the unstandardized features.
    """
    mean = features.mean(0)
    deviation = (features - mean).square().sum(1).mean().sqrt()
    deviation = deviation.clamp(min=MIN_RELATIVE_DEVIATION * float(mean.norm()) + 1e-6)
    standardized = (features - mean) / deviation
    initial_logits = initial_head(features)
    sample_weights = compute_class_balanced_weights(targets)
    update = LinearHead(torch.zeros_like(initial_head.weight), torch.zeros_like(initial_head.bias))
    history_size = LBFGS_MAX_HISTORY_ELEMENTS // initial_head.weight.numel()
    optimizer = torch.optim.LBFGS(
        update.requires_grad_().parameters(),
        max_iter=_LBFGS_MAX_ITERATIONS,
        history_size=min(max(history_size, _LBFGS_MIN_HISTORY_SIZE), _LBFGS_MAX_ITERATIONS),
        line_search_fn="strong_wolfe",
    )

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        losses = F.cross_entropy(initial_logits + update(standardized), targets, reduction="none")
        squared_norm = sum(parameter.square().sum() for parameter in update.parameters())
        loss = (losses * sample_weights).sum() + l2_penalty / 2 * squared_norm
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    weight_update = update.weight / deviation
    return LinearHead(
        initial_head.weight + weight_update, initial_head.bias + update.bias - weight_update @ mean
    )


def solve_ridge_regression(
    gram: Tensor, right_hand_side: Tensor, l2_penalty: float | Tensor
) -> Tensor:
    """Solve the ridge normal equations `(gram + l2_penalty * I) @ solution = right_hand_side`.

    Args:
        gram: Shape (M, M): `X.T @ X` in the primal form, or a kernel matrix in the dual form.
        right_hand_side: Shape (M, K).
        l2_penalty: The regularization strength, a scalar.

    Returns:
        The solution, shape (M, K).
    """
    regularizer = l2_penalty * torch.eye(len(gram), device=gram.device)
    return torch.linalg.solve(gram + regularizer, right_hand_side)


def fit_ridge_with_leave_one_out(
    inputs: Tensor, targets: Tensor, l2_penalty: float
) -> tuple[Tensor, Tensor]:
    """Fit ridge regression with an unpenalized intercept, and cross-validate it in closed form.

    Args:
        inputs: Shape (N, D).
        targets: Regression targets, shape (N, K).
        l2_penalty: The regularization strength.

    Returns:
        The weights, shape (D, K), and each sample's leave-one-out prediction, shape (N, K).
    """
    centered_inputs = inputs - inputs.mean(0)
    centered_targets = targets - targets.mean(0)
    gram = centered_inputs.T @ centered_inputs
    pseudo_inverse = solve_ridge_regression(gram, centered_inputs.T, l2_penalty)
    weight = pseudo_inverse @ centered_targets
    leverage = 1 / len(inputs) + (centered_inputs * pseudo_inverse.T).sum(1, keepdim=True)
    return weight, targets - (centered_targets - centered_inputs @ weight) / (1 - leverage)
