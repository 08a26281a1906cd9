"""Measure the latency from a frame to its label, for reports and the latency search."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgeadapt_runtime.backends.selection import Candidate, list_candidates
from edgeadapt_runtime.errors import BackendError, EdgeAdaptError, InvalidOptionError, format_option
from edgeadapt_runtime.image.preprocessing import Preprocessing
from edgeadapt_runtime.inference.classifier import Classifier
from edgeadapt_runtime.utils.latency import LatencyPercentiles, time_calls
from edgeadapt_runtime.utils.types import StrPath, Uint8Array

# Minimum duration and run count, per candidate, of `measure_frame_latencies`.
QUICK_TIMING_SECONDS = 0.15
_QUICK_TIMING_RUNS = 7

_DEFAULT_FRAME_SIZE = (1920, 1080)
_MAX_FRAME_SIDE = 16384


@dataclass(frozen=True)
class FrameLatency:
    """The median latency from a frame to its label, for one variant on one backend."""

    backend: str
    variant: str
    precision: str
    latency_ms: float


def resolve_frame_size(
    preprocessing: Preprocessing, frame: Sequence[int] | None
) -> tuple[int, int]:
    """Return the (width, height) to time: `frame`, else the crop's frame size, else 1920x1080.

    Raises:
        EdgeAdaptError: `frame` is out of range, or differs from the crop's frame size.
    """
    crop = preprocessing.crop
    default_size = (crop.frame_width, crop.frame_height) if crop else _DEFAULT_FRAME_SIZE
    width, height = frame or default_size
    if not all(1 <= side <= _MAX_FRAME_SIDE for side in (width, height)):
        requirement = f"must be from 1 to {_MAX_FRAME_SIDE} pixels per side"
        raise InvalidOptionError("frame", (width, height), requirement)
    if crop and (width, height) != default_size:
        raise EdgeAdaptError(
            f"The crop was set on {crop.frame_width}x{crop.frame_height} frames, not "
            f"{width}x{height}. Omit {format_option('frame')}."
        )
    return width, height


def measure_frame_latencies(
    bundle: Path, frame_size: Sequence[int], backend: str = "auto"
) -> list[FrameLatency]:
    """Briefly time each candidate that runs on this machine without building an engine.

    Args:
        bundle: A bundle directory.
        frame_size: Size of the BGR frame as (width, height).
        backend: A backend's name, or "auto" for all.
    """
    pixels = generate_frame(frame_size[0], frame_size[1])
    latencies = []
    for candidate in list_candidates(bundle, backend, "auto"):
        with (
            contextlib.suppress(BackendError),
            create_candidate_classifier(bundle, candidate, allow_build=False) as classifier,
        ):
            predict = functools.partial(classifier.predict, pixels)
            durations = time_calls(predict, QUICK_TIMING_SECONDS, _QUICK_TIMING_RUNS)
            latencies.append(
                FrameLatency(
                    backend=candidate.backend.name,
                    variant=candidate.variant.name,
                    precision=candidate.precision,
                    latency_ms=LatencyPercentiles.from_seconds(durations).p50,
                )
            )
    return latencies


def generate_frame(width: int, height: int) -> Uint8Array:
    """Return a reproducible frame of noise, shape (height, width, 3)."""
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


def create_candidate_classifier(
    bundle: StrPath, candidate: Candidate, allow_build: bool
) -> Classifier:
    """Load `bundle` for BGR frames, with the backend and precision of `candidate`."""
    return Classifier(
        bundle,
        color="bgr",
        backend=candidate.backend.name,
        precision=candidate.precision,
        allow_build=allow_build,
    )
