"""Train a source model: initialize it, then run resumable epochs."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from edgeadapt.config import TrainingSchedule
from edgeadapt.data.domains import DomainDataset
from edgeadapt.engine.checkpoint import CheckpointManager
from edgeadapt.engine.device import DeviceContext, use_device
from edgeadapt.engine.inference import extract_features
from edgeadapt.methods.batchnorm_statistics import replace_batchnorm_statistics
from edgeadapt.methods.linear_models import fit_logistic_regression
from edgeadapt.methods.mixstyle import enable_mixstyle
from edgeadapt.methods.pseudo_labeling.teacher_probe import use_teacher_classifier
from edgeadapt.models.batchnorm import get_batchnorm_layers
from edgeadapt.models.classifier import ImageClassifier
from edgeadapt.models.heads import LinearHead
from edgeadapt.models.loading.teacher import Teacher
from edgeadapt.models.rbn import convert_to_rbn
from edgeadapt.recipes.source_training.target_domain import TargetDomainAdapter
from edgeadapt.recipes.source_training.trainer import EpochResult, SourceTrainer
from edgeadapt_runtime.image.preprocessing import Preprocessing

# Maximum number of steps between checkpoints, and between updates of the pseudo-labels.
CHECKPOINT_INTERVAL = 100


@dataclass(frozen=True)
class InitializationHyperparameters:
    """How the model is initialized before the first step.

    Attributes:
        statistics_sample_count: Source images that set the BatchNorm statistics and RBN layers.
        head_sample_count: Source images that the initial head is fitted to.
        min_head_samples_per_class: Lower bound on each class's part of them.
        max_head_samples_per_class: Upper bound on it.
        head_l2_penalty: Regularization of the head's logistic regression.
    """

    statistics_sample_count: int = 32
    head_sample_count: int = 256
    min_head_samples_per_class: int = 2
    max_head_samples_per_class: int = 8
    head_l2_penalty: float = 0.2


HYPERPARAMETERS = InitializationHyperparameters()


@dataclass(frozen=True)
class TrainingSummary:
    """The output of `train_source_model`.

    Attributes:
        epochs: The metrics of every epoch, including those before a resumption.
        resumed_at_step: The step of the checkpoint that training resumed from, or 0.
        images_per_second: Throughput of this call's steps, or None if there were none.
        device_description: The device and precision, such as "cpu in float32".
        teacher_skip_reason: Why the teacher was not used, as a phrase that follows its name.
    """

    epochs: list[EpochResult]
    resumed_at_step: int
    images_per_second: float | None
    device_description: str
    teacher_skip_reason: str | None = None


def train_source_model(
    model: ImageClassifier,
    dataset: DomainDataset,
    preprocessing: Preprocessing,
    schedule: TrainingSchedule,
    device: torch.device,
    checkpoint_manager: CheckpointManager,
    *,
    teacher: Teacher | None,
    mixstyle: bool,
    rbn_layers: list[str],
    on_epoch: Callable[[EpochResult], object],
) -> TrainingSummary:
    """Train `model` in place on the dataset's classes, resuming from a checkpoint if there is one.

    The caller seeds torch's global generator and disables gradients.

    Args:
        model: The pretrained model. Its head is replaced.
        dataset: The source, validation and target images.
        preprocessing: The model's input size and framing.
        schedule: The epochs, batch size, learning rate and seed.
        device: Where to train.
        checkpoint_manager: Stores this run's checkpoint.
        teacher: A model that may contribute to the target's pseudo-labels, or None.
        mixstyle: Whether to train with MixStyle.
        rbn_layers: Names of the BatchNorm layers to convert to RBN.
        on_epoch: Called after each epoch.

    Returns:
        The training history.

    Raises:
        EdgeAdaptError: Training diverged, or the checkpoint cannot be read.
    """
    permutation = torch.randperm(len(dataset.source))
    with contextlib.ExitStack() as stack:
        teacher_classifier = None
        if teacher:
            teacher_classifier = stack.enter_context(
                use_teacher_classifier(teacher, dataset, preprocessing, device, permutation)
            )
        sample_indices = permutation[: HYPERPARAMETERS.statistics_sample_count]
        sample_images = next(dataset.load_batches([sample_indices], preprocessing))
        device_context = stack.enter_context(use_device(model, device, sample_images))
        # RBN layers and the head must be initialized on the activations that training produces.
        if get_batchnorm_layers(model):
            replace_batchnorm_statistics(model, sample_images, device_context)
        if rbn_layers:
            convert_to_rbn(model, rbn_layers, sample_images.to(device_context.device))
        head = _fit_initial_head(model, dataset, permutation, preprocessing, device_context)
        model.head = head.to(device_context.device)
        if mixstyle:
            stack.enter_context(enable_mixstyle(model, sample_images[0].to(device_context.device)))
        adapter = None
        if dataset.target:
            adapter = TargetDomainAdapter(
                model, dataset, preprocessing, device_context, teacher_classifier
            )
        trainer = SourceTrainer(
            model, dataset, preprocessing, device_context, schedule.rate, adapter
        )
        summary = _run_epochs(
            trainer, dataset, schedule, device_context, checkpoint_manager, on_epoch
        )
    if teacher and not teacher_classifier:
        return replace(summary, teacher_skip_reason="cannot separate the source classes")
    if teacher and adapter and not adapter.uses_teacher:
        skip_reason = "is not clearly better than the model on the target images"
        return replace(summary, teacher_skip_reason=skip_reason)
    return summary


def _fit_initial_head(
    model: ImageClassifier,
    dataset: DomainDataset,
    permutation: Tensor,
    preprocessing: Preprocessing,
    device_context: DeviceContext,
) -> LinearHead:
    """Fit a linear probe, because a random head's gradients would distort pretrained features."""
    class_count = len(dataset.labels)
    per_class = HYPERPARAMETERS.head_sample_count // class_count
    per_class = max(per_class, HYPERPARAMETERS.min_head_samples_per_class)
    per_class = min(per_class, HYPERPARAMETERS.max_head_samples_per_class)
    indices = dataset.select_per_class(permutation, per_class)
    batches = dataset.load_batches(indices.split(device_context.micro_batch_size), preprocessing)
    features = extract_features(model, batches, device_context).cpu()
    zero_head = LinearHead(torch.zeros(class_count, features.shape[1]), torch.zeros(class_count))
    targets = dataset.source_targets[indices]
    return fit_logistic_regression(zero_head, features, targets, HYPERPARAMETERS.head_l2_penalty)


