"""The registry of the methods that `compare` runs, with their requirements on the model."""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from edgeadapt.config import COMPARED_METHODS
from edgeadapt.data.class_mapping import ClassMapping
from edgeadapt.data.dataset import ImageDataset
from edgeadapt.engine.device import DeviceContext, use_device
from edgeadapt.methods.head_fitting import initialize_linear_head
from edgeadapt.models.batchnorm import get_batchnorm_layers
from edgeadapt.models.classifier import ImageClassifier
from edgeadapt.models.heads import LinearHead
from edgeadapt.recipes.baselines import few_shot, tta

AdaptFunction = Callable[[few_shot.BaselineContext], None]
PredictFunction = Callable[[ImageClassifier, Tensor, Sequence[Tensor], DeviceContext], Tensor]


@dataclass(frozen=True)
class Baseline:
    """One method of `compare`.

    Attributes:
        adapt: Adapts the model to the support set. None for a method that does not use it, and
            for `auto`, which runs the whole adaptation pipeline instead.
        predict: Classifies a stream of test images.
        needs_batchnorm: Whether the model must have BatchNorm layers.
        needs_source_head: Whether the source head must have every class.
        trains_head: Whether `adapt` trains the head by gradient descent, which must then be linear
            and have every class.
    """

    adapt: AdaptFunction | None = None
    predict: PredictFunction = tta.predict_without_adaptation
    needs_batchnorm: bool = True
    needs_source_head: bool = True
    trains_head: bool = False

    @property
    def is_batch_dependent(self) -> bool:
        """Whether an image's prediction depends on the other images in the stream."""
        return self.predict is not tta.predict_without_adaptation


def _create_lccs_baseline(head: str | None) -> Baseline:
    adapt = functools.partial(few_shot.adapt_with_lccs, head=head)
    return Baseline(adapt, needs_source_head=head == "source")


def _create_full_finetuning_baseline(adapt: AdaptFunction) -> Baseline:
    return Baseline(adapt, needs_batchnorm=False, needs_source_head=False, trains_head=True)


_DEFINITIONS = {
    "source": Baseline(needs_batchnorm=False),
    "adabn": Baseline(few_shot.adapt_with_adabn),
    "test-time-bn": Baseline(predict=tta.predict_with_test_time_bn),
    "tent": Baseline(predict=tta.predict_with_tent),
    "finetune": _create_full_finetuning_baseline(few_shot.adapt_all_parameters),
    "finetune-bn": Baseline(few_shot.adapt_batchnorm_parameters),
    "finetune-classifier": Baseline(
        few_shot.adapt_classifier, needs_batchnorm=False, needs_source_head=False
    ),
    "finetune-features": Baseline(few_shot.adapt_backbone, needs_batchnorm=False),
    "l2": _create_full_finetuning_baseline(few_shot.adapt_with_l2),
    "l2-sp": _create_full_finetuning_baseline(few_shot.adapt_with_l2_sp),
    "delta": _create_full_finetuning_baseline(few_shot.adapt_with_delta),
    "late-fusion": Baseline(few_shot.adapt_with_late_fusion, needs_batchnorm=False),
    "flute": Baseline(few_shot.adapt_with_flute, needs_source_head=False),
    "lccs": _create_lccs_baseline(None),
    "lccs-source": _create_lccs_baseline("source"),
    "lccs-finetuned": _create_lccs_baseline("finetuned"),
    "lccs-centroid": _create_lccs_baseline("centroid"),
    "lccs-then-bn": Baseline(few_shot.adapt_with_lccs_then_batchnorm),
    "auto": Baseline(needs_batchnorm=False, needs_source_head=False),
}
# The names are listed in `config`, so that the command line can show them without importing torch.
# A listed name without a definition fails here, on import.
BASELINES = {name: _DEFINITIONS[name] for name in COMPARED_METHODS}


def get_skip_reason(name: str, model: ImageClassifier, class_mapping: ClassMapping) -> str | None:
    """Return why the method `name` cannot run on this model and these classes, or None."""
    baseline = BASELINES[name]
    if baseline.needs_batchnorm and not get_batchnorm_layers(model):
        return "the model has no BatchNorm"
    if baseline.needs_source_head and class_mapping.new_classes:
        return "the source head lacks some of the classes"
    return None


def adapt_with_baseline(
    name: str,
    source_model: ImageClassifier,
    support_set: ImageDataset,
    class_mapping: ClassMapping,
    device: torch.device,
    seed: int,
) -> ImageClassifier:
    """Adapt a copy of the source model with one baseline.

    Args:
        name: A key of `BASELINES` other than "auto".
        source_model: The model to start from. It is not modified.
        support_set: The labeled target images.
        class_mapping: The source classes and the new ones.
        device: Where to train.
        seed: Seeds shuffling and augmentation.

    Returns:
        The adapted model on the CPU, or `source_model` itself if the method uses no support set.
    """
    baseline = BASELINES[name]
    if baseline.adapt is None:
        return source_model
    model = copy.deepcopy(source_model)
    targets = support_set.targets
    class_mapping = class_mapping.with_present_classes(targets)
    with use_device(model, device, support_set.images) as device_context:
        context = few_shot.BaselineContext(model, support_set, class_mapping, device_context, seed)
        is_trainable = isinstance(model.head, LinearHead) and not class_mapping.new_classes
        if baseline.trains_head and not is_trainable:
            features = context.extract_support_features()
            head = initialize_linear_head(model.head.cpu(), features, targets, class_mapping)
            model.head = head.to(device_context.device)
        baseline.adapt(context)
    return model
