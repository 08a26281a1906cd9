"""Select the fastest backend and variant that passes the self-check, and cache the timings."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgeadapt_runtime.backends import cache
from edgeadapt_runtime.backends.base import (
    MAX_SMALL_IMAGE_BYTES,
    Engine,
    EngineConfig,
    resolve_thread_count,
)
from edgeadapt_runtime.backends.registry import BACKEND_CHOICES, BACKENDS, Backend
from edgeadapt_runtime.bundle.manifest import Variant, read_variants
from edgeadapt_runtime.bundle.schema import PRECISIONS, get_precision
from edgeadapt_runtime.errors import (
    BackendError,
    BundleError,
    SelfCheckError,
    check_choice,
    format_option,
)
from edgeadapt_runtime.utils import hardware
from edgeadapt_runtime.utils.latency import time_calls
from edgeadapt_runtime.utils.logging import logger
from edgeadapt_runtime.utils.text import summarize_error
from edgeadapt_runtime.utils.types import StrPath

# fp32 is the most accurate variant, so another one must beat it by more than timing noise.
_FP32_LATENCY_FACTOR = 0.97
# Small images are usually regions, which come in batches. OpenVINO runs those faster than ONNX
# Runtime does, so it wins a near tie on one image.
_OPENVINO_SMALL_IMAGE_FACTOR = 0.85
_MIN_TIMING_SECONDS = 0.15
_MIN_TIMING_RUNS = 6


@dataclass(frozen=True)
class Candidate:
    """A backend and one of the bundle's variants that it can run."""

    backend: Backend
    variant: Variant

    def __str__(self) -> str:
        return f"{self.backend.name} {self.precision}"

    @property
    def precision(self) -> str:
        """The variant's precision: "fp32", "fp16" or "int8"."""
        return get_precision(self.variant.name)

    def load(self, threads: int | None = None, allow_build: bool = True) -> LoadedCandidate:
        """Verify the model file's checksum, load it, and run the self-check.

        Raises:
            BundleError: The model file is corrupt or was replaced.
            BackendError: The backend cannot load the model, or fails the self-check.
        """
        config = EngineConfig(self.variant, self.variant.verify(), threads, allow_build)
        height, width, _ = config.image_shape
        engine = None
        try:
            engine = self.backend.create_engine(config)
            self.variant.check_stored_checksum()  # The file may have been replaced while loading.
            config.metadata.self_check.run(engine.infer, height, width, self.precision)
        except Exception as error:  # The libraries' exceptions have no narrower common base.
            if engine is not None:
                engine.close()
            if isinstance(error, BundleError | BackendError):
                raise
            raise BackendError(summarize_error(error)) from error
        hardware.release_free_memory()
        return LoadedCandidate(self, config, engine)


@dataclass(frozen=True)
class LoadedCandidate:
    """A candidate whose engine has passed the self-check."""

    candidate: Candidate
    config: EngineConfig
    engine: Engine


def list_candidates(bundle: StrPath, backend: str, precision: str) -> list[Candidate]:
    """List the candidates that match the request, among the backends available on this machine.

    Args:
        bundle: A bundle directory or a model file.
        backend: A backend's name, or "auto" for all.
        precision: "fp32", "fp16", "int8", or "auto" for all.

    Raises:
        BackendError: No requested backend is available.
        BundleError: The bundle has no matching variant.
    """
    check_choice("backend", backend, BACKEND_CHOICES)
    check_choice("precision", precision, PRECISIONS)
    variants = read_variants(bundle)
    requested = list(BACKENDS.values()) if backend == "auto" else [BACKENDS[backend]]
    available = [item for item in requested if not item.get_unavailable_reason()]
    if not available:
        reasons = {item.name: str(item.get_unavailable_reason()) for item in requested}
        raise _create_no_backend_error(reasons)
    is_explicit = precision != "auto" or len(variants) == 1
    candidates = [
        Candidate(item, variants[name])
        for item in available
        for name in item.variants + (item.explicit_variants if is_explicit else ())
        if name in variants and precision in ("auto", get_precision(name))
    ]
    if not candidates:
        backend_names = " or ".join(item.name for item in available)
        raise BundleError(
            f"{bundle} has no {precision} variant for {backend_names}. `edgeadapt export` adds "
            f"those that pass its accuracy gate (for a GPU, with {format_option('trt', True)})."
        )
    return candidates


