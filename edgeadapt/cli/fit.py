"""The `fit` command and its terminal summary.

Its options come from `FitConfig` in `edgeadapt/config.py`.
"""

from __future__ import annotations

import contextlib
import shlex
import sys
from typing import TYPE_CHECKING, Any

import click

from edgeadapt.cli.options import add_options
from edgeadapt.config import FitConfig
from edgeadapt_runtime.cli.console import print_line, print_result
from edgeadapt_runtime.cli.options import json_option
from edgeadapt_runtime.errors import format_option
from edgeadapt_runtime.utils.text import format_list

if TYPE_CHECKING:
    from edgeadapt.workflows.fit_result import FitResult

_RESIZE_DESCRIPTIONS = {
    "squash": "stretched to",
    "center": "center-cropped to",
    "pad": "letterboxed to",
}
_MAX_LISTED_FILES = 4


@click.command()
@add_options(FitConfig)
@json_option
def fit(as_json: bool, **options: Any) -> None:
    """Adapt a model to a few labelled images, and write a bundle.

    \b
    Examples:
      edgeadapt fit --support ./shots --model ./my-model
      edgeadapt fit --support ./shots --model ./my-model --unlabelled day.mp4 --latency 4
      edgeadapt fit --support ./shots --model torchvision:resnet18 \\
          --weights lab.pt --classes busy,free
    """
    from edgeadapt.workflows.fit_arguments import check_fit_arguments

    # This is `edgeadapt.fit`, with the slow import of torch after the checks.
    arguments = check_fit_arguments(FitConfig(**options))
    from edgeadapt.workflows.fit import run_fit

    with contextlib.redirect_stdout(sys.stderr):  # Downloads and users' model files may print.
        result = run_fit(arguments)
    print_result(result, as_json, print_fit_result)


def print_fit_result(result: FitResult) -> None:
    """Print what was adapted and where it was written, ending with the verdict."""
    kind = " (an ImageNet backbone, with your classes only)" if result.backbone else ""
    print_line(f"Model:   {result.model}{kind}")
    if result.model_note:
        print_line(f"         {result.model_note}")
    if result.student:
        print_line(f"Student: {result.student}")
    _print_support_set(result)
    _print_unlabeled_frames(result)
    _print_preprocessing(result)
    _print_adaptation(result)
    _print_latency(result)
    print_line(f"Bundle:  {result.bundle}, within {result.largest_difference:.0e} of PyTorch")
    if result.previous:
        print_line(f"         The previous bundle is now {result.previous}")
    print_line(f"Report:  {result.report}")
    next_step = f"edgeadapt export {shlex.quote(str(result.bundle))}"
    if result.verdict and result.verdict.recommendation == "keep source":
        next_step = f"nothing, if you already serve the source model. Otherwise: {next_step}"
    print_line(f"Next:    {next_step}")
    _print_data_warnings(result)
    if result.student_note:
        print_line(f"Note:    {result.student_note}")
    if result.verdict:
        print_line(f"Verdict: {result.verdict.summary}")
    else:
        print_line("Verdict: none. With --method lccs, a verdict needs --validation.")


def _print_support_set(result: FitResult) -> None:
    counts = format_list(f"{label} {count}" for label, count in result.shots.items())
    print_line(f"Shots:   {sum(result.shots.values())} ({counts})")
    for note in result.data_notes:
        print_line(f"         {note}")
    if result.new_classes and not result.backbone:
        print_line(f"         New classes: {format_list(result.new_classes)}")
    if result.replayed:
        print_line(
            f"         Plus {result.replayed} replayed from the bundle, to keep its classes."
        )
    if result.classes_without_shots:
        print_line(f"         Kept, without shots: {format_list(result.classes_without_shots)}")
    if len(result.new_classes) == len(result.shots) > 1 and not result.backbone:
        print_line(
            "Warning: no directory names one of the model's classes, so all are new classes."
        )
        print_line(
            "         If they are its classes, rename the directories, or the outputs with "
            "--classes."
        )


