"""The closed-form stage of `auto`: heads on fixed features, with held-out predictions."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edgeadapt.data.transforms import random_affine_color_jitter
from edgeadapt.engine.device import DeviceContext
from edgeadapt.engine.inference import extract_features
from edgeadapt.engine.tapped_features import TappedFeatures, add_feature_tap
from edgeadapt.methods.centroids import compute_leave_group_out_logits
from edgeadapt.methods.feature_pooling import create_feature_projection, fit_pooled_head
from edgeadapt.methods.head_fitting import complete_head, fit_centroid_head
from edgeadapt.methods.losses import compute_class_balanced_weights
from edgeadapt.methods.residual_head import ResidualRegression
from edgeadapt.models.classifier import ImageClassifier
from edgeadapt.models.heads import LinearHead, PartialHead
from edgeadapt.recipes.candidates import AdaptationTask, Candidate, Student
from edgeadapt.recipes.lccs import AdaptationSummary


@dataclass(frozen=True)
class HeadSearchHyperparameters:
    """The heads that are tried, chosen on the `train` splits of docs/benchmarks.md.

    Attributes:
        initial_strengths: Of the first residual head, for 1, 2, ... shots in the median class.
        teacher_strength_bonus: Added to that on the teacher's features, which generalize better.
        strengths: Those that are tried next, from the nearest to the source to the farthest.
        min_strength_with_new_classes: A weaker head could not outvote the source's classes.
        min_evidence: Standard errors by which a head must beat the best one before it.
        min_tap_evidence: The same for a head on a feature tap, which adds to the graph.
        min_shots_for_tap: A head on a feature tap is a weighted sum of coarse images of the shots,
            so it is fitted only if each class has this many.
        max_view_count: Augmented copies of each shot that a head on a feature tap is fitted to.
        max_augmented_count: Limit on those copies in total.
    """

    initial_strengths: tuple[float, ...] = (0.2, 0.25, 0.3, 0.35, 0.4)
    teacher_strength_bonus: float = 0.25
    strengths: tuple[float, ...] = (0.5, 0.65, 0.8, 1.0)
    min_strength_with_new_classes: float = 0.8
    min_evidence: float = 1.5
    min_tap_evidence: float = 2.0
    min_shots_for_tap: int = 3
    max_view_count: int = 6
    max_augmented_count: int = 400


HYPERPARAMETERS = HeadSearchHyperparameters()


class HeadSearch:
    """Fits heads to one network's features of the anchors.

    Args:
        student: The network that `model` comes from.
        model: Gives the features and the source's logits. It is not modified.
        features: `model`'s features of the anchors.
        summary: What has been done to `model`.
        task: The data and options.
        context: The device that holds `model`.
    """

    def __init__(
        self,
        student: Student,
        model: ImageClassifier,
        features: TappedFeatures,
        summary: AdaptationSummary,
        task: AdaptationTask,
        context: DeviceContext,
    ) -> None:
        self._student = student
        self._model = model
        self._summary = summary
        self._task = task
        self._context = context
        self._mapping = task.get_class_mapping(student)
        self._anchors = task.get_anchors(student.preprocessing)
        self._source_head = copy.deepcopy(model.head).cpu()
        self._tapped_features = features
        self._raw_features = features.final
        self._projection = None
        if not student.teacher_feature_count:
            self._projection = create_feature_projection(model, self._anchors.images, context)
        self._features = (self._projection or nn.Identity())(self._raw_features)

    def keep_source_head(self) -> Candidate:
        """Return the model with its own head."""
        model = self._model.copy_with_head(self._source_head)
        logits = self._source_head(self._raw_features)
        return Candidate(self._student, model, self._summary, logits, lambda _: self._source_head)

    def fit_best_head(self) -> Candidate:
        """Return the head that the `head` option names, or the best-supported residual head."""
        if self._task.config.head == "source":
            return self.keep_source_head()
        if self._task.config.head == "centroid":
            return self._fit_centroid_head()
        blocks = self._student.split_features(self._features)
        best = self._search_strengths(self._model, self._features, blocks)
        if not self._can_read_tap():
            return best
        tapped = add_feature_tap(self._model, self._tapped_features.tap)
        tap_features = self._tapped_features.tapped
        challenger = self._fit_tap_head(tapped, self._features, tap_features)
        if self._task.compare(challenger.logits, best.logits) < HYPERPARAMETERS.min_tap_evidence:
            return best
        # Augmented copies teach a head on a spatial grid to tolerate small shifts.
        images = self._anchors.images
        view_count = HYPERPARAMETERS.max_augmented_count // len(images)
        size = (images.shape[1], images.shape[2])
        views = [
            self._extract_features(
                tapped, random_affine_color_jitter(images, size, self._task.generator)
            )
            for _ in range(min(view_count, HYPERPARAMETERS.max_view_count))
        ]
        block_views = zip((self._features, tap_features), *views, strict=True)
        return self._fit_tap_head(tapped, *map(torch.cat, block_views))

    def _can_read_tap(self) -> bool:
        class_sizes = self._anchors.targets.bincount(minlength=len(self._mapping.labels))
        return (
            self._tapped_features.tap is not None
            and int(class_sizes.min()) >= HYPERPARAMETERS.min_shots_for_tap
            and isinstance(self._source_head, LinearHead)
            and not (self._student.teacher_feature_count or self._projection)
        )

    def _extract_features(self, tapped: ImageClassifier, images: Tensor) -> tuple[Tensor, ...]:
        """Return the final features and the tap's."""
        features = extract_features(tapped, images, self._context).cpu()
        return features.tensor_split([self._features.shape[1]], 1)

    def _fit_tap_head(self, tapped: ImageClassifier, features: Tensor, tap: Tensor) -> Candidate:
        """Return the better of a head on both blocks of features, and one on the tap alone."""
        combined = self._search_strengths(tapped, features, [features, tap])
        return self._select(combined, self._search_strengths(tapped, features, [0 * features, tap]))

    def _search_strengths(
        self, model: ImageClassifier, features: Tensor, blocks: list[Tensor]
    ) -> Candidate:
        """Fit a residual head on `blocks`. Their rows are whole copies of the anchors."""
        anchor_count = len(self._anchors)
        anchor_indices = torch.arange(len(features)) % anchor_count
        targets = self._anchors.targets[anchor_indices]
        source_logits = self._source_head(features)[:, : self._mapping.source_class_count]
        one_hot = F.one_hot(targets, len(self._mapping.labels)).float()

        def create_regression(rows: Tensor) -> ResidualRegression:
            weights = compute_class_balanced_weights(targets[rows]) * anchor_count / len(features)
            selected = [block[rows] for block in blocks]
            classes = targets.unique()
            return ResidualRegression(
                selected, weights, source_logits[rows], one_hot[rows], classes
            )

        regression = create_regression(torch.ones(len(features), dtype=torch.bool))

        def create_candidate(strength: float) -> Candidate:
            def fit(mask: Tensor) -> nn.Module:
                fitted = regression if mask.all() else create_regression(mask[anchor_indices])
                return fitted.fit_head(self._source_head, strength)

            logits = regression.predict_held_out(self._task.head_fold_ids[anchor_indices], strength)
            return self._create_candidate(model, fit, logits[:anchor_count], strength)

        return functools.reduce(self._select, map(create_candidate, self._list_strengths()))

    def _list_strengths(self) -> list[float]:
        if not self._mapping.source_class_count:
            return [1.0]
        shot_count = int(self._anchors.targets.unique(return_counts=True)[1].median())
        first = HYPERPARAMETERS.initial_strengths[:shot_count][-1]
        if self._student.teacher_feature_count:
            first += HYPERPARAMETERS.teacher_strength_bonus
        if self._mapping.new_classes:
            first = HYPERPARAMETERS.min_strength_with_new_classes
        return [first, *(strength for strength in HYPERPARAMETERS.strengths if strength > first)]

    def _fit_centroid_head(self) -> Candidate:
        _, classes = self._anchors.targets.unique(return_inverse=True)

        def fit(mask: Tensor) -> nn.Module:
            return fit_centroid_head(self._features * mask[: len(classes), None], classes)

        logits = compute_leave_group_out_logits(self._features, classes, self._task.group_ids)
        return self._create_candidate(self._model, fit, logits, strength=1.0)

    def _create_candidate(
        self,
        model: ImageClassifier,
        fit: Callable[[Tensor], nn.Module],
        logits: Tensor,
        strength: float,
    ) -> Candidate:
        """Extend a head and its held-out logits from the classes with shots to all classes."""

        def fit_head(mask: Tensor) -> nn.Module:
            def fit_complete_head(features: Tensor) -> nn.Module:
                targets = self._anchors.targets
                return complete_head(fit(mask), self._source_head, features, targets, self._mapping)

            return fit_pooled_head(fit_complete_head, self._raw_features, self._projection)

        head = fit_head(torch.ones(len(self._task.targets), dtype=torch.bool))
        if isinstance(head, PartialHead):
            logits = head.combine_logits(self._raw_features, logits)
        head_type = self._task.config.head or "finetuned"
        summary = replace(self._summary, head=head_type, strength=strength)
        # Gradients would write the images into a head on flattened feature maps.
        is_trainable = head_type == "finetuned" and self._projection is None
        adapted = model.copy_with_head(head)
        return Candidate(self._student, adapted, summary, logits, fit_head, is_trainable)

    def _select(self, incumbent: Candidate, challenger: Candidate) -> Candidate:
        return self._task.select(incumbent, challenger, HYPERPARAMETERS.min_evidence)
