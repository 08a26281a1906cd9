"""A sample is an image, or a bounding box in one. This module does not import torch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from edgeadapt.data.bounding_box import BoundingBox, locate_box
from edgeadapt_runtime.errors import ImageError
from edgeadapt_runtime.image.color import convert_to_rgb, load_pixels
from edgeadapt_runtime.image.decoding import DEFAULT_DECODING
from edgeadapt_runtime.image.loader import iter_decoded_batches
from edgeadapt_runtime.image.preprocessing import Frame, Preprocessing
from edgeadapt_runtime.image.regions import Box
from edgeadapt_runtime.utils.progress import track_progress
from edgeadapt_runtime.utils.text import format_list
from edgeadapt_runtime.utils.types import Uint8Array

_MAX_LISTED_PATHS = 20


class MemoryImage(NamedTuple):
    """An image that a Python caller passed, with the color format of an array."""

    frame: Frame
    color: str | None


@dataclass(frozen=True, slots=True)
class Sample:
    """One labelled input of the classifier.

    Attributes:
        path: The image file. For an image in memory, a name such as `support[3]`.
        box: The part of the image to classify, or None for all of it.
        location: Where its label file states the box, such as "line 3".
        memory_image: The image, unless it is a file.
    """

    path: Path
    box: BoundingBox | None = None
    location: str = field(default="", compare=False)
    memory_image: MemoryImage | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return self.get_name(None)

    def get_name(self, root: Path | None) -> str:
        """Return the path, relative to `root` if that is given, and the location of the box."""
        path = str(self.path)
        if root:
            is_inside = self.path.is_relative_to(root)
            path = self.path.relative_to(root).as_posix() if is_inside else self.path.name
        return f"{path} ({self.location})" if self.box else path

    def read_pixels(self) -> Uint8Array:
        """Return the image or the box at full resolution: uint8 RGB, shape (H, W, 3)."""
        frame, color = self.memory_image or (self.path, None)
        pixels, channel_order = load_pixels(frame, color, DEFAULT_DECODING)
        if self.box:
            x, y, width, height = _locate_box(self, pixels, margin=0)
            pixels = pixels[y : y + height, x : x + width]
        return convert_to_rgb(pixels, channel_order)

    def preprocess(self, preprocessing: Preprocessing) -> Uint8Array:
        """Return the model's input: uint8 RGB, shape (height, width, 3)."""
        return _preprocess_image([self], preprocessing)[0]


def group_by_image(samples: Iterable[Sample]) -> list[list[int]]:
    """Return the indices of the samples of each image, in order of first occurrence."""
    groups: dict[Path, list[int]] = defaultdict(list)
    for index, sample in enumerate(samples):
        groups[sample.path].append(index)
    return list(groups.values())


def iter_preprocessed(
    samples: Sequence[Sample], preprocessing: Preprocessing
) -> Iterator[tuple[int, Uint8Array | ImageError]]:
    """Yield each sample's index with its model input or its error. Each image is decoded once."""
    groups = {samples[indices[0]].path: indices for indices in group_by_image(samples)}

    def preprocess_group(path: Path) -> list[Uint8Array]:
        return _preprocess_image([samples[index] for index in groups[path]], preprocessing)

    results = (item for batch in iter_decoded_batches(groups, preprocess_group) for item in batch)
    for indices, result in zip(groups.values(), results, strict=True):
        for position, index in enumerate(indices):
            yield index, result if isinstance(result, ImageError) else result[position]


def iter_valid_images(
    samples: Sequence[Sample], preprocessing: Preprocessing, description: str
) -> Iterator[tuple[int, Uint8Array]]:
    """Like `iter_preprocessed`, with a progress bar that shows `description`.

    Raises:
        ImageError: After the last sample, one error that lists the failed files, so that the user
            can fix all at once.
    """
    errors: dict[str, ImageError] = {}
    results = track_progress(iter_preprocessed(samples, preprocessing), description, len(samples))
    for index, result in results:
        if isinstance(result, ImageError):
            errors[str(samples[index].path)] = result
        else:
            yield index, result
    if errors:
        first_path, *other_paths = errors
        message = str(errors[first_path])
        if first_path not in message:
            message = f"{first_path}: {message}"
        if other_paths:
            listed_paths = format_list(other_paths, _MAX_LISTED_PATHS)
            message += f" These cannot be used either: {listed_paths}."
        raise ImageError(message)


def _preprocess_image(samples: Sequence[Sample], preprocessing: Preprocessing) -> list[Uint8Array]:
    """Preprocess the samples of one image."""
    frame, color = samples[0].memory_image or (samples[0].path, None)
    if not any(sample.box for sample in samples):
        return [preprocessing.apply(frame, color)] * len(samples)
    pixels, channel_order = load_pixels(frame, color, preprocessing.decoding)
    boxes = [_locate_box(sample, pixels, preprocessing.box_margin) for sample in samples]
    crops = (pixels[y : y + height, x : x + width] for x, y, width, height in boxes)
    return [replace(preprocessing, crop=None).apply(crop, channel_order) for crop in crops]


def _locate_box(sample: Sample, pixels: Uint8Array, margin: float) -> Box:
    height, width = pixels.shape[:2]
    if sample.box is None:
        return Box(0, 0, width, height)
    try:
        return locate_box(sample.box, sample.path, height, width, margin)
    except ImageError as error:
        raise ImageError(f"{sample}: {error}") from None
