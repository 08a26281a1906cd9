"""CDAN: conditional domain-adversarial training with entropy weighting.

From "Conditional Adversarial Domain Adaptation" (Long et al., NeurIPS 2018).
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F


@dataclass(frozen=True)
class CdanHyperparameters:
    """Hyperparameters of CDAN, taken from the paper.

    Attributes:
        max_outer_product_size: A larger outer product of features and class probabilities is
            replaced by the randomized multilinear map.
        hidden_size: Width of that map and of the discriminator's hidden layers.
        reversal_steepness: Steepness of the sigmoid ramp of the gradient reversal coefficient.
    """

    max_outer_product_size: int = 4096
    hidden_size: int = 1024
    reversal_steepness: float = 10


HYPERPARAMETERS = CdanHyperparameters()


def compute_reversal_coefficient(progress: float) -> float:
    """Ramp from 0 to 1 with `progress`, so an untrained discriminator cannot move the features."""
    return 2 / (1 + math.exp(-HYPERPARAMETERS.reversal_steepness * progress)) - 1


def reverse_gradient(values: Tensor, coefficient: float) -> Tensor:
    """Return `values` unchanged, with their gradient multiplied by `-coefficient`."""
    return values.detach() - coefficient * (values - values.detach())


def compute_entropy_weights(probabilities: Tensor) -> Tensor:
    """Return sample weights with mean 1, shape (B,), that favor low-entropy predictions."""
    weights = 1 + (-torch.special.entr(probabilities).sum(1)).exp()
    return weights / weights.mean()


class DomainDiscriminator(nn.Module):
    """Classifies samples as source or target from their features and predicted classes."""

    feature_projection: Tensor
    class_projection: Tensor

    def __init__(self, feature_count: int, class_count: int) -> None:
        super().__init__()
        hidden_size = HYPERPARAMETERS.hidden_size
        outer_product_size = feature_count * class_count
        self.uses_outer_product = outer_product_size <= HYPERPARAMETERS.max_outer_product_size
        self.register_buffer("feature_projection", torch.randn(feature_count, hidden_size))
        self.register_buffer("class_projection", torch.randn(class_count, hidden_size))
        self.layers = nn.Sequential(
            nn.Linear(outer_product_size if self.uses_outer_product else hidden_size, hidden_size),
            nn.ReLU(),
            nn.Dropout(),
            nn.Linear(hidden_size, hidden_size),
            nn.ReLU(),
            nn.Dropout(),
            nn.Linear(hidden_size, 1),
        )

    def apply_multilinear_map(self, features: Tensor, probabilities: Tensor) -> Tensor:
        """Condition features, shape (B, D), on class probabilities, shape (B, class_count)."""
        if self.uses_outer_product:
            return (probabilities[:, :, None] * features[:, None]).flatten(1)
        product = (features @ self.feature_projection) * (probabilities @ self.class_projection)
        return product / math.sqrt(product.shape[1])

    def forward(
        self, features: Tensor, probabilities: Tensor, source_count: int, progress: float
    ) -> Tensor:
        """Compute the entropy-weighted adversarial loss.

        Args:
            features: Shape (B, D). They receive the reversed gradient.
            probabilities: Predicted class probabilities, shape (B, class_count). Not
                differentiated.
            source_count: Number of leading samples that are from the source domain.
            progress: Fraction of adversarial training that is complete.

        Returns:
            Losses, shape (B,).
        """
        # A fixed norm makes the hyperparameters independent of the model's feature scale.
        features = F.normalize(features) * math.sqrt(features.shape[1])
        features = reverse_gradient(features, compute_reversal_coefficient(progress))
        probabilities = probabilities.detach()
        logits = self.layers(self.apply_multilinear_map(features, probabilities))[:, 0]
        is_source = (torch.arange(len(logits), device=logits.device) < source_count).float()
        losses = F.binary_cross_entropy_with_logits(logits, is_source, reduction="none")
        source_weights = compute_entropy_weights(probabilities[:source_count])
        target_weights = compute_entropy_weights(probabilities[source_count:])
        return losses * torch.cat([source_weights, target_weights])
