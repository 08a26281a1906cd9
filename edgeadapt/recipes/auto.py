"""The `auto` recipe: start from the source, and move only as far as held-out shots support.

Each stage proposes a candidate that is further from the source than the last. It replaces the best
one so far only with enough evidence, which is measured in standard errors.
"""

import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from edgeadapt.config import AdaptationConfig
from edgeadapt.engine.device import use_device
from edgeadapt.engine.tapped_features import extract_tapped_features
from edgeadapt.methods.batchnorm_statistics import get_batchnorm_input_sizes
from edgeadapt.methods.pseudo_labeling.training_set import PSEUDO_LABEL_FOLD_COUNT
from edgeadapt.recipes.candidates import AdaptationTask, Candidate, RecipeResult, Student
from edgeadapt.recipes.cross_validated_training import compare_trained_models, train_network
from edgeadapt.recipes.frame_head import fit_head_on_frames
from edgeadapt.recipes.head_search import HeadSearch
from edgeadapt.recipes.lccs import AdaptationSummary, adapt_batchnorm_statistics


@dataclass(frozen=True)
class AutoHyperparameters:
    """The evidence that each stage needs, chosen on the `train` splits of docs/benchmarks.md.

    Attributes:
        lccs_evidence: For the shots' BatchNorm statistics, which harm most real cameras.
        soft_max_mix: Limit on their weight, which the shots' own loss overestimates.
        finetuning_evidence: For fine-tuning on the shots alone.
        above_chance_evidence: For the pseudo-labeler against guessing.
        pseudo_label_evidence: For it against the fit without frames. It is
            negative, because frames usually help and a few shots seldom prove it.
        self_training_evidence: For the network that then trains on the pseudo-labels.
        student_evidence: For another architecture.
    """

    lccs_evidence: float = 0.75
    soft_max_mix: float = 0.4
    finetuning_evidence: float = 1.0
    above_chance_evidence: float = 0.5
    pseudo_label_evidence: float = -0.75
    self_training_evidence: float = -1.0
    student_evidence: float = 1.0


HYPERPARAMETERS = AutoHyperparameters()


def run_auto_recipe(students: Sequence[Student], task: AdaptationTask) -> RecipeResult:
    """Adapt the most promising of `students`, which are in order of preference."""
    if len(task.targets.unique()) < 2 and not task.data.class_mapping.new_classes:
        return RecipeResult(_fit_closed_form(students[0], task, keep_source=True))
    # The teacher's features are the best bet, so any other student must prove that it is better.
    ordered = sorted(students, key=lambda student: not student.teacher_feature_count)
    starts = [_fit_closed_form(student, task) for student in ordered]
    select_student = functools.partial(task.select, min_evidence=HYPERPARAMETERS.student_evidence)
    best = functools.reduce(select_student, starts)
    ensemble_logits = _cross_validate_pseudo_labeler(task)
    uses_frames = ensemble_logits is not None and _is_reliable(ensemble_logits, best, task)
    if best.student.teacher_feature_count:
        if uses_frames and task.config.head != "centroid":
            best = fit_head_on_frames(best, task)
        return RecipeResult(best, starts)
    if uses_frames and (trained := _self_train(starts, best, task)):
        return RecipeResult(trained[0], [*starts, *trained], ensemble_logits)
    best = train_network(best, task, None, HYPERPARAMETERS.finetuning_evidence) or best
    return RecipeResult(best, starts, ensemble_logits)


def _self_train(
    starts: Sequence[Candidate], best: Candidate, task: AdaptationTask
) -> list[Candidate]:
    """Train every student, since fixed features say little about what a network can learn.

    Returns:
        The trained students that are not behind `best`, with the most accurate one first.
    """
    assert task.frames is not None
    starts = [start for start in starts if not start.student.teacher_feature_count]
    has_choice = len(starts) > 1 or bool(starts[0].student.smaller_sizes)
    frames = task.frames.hold_out() if has_choice else task.frames
    min_evidence = HYPERPARAMETERS.self_training_evidence
    accepted: list[Candidate] = []
    for start in starts:
        trained = train_network(start, task, frames, min_evidence)
        if trained is None or task.compare(trained.logits, best.logits) < min_evidence:
            continue
        is_best = not accepted or compare_trained_models(trained, accepted[0], task, frames) > 0
        accepted.insert(0 if is_best else len(accepted), trained)
    return accepted


def _fit_closed_form(
    student: Student, task: AdaptationTask, keep_source: bool = False
) -> Candidate:
    """Fit a head with the network's own BatchNorm statistics, and another after LCCS."""
    mapping = task.get_class_mapping(student)
    support_set = task.data.get_support_set(student.preprocessing)
    features = task.get_features(student)
    model = student.network.copy_for_width(student.preprocessing.width)
    with use_device(model, task.device, support_set.images) as context:
        sample_image = support_set.images[0].to(context.device)
        layer_count = len(get_batchnorm_input_sizes(model, sample_image))
        summary = AdaptationSummary("source", None, task.config.vectors or 1, layer_count)
        search = HeadSearch(student, model, features, summary, task, context)
        if keep_source:
            return search.keep_source_head()
        best = search.fit_best_head()
    if student.teacher_feature_count:
        return best
    model = copy.deepcopy(model)
    with use_device(model, task.device, support_set.images) as context:
        # The gradient stage would fit the held-out images too, so only fine-tuning runs it.
        config = AdaptationConfig.select_from(task.config, epochs=0, vectors=summary.vectors)
        summary = adapt_batchnorm_statistics(
            model,
            support_set,
            mapping,
            config,
            context,
            task.generator,
            soft_max_mix=HYPERPARAMETERS.soft_max_mix,
        )
        if not summary.mix:
            return best
        images = support_set.images[task.data.anchors]
        features = extract_tapped_features(model, images, len(mapping.labels), context)
        challenger = HeadSearch(student, model, features, summary, task, context).fit_best_head()
    return task.select(best, challenger, HYPERPARAMETERS.lccs_evidence)


def _cross_validate_pseudo_labeler(task: AdaptationTask) -> Tensor | None:
    if task.frames is None:
        return None
    logits = torch.zeros(len(task.group_ids), len(task.data.class_mapping.labels))
    for indices, support_mask in task.create_folds(PSEUDO_LABEL_FOLD_COUNT):
        logits[indices] = task.frames.predict(support_mask)[0][indices]
    return logits


def _is_reliable(ensemble_logits: Tensor, incumbent: Candidate, task: AdaptationTask) -> bool:
    """Return whether the pseudo-labeler beats guessing, and is not behind the fit without it."""
    if not len(task.held_out_indices):
        return True
    uniform_logits = torch.zeros_like(ensemble_logits)
    return (
        task.compare(ensemble_logits, uniform_logits) >= HYPERPARAMETERS.above_chance_evidence
        and task.compare(ensemble_logits, incumbent.logits) >= HYPERPARAMETERS.pseudo_label_evidence
    )
