"""The `export` command and its terminal summary."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import edgeadapt
from edgeadapt.cli.options import add_options
from edgeadapt.config import ExportOptions
from edgeadapt_runtime.cli.console import print_line, print_result
from edgeadapt_runtime.cli.formatters import print_engine_builds
from edgeadapt_runtime.cli.options import bundle_argument, json_option
from edgeadapt_runtime.utils.text import format_list

if TYPE_CHECKING:
    from edgeadapt_exporters.pipeline import ExportResult
    from edgeadapt_exporters.variant_builder import GateAttempt


@click.command()
@bundle_argument
@add_options(ExportOptions)
@json_option
def export(bundle: Path, as_json: bool, **options: Any) -> None:
    """Add quantized variants to a bundle, and package it.

    A variant is kept only if it passes an accuracy gate against fp32.

    \b
    Example:
      edgeadapt export ./adapted --trt --deploy ./deploy
    """
    print_result(edgeadapt.export(bundle, **options), as_json, print_export_result)


def print_export_result(result: ExportResult) -> None:
    """Print each accuracy gate's outcome, the variants kept and the paths written."""
    for attempt in result.attempts:
        _print_gate_attempt(attempt)
    for name, cost in result.costs.items():
        print_line(f"Accuracy cost of {name}: {cost.summary}.")
    sizes = ", ".join(f"{name} {size / 1e6:.3g} MB" for name, size in result.variants.items())
    print_line(f"Variants: {sizes}. fp32 is within {result.largest_difference:.0e} of PyTorch.")
    print_engine_builds(result.engines)
    if result.engine_skip_reason:
        from edgeadapt_runtime.tools.engine_build import TENSORRT_INSTALL_COMMAND

        bundle = shlex.quote(str(result.deployed or result.bundle))
        print_line(
            f"No engine was built: {result.engine_skip_reason}. The TensorRT graphs are in the "
            "bundle."
        )
        print_line(f"On the device: {TENSORRT_INSTALL_COMMAND}")
        print_line(f"Then: edgeadapt-runtime build {bundle}")
    print_line(f"The runtime serves {result.selected_precision} on {result.backend} here.")
    if result.report:
        print_line(f"Report: {result.report}")
    if result.deployed:
        print_line(f"Copy to deploy: {result.deployed} (without your images or paths).")
    if result.deployed_user_files:
        print_line(f"It also contains your own {format_list(result.deployed_user_files)}.")
    if result.triton:
        print_line(f"Triton model: {result.triton}")
    if result.deepstream:
        print_line(f"DeepStream config: {result.deepstream}")


def _print_gate_attempt(attempt: GateAttempt) -> None:
    # Imported on use, so that `--help` does not load it.
    from edgeadapt_exporters.validation.accuracy_gate import TOLERATED_FLIP_COUNT

    gate = attempt.deciding_gate
    images = "augmented images" if gate is attempt.augmented_gate else "unlabelled frames"
    variant = attempt.variant
    if attempt.fp32_layer_count:
        variant += f", {attempt.fp32_layer_count} of {attempt.layer_count} layers in fp32"
    print_line(
        f"{variant}: {'kept' if gate.passed else 'rejected'}. On {gate.image_count} {images}, "
        f"{gate.flip_rate:.1%} of labels flip ({gate.class_flip_rate:.1%} in the worst class, "
        f"not counting {TOLERATED_FLIP_COUNT} flips per class); "
        f"mean total variation distance is {gate.mean_total_variation:.1%}."
    )
