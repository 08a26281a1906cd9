"""The adaptation pipeline of `fit`, as named stages.

1. `create_task` groups the support set into scenes.
2. `run_auto_recipe` or `run_lccs_recipe` adapts a model.
3. `_check_adapted_model` rejects a degenerate one.
4. `compare_with_source` evaluates it on held-out images.
5. The source model is kept if it is significantly better. Otherwise the scores are calibrated.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from edgeadapt.config import AdaptationConfig
from edgeadapt.data.dataset import ImageDataset
from edgeadapt.data.fit_data import FitData
from edgeadapt.data.scenes import group_scenes
from edgeadapt.engine.device import use_device
from edgeadapt.engine.inference import compute_logits, extract_features
from edgeadapt.engine.tapped_features import extract_tapped_features
from edgeadapt.evaluation.error_analysis import (
    ErrorAnalysis,
    LabelIssue,
    analyze_errors,
    find_label_issues,
)
from edgeadapt.evaluation.verdict import (
    PairedPredictions,
    Verdict,
    compute_source_kept_verdict,
    compute_verdict,
    create_unknown_verdict,
    is_significantly_better,
)
from edgeadapt.methods.calibration import fit_logit_scale
from edgeadapt.methods.centroids import compute_leave_group_out_logits
from edgeadapt.methods.new_classes import check_new_classes
from edgeadapt.models.classifier import ImageClassifier
from edgeadapt.models.heads import scale_logits
from edgeadapt.recipes.auto import run_auto_recipe
from edgeadapt.recipes.candidates import AdaptationTask, Candidate, RecipeResult, Student
from edgeadapt.recipes.lccs import AdaptationSummary, check_head_option, run_lccs_recipe
from edgeadapt_runtime.errors import EdgeAdaptError, format_option
from edgeadapt_runtime.utils.logging import logger

_SANITY_CHECK_SAMPLE_COUNT = 24
# The width in log space of the prior on the logit scale, which is centered on 1.
_CALIBRATION_LOG_STD = 0.35
# The teacher is suggested as the student from this held-out gain and this evidence for it.
_MIN_TEACHER_GAIN = 0.05
_MIN_TEACHER_EVIDENCE = 1.0


@dataclass(frozen=True)
class PipelineResult:
    """The output of `run_adaptation_pipeline`.

    Attributes:
        student: The network that `model` comes from.
        model: The adapted model on the CPU, or a copy of the source if that was better.
        adaptation: What was done to it.
        verdict: The comparison with the source. None for `lccs` without a validation set.
        error_analysis: Per-class results, and probable label errors.
        device_description: The device and precision, such as "cpu in float32".
        teacher_gain: The balanced accuracy that the ensemble with the teacher adds on held-out
            shots, if that is large and clear; otherwise None.
        recipe_result: The candidates, before calibration and the comparison with the source.
    """

    student: Student
    model: ImageClassifier
    adaptation: AdaptationSummary
    verdict: Verdict | None
    error_analysis: ErrorAnalysis
    device_description: str
    teacher_gain: float | None
    recipe_result: RecipeResult


def create_task(
    source_model: ImageClassifier,
    fit_data: FitData,
    config: AdaptationConfig,
    device: torch.device,
) -> AdaptationTask:
    """Group the support set into scenes by the source model's embeddings. The task has no frames.

    Raises:
        EdgeAdaptError: A new class cannot be told apart from a class that has no shots.
    """
    support_set = fit_data.get_support_set(fit_data.native_preprocessing)
    mapping = fit_data.class_mapping.with_present_classes(support_set.targets)
    check_head_option(config, mapping)
    anchor_features = None
    embeddings = None
    needs_class_check = bool(mapping.new_classes and mapping.absent_classes)
    # `lccs` does not cross-validate, so it normally saves the forward pass.
    if config.method == "auto" or needs_class_check:
        images = support_set.images
        with use_device(source_model, device, images) as context:
            features = extract_tapped_features(source_model, images, len(mapping.labels), context)
        if needs_class_check:
            logits = source_model.head(features.final)
            check_new_classes(logits, features.final, support_set.targets, mapping)
        anchor_features = features[fit_data.anchors]
        # A tap's features show the scene.
        embeddings = features.tapped if features.tap else features.final
    generator = torch.Generator().manual_seed(config.seed)
    scene_ids = group_scenes(support_set, embeddings)
    return AdaptationTask(
        fit_data, source_model, anchor_features, scene_ids, None, config, device, generator
    )


def run_adaptation_pipeline(
    source: Student,
    students: Sequence[Student],
    task: AdaptationTask,
    *,
    may_keep_source: bool = True,
    previous: RecipeResult | None = None,
) -> PipelineResult:
    """Adapt a copy of one of `students`, evaluate it, and calibrate or discard it.

    Args:
        source: The model to compare with, and the input size at which it would be kept.
        students: The networks that may be shipped, in order of preference. `lccs` takes the first.
        task: The data and options.
        may_keep_source: Whether `source` may be shipped although it is not among `students`.
        previous: An earlier run with larger inputs, whose trained network is reused if possible.

    Returns:
        The model to export, with its evaluation.

    Raises:
        EdgeAdaptError: Training diverged, or the adapted model is degenerate.
    """
    data = task.data
    labels = data.class_mapping.labels
    is_auto = task.config.method == "auto"
    try:
        recipe_result = _adapt(students, task, previous)
    except torch.linalg.LinAlgError as error:  # A NaN first surfaces in the linear solvers.
        raise _create_degenerate_model_error("outputs NaN") from error
    candidate = recipe_result.best
    student, summary = candidate.student, candidate.summary
    model = candidate.model.copy_with_head(copy.deepcopy(candidate.model.head))
    is_unchanged = summary == AdaptationSummary(
        "source", None, summary.vectors, summary.batchnorm_layers
    )
    support_set = data.get_support_set(student.preprocessing)
    logits = candidate.logits[task.held_out_indices if is_auto else slice(0)]
    with use_device(model, task.device, support_set.images) as context:
        samples = support_set[:_SANITY_CHECK_SAMPLE_COUNT]
        sample_logits = compute_logits(model, samples.images, context)
        # A head that has stayed near the source's repeats its errors, which is no fault of the fit.
        follows_source = is_auto and summary.strength < 1 and not summary.augmented_samples
        _check_adapted_model(sample_logits, None if follows_source else samples, source, task)
        if validation_set := data.get_validation_set(student.preprocessing):
            logits = compute_logits(model, validation_set.images, context)

    verdict = create_unknown_verdict(labels) if is_auto else None
    predictions = None
    if len(logits):
        predictions = compare_with_source(source.network, logits.argmax(1), task)
        verdict = compute_verdict(predictions, labels)
        # The source cannot predict a new class, so it is no fallback when there is one.
        can_keep_source = may_keep_source and not data.class_mapping.new_classes
        kept = _predict_with_kept_source(source, predictions, task) if can_keep_source else None
        if kept is not None:
            student = source
            model = source.network.copy_for_width(source.preprocessing.width)
            summary = AdaptationSummary("source", None, summary.vectors, summary.batchnorm_layers)
            verdict = compute_source_kept_verdict(predictions, kept, labels)
            predictions = replace(predictions, after=kept)
        elif not is_unchanged:
            scale = fit_logit_scale(logits, predictions.targets, 1, _CALIBRATION_LOG_STD)
            scale_logits(model.head, scale)

    label_issues = _find_support_label_issues(candidate.logits, task)
    analysis = analyze_errors(predictions, labels, task.targets, task.scene_ids, label_issues)
    teacher_gain = _estimate_teacher_gain(recipe_result.ensemble_logits, candidate, task)
    return PipelineResult(
        student, model, summary, verdict, analysis, str(context), teacher_gain, recipe_result
    )


def _check_adapted_model(
    logits: Tensor, samples: ImageDataset | None, source: Student, task: AdaptationTask
) -> None:
    """Reject a degenerate model, given its logits of the first support images.

    Raises:
        EdgeAdaptError: The model outputs NaN. Or it predicts one class for all of `samples`,
            and either ignores the image or has a source that does not predict the same.
    """
    if not logits.isfinite().all():
        raise _create_degenerate_model_error("outputs NaN")
    predictions = logits.argmax(1)
    if samples is None or len(predictions.unique()) > 1 or len(samples.targets.unique()) < 2:
        return
    mapping = task.data.class_mapping
    symptom = f"predicts {mapping.labels[predictions[0]]!r} for shots of every class"
    source_logits = source.network.head(task.get_features(source).final[: len(logits)])
    is_inherited = mapping.source_class_count and source_logits.argmax(1).equal(predictions)
    if not is_inherited or logits.allclose(logits[:1]):
        raise _create_degenerate_model_error(symptom)
    logger.warning("Adapting did not help: like its source, the model %s.", symptom)


def compare_with_source(
    source_model: ImageClassifier, predictions: Tensor, task: AdaptationTask
) -> PairedPredictions:
    """Pair the adapted model's held-out predictions with the source's at its native size."""
    data = task.data
    source = Student(source_model, data.native_preprocessing)
    dataset = _get_held_out_set(source, task)
    has_validation = data.validation is not None
    return PairedPredictions(
        basis="validation" if has_validation else "cross-validation",
        targets=dataset.targets,
        group_ids=group_scenes(dataset)
        if has_validation
        else task.scene_ids[task.held_out_indices],
        before=_predict_with_source(source, task),
        after=predictions,
        source_class_count=data.class_mapping.source_class_count,
        source_may_be_misfed=data.source_may_be_misfed
        and data.class_mapping.source_class_count > 0,
    )


def _adapt(
    students: Sequence[Student], task: AdaptationTask, previous: RecipeResult | None
) -> RecipeResult:
    if task.config.method == "lccs":
        return RecipeResult(_run_lccs(students[0], task))
    if previous and (resize := previous.best.resize):
        sizes = {student.name: student.preprocessing for student in students}
        size = sizes.get(previous.best.student.name)
        if size and previous.best.can_resize(size):
            return replace(previous, best=resize(size))
    return run_auto_recipe(students, task)


def _run_lccs(student: Student, task: AdaptationTask) -> Candidate:
    """Run the published method. Its logits are those of centroids, and only find label errors."""
    model = student.network.copy_for_width(student.preprocessing.width)
    support_set = task.data.get_support_set(student.preprocessing)
    mapping = task.get_class_mapping(student)
    anchors = support_set[task.data.anchors]
    with use_device(model, task.device, support_set.images) as context:
        summary = run_lccs_recipe(model, support_set, mapping, task.config, context)
        features = extract_features(model, anchors.images, context).cpu()
    classes, targets = anchors.targets.unique(return_inverse=True)
    logits = torch.full((len(anchors), len(mapping.labels)), -torch.inf)
    logits[:, classes] = compute_leave_group_out_logits(
        features, targets, torch.arange(len(anchors))
    )
    return Candidate(student, model, summary, logits, lambda _: model.head)


def _get_held_out_set(student: Student, task: AdaptationTask) -> ImageDataset:
    """Return the validation set if there is one, and otherwise the cross-validated shots."""
    validation_set = task.data.get_validation_set(student.preprocessing)
    return validation_set or task.data.get_support_set(student.preprocessing)[task.held_out_indices]


def _predict_with_source(source: Student, task: AdaptationTask) -> Tensor:
    """Return the held-out class indices. A backbone gets the invalid index `class_count`."""
    images = _get_held_out_set(source, task).images
    mapping = task.data.class_mapping
    if not mapping.source_class_count:
        return torch.full((len(images),), len(mapping.labels))
    if task.data.validation is None:
        return source.network.head(task.get_features(source).final[task.held_out_indices]).argmax(1)
    with use_device(source.network, task.device, images) as context:
        return compute_logits(source.network, images, context).argmax(1)


def _predict_with_kept_source(
    source: Student, predictions: PairedPredictions, task: AdaptationTask
) -> Tensor | None:
    """Return the source's predictions at its exported size, if they are significantly better."""
    if not is_significantly_better(predictions, predictions.before, predictions.after):
        return None
    kept = predictions.before if task.is_source(source) else _predict_with_source(source, task)
    return kept if is_significantly_better(predictions, kept, predictions.after) else None


