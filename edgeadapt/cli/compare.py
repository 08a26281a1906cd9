"""The `compare` command and its terminal summary."""

from __future__ import annotations

import contextlib
import itertools
import sys
from typing import TYPE_CHECKING, Any

import click

import edgeadapt
from edgeadapt.cli.options import add_options
from edgeadapt.config import COMPARED_METHODS, CompareConfig
from edgeadapt_runtime.cli.console import print_line, print_result, print_table
from edgeadapt_runtime.cli.options import json_option

if TYPE_CHECKING:
    from edgeadapt.workflows.compare import CompareResult, StreamScore


@click.command(epilog=f"Methods: {', '.join(COMPARED_METHODS)}.")
@add_options(CompareConfig)
@json_option
def compare(as_json: bool, **options: Any) -> None:
    """Compare adaptation methods on your own images.

    auto and lccs are the methods of fit; LCCS is Linear Combination Coefficients for batch
    normalization Statistics. The others are baselines.

    \b
    Example:
      edgeadapt compare --support ./shots --data ./test --model ./my-model
    """
    CompareConfig(**options)  # Report invalid options before the slow import of torch.
    with contextlib.redirect_stdout(sys.stderr):
        result = edgeadapt.compare(**options)
    print_result(result, as_json, print_compare_result)


def print_compare_result(result: CompareResult) -> None:
    """Print a table of the methods, then a table of the streams for each method."""
    varied = "the seed alone" if result.same_shots_each_draw else "the shots and the seed"
    print_line(
        f"{result.shots} shots, {result.count} test images, {result.draws} draw(s) of {varied}."
    )
    for note in result.data_notes:
        print_line(note)
    if result.input_note:
        print_line(result.input_note)
    if result.source_may_be_misfed:
        print_line(
            "The model does not specify its input, and the shots do not confirm the assumed one, "
            "so the source accuracy may be too low. Set --color, --mean and --std."
        )
    if result.shots_in_data:
        print_line(f"Test images excluded for also being shots: {result.shots_in_data}.")
    rows = (
        [
            score.method,
            f"{score.accuracy:.1%}",
            "-" if score.accuracy_std is None else f"{100 * score.accuracy_std:.1f}",
            f"{100 * score.gap_to_best:.1f} ± {100 * score.gap_standard_error:.1f}",
            f"{score.seconds:.1f} s",
            f"{score.inference_seconds:.1f} s",
        ]
        for score in result.methods
    )
    print_table(["method", "accuracy", "std", "gap to best", "adaptation", "inference"], rows)
    print_line("Gaps are in points, ± one standard error. A gap under twice that may be noise.")
    for method, reason in result.skipped.items():
        print_line(f"Skipped {method}: {reason}.")
    for method, scores in itertools.groupby(result.streams, lambda score: score.method):
        _print_stream_scores(method, list(scores))


def _print_stream_scores(method: str, scores: list[StreamScore]) -> None:
    changed_count = sum(score.changed for score in scores)
    prediction_count = sum(score.count for score in scores)
    print_line()
    print_line(
        f"{method}: {changed_count} of {prediction_count} predictions change with the stream. "
        "Imbalanced streams have fewer images."
    )
    rows: dict[str, list[str]] = {}
    for score in scores:
        title = f"batches of {score.batch}, {'by class' if score.by_class else 'shuffled'}"
        rows.setdefault(title, [title]).append(f"{score.accuracy:.1%}")
    ratios = dict.fromkeys(score.imbalance for score in scores)
    columns = ["balanced" if ratio == 1 else f"imbalance {ratio}:1" for ratio in ratios]
    print_table(["stream", *columns], rows.values())
