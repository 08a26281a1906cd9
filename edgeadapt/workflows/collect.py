"""The `collect` workflow: sample a pool of frames, and select those to label."""

import contextlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from edgeadapt.active_learning.embeddings import EmbeddingModels
from edgeadapt.active_learning.frame_sampler import POOL_SIZE, sample_frames
from edgeadapt.active_learning.labeling_queue import queue_frames_for_labeling
from edgeadapt.config import DEFAULT_TEACHER, CollectConfig, InputOptions
from edgeadapt.data.class_names import format_class_names
from edgeadapt.data.frame_sources import open_frame_source
from edgeadapt.models.loading.model_spec import parse_model_spec
from edgeadapt.option_schema import accept_options
from edgeadapt_exporters.utils.filesystem import check_output_outside_input
from edgeadapt_runtime.errors import EdgeAdaptError, InvalidOptionError, format_flag, format_option
from edgeadapt_runtime.image.regions import Regions, resolve_regions
from edgeadapt_runtime.workspace import SUPPORT_SPLIT, UNLABELED_DIRECTORY, Workspace

MAX_DURATION_SECONDS = 366 * 86400
_SECONDS_PER_UNIT = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
# Validation frames come from at most a fifth of the source, so each needs over five frames.
_SOURCE_FRAMES_PER_VALIDATION_FRAME = 6


@dataclass(frozen=True)
class CollectResult:
    """The result of `collect`. With regions, each crop counts as one image.

    Attributes:
        out: The workspace directory.
        to_label: The images that this run moved to `to-label/`, in order of selection.
        kept: The number of images that this run added to the pool, before the selection.
        duplicates: The number of near-duplicates that this run dropped.
        unlabelled: The number of images in `unlabelled/`, including those of earlier runs.
        validation: The number of images that this run added to `validation-to-label/`.
        validation_requested: The value of the `validation` option.
        interrupted: Whether Ctrl-C stopped the reading.
        read_errors: A message for each file or frame that could not be read.
        teacher_skip_reason: Why the teacher was unavailable, or None if it was used or disabled.
    """

    out: Path
    to_label: list[Path]
    kept: int
    duplicates: int
    unlabelled: int
    validation: int
    validation_requested: int
    interrupted: bool
    read_errors: list[str]
    teacher_skip_reason: str | None


@accept_options(CollectConfig)
def collect(config: CollectConfig) -> CollectResult:
    """Sample frames from a camera, a video or a directory, and select the ones to label.

    About 600 distinct frames, spread over the source, are written to `out/unlabelled/`. The `count`
    frames that best represent them are then moved to `out/to-label/`, for `label`. Ctrl-C stops
    the reading and selects among the frames so far. A later call with the same `out` adds to it,
    and no image is overwritten or deleted.

    `model` is loaded as `fit` loads it, except that a bundle runs with its own preprocessing. The
    model, its weights and classes, and the input options (`size`, `resize`, `color`, `mean` and
    `std`) are stored in the workspace, and become part of the `fit` command that `label` returns.

    Returns:
        A `CollectResult` with the paths of the selected frames and the image counts.

    Raises:
        EdgeAdaptError: An option is invalid or conflicts with an earlier run into `out`, a model
            cannot be loaded, or the source has no readable frame.

    Example:
        >>> result = edgeadapt.collect("day.mp4", "camera", model="my-model", validation=20)
        >>> len(result.to_label)
        35
    """
    source = config.source if isinstance(config.source, int) else os.fspath(config.source)
    start = _parse_time("start", config.start, allow_zero=True) or 0
    duration = _parse_time("duration", config.duration)
    workspace = Workspace(Path(config.out))
    regions = _resolve_workspace_regions(workspace, resolve_regions(config.regions))
    if (source_path := Path(str(source))).is_dir():
        check_output_outside_input("out", workspace.root, source_path)
    pool_size = max(POOL_SIZE, 2 * config.count)
    min_frame_count = max(config.count, _SOURCE_FRAMES_PER_VALIDATION_FRAME * config.validation)
    with contextlib.ExitStack() as exit_stack, torch.no_grad():
        # The models are loaded first, so that an invalid name fails before a long recording.
        models = EmbeddingModels(
            model=None if config.model is None else os.fspath(config.model),
            weights=None if config.weights is None else Path(config.weights),
            classes=config.classes,
            input_options=InputOptions.select_from(config),
            teacher=os.fspath(config.teacher or DEFAULT_TEACHER),
            device=config.device,
            exit_stack=exit_stack,
        )
        with open_frame_source(
            source, duration, min_frame_count, config.ca_file, start
        ) as frame_source:
            if config.validation and frame_source.end_timestamp is None:
                raise EdgeAdaptError(
                    f"{format_option('validation')} is spread over the whole run, but this source "
                    f"has no known end. Set {format_option('duration')}."
                )
            workspace.root.mkdir(parents=True, exist_ok=True)
            sampling = sample_frames(
                frame_source,
                workspace,
                regions,
                pool_size=pool_size,
                validation_count=config.validation,
                seed=config.seed,
            )
        queued_paths = queue_frames_for_labeling(
            workspace,
            models,
            count=config.count,
            pool_size=pool_size,
            seed=config.seed,
            read_errors=sampling.read_errors,
        )
    _record_model(workspace, config, models.labels)
    return CollectResult(
        out=workspace.root,
        to_label=queued_paths,
        kept=sampling.kept_count,
        duplicates=sampling.duplicate_count,
        unlabelled=len(workspace.list_images(UNLABELED_DIRECTORY)),
        validation=sampling.validation_count,
        validation_requested=config.validation,
        interrupted=sampling.interrupted,
        read_errors=sampling.read_errors,
        teacher_skip_reason=models.teacher_skip_reason,
    )


