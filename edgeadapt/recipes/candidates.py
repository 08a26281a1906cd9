"""What the stages of `auto` share: the task, the networks to adapt, and their results."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from edgeadapt.config import AdaptationConfig
from edgeadapt.data.class_mapping import ClassMapping
from edgeadapt.data.dataset import ImageDataset
from edgeadapt.data.fit_data import FitData
from edgeadapt.engine.device import use_device
from edgeadapt.engine.tapped_features import TappedFeatures, extract_tapped_features
from edgeadapt.evaluation.cross_validation import assign_folds, create_holdout_groups
from edgeadapt.evaluation.verdict import compute_balanced_accuracy
from edgeadapt.methods.model_selection import compute_evidence
from edgeadapt.methods.pseudo_labeling.training_set import UnlabeledFrames
from edgeadapt.models.classifier import ImageClassifier
from edgeadapt.models.introspection import is_tap_within_map
from edgeadapt.recipes.lccs import AdaptationSummary
from edgeadapt_runtime.image.preprocessing import Preprocessing

_MIN_HEAD_FOLD_COUNT = 5
_MAX_HEAD_FOLD_COUNT = 20


@dataclass(frozen=True)
class Student:
    """A network that could be adapted and shipped. It is never modified.

    Attributes:
        network: The model, on the CPU.
        preprocessing: The input size to adapt it for.
        name: None for the source model.
        has_source_head: Whether its head gives the source's logits. Otherwise the head is ignored.
        teacher_feature_count: How many of its last features are the teacher's. If any are, it
            gets a head on those alone, and is not trained.
        smaller_sizes: Inputs that it may take instead, in ascending order, if frames show no loss.
    """

    network: ImageClassifier
    preprocessing: Preprocessing
    name: str | None = None
    has_source_head: bool = True
    teacher_feature_count: int = 0
    smaller_sizes: tuple[Preprocessing, ...] = ()

    def split_features(self, features: Tensor) -> list[Tensor]:
        """Return the blocks of (N, D) `features` for a regression. Those to ignore are zero."""
        if not self.teacher_feature_count:
            return [features]
        others, teacher_features = features.tensor_split([-self.teacher_feature_count], 1)
        return [0 * others, teacher_features]


@dataclass(frozen=True)
class Candidate:
    """An adapted model, with the evidence for it.

    Attributes:
        student: The network that it was adapted from.
        model: The adapted model, on the CPU.
        summary: What was done to it.
        logits: For each anchor, the logits of a model that was adapted without that image's group.
        fit_head: Fits the same kind of head on the support images that a mask selects.
        has_trainable_head: Whether fine-tuning may change the head.
        resize: Adapts it to another input size without repeating its training; None if it had none.
    """

    student: Student
    model: ImageClassifier
    summary: AdaptationSummary
    logits: Tensor
    fit_head: Callable[[Tensor], nn.Module]
    has_trainable_head: bool = False
    resize: Callable[[Preprocessing], Candidate] | None = None

    def can_resize(self, size: Preprocessing) -> bool:
        """Return whether the model can be exported for this input size."""
        return self.model.supports_input_size(size.height, size.width) and is_tap_within_map(
            self.model, size.height, size.width
        )


@dataclass(frozen=True)
class RecipeResult:
    """The output of a recipe.

    Attributes:
        best: The model to ship.
        evaluated: The other candidates of the students, with the more advanced ones last.
        ensemble_logits: The anchors' held-out logits from the ensemble of the source and the
            teacher. None without frames, or if `best` contains the teacher.
    """

    best: Candidate
    evaluated: Sequence[Candidate] = ()
    ensemble_logits: Tensor | None = None


@dataclass(frozen=True)
class AdaptationTask:
    """The data and options of one run of `auto`.

    Attributes:
        data: The support set at any size, and the classes.
        source_network: The source model.
        source_features: Its features of the anchors at its own input size; None for `lccs`.
        scene_ids: The scene of each support image, shape (support_count,).
        frames: The unlabeled target images, if any.
        config: The user's options.
        device: Where to run the models.
        generator: CPU generator for sampling and augmentation.
    """

    data: FitData
    source_network: ImageClassifier
    source_features: TappedFeatures | None
    scene_ids: Tensor
    frames: UnlabeledFrames | None
    config: AdaptationConfig
    device: torch.device
    generator: torch.Generator

    @functools.cached_property
    def targets(self) -> Tensor:
        """The class indices of the support set."""
        return self.data.get_support_set(self.data.native_preprocessing).targets

    @functools.cached_property
    def group_ids(self) -> Tensor:
        """The group that each anchor is held out with, or -1 if it is never held out."""
        anchors = self.get_anchors(self.data.native_preprocessing)
        source_class_count = self.data.class_mapping.source_class_count
        scene_ids = self.scene_ids[self.data.anchors]
        group_ids = create_holdout_groups(anchors.targets, scene_ids, source_class_count)
        # The source model was trained on replayed images, which have no path.
        return group_ids.masked_fill(torch.tensor([item is None for item in anchors.samples]), -1)

    @functools.cached_property
    def held_out_indices(self) -> Tensor:
        """The support images that are evaluated."""
        return (self.group_ids >= 0).nonzero()[:, 0]

    @functools.cached_property
    def head_fold_ids(self) -> Tensor:
        """The fold of each anchor for closed-form heads: about one group of each class.

        Holding out a single group would unbalance the classes, and so count against its own.
        """
        indices = self.held_out_indices
        targets = self.targets[indices]
        group_ids = self.group_ids[indices]
        groups_per_class = len(group_ids.unique()) // max(len(targets.unique()), 1)
        fold_count = min(max(groups_per_class, _MIN_HEAD_FOLD_COUNT), _MAX_HEAD_FOLD_COUNT)
        return self.group_ids.index_put((indices,), assign_folds(targets, group_ids, fold_count))

    def get_class_mapping(self, student: Student) -> ClassMapping:
        """Return the classes as `student` knows them: without the source's head, all are new."""
        mapping = self.data.class_mapping.with_present_classes(self.targets)
        if student.has_source_head:
            return mapping
        return ClassMapping(mapping.labels, 0, mapping.directory_to_index)

    def create_folds(self, fold_count: int) -> list[tuple[Tensor, Tensor]]:
        """Return each fold's held-out indices, and the mask of the support images to train on."""
        indices = self.held_out_indices
        fold_ids = assign_folds(self.targets[indices], self.group_ids[indices], fold_count)
        folds = [indices[fold_ids == fold_id] for fold_id in fold_ids.unique()]
        # A scene can extend past the anchors. A split scene's other anchors stay in training.
        is_anchor = torch.arange(len(self.targets)) < len(self.group_ids)
        return [
            (
                fold,
                (is_anchor | ~torch.isin(self.scene_ids, self.scene_ids[fold])).index_fill(
                    0, fold, False
                ),
            )
            for fold in folds
        ]

    def compare(self, challenger: Tensor, incumbent: Tensor) -> float:
        """Return the evidence for one model's logits of the anchors against another's."""
        indices = self.held_out_indices
        return compute_evidence(challenger[indices], incumbent[indices], self.targets[indices])

    def select(self, incumbent: Candidate, challenger: Candidate, min_evidence: float) -> Candidate:
        """Return `challenger` if it is ahead by `min_evidence` standard errors."""
        evidence = self.compare(challenger.logits, incumbent.logits)
        return challenger if evidence >= min_evidence else incumbent

    def compute_accuracy(self, logits: Tensor) -> float:
        """Return the balanced accuracy of held-out logits of the anchors."""
        indices = self.held_out_indices
        return compute_balanced_accuracy(self.targets[indices], logits[indices].argmax(1))

    def get_anchors(self, preprocessing: Preprocessing) -> ImageDataset:
        """Return the support images that closed-form models are fitted to and evaluated on."""
        return self.data.get_support_set(preprocessing)[self.data.anchors]

    def get_features(self, student: Student) -> TappedFeatures:
        """Return the features of the anchors. The source model's are not computed again."""
        if self.source_features is not None and self.is_source(student):
            return self.source_features
        images = self.get_anchors(student.preprocessing).images
        class_count = len(self.data.class_mapping.labels)
        with use_device(student.network, self.device, images) as context:
            return extract_tapped_features(student.network, images, class_count, context)

    def is_source(self, student: Student) -> bool:
        """Return whether `student` is the source model at its own input size."""
        is_native = student.preprocessing == self.data.native_preprocessing
        return is_native and student.network is self.source_network
