"""Read the images and labels that a Python caller holds in memory."""

import os
from collections.abc import Sized
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from edgeadapt.config import LabeledImages
from edgeadapt.data.labels.assembly import unify_spellings
from edgeadapt.data.labels.label_set import LabelSet
from edgeadapt.data.samples import MemoryImage, Sample
from edgeadapt_runtime.errors import EdgeAdaptError


def read_memory(data: LabeledImages, name: str) -> LabelSet:
    """Return the samples of `data`, in its order. Messages refer to them as `name[index]`.

    Raises:
        EdgeAdaptError: The lengths differ, a label is invalid, or an array has no `color`.
    """
    for argument, values in (("images", data.images), ("labels", data.labels)):
        if not isinstance(values, Sized) or isinstance(values, str | bytes) or not len(values):
            raise EdgeAdaptError(f"The {argument} of {name} must be a non-empty list or array.")
    if len(data.images) != len(data.labels):
        raise EdgeAdaptError(
            f"{name} has {len(data.images)} images, but {len(data.labels)} labels. "
            "Pass one label per image."
        )
    labels = [_parse_label(label, f"{name}[{index}]") for index, label in enumerate(data.labels)]
    class_names = unify_spellings(name, labels)
    classes: dict[str, list[Sample]] = {label: [] for label in sorted(set(class_names.values()))}
    for index, (image, label) in enumerate(zip(data.images, labels, strict=True)):
        classes[class_names[label]].append(_create_sample(image, data.color, f"{name}[{index}]"))
    files = [Path(image) for image in data.images if isinstance(image, str | os.PathLike)]
    root = os.path.commonpath([file.absolute().parent for file in files]) if files else ""
    return LabelSet(name, classes, Path(root))


def _parse_label(label: Any, name: str) -> str:
    value = label.tolist() if hasattr(label, "tolist") else label
    if not isinstance(value, str | int) or not str(value).strip():
        raise EdgeAdaptError(f"The label of {name} must be one class name, got {value!r}.")
    return str(value)


def _create_sample(image: Any, color: str | None, name: str) -> Sample:
    if isinstance(image, str | os.PathLike):
        return Sample(Path(image).absolute())
    if not isinstance(image, Image.Image) and hasattr(image, "__array__"):
        if color is None:
            raise EdgeAdaptError(
                f"{name} is an array, which does not specify its channel order. Pass color='bgr' "
                "(frames from OpenCV) or color='rgb' to LabeledImages."
            )
        image = np.asarray(image.cpu() if hasattr(image, "cpu") else image)
    return Sample(Path(name), memory_image=MemoryImage(image, color))
