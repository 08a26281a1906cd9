"""The `diagnose` command and its terminal summary."""

from __future__ import annotations

import contextlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import edgeadapt
from edgeadapt.cli.options import add_options
from edgeadapt.config import DiagnoseConfig
from edgeadapt_runtime.cli.console import print_line, print_result, print_table
from edgeadapt_runtime.cli.options import json_option

if TYPE_CHECKING:
    from edgeadapt.workflows.diagnose import DiagnoseResult


@click.command()
@add_options(DiagnoseConfig)
@json_option
def diagnose(as_json: bool, **options: Any) -> None:
    """Measure the shift of a model's BatchNorm statistics.

    Compares each layer's running mean and standard deviation with those of the images in --data.
    MODEL_OR_BUNDLE takes the same forms as fit's --model.

    \b
    Example:
      edgeadapt diagnose ./my-model --data ./frames
    """
    options["plot"] = options["plot"] or _find_unused_plot_path()
    DiagnoseConfig(**options)  # Report invalid options before the slow import of torch.
    with contextlib.redirect_stdout(sys.stderr):
        result = edgeadapt.diagnose(**options)
    print_result(result, as_json, print_diagnose_result)


def print_diagnose_result(result: DiagnoseResult) -> None:
    """Print each layer's estimation shift, ending with the advice."""
    rows = (
        [layer.name, f"{layer.esm_mean:.3g}", f"{layer.esm_std:.3g}", f"{layer.relative:.2f}"]
        for layer in result.layers
    )
    print_table(["layer", "ESM of mean", "ESM of std", "relative shift"], rows)
    print_line("ESM (estimation shift magnitude) is the L2 distance from the stored statistics.")
    print_line(
        f"On {result.count} images, the median channel is shifted by {result.early:.2f} standard "
        f"deviations in the early layers, and by {result.deep:.2f} in the deep ones. "
        f"Plot: {result.plot}"
    )
    print_line(result.advice)


def _find_unused_plot_path() -> Path:
    path = Path("estimation-shift.png")
    number = 1
    while path.exists():
        number += 1
        path = Path(f"estimation-shift-{number}.png")
    return path
