"""Compile an ONNX model to an OpenVINO blob. Imported only on a cache miss."""

import json
import signal
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from edgeadapt_runtime.backends.base import EngineConfig
from edgeadapt_runtime.errors import BackendError, SelfCheckError
from edgeadapt_runtime.utils.imports import import_openvino
from edgeadapt_runtime.utils.subprocesses import parse_last_error, start_python_process

# The blob is returned through a pipe, so a killed process leaves no file. Anything that a library
# prints to stdout is redirected to stderr.
_COMPILE_SCRIPT = """
import json, os
with os.fdopen(os.dup(1), "wb") as output:
    os.dup2(2, 1)
    from edgeadapt_runtime.backends.openvino_compiler import compile_model
    output.write(compile_model(*json.loads(sys.argv[1])))
"""


def compile_in_subprocess(
    config: EngineConfig, batch_size: int, properties: dict[str, Any]
) -> bytes:
    """Run `compile_model` in a child: the compiler crashes on some graphs, and retains memory.

    Raises:
        SelfCheckError: The compiler crashed.
        BackendError: The compiler rejected the model.
    """
    model_path = str(config.variant.path)
    input_shape = (batch_size, *config.image_shape)
    if getattr(sys, "frozen", False):  # sys.executable is then the application, not Python.
        blob = compile_model(model_path, input_shape, properties)
    else:
        arguments = json.dumps([model_path, input_shape, properties])
        with start_python_process(_COMPILE_SCRIPT, arguments) as process:
            blob, stderr = process.communicate()
        if process.returncode in (-signal.SIGSEGV, -signal.SIGABRT):
            raise SelfCheckError("OpenVINO crashes on this graph")
        if process.returncode:
            raise BackendError(f"OpenVINO cannot compile the graph: {parse_last_error(stderr)}")
    config.variant.check_stored_checksum()
    return blob


def compile_model(model_path: str, input_shape: Sequence[int], properties: dict[str, Any]) -> bytes:
    """Compile a model for one input shape on the CPU, run it once, and return the exported blob.

    Args:
        model_path: Path of the ONNX file.
        input_shape: (batch_size, height, width, 3).
        properties: OpenVINO compilation properties.
    """
    core = import_openvino().Core()
    model = core.read_model(model_path)
    model.reshape(list(input_shape))
    compiled_model = core.compile_model(model, "CPU", properties)
    compiled_model.create_infer_request().infer([np.zeros(input_shape, np.uint8)])
    return compiled_model.export_model().getvalue()
