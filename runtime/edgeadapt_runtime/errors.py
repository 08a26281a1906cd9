"""Exception types, and the formatting of option names and URLs in their messages.

Every exception here is one that the user can fix. Its message names the cause and the remedy.
"""

import contextlib
import json
import os
import re
from collections.abc import Collection, Iterator
from typing import Any

# One slash is enough: a URL that was normalized as a path has lost the second.
_URL_SCHEME_PATTERN = r"\b([a-z][a-z0-9+.-]+:/+)"
# Some recorders take their parameters in the path, as in /user=admin&password=secret.
_PATH_VALUE = re.compile(r"(?<==)[^&]+")
# A query field without a name can be a token.
_QUERY_VALUE = re.compile(r"(?:^|(?<=&))([^&=]+=(?!=*(?:&|$)))?([^&]+)")
_REDACTED_VALUE = re.compile(r"\*{3}[.,:;)'\"]*")
_NO_VALUE = object()

# Process-wide, not a ContextVar, because worker threads also raise errors.
_uses_cli_option_names = False


class EdgeAdaptError(Exception):
    """The input, the options or the installation is invalid. URL credentials are redacted."""

    def __init__(self, message: str = "") -> None:
        super().__init__(redact_url_credentials(message))


class InvalidOptionError(EdgeAdaptError):
    """An option has an invalid value.

    Args:
        name: The option's keyword argument name, without dashes.
        value: The rejected value.
        requirement: The violated condition, such as "must be at least 2".
    """

    def __init__(self, name: str, value: object, requirement: str) -> None:
        shown_value = os.fspath(value) if isinstance(value, os.PathLike) else value
        super().__init__(f"{format_option(name)} {requirement}, got {shown_value!r}.")
        self.name = name
        self.value = value
        self.requirement = requirement

    def __reduce__(self) -> tuple[Any, ...]:
        # The default passes only the message to __init__, which would fail on unpickling.
        return type(self), (self.name, self.value, self.requirement)


class MissingDependencyError(EdgeAdaptError):
    """A library that the requested operation needs cannot be imported."""


class StreamError(EdgeAdaptError):
    """A video file, a camera or a network stream cannot be read."""


class StreamOverflow(StreamError):
    """With `every_frame=True`, frames arrive faster than they are consumed."""


class ImageError(EdgeAdaptError):
    """An image or frame cannot be decoded or has an invalid format."""


class BundleError(EdgeAdaptError):
    """A bundle is missing, corrupt, or from a newer release."""


class BackendError(EdgeAdaptError):
    """An inference backend cannot run the model on this machine."""


class SelfCheckError(BackendError):
    """A backend deterministically returns wrong outputs, or crashes, on this model."""


@contextlib.contextmanager
def use_cli_option_names(enabled: bool = True) -> Iterator[None]:
    """Make `format_option` return command-line flags, in every thread, within the context."""
    global _uses_cli_option_names
    previous = _uses_cli_option_names
    _uses_cli_option_names = enabled
    try:
        yield
    finally:
        _uses_cli_option_names = previous


def uses_cli_option_names() -> bool:
    """Return whether messages currently name options as command-line flags."""
    return _uses_cli_option_names


def format_flag(name: str) -> str:
    """Return the command-line flag of the keyword argument `name`."""
    return "--" + name.replace("_", "-")


def format_option(name: str, value: object = _NO_VALUE) -> str:
    """Format an option as the caller would write it. Call this when raising, not at import.

    Args:
        name: The option's keyword argument name, without dashes.
        value: The value to show, if any. On the command line, True gives a bare flag.

    Returns:
        For example `device="cpu"` for Python callers and `--device cpu` on the command line.
    """
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if _uses_cli_option_names:
        flag = format_flag(name)
        if value is _NO_VALUE or value is True:
            return flag
        text = ",".join(map(str, value)) if isinstance(value, tuple | list) else value
        return f"{flag} {text}"
    if value is _NO_VALUE:
        return name
    literal = json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)
    return f"{name}={literal}"


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raise InvalidOptionError unless the `value` of option `name` is in `choices`."""
    if value not in choices:
        raise InvalidOptionError(name, value, f"must be one of {', '.join(choices)}")


def redact_url_credentials(text: str, is_single_url: bool = False) -> str:
    """Replace the login and every parameter value of every URL in `text` with `***`.

    Args:
        text: Any text.
        is_single_url: Whether the URL extends to the end of `text`, and so may contain spaces.
    """

    def redact(match: re.Match[str]) -> str:
        login, has_login, location = match[2].rpartition("@")
        if re.search(r"\?|/.*=", login):
            # The "@" is either in a value or after a password, so both sides of it can be secret.
            return match[1] + "***"
        path, has_query, query = location.partition("?")
        path = _PATH_VALUE.sub(lambda value: _redact_value(value[0]), path)
        query = _QUERY_VALUE.sub(lambda field: (field[1] or "") + _redact_value(field[2]), query)
        return match[1] + ("***@" if has_login else "") + path + has_query + query

    pattern = _URL_SCHEME_PATTERN + ("(.*)" if is_single_url else r"(\S*)")
    return re.sub(pattern, redact, text, flags=re.I | re.S)


def _redact_value(value: str) -> str:
    """Return `***`, but keep the punctuation that follows an already redacted URL in a message."""
    return value if _REDACTED_VALUE.fullmatch(value) else "***"


def format_os_error(error: OSError) -> str:
    """Return a one-line message with the path, the cause and the remedy."""
    prefix = f"{error.filename}: " if error.filename else ""
    remedy = "Check the path, its permissions and the free space."
    return redact_url_credentials(f"{prefix}{error.strerror or error}. {remedy}")
