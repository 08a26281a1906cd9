"""The CUDA buffers, stream and graphs that the TensorRT backend needs, on cuda-bindings.

Each resource registers its release on an `ExitStack` that the caller owns.
"""

import ctypes
import importlib
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from edgeadapt_runtime.errors import BackendError


class HostDeviceBuffer:
    """Pinned host memory and device memory of the same size.

    Attributes:
        host_address: Address of the pinned memory.
        device_address: Address of the device memory.
        array: A NumPy view of the pinned memory, valid until `resources` is closed.
    """

    def __init__(
        self, cudart: Any, shape: tuple[int, ...], dtype: DTypeLike, resources: ExitStack
    ) -> None:
        byte_count = int(np.prod(shape)) * np.dtype(dtype).itemsize
        self.host_address = int(_check_result(cudart.cudaMallocHost(byte_count)))
        resources.callback(cudart.cudaFreeHost, self.host_address)
        self.device_address = int(_check_result(cudart.cudaMalloc(byte_count)))
        resources.callback(cudart.cudaFree, self.device_address)
        memory = (ctypes.c_byte * byte_count).from_address(self.host_address)
        self.array = np.frombuffer(memoryview(memory), dtype).reshape(shape)


class CudaStream:
    """A non-blocking stream, which does not synchronize with the application's own GPU work."""

    def __init__(self, resources: ExitStack) -> None:
        cudart: Any = importlib.import_module("cuda.bindings.runtime")
        self.cudart = cudart
        self.select_device()
        self.handle = _check_result(cudart.cudaStreamCreateWithFlags(cudart.cudaStreamNonBlocking))
        resources.callback(cudart.cudaStreamDestroy, self.handle)

    def select_device(self) -> None:
        """Select device 0. The current device is per thread, and the application may change it."""
        _check_result(self.cudart.cudaSetDevice(0))

    def copy_to_device(self, buffer: HostDeviceBuffer, row_count: int) -> None:
        """Enqueue a copy of the first `row_count` rows from the host to the device."""
        self._enqueue_copy(
            buffer.device_address,
            buffer.host_address,
            buffer.array[:row_count].nbytes,
            self.cudart.cudaMemcpyKind.cudaMemcpyHostToDevice,
        )

    def copy_to_host(self, buffer: HostDeviceBuffer, row_count: int) -> None:
        """Enqueue a copy of the first `row_count` rows from the device to the host."""
        self._enqueue_copy(
            buffer.host_address,
            buffer.device_address,
            buffer.array[:row_count].nbytes,
            self.cudart.cudaMemcpyKind.cudaMemcpyDeviceToHost,
        )

    def synchronize(self) -> None:
        """Block until all enqueued work has finished."""
        _check_result(self.cudart.cudaStreamSynchronize(self.handle))

    def capture_graph(self, enqueue: Callable[[], None], resources: ExitStack) -> Any:
        """Record the work that `enqueue` submits, without running it, as an executable graph."""
        cudart = self.cudart
        # In the global mode, CUDA calls on the application's other threads would fail meanwhile.
        mode = cudart.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        _check_result(cudart.cudaStreamBeginCapture(self.handle, mode))
        with ExitStack() as temporary_resources:
            try:
                enqueue()
            finally:
                graph = _check_result(cudart.cudaStreamEndCapture(self.handle))
                temporary_resources.callback(cudart.cudaGraphDestroy, graph)
            executable_graph = _check_result(cudart.cudaGraphInstantiate(graph, 0))
        resources.callback(cudart.cudaGraphExecDestroy, executable_graph)
        return executable_graph

    def launch_graph(self, executable_graph: Any) -> None:
        """Enqueue a graph that `capture_graph` returned."""
        _check_result(self.cudart.cudaGraphLaunch(executable_graph, self.handle))

    def _enqueue_copy(self, destination: int, source: int, byte_count: int, kind: Any) -> None:
        cudart = self.cudart
        _check_result(cudart.cudaMemcpyAsync(destination, source, byte_count, kind, self.handle))


def _check_result(result: tuple[Any, ...]) -> Any:
    """Unpack a cuda-bindings result, which is (status,) or (status, value), or raise."""
    if int(result[0]):
        raise BackendError(f"CUDA failed with {result[0].name}")
    return result[-1]
