"""A fake NVIDIA GPU with TensorRT and the CUDA runtime, which computes real outputs on the CPU.

Enqueued work runs only when its stream is synchronized. Every violation of the documented call
order, sizes or lifetimes is recorded in `FakeGpu.violations`. contracts/test_fake_gpu_api.py checks
the names and parameters here against NVIDIA's real bindings.
"""

import ctypes
import enum
import importlib.machinery
import json
import sys
import threading
import time
import types
from typing import NamedTuple

import numpy as np
import onnxruntime

from edgeadapt_runtime.backends.tensorrt_builder import import_tensorrt
from edgeadapt_runtime.utils import hardware

ADDRESS_ALIGNMENT = 256

gpu = None  # The installed FakeGpu.


class Allocation(NamedTuple):
    kind: str
    size: int
    storage: ctypes.Array


class FakeGpu:
    """The state of the fake device, which tests inspect and modify.

    Attributes:
        injected_failures: Operations that fail: "device" or "pinned" (allocation), "parse",
            "context", "capture", "replay", "cudnn", and "driver" (earlier plans do not load).
        transform_scores: Applied to every output of scores, to simulate wrong results.
        context_graph_strategies: The CUDA graph strategy of each TensorRT-RTX context created.
    """

    def __init__(self, module_name):
        self.name = "Fake A (sm 8.7)"
        self.multiprocessor_count = 16
        self.driver_version = (13, 0)
        self.module_name = module_name
        self.violations = []
        self.injected_failures = set()
        self.transform_scores = lambda scores: scores
        self.build_seconds = 0
        self.build_count = 0
        self.enqueue_count = 0
        self.graph_launch_count = 0
        self.context_graph_strategies = []
        self.allocations = {}
        self.streams = {}
        self.graphs = {}
        self.object_handles = []
        self.thread_state = threading.local()
        self._last_handle = 0

    def require(self, condition, message):
        if not condition:
            self.violations.append(message)
            raise AssertionError(message)

    def check_access(self, address, kind, size):
        self.require(address in self.allocations, "use of memory that is not allocated")
        self.require(self.allocations[address].kind == kind, f"expected {kind} memory")
        self.require(size <= self.allocations[address].size, "access past the end of a buffer")

    def submit_work(self, stream, work):
        self.require(stream in self.streams, "work needs a live stream that is not the default")
        device = getattr(self.thread_state, "device", None)
        self.require(device == 0, "this thread has not selected device 0")
        state = self.streams[stream]
        (state.queue if state.captured_work is None else state.captured_work).append(work)

    def create_handle(self):
        self._last_handle += 1
        return self._last_handle

    def get_live_resources(self):
        return [*self.allocations, *self.streams, *self.graphs, *self.object_handles]


class cudaError_t(enum.IntEnum):
    cudaSuccess = 0
    cudaErrorMemoryAllocation = 2
    cudaErrorStreamCaptureInvalidated = 901


SUCCESS = cudaError_t.cudaSuccess


