"""The `edgeadapt fleet` command."""

from __future__ import annotations

import contextlib
import sys
from typing import TYPE_CHECKING, Any

import click

import edgeadapt
from edgeadapt.cli.options import add_options
from edgeadapt.config import FleetConfig
from edgeadapt_runtime.cli.console import (
    print_line,
    print_result,
    print_resume_hint_on_interrupt,
    print_table,
)
from edgeadapt_runtime.cli.options import json_option

if TYPE_CHECKING:
    from edgeadapt.workflows.fleet.results import CameraResult, FleetResult


@click.command()
@add_options(FleetConfig)
@json_option
def fleet(as_json: bool, **options: Any) -> None:
    """Fit and export a bundle for each of many cameras.

    ROOT has a directory for each camera, with shots/ and optionally unlabelled/ and validation/. A
    camera is skipped if its inputs have not changed since the last run. The exit status is 1 if
    any camera failed.

    \b
    Examples:
      edgeadapt fleet ./site --model ./my-model --out ./bundles --deploy ./deploy
      edgeadapt fleet ./site --model ./my-model --out ./bundles --address head:6379
    """
    with contextlib.redirect_stdout(sys.stderr), print_resume_hint_on_interrupt():
        result = edgeadapt.fleet(**options, on_camera=print_camera_progress)
    print_result(result, as_json, print_fleet_result)
    if result.failed:
        sys.exit(1)


def print_camera_progress(camera: CameraResult, finished_count: int, camera_count: int) -> None:
    """Print one line for a camera that has finished."""
    print_line(f"[{finished_count}/{camera_count}] {camera.name}: {camera.status}")


def print_fleet_result(result: FleetResult) -> None:
    """Print a table of the cameras, their errors and the totals."""
    rows = (
        [
            camera.name,
            camera.status,
            _format_accuracy(camera.before),
            _format_accuracy(camera.after),
            "; ".join(camera.warnings),
        ]
        for camera in result.cameras
    )
    print_table(["camera", "status", "before", "after", "warnings"], rows)
    if any(camera.status != "failed" and camera.outcome is None for camera in result.cameras):
        print_line("With --method lccs, only a camera with a validation directory is evaluated.")
    for camera in result.cameras:
        if camera.status == "failed":
            print_line(f"{camera.name} failed: {camera.error}")
    totals = f"{result.done} adapted, {result.unchanged} unchanged and {result.failed} failed"
    print_line(f"{totals}, in {result.seconds:.0f} s. Report: {result.report}")


def _format_accuracy(accuracy: float | None) -> str:
    return "-" if accuracy is None else f"{accuracy:.0%}"
