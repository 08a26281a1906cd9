"""The stages of `auto` that have no closed form, and so need trained models for their evidence."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from edgeadapt.data.loader import resize_images
from edgeadapt.engine.device import use_device
from edgeadapt.engine.inference import compute_logits
from edgeadapt.evaluation.classification_metrics import adjust_for_chance
from edgeadapt.evaluation.significance import compute_wilson_interval
from edgeadapt.methods.model_selection import compute_evidence
from edgeadapt.methods.pseudo_labeling.training_set import UnlabeledFrames
from edgeadapt.methods.weight_averaging import average_state_dicts
from edgeadapt.models.classifier import ImageClassifier
from edgeadapt.recipes.candidates import AdaptationTask, Candidate
from edgeadapt.recipes.network_trainer import NetworkTrainer, requests_gradient_stage
from edgeadapt_runtime.image.preprocessing import Preprocessing


@dataclass(frozen=True)
class TrainingHyperparameters:
    """The trained models, chosen on the `train` splits of docs/benchmarks.md.

    A sample factor is relative to the samples of one fold model.

    Attributes:
        fold_count: Folds in the cross-validation.
        final_sample_factor: For the final model, which starts from the mean of the fold models.
        validated_sample_factor: For the only model, if a validation set replaces the folds.
        resize_sample_factor: For moving a trained model to another input size.
        difficulty_discount: Reduces the required evidence where fixed features and the source
            model are no better than chance, so that there is nothing to lose.
        larger_input_evidence: A larger input needs this, in standard errors.
    """

    fold_count: int = 3
    final_sample_factor: float = 1.5
    validated_sample_factor: float = 2.5
    resize_sample_factor: float = 0.3
    difficulty_discount: float = 2.0
    larger_input_evidence: float = 1.5


HYPERPARAMETERS = TrainingHyperparameters()

# The source model counts as above chance from this multiple of the accuracy of guessing.
_CHANCE_MARGIN = 1.25


def train_network(
    start: Candidate, task: AdaptationTask, frames: UnlabeledFrames | None, min_evidence: float
) -> Candidate | None:
    """Fine-tune `start`, at the smallest of its student's sizes that shows no loss.

    Args:
        start: The best closed-form candidate.
        task: The data and options.
        frames: The frames to self-train on, or None for the support set alone. A smaller input is
            tried only if some are held out.
        min_evidence: In standard errors. If it is positive, training stops at the first fold after
            which the fold models are behind.

    Returns:
        The trained candidate, or None if it does not beat `start` by `min_evidence`.
    """
    indices = task.held_out_indices
    is_correct = start.logits[indices].argmax(1) == task.targets[indices]
    if frames is None and is_correct.all() and not requests_gradient_stage(task.config):
        return None
    if not start.has_trainable_head and not _has_trainable_features(start.model):
        return None
    difficulty = _estimate_difficulty(is_correct, len(task.targets.unique()))
    if frames is None and difficulty and not _is_source_above_chance(start, task):
        min_evidence -= HYPERPARAMETERS.difficulty_discount * difficulty
    sizes = [start.student.preprocessing]
    if frames and frames.held_out_count:
        sizes[:0] = filter(start.can_resize, start.student.smaller_sizes)
    training = _Training(start, task, frames, difficulty)
    train = training.train_once if _can_validate(task) else training.train_folds
    for index, size in enumerate(sizes):
        if trained := train(size, min_evidence):
            return training.enlarge_input(trained, sizes[index + 1 :])
    return None


def compare_trained_models(
    challenger: Candidate, incumbent: Candidate, task: AdaptationTask, frames: UnlabeledFrames
) -> float:
    """Return the evidence for `challenger` on the held-out shots and frames together."""
    images, pseudo_labels = frames.get_held_out_set()
    if not len(images):
        return task.compare(challenger.logits, incumbent.logits)
    indices = task.held_out_indices

    def collect_logits(candidate: Candidate) -> Tensor:
        resized = resize_images(images, candidate.student.preprocessing)
        return torch.cat([candidate.logits[indices], _predict(candidate.model, resized, task)])

    targets = torch.cat([task.targets[indices], pseudo_labels])
    return compute_evidence(collect_logits(challenger), collect_logits(incumbent), targets)


class _Training:
    """The trained models that come from one closed-form candidate."""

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
        self._difficulty = difficulty
        self._trainer = NetworkTrainer(start, task, frames, difficulty)
        self._all_shots = torch.ones(len(task.targets), dtype=torch.bool)
        self._fold_models: list[tuple[Tensor, ImageClassifier]] = []

    def train_folds(self, size: Preprocessing, min_evidence: float) -> Candidate | None:
        """Cross-validate, then train on all the shots, starting from the mean of the fold models.

        That reuses their training time (model soups: Wortsman et al., ICML 2022).
        """
        start, task = self._start, self._task
        logits = start.logits.clone()
        images = task.data.get_support_set(size).images
        states = []
        self._fold_models = []
        folds = task.create_folds(HYPERPARAMETERS.fold_count)
        for number, (held_out, support_mask) in enumerate(folds, 1):
            initial = start.model.copy_with_head(start.fit_head(support_mask))
            model = initial.copy_for_width(size.width)
            self._trainer.train(model, size, support_mask, f"Fold {number} of {len(folds)}")
            states.append(copy.deepcopy(model.state_dict()))
            self._trainer.interpolate(model, initial, size)
            self._fold_models.append((held_out, model))
            logits[held_out] = _predict(model, images[held_out], task)
            if min_evidence > 0 and task.compare(logits, start.logits) < -self._difficulty:
                return None
        if task.compare(logits, start.logits) < min_evidence:
            return None
        model = start.model.copy_for_width(size.width)
        model.load_state_dict(average_state_dicts(states or [model.state_dict()]))
        return self._train_final_model(model, size, logits, HYPERPARAMETERS.final_sample_factor)

    def train_once(self, size: Preprocessing, min_evidence: float) -> Candidate | None:
        """Train on all the shots, and take the evidence from the validation set."""
        start, task = self._start, self._task
        model = start.model.copy_for_width(size.width)
        sample_factor = HYPERPARAMETERS.validated_sample_factor
        trained = self._train_final_model(model, size, start.logits, sample_factor)

        def validate(candidate: Candidate) -> tuple[Tensor, Tensor]:
            dataset = task.data.get_validation_set(candidate.student.preprocessing)
            assert dataset is not None
            return _predict(candidate.model, dataset.images, task), dataset.targets

        evidence = compute_evidence(validate(trained)[0], *validate(start))
        return trained if evidence >= min_evidence else None

    def enlarge_input(self, trained: Candidate, sizes: Sequence[Preprocessing]) -> Candidate:
        """Move `trained` up through `sizes` while the held-out images show a gain."""
        for size in sizes:
            assert self._frames is not None
            larger = self._resize(trained, size)
            evidence = compare_trained_models(larger, trained, self._task, self._frames)
            if evidence < HYPERPARAMETERS.larger_input_evidence:
                break
            trained = larger
        return trained

    def _train_final_model(
        self, model: ImageClassifier, size: Preprocessing, logits: Tensor, sample_factor: float
    ) -> Candidate:
        self._trainer.train(model, size, self._all_shots, "Fine-tuning", sample_factor)
        self._trainer.interpolate(model, self._start.model, size)
        return self._create_candidate(model, size, logits)

    def _resize(self, trained: Candidate, size: Preprocessing) -> Candidate:
        """Train briefly at another size. The fold models are evaluated at a smaller one."""
        model = trained.model.copy_for_width(size.width)
        description = f"Fine-tuning at {size.width}x{size.height}"
        sample_factor = HYPERPARAMETERS.resize_sample_factor
        self._trainer.train(model, size, self._all_shots, description, sample_factor)
        logits = trained.logits.clone()
        if size.height < trained.student.preprocessing.height:
            images = self._task.data.get_support_set(size).images
            for held_out, fold_model in self._fold_models:
                logits[held_out] = _predict(fold_model, images[held_out], self._task)
        return self._create_candidate(model, size, logits)

    def _create_candidate(
        self, model: ImageClassifier, size: Preprocessing, logits: Tensor
    ) -> Candidate:
        student = replace(self._start.student, preprocessing=size)
        summary = self._trainer.summary
        trained = replace(self._start, student=student, model=model, summary=summary, logits=logits)
        return replace(trained, resize=functools.partial(self._resize, trained))


def _predict(model: ImageClassifier, images: Tensor, task: AdaptationTask) -> Tensor:
    with use_device(model, task.device, images) as context:
        return compute_logits(model, images, context)


def _can_validate(task: AdaptationTask) -> bool:
    """Return whether a validation set gives at least the evidence that cross-validation would."""
    dataset = task.data.get_validation_set(task.data.native_preprocessing)
    return (
        dataset is not None
        and len(dataset) >= len(task.held_out_indices)
        and bool(torch.isin(task.targets, dataset.targets).all())
        # The gradient stage runs in the folds.
        and not requests_gradient_stage(task.config)
    )


def _estimate_difficulty(is_correct: Tensor, class_count: int) -> float:
    """Return 0 if fixed features clearly halve the errors of guessing, up to 1 if they may not."""
    if not len(is_correct):
        return 0.0
    accuracy, _ = compute_wilson_interval(float(is_correct.float().mean()), len(is_correct))
    skill = adjust_for_chance(accuracy, chance_score=1 / max(class_count, 2))
    return min(max(1 - 2 * skill, 0), 1)


def _is_source_above_chance(candidate: Candidate, task: AdaptationTask) -> bool:
    student = candidate.student
    if not task.get_class_mapping(student).source_class_count:
        return False
    logits = student.network.head(task.get_features(student).final)
    accuracy = (logits.argmax(1) == task.targets[: len(logits)]).float().mean()
    return bool(accuracy > _CHANCE_MARGIN / logits.shape[1])


def _has_trainable_features(model: ImageClassifier) -> bool:
    final_prefix = f"{model.final_layer_name}."
    return any(not name.startswith(final_prefix) for name, _ in model.body.named_parameters())