def _find_support_label_issues(logits: Tensor, task: AdaptationTask) -> list[LabelIssue]:
    """Return the probable label errors among the anchors that have these held-out logits."""
    data = task.data
    indices = task.held_out_indices
    samples = data.get_support_set(data.native_preprocessing)[indices].samples
    files = [sample.get_name(data.support.root) for sample in samples if sample]
    probabilities = logits[indices].softmax(1)
    return find_label_issues(probabilities, task.targets[indices], files, data.class_mapping.labels)


def _estimate_teacher_gain(
    ensemble_logits: Tensor | None, candidate: Candidate, task: AdaptationTask
) -> float | None:
    if (
        ensemble_logits is None
        or task.compare(ensemble_logits, candidate.logits) < _MIN_TEACHER_EVIDENCE
    ):
        return None
    gain = task.compute_accuracy(ensemble_logits) - task.compute_accuracy(candidate.logits)
    return gain if gain >= _MIN_TEACHER_GAIN else None


def _create_degenerate_model_error(symptom: str) -> EdgeAdaptError:
    return EdgeAdaptError(
        f"The adapted model {symptom}, so it was discarded. Check that the shots show their "
        f"classes and are not blank, and that {format_option('mean')} and {format_option('std')} "
        f"match the model. If you set {format_option('method', 'lccs')} or "
        f"{format_option('head')}, try the defaults."
    )
