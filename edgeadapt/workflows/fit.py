"""`fit`: adapt a source model to a support set, and write a bundle. `run_fit` lists the stages."""

import json
import shutil
import time
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from edgeadapt.config import FitConfig, FitOptions
from edgeadapt.data.class_mapping import match_classes
from edgeadapt.data.fit_data import FitData
from edgeadapt.data.replay import load_replay_set
from edgeadapt.data.unlabeled import UnlabeledSummary
from edgeadapt.engine.device_selection import select_device
from edgeadapt.evaluation.latency_candidates import LatencyCandidate
from edgeadapt.methods.pseudo_labeling.embeddings import UnlabeledPool, embed_unlabeled_images
from edgeadapt.models.loading.architectures import Architecture
from edgeadapt.models.loading.factory import SourceModel
from edgeadapt.models.loading.serialization import write_bundle_network
from edgeadapt.models.loading.teacher import try_load_teacher
from edgeadapt.option_schema import accept_options
from edgeadapt.recipes.candidates import Student
from edgeadapt.recipes.pipeline import PipelineResult, create_task, run_adaptation_pipeline
from edgeadapt.workflows.fit_arguments import FitArguments, check_fit_arguments
from edgeadapt.workflows.fit_result import FitResult
from edgeadapt.workflows.latency_search import LatencyBudget, LatencyResult
from edgeadapt.workflows.model_loading import load_configured_model, use_seed
from edgeadapt.workflows.report import ReportData, write_fit_report
from edgeadapt.workflows.source_checks import check_source_model
from edgeadapt.workflows.students import (
    TeacherLoader,
    describe_size_choice,
    describe_student_choice,
    get_teacher_name,
    list_students,
    load_sized_teacher,
)
from edgeadapt_exporters.bundle.layout import REPORT_HTML_FILE, REPORT_JSON_FILE, is_bundle
from edgeadapt_exporters.bundle.transaction import replace_bundle_atomically
from edgeadapt_exporters.initial_export import write_initial_bundle
from edgeadapt_exporters.utils.filesystem import get_previous_path
from edgeadapt_runtime.errors import EdgeAdaptError
from edgeadapt_runtime.tools.frame_latency import resolve_frame_size
from edgeadapt_runtime.utils.progress import show_spinner


@dataclass(frozen=True)
class _FitInputs:
    """The validated inputs that the later stages share."""

    config: FitConfig
    device: torch.device
    source_model: SourceModel
    data: FitData
    cross_class_duplicates: list[tuple[Path, Path]]
    timed_frame_size: tuple[int, int]


@dataclass(frozen=True)
class _ExportedModel:
    """The adapted model that is in the staging directory."""

    pipeline_result: PipelineResult
    unlabeled_summary: UnlabeledSummary | None
    latency: LatencyResult | None
    latency_candidates: list[LatencyCandidate]
    student_note: str | None
    size_note: str | None
    largest_difference: float
    adapt_seconds: float


@accept_options(FitConfig)
def fit(config: FitConfig) -> FitResult:
    """Adapt a model to a few labelled images from a new camera, and write a bundle.

    The bundle appears atomically. One that is already in `out` is kept beside it, as
    `NAME.previous`.

    Returns:
        A `FitResult` with the bundle's path and the verdict on whether adapting helped.

    Raises:
        EdgeAdaptError: An option, the model or an image is invalid, or `latency` cannot be met.
    """
    return run_fit(check_fit_arguments(config))


def run_fit(
    arguments: FitArguments,
    *,
    source_model: SourceModel | None = None,
    load_teacher: TeacherLoader = try_load_teacher,
) -> FitResult:
    """Run the stages of `fit`, optionally on models that the caller has already loaded.

    Args:
        arguments: The result of `check_fit_arguments`.
        source_model: The result of `load_fit_model`, or None to load it here. It may be modified,
            so pass a copy of a model that will be reused.
        load_teacher: Returns the teacher of a given name. It is called only if one is needed.
    """
    start_time = time.perf_counter()
    config = arguments.config
    device = select_device(config.device)
    with (
        replace_bundle_atomically(
            Path(config.out), keep_previous=True, input_paths=arguments.input_paths
        ) as staging_directory,
        use_seed(config.seed),
    ):
        source_model = (source_model or load_configured_model(config)).with_crop(arguments.crop)
        source_model = source_model.with_bit_depth_of(arguments.support.image_files)
        inputs = _load_inputs(arguments, device, source_model)
        exported = _adapt_and_export(inputs, staging_directory, load_teacher)
        result = _build_result(inputs, exported, time.perf_counter() - start_time)
        _write_reports(inputs, result, exported.latency_candidates, staging_directory)
    return result


