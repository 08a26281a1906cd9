"""The optimizer, learning rate schedule and gradient transform of fine-tuning and training."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim.adam import adam

# A tensor near zero, such as a bias, still needs a nonzero learning rate.
_MIN_RMS = 0.01
_WARMUP_FRACTION = 0.1
_DECAY_FRACTION = 0.6


class LayerwiseAdam(torch.optim.Adam):
    """Adam whose learning rate for a tensor is a base rate times the tensor's initial RMS.

    Networks keep their weights at very different scales, which BatchNorm hides. On a GPU, stock
    Adam would launch its fused kernel once per learning rate; this launches it once per step.

    Args:
        rates: Pairs of parameters and their base learning rate.
    """

    def __init__(self, *rates: tuple[Iterable[Tensor], float]) -> None:
        pairs = [
            (parameter.requires_grad_(), rate)
            for parameters, rate in rates
            for parameter in parameters
            if parameter.numel() and parameter.is_floating_point()
        ]
        rms = torch.stack([parameter.detach().square().mean().sqrt() for parameter, _ in pairs])
        groups = [
            {"params": [parameter], "lr": rate * max(value, _MIN_RMS)}
            for (parameter, rate), value in zip(pairs, rms.tolist(), strict=True)
        ]
        super().__init__(groups, fused=True)

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update every parameter that has a gradient."""
        if self.param_groups[0]["params"][0].is_cpu:
            super().step()  # A CPU has no launch cost, and this takes fewer passes over memory.
        else:
            self.step_in_one_call()

    @torch.no_grad()
    def step_in_one_call(self) -> None:
        """Compute all updates at unit rate in one fused call, then scale and apply them."""
        groups = [group for group in self.param_groups if group["params"][0].grad is not None]
        parameters = [group["params"][0] for group in groups]
        states = [self._get_state(parameter) for parameter in parameters]
        updates = list(torch._foreach_mul(parameters, 0))
        adam(
            updates,
            [parameter.grad for parameter in parameters],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            [state["step"] for state in states],
            fused=True,
            amsgrad=False,
            beta1=self.defaults["betas"][0],
            beta2=self.defaults["betas"][1],
            lr=1.0,
            weight_decay=0.0,
            eps=self.defaults["eps"],
            maximize=False,
        )
        torch._foreach_mul_(updates, [group["lr"] for group in groups])
        torch._foreach_add_(parameters, updates)

    def _get_state(self, parameter: Tensor) -> dict[str, Tensor]:
        state = self.state[parameter]
        if not state:
            state["step"] = torch.zeros((), device=parameter.device)
            state["exp_avg"] = torch.zeros_like(parameter)
            state["exp_avg_sq"] = torch.zeros_like(parameter)
        return state


def compute_warmup_decay_factor(progress: float) -> float:
    """Return the learning rate factor at `progress`: linear warmup, constant, then linear decay."""
    return min(1, progress / _WARMUP_FRACTION, (1 - progress) / _DECAY_FRACTION)


def centralize_gradients(parameters: Iterable[Tensor]) -> None:
    """Subtract the mean from each convolution filter's gradient (Yong et al., ECCV 2020).

    Inputs after a ReLU are all positive, so a change in a filter's mean shifts its whole output,
    and frozen BatchNorm statistics would not compensate for that.
    """
    for parameter in parameters:
        if parameter.grad is not None and parameter.ndim == 4 and parameter[0].numel() > 1:
            parameter.grad -= parameter.grad.mean((1, 2, 3), keepdim=True)
