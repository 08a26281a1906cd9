"""Read COCO JSON."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from edgeadapt.data.bounding_box import BoundingBox
from edgeadapt.data.labels.image_paths import find_images
from edgeadapt.data.labels.records import (
    Record,
    Skipped,
    Splits,
    create_record_error,
    find_split,
    parse_image_size,
    parse_number,
    parse_rotation,
    read_label_bytes,
)
from edgeadapt_runtime.errors import EdgeAdaptError
from edgeadapt_runtime.utils.text import summarize_error

_REQUIRED_KEYS = {
    "images": ("id", "file_name"),
    "categories": ("id", "name"),
    "annotations": ("image_id", "category_id"),
}


def read_coco(path: Path) -> Splits:
    """Return the annotations of a COCO file, as the split that its name mentions."""
    split = find_split(path.stem)
    return {split: _iter_records(path, split)}


def _iter_records(path: Path, split: str) -> Iterator[Record | Skipped]:
    document = _load_document(path)
    images = _index_by_id(path, document, "images")
    categories = _index_by_id(path, document, "categories")
    used_ids = {str(annotation["image_id"]) for annotation in document["annotations"]}
    references = {}
    sizes = {}
    for image_id, image in images.items():
        if image_id in used_ids:
            location = f"image id {image_id}"
            references[str(image["file_name"])] = (path, location)
            sizes[image_id] = parse_image_size(
                image.get("width"), image.get("height"), path, location
            )
    files = find_images(references, path.parent, split)
    for index, annotation in enumerate(document["annotations"]):
        location = f"annotation {annotation.get('id', index)}"
        image_id = str(annotation["image_id"])
        category_id = str(annotation["category_id"])
        if image_id not in images:
            raise create_record_error(path, location, f"no image has the id {image_id}.")
        if category_id not in categories:
            raise create_record_error(path, location, f"no category has the id {category_id}.")
        if annotation.get("iscrowd") in (1, "1"):
            yield Skipped(path, location, "crowd boxes")
            continue
        corners = _parse_corners(annotation, path, location)
        attributes = annotation.get("attributes")
        degrees = parse_rotation(attributes.get("rotation")) if isinstance(attributes, dict) else 0
        yield Record(
            path,
            location,
            files[str(images[image_id]["file_name"])],
            str(categories[category_id]["name"] or ""),
            corners and BoundingBox(*corners, sizes[image_id]).enclose_rotation(degrees),
        )


def _load_document(path: Path) -> dict[str, list[dict[str, Any]]]:
    """Parse the file, and check that it has the `_REQUIRED_KEYS`."""
    try:
        document = json.loads(read_label_bytes(path), object_hook=_drop_unused_geometry)
    except UnicodeDecodeError:
        raise EdgeAdaptError(f"{path} is not Unicode text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise EdgeAdaptError(f"{path} is not valid JSON: {summarize_error(error)}.") from error
    for section, keys in _REQUIRED_KEYS.items():
        if not isinstance(document, dict) or not isinstance(document.get(section), list):
            raise EdgeAdaptError(
                f"{path} is not a COCO file, because it has no list of {section!r}. Export the "
                "labels as COCO, YOLO, Pascal VOC or CSV."
            )
        for index, entry in enumerate(document[section]):
            for key in keys:
                if not isinstance(entry, dict) or key not in entry:
                    raise create_record_error(path, f"{section}[{index}]", f"{key!r} is missing.")
    return document


def _drop_unused_geometry(entry: dict[str, Any]) -> dict[str, Any]:
    """Free polygons during parsing, because they would take most of the memory."""
    if entry.get("segmentation"):
        entry.pop("attributes", None)  # A polygon or a mask, and its extent, are already rotated.
    if entry.get("bbox"):
        entry.pop("segmentation", None)
        entry.pop("keypoints", None)
    return entry


def _index_by_id(path: Path, document: dict[str, Any], section: str) -> dict[str, dict[str, Any]]:
    entries: dict[str, dict[str, Any]] = {}
    for index, entry in enumerate(document[section]):
        if entries.setdefault(str(entry["id"]), entry) != entry:
            problem = f"an earlier entry also has the id {entry['id']}. Make the ids unique."
            raise create_record_error(path, f"{section}[{index}]", problem)
    return entries


def _parse_corners(
    annotation: dict[str, Any], path: Path, location: str
) -> tuple[float, float, float, float] | None:
    """Return (left, top, right, bottom), or None for a label of the whole image."""
    bbox = annotation.get("bbox")
    if isinstance(bbox, list) and len(bbox) == 4:
        x, y, width, height = (parse_number(value, path, location) for value in bbox)
        return x, y, x + width, y + height
    polygons = annotation.get("segmentation")
    if not bbox and not polygons:
        return None
    has_polygons = isinstance(polygons, list) and all(
        isinstance(polygon, list) and len(polygon) >= 4 for polygon in polygons
    )
    if bbox or not has_polygons:
        problem = f"'bbox' must be [x, y, width, height], got {str(bbox)[:80]}."
        raise create_record_error(path, location, problem)
    values = [
        parse_number(value, path, location) for polygon in polygons or () for value in polygon
    ]
    return min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
