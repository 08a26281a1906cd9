"""Terminal output that both command lines share: errors, escaped text, tables and JSON."""

import contextlib
import dataclasses
import json
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import click

from edgeadapt_runtime.errors import (
    EdgeAdaptError,
    format_os_error,
    redact_url_credentials,
    use_cli_option_names,
)
from edgeadapt_runtime.utils.progress import enable_progress
from edgeadapt_runtime.utils.text import escape_control_characters


class CommandGroup(click.Group):
    """A Click group that shows progress, handles SIGTERM, and prints user errors in one line."""

    def invoke(self, ctx: click.Context) -> Any:
        """Run the subcommand, with options named as flags in its messages."""
        try:
            with use_cli_option_names(), enable_progress(), _interrupt_on_sigterm():
                return super().invoke(ctx)
        except EdgeAdaptError as error:
            raise click.ClickException(escape_control_characters(str(error))) from error
        except click.UsageError as error:  # Its message may quote a URL with a password.
            vars(error)["message"] = redact_url_credentials(error.message)
            raise
        except BrokenPipeError:
            raise  # Click exits silently.
        except OSError as error:
            raise click.ClickException(escape_control_characters(format_os_error(error))) from error


@contextlib.contextmanager
def _interrupt_on_sigterm() -> Iterator[None]:
    """Raise KeyboardInterrupt on SIGTERM, so that a stopped service finishes its files."""
    if threading.current_thread() is not threading.main_thread():  # It cannot set a handler.
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler or signal.SIG_DFL)


@contextlib.contextmanager
def print_resume_hint_on_interrupt() -> Iterator[None]:
    """On Ctrl-C, tell the user that the command can be resumed."""
    try:
        yield
    except KeyboardInterrupt:
        click.echo("\nRun the same command again to resume from the saved state.", err=True)
        raise


def print_line(text: str = "") -> None:
    """Print one line to stdout, with control characters escaped."""
    click.echo(escape_control_characters(text))


def print_result(result: Any, as_json: bool, print_text: Callable[[Any], None]) -> None:
    """Print the dataclass `result` as JSON if `as_json` is set, and otherwise with `print_text`."""
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(result), default=os.fspath))
    else:
        print_text(result)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table whose first column is left-aligned and whose others are right-aligned."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(
            escape_control_characters(title), justify="right" if index else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*map(escape_control_characters, row))
    Console(markup=False, emoji=False, highlight=False).print(table)
