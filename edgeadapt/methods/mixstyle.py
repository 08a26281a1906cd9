"""MixStyle (Zhou et al., ICLR 2021): mix channel statistics between the images of a batch."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from edgeadapt.models.classifier import ImageClassifier
from edgeadapt.models.introspection import find_stage_output_modules
from edgeadapt_runtime.errors import EdgeAdaptError, format_option

_EPS = 1e-6


@dataclass(frozen=True)
class MixStyleHyperparameters:
    """Hyperparameters of MixStyle, taken from the paper.

    Attributes:
        probability: Probability that a layer mixes a given batch.
        alpha: Both parameters of the Beta distribution of the mixing weights.
        max_stage_count: Maximum number of stages whose outputs are mixed.
    """

    probability: float = 0.5
    alpha: float = 0.1
    max_stage_count: int = 3


HYPERPARAMETERS = MixStyleHyperparameters()


def mix_styles(feature_maps: Tensor) -> Tensor:
    """Interpolate each image's channel means and standard deviations toward another image's.

    Args:
        feature_maps: Shape (B, C, H, W).

    Returns:
        Feature maps of the same shape and with the same instance-normalized content.
    """
    batch_size = len(feature_maps)
    mean = feature_maps.detach().mean((2, 3), keepdim=True)
    std = ((feature_maps.detach() - mean).square().mean((2, 3), keepdim=True) + _EPS).sqrt()
    distribution = torch.distributions.Beta(HYPERPARAMETERS.alpha, HYPERPARAMETERS.alpha)
    weights = distribution.sample((batch_size, 1, 1, 1)).to(feature_maps)
    permutation = torch.randperm(batch_size).to(feature_maps.device)
    gain = std.lerp(std[permutation], weights) / std
    return feature_maps * gain + (mean.lerp(mean[permutation], weights) - mean * gain)


@contextlib.contextmanager
def enable_mixstyle(model: ImageClassifier, image: Tensor) -> Iterator[None]:
    """Apply MixStyle in training mode, after every stage but the stem and the last.

    The statistics of the last stage encode the class, not the style.

    Args:
        model: The model that gets forward hooks for the duration of the context.
        image: One uint8 image on the model's device, shape (H, W, 3), to find the stages with.

    Raises:
        EdgeAdaptError: The model has fewer than two stages.
    """

    def mix_output(module: nn.Module, inputs: object, feature_maps: Tensor) -> Tensor:
        if module.training and torch.rand(1) < HYPERPARAMETERS.probability:
            return mix_styles(feature_maps)
        return feature_maps

    stages = find_stage_output_modules(model, image)[:-1][-HYPERPARAMETERS.max_stage_count :]
    if not stages:
        raise EdgeAdaptError(
            f"{format_option('mixstyle', True)} needs a model with several stages of feature maps."
        )
    with contextlib.ExitStack() as hooks:
        for stage in stages:
            hooks.enter_context(stage.register_forward_hook(mix_output))
        yield