def _run_epochs(
    trainer: SourceTrainer,
    dataset: DomainDataset,
    schedule: TrainingSchedule,
    device_context: DeviceContext,
    checkpoint_manager: CheckpointManager,
    on_epoch: Callable[[EpochResult], object],
) -> TrainingSummary:
    """Train in segments of at most `CHECKPOINT_INTERVAL` steps, with a checkpoint after each.

    Each segment is seeded by its last step, so a resumed run equals an uninterrupted one.
    """
    history: list[EpochResult] = []
    resumed_at_step = 0
    image_count = 0
    seconds = 0.0
    if checkpoint := checkpoint_manager.load_checkpoint():
        trainer.load_state_dict(checkpoint)
        history = [EpochResult.from_json(entry) for entry in checkpoint["epochs"]]
        resumed_at_step = checkpoint["step"]
    for epoch_index in range(len(history), schedule.epochs):
        generator = torch.Generator().manual_seed(schedule.seed + epoch_index)
        batches = dataset.sample_epoch(schedule.batch, generator)
        epoch_start_step = epoch_index * len(batches)
        total_steps = schedule.epochs * len(batches)
        description = f"Epoch {epoch_index + 1} of {schedule.epochs}"
        first_offset = max(resumed_at_step - epoch_start_step, 0)
        for offset in range(first_offset, len(batches), CHECKPOINT_INTERVAL):
            segment = batches[offset : offset + CHECKPOINT_INTERVAL]
            start_time = time.perf_counter()
            start_step = epoch_start_step + offset
            end_step = start_step + len(segment)
            torch.manual_seed(hash((schedule.seed, end_step)))
            progress_range = (start_step / total_steps, end_step / total_steps)
            image_count += trainer.train_steps(segment, progress_range, description)
            seconds += time.perf_counter() - start_time
            if end_step == epoch_start_step + len(batches):
                is_last = end_step == total_steps
                history.append(trainer.finish_epoch(epoch_index + 1, is_last))
            position = {"step": end_step, "epochs": [epoch.to_json() for epoch in history]}
            checkpoint_manager.save_checkpoint(trainer.state_dict() | position)
        on_epoch(history[-1])
    images_per_second = image_count / seconds if image_count else None
    return TrainingSummary(history, resumed_at_step, images_per_second, str(device_context))
