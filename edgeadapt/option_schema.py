"""The mechanism behind `edgeadapt.config`: option metadata, validation and keyword signatures.

An option is a field of a frozen dataclass, annotated with an `Option`:

    draws: Annotated[int, Option("Number of runs of each method.", minimum=1)] = 3

`accept_options` derives a public function's signature and docstring from those fields, and
`edgeadapt.cli.options.add_options` derives the Click parameters.
"""

import functools
import inspect
import os
import textwrap
from collections.abc import Callable, Iterable, Sequence, Sized
from dataclasses import MISSING, dataclass, fields
from inspect import Parameter
from numbers import Integral, Real
from types import NoneType
from typing import Any, NamedTuple, Self, SupportsFloat, get_args

from edgeadapt_runtime.errors import InvalidOptionError, check_choice

_DOCSTRING_WIDTH = 88


class Option(NamedTuple):
    """The help text, constraints and command-line form of one option.

    Attributes:
        help: Description for `--help` and the Python docstring. Write another option's name in
            backticks; `--help` shows it as a flag. If the default is None, say what None selects.
        python_help: Additional description for the Python docstring only.
        choices: The allowed values.
        minimum: Inclusive lower bound.
        maximum: Inclusive upper bound.
        lengths: The allowed lengths of a list of numbers. A scalar has length 1.
        check: Returns the requirement that a value violates, or None if the value is valid.
        parse: Converts the command-line text, or each item if `lengths` is set. By default the
            conversion follows from the field's type.
        metavar: Placeholder for the value in `--help`.
        cli: "option" for `--name VALUE`, "repeated" if that may be given several times,
            "argument" for a positional argument, or None for a Python-only option.
    """

    help: str
    python_help: str = ""
    choices: Sequence[str] = ()
    minimum: int | None = None
    maximum: int | None = None
    lengths: Sequence[int] = ()
    check: Callable[[Any], str | None] | None = None
    parse: Callable[[str], Any] | None = None
    metavar: str | None = None
    cli: str | None = "option"

    def convert(self, name: str, value: Any, value_type: Any) -> Any:
        """Return the value of a numeric option as built-in numbers, and any other value as is.

        Args:
            name: The option's name, for the error message.
            value: The caller's value, which may be a NumPy scalar or array.
            value_type: The option's type annotation.

        Returns:
            A number, or a tuple if `lengths` is set and there is not exactly one number.

        Raises:
            InvalidOptionError: `value` is not of the option's numeric or path type.
        """
        members = [item for item in get_args(value_type) or [value_type] if item is not NoneType]
        is_path_option = members == [str, os.PathLike[str]]
        if is_path_option and not isinstance(value, str | os.PathLike):
            raise InvalidOptionError(name, value, "must be a path")
        if hasattr(value, "tolist") and (self.lengths or int in members or float in members):
            value = value.tolist()
        try:
            if self.lengths:
                is_list = isinstance(value, Iterable) and not isinstance(value, str | bytes)
                convert_item = _convert_to_int if self.parse is int else float
                numbers = tuple(map(convert_item, value if is_list else [value]))
                return numbers[0] if len(numbers) == 1 else numbers
            if members == [int]:
                return _convert_to_int(value)
            if members == [float]:
                return _convert_to_number(value)
        except (TypeError, ValueError):
            if self.lengths:
                requirement = f"must consist of {'integers' if self.parse is int else 'numbers'}"
            else:
                requirement = "must be an integer" if int in members else "must be a number"
            raise InvalidOptionError(name, value, requirement) from None
        return value

    def validate(self, name: str, value: Any) -> None:
        """Raise `InvalidOptionError` if `value` violates a constraint of the option `name`."""
        if self.choices:
            check_choice(name, value, self.choices)
        is_number = isinstance(value, Real)
        if self.minimum is not None and not (is_number and value >= self.minimum):
            raise InvalidOptionError(name, value, f"must be at least {self.minimum}")
        if self.maximum is not None and not (is_number and value <= self.maximum):
            raise InvalidOptionError(name, value, f"must be at most {self.maximum}")
        if self.lengths and (len(value) if isinstance(value, Sized) else 1) not in self.lengths:
            expected_lengths = " or ".join(map(str, self.lengths))
            raise InvalidOptionError(name, value, f"must have {expected_lengths} numbers")
        if self.check and (requirement := self.check(value)):
            raise InvalidOptionError(name, value, requirement)


