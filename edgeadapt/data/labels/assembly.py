"""Check the records of any reader, and group them into a `LabelSet`."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from edgeadapt.data.bounding_box import NORMALIZED_SIZE, BoundingBox
from edgeadapt.data.image_folder import MAX_CLASSES
from edgeadapt.data.labels.label_set import LabelSet
from edgeadapt.data.labels.records import (
    Note,
    Record,
    Records,
    Skipped,
    create_record_error,
    describe_location,
)
from edgeadapt.data.samples import Sample
from edgeadapt_runtime.errors import EdgeAdaptError
from edgeadapt_runtime.utils.text import normalize_class_name

_EMPTY_BOXES = "boxes with no pixel in the image"


def assemble_label_set(name: str, entries: Records) -> LabelSet:
    """Return the samples of one split, with a note for each kind of entry that is left out.

    Raises:
        EdgeAdaptError: A sample has two labels, most boxes are empty, or no sample remains.
    """
    records: list[Record] = []
    skipped: dict[str, list[Record | Skipped]] = defaultdict(list)
    label_files: dict[Path, None] = {}
    notes = []
    for entry in entries:
        if isinstance(entry, Note):
            notes.append(entry.text)
            continue
        if isinstance(entry, Skipped):
            skipped[entry.kind].append(entry)
            continue
        label_files[entry.file] = None
        if not entry.label.strip():
            raise create_record_error(entry.file, entry.location, "the class name is empty.")
        (skipped[_EMPTY_BOXES] if entry.box and _is_empty(entry.box) else records).append(entry)
    if len(empty_boxes := skipped.get(_EMPTY_BOXES, [])) > len(records):
        problem = "this box, like most, has no pixel in its image. Check the coordinates' units."
        raise create_record_error(empty_boxes[0].file, empty_boxes[0].location, problem)
    if any(record.box for record in records) and not all(record.box for record in records):
        skipped["labels without a box"] += [record for record in records if not record.box]
        records = [record for record in records if record.box]
    notes += [
        f"Left out {kind}: {1 + len(others):,} "
        f"(first: {describe_location(first.file, first.location)})."
        for kind, (first, *others) in skipped.items()
    ]
    if not records:
        raise EdgeAdaptError(" ".join([f"{name} has no labelled images.", *notes]))
    images = {record.image for record in records}
    if len({path.is_absolute() for path in images}) > 1:
        records = [record._replace(image=Path(os.path.abspath(record.image))) for record in records]  # noqa: PTH100
        images = {record.image for record in records}
    root = Path(os.path.commonpath({path.parent for path in images}))
    return LabelSet(name, _group_by_class(name, records), root, False, list(label_files), notes)


def unify_spellings(name: str, labels: Iterable[str]) -> dict[str, str]:
    """Map each label to the most frequent of those that differ only in case and separators."""
    spellings: dict[str, str] = {}
    class_names = {}
    for label, _ in sorted(Counter(labels).items(), key=lambda item: (-item[1], item[0])):
        spelling = unicodedata.normalize("NFC", label.strip())
        class_names[label] = spellings.setdefault(normalize_class_name(label), spelling)
    if len(spellings) > MAX_CLASSES:
        raise EdgeAdaptError(f"{name} exceeds the limit of {MAX_CLASSES:,} classes.")
    return class_names


def _is_empty(box: BoundingBox) -> bool:
    image_width, image_height = box.image_size or (box.right, box.bottom)
    width = min(box.right, image_width) - max(box.left, 0)
    height = min(box.bottom, image_height) - max(box.top, 0)
    return min(width, height) <= 0 if box.image_size == NORMALIZED_SIZE else min(width, height) < 1


def _group_by_class(name: str, records: list[Record]) -> dict[str, list[Sample]]:
    """Return the distinct samples of each class, in an order that no format affects."""
    class_names = unify_spellings(name, (record.label for record in records))
    images: dict[Path, dict[BoundingBox | None, Record]] = defaultdict(dict)
    for record in records:
        first = images[record.image].setdefault(record.box, record)
        if class_names[first.label] != class_names[record.label]:
            raise create_record_error(
                record.file,
                record.location,
                f"{'this box in ' if record.box else ''}{record.image} is labelled "
                f"{record.label!r}, but also {first.label!r} in {first.location}. A classifier "
                "predicts one class, so keep one label.",
            )
    classes: dict[str, list[Sample]] = {label: [] for label in sorted(set(class_names.values()))}
    for image in sorted(images, key=lambda path: path.parts):
        # The boxes of an image keep the file's order: formats round their coordinates differently.
        for record in images[image].values():
            classes[class_names[record.label]].append(Sample(image, record.box, record.location))
    return classes
