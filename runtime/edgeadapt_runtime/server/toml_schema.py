"""Convert TOML tables to dataclasses whose fields are annotated with their parsers."""

from __future__ import annotations

import dataclasses
import difflib
import json
import re
import typing
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
# Takes a value and the directory that paths are relative to. Raises ValueError with a requirement.
Parser = Callable[[Any, Path], Any]


class InvalidKeyError(Exception):
    """The value at the dotted path `keys` violates `requirement`."""

    def __init__(self, requirement: str, *keys: str) -> None:
        super().__init__(f"{format_key(*keys)} {requirement}")
        self.requirement = requirement
        self.keys = keys


def format_key(*keys: str) -> str:
    """Return a dotted TOML key, with quotes where they are required."""
    return ".".join(
        key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else format_string(key) for key in keys
    )


def format_string(text: str) -> str:
    """Return `text` as a TOML string, which differs from JSON only in escaping DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def parse_table(schema: type[T], table: Any, directory: Path) -> T:
    """Create the dataclass `schema` from `table`, or raise `InvalidKeyError` or `ValueError`."""
    _check_table(table)
    hints = typing.get_type_hints(schema, include_extras=True)
    values = {}
    for key, value in table.items():
        if key not in hints:
            matches = difflib.get_close_matches(key, hints, 1)
            remedy = f"Did you mean {matches[0]}?" if matches else f"Use {', '.join(hints)}."
            raise InvalidKeyError(f"is not a known key. {remedy}", key)
        values[key] = _parse_value(key, hints[key].__metadata__[0], value, directory)
    for field in dataclasses.fields(schema):  # type: ignore[arg-type]
        if field.name not in values and field.default is field.default_factory:
            raise InvalidKeyError("is required.", field.name)
    return schema(**values)


def create_table_parser(schema: type[Any]) -> Parser:
    """Return the parser of a table that has the keys of the dataclass `schema`."""
    return lambda value, directory: parse_table(schema, value, directory)


def create_mapping_parser(parser: Parser) -> Parser:
    """Return the parser of a table that has any keys, and values that `parser` accepts."""

    def parse(table: Any, directory: Path) -> dict[str, Any]:
        _check_table(table)
        return {key: _parse_value(key, parser, value, directory) for key, value in table.items()}

    return parse


def create_number_parser(minimum: float, maximum: float, *, integer: bool = False) -> Parser:
    """Return the parser of a number from `minimum` to `maximum`, inclusive."""

    def parse(value: Any, directory: Path) -> float:
        is_number = type(value) is int or (type(value) is float and not integer)
        if not (is_number and minimum <= value <= maximum):
            kind = "an integer" if integer else "a number"
            raise ValueError(f"must be {kind} from {minimum} to {maximum}, got {value!r}.")
        return value

    return parse


def create_choice_parser(choices: Collection[str]) -> Parser:
    """Return the parser of a string that is one of `choices`."""

    def parse(value: Any, directory: Path) -> str:
        if parse_string(value, directory) not in choices:
            raise ValueError(f"must be one of {', '.join(choices)}, got {value!r}.")
        return value

    return parse


def parse_string(value: Any, directory: Path) -> str:
    """Accept a non-empty string. The error omits the value, which can be a password."""
    if not isinstance(value, str) or not value.strip() or re.search(r"[\x00-\x1f]", value):
        raise ValueError("must be a non-empty string in quotes, without control characters.")
    return value


def parse_boolean(value: Any, directory: Path) -> bool:
    """Accept `true` or `false`."""
    if not isinstance(value, bool):
        raise ValueError(f"must be true or false, without quotes, got {value!r}.")
    return value


def parse_path(value: Any, directory: Path) -> Path:
    """Return the path relative to `directory`. Symbolic links are not resolved."""
    text = parse_string(value, directory)
    return Path.home() / text[2:] if text.startswith("~/") else directory / text


def _check_table(value: Any) -> None:
    if not isinstance(value, dict):
        raise ValueError("must be a table: a [header], followed by its keys.")


def _parse_value(key: str, parser: Parser, value: Any, directory: Path) -> Any:
    try:
        return parser(value, directory)
    except InvalidKeyError as error:
        raise InvalidKeyError(error.requirement, key, *error.keys) from None
    except ValueError as error:
        raise InvalidKeyError(str(error), key) from None
