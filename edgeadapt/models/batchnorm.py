"""Find BatchNorm layers, and override their statistics without replacing any module."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

# Lower bound on a new standard deviation, as a fraction of the stored one. Without it, a channel
# that is constant on the support set, or a coefficient that overshoots, would get a huge gain.
_MIN_STD_FRACTION = 0.05
_BATCHNORM_STATE_KEYS = {"weight", "bias", "running_mean", "running_var"}


@dataclass(frozen=True)
class BatchNormStatistics:
    """A hashable handle to the running statistics of one BatchNorm layer.

    Attributes:
        mean: The layer's `running_mean` buffer itself, shape (C,).
        variance: The layer's `running_var` buffer itself, shape (C,).
        eps: The layer's epsilon.
        layer_id: The `id` of the `running_mean` buffer, which identifies the layer.
    """

    mean: Tensor = field(compare=False)
    variance: Tensor = field(compare=False)
    eps: float
    layer_id: int

    @property
    def std(self) -> Tensor:
        """The divisor that the layer uses: sqrt(variance + eps)."""
        return (self.variance + self.eps).sqrt()

    def clamp_std(self, std: Tensor) -> Tensor:
        """Bound a new standard deviation from below, relative to the stored one."""
        min_std = (_MIN_STD_FRACTION * self.std).clamp(min=self.eps**0.5)
        return torch.maximum(std, min_std)

    @torch.no_grad()
    def store(self, mean: Tensor, std: Tensor) -> None:
        """Overwrite the layer's running statistics. `std` includes `eps`, and is clamped."""
        self.variance.copy_((self.clamp_std(std).square() - self.eps).clamp(min=0))
        self.mean.copy_(mean)


# Maps a layer and its input to the mean and standard deviation to use, each of shape (C,).
StatisticsFunction = Callable[[BatchNormStatistics, Tensor], tuple[Tensor, Tensor]]


def get_batchnorm_layers(module: nn.Module) -> dict[str, Any]:
    """Return the BatchNorm layers of any dimension in `module`, by qualified name."""
    return {
        name: layer
        for name, layer in module.named_modules()
        if isinstance(layer, nn.modules.batchnorm._BatchNorm)
    }


def get_affine_parameters(module: nn.Module) -> list[Tensor]:
    """Return the weights and biases of the BatchNorm layers in `module`."""
    layers = get_batchnorm_layers(module).values()
    return [parameter for layer in layers for parameter in layer.parameters(recurse=False)]


@contextlib.contextmanager
def use_batch_statistics(module: nn.Module, track_running_stats: bool = True) -> Iterator[None]:
    """Put only the BatchNorm layers in training mode. Dropout and other layers are unaffected.

    Args:
        module: The network.
        track_running_stats: Whether forward passes update the running statistics.
    """
    layers = get_batchnorm_layers(module).values()
    previous_modes = [(layer, layer.training, layer.track_running_stats) for layer in layers]
    for layer in layers:
        layer.training = True
        layer.track_running_stats = track_running_stats
    try:
        yield
    finally:
        for layer, was_training, was_tracking in previous_modes:
            layer.training = was_training
            layer.track_running_stats = was_tracking


class BatchNormOverride(TorchFunctionMode):
    """A context in which every BatchNorm layer normalizes with computed statistics.

    Every BatchNorm variant, with or without a fused activation, calls `F.batch_norm`. Intercepting
    that call covers all of them, and leaves the rest of their forward pass unchanged.

    Args:
        get_statistics: Called once per layer call. Gradients flow through its results.
    """

    def __init__(self, get_statistics: StatisticsFunction) -> None:
        super().__init__()
        self._get_statistics = get_statistics

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        function = self._apply_batch_norm if func is F.batch_norm else func
        return function(*args, **(kwargs or {}))

    def _apply_batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if running_mean is None or running_var is None:  # Weight standardization, as in NFNets.
            return F.batch_norm(input, None, None, weight, bias, training, momentum, eps)
        layer = BatchNormStatistics(running_mean, running_var, eps, id(running_mean))
        mean, std = self._get_statistics(layer, input)
        # The fused kernel has no gradient for its statistics, so they are passed as its weight and
        # bias, with a mean of 0 and a variance and epsilon that add up to 1.
        scale = (1 if weight is None else weight) / layer.clamp_std(std)
        shift = (0 if bias is None else bias) - mean * scale
        variance = torch.full_like(scale, 0.5)
        return F.batch_norm(input, torch.zeros_like(variance), variance, scale, shift, eps=0.5)


def unfreeze_batchnorm(body: nn.Module) -> None:
    """Replace FrozenBatchNorm layers in `body` with equivalent BatchNorm layers.

    A frozen layer computes its output without `F.batch_norm`, so LCCS could not adapt it. Many
    code bases have their own copy of the class, so it is recognized by its name, state and output.
    """
    for name, layer in list(body.named_modules()):
        if "FrozenBatchNorm" not in type(layer).__name__:
            continue
        state = layer.state_dict()
        if not state.keys() >= _BATCHNORM_STATE_KEYS:
            continue
        channel_count = len(state["weight"])
        replacement = BatchNormAct2d(channel_count, eps=getattr(layer, "eps", 1e-5)).eval()
        replacement.act = getattr(layer, "act", nn.Identity())
        replacement.load_state_dict(state, strict=False)
        test_input = torch.randn(1, channel_count, 2, 2)
        if replacement(test_input).allclose(layer.eval()(test_input), rtol=1e-4, atol=1e-4):
            body.set_submodule(name, replacement)
