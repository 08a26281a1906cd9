"""LCCS: BatchNorm statistics as a learned linear combination of source and support statistics.

LCCS (Linear Combination Coefficients for batch normalization Statistics) is from "Source-Free
Few-Shot Domain Adaptation". A grid search initializes the coefficients, and gradient descent
refines them. No weight changes. docs/method.md lists the differences from the paper.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from edgeadapt.data.dataset import ImageDataset
from edgeadapt.data.samplers import sample_epoch_batches
from edgeadapt.data.transforms import random_crop_resize
from edgeadapt.engine.device import DeviceContext
from edgeadapt.engine.loop import train_with_adam
from edgeadapt.methods.batchnorm_statistics import (
    ActivationMoments,
    ForwardStatistics,
    compute_chunk_size,
    measure_statistics,
)
from edgeadapt.methods.losses import Criterion, CriterionFactory, compute_class_balanced_weights
from edgeadapt.models.batchnorm import BatchNormOverride, BatchNormStatistics
from edgeadapt.models.classifier import ImageClassifier
from edgeadapt_runtime.utils.progress import show_spinner

# The fraction of variance that the spanning vectors explain when `vectors` is "90%".
_EXPLAINED_VARIANCE = 0.9
# The grid has the paper's 11 mixes: 0, 0.1, ..., 1. `_fibonacci_search` covers at most 12.
_GRID_INTERVALS = 10


@dataclass(frozen=True)
class LccsHyperparameters:
    """Hyperparameters of LCCS, chosen on the `train` splits of docs/benchmarks.md.

    Attributes:
        default_epochs: Epochs of the gradient stage, unless the caller sets them.
        max_default_steps: Step limit with the default epochs. So few coefficients gain nothing
            from thousands of support images.
        epochs_times_learning_rate: The paper trains for 10 epochs at 1e-3. An Adam step moves a
            coefficient by about the learning rate, so keeping this product constant covers the
            same distance in fewer epochs.
        grid_sample_count: Support images that the grid search evaluates.
        min_grid_samples_per_class: Raises `grid_sample_count` when there are many classes.
    """

    default_epochs: int = 4
    max_default_steps: int = 64
    epochs_times_learning_rate: float = 10 * 1e-3
    grid_sample_count: int = 128
    min_grid_samples_per_class: int = 3


HYPERPARAMETERS = LccsHyperparameters()


class LccsCoefficients:
    """One layer's `mu = [mu_s, M] @ eta` and `sigma = [sigma_s, S] @ rho`.

    Attributes:
        bases: `[mu_s, M]` and `[sigma_s, S]`, each of shape (C, 1 + vector_count).
        coefficients: The trainable `eta` and `rho`, each of shape (1 + vector_count,).
    """

    def __init__(
        self, layer: BatchNormStatistics, moments: ActivationMoments, mix: float, vectors: int | str
    ) -> None:
        self.bases = [
            torch.cat([source[:, None], _compute_spanning_vectors(pooled, per_image, vectors)], 1)
            for source, pooled, per_image in zip(
                (layer.mean, layer.std),
                moments.compute_pooled_statistics(),
                moments.compute_per_image_statistics(),
                strict=True,
            )
        ]
        self.coefficients = [
            basis.new_tensor([1 - mix, mix, *[0] * (basis.shape[1] - 2)]).requires_grad_()
            for basis in self.bases
        ]

    def compute_statistics(self) -> tuple[Tensor, Tensor]:
        """Return the combined mean and standard deviation, each of shape (C,)."""
        # Not a matrix product, which autocast would round to bfloat16.
        mean, std = (
            (basis * coefficients).sum(1)
            for basis, coefficients in zip(self.bases, self.coefficients, strict=True)
        )
        return mean, std


def run_lccs(
    model: ImageClassifier,
    support_set: ImageDataset,
    create_criterion: CriterionFactory,
    context: DeviceContext,
    generator: torch.Generator,
    *,
    vectors: int | str = 1,
    epochs: int | None = None,
    max_mix: float = 1.0,
    soft_max_mix: float = 1.0,
) -> float:
    """Adapt the model's stored BatchNorm statistics to the support set.

    Args:
        model: A model with at least one BatchNorm layer. Modified in place.
        support_set: The labeled target images.
        create_criterion: Builds the loss to minimize.
        context: The device that holds `model`.
        generator: CPU generator for shuffling and augmentation.
        vectors: Spanning vectors per layer: a count, "all", or "90%" of the variance.
        epochs: Epochs of the gradient stage. 0 skips it, and None selects the default.
        max_mix: Upper bound on the initial weight of the support statistics.
        soft_max_mix: A bound that is lifted if the loss within it is no better than chance.

    Returns:
        The initial weight of the support statistics that the grid search selected, from 0 to 1.
    """
    chunk_size = compute_chunk_size(model, support_set.images, context)
    measure = functools.partial(measure_statistics, model, context=context, chunk_size=chunk_size)
    images = context.move_to_device_if_fits(support_set.images)
    targets = support_set.targets.to(context.device)
    class_count = len(support_set.targets.unique())
    min_grid_count = HYPERPARAMETERS.min_grid_samples_per_class * class_count
    # The support set is ordered so that any prefix samples the classes evenly.
    grid_count = min(len(support_set), max(HYPERPARAMETERS.grid_sample_count, min_grid_count))
    grid_statistics: dict[int, ForwardStatistics] = {}

    @functools.cache
    def compute_grid_loss(grid_index: int) -> float:
        grid_statistics[grid_index] = measure(images[:grid_count], mix=grid_index / _GRID_INTERVALS)
        features = grid_statistics[grid_index].features
        grid_targets = targets[:grid_count]
        indices = torch.arange(grid_count, device=context.device)
        losses = create_criterion(features, grid_targets)(features, indices)
        loss = (losses * compute_class_balanced_weights(grid_targets)).mean()
        return float(loss.nan_to_num(math.inf))

    with show_spinner("Searching for the mix of source and support statistics"):
        best_index = _search_grid(
            compute_grid_loss, len(support_set), class_count, max_mix, soft_max_mix
        )
    mix = best_index / _GRID_INTERVALS
    if grid_count == len(support_set):
        initial = grid_statistics[best_index]
    else:
        initial = measure(images, mix=mix, show_progress=True)
    grid_statistics.clear()
    layers = {
        layer: LccsCoefficients(layer, moments, mix, vectors)
        for layer, moments in initial.moments.items()
    }
    if epochs != 0:
        criterion = create_criterion(initial.features, targets)
        _train_coefficients(model, layers, images, targets, criterion, context, generator, epochs)
    for layer, coefficients in layers.items():
        layer.store(*coefficients.compute_statistics())
    return mix


def _train_coefficients(
    model: ImageClassifier,
    layers: dict[BatchNormStatistics, LccsCoefficients],
    images: Tensor,
    targets: Tensor,
    criterion: Criterion,
    context: DeviceContext,
    generator: torch.Generator,
    epochs: int | None,
) -> None:
    """Run the gradient stage: minimize the class-balanced loss on augmented support images."""
    sample_weights = compute_class_balanced_weights(targets)

    def compute_losses(indices: Tensor, progress: float) -> Tensor:
        augmented = random_crop_resize(images[indices.to(images.device)], generator)
        with BatchNormOverride(lambda layer, _: layers[layer].compute_statistics()):
            features = context.forward_features(model, augmented)
        return criterion(features, indices) * sample_weights[indices]

    epoch_count = epochs or HYPERPARAMETERS.default_epochs
    batches = sample_epoch_batches(len(images), epoch_count, generator, context.device)
    train_with_adam(
        [parameter for layer in layers.values() for parameter in layer.coefficients],
        compute_losses,
        batches if epochs else batches[: HYPERPARAMETERS.max_default_steps],
        learning_rate=HYPERPARAMETERS.epochs_times_learning_rate / epoch_count,
        description="Training the LCCS coefficients",
        micro_batch_size=context.micro_batch_size,
    )


def _compute_spanning_vectors(pooled: Tensor, per_image: Tensor, vectors: int | str) -> Tensor:
    """Return the pooled statistic, then the principal directions of the per-image residuals.

    Args:
        pooled: A statistic over all support images, shape (C,).
        per_image: The same statistic of each image, shape (N, C).
        vectors: A count, "all" or "90%".

    Returns:
        The paper's M or S, shape (C, vector_count).
    """
    if vectors == 1:
        return pooled[:, None]
    direction = pooled / pooled.norm().clamp(min=1e-12)
    residuals = per_image - torch.outer(per_image @ direction, direction)
    _, singular_values, components = torch.linalg.svd(residuals, full_matrices=False)
    if isinstance(vectors, int):
        component_count = vectors - 1
    elif vectors == "all":
        component_count = len(per_image) - 1
    else:
        energy = singular_values.square()
        preceding_energy = energy.cumsum(0) - energy
        component_count = int((preceding_energy < _EXPLAINED_VARIANCE * energy.sum()).sum())
    # Scaled so that a coefficient of 1 moves the statistic by one standard deviation across images.
    scaled = components * (singular_values / len(per_image) ** 0.5)[:, None]
    return torch.cat([pooled[None], scaled[:component_count]]).T


def _search_grid(
    compute_loss: Callable[[int], float],
    sample_count: int,
    class_count: int,
    max_mix: float,
    soft_max_mix: float,
) -> int:
    """Return the grid index of the mix with the lowest loss.

    A very small support set overfits a high mix, because it is evaluated under its own statistics.
    The mix is therefore limited to 0.5 with one image per class, rising to 1 with five, unless the
    loss within that limit is no better than chance.
    """
    max_index = int(max_mix * _GRID_INTERVALS)
    soft_limit = min(soft_max_mix, (sample_count / class_count + 3) / 8)
    soft_max_index = min(max_index, int(_GRID_INTERVALS * soft_limit))
    best_index = _fibonacci_search(compute_loss, soft_max_index)
    if compute_loss(best_index) > math.log(class_count):
        return _fibonacci_search(compute_loss, max_index)
    return best_index


def _fibonacci_search(compute_loss: Callable[[int], float], max_index: int) -> int:
    """Minimize a unimodal loss over 0..max_index, in at most 5 evaluations for 11 indices."""
    losses: dict[int, float] = {}

    def evaluate(index: int) -> float:
        if index <= max_index and index not in losses:
            losses[index] = compute_loss(index)
        return losses.get(index, math.inf)

    lower_bound = -1  # Exclusive.
    left_offset = 5
    right_offset = 8
    while left_offset < right_offset:
        if evaluate(lower_bound + left_offset) > evaluate(lower_bound + right_offset):
            lower_bound += left_offset
        next_left_offset = right_offset - left_offset
        right_offset = left_offset
        left_offset = next_left_offset
    evaluate(lower_bound + 1)
    return min(losses, key=lambda index: (losses[index], index))
