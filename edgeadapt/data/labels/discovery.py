"""Recognize the format of a path, and call its reader."""

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PureWindowsPath

from edgeadapt.data.labels.coco import read_coco
from edgeadapt.data.labels.csv_labels import list_csv_classes, read_csv
from edgeadapt.data.labels.image_paths import (
    IMAGE_DIRECTORY_NAMES,
    LABEL_DIRECTORY_NAMES,
    list_subdirectories,
    normalize_path,
)
from edgeadapt.data.labels.records import (
    UNSPLIT,
    NoImagesError,
    Record,
    RecordError,
    Records,
    Splits,
    find_split,
    parse_split,
    read_label_text,
)
from edgeadapt.data.labels.voc import list_voc_files, read_voc
from edgeadapt.data.labels.yolo import CLASS_LIST_NAMES, YAML_SUFFIXES, read_yolo, read_yolo_images
from edgeadapt_runtime.errors import EdgeAdaptError
from edgeadapt_runtime.image.discovery import iter_images, list_entries
from edgeadapt_runtime.utils.text import format_list, normalize_class_name

_READERS: dict[str, Callable[[Path], Splits]] = {
    **dict.fromkeys((".csv", ".tsv", ".txt"), read_csv),
    **dict.fromkeys(YAML_SUFFIXES, read_yolo),
    ".json": read_coco,
    ".xml": read_voc,
}
_WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")
_DATASET_DIRECTORY_NAMES = (*IMAGE_DIRECTORY_NAMES, *LABEL_DIRECTORY_NAMES, "obj_train_data")
# A model's outputs, and files that accompany the labels of COCO, Label Studio and Kaggle.
_OTHER_FILE_NAME = re.compile(
    r"(\.|captions_|person_keypoints_|notes\.json)|.*(pred(s|ictions?)|submission).*\.(csv|json)$",
    re.IGNORECASE,
)

# The records of a split, or a path to read as class directories.
type SplitSource = Records | Path


def find_splits(path: Path) -> Mapping[str, SplitSource]:
    """Return the source of each split of the labelled data at `path`.

    Raises:
        EdgeAdaptError: The format is unsupported or ambiguous, or a label file is invalid.
    """
    if path.is_dir():
        return _find_directory_splits(path)
    if not path.exists():
        raise EdgeAdaptError(f"{path} does not exist. Check the path.")
    if path.suffix.lower() in _WORKBOOK_SUFFIXES:
        raise EdgeAdaptError(f"{path} is a workbook. Save the sheet as CSV, and pass that file.")
    reader = _READERS.get(path.suffix.lower())
    return reader(path) if reader and path.is_file() else {UNSPLIT: path}


def list_table_files(directory: Path) -> list[Path]:
    """Return the CSV files in `directory` that may hold labels."""
    return _list_files(directory, ".csv", ".tsv")


def _find_directory_splits(directory: Path) -> Mapping[str, SplitSource]:
    entries = list_entries(directory)
    names = [name for name, is_directory in entries if is_directory]
    split_directories = {parse_split(name): directory / name for name in names if parse_split(name)}
    # A class may be named "train", but then it has siblings, such as "bus", that are no splits.
    has_splits = len(split_directories) >= min(2, len(names)) and any(
        list_subdirectories(child)
        or _list_files(child, *_READERS)
        or _list_files(directory, ".csv")
        for child in split_directories.values()
    )
    has_loose_files = len(names) < len(entries) or not names
    if has_loose_files or any(name.lower() in _DATASET_DIRECTORY_NAMES for name in names):
        if splits := _read_label_files(directory) or _read_enclosing_yolo(directory):
            return splits
    elif _has_labels_of_other_classes(directory, has_splits) and (
        splits := _read_label_files(directory)
    ):
        return splits
    if has_splits:
        return {
            split: next(iter(_find_directory_splits(child).values()))
            for split, child in split_directories.items()
        }
    if {"images"} < {name.lower() for name in names} <= set(_DATASET_DIRECTORY_NAMES):
        raise EdgeAdaptError(
            f"{directory} has images/, but no data.yaml or classes.txt with YOLO's class names, "
            "and no COCO, Pascal VOC or CSV file. Add the file."
        )
    return {UNSPLIT: directory}


