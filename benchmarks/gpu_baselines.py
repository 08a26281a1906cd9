"""Plain inference scripts for the engines that edgeadapt uses on a GPU.

Each takes a float32 input that was preprocessed on the host, and keeps its engine's default
settings, including TF32. Neither uses CUDA graphs.
"""

import sys
from contextlib import ExitStack, redirect_stdout
from typing import Any

import numpy as np
import onnx
import onnx_ir

from edgeadapt_runtime.backends.cuda import CudaStream, HostDeviceBuffer
from edgeadapt_runtime.backends.tensorrt_builder import get_tensorrt_logger, import_tensorrt
from onnx_baseline import (
    BASELINE_INPUT_NAME,
    BASELINE_INPUT_SHAPE,
    BASELINE_OUTPUT_NAME,
    InferenceFunction,
)


def convert_baseline_to_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a float16 copy made by ONNX Runtime's converter. Input and output stay float32."""
    from onnxruntime.transformers.float16 import convert_float_to_float16

    converted_model = onnx_ir.from_proto(convert_float_to_float16(model, keep_io_types=True))
    converted_model.graph.sort()  # The converter appends its Cast nodes out of topological order.
    return onnx_ir.to_proto(converted_model)


def create_onnxruntime_baseline(model: onnx.ModelProto, provider: str) -> InferenceFunction:
    """Load `model` in a default ONNX Runtime session.

    Raises:
        RuntimeError: The session fell back from the execution provider `provider` to the CPU.
    """
    import onnxruntime  # After edgeadapt_runtime, which disables its telemetry.

    if provider == "CUDAExecutionProvider":
        with redirect_stdout(sys.stderr):  # It prints its failures to stdout.
            onnxruntime.preload_dlls()
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=[provider])
    if provider not in session.get_providers():
        raise RuntimeError(f"ONNX Runtime cannot start {provider}.")
    session.disable_fallback()
    return lambda inputs: session.run(None, {BASELINE_INPUT_NAME: inputs})[0]


def build_baseline_plan(model: onnx.ModelProto) -> bytes:
    """Build a strongly typed TensorRT plan for the static shape of `model`.

    Raises:
        RuntimeError: TensorRT cannot parse or build the model.
    """
    trt = import_tensorrt()
    logger = get_tensorrt_logger(trt)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(model.SerializeToString()):
        raise RuntimeError(f"TensorRT cannot parse the baseline: {parser.get_error(0).desc()}")
    plan = builder.build_serialized_network(network, builder.create_builder_config())
    if plan is None:
        raise RuntimeError(f"TensorRT cannot build the baseline: {logger.last_error}")
    return bytes(plan)


class TensorRtBaseline:
    """The loop of NVIDIA's samples: pinned buffers, and one stream that is synchronized per call.

    Args:
        model: The baseline model, with a float32 input and output.
        resources: Releases the TensorRT objects, the buffers and the stream when it is closed.
    """

    def __init__(self, model: onnx.ModelProto, resources: ExitStack) -> None:
        trt = import_tensorrt()
        self._stream = CudaStream(resources)
        cudart = self._stream.cudart
        output_shape = tuple(
            dim.dim_value for dim in model.graph.output[0].type.tensor_type.shape.dim
        )
        self._input_buffer = HostDeviceBuffer(cudart, BASELINE_INPUT_SHAPE, np.float32, resources)
        self._output_buffer = HostDeviceBuffer(cudart, output_shape, np.float32, resources)
        self._runtime: Any = trt.Runtime(get_tensorrt_logger(trt))
        self._engine: Any = self._runtime.deserialize_cuda_engine(build_baseline_plan(model))
        self._context: Any = self._engine.create_execution_context()
        resources.callback(self._release_objects)
        self._context.set_tensor_address(BASELINE_INPUT_NAME, self._input_buffer.device_address)
        self._context.set_tensor_address(BASELINE_OUTPUT_NAME, self._output_buffer.device_address)

    def infer(self, inputs: np.ndarray) -> np.ndarray:
        """See `InferenceFunction`. The next call overwrites the returned array."""
        self._input_buffer.array[:] = inputs
        self._stream.copy_to_device(self._input_buffer, row_count=1)
        if not self._context.execute_async_v3(int(self._stream.handle)):
            raise RuntimeError("TensorRT cannot run the baseline.")
        self._stream.copy_to_host(self._output_buffer, row_count=1)
        self._stream.synchronize()
        return self._output_buffer.array

    def _release_objects(self) -> None:
        """Release each TensorRT object before the one that created it."""
        self._context = None
        self._engine = None
        self._runtime = None