def load_fit_model(options: FitOptions) -> SourceModel:
    """Load the source model as `fit` does, for a caller that runs `run_fit` several times.

    `options.crop` is not applied, because it depends on each camera's frame size.
    """
    with use_seed(options.seed):
        return load_configured_model(options)


def _load_inputs(
    arguments: FitArguments, device: torch.device, source_model: SourceModel
) -> _FitInputs:
    """Match the classes and decode the labelled images, so that errors precede the slow stages."""
    config = arguments.config
    support = arguments.support
    class_mapping = match_classes(support, source_model.labels)
    if len(class_mapping.labels) < 2:
        raise EdgeAdaptError(f"{support.name} has one class. Add images of at least one more.")
    preprocessing = source_model.inputs.preprocessing
    timed_frame_size = resolve_frame_size(preprocessing, config.frame)
    data = FitData(
        support=support,
        class_mapping=class_mapping,
        native_preprocessing=source_model.native_preprocessing,
        seed=config.seed,
        replay_set=load_replay_set(source_model.bundle_directory, class_mapping, preprocessing),
        validation=arguments.validation,
    )
    cross_class_duplicates = data.find_cross_class_duplicates()
    data.get_validation_set(data.native_preprocessing)
    source_model = check_source_model(source_model, data, config, device)
    return _FitInputs(config, device, source_model, data, cross_class_duplicates, timed_frame_size)


def _adapt_and_export(
    inputs: _FitInputs, staging_directory: Path, load_teacher: TeacherLoader
) -> _ExportedModel:
    """Adapt and export a model, and shrink its input if it misses the latency budget."""
    start_time = time.perf_counter()
    config = inputs.config
    source_model = inputs.source_model
    teacher, teacher_skip_reason = load_sized_teacher(config, inputs.data, load_teacher)
    choices = list_students(config, source_model, inputs.data, teacher)
    architectures = {choice.student.name: choice.architecture for choice in choices}
    budget = LatencyBudget(config.latency, inputs.timed_frame_size, inputs.data)
    students = budget.select_students([choice.student for choice in choices])
    task = create_task(source_model.network, inputs.data, config, inputs.device)
    pool = None
    if config.unlabelled is not None:
        pool = embed_unlabeled_images(
            Path(config.unlabelled),
            teacher,
            source_model.network,
            task.get_features(
                Student(source_model.network, inputs.data.native_preprocessing)
            ).final,
            inputs.data,
            students[0].preprocessing,
            inputs.device,
        )
        pool.summary.teacher = get_teacher_name(config) if teacher else None
        pool.summary.teacher_skip_reason = teacher_skip_reason
        task = replace(task, frames=pool.frames)
    previous = None
    while True:
        has_source = students[0].name is None
        source = (
            students[0]
            if has_source
            else Student(source_model.network, source_model.inputs.preprocessing)
        )
        may_keep_source = has_source or config.latency is None
        adapted = run_adaptation_pipeline(
            source, students, task, may_keep_source=may_keep_source, previous=previous
        )
        adapt_seconds = time.perf_counter() - start_time
        architecture = architectures.get(adapted.student.name, source_model.architecture)
        difference = _export_model(inputs, adapted, architecture, pool, staging_directory)
        latency = budget.check_bundle(adapted.student, staging_directory)
        if latency or config.latency is None:
            break
        students = budget.select_students(students)
        previous = adapted.recipe_result
        shutil.rmtree(staging_directory)
        staging_directory.mkdir()
    return _ExportedModel(
        pipeline_result=adapted,
        unlabeled_summary=pool.summary if pool else None,
        latency=latency,
        latency_candidates=budget.list_candidates(adapted, task, source_model.name),
        student_note=describe_student_choice(config, adapted, teacher, teacher_skip_reason),
        size_note=describe_size_choice(adapted, students),
        largest_difference=difference,
        adapt_seconds=adapt_seconds,
    )


