"""The few-shot baselines of the LCCS paper. Each `adapt_` function modifies the model in place."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edgeadapt.config import AdaptationConfig
from edgeadapt.data.class_mapping import ClassMapping
from edgeadapt.data.dataset import ImageDataset
from edgeadapt.data.samplers import DEFAULT_BATCH_SIZE, sample_epoch_batches
from edgeadapt.data.transforms import random_crop_resize
from edgeadapt.engine.device import DeviceContext
from edgeadapt.engine.inference import extract_features
from edgeadapt.engine.loop import run_training_loop
from edgeadapt.methods.batchnorm_statistics import replace_batchnorm_statistics
from edgeadapt.methods.head_fitting import fit_head
from edgeadapt.methods.losses import create_centroid_criterion
from edgeadapt.models.batchnorm import (
    get_affine_parameters,
    get_batchnorm_layers,
    use_batch_statistics,
)
from edgeadapt.models.classifier import ImageClassifier
from edgeadapt.recipes.baselines.regularizers import DeltaRegularizer, compute_l2_sp_penalty
from edgeadapt.recipes.lccs import run_lccs_recipe

# Maps augmented images, their features and their indices in the support set to losses, shape (B,).
BaselineLoss = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class BaselineHyperparameters:
    """Hyperparameters of the baselines: the LCCS paper's, except where docs/papers.md says not.

    Attributes:
        epochs: Training epochs.
        learning_rate: Learning rate of Adam and of SGD.
        momentum: Momentum of SGD.
        weight_decay: Weight decay of SGD.
        finetune_learning_rate: Adam's learning rate for plain fine-tuning, which the paper lacks.
        finetune_min_steps: Minimum number of steps of plain fine-tuning.
        l2_sp_weight: Coefficient of the L2-SP penalty.
        delta_weight: Coefficient of the DELTA penalty.
    """

    epochs: int = 10
    learning_rate: float = 1e-3
    momentum: float = 0.9
    weight_decay: float = 4e-4
    finetune_learning_rate: float = 1e-4
    finetune_min_steps: int = 30
    l2_sp_weight: float = 0.01
    delta_weight: float = 0.01


HYPERPARAMETERS = BaselineHyperparameters()


@dataclass(frozen=True)
class BaselineContext:
    """The inputs of one baseline run, with the operations that the baselines share.

    Attributes:
        model: The model to adapt in place.
        support_set: The labeled target images.
        class_mapping: The classes, and which of them the support set has.
        device_context: The device that holds `model`.
        seed: Seeds shuffling and augmentation.
        freeze_batchnorm: Whether `train` uses the stored statistics instead of each batch's.
    """

    model: ImageClassifier
    support_set: ImageDataset
    class_mapping: ClassMapping
    device_context: DeviceContext
    seed: int
    freeze_batchnorm: bool = False

    def extract_support_features(self) -> Tensor:
        """Return the support set's float32 features on the CPU, shape (N, D)."""
        return extract_features(self.model, self.support_set.images, self.device_context).cpu()

    def fit_head(self, head_type: str, initial_head: nn.Module) -> nn.Module:
        """Return a "centroid" or "finetuned" head for the current features, on the device."""
        initial_head = initial_head.cpu()
        features = self.extract_support_features()
        targets = self.support_set.targets
        head = fit_head(head_type, initial_head, features, targets, self.class_mapping)
        return head.to(self.device_context.device)

    def compute_cross_entropy(self, images: Tensor, features: Tensor, indices: Tensor) -> Tensor:
        """Return the head's cross-entropy, shape (B,). This is the default `BaselineLoss`."""
        targets = self.support_set.targets[indices].to(features.device)
        return F.cross_entropy(self.model.head(features), targets, reduction="none")

    def train(
        self, optimizer: torch.optim.Optimizer, loss: BaselineLoss | None = None, min_steps: int = 0
    ) -> None:
        """Train on the support set, by default with BatchNorm in training mode as in the papers.

        Args:
            optimizer: Holds the parameters to train.
            loss: The per-sample loss, or None for cross-entropy.
            min_steps: Epochs are added until there are at least this many steps.
        """
        generator = torch.Generator().manual_seed(self.seed)
        steps_per_epoch = math.ceil(len(self.support_set) / DEFAULT_BATCH_SIZE)
        epochs = max(HYPERPARAMETERS.epochs, math.ceil(min_steps / steps_per_epoch))

        def compute_losses(indices: Tensor, progress: float) -> Tensor:
            images = random_crop_resize(self.support_set.images[indices], generator)
            images = images.to(self.device_context.device)
            with contextlib.ExitStack() as stack:
                if not self.freeze_batchnorm:
                    stack.enter_context(use_batch_statistics(self.model))
                features = self.device_context.forward_features(self.model, images)
            return (loss or self.compute_cross_entropy)(images, features, indices)

        cpu = torch.device("cpu")
        batches = sample_epoch_batches(len(self.support_set), epochs, generator, cpu)
        run_training_loop(optimizer, compute_losses, batches, description="Fine-tuning")
        self.model.requires_grad_(False)
        # After so few steps the running averages still lag behind the weights, which would
        # understate the baseline's accuracy.
        if not self.freeze_batchnorm and get_batchnorm_layers(self.model):
            adapt_with_adabn(self)


class LateFusionHead(nn.Module):
    """Outputs the logarithm of the mean of two heads' class probabilities."""

    def __init__(self, source_head: nn.Module, target_head: nn.Module) -> None:
        super().__init__()
        self.source_head = source_head
        self.target_head = target_head

    def forward(self, features: Tensor) -> Tensor:
        """Map features, shape (B, D), to log-probabilities, shape (B, class_count)."""
        source_probabilities = self.source_head(features).softmax(1)
        target_probabilities = self.target_head(features).softmax(1)
        return ((source_probabilities + target_probabilities) / 2).log()


