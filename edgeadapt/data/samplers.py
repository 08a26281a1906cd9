"""Batch samplers: which sample indices each training step uses."""

import math

import torch
from torch import Tensor

DEFAULT_BATCH_SIZE = 32


def sample_epoch_batches(
    sample_count: int,
    epochs: int,
    generator: torch.Generator,
    device: torch.device,
    batch_size: int = DEFAULT_BATCH_SIZE,
) -> list[Tensor]:
    """Shuffle the samples once per epoch, and split each epoch into batches.

    The batches of an epoch differ in size by at most one, so that no step depends on a small
    remainder batch.

    Args:
        sample_count: The size of the dataset.
        epochs: The number of passes over it.
        generator: CPU generator for the shuffles.
        device: Where the indices are placed.
        batch_size: The maximum size of a batch.

    Returns:
        One int64 index tensor per step.
    """
    permutations = [torch.randperm(sample_count, generator=generator) for _ in range(epochs)]
    # One transfer for all steps, so that no step waits for a host-to-device copy.
    device_permutations = torch.stack(permutations).to(device)
    batch_count = math.ceil(sample_count / batch_size)
    return [batch for indices in device_permutations for batch in indices.tensor_split(batch_count)]


def sample_weighted_batches(
    weights: Tensor, step_count: int, batch_size: int, generator: torch.Generator
) -> Tensor:
    """Draw indices in proportion to `weights`, by systematic sampling.

    Unlike independent draws, this spreads each sample's occurrences evenly over the steps.

    Args:
        weights: Non-negative sample weights, shape (N,).
        step_count: The number of batches.
        batch_size: The number of indices in each.
        generator: CPU generator for the draws.

    Returns:
        int64 indices, shape (step_count, batch_size).
    """
    cumulative_weights = (weights.double() / weights.sum()).cumsum(0)
    chunks = torch.arange(step_count * batch_size).split(max(batch_size, len(weights)))
    indices = []
    for chunk_size in map(len, chunks):
        strata = torch.randperm(chunk_size, generator=generator)
        quantiles = (strata + torch.rand(1, generator=generator)) / chunk_size
        indices.append(torch.searchsorted(cumulative_weights, quantiles.double(), right=True))
    return torch.cat(indices).clamp(max=len(weights) - 1).view(step_count, batch_size)


def compute_class_ranks(targets: Tensor) -> Tensor:
    """Return, for each of the (N,) `targets`, how many earlier samples have the same class."""
    ranks = torch.empty_like(targets)
    for target in targets.unique():
        is_member = targets == target
        ranks[is_member] = torch.arange(int(is_member.sum()))
    return ranks