def _export_model(
    inputs: _FitInputs,
    adapted: PipelineResult,
    architecture: Architecture | None,
    pool: UnlabeledPool | None,
    staging_directory: Path,
) -> float:
    """Write the fp32 graph and the weights, and return the largest difference from PyTorch."""
    model = adapted.model
    preprocessing = adapted.student.preprocessing
    support_set = inputs.data.get_support_set(preprocessing)
    validation = None
    if validation_set := inputs.data.get_validation_set(preprocessing):
        validation = (validation_set.images.numpy(), validation_set.targets.numpy())
    with show_spinner("Folding BatchNorm and checking against PyTorch"):
        largest_difference = write_initial_bundle(
            staging_directory,
            model,
            inputs.data.class_mapping.labels,
            preprocessing,
            support_set.images.numpy(),
            support_set.targets.numpy(),
            frames=pool.get_export_frames(preprocessing) if pool else None,
            validation=validation,
        )
        write_bundle_network(staging_directory, model, architecture)
    return largest_difference


def _build_result(inputs: _FitInputs, exported: _ExportedModel, seconds: float) -> FitResult:
    bundle_directory = Path(inputs.config.out)
    source_model = inputs.source_model
    data = inputs.data
    class_mapping = data.class_mapping
    support_targets = data.get_support_set(data.native_preprocessing).targets
    has_previous = is_bundle(bundle_directory)
    return FitResult(
        bundle=bundle_directory,
        report=bundle_directory / REPORT_HTML_FILE,
        previous=get_previous_path(bundle_directory.resolve()) if has_previous else None,
        model=source_model.name,
        model_note=source_model.note,
        backbone=not source_model.labels,
        student=exported.pipeline_result.student.name,
        student_note=exported.student_note,
        method=inputs.config.method,
        labels=class_mapping.labels,
        shots={
            class_mapping.labels[index]: len(data.support.classes[name])
            for name, index in class_mapping.directory_to_index.items()
        },
        data_notes=[*data.support.notes, *(data.validation.notes if data.validation else ())],
        new_classes=class_mapping.new_classes,
        classes_without_shots=class_mapping.with_present_classes(support_targets).absent_classes,
        replayed=len(data.replay_set or ()),
        shots_in_validation=len(data.leaked_validation_paths),
        excluded_validation_images=data.leaked_validation_paths,
        cross_class_duplicates=inputs.cross_class_duplicates,
        unlabelled=exported.unlabeled_summary,
        preprocessing=exported.pipeline_result.student.preprocessing,
        size_note=exported.size_note,
        normalization=exported.pipeline_result.model.normalization,
        assumed=source_model.inputs.assumed_options,
        input_note=source_model.inputs.describe_inferred_options(),
        adaptation=exported.pipeline_result.adaptation,
        verdict=exported.pipeline_result.verdict,
        error_analysis=exported.pipeline_result.error_analysis,
        latency=exported.latency,
        device=exported.pipeline_result.device_description,
        largest_difference=exported.largest_difference,
        adapt_seconds=exported.adapt_seconds,
        seconds=seconds,
    )


def _write_reports(
    inputs: _FitInputs,
    result: FitResult,
    latency_candidates: list[LatencyCandidate],
    staging_directory: Path,
) -> None:
    result_json = json.dumps(result.to_json(), indent=2)
    (staging_directory / REPORT_JSON_FILE).write_text(result_json, encoding="utf-8")
    report_data = ReportData(
        model=result.model,
        student=result.student,
        is_backbone=result.backbone,
        is_adapted=not result.adaptation.is_unchanged,
        method=result.method,
        labels=result.labels,
        shot_counts=result.shots,
        replayed_count=result.replayed,
        new_classes=result.new_classes,
        unlabeled_count=result.adaptation.frames,
        verdict=result.verdict,
        error_analysis=result.error_analysis,
        preprocessing=result.preprocessing,
        timed_frame_size=inputs.timed_frame_size,
        latency_candidates=latency_candidates,
        latency_budget=inputs.config.latency,
        support=inputs.data.support,
    )
    write_fit_report(
        staging_directory,
        report_data,
        embed_images=inputs.config.report_pictures,
        # Compiling for the other backends would slow every fit. `export` times them all.
        backend="auto" if result.latency else "cpu",
    )
