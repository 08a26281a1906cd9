"""Summarize the results file of accuracy.py: errors against the source, harm, and the verdict."""

import statistics
from collections import defaultdict
from typing import Any

import numpy as np

from edgeadapt.evaluation.classification_metrics import compute_calibration_error
from shared_data import CAMERA_MODELS, PACS_DOMAINS

# One line of the results file:
#   shots, draw, task, method: the run's settings
#   cpu_seconds: the adaptation's CPU time; verdict: the verdict of `fit`, if any
#   accuracy, balanced: the accuracy and the balanced accuracy
#   right, confidence: for each test image, whether the prediction is correct, and its probability
RunRecord = dict[str, Any]

HARM_THRESHOLD = 0.02
LARGE_GAIN = 0.1


def get_dataset_name(task: str) -> str:
    """Return the name under which a task's results are pooled."""
    domain, separator, variant = task.partition(":")
    pooled = (
        "pacs" if domain in PACS_DOMAINS else "cameras" if CAMERA_MODELS.get(domain) else domain
    )
    return pooled + separator + variant


def print_summary(runs: list[RunRecord]) -> None:
    """Print one line per dataset, shot count and method, and then the quality of the verdicts."""
    source_accuracy = {run["task"]: run["balanced"] for run in runs if run["method"] == "source"}
    groups: dict[tuple[str, int, str], list[RunRecord]] = defaultdict(list)
    for run in runs:
        groups[get_dataset_name(run["task"]), run["shots"], run["method"]].append(run)
    for (dataset, shot_count, method), group in sorted(groups.items()):
        print(f"{dataset}, {shot_count} shots, {method}: {format_group(group, source_accuracy)}")
    for dataset in sorted({dataset for dataset, _, _ in groups}):
        fits = [run for run in runs if get_dataset_name(run["task"]) == dataset and run["verdict"]]
        if fits := [run for run in fits if run["verdict"]["after"] is not None]:
            print(f"verdicts on {dataset}: {format_verdicts(fits, source_accuracy)}")


def format_group(runs: list[RunRecord], source_accuracy: dict[str, float]) -> str:
    """Pool tasks with equal weights. The standard error is over the draws within each task."""
    by_task: dict[str, list[float]] = defaultdict(list)
    for run in runs:
        by_task[run["task"]].append(run["balanced"])
    means = {task: statistics.fmean(values) for task, values in by_task.items()}
    variances = [
        statistics.variance(values) / len(values) if len(values) > 1 else float("nan")
        for values in by_task.values()
    ]
    mean = statistics.fmean(means.values())
    standard_error = sum(variances) ** 0.5 / len(variances)
    text = f"{100 * mean:.1f} ± {100 * standard_error:.1f} in {len(runs)} runs"
    text += " (" + ", ".join(f"{task} {100 * value:.1f}" for task, value in means.items()) + ")"
    if means.keys() <= source_accuracy.keys():
        source_error = 1 - statistics.fmean(source_accuracy[task] for task in means)
        harm_count = sum(
            run["balanced"] < source_accuracy[run["task"]] - HARM_THRESHOLD for run in runs
        )
        text += f"; {(1 - mean) / source_error:.2f}x the errors; {harm_count} harmed"
    accuracy = statistics.fmean(run["accuracy"] for run in runs)
    seconds = statistics.fmean(run["cpu_seconds"] for run in runs)
    return f"{text}; plain accuracy {100 * accuracy:.1f}; {seconds:.0f} CPU s"


def format_verdicts(runs: list[RunRecord], source_accuracy: dict[str, float]) -> str:
    """Describe the intervals' coverage and width, the recommendations, and the calibration."""
    verdicts = [run["verdict"] for run in runs]
    covered_count = sum(
        run["verdict"]["low"] <= run["balanced"] <= run["verdict"]["high"] for run in runs
    )
    width = statistics.median(verdict["high"] - verdict["low"] for verdict in verdicts)
    calibration_error = compute_calibration_error(
        np.concatenate([run["confidence"] for run in runs]),
        np.concatenate([run["right"] for run in runs]),
    )
    text = (
        f"{covered_count} of {len(runs)} intervals cover, median width {100 * width:.0f}; "
        f"calibration error {calibration_error:.3f}"
    )
    outcomes = [
        (
            run["balanced"] - source_accuracy[run["task"]],
            run["verdict"]["recommendation"] == "deploy",
        )
        for run in runs
        if run["task"] in source_accuracy
    ]
    large_gains = [is_deploy for gain, is_deploy in outcomes if gain >= LARGE_GAIN]
    deployed_gains = [gain for gain, is_deploy in outcomes if is_deploy]
    return (
        f"{text}; deploy for {sum(large_gains)} of {len(large_gains)} large gains; of "
        f"{len(deployed_gains)} deploys, {sum(gain < 0 for gain in deployed_gains)} were below the "
        f"source, and {sum(gain < -HARM_THRESHOLD for gain in deployed_gains)} harmed"
    )
