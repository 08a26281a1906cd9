"""The residual head: the source model's logits, plus a ridge regression on their errors.

Without evidence the regression is zero, so the head is the source's. Its leave-one-group-out
predictions have a closed form.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edgeadapt.models.heads import LinearHead, ResidualHead

# Lower bound on the features' RMS deviation, as a fraction of the norm of their mean. Standardizing
# by less would make the head amplify rounding errors.
MIN_RELATIVE_DEVIATION = 0.02


@dataclass(frozen=True)
class ResidualHeadHyperparameters:
    """Hyperparameters of the head, chosen on the `train` splits of docs/benchmarks.md.

    Attributes:
        l2_penalty: Regularization of the regression, on features of unit RMS norm.
        kernel_offset: Constant added to the kernel, which acts as a regularized intercept.
        source_logit_std: Source logits are scaled down to this spread over the classes, because
            models are overconfident on a new camera.
        max_gain: Factor on the regression's output at a strength of 1.
    """

    l2_penalty: float = 0.4
    kernel_offset: float = 0.1
    source_logit_std: float = 2.2
    max_gain: float = 8.0


HYPERPARAMETERS = ResidualHeadHyperparameters()


class ResidualRegression:
    """One kernel ridge regression, which fits a head at any strength.

    Args:
        feature_blocks: CPU features, each of shape (N, D_i). The blocks get equal total variance,
            and one of zeros is ignored.
        sample_weights: Shape (N,). A weight of 1 is one labeled image.
        source_logits: The source model's logits, shape (N, source_class_count), which may be 0.
        soft_targets: Class probabilities, shape (N, class_count).
        classes: The indices of the K classes to distinguish. The head has one output for each.
    """

    def __init__(
        self,
        feature_blocks: list[Tensor],
        sample_weights: Tensor,
        source_logits: Tensor,
        soft_targets: Tensor,
        classes: Tensor,
    ) -> None:
        distribution = sample_weights / sample_weights.sum()
        block_count = max(sum(bool(block.any()) for block in feature_blocks), 1)
        block_scales = []
        for block in feature_blocks:
            mean = distribution @ block
            deviation = (distribution @ (block - mean).square().sum(1)).sqrt()
            deviation = deviation.clamp(min=MIN_RELATIVE_DEVIATION * float(mean.norm()) + 1e-6)
            block_scales.append((deviation * block_count**0.5).expand(block.shape[1]))
        features = torch.cat(feature_blocks, 1)
        self._mean = distribution @ features
        self._scale = torch.cat(block_scales)
        self._inputs = (features - self._mean) / self._scale
        # Without a source there is no class bias to correct, and a larger intercept would only
        # count against the class of a held-out image.
        self._offset = HYPERPARAMETERS.kernel_offset
        if not source_logits.shape[1]:
            self._offset = 1 / float(sample_weights.sum())
        kernel = self._inputs @ self._inputs.T + self._offset
        noise = torch.diag(HYPERPARAMETERS.l2_penalty / sample_weights)
        self._inverse = torch.linalg.inv((kernel + noise).double())
        self._source_logits = source_logits
        self._targets = soft_targets[:, classes]
        # Maps source logits to the K classes. A new class gets the mean of the source's logits.
        source_count = source_logits.shape[1]
        selection = torch.eye(soft_targets.shape[1], source_count)[classes]
        centered_selection = selection - selection.mean(1, keepdim=True)
        self._prior_matrix = compute_source_logit_scale(source_logits) * centered_selection

    def fit_head(self, source_head: nn.Module, strength: float) -> nn.Module:
        """Return a head on the concatenated feature blocks.

        Args:
            source_head: The head that gave `source_logits`, on the CPU. It takes the leading
                features.
            strength: From 0 to 1. It scales the regression, and above 0.5 also fades out the
                source's logits.
        """
        prior_matrix, weight, bias = self._solve(strength)
        if not prior_matrix.any():
            return LinearHead(weight, bias)
        if not isinstance(source_head, LinearHead):
            return ResidualHead(source_head, LinearHead(torch.cat([prior_matrix, weight], 1), bias))
        padding = (0, weight.shape[1] - source_head.weight.shape[1])
        weight += F.pad(prior_matrix @ source_head.weight, padding)
        return LinearHead(weight, bias + prior_matrix @ source_head.bias)

    def predict(self, features: Tensor, source_logits: Tensor, strength: float) -> Tensor:
        """Return the logits, shape (M, K), of other images' concatenated feature blocks."""
        prior_matrix, weight, bias = self._solve(strength)
        return source_logits @ prior_matrix.T + F.linear(features, weight, bias)

    def predict_held_out(self, group_ids: Tensor, strength: float) -> Tensor:
        """Return each sample's logits, shape (N, K), from a head fitted without its group."""
        prior_matrix, gain, residuals = self._get_problem(strength)
        errors = self._inverse @ residuals
        for group_id in group_ids.unique():
            members = (group_ids == group_id).nonzero()[:, 0]
            block = self._inverse[members[:, None], members]
            errors[members] = torch.linalg.solve(block, errors[members])
        return self._source_logits @ prior_matrix.T + gain * (residuals - errors).float()

    def _solve(self, strength: float) -> tuple[Tensor, Tensor, Tensor]:
        """Return the weights on the source's logits, those on the features, and the bias."""
        prior_matrix, gain, residuals = self._get_problem(strength)
        coefficients = gain * (self._inverse @ residuals).float()
        weight = coefficients.T @ self._inputs / self._scale
        bias = self._offset * coefficients.sum(0) - weight @ self._mean
        return prior_matrix, weight, bias

    def _get_problem(self, strength: float) -> tuple[Tensor, float, Tensor]:
        prior_matrix = min(1, 2 * (1 - strength)) * self._prior_matrix
        residuals = self._targets - (self._source_logits @ prior_matrix.T).softmax(1)
        return prior_matrix, strength * HYPERPARAMETERS.max_gain, residuals.double()


def compute_source_logit_scale(source_logits: Tensor) -> float:
    """Return the factor, at most 1, that limits the spread of (N, source_class_count) logits."""
    if source_logits.shape[1] < 2:
        return 1.0
    max_std = HYPERPARAMETERS.source_logit_std
    return max_std / max(float(source_logits.std(1).mean()), max_std)
