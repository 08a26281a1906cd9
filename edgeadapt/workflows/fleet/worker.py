"""The Ray tasks: run `fit` and `export` for one camera, with the models cached per process.

The orchestrator imports this module to submit the tasks, so torch is imported inside them.
"""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from edgeadapt.config import FitConfig, FitOptions
from edgeadapt.workflows.fleet.file_transfer import (
    FileContents,
    list_files,
    read_files,
    write_files,
)
from edgeadapt.workflows.fleet.job_config import JobConfig
from edgeadapt.workflows.fleet.results import CameraResult
from edgeadapt_exporters.utils.temporary_directory import create_temporary_directory
from edgeadapt_runtime.backends.base import THREADS_ENVIRONMENT_VARIABLE
from edgeadapt_runtime.errors import EdgeAdaptError, use_cli_option_names
from edgeadapt_runtime.utils.text import format_list
from edgeadapt_runtime.workspace import SUPPORT_SPLIT, UNLABELED_DIRECTORY, VALIDATION_SPLIT

if TYPE_CHECKING:
    from edgeadapt.models.loading.factory import SourceModel
    from edgeadapt.models.loading.teacher import TeacherLoadResult
    from edgeadapt.workflows.fit_result import FitResult

# A camera with a lower balanced accuracy gets a warning.
LOW_ACCURACY_THRESHOLD = 0.8


@dataclass(frozen=True)
class CameraJob:
    """The input for one camera.

    Attributes:
        name: The camera's name.
        subdirectory_names: Its subdirectories that contain input images.
        images: Its absolute directory if the worker can read it, and otherwise its files.
    """

    name: str
    subdirectory_names: set[str]
    images: Path | FileContents


class ModelCache:
    """The source model and the teacher of one `JobConfig`, each loaded on first use.

    Every caller gets a deep copy, so that adapting one camera cannot affect the next.

    Attributes:
        key: The key of the `JobConfig`.
        fit_options: Its options, with paths that are valid on this node.
    """

    def __init__(self, job_config: JobConfig) -> None:
        self.key = job_config.key
        self.fit_options = job_config.fit_options
        self._exit_stack = contextlib.ExitStack()
        self._source_model: SourceModel | None = None
        self._teachers: dict[str, TeacherLoadResult] = {}
        if job_config.model_file_contents:
            directory = self._exit_stack.enter_context(create_temporary_directory())
            self.fit_options = job_config.extract_model_files(directory)

    def get_source_model(self) -> SourceModel:
        """Return a copy of the source model."""
        from edgeadapt.workflows.fit import load_fit_model

        if self._source_model is None:
            self._source_model = load_fit_model(self.fit_options)
        return self._source_model.copy()

    def get_teacher(self, name: str) -> TeacherLoadResult:
        """Return a copy of the result of `try_load_teacher(name)`."""
        from edgeadapt.models.loading.teacher import try_load_teacher

        if name not in self._teachers:
            self._teachers[name] = try_load_teacher(name)
        return self._teachers[name].copy()

    def close(self) -> None:
        """Delete the extracted model files."""
        self._exit_stack.close()


# Ray reuses a worker process for many tasks, so this outlives a task.
_model_cache: ModelCache | None = None


def check_model(job_config: JobConfig, thread_count: int) -> str | None:
    """Load the model, and return the message of an error that would fail every camera, if any."""
    from edgeadapt.engine.device_selection import select_device

    model_cache = _prepare_process(job_config, thread_count)
    try:
        with use_cli_option_names(job_config.use_cli_option_names):
            select_device(model_cache.fit_options.device)
            model_cache.get_source_model()
    except EdgeAdaptError as error:
        return str(error)
    return None


