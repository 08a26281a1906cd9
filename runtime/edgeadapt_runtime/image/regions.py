"""Regions of interest: named boxes for a fixed camera."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import isclose, isfinite
from pathlib import Path
from typing import Any, NamedTuple

from edgeadapt_runtime.errors import EdgeAdaptError, ImageError
from edgeadapt_runtime.utils.text import summarize_error

MAX_REGIONS = 10_000
_MAX_FILE_BYTES = 16 << 20
# Substreams are rounded to whole blocks: that of a 2688x1520 camera is 640x360.
_ASPECT_RATIO_TOLERANCE = 0.01
_BOX_KEYS = ("x", "y", "width", "height")
_FORMAT_HINT = (
    'The expected format is {"frame": {"width": 1920, "height": 1080}, '
    '"regions": [{"name": "A1", "x": 40, "y": 60, "width": 150, "height": 150}]}.'
)


class Box(NamedTuple):
    """A rectangle in pixels. (x, y) is its top left corner."""

    x: int
    y: int
    width: int
    height: int


@dataclass(frozen=True)
class Regions:
    """Named regions of interest in the frames of a fixed camera.

    Pass it to `Classifier.predict_regions` or `Classifier.stream`. `edgeadapt label` has an editor
    that writes a regions file, which `Regions.load` reads.

    Attributes:
        width: Frame width in pixels. The boxes are scaled to a frame of another size, such as a
            camera's substream. Another aspect ratio is an error.
        height: Frame height in pixels.
        boxes: From 1 to 10,000 boxes by name. Each is (x, y, width, height) in integer pixels, with
            (x, y) its top left corner, and lies inside the frame. Boxes may overlap.

    Raises:
        EdgeAdaptError: A name, a box or the number of boxes is invalid.

    Example:
        ```python
        regions = Regions(1920, 1080, {"A1": (40, 60, 150, 150)})
        classifier.predict_regions(frame, regions)["A1"].label
        ```
    """

    width: int
    height: int
    boxes: Mapping[str, Sequence[int]]

    def __post_init__(self) -> None:
        if not 1 <= len(self.boxes) <= MAX_REGIONS:
            raise EdgeAdaptError(
                f"There must be from 1 to {MAX_REGIONS} regions, got {len(self.boxes)}."
            )
        frame_size = _parse_integers((self.width, self.height), "The frame size")
        boxes = {name: _parse_integers(box, f"Region {name!r}") for name, box in self.boxes.items()}
        for name, box in boxes.items():
            if not isinstance(name, str) or not name.strip():
                raise EdgeAdaptError(f"A region name must be a non-empty string, got {name!r}.")
            is_inside_frame = len(box) == 4 and all(
                0 <= box[axis] < box[axis] + box[axis + 2] <= frame_size[axis] for axis in (0, 1)
            )
            if not is_inside_frame:
                raise EdgeAdaptError(
                    f"Region {name!r} must be an (x, y, width, height) box inside the "
                    f"{frame_size[0]}x{frame_size[1]} frame, got {box}."
                )
        object.__setattr__(self, "width", frame_size[0])
        object.__setattr__(self, "height", frame_size[1])
        object.__setattr__(self, "boxes", boxes)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Regions:
        """Read a regions file.

        Args:
            path: A JSON file of at most 16 MB, in the format that `to_json` describes.

        Returns:
            The regions, in the order of the file.

        Raises:
            EdgeAdaptError: The file is missing, too large or invalid.
        """
        try:
            with Path(path).open("rb") as file:
                content = file.read(_MAX_FILE_BYTES + 1)
            if len(content) > _MAX_FILE_BYTES:
                raise EdgeAdaptError(f"The file exceeds the limit of {_MAX_FILE_BYTES >> 20} MB.")
            return cls.from_json(json.loads(content))
        except FileNotFoundError:
            raise EdgeAdaptError(f"There is no regions file at {path}. Check the path.") from None
        except (ValueError, RecursionError) as error:
            raise EdgeAdaptError(
                f"{path} is not valid JSON: {summarize_error(error)}. {_FORMAT_HINT}"
            ) from error
        except EdgeAdaptError as error:
            raise EdgeAdaptError(f"{path}: {error}") from error

    @classmethod
    def from_json(cls, document: Any) -> Regions:
        """Create regions from the parsed content of a regions file.

        Args:
            document: A dictionary in the format that `to_json` describes. Integer names are
                converted to strings.

        Returns:
            The regions, in the order of the document.

        Raises:
            EdgeAdaptError: A key is missing, a name is repeated, or a value is invalid.
        """
        try:
            # Parking spaces are often numbered, so an integer is accepted as a name.
            names = [
                str(name) if type(name := region["name"]) is int else name
                for region in document["regions"]
            ]
            boxes = [[region[key] for key in _BOX_KEYS] for region in document["regions"]]
            if duplicates := [name for name, count in Counter(names).items() if count > 1]:
                raise EdgeAdaptError(f"Two regions are named {duplicates[0]!r}. Rename one.")
            width = document["frame"]["width"]
            height = document["frame"]["height"]
        except KeyError as error:
            raise EdgeAdaptError(f"The key {error} is missing. {_FORMAT_HINT}") from error
        except TypeError as error:
            raise EdgeAdaptError(f"The regions are malformed. {_FORMAT_HINT}") from error
        return cls(width, height, dict(zip(names, boxes, strict=True)))

    def to_json(self) -> dict[str, Any]:
        """Return the content of a regions file, as a dictionary for `json.dump`.

        Returns:
            `{"frame": {"width": W, "height": H}, "regions": [...]}`, where each region has the keys
            `name`, `x`, `y`, `width` and `height`.
        """
        regions = [
            {"name": name, **dict(zip(_BOX_KEYS, box, strict=True))}
            for name, box in self.boxes.items()
        ]
        return {"frame": {"width": self.width, "height": self.height}, "regions": regions}

    def get_boxes(self, frame_height: int, frame_width: int) -> list[Box]:
        """Return the boxes for a frame, scaled to its size.

        Args:
            frame_height: Height of the frame in pixels.
            frame_width: Width of the frame in pixels.

        Returns:
            One (x, y, width, height) named tuple per region, in the order of `boxes`.

        Raises:
            ImageError: The frame's aspect ratio differs from `width` / `height` by over 1%.
        """
        size = (self.width, self.height)
        boxes = scale_boxes(self.boxes.values(), size, (frame_width, frame_height))
        if boxes is None:
            raise ImageError(
                f"The regions were set on {self.width}x{self.height} frames, but this one is "
                f"{frame_width}x{frame_height}. Use a size with the same aspect ratio, or redraw "
                "the regions."
            )
        return boxes


def resolve_regions(regions: Regions | str | os.PathLike[str] | None) -> Regions | None:
    """Load a path, or parse a JSON document. A `Regions` or None is returned unchanged."""
    if regions is None or isinstance(regions, Regions):
        return regions
    if isinstance(regions, str | os.PathLike):
        return Regions.load(regions)
    return Regions.from_json(regions)


def scale_boxes(
    boxes: Iterable[Sequence[int]], old_size: tuple[int, int], new_size: tuple[int, int]
) -> list[Box] | None:
    """Scale `boxes` to another (width, height), or return None if its aspect ratio differs."""
    if new_size == old_size:
        return [Box(*box) for box in boxes]
    (old_width, old_height), (new_width, new_height) = old_size, new_size
    if not isclose(new_width / old_width, new_height / old_height, rel_tol=_ASPECT_RATIO_TOLERANCE):
        return None
    scaled_boxes = []
    for x, y, width, height in boxes:
        left, scaled_width = _scale_range(x, width, old_width, new_width)
        top, scaled_height = _scale_range(y, height, old_height, new_height)
        scaled_boxes.append(Box(left, top, scaled_width, scaled_height))
    return scaled_boxes


def _scale_range(start: int, length: int, old_side: int, new_side: int) -> tuple[int, int]:
    """Return the start and length of a range on a resized axis. It keeps at least one pixel."""
    scaled_start = min(round(start * new_side / old_side), new_side - 1)
    return scaled_start, max(1, round((start + length) * new_side / old_side) - scaled_start)


def _parse_finite_numbers(values: Any) -> list[float]:
    """Return `values` as floats, or an empty list unless all of them are finite numbers."""
    try:
        numbers = [float(value) for value in values]
    except (TypeError, ValueError, OverflowError):
        return []
    return numbers if all(map(isfinite, numbers)) else []


def _parse_integers(values: Any, description: str) -> tuple[int, ...]:
    numbers = _parse_finite_numbers(values)
    if not numbers or not all(number.is_integer() for number in numbers):
        raise EdgeAdaptError(f"{description} must be in integer pixels, got {values!r}.")
    return tuple(map(int, numbers))
