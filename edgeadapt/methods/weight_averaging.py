"""Average and interpolate models in weight space."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor


def average_state_dicts(state_dicts: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Return the element-wise mean of state dicts that have the same keys and shapes.

    Tensors that are not floating point are taken from the first state dict.
    """
    averaged = dict(state_dicts[0])
    for key, tensor in averaged.items():
        if tensor.is_floating_point():
            averaged[key] = torch.stack([state_dict[key] for state_dict in state_dicts]).mean(0)
    return averaged


def interpolate_state_dicts(
    start: Mapping[str, Tensor], end: Mapping[str, Tensor], weight: float
) -> dict[str, Tensor]:
    """Return `start + weight * (end - start)`. Other than floating-point tensors are from `end`."""
    return {
        key: start[key].lerp(tensor, weight) if tensor.is_floating_point() else tensor
        for key, tensor in end.items()
    }
