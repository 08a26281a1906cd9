"""The `bench` command: latency, throughput, memory and start-up time of each variant."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgeadapt_runtime.backends.base import EngineConfig
from edgeadapt_runtime.backends.selection import Candidate, list_candidates
from edgeadapt_runtime.bundle.schema import DEFAULT_BUNDLE
from edgeadapt_runtime.errors import BackendError
from edgeadapt_runtime.inference.classifier import Classifier
from edgeadapt_runtime.tools.frame_latency import (
    create_candidate_classifier,
    generate_frame,
    resolve_frame_size,
)
from edgeadapt_runtime.utils.latency import LatencyPercentiles, time_calls
from edgeadapt_runtime.utils.progress import track_progress
from edgeadapt_runtime.utils.subprocesses import parse_last_error, start_python_process
from edgeadapt_runtime.utils.types import StrPath, Uint8Array

_THROUGHPUT_BATCH_SIZE = 8
_MIN_THROUGHPUT_RUNS = 2
_MIN_LATENCY_RUNS = 20
# Classifies one frame, prints its process ID, and blocks while the parent reads its memory use.
_STARTUP_SCRIPT = """
import os, sys, numpy
from edgeadapt_runtime import Classifier
bundle, backend, precision, height, width = sys.argv[1:]
classifier = Classifier(bundle, color="bgr", backend=backend, precision=precision)
classifier.predict(numpy.ones((int(height), int(width), 3), "uint8"))
print(os.getpid(), flush=True)
sys.stdin.read()
"""


@dataclass(frozen=True)
class VariantTiming:
    """The measurements of one variant on one backend.

    Attributes:
        backend: The backend's name.
        precision: The variant's precision.
        runs: Number of timed frames.
        total_ms: Latency from a BGR frame to its label.
        preprocessing_ms: The part of `total_ms` spent in preprocessing.
        network_ms: The remainder of `total_ms`.
        network_without_cuda_graph_ms: TensorRT's latency with no CUDA graph, as `trtexec` runs by
            default. None for other backends.
        frames_per_second: Throughput at batch size 8.
        startup_seconds: Time from launching Python to the first prediction.
        resident_mb: Resident memory of that process.
        file_mb: Size of the model file.
    """

    backend: str
    precision: str
    runs: int
    total_ms: LatencyPercentiles
    preprocessing_ms: LatencyPercentiles
    network_ms: LatencyPercentiles
    network_without_cuda_graph_ms: LatencyPercentiles | None
    frames_per_second: float
    startup_seconds: float
    resident_mb: float
    file_mb: float


@dataclass(frozen=True)
class BenchmarkResult:
    """The result of `bench`.

    Attributes:
        frame_width: Width of the timed frames, in pixels.
        frame_height: Height of the timed frames, in pixels.
        backend: The backend that the runtime selects on this machine.
        selected_precision: The precision that it selects.
        variants: The measurements of each backend and variant that ran.
        failures: The error of each that did not, keyed by "BACKEND PRECISION".
    """

    frame_width: int
    frame_height: int
    backend: str
    selected_precision: str
    variants: list[VariantTiming]
    failures: dict[str, str]


def bench(
    bundle: StrPath = DEFAULT_BUNDLE,
    *,
    backend: str = "auto",
    precision: str = "auto",
    frame: Sequence[int] | None = None,
    seconds: float = 2.0,
) -> BenchmarkResult:
    """Benchmark every variant of a bundle on every available backend, from BGR frame to label.

    Args:
        bundle: A bundle directory or a model file.
        backend: "cpu", "openvino", "gpu" or "tensorrt" to time only that one, or "auto" for all.
        precision: "fp32", "fp16" or "int8" to time only that one, or "auto" for all.
        frame: Frame size as (width, height). Defaults to the size on which the bundle's crop was
            set, or to 1920x1080.
        seconds: Approximate duration of each variant's latency measurement.

    Returns:
        The measurements, and the backend and precision that the runtime selects on this machine.
    """
    with Classifier(bundle, backend=backend, precision=precision) as selected:
        width, height = resolve_frame_size(selected.preprocessing, frame)
        result = BenchmarkResult(width, height, selected.backend, selected.precision, [], {})
    pixels = generate_frame(width, height)
    for candidate in track_progress(list_candidates(bundle, backend, precision), "Timing"):
        try:
            with create_candidate_classifier(bundle, candidate, allow_build=True) as classifier:
                timing = _measure_candidate(classifier, Path(bundle), candidate, pixels, seconds)
            result.variants.append(timing)
        except BackendError as error:
            result.failures[str(candidate)] = str(error)
    return result


def _measure_candidate(
    classifier: Classifier, bundle: Path, candidate: Candidate, frame: Uint8Array, seconds: float
) -> VariantTiming:
    startup_seconds, resident_bytes = _measure_startup(bundle, candidate, frame.shape)
    preprocessing_durations: list[float] = []

    def predict_frame() -> None:
        start = time.perf_counter()
        image = classifier.preprocess(frame)
        preprocessing_durations.append(time.perf_counter() - start)
        classifier.predict_preprocessed(image[np.newaxis])

    def predict_batch() -> None:
        classifier.predict_batch([frame] * _THROUGHPUT_BATCH_SIZE)

    total_durations = time_calls(predict_frame, seconds, _MIN_LATENCY_RUNS)
    del preprocessing_durations[: -len(total_durations)]  # The warmup runs.
    network_durations = np.subtract(total_durations, preprocessing_durations).tolist()
    batch_durations = time_calls(predict_batch, seconds / 4, _MIN_THROUGHPUT_RUNS)
    baseline = None
    if classifier.backend == "tensorrt":
        baseline = _measure_without_cuda_graph(candidate, seconds / 2)
    return VariantTiming(
        backend=candidate.backend.name,
        precision=candidate.precision,
        runs=len(total_durations),
        total_ms=LatencyPercentiles.from_seconds(total_durations),
        preprocessing_ms=LatencyPercentiles.from_seconds(preprocessing_durations),
        network_ms=LatencyPercentiles.from_seconds(network_durations),
        network_without_cuda_graph_ms=baseline,
        frames_per_second=_THROUGHPUT_BATCH_SIZE * len(batch_durations) / sum(batch_durations),
        startup_seconds=startup_seconds,
        resident_mb=resident_bytes / 1e6,
        file_mb=candidate.variant.path.stat().st_size / 1e6,
    )


def _measure_without_cuda_graph(candidate: Candidate, seconds: float) -> LatencyPercentiles:
    config = EngineConfig(candidate.variant, candidate.variant.verify(), use_cuda_graphs=False)
    image = np.zeros((1, *config.image_shape), np.uint8)
    with contextlib.closing(candidate.backend.create_engine(config)) as engine:
        durations = time_calls(lambda: engine.infer(image), seconds, _MIN_LATENCY_RUNS)
    return LatencyPercentiles.from_seconds(durations)


def _measure_startup(
    bundle: Path, candidate: Candidate, frame_shape: tuple[int, ...]
) -> tuple[float, int]:
    """Return a new process's seconds to the first prediction, and its resident bytes."""
    import psutil

    arguments = (bundle, candidate.backend.name, candidate.precision, *frame_shape[:2])
    start = time.perf_counter()
    with start_python_process(_STARTUP_SCRIPT, *arguments) as process:
        assert process.stdout is not None
        if pid := process.stdout.readline():
            return time.perf_counter() - start, psutil.Process(int(pid)).memory_info().rss
        raise BackendError(parse_last_error(process.communicate()[1]))