def adapt_with_adabn(context: BaselineContext) -> None:
    """Replace the BatchNorm statistics by those of the support set."""
    replace_batchnorm_statistics(context.model, context.support_set.images, context.device_context)


def adapt_all_parameters(context: BaselineContext) -> None:
    """Fine-tune the whole model with Adam."""
    optimizer = _create_adam(context.model.parameters(), HYPERPARAMETERS.finetune_learning_rate)
    context.train(optimizer, min_steps=HYPERPARAMETERS.finetune_min_steps)


def adapt_batchnorm_parameters(context: BaselineContext) -> None:
    """Fine-tune only the affine parameters of BatchNorm."""
    context.train(_create_batchnorm_optimizer(context.model))


def adapt_classifier(context: BaselineContext) -> None:
    """Fine-tune only the head."""
    context.model.head = context.fit_head("finetuned", context.model.head)


def adapt_backbone(context: BaselineContext) -> None:
    """Fine-tune everything but the head, with SGD."""
    context.train(_create_sgd((context.model.body, HYPERPARAMETERS.weight_decay)))


def adapt_with_l2(context: BaselineContext) -> None:
    """Fine-tune the whole model with SGD and weight decay."""
    context.train(_create_sgd((context.model, HYPERPARAMETERS.weight_decay)))


def adapt_with_l2_sp(context: BaselineContext) -> None:
    """Fine-tune with L2-SP (Li et al., ICML 2018): the backbone decays toward the source's."""
    model = context.model
    source_body = copy.deepcopy(model.body)

    def compute_losses(images: Tensor, features: Tensor, indices: Tensor) -> Tensor:
        losses = context.compute_cross_entropy(images, features, indices)
        penalty = compute_l2_sp_penalty(model.body, source_body)
        return losses + HYPERPARAMETERS.l2_sp_weight * penalty

    optimizer = _create_sgd((model.body, 0), (model.head, HYPERPARAMETERS.weight_decay))
    context.train(optimizer, compute_losses)


def adapt_with_delta(context: BaselineContext) -> None:
    """Fine-tune with DELTA (Li et al., ICLR 2019), which preserves the important feature maps."""
    model = context.model
    with DeltaRegularizer(model, context.support_set, context.device_context) as regularizer:

        def compute_losses(images: Tensor, features: Tensor, indices: Tensor) -> Tensor:
            losses = context.compute_cross_entropy(images, features, indices)
            penalties = regularizer.compute_penalties(images, indices)
            return losses + HYPERPARAMETERS.delta_weight * penalties

        optimizer = _create_sgd((model.body, 0), (model.head, HYPERPARAMETERS.weight_decay))
        context.train(optimizer, compute_losses)


def adapt_with_late_fusion(context: BaselineContext) -> None:
    """Average the source head with a classifier of the support set (Hoffman et al., 2013)."""
    source_head = context.model.head
    # The source head is needed only for classes without support images. Any other module makes
    # `fit_head` start from the centroids.
    has_absent_classes = bool(context.class_mapping.absent_classes)
    initial_head = copy.deepcopy(source_head) if has_absent_classes else nn.Identity()
    context.model.head = LateFusionHead(source_head, context.fit_head("finetuned", initial_head))


def adapt_with_flute(context: BaselineContext) -> None:
    """Train BatchNorm's affine parameters for a nearest-centroid head.

    This is FLUTE (Triantafillou et al., ICML 2021) with a single source domain.
    """
    device = context.device_context.device
    feature_bank = context.extract_support_features().to(device)
    targets = context.support_set.targets.to(device)

    def compute_losses(images: Tensor, features: Tensor, indices: Tensor) -> Tensor:
        feature_bank[indices] = features.detach()
        return create_centroid_criterion(feature_bank, targets)(features, indices.to(device))

    context.train(_create_batchnorm_optimizer(context.model), compute_losses)
    context.model.head = context.fit_head("centroid", context.model.head)


def adapt_with_lccs(context: BaselineContext, head: str | None = None) -> None:
    """Run the `lccs` recipe with this type of head, or with its default."""
    config = AdaptationConfig(method="lccs", head=head, seed=context.seed)
    run_lccs_recipe(
        context.model, context.support_set, context.class_mapping, config, context.device_context
    )


def adapt_with_lccs_then_batchnorm(context: BaselineContext) -> None:
    """Run LCCS, then fine-tune BatchNorm's affine parameters."""
    adapt_with_lccs(context, "source")
    # Batch statistics in the second stage would overwrite the result of the first.
    adapt_batchnorm_parameters(replace(context, freeze_batchnorm=True))


def _create_batchnorm_optimizer(model: ImageClassifier) -> torch.optim.Adam:
    return _create_adam(get_affine_parameters(model), HYPERPARAMETERS.learning_rate)


def _create_adam(parameters: Iterable[Tensor], learning_rate: float) -> torch.optim.Adam:
    return torch.optim.Adam([parameter.requires_grad_() for parameter in parameters], learning_rate)


def _create_sgd(*modules_and_decays: tuple[nn.Module, float]) -> torch.optim.SGD:
    groups = [
        {"params": list(module.requires_grad_().parameters()), "weight_decay": weight_decay}
        for module, weight_decay in modules_and_decays
    ]
    return torch.optim.SGD(groups, HYPERPARAMETERS.learning_rate, HYPERPARAMETERS.momentum)
