"""Check the arguments of `fit` that need no model. This module does not import torch."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from edgeadapt.config import MAX_VALIDATION_IMAGES, FitConfig
from edgeadapt.data.class_names import read_class_names
from edgeadapt.data.labels.label_set import LabelSet
from edgeadapt.data.labels.reading import read_fit_sets
from edgeadapt.data.pixel_limit import check_requested_size
from edgeadapt.models.loading.model_spec import parse_model_spec
from edgeadapt.workflows.input_paths import check_output_outside_labeled_images, list_input_paths
from edgeadapt_exporters.bundle.transaction import BUNDLE_LAYOUT, check_replaceable
from edgeadapt_runtime.errors import EdgeAdaptError, format_option
from edgeadapt_runtime.image.preprocessing import Crop


@dataclass(frozen=True)
class FitArguments:
    """The checked arguments of one `fit`.

    Attributes:
        config: The options.
        support: The support set.
        validation: The validation set, if there is one.
        crop: The `crop` option, with the size of the frames.
        input_paths: What the bundle must not replace.
    """

    config: FitConfig
    support: LabelSet
    validation: LabelSet | None
    crop: Crop | None
    input_paths: list[Path]


def check_fit_arguments(config: FitConfig) -> FitArguments:
    """Read the labels, and check every path and limit that is known before the model loads.

    Raises:
        EdgeAdaptError: An argument is invalid.
    """
    check_output_outside_labeled_images(config)
    support, validation = read_fit_sets(config.support, config.validation, config.seed)
    check_requested_size(config.size, support)
    if validation and config.latency is None:
        check_requested_size(config.size, validation, MAX_VALIDATION_IMAGES)
    crop = _create_crop(config.crop, support)
    input_paths = list_input_paths(config, support, validation)
    check_replaceable(Path(config.out), BUNDLE_LAYOUT, keep_previous=True, input_paths=input_paths)
    _check_paths_exist(config)
    if config.classes is not None:
        read_class_names(config.classes)
    return FitArguments(config, support, validation, crop, input_paths)


def _check_paths_exist(config: FitConfig) -> None:
    for name in ("model", "teacher", "student", "weights", "unlabelled"):
        value = getattr(config, name)
        if not isinstance(value, str | os.PathLike):
            continue
        spec = parse_model_spec(value)
        if (name in ("weights", "unlabelled") or spec.is_path) and not spec.is_on_disk:
            raise EdgeAdaptError(
                f"{spec.path} does not exist. Check the path in {format_option(name)}."
            )


def _create_crop(box: Sequence[int] | None, label_set: LabelSet) -> Crop | None:
    """Combine a crop box with the dataset's frame size.

    Args:
        box: (x, y, width, height) in pixels, or None for no crop.
        label_set: The dataset. Its example gives the frame size.

    Raises:
        EdgeAdaptError: If the samples are bounding boxes.
    """
    if box is None:
        return None
    x, y, width, height = box
    if label_set.example.box:
        raise EdgeAdaptError(
            f"{label_set.name} has bounding boxes, which are cropped already. "
            f"Omit {format_option('crop')}."
        )
    frame_height, frame_width = label_set.example.read_pixels().shape[:2]
    return Crop(x, y, width, height, frame_width, frame_height)
