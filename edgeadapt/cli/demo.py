"""The `demo` command and its terminal summary."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from edgeadapt_runtime.cli.console import print_line, print_result, print_table
from edgeadapt_runtime.cli.options import PATH_TYPE, json_option

if TYPE_CHECKING:
    from edgeadapt.workflows.demo.pipeline import DemoResult


@click.command()
@click.option("--out", type=PATH_TYPE, help="A new directory to keep the images and bundle in.")
@click.option("--seed", type=click.IntRange(0, 2**32), default=0, help="Random seed.")
@json_option
def demo(out: Path | None, seed: int, as_json: bool) -> None:
    """Train, fit, export and evaluate on generated images.

    Uses the GPU and TensorRT if they are available.

    \b
    Example:
      edgeadapt demo --out ./try-it
    """
    from edgeadapt.workflows.demo.pipeline import run_demo

    print_result(run_demo(out, seed), as_json, print_demo_result)


def print_demo_result(result: DemoResult) -> None:
    """Print the accuracies, and the device and backend that were used."""
    print_line("A small CNN was trained on clean shapes, then run on a dim, tinted, noisy camera.")
    print_table(
        ["", "accuracy"],
        [
            ["source domain", f"{result.lab_accuracy:.1%}"],
            ["new camera, before", f"{result.accuracy_before:.1%}"],
            [f"new camera, after {result.shots} shots", f"{result.accuracy_after:.1%}"],
        ],
    )
    print_line(f"Each accuracy is on {result.count} held-out images.")
    print_line(f"Adaptation took {result.adapt_seconds:.1f} s on {result.device}.")
    print_line(
        f"Latency: {result.latency_ms:.2f} ms from a 1080p frame to a label "
        f"({result.backend} backend, {result.precision})."
    )
    if result.out:
        print_line(f"The images and the bundle are in {result.out}.")
    print_line("Next: edgeadapt fit --support ./shots --model ./my-model")
