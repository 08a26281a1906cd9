"""Read a CSV file of images and their labels, with optional columns for a box and a split."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from edgeadapt.data.bounding_box import BoundingBox
from edgeadapt.data.labels.csv_table import Table, normalize_header, read_table
from edgeadapt.data.labels.image_paths import find_images
from edgeadapt.data.labels.records import (
    FALLBACK_ENCODING,
    Note,
    Record,
    RecordError,
    Records,
    Skipped,
    Splits,
    create_record_error,
    find_split,
    parse_image_size,
    parse_number,
    parse_split,
)
from edgeadapt_runtime.errors import EdgeAdaptError
from edgeadapt_runtime.utils.text import format_list

# Headers in order of preference, as `normalize_header` returns them.
_LABEL_HEADERS = (
    *("labelname", "classname", "categoryname", "label", "labels", "classlabel", "class"),
    *("classes", "choice", "category", "target", "tag", "tags", "labelid", "classid"),
)
_LABEL_FILE_NAME = re.compile("label|class|annot|truth", re.IGNORECASE)
_SPLIT_HEADERS = ("split", "subset", "set", "dataset", "partition")
_CORNER_HEADERS = (
    ("xmin", "ymin", "xmax", "ymax"),
    ("x1", "y1", "x2", "y2"),
    ("left", "top", "right", "bottom"),
    ("xtl", "ytl", "xbr", "ybr"),
)
_POSITION_AND_SIZE_HEADERS = (
    ("bboxx", "bboxy", "bboxwidth", "bboxheight"),
    ("x", "y", "w", "h"),
    ("x", "y", "width", "height"),
    ("left", "top", "width", "height"),
)
_BOX_HEADER = re.compile("b(ounding)?box.*|[xy](min|max|center|centre)|(center|centre|min|max)[xy]")
_BOX_HINT = "For boxes, give the columns xmin,ymin,xmax,ymax or x,y,width,height, in pixels."
_ENCODING_HINT = (
    "is not Unicode text, so it was read as Windows-1252. If {} misspelled, save the file as UTF-8 "
    "(in Excel: CSV UTF-8)."
)
_FLAG_WORDS = {"": "0", "false": "0", "true": "1"}
# How spreadsheets and data frames write an empty cell, and Roboflow's name for no class.
_MISSING_LABELS = ("", "nan", "null", "n/a", "#n/a", "unlabeled")


def read_csv(path: Path) -> Splits:
    """Return the rows of a CSV file, by the split that a column or the file's name states."""
    columns = _read_columns(path)
    split_column = columns.find_split_column()
    groups: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for number, row in columns.table.rows.items():
        split = find_split(path.stem) if split_column is None else parse_split(row[split_column])
        if split_column is not None and row[split_column] and not split:
            problem = f"the split must be train, val or test, got {row[split_column]!r}."
            raise create_record_error(path, f"row {number}", problem)
        groups[split][f"row {number}"] = row
    if not groups:
        raise EdgeAdaptError(f"{path} has no rows below its header.")
    return {split: _iter_records(columns, rows, split) for split, rows in groups.items()}


def list_csv_classes(path: Path) -> set[str]:
    """Return the class names in a CSV file, without checking its rows.

    A second column such as `camera` may be metadata, so the header or the file's name must say that
    it holds labels. Otherwise the result is empty.
    """
    columns = _read_columns(path)
    first_column, *other_columns = columns.find_label_columns()
    if other_columns:
        return set(columns.table.headers)
    if columns.find(*_LABEL_HEADERS) is None and not _LABEL_FILE_NAME.search(path.stem):
        return set()
    return {row[first_column] for row in columns.table.rows.values()}


@dataclass(frozen=True)
class _Columns:
    """Finds the columns of a table by their normalized headers, `keys`."""

    path: Path
    table: Table
    keys: list[str]

    def find(self, *headers: str) -> int | None:
        """Return the column of the first of `headers` that the table has."""
        for header in headers:
            if self.keys.count(header) > 1:
                raise EdgeAdaptError(f"{self.path} has two {header!r} columns. Remove one.")
            if header in self.keys:
                return self.keys.index(header)
        return None

    def find_group(self, groups: Sequence[Sequence[str]]) -> list[int]:
        """Return the columns of the first complete group of headers, if any."""
        complete = (group for group in groups if set(group) <= set(self.keys))
        return [self.keys.index(header) for header in next(complete, ())]

    def find_split_column(self) -> int | None:
        """Return the column that names the splits, if there is one."""
        column = self.find(*_SPLIT_HEADERS)
        if column is None or not any(parse_split(row[column]) for row in self.table.rows.values()):
            return None
        return column

    def find_label_columns(self) -> list[int]:
        """Return the column of class names, or the one-hot columns."""
        if (column := self.find(*_LABEL_HEADERS)) is not None:
            return [column]
        rows = self.table.rows.values()
        excluded_columns = (self.table.file_column, self.find_split_column())
        columns = [
            index
            for index, key in enumerate(self.keys)
            if index not in excluded_columns and (key or any(row[index] for row in rows))
        ]
        if len(columns) == 1:
            return columns
        flag_counts = {
            index: sum(_parse_flag(row[index]) is not None for row in rows) for index in columns
        }
        flag_columns = [
            index for index in columns if self.keys[index] and 2 * flag_counts[index] > len(rows)
        ]
        # Columns of unrelated flags leave most rows without a class.
        set_count = sum(any(_parse_flag(row[index]) for index in flag_columns) for row in rows)
        if len(flag_columns) > 1 and (flag_columns == columns or 2 * set_count > len(rows)):
            return flag_columns
        headers = format_list(filter(None, self.table.headers)) or "no header"
        raise EdgeAdaptError(
            f"{self.path} has no label column (found: {headers}). Name it 'label' in the header. "
            f"{_BOX_HINT}"
        )

    def check_no_box_columns(self) -> None:
        """Raise if a column describes boxes, so that their labels are not given to whole images."""
        for index, key in enumerate(self.keys):
            if _BOX_HEADER.fullmatch(key) and any(row[index] for row in self.table.rows.values()):
                raise EdgeAdaptError(
                    f"{self.path} has the column {self.table.headers[index]!r}, but no supported "
                    f"box layout. {_BOX_HINT} To classify whole images, remove the column."
                )


