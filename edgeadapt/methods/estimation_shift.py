"""Measure the estimation shift: the distance between stored and observed BatchNorm statistics."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from edgeadapt.engine.device import DeviceContext
from edgeadapt.methods.batchnorm_statistics import ActivationMoments
from edgeadapt.models.batchnorm import BatchNormOverride, BatchNormStatistics, get_batchnorm_layers
from edgeadapt.models.classifier import ImageClassifier


@dataclass(frozen=True)
class LayerShift:
    """The estimation shift of one BatchNorm layer.

    Attributes:
        name: The layer's module name.
        channels: Its number of channels.
        esm_mean: The RBN paper's estimation shift magnitude: the L2 norm of the difference
            between the observed and the stored mean. It depends on the layer's scale.
        esm_std: The same for the standard deviation.
        relative: The median channel's shift of both, in units of its stored standard deviation.
            It is comparable between layers.
    """

    name: str
    channels: int
    esm_mean: float
    esm_std: float
    relative: float

    def to_json(self) -> dict[str, Any]:
        """Return the entry of `layers` in the output of `diagnose --json`."""
        return {
            "name": self.name,
            "channels": self.channels,
            "esm_mean": self.esm_mean,
            "esm_std": self.esm_std,
            "relative": self.relative,
        }


@torch.no_grad()
def measure_estimation_shift(
    model: ImageClassifier, batches: Iterable[Tensor], context: DeviceContext
) -> list[LayerShift]:
    """Compare each BatchNorm layer's stored statistics with those of its input.

    Args:
        model: The model, which runs in float32 with its stored statistics.
        batches: Batches of uint8 images, each of shape (B, H, W, 3).
        context: The device that holds `model`.

    Returns:
        One entry per BatchNorm layer, in execution order.
    """
    moments: dict[BatchNormStatistics, ActivationMoments] = {}

    def record_moments(layer: BatchNormStatistics, activations: Tensor) -> tuple[Tensor, Tensor]:
        moments.setdefault(layer, ActivationMoments(layer)).update(activations)
        return layer.mean, layer.std

    for images in batches:
        with BatchNormOverride(record_moments):
            model.forward_features(images.to(context.device))
    modules = get_batchnorm_layers(model.body)
    names = {id(module.running_mean): name for name, module in modules.items()}
    return [
        _compute_layer_shift(names.get(layer.layer_id, "unnamed"), layer, layer_moments)
        for layer, layer_moments in moments.items()
    ]


def _compute_layer_shift(
    name: str, layer: BatchNormStatistics, moments: ActivationMoments
) -> LayerShift:
    mean, std = moments.compute_pooled_statistics()
    differences = torch.stack([mean - layer.mean, std - layer.std])
    # The median, because the tiny standard deviation of a dead channel would dominate a mean.
    relative = (differences.norm(dim=0) / layer.std).median()
    esm_mean, esm_std = differences.norm(dim=1).tolist()
    return LayerShift(name, len(mean), esm_mean, esm_std, float(relative))