def _parse_time(name: str, value: float | str | None, *, allow_zero: bool = False) -> float | None:
    """Convert option `name`, a number of seconds or a number followed by a unit, to seconds."""
    if value is None:
        return None
    match = re.fullmatch(r"(\d+\.?\d*) ?([a-z]*)", str(value).strip().lower())
    if match and match[2] in _SECONDS_PER_UNIT:
        seconds = float(match[1]) * _SECONDS_PER_UNIT[match[2]]
        if (seconds or allow_zero) and seconds <= MAX_DURATION_SECONDS:
            return seconds
    raise InvalidOptionError(
        name, value, "must be a time such as 90, 90s, 10m or 2h, of at most a year"
    )


def _resolve_workspace_regions(workspace: Workspace, requested: Regions | None) -> Regions | None:
    """Return the requested regions, or else those of the previous run.

    A workspace must not mix full frames with crops.
    """
    stored_regions = workspace.read_state().regions
    if requested is None:
        return Regions.from_json(stored_regions) if stored_regions else None
    if not stored_regions and workspace.list_images(UNLABELED_DIRECTORY, *SUPPORT_SPLIT):
        raise EdgeAdaptError(
            f"{workspace.root} contains full frames. For {format_option('regions')}, use a new "
            f"{format_option('out')}."
        )
    return requested


def _record_model(workspace: Workspace, config: CollectConfig, labels: list[str]) -> None:
    """Store the model's classes for the labeling page, and its options for the `fit` command.

    A model replaces all the stored options, since they described another model. Input options
    without a model override only the stored options of the same name.
    """
    values_by_flag = _format_model_options(config)
    if not values_by_flag:
        return
    with workspace.edit_state() as state:
        if config.model:
            state.model_class_names = labels
        else:
            stored_flags = state.model_arguments[::2]
            stored_values = state.model_arguments[1::2]
            values_by_flag = dict(zip(stored_flags, stored_values, strict=False)) | values_by_flag
        state.model_arguments = [argument for pair in values_by_flag.items() for argument in pair]
        state.class_names = list(dict.fromkeys([*state.class_names, *labels]))


def _format_model_options(config: CollectConfig) -> dict[str, str]:
    """Return the model and input options that are set, as command-line values by flag.

    Paths are made absolute, so that the `fit` command runs from any directory.
    """
    values: dict[str, object] = {}
    if config.model:
        values["model"] = parse_model_spec(config.model).to_absolute()
        if config.weights:
            values["weights"] = parse_model_spec(config.weights).to_absolute()
        if isinstance(config.classes, str | os.PathLike):
            # Unlike Path.exists, this does not raise for a list that is too long for a file name.
            is_path = os.path.exists(config.classes)  # noqa: PTH110
            values["classes"] = Path(config.classes).absolute() if is_path else config.classes
        elif config.classes is not None and len(config.classes):
            values["classes"] = format_class_names(config.classes)
    values |= InputOptions.select_from(config).to_keywords()
    return {
        format_flag(name): _format_option_value(value)
        for name, value in values.items()
        if value is not None
    }


def _format_option_value(value: object) -> str:
    if isinstance(value, Sequence) and not isinstance(value, str):
        return ",".join(map(str, value))
    return str(value)
