"""Format library errors, lists and untrusted names for messages, and compare class names."""

import re
import unicodedata
from collections.abc import Iterable

_MAX_SUMMARY_LENGTH = 200
# Control codes, bidirectional overrides, and the surrogates that encode non-UTF-8 bytes.
_UNSAFE_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def summarize_error(error: BaseException) -> str:
    """Return the first line of a library's error, for quoting inside another message."""
    lines = str(error).strip().splitlines()
    return lines[0][:_MAX_SUMMARY_LENGTH].rstrip(".: ") if lines else type(error).__name__


def format_list(names: Iterable[str], max_count: int = 8) -> str:
    """Join the first `max_count` names with commas, and append the count of the remainder."""
    items = list(names)
    remainder = f" and {len(items) - max_count} more" if len(items) > max_count else ""
    return ", ".join(items[:max_count]) + remainder


def escape_control_characters(text: str) -> str:
    """Escape the characters with which a file or class name could control the terminal."""
    return _UNSAFE_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def normalize_class_name(name: str) -> str:
    """Return a key that is equal for names that differ only in case, Unicode form or separators."""
    return re.sub(r"[\s_-]", " ", unicodedata.normalize("NFC", name).casefold().strip())
