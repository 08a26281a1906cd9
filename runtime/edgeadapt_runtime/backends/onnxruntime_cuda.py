"""The `gpu` backend: ONNX Runtime's CUDA execution provider, with I/O binding."""

import contextlib
import sys
import threading
from typing import Any

import numpy as np

from edgeadapt_runtime.backends.base import EngineConfig, infer_in_batches
from edgeadapt_runtime.backends.onnxruntime_cpu import create_session
from edgeadapt_runtime.bundle.schema import INPUT_NAME
from edgeadapt_runtime.errors import BackendError
from edgeadapt_runtime.utils import hardware
from edgeadapt_runtime.utils.imports import import_extra
from edgeadapt_runtime.utils.types import Float32Array, Uint8Array

_PROVIDER = "CUDAExecutionProvider"
# TF32 rounds float32 to a 10-bit mantissa. An exhaustive search takes seconds per batch size.
_PROVIDER_OPTIONS = {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}
_MAX_BATCH_SIZE = 16


class OnnxRuntimeCudaEngine:
    """An `Engine` that keeps one input buffer on the device for each batch size."""

    def __init__(self, config: EngineConfig) -> None:
        ort = import_extra("onnxruntime", "gpu")
        if _PROVIDER not in ort.get_available_providers():
            raise BackendError(
                "this onnxruntime has no CUDA support (uninstall it, then run "
                f"`{_get_install_command()}` in a clone of edgeadapt)"
            )
        _check_driver_version(ort)
        if hasattr(ort, "preload_dlls"):  # Loads the CUDA libraries that pip installed.
            with contextlib.redirect_stdout(sys.stderr):  # It prints its failures to stdout.
                ort.preload_dlls()
        providers = [(_PROVIDER, _PROVIDER_OPTIONS)]
        self._session = create_session(config.variant.path, providers, config.threads)
        # ONNX Runtime silently falls back to the CPU when CUDA fails, at load time or in a run.
        if _PROVIDER not in self._session.get_providers():
            raise BackendError("ONNX Runtime cannot start CUDA (check its CUDA and cuDNN versions)")
        self._session.disable_fallback()
        self._ort = ort
        self._bindings_by_batch_size: dict[int, tuple[Any, Any]] = {}
        self._output_names = list(config.output_sizes)
        self._lock = threading.Lock()

    def infer(self, images: Uint8Array) -> list[Float32Array]:
        """See `Engine.infer`."""
        return infer_in_batches(self._infer_batch, images, _MAX_BATCH_SIZE)

    def close(self) -> None:
        """Release the session and its device buffers."""
        with self._lock:
            self._bindings_by_batch_size.clear()
            self._session = None

    def _infer_batch(self, images: Uint8Array) -> list[Float32Array]:
        with self._lock:
            if len(images) not in self._bindings_by_batch_size:
                self._bindings_by_batch_size[len(images)] = self._create_binding(images.shape)
            input_buffer, binding = self._bindings_by_batch_size[len(images)]
            input_buffer.update_inplace(np.ascontiguousarray(images))
            self._session.run_with_iobinding(binding)
            return [output.copy() for output in binding.copy_outputs_to_cpu()]

    def _create_binding(self, shape: tuple[int, ...]) -> tuple[Any, Any]:
        input_buffer = self._ort.OrtValue.ortvalue_from_shape_and_type(shape, np.uint8, "cuda", 0)
        binding = self._session.io_binding()
        binding.bind_ortvalue_input(INPUT_NAME, input_buffer)
        for name in self._output_names:
            binding.bind_output(name, "cpu")
        return input_buffer, binding


create_engine = OnnxRuntimeCudaEngine


def _get_install_command() -> str:
    driver_version = hardware.get_cuda_driver_version()
    extra = "gpu-cuda12" if driver_version and driver_version[0] == 12 else "gpu"
    return f"pip install './runtime[{extra}]'"


def _check_driver_version(ort: Any) -> None:
    """Raise if ONNX Runtime was built for a newer major CUDA version than the driver supports."""
    driver_version = hardware.get_cuda_driver_version()
    build_major = str(getattr(ort, "cuda_version", "")).partition(".")[0]
    if not driver_version or not build_major.isdecimal() or driver_version[0] >= int(build_major):
        return
    major, minor = driver_version
    remedy = "update the driver"
    if major == 12:
        remedy += (
            f", or install onnxruntime-gpu<1.27 with `{_get_install_command()}` in a clone of "
            "edgeadapt"
        )
    raise BackendError(
        f"onnxruntime-gpu {ort.__version__} needs a CUDA {build_major} driver, and this one "
        f"supports CUDA {major}.{minor} ({remedy})"
    )
