"""The `build` command: build a bundle's TensorRT engines before the application first starts."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from edgeadapt_runtime.backends.base import EngineConfig
from edgeadapt_runtime.backends.registry import BACKENDS
from edgeadapt_runtime.backends.selection import Candidate
from edgeadapt_runtime.backends.tensorrt_builder import get_or_build_plan, import_tensorrt
from edgeadapt_runtime.bundle.manifest import Variant, read_variants
from edgeadapt_runtime.bundle.schema import DEFAULT_BUNDLE, get_precision
from edgeadapt_runtime.errors import BackendError, BundleError, format_option
from edgeadapt_runtime.inference.classifier import Classifier
from edgeadapt_runtime.utils import hardware
from edgeadapt_runtime.utils.types import StrPath

TENSORRT_INSTALL_COMMAND = (
    "pip install './runtime[tensorrt]' tensorrt (on a Jetson, JetPack provides TensorRT)"
)


@dataclass(frozen=True)
class EngineBuild:
    """The outcome of building one engine.

    Attributes:
        precision: The variant's precision.
        megabytes: Size of the serialized engine, or 0 if the build failed.
        seconds: Duration of the build and the self-check.
        checked: Whether the engine ran on this machine's GPU and passed the self-check.
        error: Why the build or the self-check failed.
    """

    precision: str
    megabytes: float
    seconds: float
    checked: bool
    error: str | None = None


@dataclass(frozen=True)
class BuildResult:
    """This machine's GPU, if any, and the outcome for each engine."""

    gpu: str | None
    engines: list[EngineBuild]


def build_bundle_engines(
    bundle: StrPath = DEFAULT_BUNDLE, *, precision: str = "auto"
) -> BuildResult:
    """Build and self-check a bundle's engines. They go to the cache, so it may be read-only.

    Args:
        bundle: A bundle directory or a model file.
        precision: "fp32", "fp16", "int8", or "auto" for all that the bundle has.

    Raises:
        BackendError: TensorRT is not usable on this machine.
        BundleError: The bundle has no TensorRT variant of that precision.
    """
    variants = read_variants(bundle)
    try:
        import_tensorrt()
    except BackendError as error:
        raise BackendError(
            f"No engine was built: {error}. To install it: {TENSORRT_INSTALL_COMMAND}"
        ) from error
    requested_variants = {
        name: variant
        for name, variant in variants.items()
        if precision in ("auto", get_precision(name))
    }
    builds = [build for _, build, _ in build_variant_engines(requested_variants)]
    if not builds:
        raise BundleError(
            f"{bundle} has no {precision} graph for TensorRT. "
            f"Export it with {format_option('trt', True)}."
        )
    if any(build.checked for build in builds):
        Classifier(bundle, allow_build=False).close()  # Fills the timing cache.
    return BuildResult(hardware.get_gpu_description(), builds)


def build_variant_engines(
    variants: Mapping[str, Variant],
) -> Iterator[tuple[str, EngineBuild, bytes | None]]:
    """Build an engine for each of `variants` that TensorRT runs, continuing after a failure.

    Yields:
        The variant's name, the outcome, and the serialized engine (None after a failure).
    """
    backend = BACKENDS["tensorrt"]
    for variant in (variants[name] for name in backend.variants if name in variants):
        config = EngineConfig(variant, variant.verify())
        start = time.perf_counter()
        can_run = not backend.get_unavailable_reason()
        plan = None
        error_message = None
        try:
            if can_run:
                Candidate(backend, variant).load().engine.close()
            plan = get_or_build_plan(config)
        except BackendError as error:
            error_message = str(error)
        build = EngineBuild(
            precision=config.metadata.precision,
            megabytes=len(plan or b"") / 1e6,
            seconds=time.perf_counter() - start,
            checked=can_run and error_message is None,
            error=error_message,
        )
        yield variant.name, build, plan
