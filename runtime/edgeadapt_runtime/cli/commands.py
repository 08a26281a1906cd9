"""The runtime's Click commands. The `edgeadapt` command line reuses predict, drift and bench.

Each command imports its implementation when it runs, to keep `--help` and start-up fast.
"""

import contextlib
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import click

from edgeadapt_runtime.cli import formatters
from edgeadapt_runtime.cli.console import print_result
from edgeadapt_runtime.cli.options import (
    PATH_TYPE,
    NumberList,
    backend_option,
    bundle_argument,
    ca_file_option,
    json_option,
    limit_option,
    precision_option,
    regions_option,
)
from edgeadapt_runtime.errors import EdgeAdaptError
from edgeadapt_runtime.image.regions import resolve_regions
from edgeadapt_runtime.utils.progress import enable_progress


@click.command()
@click.argument("bundle", type=PATH_TYPE)
@click.argument("inputs", nargs=-1, required=True)
@regions_option
@limit_option
@ca_file_option
@click.option("--fps", type=float, help="The most frames to classify per second of video.")
@click.option("--every-frame", is_flag=True, help="Fail rather than drop a live source's frame.")
@click.option(
    "--events",
    type=click.FloatRange(0),
    metavar="SECONDS",
    help="Print only the label changes that persist for this long.",
)
@click.option(
    "--annotate", type=PATH_TYPE, help="Write a new .mp4 or .mkv with the predictions overlaid."
)
@backend_option
@precision_option
@json_option
def predict(
    bundle: Path,
    inputs: tuple[str, ...],
    regions: Path | None,
    limit: int | None,
    ca_file: Path | None,
    fps: float | None,
    every_frame: bool,
    events: float | None,
    annotate: Path | None,
    as_json: bool,
    **classifier_options: Any,
) -> None:
    """Classify images and video frames.

    Prints one line per image or frame, with its input, label and score. INPUTS are images,
    directories of images, videos, URLs or cameras (camera:0). Cameras and URLs are read together,
    after the files. An unreadable input prints an error, the other inputs are still classified, and
    the exit status is 1.

    \b
    Examples:
      edgeadapt predict ./adapted frame.jpg ./more-frames
      edgeadapt predict ./adapted day.mp4 --annotate checked.mp4
      edgeadapt predict ./adapted rtsp://camera/live --regions spaces.json --events 10
    """
    from edgeadapt_runtime.inference.batch import InputFailure, predict_inputs
    from edgeadapt_runtime.inference.classifier import Classifier
    from edgeadapt_runtime.streams.events import Smoother
    from edgeadapt_runtime.streams.sources import is_stream_source
    from edgeadapt_runtime.streams.visualization import AnnotatedVideoWriter

    has_only_streams = all(map(is_stream_source, inputs))
    if annotate and not (len(inputs) == 1 and has_only_streams):
        raise EdgeAdaptError("--annotate takes one input: a video, a URL or a camera.")
    if events is not None and not has_only_streams:
        raise EdgeAdaptError("--events takes only videos, URLs and cameras.")
    boxes = resolve_regions(regions)
    smoothers: defaultdict[str, Smoother] = defaultdict(lambda: Smoother(events or 0))
    video_writer = AnnotatedVideoWriter(annotate, boxes) if annotate else None
    classifier = Classifier(bundle, **classifier_options)
    outcomes = predict_inputs(
        classifier, inputs, boxes, limit, fps=fps, every_frame=every_frame, ca_file=ca_file
    )
    has_failures = False
    # When stdout is a terminal, the printed lines already show the progress.
    with enable_progress(not sys.stdout.isatty()), video_writer or contextlib.nullcontext():
        for outcome in outcomes:
            if isinstance(outcome, InputFailure):
                has_failures = True
                formatters.print_failure(outcome, as_json)
                continue
            if events is not None and outcome.frame:
                for event in smoothers[outcome.input].update(outcome.frame):
                    formatters.print_event(outcome.input, event, as_json)
            else:
                formatters.print_prediction(outcome, as_json)
            if video_writer and outcome.frame:
                video_writer.write(outcome.frame)
    if has_failures:
        sys.exit(1)


@click.command()
@click.argument("bundle", type=PATH_TYPE)
@click.argument("inputs", nargs=-1, required=True)
@regions_option
@limit_option
@ca_file_option
@backend_option
@precision_option
@json_option
def drift(bundle: Path, inputs: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Detect distribution shift since the model was adapted.

    INPUTS are as for predict, and get one drift score together. A camera or a URL is read for 200
    frames, unless --limit is given.

    \b
    Example:
      edgeadapt drift ./deploy ./this-week --json
    """
    from edgeadapt_runtime.tools.drift_check import check_drift

    print_result(check_drift(bundle, inputs, **options), as_json, formatters.print_drift_result)


@click.command()
@bundle_argument
@backend_option
@precision_option
@click.option(
    "--frame", type=NumberList("WIDTHxHEIGHT", int, 2), help="The frame size. Default: 1920x1080."
)
@click.option(
    "--seconds", type=click.FloatRange(0, 3600), default=2.0, help="Time to spend on each variant."
)
@json_option
def bench(bundle: Path, as_json: bool, **options: Any) -> None:
    """Benchmark every variant on every available backend.

    CPU backends run fp16 only with --precision fp16.

    \b
    Example:
      edgeadapt bench ./adapted --frame 1280x720
    """
    from edgeadapt_runtime.tools import benchmark

    print_result(benchmark.bench(bundle, **options), as_json, formatters.print_benchmark_result)


@click.command()
@click.argument("bundle", type=PATH_TYPE, required=False)
@json_option
def check(bundle: Path | None, as_json: bool) -> None:
    """Report the installed libraries and each backend's status.

    With a bundle, every backend runs the self-check, in which it must reproduce the bundle's stored
    outputs. The exit status is 1 if no backend can serve.

    \b
    Example:
      edgeadapt-runtime check ./deploy
    """
    from edgeadapt_runtime.tools.diagnostics import check_installation

    result = check_installation(bundle)
    print_result(result, as_json, formatters.print_check_result)
    if all(status.works is False for status in result.backends):
        sys.exit(1)


@click.command()
@bundle_argument
@precision_option
@json_option
def build(bundle: Path, precision: str, as_json: bool) -> None:
    """Build and self-check TensorRT engines for this machine.

    \b
    Example:
      edgeadapt-runtime build ./deploy
    """
    from edgeadapt_runtime.tools.engine_build import build_bundle_engines

    result = build_bundle_engines(bundle, precision=precision)
    print_result(result, as_json, lambda _: formatters.print_engine_builds(result.engines))
    if any(engine.error for engine in result.engines):
        sys.exit(1)
