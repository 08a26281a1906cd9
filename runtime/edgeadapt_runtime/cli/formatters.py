"""Print the results of the runtime's commands."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

import click

from edgeadapt_runtime.cli.console import print_line, print_table
from edgeadapt_runtime.utils.text import escape_control_characters

if TYPE_CHECKING:
    from edgeadapt_runtime.drift import Drift
    from edgeadapt_runtime.inference.batch import InputFailure, InputPrediction
    from edgeadapt_runtime.streams.events import Event
    from edgeadapt_runtime.tools.benchmark import BenchmarkResult, VariantTiming
    from edgeadapt_runtime.tools.diagnostics import CheckResult
    from edgeadapt_runtime.tools.engine_build import EngineBuild

# The fields of `predict`'s tab-separated output, in order, with their format specifications.
_TEXT_COLUMNS = {
    "input": "",
    "frame": "d",
    "time": ".3f",
    "region": "",
    "label": "",
    "score": ".3f",
}


def print_prediction(prediction: InputPrediction, as_json: bool) -> None:
    """Print one line for an image or frame, or one for each of its regions."""
    input_fields: dict[str, Any] = {"input": prediction.input}
    if frame := prediction.frame:
        input_fields |= {"frame": frame.index, "time": frame.time, "dropped": frame.dropped}
    for region, result in prediction.results.items():
        record = input_fields | _get_region_field(region)
        record |= {"label": result.label, "score": result.score}
        if as_json:  # Computed on first access, and absent from the text output.
            record["unfamiliar"] = result.unfamiliar
        _print_record(record, as_json)


def print_event(input_name: str, event: Event, as_json: bool) -> None:
    """Print one line for a change of label."""
    record = {
        "input": input_name,
        "frame": event.index,
        "time": event.time,
        **_get_region_field(event.region),
        "label": event.label,
        "previous": event.previous,
    }
    if as_json:  # The score is null if the event is not `available`.
        record |= {"score": event.score, "available": event.available}
    _print_record(record, as_json)


def print_failure(failure: InputFailure, as_json: bool) -> None:
    """Print an input's error to stderr, and with `as_json` to stdout as well."""
    message = str(failure.error)
    full_message = message if failure.input in message else f"{failure.input}: {message}"
    click.echo(f"Error: {escape_control_characters(full_message)}", err=True)
    if as_json:
        _print_record({"input": failure.input, "error": message}, as_json)


def print_benchmark_result(result: BenchmarkResult) -> None:
    """Print a table with one column per backend and variant, then any failures."""
    print_line(f"From a {result.frame_width}x{result.frame_height} BGR frame to a label:")
    header = ["", *(f"{timing.backend} {timing.precision}" for timing in result.variants)]
    columns = [_format_timing(timing) for timing in result.variants]
    row_names = columns[0] if columns else {}
    print_table(header, ([name, *(column[name] for column in columns)] for name in row_names))
    for timing in result.variants:
        if baseline := timing.network_without_cuda_graph_ms:
            ratio = baseline.p50 / timing.network_ms.p50
            print_line(
                f"tensorrt {timing.precision}, no CUDA graph: {baseline.p50:.2f} ms, {ratio:.2f}x."
            )
    for name, reason in result.failures.items():
        print_line(f"{name}: {reason}")
    print_line(f"Among these, the runtime selects {result.selected_precision} on {result.backend}.")


def print_check_result(result: CheckResult) -> None:
    """Print the library versions, the GPU, and each backend's status."""
    versions = ", ".join(f"{name} {version}" for name, version in result.libraries.items())
    print_line(f"Installed: {versions}")
    print_line(f"GPU: {result.gpu or 'none found'}")
    for status in result.backends:
        descriptions = {
            True: "passes the self-check",
            False: f"unusable: {status.reason}",
            None: "installed; pass a bundle to test it",
        }
        print_line(f"  {status.backend:9}{status.precision or '':5} {descriptions[status.works]}")
    for warning in result.warnings:
        print_line(f"Warning: {warning}")


def print_drift_result(result: Drift) -> None:
    """Print whether the inputs have drifted, with the score."""
    summary = f"The score is {result.score:.2f} over {result.frames} frames; the threshold is 1."
    if result.drifted:
        print_line(f"Drifted ({result.cause}). {summary}")
        print_line(
            "Check the lens and the lighting. If the change is permanent, fit again on newly "
            "labelled images."
        )
    else:
        print_line(f"No drift. {summary}")


def print_engine_builds(engines: list[EngineBuild]) -> None:
    """Print one line for each TensorRT engine that was built or failed to build."""
    for engine in engines:
        if engine.error:
            description = f"failed: {engine.error}"
        else:
            status = "passes the self-check" if engine.checked else "built, but not run"
            description = f"{engine.megabytes:.1f} MB in {engine.seconds:.0f} s, {status}"
        print_line(f"{engine.precision} engine: {description}")
    if any(not engine.checked and not engine.error for engine in engines):
        print_line(
            "Running an engine needs a GPU and cuda-bindings. On the device, run "
            "`edgeadapt-runtime build`."
        )


def _format_timing(timing: VariantTiming) -> dict[str, str]:
    return {
        "total p50, ms": f"{timing.total_ms.p50:.2f}",
        "      p95": f"{timing.total_ms.p95:.2f}",
        "      p99": f"{timing.total_ms.p99:.2f}",
        "preprocessing p50": f"{timing.preprocessing_ms.p50:.2f}",
        "network p50": f"{timing.network_ms.p50:.2f}",
        "frames/s, batched": f"{timing.frames_per_second:.0f}",
        "start-up, s": f"{timing.startup_seconds:.2f}",
        "resident, MB": f"{timing.resident_mb:.0f}",
        "file, MB": f"{timing.file_mb:.1f}",
    }


def _get_region_field(region: str | None) -> dict[str, str]:
    return {} if region is None else {"region": region}


def _print_record(record: dict[str, Any], as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(record))
    else:
        fields = (format(record[key], spec) for key, spec in _TEXT_COLUMNS.items() if key in record)
        click.echo("\t".join(map(escape_control_characters, fields)))