def _print_unlabeled_frames(result: FitResult) -> None:
    summary = result.unlabelled
    if summary is None:
        return
    excluded_counts = {"duplicates": summary.duplicates, "validation images": summary.in_validation}
    excluded = ", ".join(f"{count} {kind}" for kind, count in excluded_counts.items() if count)
    print_line(f"Frames:  {summary.found} found" + (f", excluding {excluded}" if excluded else ""))
    trained_count = result.adaptation.frames
    teacher = summary.teacher or "none"
    print_line(f"         Trained on {trained_count} of {summary.used} (teacher: {teacher})")
    if summary.used and not trained_count:
        print_line("         On held-out shots, they did not beat the fit without them.")
    elif 2 * trained_count < summary.used:
        print_line("         The rest are unlike the shots, or have no reliable pseudo-label.")
    if summary.teacher_skip_reason:
        print_line(f"Warning: continued without a teacher. {summary.teacher_skip_reason}.")
    if summary.unreadable:
        print_line(f"Warning: {len(summary.unreadable)} could not be used. {summary.unreadable[0]}")


def _print_preprocessing(result: FitResult) -> None:
    preprocessing = result.preprocessing
    normalization = result.normalization
    region = f"the box {preprocessing.crop}" if preprocessing.crop else "the frame"
    if preprocessing.box_margin:
        region += f", or a box with a margin of {preprocessing.box_margin:.0%}"
    resizing = _RESIZE_DESCRIPTIONS[preprocessing.resize]
    if preprocessing.crop_pct != 1:
        resizing = f"the central {preprocessing.crop_pct:.1%} ({preprocessing.resize}) at"
    size = f"{preprocessing.width}x{preprocessing.height}"
    print_line(f"Input:   {region}, {resizing} {size}, {preprocessing.interpolation}")
    if result.size_note:
        print_line(f"         {result.size_note}")
    mean = ",".join(f"{value:g}" for value in normalization.mean)
    std = ",".join(f"{value:g}" for value in normalization.std)
    print_line(f"         {normalization.color.upper()}, mean {mean}, std {std}")
    if result.assumed:
        flags = ", ".join(map(format_option, result.assumed))
        print_line(f"         The model does not specify its input. If it differs, set {flags}.")
    if result.input_note:
        print_line(f"         {result.input_note}")


def _print_adaptation(result: FitResult) -> None:
    adaptation = result.adaptation
    if adaptation.mix is not None:
        statistics = (
            f"LCCS on {adaptation.batchnorm_layers} BatchNorm layers "
            f"(mix {adaptation.mix:g}, vectors: {adaptation.vectors})"
        )
    elif adaptation.batchnorm_layers:
        statistics = "BatchNorm statistics unchanged"
    else:
        statistics = "no BatchNorm to adapt"
    sample_count = adaptation.augmented_samples
    fine_tuning = f", fine-tuned on {sample_count} augmented images" if sample_count else ""
    print_line(f"Adapted: {statistics}{fine_tuning}, {adaptation.head} head")
    print_line(f"         {result.adapt_seconds:.1f} s on {result.device}")
    if adaptation.is_unchanged and not (result.verdict and result.verdict.outcome == "source kept"):
        print_line("Warning: nothing was adapted. Adaptation needs shots of two or more classes.")


def _print_latency(result: FitResult) -> None:
    latency = result.latency
    if latency is None:
        return
    print_line(
        f"Latency: {latency.ms:.2f} ms of {latency.budget_ms:g} for a {latency.frame_width}x"
        f"{latency.frame_height} frame ({latency.precision}, {latency.backend})"
    )
    if latency.cost:
        print_line(f"         In {latency.precision}, {latency.cost.summary}.")


def _print_data_warnings(result: FitResult) -> None:
    if files := [issue.file for issue in result.error_analysis.label_issues]:
        print_line(f"Check:   these may be mislabelled: {format_list(files, _MAX_LISTED_FILES)}")
    if pairs := [f"{first} and {second}" for first, second in result.cross_class_duplicates]:
        listed_pairs = format_list(pairs, _MAX_LISTED_FILES)
        print_line(f"Warning: near-duplicates in different classes: {listed_pairs}")
    if paths := list(map(str, result.excluded_validation_images)):
        print_line(f"Warning: excluded from validation for also being shots: {format_list(paths)}")
