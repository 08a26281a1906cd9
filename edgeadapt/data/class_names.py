"""Parse class lists: the `classes` option, and the names that model files store."""

import ast
import contextlib
import csv
import io
import json
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from edgeadapt.data.class_mapping import index_class_names
from edgeadapt.data.labels.yolo import YAML_SUFFIXES, load_yolo_config
from edgeadapt_runtime.errors import EdgeAdaptError, format_option
from edgeadapt_runtime.utils.text import normalize_class_name, summarize_error

# The keys under which files and metadata store class names, in order of priority.
CLASS_NAME_KEYS = (
    *("class_to_idx", "idx_to_class", "names", "labels", "classes", "class_names"),
    *("label_names", "id2label", "CLASSES"),
)
_MAX_FILE_BYTES = 4 << 20
_INDEX_PATTERN = r"(?P<index>\d{1,6})"
_NUMBERED_LINES = (
    re.compile(_INDEX_PATTERN + r"(?: *[,;:\t]|[.)] | +- | )\s*(?P<name>\S.*)"),
    re.compile(r"(?P<name>.*\S)(?:[,;\t]|: )\s*" + _INDEX_PATTERN),
)
_TABLE_ROW = re.compile(r'"?\d{1,6}"? *([,;\t])\s*([^\d\s]|.*\1)')
_NAME_COLUMN = re.compile(r"((class|label|display|category)[ _]?)?name|class|label|category", re.I)
_NAME_THEN_INDEX_HEADER = re.compile(
    rf"({_NAME_COLUMN.pattern})[,;\t] *((class|label)[ _]?)?(id|idx|index)", re.I
)
_SYNSET_PREFIX = re.compile(r"^n[0-9]{8}[,;:\s]+(?=\S)")
_ASSIGNMENT_PREFIX = re.compile(r"\s*\w+\s*=\s*(?=[\[({])")
_LITERAL_START = re.compile(r"""\s*([\[(]\s*["'\[{]|\{)""")


def read_class_names(classes: str | os.PathLike[str] | Sequence[str]) -> list[str]:
    """Return the class names that `classes` specifies, stripped and NFC-normalized.

    Args:
        classes: A sequence of names, a comma-separated string, or the path of a file. The file
            has one name per line, with an optional index or synset id, or one delimited row, or a
            JSON or Python value that `convert_to_class_names` accepts, or is a YOLO `data.yaml`.

    Raises:
        EdgeAdaptError: If `classes` cannot be parsed, or a name is empty, or a name is repeated
            other than in a file.
    """
    if not isinstance(classes, str | os.PathLike):
        names = [str(name) for name in classes]
    elif os.path.isfile(classes):  # noqa: PTH113 (Path.is_file raises on a long list of names)
        names = _read_class_file(Path(classes))
    elif isinstance(classes, str) and isinstance(literal := parse_literal(classes), list):
        names = [str(name) for name in literal]
    elif isinstance(classes, str) and "," in classes:
        names = _split_row(classes, ",")
    else:
        raise EdgeAdaptError(
            f"{format_option('classes', classes)} is neither a file nor a list. "
            "Pass comma-separated names, or a text file with one name per line."
        )
    names = [unicodedata.normalize("NFC", name.strip()) for name in names]
    if "" in names:
        raise EdgeAdaptError(
            f"Name {names.index('') + 1} in {format_option('classes')} is empty. Fill it in."
        )
    index_class_names(names, format_option("classes"))  # Raises on duplicate names.
    return names


def format_class_names(names: Iterable[str]) -> str:
    """Return the comma-separated string that `read_class_names` parses to `names`."""
    buffer = io.StringIO()
    csv.writer(buffer).writerow(names)
    row = buffer.getvalue().removesuffix("\r\n")
    # A string without a comma would be read as a path.
    return row if "," in row else f"{row},"


