"""Refined batch normalization (RBN): in a ResNet's deep stages, GroupNorm replaces some BatchNorms.

From "Mitigating Accumulated Distribution Divergence in Batch Normalization for Unsupervised Domain
Adaptation". docs/papers.md lists the choices made where the paper gives no detail.
"""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edgeadapt.models.classifier import ImageClassifier
from edgeadapt.models.state_dict import StoredModule
from edgeadapt_runtime.errors import EdgeAdaptError, format_option

DEFAULT_GROUP_COUNT = 4
_RBN_STAGE_COUNT = 2
# In a weights file, this entry marks an RBN layer and holds its group count.
_GROUP_COUNT_KEY = "rbn_groups"


class RefinedNorm(StoredModule):
    """GroupNorm, preceded by a fixed per-channel standardization that export folds away.

    Under BatchNorm, each channel is free to take on its own scale. Without the standardization,
    the largest channel of a group would dominate it, and the pretrained weights would be useless.

    Args:
        channel_count: The number of input channels.
        group_count: The number of groups. Must divide `channel_count`.
    """

    STORED_NAMES: ClassVar[Mapping[str, str]] = {
        "weight": "weight",
        "bias": "bias",
        "gain": "gain",
        "shift": "shift",
        "stored_group_count": _GROUP_COUNT_KEY,
    }

    gain: Tensor
    shift: Tensor

    def __init__(self, channel_count: int, group_count: int) -> None:
        super().__init__()
        self.group_count = group_count
        self.weight = nn.Parameter(torch.ones(channel_count), requires_grad=False)
        self.bias = nn.Parameter(torch.zeros(channel_count), requires_grad=False)
        self.register_buffer("gain", torch.ones(channel_count, 1, 1))
        self.register_buffer("shift", torch.zeros(channel_count, 1, 1))
        self.register_buffer("stored_group_count", torch.tensor(group_count))

    def forward(self, feature_maps: Tensor) -> Tensor:
        """Normalize feature maps of shape (N, C, H, W)."""
        standardized = feature_maps * self.gain + self.shift
        return F.group_norm(standardized, self.group_count, self.weight, self.bias)


def restore_rbn_layers(body: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Replace the BatchNorm layers that `state` stores as RBN layers, so that it can be loaded.

    The weights identify these layers themselves, so no config file has to list them.
    """
    for name, layer in list(body.named_modules()):
        key = f"{name}.{_GROUP_COUNT_KEY}"
        if key in state and isinstance(layer, nn.BatchNorm2d):
            body.set_submodule(name, RefinedNorm(layer.num_features, int(state[key])))


def find_rbn_layer_names(body: nn.Module) -> list[str]:
    """Name the BatchNorm after the first 3x3 convolution of each block in the last stages.

    The first stage is never included.

    Raises:
        EdgeAdaptError: If `body` is not structured like a ResNet.
    """
    names_by_stage: dict[str, list[str]] = {}
    for block_name, block in body.named_modules():
        children = dict(block.named_children())
        layer_name = "bn2" if "bn3" in children else "bn1"  # Bottleneck blocks have a bn3.
        is_supported = type(children.get(layer_name)) in (nn.BatchNorm2d, RefinedNorm)
        if block_name and "bn2" in children and is_supported:
            stage_name = block_name.rpartition(".")[0]
            names_by_stage.setdefault(stage_name, []).append(f"{block_name}.{layer_name}")
    if len(names_by_stage) < 2:
        raise EdgeAdaptError(
            f"{format_option('rbn')} needs a ResNet-like network: stages of blocks with plain "
            "BatchNorm layers named bn1 and bn2. Use a ResNet or ResNeXt as "
            f"{format_option('model')}, or omit {format_option('rbn')}."
        )
    deep_stages = list(names_by_stage.values())[1:][-_RBN_STAGE_COUNT:]
    return [name for stage in deep_stages for name in stage]


@torch.no_grad()
def convert_to_rbn(
    network: ImageClassifier,
    layer_names: list[str],
    images: Tensor,
    group_count: int = DEFAULT_GROUP_COUNT,
) -> None:
    """Replace BatchNorm layers with `RefinedNorm` layers, in place.

    Args:
        network: The model to modify.
        layer_names: The result of `find_rbn_layer_names`. Layers that are already RBN are skipped.
        images: Calibration images on the model's device, shape (N, H, W, 3). On these, each output
            channel keeps its mean and standard deviation.
        group_count: The number of groups. Reduced where it does not divide the channel count.
    """
    replacements: dict[nn.Module, RefinedNorm] = {}

    def calibrate_replacement(layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        replacement = _create_matching_layer(layer, inputs[0], output, group_count)
        replacements[layer] = replacement
        return replacement(inputs[0])  # Later layers are calibrated on the new output.

    layers = {name: network.body.get_submodule(name) for name in layer_names}
    layers = {name: layer for name, layer in layers.items() if isinstance(layer, nn.BatchNorm2d)}
    for layer in layers.values():
        layer.register_forward_hook(calibrate_replacement)
    network.forward_body(images)
    for name, layer in layers.items():
        network.body.set_submodule(name, replacements[layer])


def _create_matching_layer(
    layer: nn.BatchNorm2d, inputs: Tensor, outputs: Tensor, group_count: int
) -> RefinedNorm:
    """Return an RBN layer whose result on `inputs` has the per-channel moments of `outputs`."""
    replacement = RefinedNorm(layer.num_features, math.gcd(group_count, layer.num_features))
    replacement.to(outputs.device)
    input_std, input_mean = _compute_channel_std_mean(inputs, layer.eps)
    replacement.gain.copy_(1 / input_std[:, None, None])
    replacement.shift.copy_(-(input_mean / input_std)[:, None, None])
    actual_std, actual_mean = _compute_channel_std_mean(replacement(inputs), layer.eps)
    expected_std, expected_mean = _compute_channel_std_mean(outputs, 0)
    replacement.weight.copy_(expected_std / actual_std * layer.weight.sign())
    replacement.bias.copy_(expected_mean - actual_mean * replacement.weight)
    return replacement


def _compute_channel_std_mean(feature_maps: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(feature_maps, (0, 2, 3), correction=0)
    return (variance + eps).sqrt(), mean
