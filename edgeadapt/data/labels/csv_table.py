"""Parse a CSV file into named columns, whatever its separator, title rows and header spelling."""

import csv
import io
import itertools
import re
from dataclasses import dataclass
from pathlib import Path

from edgeadapt.data.labels.records import create_record_error, decode_label_file
from edgeadapt_runtime.errors import EdgeAdaptError

# Headers in order of preference, as `normalize_header` returns them.
_FILE_HEADERS = (
    *("filepath", "imagepath", "imgpath", "path", "filename", "file", "imagefile"),
    *("imagefilename", "imagename", "imgname", "fname", "image", "img", "imageurl", "url"),
    *("photo", "picture", "imageid", "id"),
)
_IMAGE_NAME = re.compile(r".\.(jpe?g|png|bmp|gif|p[gp]m|tiff?|webp|avif|hei[cf]|jp2)$", re.I)
_DELIMITERS = (",", ";", "\t", "|", " ")
_MAX_TITLE_ROWS = 20


@dataclass(frozen=True)
class Table:
    """The cells of a CSV file, without surrounding whitespace.

    Attributes:
        headers: The name of each column. It is empty if the file has none.
        file_column: The index of the column of image names.
        rows: Each non-empty row below the header, by the number that a spreadsheet shows for it.
        encoding: The codec that decoded the file.
    """

    headers: list[str]
    file_column: int
    rows: dict[int, list[str]]
    encoding: str


def normalize_header(header: str) -> str:
    """Return a key that ignores case, separators and a parenthesized remark."""
    return re.sub(r"\(.*\)|[\W_]", "", header.casefold())


def read_table(path: Path) -> Table:
    """Parse a CSV file that has a column of image names.

    Raises:
        EdgeAdaptError: No such column is found, or a row is malformed.
    """
    text, encoding = decode_label_file(path)
    for delimiter in _DELIMITERS:
        reader = csv.reader(
            io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True
        )
        rows = ((number, [cell.strip() for cell in row]) for number, row in enumerate(reader, 1))
        rows = (item for item in rows if any(item[1]))
        try:
            first_rows = dict(itertools.islice(rows, _MAX_TITLE_ROWS))
            if layout := _find_layout(first_rows):
                return _create_table(path, encoding, first_rows | dict(rows), *layout)
        except csv.Error as error:
            problem = f"{error}. Check for an unclosed quote."
            raise create_record_error(path, f"line {reader.line_num}", problem) from error
    raise EdgeAdaptError(
        f"{path} has no rows with an image and a label. It needs a header such as file,label, and "
        "one row per image."
    )


def _find_layout(rows: dict[int, list[str]]) -> tuple[int, int] | None:
    """Return the number of the header row, which is 0 without one, and the file column."""
    rows = {number: row for number, row in rows.items() if len(row) > 1}
    previous_number = 0
    named_layout = None
    for number, row in rows.items():
        image_columns = [index for index, cell in enumerate(row) if _IMAGE_NAME.search(cell)]
        if image_columns and not row[0].startswith("#"):
            if named_layout and named_layout[1] in image_columns:
                return named_layout
            return named_layout[0] if named_layout else previous_number, image_columns[0]
        keys = list(map(normalize_header, row))
        columns = [keys.index(header) for header in _FILE_HEADERS if header in keys]
        if columns and sum(map(bool, row)) > 1:
            named_layout = (number, columns[0])
        previous_number = number
    return named_layout


def _create_table(
    path: Path, encoding: str, rows: dict[int, list[str]], header_number: int, file_column: int
) -> Table:
    header_row = rows.get(header_number, [])
    column_count = max(len(header_row) or max(map(len, rows.values())), file_column + 1)
    data_rows = {}
    for number, row in rows.items():
        is_comment = row[0].startswith("#") and not any(map(_IMAGE_NAME.search, row))
        if number <= header_number or row == header_row or is_comment:
            continue
        if any(row[column_count:]):
            problem = (
                f"it has {len(row)} cells, but the header has {column_count}. An image has one "
                "label, which must be in quotes if it contains the separator."
            )
            raise create_record_error(path, f"row {number}", problem)
        data_rows[number] = (row + [""] * column_count)[:column_count]
    headers = (header_row + [""] * column_count)[:column_count]
    return Table(headers, file_column, data_rows, encoding)
