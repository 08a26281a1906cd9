"""The `tensorrt` backend: TensorRT or TensorRT-RTX, with CUDA graphs."""

import threading
import weakref
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgeadapt_runtime.backends.base import EngineConfig, infer_in_batches
from edgeadapt_runtime.backends.cuda import CudaStream, HostDeviceBuffer
from edgeadapt_runtime.backends.tensorrt_builder import (
    MAX_BATCH_SIZE,
    get_or_build_plan,
    get_tensorrt_logger,
    import_tensorrt,
)
from edgeadapt_runtime.bundle.schema import INPUT_NAME
from edgeadapt_runtime.errors import BackendError
from edgeadapt_runtime.utils.logging import logger
from edgeadapt_runtime.utils.types import Float32Array, Uint8Array

# After this many consecutive runs at one batch size, that size is assumed to be stable.
_RUNS_BEFORE_CAPTURE = 3


@dataclass
class _TensorRtObjects:
    """The only references to TensorRT's objects, each of which must outlive the next."""

    runtime: Any = None
    engine: Any = None
    runtime_config: Any = None  # TensorRT-RTX only.
    context: Any = None

    def release(self) -> None:
        self.context = None
        self.runtime_config = None
        self.engine = None
        self.runtime = None


class TensorRtEngine:
    """An `Engine` with one execution context, guarded by a lock.

    A CUDA graph is valid only until its context's input shape changes, so there is at most one,
    for the current batch size. TensorRT-RTX captures its own graphs instead.
    """

    def __init__(self, config: EngineConfig) -> None:
        self._lock = threading.Lock()
        self._image_shape = config.image_shape
        # TensorRT-RTX runs fallback kernels while it compiles shape-specialized ones in the
        # background. A graph captured by this class could keep the fallback kernels forever.
        self._should_capture = config.use_cuda_graphs and not _is_rtx(import_tensorrt())
        self._batch_size = 0
        self._run_count = 0
        self._graph: Any = None
        self._graph_resources = ExitStack()
        self._objects = _TensorRtObjects()
        with ExitStack() as resources:
            self._stream = CudaStream(resources)
            cudart = self._stream.cudart
            input_shape = (MAX_BATCH_SIZE, *self._image_shape)
            self._input_buffer = HostDeviceBuffer(cudart, input_shape, np.uint8, resources)
            self._output_buffers = {
                name: HostDeviceBuffer(cudart, (MAX_BATCH_SIZE, size), np.float32, resources)
                for name, size in config.output_sizes.items()
            }
            resources.callback(self._objects.release)
            resources.callback(self._graph_resources.close)
            resources.callback(cudart.cudaStreamSynchronize, self._stream.handle)
            self._deserialize_engine(config)
            self._create_context(config)
            self._finalizer = weakref.finalize(self, resources.pop_all().close)
        # At exit, another thread may still be using the buffers. The driver frees them anyway.
        self._finalizer.atexit = False

    def infer(self, images: Uint8Array) -> list[Float32Array]:
        """See `Engine.infer`."""
        return infer_in_batches(self._infer_batch, images, MAX_BATCH_SIZE)

    def close(self) -> None:
        """Release the TensorRT objects and all CUDA resources."""
        with self._lock:
            self._finalizer()

    def _deserialize_engine(self, config: EngineConfig) -> None:
        trt = import_tensorrt()
        objects = self._objects
        plan = get_or_build_plan(config)
        objects.runtime = trt.Runtime(get_tensorrt_logger(trt))
        objects.engine = objects.runtime.deserialize_cuda_engine(plan)
        if objects.engine is None:
            plan = get_or_build_plan(config, rejected_plan=plan)
            objects.engine = objects.runtime.deserialize_cuda_engine(plan)
        _check_success(objects.engine is not None, "load the engine")

    def _create_context(self, config: EngineConfig) -> None:
        trt = import_tensorrt()
        objects = self._objects
        if _is_rtx(trt) and hasattr(trt, "CudaGraphStrategy"):  # TensorRT-RTX 1.2 and later.
            objects.runtime_config = objects.engine.create_runtime_config()
            _check_success(objects.runtime_config is not None, "create a runtime config")
            strategies = trt.CudaGraphStrategy
            objects.runtime_config.cuda_graph_strategy = (
                strategies.WHOLE_GRAPH_CAPTURE if config.use_cuda_graphs else strategies.DISABLED
            )
            objects.context = objects.engine.create_execution_context(objects.runtime_config)
        else:
            objects.context = objects.engine.create_execution_context()
        _check_success(objects.context is not None, "create a context")
        for name, buffer in ((INPUT_NAME, self._input_buffer), *self._output_buffers.items()):
            is_bound = objects.context.set_tensor_address(name, buffer.device_address)
            _check_success(is_bound, f"bind {name}")

    def _infer_batch(self, images: Uint8Array) -> list[Float32Array]:
        with self._lock:
            if not self._finalizer.alive:
                raise BackendError("The TensorRT engine is closed.")
            self._stream.select_device()
            if len(images) != self._batch_size:
                self._set_batch_size(len(images))
            self._input_buffer.array[: len(images)] = images
            outputs = self._execute()
            self._run_count += 1
            if self._should_capture and self._run_count == _RUNS_BEFORE_CAPTURE:
                self._capture_graph(outputs)
            return outputs

    def _set_batch_size(self, batch_size: int) -> None:
        self._destroy_graph()
        self._run_count = 0
        self._batch_size = 0  # If the next call fails, the context has no valid shape.
        shape = (batch_size, *self._image_shape)
        is_set = self._objects.context.set_input_shape(INPUT_NAME, shape)
        _check_success(is_set, "set the input shape")
        self._batch_size = batch_size

    def _execute(self) -> list[Float32Array]:
        try:
            if self._graph is None:
                self._enqueue()
            else:
                self._stream.launch_graph(self._graph)
        finally:  # Work that was enqueued before an error still reads the buffers.
            self._stream.synchronize()
        return [buffer.array[: self._batch_size].copy() for buffer in self._output_buffers.values()]

    def _enqueue(self) -> None:
        self._stream.copy_to_device(self._input_buffer, self._batch_size)
        _check_success(self._objects.context.execute_async_v3(int(self._stream.handle)), "run")
        for buffer in self._output_buffers.values():
            self._stream.copy_to_host(buffer, self._batch_size)

    def _capture_graph(self, expected_outputs: list[Float32Array]) -> None:
        """Capture a CUDA graph. The self-check did not cover it, so its replay is verified here."""
        try:
            self._graph = self._stream.capture_graph(self._enqueue, self._graph_resources)
            for buffer in self._output_buffers.values():
                buffer.array[:] = 0
            if not all(map(np.array_equal, self._execute(), expected_outputs)):
                raise BackendError("the graph's outputs differ from those of a direct run")
        except BackendError as error:
            logger.warning("Running without CUDA graphs: %s.", error)
            self._destroy_graph()
            self._should_capture = False

    def _destroy_graph(self) -> None:
        self._graph = None
        self._graph_resources.close()


create_engine = TensorRtEngine


def _is_rtx(trt: Any) -> bool:
    return trt.__name__ == "tensorrt_rtx"


def _check_success(succeeded: bool, action: str) -> None:
    if not succeeded:
        reason = get_tensorrt_logger(import_tensorrt()).last_error
        raise BackendError(f"TensorRT cannot {action}: {reason}")
