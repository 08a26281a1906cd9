"""The `cpu` backend: ONNX Runtime's CPU execution provider."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from edgeadapt_runtime.backends.base import (
    MAX_SMALL_IMAGE_BYTES,
    EngineConfig,
    infer_in_batches,
    resolve_thread_count,
)
from edgeadapt_runtime.bundle.schema import INPUT_NAME, SCORES_OUTPUT_NAME
from edgeadapt_runtime.utils.imports import import_extra
from edgeadapt_runtime.utils.types import Float32Array, Uint8Array

# Larger batches are no faster on a CPU, and use more memory.
_MAX_BATCH_SIZE = 8
_MAX_SMALL_INPUT_BATCH_SIZE = 32
# Errors are raised as exceptions too, so logging them would report them twice.
_LOG_SEVERITY_FATAL = 4


class OnnxRuntimeCpuEngine:
    """Runs an ONNX model on uint8 RGB images of shape (N, height, width, 3).

    Args:
        model: The path or the serialized bytes of an ONNX model.
        threads: Number of intra-op threads, or None for the default.
        session_config: Further ONNX Runtime session configuration entries.
    """

    def __init__(
        self,
        model: Path | bytes,
        threads: int | None = None,
        session_config: Mapping[str, str] = {},
    ) -> None:
        self._session = create_session(model, ["CPUExecutionProvider"], threads, session_config)

    def infer(self, images: Uint8Array) -> list[Float32Array]:
        """Return every output of the model."""
        return self.infer_outputs(None, images)

    def infer_scores(self, images: Uint8Array) -> Float32Array:
        """Return the class probabilities, shape (N, class_count)."""
        return self.infer_outputs([SCORES_OUTPUT_NAME], images)[0]

    def infer_outputs(
        self, output_names: list[str] | None, images: Uint8Array
    ) -> list[Float32Array]:
        """Return the named outputs, or all of them if `output_names` is None."""
        is_small = images[:1].nbytes <= MAX_SMALL_IMAGE_BYTES
        return infer_in_batches(
            lambda batch: self._session.run(output_names, {INPUT_NAME: batch}),
            images,
            _MAX_SMALL_INPUT_BATCH_SIZE if is_small else _MAX_BATCH_SIZE,
        )

    def close(self) -> None:
        """Release the session."""
        self._session = None


def create_engine(config: EngineConfig) -> OnnxRuntimeCpuEngine:
    """Load `config`'s model on the CPU."""
    return OnnxRuntimeCpuEngine(config.variant.path, config.threads)


def create_session(
    model: Path | bytes,
    providers: list[Any],
    threads: int | None,
    session_config: Mapping[str, str] = {},
) -> Any:
    """Create an ONNX Runtime session with telemetry and idle spinning disabled.

    Args:
        model: The path or the serialized bytes of an ONNX model.
        providers: Execution providers, as `onnxruntime.InferenceSession` takes them.
        threads: Number of intra-op threads, or None for the default.
        session_config: Further session configuration entries.

    Returns:
        An `onnxruntime.InferenceSession`.
    """
    ort = import_extra("onnxruntime", "cpu")
    # The application may have imported ONNX Runtime before ORT_DISABLE_TELEMETRY was set.
    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.log_severity_level = _LOG_SEVERITY_FATAL
    options.intra_op_num_threads = resolve_thread_count(threads)
    # Busy-waiting between frames would occupy a core that the next frame's resize needs.
    for key, value in {"session.force_spinning_stop": "1", **session_config}.items():
        options.add_session_config_entry(key, value)
    source = str(model) if isinstance(model, Path) else model
    return ort.InferenceSession(source, options, providers=providers)
