"""The `edgeadapt collect` command."""

from __future__ import annotations

import contextlib
import shlex
import sys
from typing import TYPE_CHECKING, Any

import click

import edgeadapt
from edgeadapt.cli.options import add_options
from edgeadapt.config import CollectConfig
from edgeadapt_runtime.cli.console import print_line, print_result
from edgeadapt_runtime.cli.options import json_option

if TYPE_CHECKING:
    from edgeadapt.workflows.collect import CollectResult


@click.command()
@add_options(CollectConfig)
@json_option
def collect(as_json: bool, **options: Any) -> None:
    """Select the frames to label, and keep an unlabelled pool.

    SOURCE is a video, a directory of images, a URL or a camera (camera:0). Without --duration, a
    camera is read until Ctrl-C. The model and input options are those of fit, and become part of
    the fit command that label prints.

    \b
    Examples:
      edgeadapt collect day.mp4 --out ./camera
      edgeadapt collect rtsp://yard/live --duration 2h --regions spaces.json --out ./yard
    """
    with contextlib.redirect_stdout(sys.stderr):  # Downloads and model files may print.
        result = edgeadapt.collect(**options)
    print_result(result, as_json, print_collect_result)


def print_collect_result(result: CollectResult) -> None:
    """Print the image counts, any warnings and the next command."""
    prefix = "Interrupted. " if result.interrupted else ""
    print_line(
        f"{prefix}Kept {result.kept} images, and dropped {result.duplicates} near-duplicates."
    )
    print_line(f"To label: {len(result.to_label)}. In the unlabelled pool: {result.unlabelled}.")
    if result.validation_requested:
        print_line(
            f"Held out for validation: {result.validation} of {result.validation_requested} "
            "requested."
        )
    if result.teacher_skip_reason:
        print_line(f"Warning: continued without a teacher. {result.teacher_skip_reason}.")
    if result.read_errors:
        print_line(f"Warning: {len(result.read_errors)} could not be read. {result.read_errors[0]}")
    print_line(f"Next: edgeadapt label {shlex.quote(str(result.out))}")
