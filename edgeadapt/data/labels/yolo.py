"""Read YOLO datasets: a `data.yaml` or a list of class names, and one text file per image."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from edgeadapt.data.bounding_box import NORMALIZED_SIZE, BoundingBox
from edgeadapt.data.labels.image_paths import (
    find_images,
    list_path_suffixes,
    list_subdirectories,
    normalize_path,
)
from edgeadapt.data.labels.records import (
    UNSPLIT,
    Record,
    Skipped,
    Splits,
    create_record_error,
    find_split,
    parse_number,
    parse_split,
    read_label_text,
)
from edgeadapt_runtime.errors import EdgeAdaptError
from edgeadapt_runtime.image.discovery import iter_images, list_entries, list_images

CLASS_LIST_NAMES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
YAML_SUFFIXES = (".yaml", ".yml")
# A tool that does not clip its boxes exceeds 1, but only pixels exceed this.
_MAX_COORDINATE = 2


class _Schema(NamedTuple):
    """How to interpret the lines of the label files, and the file that says so."""

    file: Path
    names: Mapping[str, str]
    has_keypoints: bool = False


def read_yolo(path: Path) -> Splits:
    """Return the boxes of each split of a `data.yaml`."""
    document = load_yolo_config(path)
    schema = _parse_schema(path, document)
    splits: Splits = {
        parse_split(key): _iter_records(_iter_split_images(path, document, key), schema)
        for key, value in document.items()
        if parse_split(key) and value not in ("", "null", "~", "None", [])
    }
    return splits or read_yolo_images(path.parent, path)


def read_yolo_images(directory: Path, names_file: Path) -> Splits:
    """Return the boxes of the images under `directory`, in the splits that subdirectories name.

    Args:
        directory: A directory of images, or the parent of `images/`.
        names_file: A `data.yaml`, or a file with one class name per line.
    """
    if names_file.suffix.lower() in YAML_SUFFIXES:
        schema = _parse_schema(names_file, load_yolo_config(names_file))
    else:
        schema = _Schema(names_file, _read_class_list(names_file))
    directory = next(iter(list_subdirectories(directory, names=["images"])), directory)
    groups: dict[str, list[Path]] = defaultdict(list)
    for name, is_directory in list_entries(directory):
        if is_directory and any(iter_images(directory / name)):
            groups[find_split(name)].append(directory / name)
    if groups.keys() <= {UNSPLIT}:
        groups = {UNSPLIT: [directory]}
    return {
        split: _iter_records(itertools.chain(*map(_iter_directory_images, children)), schema)
        for split, children in groups.items()
    }


def load_yolo_config(path: Path) -> dict[str, Any]:
    """Parse a `data.yaml`, or raise if it has no `names`."""
    import yaml

    try:
        # This loader keeps every scalar a string, so the class names `no` and `01` stay intact.
        document = yaml.load(read_label_text(path), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise EdgeAdaptError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(document, dict) or not document.get("names"):
        raise EdgeAdaptError(f"{path} is not a YOLO data.yaml, because it has no 'names'.")
    return document


def _parse_schema(path: Path, document: dict[str, Any]) -> _Schema:
    names = document["names"]
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise EdgeAdaptError(f"'names' in {path} must list the class names, as in [cat, dog].")
    if document.get("nc", "") not in ("", str(len(names))):
        raise EdgeAdaptError(f"{path} has {len(names)} 'names', but its 'nc' differs. Correct one.")
    return _Schema(path, names, "kpt_shape" in document)


def _read_class_list(path: Path) -> dict[str, str]:
    names = filter(None, map(str.strip, read_label_text(path).splitlines()))
    return {str(index): name for index, name in enumerate(names)}


def _iter_split_images(path: Path, document: dict[str, Any], key: str) -> Iterator[Path | Skipped]:
    """Yield the images of a split, which is a directory, a file of paths, or a list of those."""
    entries = document[key] if isinstance(document[key], list) else [document[key]]
    for entry in entries:
        if not isinstance(entry, str) or not isinstance(root := document.get("path", ""), str):
            raise EdgeAdaptError(f"'path' and {key!r} in {path} must be paths.")
        source = _find_split_source(path, root.replace("\\", "/"), entry.replace("\\", "/"))
        if source is None:
            problem = f"{entry!r} does not exist. Give its path relative to this file."
            raise create_record_error(path, repr(key), problem)
        if source.is_dir():
            yield from _iter_directory_images(source)
            continue
        lines = enumerate(map(str.strip, read_label_text(source).splitlines()), 1)
        # CVAT prefixes the paths with data/, which its export does not contain.
        prefix = "" if (source.parent / "data").is_dir() else "data/"
        references = {
            line.removeprefix(prefix): (source, f"line {number}") for number, line in lines if line
        }
        yield from find_images(references, source.parent, parse_split(key)).values()


def _find_split_source(path: Path, root: str, entry: str) -> Path | None:
    """Resolve a split's path. The dataset may have moved since `root` was written."""
    directory = path.parent
    shortened = [directory.joinpath(*parts) for parts in list_path_suffixes(entry)]
    stated = [directory / root / entry, directory / entry]
    # Roboflow writes ../train/images for a directory beside the file.
    candidates = [*shortened[:1], *stated] if entry.startswith("../") else stated
    candidates += [*shortened, Path(root, entry)]
    return next((item for item in map(normalize_path, candidates) if item.exists()), None)


