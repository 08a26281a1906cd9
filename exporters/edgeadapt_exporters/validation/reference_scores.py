"""Compute the PyTorch probabilities and the rounding error that the parity check compares with."""

from typing import Any

import numpy as np
import torch
from torch import nn

from edgeadapt_runtime.utils.types import Float32Array, Uint8Array

_REFERENCE_BATCH_SIZE = 4


@torch.no_grad()
def compute_reference_scores(network: nn.Module, images: Uint8Array) -> Float32Array:
    """Return PyTorch's probabilities, shape (N, class_count), for images of shape (N, H, W, 3)."""
    batches = torch.from_numpy(images).split(_REFERENCE_BATCH_SIZE)
    return np.concatenate([network(batch).softmax(1).numpy() for batch in batches])


@torch.no_grad()
def measure_rounding_error(network: Any, images: Uint8Array) -> float:
    """Estimate the error that float32 rounding alone causes in a classifier's probabilities.

    The pixels and the features are perturbed in their last bits, which makes each later operator
    round differently, as another implementation of it would. BatchNorm layers with a small
    variance, and a head with large weights, amplify these errors.

    Args:
        network: A classifier with a `forward_features` method and a `head` module.
        images: RGB images, shape (N, H, W, 3).

    Returns:
        The maximum difference of any probability between the perturbed runs.
    """
    generator = torch.Generator().manual_seed(0)
    pixel_step = float(np.spacing(np.float32(255)))
    scores = []
    for pixel_shift in (-pixel_step, 0, pixel_step):
        batches = (torch.from_numpy(images).float() + pixel_shift).split(_REFERENCE_BATCH_SIZE)
        features = torch.cat([network.forward_features(batch) for batch in batches])
        noise = torch.finfo(torch.float32).eps * torch.randn(features.shape, generator=generator)
        scores.append(network.head(features + features * noise).softmax(1).numpy())
    return float(np.ptp(scores, axis=0).max())
