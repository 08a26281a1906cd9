"""The interface of the readers: each returns the records of each split, and decodes no image."""

import contextlib
import json
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from edgeadapt.data.bounding_box import BoundingBox
from edgeadapt_runtime.errors import EdgeAdaptError

# The key of data that is not divided into splits.
UNSPLIT = ""
MAX_LABEL_FILE_BYTES = 1 << 30
FALLBACK_ENCODING = "cp1252"
_SPLITS_BY_WORD = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class RecordError(EdgeAdaptError):
    """A file has a known label format, but one of its entries is invalid."""


class NoImagesError(RecordError):
    """None of the `image_names` of a label file was found."""

    image_names: Sequence[str] = ()


class Record(NamedTuple):
    """One label.

    Attributes:
        file: The label file.
        location: The position in that file, such as "row 3".
        image: The image file, which exists.
        label: The class name.
        box: The labelled part of the image, or None for all of it.
    """

    file: Path
    location: str
    image: Path
    label: str
    box: BoundingBox | None = None


class Skipped(NamedTuple):
    """An entry that gives no sample. `kind` is a plural noun phrase, such as "crowd boxes"."""

    file: Path
    location: str
    kind: str


class Note(NamedTuple):
    """An assumption of a reader, as a sentence for the user."""

    text: str


type Records = Iterable[Record | Skipped | Note]
# The keys are "train", "val", "test" or `UNSPLIT`. The values are lazy, so a fault in a split that
# is not used raises no error.
type Splits = dict[str, Records]


def parse_split(name: str) -> str:
    """Return the split that all of `name` denotes, such as "val" for "Valid", or `UNSPLIT`."""
    return _SPLITS_BY_WORD.get(name.lower(), UNSPLIT)


def find_split(name: str) -> str:
    """Return the split that a name such as "instances_val2017" mentions, or `UNSPLIT`."""
    splits = set(map(parse_split, re.findall("[A-Za-z]+", name))) - {UNSPLIT}
    return splits.pop() if len(splits) == 1 else UNSPLIT


def describe_location(file: Path, location: str) -> str:
    """Return how a message refers to a position in a label file."""
    return f"{file}, {location}" if location else str(file)


def create_record_error(file: Path, location: str, problem: str) -> RecordError:
    """Return the error for an invalid entry of a label file."""
    return RecordError(f"{describe_location(file, location)}: {problem}")


def parse_number(text: object, file: Path, location: str) -> float:
    """Return a finite coordinate, which may have a decimal comma."""
    try:
        number = float(text.replace(",", ".") if isinstance(text, str) else text)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        number = float("nan")
    if not abs(number) < 1e9:
        raise create_record_error(file, location, f"expected a number, got {str(text)[:40]!r}.")
    return number


def parse_rotation(value: object) -> float:
    """Return CVAT's `rotation` attribute in degrees, or 0 for a user's attribute such as "left"."""
    with contextlib.suppress(ValueError):
        if math.isfinite(degrees := float(str(value))):
            return degrees
    return 0


def parse_image_size(
    width: object, height: object, file: Path, location: str
) -> tuple[float, float] | None:
    """Return the stated (width, height). Some tools write 0 or nothing for an unknown size."""
    size = (parse_number(width or 0, file, location), parse_number(height or 0, file, location))
    return size if min(size) > 1 else None


def read_label_bytes(path: Path) -> bytes:
    """Return the content of a label file, or raise if it exceeds `MAX_LABEL_FILE_BYTES`."""
    if path.stat().st_size > MAX_LABEL_FILE_BYTES:
        raise EdgeAdaptError(
            f"{path} exceeds the limit of {MAX_LABEL_FILE_BYTES >> 30} GB. Export a subset."
        )
    return path.read_bytes()


def read_label_text(path: Path) -> str:
    """Return the text of a label file in Unicode, or in Windows-1252 as Western Excel saves it."""
    return decode_label_file(path)[0]


def decode_label_file(path: Path) -> tuple[str, str]:
    """Return the text of `read_label_text`, and the name of the codec that decoded it."""
    content = read_label_bytes(path)
    # Text in that code page never has three consecutive non-ASCII characters, unlike other scripts.
    is_western = not re.search(rb"[\x80-\xff]{3}", content)
    for encoding in [json.detect_encoding(content), *([FALLBACK_ENCODING] if is_western else [])]:
        with contextlib.suppress(UnicodeDecodeError):
            return content.decode(encoding), encoding
    raise EdgeAdaptError(f"{path} is not Unicode text. Save it as UTF-8 (in Excel: CSV UTF-8).")
