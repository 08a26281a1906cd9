"""Summarize a workspace: its label counts, the `fit` command, and why `fit` would reject it."""

import contextlib
import hashlib
import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import safetensors

from edgeadapt.annotation.class_list import list_classes
from edgeadapt.annotation.image_index import read_annotation
from edgeadapt.data.class_mapping import match_classes, normalize_class_name
from edgeadapt.data.labels.reading import read_label_set
from edgeadapt_exporters.bundle.layout import WEIGHTS_FILE, WEIGHTS_METADATA_KEY, is_bundle
from edgeadapt_runtime.errors import EdgeAdaptError
from edgeadapt_runtime.utils.text import format_list
from edgeadapt_runtime.workspace import SUPPORT_SPLIT, VALIDATION_SPLIT, Workspace


@dataclass(frozen=True)
class AnnotationSummary:
    """The result of `label`.

    Attributes:
        shots: The number of labelled support images of each class that has any.
        validation: The number of labelled validation images of each class that has any.
        waiting: The number of images that are neither labelled nor skipped.
        few_shots: The classes with fewer than two support images.
        command: The `edgeadapt fit` command for this workspace, quoted for a POSIX shell.
        problem: What must change before `command` can run, or None if nothing must.
    """

    shots: dict[str, int]
    validation: dict[str, int]
    waiting: int
    few_shots: list[str]
    command: str
    problem: str | None


def summarize_workspace(workspace: Workspace) -> AnnotationSummary:
    """Count the images on disk, and check them as `fit` does before it loads a model."""
    state = workspace.read_state()
    class_names = list_classes(workspace, state)

    def count_labels(directory_name: str) -> dict[str, int]:
        paths = workspace.list_images(directory_name)
        labels = filter(None, (read_annotation(workspace, path)[1].label for path in paths))
        return dict(Counter(class_names.get(normalize_class_name(name), name) for name in labels))

    shot_counts = count_labels(SUPPORT_SPLIT.labeled)
    command = workspace.format_fit_command()
    problem = None
    try:
        _check_fit_data(workspace, len(shot_counts), state.model_class_names)
        _check_source_bundle(state.model_arguments, command)
    except EdgeAdaptError as error:
        problem = str(error)
    return AnnotationSummary(
        shots=shot_counts,
        validation=count_labels(VALIDATION_SPLIT.labeled),
        waiting=len(workspace.list_images(SUPPORT_SPLIT.pending, VALIDATION_SPLIT.pending)),
        few_shots=[name for name in class_names.values() if shot_counts.get(name, 0) < 2],
        command=command,
        problem=problem,
    )


def _check_fit_data(workspace: Workspace, class_count: int, model_classes: list[str]) -> None:
    """Raise `EdgeAdaptError` if `fit` would reject the shots, of `class_count` classes."""
    if class_count < (1 if len(model_classes) > 1 else 2):
        raise EdgeAdaptError("Label shots of at least two classes.")
    support = read_label_set(workspace.root / SUPPORT_SPLIT.labeled, "support")
    labels = match_classes(support, model_classes).labels
    _check_label_conflicts(workspace)
    if workspace.list_images(VALIDATION_SPLIT.labeled):
        validation = read_label_set(workspace.root / VALIDATION_SPLIT.labeled, "validation")
        if names := match_classes(validation, labels).new_classes:
            raise EdgeAdaptError(
                f"There are validation images but no shots of {format_list(names)}. Label or "
                "collect a shot of each, or skip those validation images."
            )


def _check_source_bundle(model_arguments: list[str], command: str) -> None:
    """Raise `EdgeAdaptError` if `--model` is a bundle that `collect` can run, but not `fit`."""
    model = dict(zip(model_arguments[::2], model_arguments[1::2], strict=False)).get("--model")
    if model is None or not is_bundle(Path(model)):
        return
    weights_path = Path(model, WEIGHTS_FILE)
    if not weights_path.is_file():
        raise EdgeAdaptError(
            f"{model} is a deployed copy, which has no weights to adapt. Give the bundle that "
            f"`fit` wrote as --model in this command: {command}"
        )
    # `fit` reports a damaged file.
    with (
        contextlib.suppress(safetensors.SafetensorError, ValueError, KeyError, TypeError),
        safetensors.safe_open(weights_path, "numpy") as file,
    ):
        if json.loads(file.metadata()[WEIGHTS_METADATA_KEY])["architecture"] is None:
            raise EdgeAdaptError(
                f"{model} was fitted from your own code or ONNX file. Give that as --model, and "
                f"the bundle as --weights, in this command: {command}"
            )


def _check_label_conflicts(workspace: Workspace) -> None:
    """Raise `EdgeAdaptError` if two classes have the same file."""
    paths = workspace.list_images(SUPPORT_SPLIT.labeled)
    size_counts = Counter(path.stat().st_size for path in paths)
    first_copies: dict[bytes, tuple[Path, str | None]] = {}
    for path in (path for path in paths if size_counts[path.stat().st_size] > 1):
        label = read_annotation(workspace, path)[1].label
        digest = hashlib.sha256(path.read_bytes()).digest()
        first_path, first_label = first_copies.setdefault(digest, (path, label))
        if first_label != label:
            raise EdgeAdaptError(
                f"{first_path.name} in {first_label!r} and {path.name} in {label!r} are the same "
                "image. Relabel or skip one."
            )
