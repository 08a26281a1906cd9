"""The `check` command: the installed libraries, and why each backend does or does not work."""

import re
from dataclasses import dataclass
from importlib import metadata

from edgeadapt_runtime.backends.registry import BACKENDS
from edgeadapt_runtime.backends.selection import Candidate
from edgeadapt_runtime.bundle.manifest import read_variants
from edgeadapt_runtime.errors import EdgeAdaptError
from edgeadapt_runtime.utils import hardware
from edgeadapt_runtime.utils.types import StrPath

_REPORTED_DISTRIBUTION = re.compile(
    r"numpy|pillow|opencv.*|onnxruntime.*|openvino|tensorrt([-_](rtx|cu\d+))?|cuda[-_]bindings",
    re.I,
)


@dataclass(frozen=True)
class BackendStatus:
    """Whether a backend works.

    Attributes:
        backend: The backend's name.
        precision: The precision that was tested, or None if no model was loaded.
        works: Whether it passed the self-check. None if it is available but had no model to test.
        reason: Why it does not work.
    """

    backend: str
    precision: str | None
    works: bool | None
    reason: str | None = None


@dataclass(frozen=True)
class CheckResult:
    """The versions of the relevant libraries by name, the GPU, and each backend's status."""

    libraries: dict[str, str]
    gpu: str | None
    backends: list[BackendStatus]
    warnings: list[str]


def check_installation(bundle: StrPath | None = None) -> CheckResult:
    """Report the status of every backend. No TensorRT engine is built.

    Args:
        bundle: If given, each backend runs the self-check on each of this bundle's variants.
    """
    variants = {} if bundle is None else read_variants(bundle)
    statuses = []
    for backend in BACKENDS.values():
        supported_variants = [variants[name] for name in backend.variants if name in variants]
        if reason := backend.get_unavailable_reason():
            statuses.append(BackendStatus(backend.name, None, works=False, reason=reason))
        elif not supported_variants:
            statuses.append(BackendStatus(backend.name, None, works=None))
        else:
            statuses += [_run_self_check(Candidate(backend, item)) for item in supported_variants]
    libraries = _get_library_versions()
    warnings = []
    if {"onnxruntime", "onnxruntime-gpu"} <= {name.replace("_", "-") for name in libraries}:
        warnings.append(
            "onnxruntime and onnxruntime-gpu overwrite each other. Uninstall both; install one."
        )
    return CheckResult(libraries, hardware.get_gpu_description(), statuses, warnings)


def _get_library_versions() -> dict[str, str]:
    versions = {
        name.lower(): distribution.version
        for distribution in metadata.distributions()
        if _REPORTED_DISTRIBUTION.fullmatch(name := distribution.metadata["Name"] or "")
    }
    return dict(sorted(versions.items()))


def _run_self_check(candidate: Candidate) -> BackendStatus:
    backend_name = candidate.backend.name
    try:
        candidate.load(allow_build=False).engine.close()
    except EdgeAdaptError as error:
        return BackendStatus(backend_name, candidate.precision, works=False, reason=str(error))
    return BackendStatus(backend_name, candidate.precision, works=True)
