"""Estimate BatchNorm statistics on a set of images, and replace the stored ones (AdaBN)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from edgeadapt.engine.device import DeviceContext
from edgeadapt.models.batchnorm import BatchNormOverride, BatchNormStatistics
from edgeadapt.models.classifier import ImageClassifier
from edgeadapt_runtime.utils.progress import track_progress

# Per-image statistics are kept for at most this many images, which bounds memory use.
MAX_PER_IMAGE_STATISTICS = 256
# Limit on the largest activation tensor of one forward pass: 256 MB in float32.
MAX_ACTIVATION_ELEMENTS = 1 << 26
# On a CPU, activations are reduced in chunks of this many elements, which fit in its cache.
_REDUCTION_CHUNK_ELEMENTS = 1 << 20


class ActivationMoments:
    """Accumulates the channel means and variances of one BatchNorm layer's input."""

    def __init__(self, layer: BatchNormStatistics) -> None:
        channel_count = len(layer.mean)
        self._eps = layer.eps
        self._image_count = 0
        # Row 0 sums the per-image means, and row 1 the per-image second moments.
        self._sums = layer.mean.new_zeros(2, channel_count, dtype=torch.float64)
        self._per_image_means = layer.mean.new_zeros(0, channel_count)
        self._per_image_variances = layer.mean.new_zeros(0, channel_count)

    def update(self, activations: Tensor) -> None:
        """Add a batch of the layer's inputs, shape (B, C, ...)."""
        means, variances = _compute_per_image_moments(activations)
        self._image_count += len(means)
        self._sums[0] += means.double().sum(0)
        self._sums[1] += (variances + means.double().square()).sum(0)
        limit = MAX_PER_IMAGE_STATISTICS
        self._per_image_means = torch.cat([self._per_image_means, means])[:limit]
        self._per_image_variances = torch.cat([self._per_image_variances, variances])[:limit]

    def compute_pooled_statistics(self) -> tuple[Tensor, Tensor]:
        """Return the mean and `sqrt(variance + eps)` over all images, each float32 (C,)."""
        mean, second_moment = self._sums / self._image_count
        variance = (second_moment - mean.square()).clamp(min=0)
        return mean.float(), (variance + self._eps).sqrt().float()

    def compute_per_image_statistics(self) -> tuple[Tensor, Tensor]:
        """Return the mean and `sqrt(variance + eps)` of the first images, each float32 (N, C)."""
        return self._per_image_means, (self._per_image_variances + self._eps).sqrt()


@dataclass(frozen=True)
class ForwardStatistics:
    """The result of one measuring pass.

    Attributes:
        moments: The input moments of each BatchNorm layer that ran.
        features: The model's features during that pass, shape (N, D).
    """

    moments: dict[BatchNormStatistics, ActivationMoments]
    features: Tensor


def get_batchnorm_input_sizes(
    model: ImageClassifier, image: Tensor
) -> dict[BatchNormStatistics, int]:
    """Return each BatchNorm layer that runs, with the element count of its input.

    Args:
        model: The model to inspect.
        image: One uint8 image on the model's device, shape (H, W, 3).
    """
    input_sizes: dict[BatchNormStatistics, int] = {}

    def record_input_size(layer: BatchNormStatistics, activations: Tensor) -> tuple[Tensor, Tensor]:
        input_sizes[layer] = activations.numel()
        return layer.mean, layer.std

    with BatchNormOverride(record_input_size):
        model.forward_features(image[None])
    return input_sizes


def compute_chunk_size(model: ImageClassifier, images: Tensor, context: DeviceContext) -> int:
    """Return how many of `images` one forward pass of `measure_statistics` may hold."""
    input_sizes = get_batchnorm_input_sizes(model, images[0].to(context.device))
    chunk_size = MAX_ACTIVATION_ELEMENTS // max(input_sizes.values())
    return max(2, min(chunk_size, context.max_batch_size))


@torch.no_grad()
def measure_statistics(
    model: ImageClassifier,
    images: Tensor,
    context: DeviceContext,
    *,
    mix: float,
    chunk_size: int,
    show_progress: bool = False,
) -> ForwardStatistics:
    """Measure every BatchNorm layer's input in a single forward pass.

    Each layer normalizes with an interpolation of its stored and its measured statistics, so
    deeper layers are measured on the inputs that they will get after adaptation. The result is
    exact if all images fit in one chunk. Otherwise each chunk is normalized with the statistics
    pooled so far, which converge quickly.

    Args:
        model: The model to measure. It is not modified.
        images: uint8 images, shape (N, H, W, 3).
        context: The device that holds `model`.
        mix: Weight of the measured statistics, from 0 (stored only) to 1 (measured only).
        chunk_size: Maximum number of images per forward pass.
        show_progress: Whether to display a progress bar.

    Returns:
        The moments of each layer, and the features of `images`.
    """
    moments: dict[BatchNormStatistics, ActivationMoments] = {}

    def mix_statistics(layer: BatchNormStatistics, activations: Tensor) -> tuple[Tensor, Tensor]:
        moments.setdefault(layer, ActivationMoments(layer)).update(activations)
        mean, std = moments[layer].compute_pooled_statistics()
        return layer.mean.lerp(mean, mix), layer.std.lerp(std, mix)

    chunks = images.tensor_split(math.ceil(len(images) / chunk_size))
    description = "Estimating BatchNorm statistics"
    features = []
    for chunk in track_progress(chunks, description) if show_progress else chunks:
        with BatchNormOverride(mix_statistics):
            features.append(context.forward_features(model, chunk))
    return ForwardStatistics(moments, torch.cat(features))


def replace_batchnorm_statistics(
    model: ImageClassifier, images: Tensor, context: DeviceContext
) -> None:
    """Overwrite the model's running statistics with those of `images` (AdaBN).

    Args:
        model: A model with at least one BatchNorm layer. Modified in place.
        images: uint8 images, shape (N, H, W, 3).
        context: The device that holds `model`.
    """
    chunk_size = compute_chunk_size(model, images, context)
    measured = measure_statistics(model, images, context, mix=1.0, chunk_size=chunk_size)
    for layer, moments in measured.moments.items():
        layer.store(*moments.compute_pooled_statistics())


def _compute_per_image_moments(activations: Tensor) -> tuple[Tensor, Tensor]:
    """Return the spatial mean and variance of (N, C, ...) activations, each float32 (N, C)."""
    activations = activations if activations.ndim > 2 else activations.unsqueeze(2)
    axes = tuple(range(2, activations.ndim))
    if activations.device.type != "cpu":
        return torch.var_mean(activations.float(), axes, correction=0)[::-1]
    # On a CPU, two plain passes over a chunk that fits in cache take a fifth of var_mean's time.
    means = []
    variances = []
    for chunk in activations.split(max(1, _REDUCTION_CHUNK_ELEMENTS // activations[0].numel())):
        values = chunk.float()
        mean = values.mean(axes, keepdim=True)
        means.append(mean.flatten(1))
        variances.append((values - mean).square_().mean(axes))
    return torch.cat(means), torch.cat(variances)
