"""The `edgeadapt label` command."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

import click

import edgeadapt
from edgeadapt.cli.options import add_options
from edgeadapt.config import LabelConfig
from edgeadapt_runtime.cli.console import print_line, print_result
from edgeadapt_runtime.cli.options import json_option
from edgeadapt_runtime.utils.text import format_list

if TYPE_CHECKING:
    from edgeadapt.annotation.summary import AnnotationSummary


@click.command()
@add_options(LabelConfig)
@json_option
def label(as_json: bool, **options: Any) -> None:
    """Label the collected frames in a web browser.

    DIR is the --out directory of collect.

    \b
    Example:
      edgeadapt label ./camera
    """
    result = edgeadapt.label(**options, on_ready=print_url_json if as_json else print_instructions)
    print_result(result, as_json, print_label_result)


def print_url_json(url: str) -> None:
    """Print the page's URL as one line of JSON."""
    print_line(json.dumps({"url": url}))


def print_instructions(url: str) -> None:
    """Print the page's URL, and how to reach it through an SSH tunnel."""
    from urllib.parse import urlsplit  # Imported here to keep `--help` fast.

    port = urlsplit(url).port
    print_line(f"Open {url}")
    print_line(
        f"From another computer, first run: ssh -N -L {port}:127.0.0.1:{port} USER@THIS-HOST"
    )
    print_line(
        "Each label is saved immediately. To stop, press Finish on the page, or Ctrl-C here."
    )


def print_label_result(result: AnnotationSummary) -> None:
    """Print the shots of each class and, if it can run, the `fit` command."""
    shot_counts = format_list(f"{name} {count}" for name, count in result.shots.items())
    print_line(f"Shots: {shot_counts or 'none'}. Still to label: {result.waiting}.")
    if result.problem:
        print_line(f"Not ready to fit. {result.problem}")
        return
    if result.few_shots:
        print_line(
            f"One shot or none: {format_list(result.few_shots)}. Collect again to find more."
        )
    print_line(f"Next: {result.command}")
