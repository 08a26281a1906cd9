"""The paths that a command reads, which its output must not delete or become part of."""

import os
from pathlib import Path

from edgeadapt.config import FitConfig, FleetConfig, TrainConfig
from edgeadapt.data.labels.label_set import LabelSet
from edgeadapt.models.loading.model_spec import parse_model_spec
from edgeadapt_exporters.utils.filesystem import check_output_outside_input

# Each subdirectory of these inputs is a class.
_LABELED_OPTIONS = ("support", "data", "validation")
_OTHER_OPTIONS = ("model", "weights", "teacher", "classes", "unlabelled", "target")


def list_input_paths(
    config: FitConfig | FleetConfig | TrainConfig, *label_sets: LabelSet | None
) -> list[Path]:
    """Return the input options as paths, and the directories of the files of `label_sets`.

    A library model's name does not exist as a path.
    """
    directories = {
        path.parent
        for label_set in filter(None, label_sets)
        for path in (*label_set.label_files, *label_set.image_files)
    }
    return [*_list_paths(config, (*_LABELED_OPTIONS, *_OTHER_OPTIONS)), *sorted(directories)]


def check_output_outside_labeled_images(config: FitConfig | TrainConfig) -> None:
    """Raise `EdgeAdaptError` if the next run would read `config.out` as a class."""
    for directory in _list_paths(config, _LABELED_OPTIONS):
        check_output_outside_input("out", Path(config.out), directory)


def _list_paths(config: object, option_names: tuple[str, ...]) -> list[Path]:
    values: list[object] = []
    for name in option_names:
        value = getattr(config, name, None)
        values += value if name == "data" and isinstance(value, list | tuple) else [value]
    specs = (parse_model_spec(value) for value in values if isinstance(value, str | os.PathLike))
    return [spec.path for spec in specs]