def parse_literal(text: str) -> Any:
    """Parse JSON or a Python literal, without running code. Return None if `text` is neither."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None


def convert_to_class_names(value: object) -> list[str]:
    """Return the names in output order, without synset ids, and with a suffix on repeated ones.

    Args:
        value: A list of names, or a mapping from indices to names or from names to indices. The
            indices start at 0 or 1. A name may be a pair of a synset id and the name.

    Raises:
        ValueError: If `value` has another form, or an index is missing or repeated.
    """
    if isinstance(value, Mapping):
        pairs = list(value.items())
        has_index_keys = all(str(key).isdecimal() for key in value)
        # In {"10": 0, "20": 1}, the keys are directory names.
        if not has_index_keys or all(isinstance(item, int) for item in value.values()):
            pairs = [(index, name) for name, index in pairs]
        if not all(str(index).isdecimal() for index, _ in pairs):
            raise ValueError("it does not map between class indices and names")
        value = _sort_by_index([(int(index), name) for index, name in pairs])
    if not isinstance(value, list | tuple):
        raise ValueError("it is not a list of names")
    names = [
        item[1] if isinstance(item, list | tuple) and len(item) == 2 else item for item in value
    ]
    if not all(isinstance(name, str | int | float) for name in names):
        raise ValueError("it is not a list of names")
    return _rename_duplicates([_SYNSET_PREFIX.sub("", str(name).strip()) for name in names])


def _sort_by_index(pairs: Sequence[tuple[int, Any]]) -> list[Any]:
    """Order (index, name) pairs, whose indices must be consecutive from 0 or 1."""
    names_by_index = dict(pairs)
    first_index = 0 if 0 in names_by_index else 1
    indices = range(first_index, first_index + len(pairs))
    for index in indices:
        if index not in names_by_index:
            raise ValueError(f"it has {len(pairs)} names, but none with index {index}")
    return [names_by_index[index] for index in indices]


def _rename_duplicates(names: Sequence[str]) -> list[str]:
    """Append " (2)" to the second occurrence of a name, and so on. ImageNet has two cranes."""
    counts: Counter[str] = Counter()
    unique_names = []
    for name in names:
        key = normalize_class_name(name)
        counts[key] += 1
        unique_names.append(name if counts[key] == 1 else f"{name} ({counts[key]})")
    return unique_names


def _read_class_file(path: Path) -> list[str]:
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise EdgeAdaptError(
            f"{path} exceeds the limit of {_MAX_FILE_BYTES >> 20} MB for a list of classes. "
            "Pass a text file with one name per line."
        )
    try:
        text = path.read_text(encoding=json.detect_encoding(path.read_bytes()))
    except UnicodeDecodeError as error:
        raise EdgeAdaptError(
            f"{path} is not UTF-8 ({summarize_error(error)}). Save it as UTF-8."
        ) from error
    try:
        suffix = path.suffix.lower()
        is_yaml = suffix in YAML_SUFFIXES
        content = load_yolo_config(path)["names"] if is_yaml else _parse_class_file(text, suffix)
        names = convert_to_class_names(content)
        if not names or "\0" in text:
            raise ValueError("it is empty, or not UTF-8")
    except (ValueError, RecursionError, csv.Error) as error:
        raise EdgeAdaptError(
            f"Cannot read the classes in {path}: {summarize_error(error)}. "
            "Put one name on each line."
        ) from error
    return names


def _parse_class_file(text: str, suffix: str) -> object:
    """Return the file's content in a form that `convert_to_class_names` accepts."""
    assignment = _ASSIGNMENT_PREFIX.match(text)
    source = text[assignment.end() :] if assignment else text
    literal = parse_literal(source)
    if isinstance(literal, dict):
        nested_values = (literal.get(key) for key in CLASS_NAME_KEYS)
        return next((value for value in nested_values if isinstance(value, dict | list)), literal)
    if isinstance(literal, list) or (isinstance(literal, tuple) and source.lstrip()[0] == "("):
        return literal
    if assignment or _LITERAL_START.match(source) or suffix in (".json", ".py"):
        raise ValueError("it is not a valid JSON or Python list or mapping")
    names = _parse_lines(text)
    if suffix in (".csv", ".tsv") and _has_multiple_columns(text, names):
        raise ValueError("it has several columns")
    return names


