"""The training loop. Each method supplies its optimizer, its batches and its loss."""

import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from edgeadapt.data.samplers import DEFAULT_BATCH_SIZE
from edgeadapt_runtime.errors import EdgeAdaptError, format_option
from edgeadapt_runtime.utils.progress import track_progress

# Maps sample indices, shape (B,), and the training progress, from 0 to 1, to losses, shape (B,).
LossFunction = Callable[[Tensor, float], Tensor]


def run_training_loop(
    optimizer: torch.optim.Optimizer,
    compute_losses: LossFunction,
    batches: Sequence[Tensor],
    *,
    description: str,
    micro_batch_size: int | None = None,
    schedule: Callable[[float], float] | None = None,
    before_step: Callable[[], None] | None = None,
    progress_range: tuple[float, float] = (0.0, 1.0),
) -> None:
    """Minimize the mean of `compute_losses`, with one optimizer step per batch.

    Args:
        optimizer: Holds the parameters to train.
        compute_losses: Returns one loss per sample.
        batches: The sample indices of each step.
        description: Label of the progress bar, and subject of the error message.
        micro_batch_size: Gradients are accumulated over parts of at most this size. That bounds
            memory, and does not change the step while BatchNorm statistics are frozen.
        schedule: Maps the training progress to a factor on the initial learning rates.
        before_step: Called after the backward passes of each step, to modify the gradients.
        progress_range: The part of the whole training that these steps are.

    Raises:
        EdgeAdaptError: A parameter is not finite after training.
    """
    groups = optimizer.param_groups
    start, end = progress_range
    progress_per_step = (end - start) / max(len(batches), 1)
    with torch.enable_grad():
        for step, indices in enumerate(track_progress(batches, description)):
            progress = start + step * progress_per_step
            factor = schedule(progress + progress_per_step / 2) if schedule else 1.0
            for group in groups:
                group["lr"] = group.setdefault("initial_lr", group["lr"]) * factor
            micro_batch_count = math.ceil(len(indices) / (micro_batch_size or len(indices)))
            for micro_batch in indices.tensor_split(micro_batch_count):
                (compute_losses(micro_batch, progress).sum() / len(indices)).backward()
            if before_step:
                before_step()
            optimizer.step()
            optimizer.zero_grad()
    if not all(parameter.isfinite().all() for group in groups for parameter in group["params"]):
        raise EdgeAdaptError(
            f"{description} diverged. Check {format_option('mean')} and {format_option('std')}, "
            "and that the images are not blank."
        )


def train_with_adam(
    parameters: Iterable[Tensor],
    compute_losses: LossFunction,
    batches: Sequence[Tensor],
    *,
    learning_rate: float,
    description: str,
    micro_batch_size: int = DEFAULT_BATCH_SIZE,
) -> None:
    """Call `run_training_loop` with Adam at a constant learning rate.

    Args:
        parameters: The tensors to train, in place.
        compute_losses: Returns one loss per sample.
        batches: The sample indices of each step.
        learning_rate: Adam's learning rate.
        description: Label of the progress bar, and subject of the error message.
        micro_batch_size: Gradients are accumulated over parts of at most this size.

    Raises:
        EdgeAdaptError: A parameter is not finite after training.
    """
    run_training_loop(
        torch.optim.Adam(parameters, lr=learning_rate, fused=True),
        compute_losses,
        batches,
        description=description,
        micro_batch_size=micro_batch_size,
    )
