"""Fine-tune a model with frozen BatchNorm statistics on labeled and pseudo-labeled images."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edgeadapt.data.input_sizes import MIN_REDUCED_SIDE, REDUCED_SIDE_RATIO
from edgeadapt.data.samplers import sample_weighted_batches
from edgeadapt.data.transforms import random_affine_color_jitter
from edgeadapt.engine.device import DeviceContext
from edgeadapt.engine.inference import extract_features
from edgeadapt.engine.loop import run_training_loop
from edgeadapt.engine.optim import (
    LayerwiseAdam,
    centralize_gradients,
    compute_warmup_decay_factor,
)
from edgeadapt.methods.distillation import (
    compute_distillation_losses,
    create_distillation_projector,
)
from edgeadapt.models.classifier import ImageClassifier


@dataclass(frozen=True)
class FinetuneHyperparameters:
    """Hyperparameters of fine-tuning, chosen on the `train` splits of docs/benchmarks.md.

    Attributes:
        batch_size: Images per optimizer step.
        probe_learning_rate: The rate of the trial step that measures the network's sensitivity.
        max_learning_rate: Limit on the rate, for a network whose features hardly move.
        reduced_step_fraction: Fraction of the steps that a large input trains at a reduced size,
            for less than half the cost. The rest are at full size.
    """

    batch_size: int = 16
    probe_learning_rate: float = 1e-4
    max_learning_rate: float = 1e-2
    reduced_step_fraction: float = 0.8


HYPERPARAMETERS = FinetuneHyperparameters()


@dataclass(frozen=True)
class TrainingSet:
    """The support images, followed by any pseudo-labeled frames.

    Attributes:
        images: uint8, shape (N, H, W, 3).
        soft_targets: Class probabilities, shape (N, class_count). One-hot for a support image.
        sampling_weights: Relative frequency at which each image is drawn, shape (N,).
        teacher_features: Distillation targets, shape (N, T), or None without a teacher.
    """

    images: Tensor
    soft_targets: Tensor
    sampling_weights: Tensor
    teacher_features: Tensor | None = None


def finetune_model(
    model: ImageClassifier,
    trainable_module: nn.Module,
    training_set: TrainingSet,
    context: DeviceContext,
    generator: torch.Generator,
    *,
    sample_count: int,
    step_size: float,
    description: str,
) -> None:
    """Fine-tune in place, with augmentation, logit adjustment and optional distillation.

    Args:
        model: The model, in evaluation mode.
        trainable_module: A module that holds those of `model`'s parameters that are trained.
        training_set: The images, targets and sampling weights.
        context: The device that holds `model`.
        generator: CPU generator for sampling and augmentation.
        sample_count: Total number of augmented images to train on.
        step_size: Sets the learning rate: the change in the features, relative to their spread,
            that one step at the peak rate would make if the network were linear.
        description: Label of the progress bar.
    """
    images = context.move_to_device_if_fits(training_set.images)
    get_resolution = create_resolution_schedule(model, (images.shape[1], images.shape[2]))
    soft_targets = training_set.soft_targets.to(context.device)
    # The prior is added during training only, so that a rare class is predicted as readily as a
    # frequent one, and a class without images is not suppressed (Menon et al., ICLR 2021).
    class_weights = training_set.sampling_weights @ training_set.soft_targets
    log_prior = (class_weights / class_weights.sum()).clamp(min=1e-6).log().to(context.device)
    teacher_features = None
    projector: nn.Module = nn.Identity()
    if training_set.teacher_features is not None:
        teacher_features = training_set.teacher_features.to(context.device)
        projector = create_distillation_projector(model, images, teacher_features, context)

    def compute_losses(indices: Tensor, progress: float) -> Tensor:
        batch = images[indices.to(images.device)]
        augmented = random_affine_color_jitter(batch, get_resolution(progress), generator)
        features = context.forward_features(model, augmented)
        logits = model.head(features) + log_prior
        losses = F.cross_entropy(logits, soft_targets[indices], reduction="none")
        if teacher_features is None:
            return losses
        return losses + compute_distillation_losses(projector(features), teacher_features[indices])

    trained_modules = nn.ModuleList([trainable_module, projector])
    parameters = list(trained_modules.parameters())
    batch_size = HYPERPARAMETERS.batch_size
    step_count = math.ceil(sample_count / batch_size)
    batches = sample_weighted_batches(
        training_set.sampling_weights, step_count, batch_size, generator
    )
    initial_weights = {
        key: value.to("cpu", copy=True) for key, value in trained_modules.state_dict().items()
    }
    initial_generator_state = generator.get_state()

    def train_from_initial_state(learning_rate: float, step_batches: Tensor) -> None:
        # An attempt that ran out of memory leaves the weights partly trained, with gradients.
        trained_modules.load_state_dict(initial_weights)
        trained_modules.zero_grad()
        generator.set_state(initial_generator_state)
        run_training_loop(
            LayerwiseAdam((parameters, learning_rate)),
            compute_losses,
            step_batches.to(context.device).unbind(),
            description=description,
            micro_batch_size=context.micro_batch_size,
            schedule=compute_warmup_decay_factor,
            before_step=functools.partial(centralize_gradients, parameters),
        )

    # At equal rates, some architectures' features move ten times as far as others'.
    probe_batch = images[batches[-1].to(images.device)]
    probe_images = random_affine_color_jitter(probe_batch, get_resolution(0), generator)
    before = extract_features(model, probe_images, context)
    probe_rate = HYPERPARAMETERS.probe_learning_rate
    try:
        context.run_with_oom_retry(lambda: train_from_initial_state(probe_rate, batches[:1]))
        change = (extract_features(model, probe_images, context) - before).norm()
        rate = probe_rate * step_size * float((before - before.mean(0)).norm() / (change + 1e-12))
        learning_rate = min(rate, HYPERPARAMETERS.max_learning_rate)
        context.run_with_oom_retry(lambda: train_from_initial_state(learning_rate, batches))
    finally:
        model.requires_grad_(False).zero_grad()


def create_resolution_schedule(
    model: ImageClassifier, full_size: tuple[int, int]
) -> Callable[[float], tuple[int, int]]:
    """Build a progressive resizing schedule.

    Args:
        model: The model to train. If it accepts only one input size, the schedule is constant.
        full_size: The height and width at inference.

    Returns:
        A function from the training progress, from 0 to 1, to the height and width to train at.
    """
    height, width = (round(side * REDUCED_SIDE_RATIO / 8) * 8 for side in full_size)
    is_large_enough = min(height, width) >= MIN_REDUCED_SIDE
    can_reduce = is_large_enough and model.supports_input_size(height, width)

    def get_resolution(progress: float) -> tuple[int, int]:
        is_reduced = can_reduce and progress < HYPERPARAMETERS.reduced_step_fraction
        return (height, width) if is_reduced else full_size

    return get_resolution
