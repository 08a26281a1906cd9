"""Test-time adaptation (test-time BN and Tent), and the LCCS paper's test stream protocol."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from edgeadapt.data.samplers import compute_class_ranks
from edgeadapt.engine.device import DeviceContext
from edgeadapt.engine.loop import run_training_loop
from edgeadapt.models.batchnorm import get_affine_parameters, use_batch_statistics
from edgeadapt.models.classifier import ImageClassifier
from edgeadapt_runtime.utils.progress import track_progress


@dataclass(frozen=True)
class TentHyperparameters:
    """Hyperparameters of Tent, as in the LCCS paper.

    Attributes:
        learning_rate: Adam's learning rate.
    """

    learning_rate: float = 1e-3


HYPERPARAMETERS = TentHyperparameters()


@dataclass(frozen=True)
class StreamConfig:
    """How the test images are ordered and batched.

    Attributes:
        batch: Batch size.
        by_class: Whether the images are sorted by class instead of shuffled.
        imbalance: Ratio of the first class's image count to the last's. 1 keeps every image.
    """

    batch: int
    by_class: bool = False
    imbalance: int = 1

    def sample_batches(self, targets: Tensor, seed: int) -> list[Tensor]:
        """Return each batch's indices into `targets`, the test set's class indices."""
        indices = torch.randperm(len(targets), generator=torch.Generator().manual_seed(seed))
        if self.imbalance > 1:
            _, classes, counts = targets[indices].unique(return_inverse=True, return_counts=True)
            # Exponential decay from the first class's count (Cao et al., NeurIPS 2019).
            max_counts = counts[0] * self.imbalance ** -torch.linspace(0, 1, len(counts))
            max_counts = max_counts.round().clamp(min=1)
            indices = indices[compute_class_ranks(classes) < max_counts[classes]]
        if self.by_class:
            indices = indices[targets[indices].argsort(stable=True)]
        batches = list(indices.split(self.batch))
        if len(batches) > 1 and len(batches[-1]) == 1:  # Batch statistics need two images.
            batches[-2:] = [torch.cat(batches[-2:])]
        return batches


PROTOCOL_STREAMS = [
    StreamConfig(batch, by_class, imbalance)
    for batch, by_class, imbalance in itertools.product((8, 32, 128), (False, True), (1, 10, 100))
]
# The setting of the paper's main table.
DEFAULT_STREAM = StreamConfig(128)


def predict_without_adaptation(
    model: ImageClassifier, images: Tensor, batches: Sequence[Tensor], device_context: DeviceContext
) -> Tensor:
    """Classify a stream of test images.

    Args:
        model: The model to run.
        images: The uint8 test images, shape (N, H, W, 3).
        batches: Each batch's indices into `images`.
        device_context: The device that holds `model`.

    Returns:
        Class indices on the CPU, in the order of `torch.cat(batches)`.
    """
    predictions = [
        model(images[indices].to(device_context.device)).argmax(1).cpu()
        for indices in track_progress(batches, "Evaluating")
    ]
    return torch.cat(predictions)


def predict_with_test_time_bn(
    model: ImageClassifier, images: Tensor, batches: Sequence[Tensor], device_context: DeviceContext
) -> Tensor:
    """Like `predict_without_adaptation`, with each batch's own statistics (Nado et al., 2020)."""
    with use_batch_statistics(model, track_running_stats=False):
        return predict_without_adaptation(model, images, batches, device_context)


def predict_with_tent(
    model: ImageClassifier, images: Tensor, batches: Sequence[Tensor], device_context: DeviceContext
) -> Tensor:
    """Like `predict_with_test_time_bn`, with an entropy minimization step after each batch.

    This is Tent (Wang et al., ICLR 2021). It modifies BatchNorm's affine parameters in `model`.
    """
    predictions = []

    def compute_entropy(indices: Tensor, progress: float) -> Tensor:
        logits = model.head(device_context.forward_features(model, images[indices]))
        predictions.append(logits.argmax(1).cpu())
        return -(logits.softmax(1) * logits.log_softmax(1)).sum(1)

    parameters = [parameter.requires_grad_() for parameter in get_affine_parameters(model)]
    optimizer = torch.optim.Adam(parameters, HYPERPARAMETERS.learning_rate)
    with use_batch_statistics(model, track_running_stats=False):
        run_training_loop(optimizer, compute_entropy, batches, description="Tent")
    return torch.cat(predictions)