def load_fastest_candidate(
    bundle: StrPath, backend: str, precision: str, threads: int | None, allow_build: bool
) -> LoadedCandidate:
    """Load the fastest candidate that passes the self-check, and log why any other failed.

    Args:
        bundle: A bundle directory or a model file.
        backend: A backend's name, or "auto".
        precision: "fp32", "fp16", "int8" or "auto".
        threads: Number of CPU threads, or None for the default.
        allow_build: Whether a TensorRT engine may be built.

    Raises:
        BackendError: Every candidate failed.
    """
    candidates = list_candidates(bundle, backend, precision)
    failures: dict[str, str] = {}
    if len(candidates) > 1:
        candidates, failures = _rank_by_latency(candidates, threads, allow_build)
    for candidate in candidates:
        try:
            loaded = candidate.load(threads, allow_build)
        except BackendError as error:
            failures[str(candidate)] = str(error)
            continue
        for name, reason in failures.items():
            logger.warning("Not using %s: %s.", name, reason)
        if backend == "auto" and not candidate.backend.needs_gpu and hardware.get_gpu_description():
            logger.warning(
                "Serving with %s, not on the %s. Run `edgeadapt-runtime check` for the reason.",
                candidate,
                hardware.get_gpu_description(),
            )
        return loaded
    raise _create_no_backend_error(failures)


def _rank_by_latency(
    candidates: list[Candidate], threads: int | None, allow_build: bool
) -> tuple[list[Candidate], dict[str, str]]:
    """Return the working candidates, fastest first, and the error of each other one by name.

    A failed self-check is cached. Any other failure may be transient, so it is retried next time.
    """
    latencies = {}
    failures = {}
    for candidate in candidates:
        cache_path = _get_timing_cache_path(candidate, threads)
        try:
            latency_or_error = json.loads(cache.read_entry(cache_path) or "null")
            if latency_or_error is None:
                latency_or_error = _measure_latency(candidate, threads, allow_build)
                cache.write_entry(cache_path, json.dumps(latency_or_error).encode())
        except BackendError as error:
            latency_or_error = str(error)
        if isinstance(latency_or_error, str):
            failures[str(candidate)] = latency_or_error
        else:
            factor = _FP32_LATENCY_FACTOR if candidate.precision == "fp32" else 1
            latencies[str(candidate)] = latency_or_error * factor
    working = [candidate for candidate in candidates if str(candidate) in latencies]
    return sorted(working, key=lambda candidate: latencies[str(candidate)]), failures


def _measure_latency(candidate: Candidate, threads: int | None, allow_build: bool) -> float | str:
    """Return the seconds per image by which to rank, or the message of a failed self-check.

    The engine is closed afterwards, because a small device may not have memory for two.
    """
    try:
        loaded = candidate.load(threads, allow_build)
    except SelfCheckError as error:
        return str(error)
    image = np.zeros((1, *loaded.config.image_shape), np.uint8)
    try:
        durations = time_calls(
            lambda: loaded.engine.infer(image), _MIN_TIMING_SECONDS, _MIN_TIMING_RUNS, warmup_runs=0
        )
    finally:
        loaded.engine.close()
        hardware.release_free_memory()
    return get_ranking_factor(candidate.backend.name, image.nbytes) * min(durations)


def get_ranking_factor(backend_name: str, image_bytes: int) -> float:
    """Return the factor on a backend's latency when the runtime selects the fastest one."""
    is_favored = backend_name == "openvino" and image_bytes <= MAX_SMALL_IMAGE_BYTES
    return _OPENVINO_SMALL_IMAGE_FACTOR if is_favored else 1.0


def _get_timing_cache_path(candidate: Candidate, threads: int | None) -> Path:
    backend = candidate.backend
    software = backend.name, backend.get_library_fingerprint()
    device = hardware.get_gpu_fingerprint() if backend.needs_gpu else hardware.get_cpu_description()
    # The same thread count is slower when CPU affinity restricts it to fewer cores.
    cpu_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    parallelism = resolve_thread_count(threads), cpu_count
    checksum = candidate.variant.checksum
    return cache.get_entry_path("timings", checksum, software, device, parallelism)


def _create_no_backend_error(reasons: Mapping[str, str]) -> BackendError:
    details = "; ".join(f"{name}: {reason}" for name, reason in reasons.items())
    return BackendError(f"Cannot serve with {details}. See `edgeadapt-runtime check`.")