def _has_multiple_columns(text: str, names: list[str]) -> bool:
    """Return whether every name contains the same delimiter, in a table without quoting."""
    if '"' in text or not names:
        return False
    return any(all(delimiter in name for name in names) for delimiter in ",;\t")


def _parse_lines(text: str) -> list[str]:
    # A spreadsheet pads rows and columns with delimiters.
    stripped_lines = (line.strip().strip(",;\t ") for line in text.split("\n"))
    lines = [
        _SYNSET_PREFIX.sub("", line)
        for line in stripped_lines
        if line and not line.startswith("```")
    ]
    if len(lines) == 1:
        delimiter = next((character for character in "\t;" if character in lines[0]), ",")
        return _split_row(lines[0], delimiter)
    if lines and _NAME_THEN_INDEX_HEADER.fullmatch(lines[0]):
        del lines[0]
    if names := _parse_indexed_table(lines):
        return names
    return [_remove_quotes(name) for name in _parse_numbered_lines(lines) or lines]


def _parse_indexed_table(lines: list[str]) -> list[str] | None:
    """Return the names of a table whose first column is the index, or None for any other text.

    Lines above the first row are titles, except that the last may be a header.

    Raises:
        ValueError: If a row has no index, or an index is missing.
    """
    matches = {
        offset: match for offset, line in enumerate(lines) if (match := _TABLE_ROW.match(line))
    }
    if len(matches) < 2:
        return None
    first_offset = min(matches)
    delimiter = matches[first_offset][1]
    header = _split_row(lines[first_offset - 1], delimiter) if first_offset else []
    name_columns = (column for column, cell in enumerate(header) if _NAME_COLUMN.fullmatch(cell))
    name_column = next(filter(None, name_columns), None) if len(header) > 2 else None
    pairs = []
    for line in lines[first_offset:]:
        cells = _split_row(line, delimiter)
        if not cells[0].strip().isdecimal() or len(cells) <= (name_column or 1):
            raise ValueError(f"the row {line!r} lacks an index or a name")
        # Without a header, further delimiters are part of the name, as in ImageNet's.
        name = (
            cells[name_column]
            if name_column
            else _remove_quotes(line.partition(delimiter)[2].strip())
        )
        pairs.append((int(cells[0]), name))
    return _sort_by_index(pairs)


def _parse_numbered_lines(lines: list[str]) -> list[str] | None:
    """Return the names in index order, or None if the lines are not numbered consecutively."""
    for pattern in _NUMBERED_LINES:
        matches = [match for line in lines if (match := pattern.fullmatch(line))]
        if len(matches) != len(lines):
            continue
        # In "1 star", "2 stars" and "3 stars", the numbers are part of the names.
        stems = {match["name"].casefold().removesuffix("s") for match in matches}
        if 2 * len(stems) <= len(lines):
            return None
        with contextlib.suppress(ValueError):
            return _sort_by_index([(int(match["index"]), match["name"]) for match in matches])
    return None


def _remove_quotes(name: str) -> str:
    """Remove the quotes that a spreadsheet or Python's `repr` adds. A text editor adds none."""
    if name.startswith("'") and isinstance(literal := parse_literal(name), str):
        return literal
    cells = _split_row(name, ",") if name.startswith('"') else [name]
    if len(cells) > 1:
        raise ValueError("it has several columns")
    return cells[0]


def _split_row(line: str, delimiter: str) -> list[str]:
    row = line.strip().rstrip(delimiter)
    return next(csv.reader([row], delimiter=delimiter, skipinitialspace=True), [])
