"""The `eval` command and its terminal summary."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

import edgeadapt
from edgeadapt.cli.options import add_options
from edgeadapt.config import EvaluateConfig
from edgeadapt_runtime.cli.console import print_line, print_result, print_table
from edgeadapt_runtime.cli.options import json_option
from edgeadapt_runtime.utils.text import format_list

if TYPE_CHECKING:
    from edgeadapt.workflows.evaluate import EvaluationResult

_MAX_PRINTED_CONFUSIONS = 10
_PRINTED_THRESHOLDS = (0.1, 0.3, 0.5, 0.7, 0.9)


@click.command("eval")
@add_options(EvaluateConfig)
@json_option
def evaluate(as_json: bool, **options: Any) -> None:
    """Measure a bundle's accuracy on labelled images.

    \b
    Example:
      edgeadapt eval ./adapted --data ./test
    """
    print_result(edgeadapt.evaluate(**options), as_json, print_evaluation_result)


def print_evaluation_result(result: EvaluationResult) -> None:
    """Print the overall and per-class metrics, the confusions and the threshold table."""
    print_line(
        f"Accuracy {result.accuracy:.1%}, balanced {result.balanced_accuracy:.1%}, macro F1 "
        f"{result.macro_f1:.3f} on {result.count} images ({result.precision}, {result.backend})"
    )
    class_rows = (
        [row.label, str(row.count), f"{row.recall:.1%}", f"{row.precision:.1%}", f"{row.f1:.3f}"]
        for row in result.per_class
    )
    print_table(["class", "images", "recall", "precision", "F1"], class_rows)
    for note in result.data_notes:
        print_line(note)
    if result.classes_without_images:
        print_line(f"Not evaluated (no images): {format_list(result.classes_without_images)}")
    if result.confusions:
        print_line("Most frequent confusions:")
    for confusion in result.confusions[:_MAX_PRINTED_CONFUSIONS]:
        print_line(f"{confusion.count:6}  {confusion.actual} predicted as {confusion.predicted}")
    _print_threshold_table(result)
    print_line(f"Expected calibration error: {result.calibration_error:.3f}")


def _print_threshold_table(result: EvaluationResult) -> None:
    print_line("False negative rate / false positive rate (%) at each score threshold:")
    rows: dict[str, list[str]] = {}
    for metrics in result.thresholds:
        if metrics.threshold in _PRINTED_THRESHOLDS:
            rate = metrics.false_alarm_rate
            false_positive_text = "-" if rate is None else f"{100 * rate:.1f}"
            row = rows.setdefault(metrics.label, [metrics.label])
            row.append(f"{100 * metrics.miss_rate:.1f}/{false_positive_text}")
    print_table(["class", *(f"at {threshold}" for threshold in _PRINTED_THRESHOLDS)], rows.values())
