"""Label propagation over a k-nearest-neighbor graph."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class PropagationHyperparameters:
    """Hyperparameters of the graph, chosen on the `train` splits of docs/benchmarks.md.

    Attributes:
        neighbor_count: Nearest neighbors per sample.
        alpha: Probability that the random walk takes another step.
        non_mutual_edge_weight: Relative weight of an edge that only one endpoint selects. It is
            small, because the neighbors of a rare sample are of other classes, and it is seldom
            among their neighbors.
    """

    neighbor_count: int = 6
    alpha: float = 0.75
    non_mutual_edge_weight: float = 0.1


HYPERPARAMETERS = PropagationHyperparameters()


def center_features(features: Tensor, reference_count: int) -> Tensor:
    """L2-normalize features, subtract the mean of the first rows, and normalize again.

    Args:
        features: Shape (N, D).
        reference_count: Number of leading rows that define the mean. When these are the support
            images, an imbalanced unlabeled pool cannot bias it.

    Returns:
        Unit vectors, shape (N, D).
    """
    normalized = F.normalize(features)
    return F.normalize(normalized - normalized[:reference_count].mean(0))


def build_propagation_matrix(similarity: Tensor) -> Tensor:
    """Return the matrix that diffuses class scores between nearest neighbors.

    Args:
        similarity: Pairwise cosine similarities on the CPU, shape (N, N).

    Returns:
        Shape (N, N). Row i is the distribution of the end point of a short random walk from i.
    """
    sample_count = len(similarity)
    without_self = similarity - 2 * torch.eye(sample_count)
    values, neighbors = without_self.topk(min(HYPERPARAMETERS.neighbor_count, sample_count - 1))
    directed = torch.zeros_like(without_self).scatter_(1, neighbors, values.clamp(min=0) ** 3)
    mutual = torch.minimum(directed, directed.T)
    affinity = mutual + HYPERPARAMETERS.non_mutual_edge_weight * (directed + directed.T)
    degree_scale = affinity.sum(1).clamp(min=1e-9).rsqrt()
    transition = HYPERPARAMETERS.alpha * degree_scale[:, None] * affinity * degree_scale
    diffusion = torch.linalg.inv(torch.eye(sample_count) - transition)
    return diffusion / diffusion.sum(1, keepdim=True)