def _read_columns(path: Path) -> _Columns:
    table = read_table(path)
    return _Columns(path, table, list(map(normalize_header, table.headers)))


def _iter_records(columns: _Columns, rows: dict[str, list[str]], split: str) -> Records:
    path = columns.path
    file_column = columns.table.file_column
    labels = _read_labels(columns, rows)
    references: dict[str, tuple[Path, str]] = {}
    for location, row in rows.items():
        if labels[location].lower() in _MISSING_LABELS:
            del labels[location]
            yield Skipped(path, location, "rows without a label")
        elif not row[file_column]:
            raise create_record_error(path, location, "it has a label, but no image.")
        else:
            references.setdefault(row[file_column], (path, location))
    images = _find_csv_images(columns, references, split)
    uncertain_names = sorted({label for label in labels.values() if not label.isascii()})
    if uncertain_names and columns.table.encoding == FALLBACK_ENCODING:
        subject = f"a class name ({format_list(uncertain_names)}) is"
        yield Note(f"{path} {_ENCODING_HINT.format(subject)}")
    corner_columns = columns.find_group(_CORNER_HEADERS)
    box_columns = corner_columns or columns.find_group(_POSITION_AND_SIZE_HEADERS)
    if not box_columns:
        columns.check_no_box_columns()
    size_headers = [
        ("imagewidth", "imageheight"),
        *([("width", "height")] if corner_columns else []),
    ]
    size_columns = columns.find_group(size_headers)
    for location, label in labels.items():
        row = rows[location]
        box = None
        if any(cells := [row[index] for index in box_columns]):
            left, top, right, bottom = (parse_number(cell, path, location) for cell in cells)
            if not corner_columns:
                right += left
                bottom += top
            width, height = [row[index] for index in size_columns] or ("", "")
            size = parse_image_size(width, height, path, location)
            box = BoundingBox(left, top, right, bottom, size)
        yield Record(path, location, images[row[file_column]], label, box)


def _find_csv_images(
    columns: _Columns, references: dict[str, tuple[Path, str]], split: str
) -> dict[str, Path]:
    """Like `find_images`, but say so if the file's encoding may have changed the names."""
    try:
        return find_images(references, columns.path.parent, split)
    except RecordError as error:
        if columns.table.encoding != FALLBACK_ENCODING or all(map(str.isascii, references)):
            raise
        raise RecordError(f"{error} The file {_ENCODING_HINT.format('that name is')}") from error


def _read_labels(columns: _Columns, rows: dict[str, list[str]]) -> dict[str, str]:
    """Return the label of each row, which may be empty, or raise if a row has several."""
    label_columns = columns.find_label_columns()
    known_names = {row[label_columns[0]] for row in rows.values()}
    labels = {}
    for location, row in rows.items():
        if len(label_columns) > 1:
            flags = {
                columns.table.headers[index]: _parse_flag(row[index]) for index in label_columns
            }
            if invalid_names := [name for name, flag in flags.items() if flag is None]:
                problem = f"the one-hot column {invalid_names[0]!r} must be 0 or 1."
                raise create_record_error(columns.path, location, problem)
            names = [name for name, flag in flags.items() if flag] or [""]
        else:
            names = _split_labels(row[label_columns[0]], known_names, columns.path, location)
        if len(names) > 1:
            raise create_record_error(
                columns.path,
                location,
                f"{row[columns.table.file_column]} has several labels ({format_list(names)}), but "
                "a classifier predicts one. Keep one, or remove the row.",
            )
        labels[location] = names[0]
    return labels


def _parse_flag(cell: str) -> bool | None:
    """Return the value of a one-hot cell, or None if it is neither 0 nor 1."""
    try:
        return {0.0: False, 1.0: True}.get(float(_FLAG_WORDS.get(cell.lower(), cell)))
    except ValueError:
        return None


def _split_labels(cell: str, known_names: set[str], path: Path, location: str) -> list[str]:
    """Return the names in a cell. A separator is part of a name, unless it joins known names."""
    if "\n" in cell:
        problem = "the label has several lines. Keep one, or close the quote."
        raise create_record_error(path, location, problem)
    if re.match(r"\[\s*\{", cell):
        problem = "the label holds regions as JSON. Export boxes as COCO, YOLO or Pascal VOC."
        raise create_record_error(path, location, problem)
    if match := re.fullmatch(r'(?:\{"choices":\s*)?\[\s*(["\'].*|)\]\}?', cell):
        return [name for _, name in re.findall(r"""(["'])(.*?)\1""", match[1])] or [""]
    names = [name.strip() for name in re.split("[,;|]", cell)]
    return names if known_names.issuperset(names) else [cell]
