"""The `lccs` recipe: adapt the BatchNorm statistics, then fit a head, with the paper's defaults."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch

from edgeadapt.config import SUFFICIENT_SHOTS_PER_CLASS, AdaptationConfig
from edgeadapt.data.class_mapping import ClassMapping
from edgeadapt.data.dataset import ImageDataset
from edgeadapt.engine.device import DeviceContext
from edgeadapt.engine.inference import extract_features
from edgeadapt.methods.batchnorm_statistics import get_batchnorm_input_sizes
from edgeadapt.methods.feature_pooling import create_feature_projection, fit_pooled_head
from edgeadapt.methods.head_fitting import fit_head
from edgeadapt.methods.lccs import run_lccs
from edgeadapt.methods.losses import (
    CriterionFactory,
    create_centroid_criterion,
    create_head_criterion,
)
from edgeadapt.models.classifier import ImageClassifier
from edgeadapt_runtime.errors import EdgeAdaptError, format_option
from edgeadapt_runtime.utils.text import format_list


@dataclass(frozen=True)
class AdaptationSummary:
    """What a recipe did to the model.

    Attributes:
        head: "source", "centroid" or "finetuned".
        mix: The weight of the support statistics that LCCS started from, or None if the BatchNorm
            statistics were not changed.
        vectors: The LCCS spanning vectors per layer: a count, "all" or "90%".
        batchnorm_layers: Number of BatchNorm layers that run.
        augmented_samples: Number of augmented images that the weights were fine-tuned on.
        frames: Number of pseudo-labeled frames that were trained on.
        strength: From 0 to 1: how far the head of `auto` moved from the source head.
    """

    head: str
    mix: float | None
    vectors: int | str
    batchnorm_layers: int
    augmented_samples: int = 0
    frames: int = 0
    strength: float = 0.0

    @property
    def is_unchanged(self) -> bool:
        """Whether the model is still the source model."""
        return self.mix is None and self.head == "source" and not self.augmented_samples

    def to_json(self) -> dict[str, Any]:
        """Return `adaptation` in the output of `fit --json` and in report.json."""
        return {
            "head": self.head,
            "mix": self.mix,
            "vectors": self.vectors,
            "batchnorm_layers": self.batchnorm_layers,
            "augmented_samples": self.augmented_samples,
            "frames": self.frames,
            "strength": self.strength,
        }


def run_lccs_recipe(
    model: ImageClassifier,
    support_set: ImageDataset,
    class_mapping: ClassMapping,
    config: AdaptationConfig,
    device_context: DeviceContext,
) -> AdaptationSummary:
    """Adapt `model` in place with LCCS, and replace its head unless the source head is kept.

    Args:
        model: The source model.
        support_set: The labeled target images.
        class_mapping: The classes, and which of them the support set has.
        config: The head, the LCCS options and the seed.
        device_context: The device that holds `model`.

    Returns:
        What was done.

    Raises:
        EdgeAdaptError: The requested method or head does not apply to this model.
    """
    check_head_option(config, class_mapping)
    generator = torch.Generator().manual_seed(config.seed)
    summary = adapt_batchnorm_statistics(
        model, support_set, class_mapping, config, device_context, generator
    )
    has_batchnorm = summary.batchnorm_layers > 0
    head_type = config.head or _select_default_head(support_set, class_mapping, has_batchnorm)
    if head_type != "source":
        features = extract_features(model, support_set.images, device_context).cpu()
        head = fit_pooled_head(
            lambda pooled: fit_head(
                head_type, model.head.cpu(), pooled, support_set.targets, class_mapping
            ),
            features,
            create_feature_projection(model, support_set.images, device_context),
        )
        model.head = head.to(device_context.device)
    return replace(summary, head=head_type)


def adapt_batchnorm_statistics(
    model: ImageClassifier,
    support_set: ImageDataset,
    class_mapping: ClassMapping,
    config: AdaptationConfig,
    device_context: DeviceContext,
    generator: torch.Generator,
    *,
    soft_max_mix: float = 1.0,
) -> AdaptationSummary:
    """Run LCCS in place, if the model has BatchNorm and the support set defines a loss.

    Args:
        model: The source model.
        support_set: The labeled target images.
        class_mapping: The classes, and which of them the support set has.
        config: The method and the LCCS options.
        device_context: The device that holds `model`.
        generator: CPU generator for shuffling and augmentation.
        soft_max_mix: See `run_lccs`.

    Returns:
        A summary whose head is "source".

    Raises:
        EdgeAdaptError: The method is "lccs" and the model has no BatchNorm layer.
    """
    layer_count = len(
        get_batchnorm_input_sizes(model, support_set.images[0].to(device_context.device))
    )
    if not layer_count and config.method == "lccs":
        raise EdgeAdaptError(
            f"The model has no BatchNorm layer for {format_option('method', 'lccs')} to adapt. "
            f"Use {format_option('method', 'auto')}, or a model with BatchNorm."
        )
    vectors = config.vectors or ("all" if _has_min_shots_per_class(support_set) else 1)
    # Images of a few classes give a biased estimate of the statistics of all classes.
    max_mix = 1 - len(class_mapping.absent_classes) / len(class_mapping.labels)
    mix = None
    if layer_count and (selection := _select_criterion(model, support_set, class_mapping)):
        samples, create_criterion = selection
        mix = device_context.run_with_oom_retry(
            lambda: run_lccs(
                model,
                samples,
                create_criterion,
                device_context,
                generator,
                vectors=vectors,
                epochs=config.epochs,
                max_mix=max_mix,
                soft_max_mix=soft_max_mix,
            )
        )
    return AdaptationSummary("source", mix, vectors, layer_count)


def check_head_option(config: AdaptationConfig, class_mapping: ClassMapping) -> None:
    """Raise `EdgeAdaptError` if the source head is requested although there are new classes."""
    if config.head == "source" and class_mapping.new_classes:
        raise EdgeAdaptError(
            f"The source head has no output for {format_list(class_mapping.new_classes)}. "
            f"Use {format_option('head', 'centroid')} or {format_option('head', 'finetuned')}."
        )


def _has_min_shots_per_class(support_set: ImageDataset) -> bool:
    _, class_counts = support_set.targets.unique(return_counts=True)
    return int(class_counts.min()) >= SUFFICIENT_SHOTS_PER_CLASS


def _select_default_head(
    support_set: ImageDataset, class_mapping: ClassMapping, has_batchnorm: bool
) -> str:
    if class_mapping.new_classes:
        return "centroid"
    if _has_min_shots_per_class(support_set) and not class_mapping.absent_classes:
        return "centroid"
    return "source" if has_batchnorm else "finetuned"


def _select_criterion(
    model: ImageClassifier, support_set: ImageDataset, class_mapping: ClassMapping
) -> tuple[ImageDataset, CriterionFactory] | None:
    """Return the samples and the loss that LCCS trains on, or None if too few are usable."""
    if class_mapping.new_classes and not class_mapping.absent_classes:
        can_leave_one_out = support_set.targets.bincount().max() > 1
        return (support_set, create_centroid_criterion) if can_leave_one_out else None
    if class_mapping.new_classes:
        support_set = support_set[support_set.targets < class_mapping.source_class_count]
    present_classes = support_set.targets.unique()
    if len(present_classes) < 2:
        return None
    return support_set, functools.partial(create_head_criterion, model.head, present_classes)