def _has_labels_of_other_classes(directory: Path, has_splits: bool) -> bool:
    """Return whether a label file shows that the subdirectories are not the classes.

    Class directories may have any file beside them, such as a model's predictions.
    """
    children = list_subdirectories(directory)
    if has_splits:
        children = list_subdirectories(*children)
    keys = {normalize_class_name(child.name) for child in children}
    if has_splits and keys <= set(_DATASET_DIRECTORY_NAMES):
        return True
    if csv_files := list_table_files(directory):
        labels: set[str] = set()
        for file in csv_files:
            with contextlib.suppress(EdgeAdaptError):
                labels |= list_csv_classes(file)
        if not labels or not keys.isdisjoint(map(normalize_class_name, labels)):
            return False
    try:
        splits = _read_label_files(directory, is_dataset=False)
        entries = splits.get("train") or next(iter(splits.values()), ())
        records = [item for item in entries if isinstance(item, Record)]
    except NoImagesError as error:
        # The file describes other data, unless the images are here under other paths.
        stems = {PureWindowsPath(name).stem for name in error.image_names}
        return not children or any(path.stem in stems for path in iter_images(directory))
    except EdgeAdaptError as error:
        return bool(csv_files) or isinstance(error, RecordError)
    has_other_names = keys.isdisjoint(normalize_class_name(item.label) for item in records)
    return bool(records) and has_other_names and not _is_index_of_directories(records, children)


def _is_index_of_directories(records: Sequence[Record], directories: Sequence[Path]) -> bool:
    """Return whether the labels of whole images correspond one to one to several `directories`."""
    if any(record.box for record in records):
        return False
    parents = {normalize_path(directory.absolute()) for directory in directories}
    pairs = {
        (record.label, frozenset(parents & {*normalize_path(record.image.absolute()).parents}))
        for record in records
    }
    labels, groups = map(set, zip(*pairs, strict=True))
    return all(groups) and 1 < len(pairs) == len(labels) == len(groups)


def _read_label_files(directory: Path, is_dataset: bool = True) -> Splits:
    """Read the label files in `directory` or its `annotations/`. Without any, return no splits."""
    if config_file := _find_yolo_config(directory):
        return read_yolo(config_file)
    directories = (directory, *list_subdirectories(directory, names=LABEL_DIRECTORY_NAMES))
    for candidate in reversed(directories):
        if _list_files(candidate, ".xml") or (candidate != directory and list_voc_files(candidate)):
            return read_voc(candidate)
    files = [file for item in directories for file in _list_files(item, ".json", ".csv", ".tsv")]
    splits: Splits = {}
    for file in files:
        file_splits = _read_label_file(file)
        if splits and (UNSPLIT in {*splits, *file_splits} or splits.keys() & file_splits.keys()):
            if {item.stem for item in files} <= {
                Path(name).stem for name, _ in list_entries(directory)
            }:
                raise EdgeAdaptError(
                    f"{directory} has one label file per image, as LabelMe writes. Export the "
                    "labels as COCO, YOLO, Pascal VOC or one CSV file."
                )
            listed_files = format_list(map(str, files), 4)
            raise EdgeAdaptError(f"{directory} has several label files. Pass one: {listed_files}.")
        splits |= file_splits
    if not splits and is_dataset and (class_list := _find_class_list(*directories)):
        return read_yolo_images(directory, class_list)
    return splits


def _read_label_file(file: Path) -> Splits:
    """Read one of a dataset's files. A test split may lack labels, which matters only if used."""
    try:
        return _READERS[file.suffix.lower()](file)
    except EdgeAdaptError as error:
        if find_split(file.stem) != "test":
            raise
        return {"test": _raise_on_iteration(error)}


def _raise_on_iteration(error: EdgeAdaptError) -> Records:
    yield from ()
    raise error


def _read_enclosing_yolo(directory: Path) -> Splits:
    """Read one split of a YOLO dataset, such as `images/val`, with the dataset's class names."""
    if "images" in directory.absolute().parts[-2:] or (directory / "images").is_dir():
        for relative_path in ("..", "../.."):
            root = normalize_path(directory / relative_path)
            if names_file := _find_yolo_config(root) or _find_class_list(root):
                return read_yolo_images(directory, names_file)
    return {}


def _find_yolo_config(directory: Path) -> Path | None:
    files = [
        file for file in _list_files(directory, *YAML_SUFFIXES) if "names" in read_label_text(file)
    ]
    return min(files, key=lambda file: file.stem.lower() != "data", default=None)


def _find_class_list(*directories: Path) -> Path | None:
    paths = (directory / name for directory in directories for name in CLASS_LIST_NAMES)
    return next(filter(Path.is_file, paths), None)


def _list_files(directory: Path, *suffixes: str) -> list[Path]:
    return sorted(
        path
        for path in directory.iterdir()
        if path.name.lower().endswith(suffixes)
        and not _OTHER_FILE_NAME.match(path.name)
        and path.is_file()
    )