def adapt_camera(
    job: CameraJob, job_config: JobConfig, thread_count: int
) -> tuple[CameraResult, FileContents]:
    """Run `fit` and `export` for one camera, in a temporary directory.

    Args:
        job: The camera's images.
        job_config: The model and the options.
        thread_count: The number of CPU threads to use.

    Returns:
        The result and the files of the bundle. An `EdgeAdaptError` or `OSError` gives a failed
        result and no files.
    """
    from edgeadapt.workflows.fit import run_fit
    from edgeadapt.workflows.fit_arguments import check_fit_arguments
    from edgeadapt_exporters.pipeline import export

    model_cache = _prepare_process(job_config, thread_count)
    start_time = time.perf_counter()
    with create_temporary_directory() as temporary_directory:
        # The input paths are relative, so that messages name CAMERA/shots/... as the user knows it.
        input_directory = temporary_directory / "in"
        input_directory.mkdir()
        working_directory = job.images.parent if isinstance(job.images, Path) else input_directory
        bundle_directory = temporary_directory / "out" / job.name
        try:
            with (
                use_cli_option_names(job_config.use_cli_option_names),
                contextlib.chdir(working_directory),
            ):
                if not isinstance(job.images, Path):
                    write_files(job.images, Path(job.name))
                config = _create_fit_config(job, model_cache.fit_options, bundle_directory)
                fit_result = run_fit(
                    check_fit_arguments(config),
                    source_model=model_cache.get_source_model(),
                    load_teacher=model_cache.get_teacher,
                )
                variants = list(export(bundle_directory, **job_config.export_keywords).variants)
                seconds = time.perf_counter() - start_time
                result = _create_camera_result(job.name, fit_result, variants, seconds)
                return result, read_files(list_files(bundle_directory))
        except (EdgeAdaptError, OSError) as error:
            return CameraResult.from_error(job.name, error), {}


def _prepare_process(job_config: JobConfig, thread_count: int) -> ModelCache:
    """Set this process's thread count, and return its cache for `job_config`."""
    global _model_cache
    import torch

    torch.set_num_threads(thread_count)
    os.environ[THREADS_ENVIRONMENT_VARIABLE] = str(thread_count)
    if _model_cache is not None and _model_cache.key != job_config.key:
        _model_cache.close()
        _model_cache = None
    if _model_cache is None:
        _model_cache = ModelCache(job_config)
    return _model_cache


def _create_fit_config(job: CameraJob, options: FitOptions, bundle_directory: Path) -> FitConfig:
    directories = {name: Path(job.name, name) for name in job.subdirectory_names}
    unlabeled_directory = directories.get(UNLABELED_DIRECTORY)
    return FitConfig.select_from(
        options,
        support=directories[SUPPORT_SPLIT.labeled],
        out=bundle_directory,
        unlabelled=unlabeled_directory,
        validation=directories.get(VALIDATION_SPLIT.labeled),
        # `fit` rejects a teacher that nothing would use.
        teacher=options.teacher if unlabeled_directory or options.student else None,
    )


def _create_camera_result(
    name: str, fit_result: FitResult, variants: list[str], seconds: float
) -> CameraResult:
    shot_count = sum(fit_result.shots.values())
    result = CameraResult(name, "done", shots=shot_count, variants=variants, seconds=seconds)
    if verdict := fit_result.verdict:
        result = replace(
            result,
            outcome=verdict.outcome,
            before=verdict.before,
            after=verdict.after,
            low=verdict.low,
            high=verdict.high,
        )
    return replace(result, warnings=_list_warnings(result, fit_result))


def _list_warnings(result: CameraResult, fit_result: FitResult) -> list[str]:
    warnings = []
    if result.is_degraded:
        warnings.append("adaptation reduced accuracy")
    if result.after is not None and result.after < LOW_ACCURACY_THRESHOLD:
        warnings.append(f"balanced accuracy is only {result.after:.0%}")
    if fit_result.verdict and fit_result.verdict.recommendation == "label more":
        warnings.append("too few shots to evaluate")
    if fit_result.input_note:
        warnings.append("input normalization inferred from the shots")
    if fit_result.classes_without_shots:
        warnings.append(f"no shots of {format_list(fit_result.classes_without_shots, 3)}")
    if fit_result.new_classes and not fit_result.backbone:
        warnings.append(
            f"classes not in the source model: {format_list(fit_result.new_classes, 3)}"
        )
    if fit_result.error_analysis.label_issues or fit_result.cross_class_duplicates:
        warnings.append("some shots may be mislabelled")
    if fit_result.shots_in_validation:
        warnings.append("some validation images duplicate shots")
    if fit_result.unlabelled and fit_result.unlabelled.unreadable:
        warnings.append("some frames could not be read")
    if fit_result.unlabelled and fit_result.unlabelled.teacher_skip_reason:
        warnings.append("continued without a teacher")
    return warnings
