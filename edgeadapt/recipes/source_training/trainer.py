"""The trainer of `train`: its optimizer, its loss, and the state that a checkpoint holds."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edgeadapt.data.domains import DomainDataset
from edgeadapt.data.loader import load_batches
from edgeadapt.data.samplers import DEFAULT_BATCH_SIZE
from edgeadapt.data.transforms import random_affine_color_jitter
from edgeadapt.engine.device import DeviceContext
from edgeadapt.engine.inference import compute_logits
from edgeadapt.engine.loop import run_training_loop
from edgeadapt.engine.optim import LayerwiseAdam, compute_warmup_decay_factor
from edgeadapt.methods.finetune import create_resolution_schedule
from edgeadapt.methods.losses import LABEL_SMOOTHING
from edgeadapt.models.batchnorm import get_batchnorm_layers
from edgeadapt.models.classifier import ImageClassifier
from edgeadapt.recipes.source_training.batchnorm import (
    recompute_batchnorm_statistics,
    sample_statistics_indices,
)
from edgeadapt.recipes.source_training.target_domain import TargetDomainAdapter
from edgeadapt_runtime.errors import EdgeAdaptError, format_option
from edgeadapt_runtime.image.preprocessing import Preprocessing

# Training has diverged if an epoch's loss is this many times that of a uniform prediction.
_DIVERGENCE_FACTOR = 5


@dataclass(frozen=True)
class TrainerHyperparameters:
    """Hyperparameters of source training. Learning rates are relative to each tensor's RMS.

    Attributes:
        learning_rate: The backbone's default learning rate.
        learning_rate_without_batchnorm: BatchNorm absorbs the change of scale that a large step
            causes. Without it, that change compounds across the layers.
        head_learning_rate_factor: The head's learning rate relative to the backbone's.
        discriminator_learning_rate: The learning rate of CDAN's domain discriminator.
        final_statistics_sample_count: Images that set the BatchNorm statistics after training.
    """

    learning_rate: float = 0.004
    learning_rate_without_batchnorm: float = 0.001
    head_learning_rate_factor: float = 3.0
    discriminator_learning_rate: float = 0.03
    final_statistics_sample_count: int = 256


HYPERPARAMETERS = TrainerHyperparameters()


@dataclass(frozen=True)
class EpochResult:
    """The metrics of one epoch.

    Attributes:
        number: The epoch's number, from 1.
        loss: Mean classification loss on the augmented source images.
        accuracy: Accuracy on the validation images, or None if there are none.
    """

    number: int
    loss: float
    accuracy: float | None

    def to_json(self) -> dict[str, Any]:
        """Return the entry of `epochs` in training.json and in a checkpoint."""
        return {"number": self.number, "loss": self.loss, "accuracy": self.accuracy}

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> EpochResult:
        """Parse the output of `to_json`."""
        return cls(number=content["number"], loss=content["loss"], accuracy=content["accuracy"])


class SourceTrainer:
    """Trains a model in place on a `DomainDataset`."""

    def __init__(
        self,
        model: ImageClassifier,
        dataset: DomainDataset,
        preprocessing: Preprocessing,
        device_context: DeviceContext,
        learning_rate: float | None,
        target_adapter: TargetDomainAdapter | None,
    ) -> None:
        """Create the optimizer.

        Args:
            model: A model with a linear head for the dataset's classes.
            dataset: The source, validation and target images.
            preprocessing: The model's input size and framing.
            device_context: The device that holds `model`.
            learning_rate: The backbone's peak learning rate, or None for the default.
            target_adapter: Adds the target domain's losses, if the dataset has a target.
        """
        self._model = model
        self._dataset = dataset
        self._preprocessing = preprocessing
        self._device_context = device_context
        self._target_adapter = target_adapter
        full_size = (preprocessing.height, preprocessing.width)
        self._get_resolution = create_resolution_schedule(model, full_size)
        self._trained_modules = nn.ModuleDict({"model": model})
        learning_rate = learning_rate or _get_default_learning_rate(model)
        groups = [
            (model.body.parameters(), learning_rate),
            (model.head.parameters(), HYPERPARAMETERS.head_learning_rate_factor * learning_rate),
        ]
        if target_adapter:
            discriminator = target_adapter.discriminator
            self._trained_modules["discriminator"] = discriminator
            groups.append((discriminator.parameters(), HYPERPARAMETERS.discriminator_learning_rate))
        self._optimizer = LayerwiseAdam(*groups)
        self._epoch_loss_sum = torch.zeros((), device=device_context.device)

    def state_dict(self) -> dict[str, Any]:
        """Return everything that the trainer needs to resume."""
        return {
            "weights": self._trained_modules.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "loss": self._epoch_loss_sum,
            "uses_teacher": bool(self._target_adapter and self._target_adapter.uses_teacher),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the output of `state_dict`."""
        self._trained_modules.load_state_dict(state["weights"])
        self._optimizer.load_state_dict(state["optimizer"])
        self._epoch_loss_sum.copy_(state["loss"])
        if self._target_adapter:
            self._target_adapter.uses_teacher = state["uses_teacher"]

    def train_steps(
        self, batches: list[Tensor], progress_range: tuple[float, float], description: str
    ) -> int:
        """Take one optimizer step per batch, updating the pseudo-labels first if they are needed.

        Args:
            batches: Dataset indices of each step: source images, then target images if any.
            progress_range: The part of the whole training that these steps are, within 0 to 1.
            description: Label of the progress bar.

        Returns:
            The number of images that were trained on.
        """
        adapter = self._target_adapter
        if adapter is None:
            return self._run_loop(batches, progress_range, description)
        start, end = progress_range
        source_count = len(self._dataset.source)
        progress_per_step = (end - start) / len(batches)
        first_target_step = math.floor(adapter.source_only_fraction / progress_per_step + 1e-6)
        steps_until_target = first_target_step - round(start / progress_per_step)
        split_index = max(steps_until_target, 0)
        source_batches = [indices[indices < source_count] for indices in batches[:split_index]]
        mixed_batches = batches[split_index:]
        split_progress = start + len(source_batches) * progress_per_step
        image_count = self._run_loop(source_batches, (start, split_progress), description)
        if mixed_batches:
            # Source indices become negative, and match no target image.
            target_indices = torch.cat(mixed_batches) - source_count
            adapter.update_pseudo_labels(target_indices, is_first_update=steps_until_target >= 0)
            image_count += self._run_loop(mixed_batches, (split_progress, end), description)
        return image_count

    def finish_epoch(self, number: int, is_last: bool) -> EpochResult:
        """Validate the model. After the last epoch, first re-estimate its BatchNorm statistics.

        Raises:
            EdgeAdaptError: Training diverged.
        """
        dataset = self._dataset
        loss = float(self._epoch_loss_sum) / len(dataset.source)
        if not loss < _DIVERGENCE_FACTOR * math.log(len(dataset.labels)):  # Also true for NaN.
            raise EdgeAdaptError(
                f"Training diverged, to a loss of {loss:.3g}. Use a lower {format_option('rate')}."
            )
        self._epoch_loss_sum.zero_()
        if is_last:
            sample_count = HYPERPARAMETERS.final_statistics_sample_count
            indices = sample_statistics_indices(dataset, sample_count)
            recompute_batchnorm_statistics(
                self._model, dataset, indices, self._preprocessing, self._device_context
            )
        accuracy = self._compute_validation_accuracy() if dataset.validation else None
        return EpochResult(number, loss, accuracy)

    def _compute_validation_accuracy(self) -> float:
        paths, targets = zip(*self._dataset.validation, strict=True)
        batches = load_batches(itertools.batched(paths, DEFAULT_BATCH_SIZE), self._preprocessing)
        predictions = torch.cat(
            [
                compute_logits(self._model, images, self._device_context).argmax(1)
                for images in batches
            ]
        )
        return float((predictions == torch.tensor(targets)).double().mean())

    def _run_loop(
        self, batches: list[Tensor], progress_range: tuple[float, float], description: str
    ) -> int:
        """Train on `batches` in training mode, and return the number of images."""
        if not batches:
            return 0
        with contextlib.closing(self._dataset.load_batches(batches, self._preprocessing)) as loader:
            self._trained_modules.train()
            try:
                run_training_loop(
                    self._optimizer,
                    lambda indices, progress: self._compute_losses(next(loader), indices, progress),
                    batches,
                    description=description,
                    schedule=compute_warmup_decay_factor,
                    progress_range=progress_range,
                )
            except torch.OutOfMemoryError as error:
                # No retry: BatchNorm is training, so a smaller batch would give another model.
                raise EdgeAdaptError(
                    f"{self._device_context.device} runs out of memory on a training step of "
                    f"{max(map(len, batches))} images. Use a smaller {format_option('batch')} or "
                    f"{format_option('size')}, or free GPU memory."
                ) from error
            finally:
                self._trained_modules.eval()
        return sum(map(len, batches))

    def _compute_losses(self, images: Tensor, indices: Tensor, progress: float) -> Tensor:
        device = self._device_context.device
        source_count = len(self._dataset.source)
        augmented = random_affine_color_jitter(
            images.to(device), self._get_resolution(progress), torch.default_generator
        )
        source_targets = self._dataset.source_targets[indices[indices < source_count]]
        target_indices = indices[indices >= source_count] - source_count
        # Both domains share one batch. With separate BatchNorm statistics, a target that is mostly
        # one class would be spread over all classes.
        features = self._device_context.forward_features(self._model, augmented)
        logits = self._model.head(features)
        source_losses = F.cross_entropy(
            logits[: len(source_targets)],
            source_targets.to(device),
            reduction="none",
            label_smoothing=LABEL_SMOOTHING,
        )
        self._epoch_loss_sum += source_losses.detach().sum()
        if self._target_adapter is None or not len(target_indices):
            return source_losses
        return self._target_adapter.compute_losses(
            features, logits, source_targets, target_indices, progress
        )


def _get_default_learning_rate(model: ImageClassifier) -> float:
    if get_batchnorm_layers(model):
        return HYPERPARAMETERS.learning_rate
    return HYPERPARAMETERS.learning_rate_without_batchnorm
