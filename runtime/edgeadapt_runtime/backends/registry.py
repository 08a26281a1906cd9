"""The table of backends. A backend's module and libraries are imported on first use."""

from __future__ import annotations

import importlib
import importlib.util
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from edgeadapt_runtime.utils import hardware

if TYPE_CHECKING:
    from edgeadapt_runtime.backends.base import Engine, EngineConfig

TENSORRT_MODULES = ("tensorrt", "tensorrt_rtx")


@dataclass(frozen=True)
class Backend:
    """An inference backend and its requirements.

    Attributes:
        name: The value of the `backend` option, and the name of the extra that installs it.
        module: The module of this package that defines `create_engine(config)`.
        libraries: The required libraries, each as a tuple of interchangeable module names.
        variants: The variants that automatic selection considers.
        explicit_variants: Further variants that it runs when their precision is requested.
        needs_gpu: Whether it needs an NVIDIA GPU.
    """

    name: str
    module: str
    libraries: tuple[tuple[str, ...], ...]
    variants: tuple[str, ...]
    explicit_variants: tuple[str, ...] = ()
    needs_gpu: bool = False

    def create_engine(self, config: EngineConfig) -> Engine:
        """Load the model. This does not run the self-check; `Candidate.load` does."""
        return importlib.import_module(f"{__package__}.{self.module}").create_engine(config)

    def get_unavailable_reason(self) -> str | None:
        """Return why this backend cannot run here, or None. No library is imported."""
        for module_names in self.libraries:
            if not any(map(_find_module_file, module_names)):
                return f"{module_names[0]} is not installed (the runtime's [{self.name}] extra)"
        if self.needs_gpu and not hardware.get_gpu_description():
            return "there is no NVIDIA GPU with a working driver"
        return None

    def get_library_fingerprint(self) -> list[tuple[str, int]]:
        """Return each library's path and modification time: far faster than reading its version."""
        files = (_find_module_file(name) for names in self.libraries for name in names)
        return [(file, Path(file).stat().st_mtime_ns) for file in files if file]


def _find_module_file(module_name: str) -> str | None:
    try:
        spec = importlib.util.find_spec(module_name)
    except ImportError:  # The parent package is missing.
        return None
    return spec.origin if spec else None


BACKENDS = {
    backend.name: backend
    for backend in (
        Backend(
            name="cpu",
            module="onnxruntime_cpu",
            libraries=(("onnxruntime",),),
            variants=("fp32", "int8"),
            explicit_variants=("fp16",),
        ),
        Backend(
            name="openvino",
            module="openvino",
            libraries=(("openvino",),),
            variants=("fp32", "int8"),
            explicit_variants=("fp16",),
        ),
        Backend(
            name="gpu",
            module="onnxruntime_cuda",
            libraries=(("onnxruntime",),),
            variants=("fp32", "fp16"),
            needs_gpu=True,
        ),
        Backend(
            name="tensorrt",
            module="tensorrt",
            libraries=(TENSORRT_MODULES, ("cuda.bindings",)),
            variants=("fp32", "fp16", "int8-trt"),
            needs_gpu=True,
        ),
    )
}
BACKEND_CHOICES = ("auto", *BACKENDS)
BACKEND_HELP = "The inference backend. A named backend never falls back to another."
