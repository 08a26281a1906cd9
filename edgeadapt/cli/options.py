"""Derive a command's Click parameters from its dataclass in `edgeadapt.config`."""

import os
import re
from collections.abc import Callable, Collection
from typing import Any, get_args, get_origin

import click

from edgeadapt.option_schema import Config, Declaration, list_declarations
from edgeadapt_runtime.cli.options import PATH_TYPE, NumberList
from edgeadapt_runtime.errors import format_flag

Command = Callable[..., Any]


def add_options(config_class: type[Config]) -> Callable[[Command], Command]:
    """Return a decorator that adds a Click parameter for each field of `config_class`.

    The command receives each value under the field's name. Python-only fields are omitted.
    """
    declarations = [item for item in list_declarations(config_class) if item.option.cli]
    flag_names = {item.parameter.name for item in declarations if item.option.cli != "argument"}

    def decorate(command: Command) -> Command:
        for declaration in reversed(declarations):  # Decorators apply from the bottom up.
            command = _create_parameter_decorator(declaration, flag_names)(command)
        return command

    return decorate


def _create_parameter_decorator(
    declaration: Declaration, flag_names: Collection[str]
) -> Callable[[Command], Command]:
    parameter, option = declaration
    settings = {"type": _get_click_type(declaration), "metavar": option.metavar}
    if parameter.default is parameter.empty:
        settings["required"] = True
    elif parameter.default is not None:
        settings["default"] = parameter.default
    if option.cli == "argument":
        return click.argument(parameter.name, **settings)
    if settings["type"] is bool:
        # Click 8.2.0 never sets a flag that has an explicit type.
        settings |= {"is_flag": True, "type": None}
    return click.option(
        format_flag(parameter.name),
        multiple=option.cli == "repeated",
        show_default=True,
        help=_format_help(option.help, flag_names),
        **settings,
    )


def _get_click_type(declaration: Declaration) -> Any:
    """Return the converter for the command-line text. A mixed union is left as text."""
    parameter, option = declaration
    if option.choices:
        return click.Choice(option.choices)
    if option.lengths and option.parse and option.metavar:
        return NumberList(option.metavar, option.parse, *option.lengths)
    if option.parse:
        return option.parse
    members = get_args(parameter.annotation) or (parameter.annotation,)
    value_types = {get_origin(member) or member for member in members} - {type(None)}
    if bool in value_types:
        return bool
    if os.PathLike in value_types:
        return PATH_TYPE
    return value_types.pop() if value_types in ({int}, {float}) else str


def _format_help(text: str, flag_names: Collection[str]) -> str:
    """Replace each backticked option name with its flag, and drop the other backticks."""
    return re.sub(
        r"`(\w+)`",
        lambda match: format_flag(match[1]) if match[1] in flag_names else match[1],
        text,
    )
