"""Click parameter types and options that both command lines share."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from edgeadapt_runtime.backends.registry import BACKEND_CHOICES, BACKEND_HELP
from edgeadapt_runtime.bundle.schema import DEFAULT_BUNDLE, PRECISION_HELP, PRECISIONS

PATH_TYPE = click.Path(path_type=Path, readable=False)


class NumberList(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """Numbers separated by commas or by `x`, converted to a tuple, or to a scalar if there is one.

    Args:
        name: The format shown in help and error messages, such as "WIDTHxHEIGHT".
        number_type: `int` or `float`.
        *allowed_counts: The accepted numbers of values.
    """

    def __init__(
        self, name: str, number_type: Callable[[str], float], *allowed_counts: int
    ) -> None:
        self.name = name
        self._number_type = number_type
        self._allowed_counts = allowed_counts

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        """Parse `value`, or raise a usage error."""
        try:
            numbers = tuple(self._number_type(part) for part in re.split("[,xX]", value))
        except ValueError:
            numbers = ()
        if len(numbers) not in self._allowed_counts:
            self.fail(f"expected {self.name}, not {value!r}.", param, ctx)
        return numbers[0] if len(numbers) == 1 else numbers


bundle_argument = click.argument("bundle", type=PATH_TYPE, default=DEFAULT_BUNDLE)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
backend_option = click.option(
    "--backend", type=click.Choice(BACKEND_CHOICES), default="auto", help=BACKEND_HELP
)
precision_option = click.option(
    "--precision", type=click.Choice(PRECISIONS), default="auto", help=PRECISION_HELP
)
regions_option = click.option(
    "--regions", type=PATH_TYPE, help="A JSON file of named regions to crop from each frame."
)
ca_file_option = click.option(
    "--ca-file", type=PATH_TYPE, help="A PEM certificate to trust for a camera's URL."
)
limit_option = click.option(
    "--limit", type=click.IntRange(1), metavar="N", help="Stop each stream after N frames."
)