def _iter_directory_images(directory: Path) -> Iterator[Path | Skipped]:
    """Yield the images in a tree, and an entry for each label file that has no image."""
    ignored_suffixes = (".cache", ".npy", ".names", ".data", ".labels")
    images = [path for path in list_images(directory) if path.suffix not in ignored_suffixes]
    yield from images
    label_directory = _get_label_directory(directory)
    if label_directory != directory:
        expected_files = set(map(_get_label_file, images))
        for file in sorted(label_directory.rglob("[!.]*.txt")):
            if file not in expected_files and file.name not in CLASS_LIST_NAMES:
                yield Skipped(file, "", "label files without an image")


def _get_label_directory(directory: Path) -> Path:
    """Replace the last `images` in the path with `labels`, as Ultralytics does."""
    for base in (directory, directory.absolute()):
        parts = list(base.parts)
        for index in reversed(range(len(parts))):
            if parts[index].lower() == "images":
                parts[index] = "Labels" if Path(*parts[:index], "Labels").is_dir() else "labels"
                return Path(*parts)
    return directory


def _get_label_file(image: Path) -> Path:
    """Return an image's label file, which may not exist. Darknet keeps it beside the image."""
    file = _get_label_directory(image.parent) / f"{image.stem}.txt"
    return file if file.is_file() else image.with_suffix(".txt")


def _iter_records(images: Iterable[Path | Skipped], schema: _Schema) -> Iterator[Record | Skipped]:
    for image in images:
        if isinstance(image, Skipped):
            yield image
            continue
        file = _get_label_file(image)
        text = read_label_text(file) if file.is_file() else ""
        if not text.strip():
            yield Skipped(image, "", "images without a box")
        for number, line in enumerate(text.splitlines(), 1):
            if fields := line.split():
                location = f"line {number}"
                yield Record(file, location, image, *_parse_line(fields, schema, file, location))


def _parse_line(
    fields: list[str], schema: _Schema, file: Path, location: str
) -> tuple[str, BoundingBox]:
    """Parse a class index, followed by a box or a polygon and by an optional score or track id."""
    if len(fields) < 5:
        problem = "expected a class index, center x, center y, width and height, between spaces."
        raise create_record_error(file, location, problem)
    class_index, *values = (parse_number(field, file, location) for field in fields)
    if (label := schema.names.get(f"{class_index:g}")) is None:
        raise create_record_error(file, location, f"{schema.file} has no class {fields[0]}.")
    values = values[: 4 if schema.has_keypoints else len(values) // 2 * 2]
    if max(values) > _MAX_COORDINATE:
        problem = f"coordinates must be fractions of the image's size, got {max(values):g}."
        raise create_record_error(file, location, problem)
    if len(values) == 4:
        x, y, width, height = values
        corners = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    else:
        corners = (min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2]))
    return label, BoundingBox(*corners, NORMALIZED_SIZE)