def _convert_to_number(value: Any) -> float:
    """Return `value` as an `int` or a `float`. Unlike `float()`, reject a string."""
    if isinstance(value, Integral):
        return int(value)
    if not isinstance(value, SupportsFloat) or isinstance(value, str):
        raise TypeError(value)
    return float(value)


def _convert_to_int(value: Any) -> int:
    """Return `value` as an `int`, if it is a number without a fractional part."""
    number = _convert_to_number(value)
    if not number.is_integer():
        raise ValueError(value)
    return int(number)


class Declaration(NamedTuple):
    """An option's Python parameter (name, kind, type and default) with its metadata."""

    parameter: Parameter
    option: Option


@dataclass(frozen=True)
class Config:
    """Base class of the option dataclasses. Converts and validates every field on construction."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is not None or field.default is not None:
                value_type, option = get_args(field.type)
                value = option.convert(field.name, value, value_type)
                option.validate(field.name, value)
                object.__setattr__(self, field.name, value)  # The dataclass is frozen.

    def to_keywords(self) -> dict[str, Any]:
        """Return the options by name, without copying the values."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @classmethod
    def select_from(cls, config: "Config", **overrides: Any) -> Self:
        """Build this class from the options that it shares with `config`, and `overrides`."""
        names = {field.name for field in fields(cls)}
        shared = {name: value for name, value in config.to_keywords().items() if name in names}
        return cls(**shared | overrides)


def list_declarations(config_class: Any) -> list[Declaration]:
    """Return the options of a `Config` subclass in documentation order.

    Positional options come first, in the constructor's order. Keyword-only options follow, those
    of a class before those that it inherits.
    """
    fields_by_name = {field.name: field for field in fields(config_class)}
    names = [name for name, field in fields_by_name.items() if not field.kw_only]
    for base in config_class.__mro__:
        names += [name for name in inspect.get_annotations(base) if name in fields_by_name]
    declarations = []
    for name in dict.fromkeys(names):
        field = fields_by_name[name]
        value_type, option = get_args(field.type)
        kind = Parameter.KEYWORD_ONLY if field.kw_only else Parameter.POSITIONAL_OR_KEYWORD
        default = Parameter.empty if field.default is MISSING else field.default
        parameter = Parameter(name, kind, default=default, annotation=value_type)
        declarations.append(Declaration(parameter, option))
    return declarations


def accept_options[**P, C, R](
    config_class: Callable[P, C],
) -> Callable[[Callable[[C], R]], Callable[P, R]]:
    """Return a decorator that turns `function(config)` into a function of the config's fields.

    The result has the signature of `config_class`, for type checkers and for `inspect`. Its
    docstring gains an `Args:` section before `Returns:`.
    """
    declarations = list_declarations(config_class)

    def decorate(function: Callable[[C], R]) -> Callable[P, R]:
        return_type = inspect.signature(function).return_annotation
        parameters = [declaration.parameter for declaration in declarations]
        signature = inspect.Signature(parameters, return_annotation=return_type)

        @functools.wraps(function)
        def call_with_config(*args: P.args, **kwargs: P.kwargs) -> R:
            try:
                # A partial bind first, to report a mistyped keyword and not the missing one.
                signature.bind_partial(*args, **kwargs)
                signature.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{function.__name__}() {error}") from None
            return function(config_class(*args, **kwargs))

        annotations = {parameter.name: parameter.annotation for parameter in parameters}
        call_with_config.__annotations__ = annotations | {"return": return_type}
        call_with_config.__doc__ = _insert_arguments(inspect.getdoc(function) or "", declarations)
        vars(call_with_config)["__signature__"] = signature
        return call_with_config

    return decorate


def _insert_arguments(docstring: str, declarations: Sequence[Declaration]) -> str:
    """Return `docstring` with a Google-style `Args:` section before `Returns:`."""
    lines = ["Args:"]
    for parameter, option in declarations:
        text = f"{parameter.name}: {option.help} {option.python_help}".rstrip()
        if parameter.default is not parameter.empty and parameter.default is not None:
            default = getattr(parameter.default, "__name__", repr(parameter.default))
            text += f" Default: {default}."
        lines += textwrap.wrap(
            text,
            _DOCSTRING_WIDTH,
            initial_indent=" " * 4,
            subsequent_indent=" " * 8,
            break_on_hyphens=False,
        )
    description, separator, remainder = docstring.partition("\n\nReturns:")
    return f"{description}\n\n" + "\n".join(lines) + separator + remainder
