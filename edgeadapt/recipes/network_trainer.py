"""The budget of `auto`'s fine-tuning: which layers train, for how long, and how far they move."""

import math
from dataclasses import dataclass, replace

from torch import Tensor, nn

from edgeadapt.config import AdaptationConfig
from edgeadapt.engine.device import use_device
from edgeadapt.methods.finetune import finetune_model
from edgeadapt.methods.pseudo_labeling.training_set import UnlabeledFrames, build_training_set
from edgeadapt.methods.weight_averaging import interpolate_state_dicts
from edgeadapt.models.classifier import ImageClassifier
from edgeadapt.models.introspection import list_early_parameters
from edgeadapt.recipes.candidates import AdaptationTask, Candidate
from edgeadapt.recipes.lccs import adapt_batchnorm_statistics
from edgeadapt_runtime.image.preprocessing import Preprocessing


@dataclass(frozen=True)
class TrainerHyperparameters:
    """The training budget, chosen on the `train` splits of docs/benchmarks.md.

    A sample is one augmented image. Step sizes are those of `finetune_model`.

    Attributes:
        base_sample_count: Samples that each fold model trains on, before the per-image ones.
        samples_per_shot: Additional samples per support image.
        max_shot_sample_count: Limit on those.
        samples_per_frame: Additional samples per pseudo-labeled frame.
        max_frame_sample_count: Limit on those.
        area_ratio_threshold: Once the native input has more than this many times the pixels of
            the adapted one, the sample count grows in proportion. A smaller input has more to
            learn, and each sample costs less.
        max_area_factor: Limit on that growth.
        step_size: With the support set alone.
        step_size_with_frames: With pseudo-labeled frames.
        max_step_factor: Factor on the step size where fixed features are no better than chance,
            as ImageNet's are at telling left from right. It falls to 1 at half the errors.
        max_sample_factor: The same for the sample count.
        trained_weight: The result is this far from the initial weights to the trained ones, which
            keeps what the source knows about scenes that the frames lack (WiSE-FT: Wortsman et al.,
            CVPR 2022). It rises to 1 as the step size does, and for a much smaller input.
    """

    base_sample_count: int = 160
    samples_per_shot: int = 4
    max_shot_sample_count: int = 1500
    samples_per_frame: int = 1
    max_frame_sample_count: int = 800
    area_ratio_threshold: float = 2.5
    max_area_factor: float = 2.5
    step_size: float = 0.18
    step_size_with_frames: float = 0.4
    max_step_factor: float = 5.0
    max_sample_factor: float = 2.5
    trained_weight: float = 0.7


HYPERPARAMETERS = TrainerHyperparameters()


class NetworkTrainer:
    """Trains copies of one candidate, and records what was done in `summary`.

    Args:
        start: The closed-form candidate.
        task: The data and options.
        frames: The frames to self-train on, or None for the support set alone.
        difficulty: From 0 to 1: how near the fixed features are to chance. Frames override it.
    """

    def __init__(
        self,
        start: Candidate,
        task: AdaptationTask,
        frames: UnlabeledFrames | None,
        difficulty: float,
    ) -> None:
        self._start = start
        self._task = task
        self._frames = frames
        self._difficulty = difficulty if frames is None else 0
        self.summary = start.summary

    def train(
        self,
        model: ImageClassifier,
        size: Preprocessing,
        support_mask: Tensor,
        description: str,
        sample_factor: float = 1,
    ) -> None:
        """Train `model` in place at `size`, on the support images that `support_mask` selects."""
        task = self._task
        support_set = task.data.get_support_set(size)
        mapping = task.data.class_mapping.with_present_classes(task.targets[support_mask])
        training_set = build_training_set(
            support_set, support_mask, self._frames, size, len(mapping.labels)
        )
        frame_count = len(training_set.images) - int(support_mask.sum())
        sample_count = math.ceil(sample_factor * self._compute_sample_count(size, frame_count))
        step_size = HYPERPARAMETERS.step_size_with_frames
        if self._frames is None:
            step_size = (
                HYPERPARAMETERS.step_size * HYPERPARAMETERS.max_step_factor**self._difficulty
            )
        with use_device(model, task.device, support_set.images) as context:
            if requests_gradient_stage(task.config) and not support_mask.all():
                # The model's head already has every class.
                mapping = replace(mapping, source_class_count=len(mapping.labels))
                lccs = adapt_batchnorm_statistics(
                    model, support_set[support_mask], mapping, task.config, context, task.generator
                )
                mix = _compose_mixes(self._start.summary.mix, lccs.mix)
                self.summary = replace(self.summary, mix=mix, vectors=lccs.vectors)
            finetune_model(
                model,
                self._list_trained_parameters(model, size, support_set.images[0]),
                training_set,
                context,
                task.generator,
                sample_count=sample_count,
                step_size=step_size,
                description=description,
            )
        total_count = self.summary.augmented_samples + sample_count
        self.summary = replace(self.summary, augmented_samples=total_count, frames=frame_count)

    def interpolate(
        self, model: ImageClassifier, initial: ImageClassifier, size: Preprocessing
    ) -> None:
        """Move the weights of the trained `model` part of the way back to those of `initial`."""
        if self._get_area_factor(size) == 1:
            weight = 1 - (1 - HYPERPARAMETERS.trained_weight) * (1 - self._difficulty)
            states = (initial.state_dict(), model.state_dict())
            model.load_state_dict(interpolate_state_dicts(*states, weight))

    def _get_area_factor(self, size: Preprocessing) -> float:
        native = self._task.data.native_preprocessing
        area_ratio = native.height * native.width / size.height / size.width
        factor = area_ratio / HYPERPARAMETERS.area_ratio_threshold
        return min(max(factor, 1), HYPERPARAMETERS.max_area_factor)

    def _compute_sample_count(self, size: Preprocessing, frame_count: int) -> float:
        shot_samples = HYPERPARAMETERS.samples_per_shot * len(self._task.targets)
        frame_samples = HYPERPARAMETERS.samples_per_frame * frame_count
        sample_count = (
            HYPERPARAMETERS.base_sample_count
            + min(shot_samples, HYPERPARAMETERS.max_shot_sample_count)
            + min(frame_samples, HYPERPARAMETERS.max_frame_sample_count)
        )
        difficulty_factor = HYPERPARAMETERS.max_sample_factor**self._difficulty
        return sample_count * difficulty_factor * self._get_area_factor(size)

    def _list_trained_parameters(
        self, model: ImageClassifier, size: Preprocessing, image: Tensor
    ) -> nn.ParameterList:
        """Omit the early layers, a third of a step's cost, where a few shots need little change."""
        frozen = set()
        if self._frames is None and not self._difficulty and self._get_area_factor(size) == 1:
            frozen = set(list_early_parameters(model, image.to(model.device)))
        module = model if self._start.has_trainable_head else model.body
        return nn.ParameterList(item for item in module.parameters() if item not in frozen)


def requests_gradient_stage(config: AdaptationConfig) -> bool:
    """Return whether the options ask `auto` for the gradient stage of LCCS."""
    return bool(config.epochs or (config.vectors and config.epochs is None))


def _compose_mixes(first: float | None, second: float | None) -> float | None:
    """Return the weight of the support statistics after mixing them in twice."""
    if first is None or second is None:
        return second if first is None else first
    return round(1 - (1 - first) * (1 - second), 2)