def _allocate_memory(kind, size):
    if kind in gpu.injected_failures:
        return cudaError_t.cudaErrorMemoryAllocation, None
    storage = ctypes.create_string_buffer(size + ADDRESS_ALIGNMENT)
    address = -(-ctypes.addressof(storage) // ADDRESS_ALIGNMENT) * ADDRESS_ALIGNMENT
    gpu.allocations[address] = Allocation(kind, size, storage)
    return SUCCESS, address


def _free_memory(kind, address):
    gpu.check_access(address, kind, 0)
    del gpu.allocations[address]
    return (SUCCESS,)


class Cudart:
    """The part of `cuda.bindings.runtime` that the backend uses."""

    cudaStreamNonBlocking = 1
    cudaMemcpyKind = enum.Enum("cudaMemcpyKind", "cudaMemcpyHostToDevice cudaMemcpyDeviceToHost")
    cudaStreamCaptureMode = enum.Enum("cudaStreamCaptureMode", "cudaStreamCaptureModeThreadLocal")

    def cudaSetDevice(self, device):
        gpu.thread_state.device = device
        return (SUCCESS,)

    def cudaMalloc(self, size):
        return _allocate_memory("device", size)

    def cudaMallocHost(self, size):
        return _allocate_memory("pinned", size)

    def cudaFree(self, devPtr):
        return _free_memory("device", devPtr)

    def cudaFreeHost(self, ptr):
        return _free_memory("pinned", ptr)

    def cudaStreamCreateWithFlags(self, flags):
        stream = gpu.create_handle()
        gpu.streams[stream] = types.SimpleNamespace(queue=[], captured_work=None)
        return SUCCESS, stream

    def cudaStreamDestroy(self, stream):
        gpu.require(not gpu.streams.pop(stream).queue, "a stream was destroyed with work pending")
        return (SUCCESS,)

    def cudaMemcpyAsync(self, dst, src, count, kind, stream):
        is_to_device = kind is self.cudaMemcpyKind.cudaMemcpyHostToDevice

        def copy_memory():
            gpu.check_access(src, "pinned" if is_to_device else "device", count)
            gpu.check_access(dst, "device" if is_to_device else "pinned", count)
            ctypes.memmove(dst, src, count)

        gpu.submit_work(stream, copy_memory)
        return (SUCCESS,)

    def cudaStreamSynchronize(self, stream):
        state = gpu.streams[stream]
        gpu.require(state.captured_work is None, "synchronization during capture")
        while state.queue:
            state.queue.pop(0)()
        return (SUCCESS,)

    def cudaStreamBeginCapture(self, stream, mode):
        gpu.streams[stream].captured_work = []
        return (SUCCESS,)

    def cudaStreamEndCapture(self, stream):
        captured_work = gpu.streams[stream].captured_work
        gpu.streams[stream].captured_work = None
        if "capture" in gpu.injected_failures:
            return cudaError_t.cudaErrorStreamCaptureInvalidated, None
        graph = gpu.create_handle()
        gpu.graphs[graph] = captured_work
        return SUCCESS, graph

    def cudaGraphInstantiate(self, graph, flags):
        executable_graph = gpu.create_handle()
        gpu.graphs[executable_graph] = gpu.graphs[graph]
        return SUCCESS, executable_graph

    def cudaGraphDestroy(self, graph):
        del gpu.graphs[graph]
        return (SUCCESS,)

    def cudaGraphExecDestroy(self, graphExec):
        return self.cudaGraphDestroy(graphExec)

    def cudaGraphLaunch(self, graphExec, stream):
        gpu.graph_launch_count += 1
        if "replay" not in gpu.injected_failures:
            for work in gpu.graphs[graphExec]:
                gpu.submit_work(stream, work)
        return (SUCCESS,)


NetworkDefinitionCreationFlag = enum.IntEnum("NetworkDefinitionCreationFlag", {"STRONGLY_TYPED": 1})
BuilderFlag = enum.Enum("BuilderFlag", "TF32")
CudaGraphStrategy = enum.Enum("CudaGraphStrategy", "DISABLED WHOLE_GRAPH_CAPTURE")


class ILogger:
    Severity = enum.Enum("Severity", "INTERNAL_ERROR ERROR")


class ParserError:
    def desc(self):
        return "unsupported operator"


class OnnxParser:
    def __init__(self, network, logger):
        self._network = network

    def parse(self, model):
        self._network.onnx_bytes = model
        return "parse" not in gpu.injected_failures

    def get_error(self, index):
        return ParserError()


class IOptimizationProfile:
    def set_shape(self, input, min, opt, max):
        gpu.require(input == "image" and min <= opt <= max, "a profile needs min <= opt <= max")
        self._max_shape = max


class IBuilderConfig:
    _profile = None
    _uses_tf32 = True

    def clear_flag(self, flag):
        self._uses_tf32 = False

    def add_optimization_profile(self, profile):
        self._profile = profile


class Builder:
    def __init__(self, logger):
        gpu.require(gpu.name, "TensorRT was called with no GPU, which can crash the process")

    def create_network(self, flags):
        gpu.require(flags == 1 << 1, "only strong typing takes precision from the graph")
        return types.SimpleNamespace()

    def create_builder_config(self):
        return IBuilderConfig()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        gpu.require(config._profile and not config._uses_tf32, "needs a profile, and TF32 disabled")
        gpu.build_count += 1
        time.sleep(gpu.build_seconds)
        header = [_get_build_target(), config._profile._max_shape, len(network.onnx_bytes)]
        return memoryview(json.dumps(header).encode() + b"\n" + network.onnx_bytes)


def _get_build_target():
    """Return what a plan is checked against on loading. As in TensorRT, SM count is not checked."""
    return [gpu.name, sys.modules[gpu.module_name].__version__, "driver" in gpu.injected_failures]


class _TrackedObject:
    """A TensorRT object, which must be released before its parent."""

    def __init__(self, parent=None):
        self._gpu = gpu
        self._parent_handle = parent and parent._handle
        self._handle = gpu.create_handle()
        gpu.object_handles.append(self._handle)

    def __del__(self):
        self._gpu.object_handles.remove(self._handle)
        if self._parent_handle and self._parent_handle not in self._gpu.object_handles:
            self._gpu.violations.append(f"{type(self).__name__} outlived its parent")


class Runtime(_TrackedObject):
    def __init__(self, logger):
        gpu.require(gpu.name, "TensorRT was called with no GPU, which can crash the process")
        super().__init__()

    def deserialize_cuda_engine(self, serialized_engine):
        header, _, onnx_bytes = serialized_engine.partition(b"\n")
        build_target, max_shape, byte_count = json.loads(header)
        gpu.require(len(onnx_bytes) == byte_count, "a truncated engine can crash the process")
        if build_target != _get_build_target():
            return None
        engine_class = RtxEngine if gpu.module_name == "tensorrt_rtx" else ICudaEngine
        return engine_class(self, onnx_bytes, max_shape)


class ICudaEngine(_TrackedObject):
    def __init__(self, runtime, onnx_bytes, max_shape):
        super().__init__(runtime)
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        self._session = onnxruntime.InferenceSession(onnx_bytes, options, ["CPUExecutionProvider"])
        self._max_shape = tuple(max_shape)

    def create_execution_context(self):
        return None if "context" in gpu.injected_failures else IExecutionContext(self)


class IRuntimeConfig(_TrackedObject):
    cuda_graph_strategy = CudaGraphStrategy.DISABLED


class RtxEngine(ICudaEngine):
    """TensorRT-RTX's ICudaEngine, whose contexts take a runtime config."""

    def create_runtime_config(self):
        return IRuntimeConfig(self)

    def create_execution_context(self, runtime_config=None):
        strategy = runtime_config and runtime_config.cuda_graph_strategy.name
        gpu.context_graph_strategies.append(strategy)
        if "context" in gpu.injected_failures:
            return None
        return IExecutionContext(self, runtime_config)


class IExecutionContext(_TrackedObject):
    def __init__(self, engine, runtime_config=None):
        super().__init__(runtime_config or engine)
        self._session = engine._session
        self._max_shape = engine._max_shape
        self._state = types.SimpleNamespace(shape=None, addresses={}, has_run=False, revision=0)

    def set_input_shape(self, name, shape):
        is_valid = name == "image" and shape[1:] == self._max_shape[1:] and shape <= self._max_shape
        self._state.shape = shape if is_valid else None
        self._state.has_run = False
        self._state.revision += 1
        return is_valid

    def set_tensor_address(self, name, memory):
        gpu.require(memory % ADDRESS_ALIGNMENT == 0, "addresses must be aligned to 256 bytes")
        self._state.addresses[name] = memory
        self._state.revision += 1
        return True

    def execute_async_v3(self, stream_handle):
        # The queued closure must not reference `self`, or it would keep the context alive.
        state = self._state
        session = self._session
        handle = self._handle
        revision = state.revision
        output_names = [output.name for output in session.get_outputs()]
        is_bound = state.shape and state.addresses.keys() == {"image", *output_names}
        gpu.require(is_bound, "the input shape or a tensor address is not set")
        if gpu.streams[stream_handle].captured_work is not None:
            gpu.require(state.has_run, "a new shape must run once before capture")
            is_rtx = gpu.module_name == "tensorrt_rtx"
            gpu.require(not is_rtx, "capture can record TensorRT-RTX's fallback kernels")
        state.has_run = True
        gpu.enqueue_count += 1

        def run_model():
            gpu.require(handle in gpu.object_handles, "work ran after its context was released")
            gpu.require(state.revision == revision, "the context changed while work was queued")
            size = int(np.prod(state.shape))
            gpu.check_access(state.addresses["image"], "device", size)
            images = np.frombuffer(ctypes.string_at(state.addresses["image"], size), np.uint8)
            outputs = session.run(output_names, {"image": images.reshape(state.shape)})
            outputs[0] = gpu.transform_scores(outputs[0])
            for name, output in zip(output_names, outputs, strict=True):
                gpu.check_access(state.addresses[name], "device", output.nbytes)
                ctypes.memmove(state.addresses[name], output.tobytes(), output.nbytes)

        gpu.submit_work(stream_handle, run_model)
        return True


TENSORRT_CLASSES = {
    fake_class.__name__: fake_class
    for fake_class in (
        *(NetworkDefinitionCreationFlag, BuilderFlag, ILogger, ParserError, OnnxParser, Builder),
        *(IOptimizationProfile, IBuilderConfig, Runtime, ICudaEngine, IExecutionContext),
    )
}
TENSORRT_RTX_CLASSES = TENSORRT_CLASSES | {
    "CudaGraphStrategy": CudaGraphStrategy,
    "IRuntimeConfig": IRuntimeConfig,
    "ICudaEngine": RtxEngine,
}


def _create_module(name, **members):
    module = types.ModuleType(name)
    module.__spec__ = importlib.machinery.ModuleSpec(name, None, origin=__file__)
    vars(module).update(members)
    return module


def install_fake_gpu(monkeypatch, module_name="tensorrt"):
    """Install a new `FakeGpu` with "tensorrt" or "tensorrt_rtx" until `monkeypatch` is undone."""
    global gpu
    gpu = FakeGpu(module_name)
    if module_name == "tensorrt_rtx":
        module = _create_module(module_name, __version__="1.7.1", **TENSORRT_RTX_CLASSES)
    else:
        module = _create_module(module_name, __version__="10.3.0", **TENSORRT_CLASSES)
    for name in ("tensorrt", "tensorrt_rtx"):
        monkeypatch.setitem(sys.modules, name, module if name == module_name else None)
    monkeypatch.setitem(sys.modules, "cuda.bindings", _create_module("cuda.bindings"))
    monkeypatch.setitem(sys.modules, "cuda.bindings.runtime", Cudart())
    monkeypatch.setattr(hardware, "get_gpu_description", lambda: gpu.name)
    monkeypatch.setattr(hardware, "get_gpu_multiprocessor_count", lambda: gpu.multiprocessor_count)
    monkeypatch.setattr(hardware, "get_cuda_driver_version", lambda: gpu.driver_version)
    import_tensorrt.cache_clear()
    return gpu


def install_fake_onnxruntime_gpu(monkeypatch):
    """Make ONNX Runtime report a CUDA provider. It runs on the CPU, with the real I/O binding."""
    allocate_ortvalue = onnxruntime.OrtValue.ortvalue_from_shape_and_type

    class FakeCudaSession(onnxruntime.InferenceSession):
        def __init__(self, model, options, providers):
            provider = providers[0]
            self._requested_provider = provider[0] if isinstance(provider, tuple) else provider
            super().__init__(model, options, ["CPUExecutionProvider"])

        def get_providers(self):
            has_fallen_back = "cudnn" in gpu.injected_failures
            return ["CPUExecutionProvider" if has_fallen_back else self._requested_provider]

    def allocate_on_fake_device(shape, dtype, device, index):
        gpu.require((device, index) == ("cuda", 0), "the input buffer must be on the GPU")
        return allocate_ortvalue(shape, dtype, "cpu", 0)

    providers = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: providers)
    monkeypatch.setattr(onnxruntime, "InferenceSession", FakeCudaSession)
    monkeypatch.setattr(onnxruntime, "cuda_version", "13.0", raising=False)
    monkeypatch.setattr(
        onnxruntime.OrtValue, "ortvalue_from_shape_and_type", allocate_on_fake_device
    )
