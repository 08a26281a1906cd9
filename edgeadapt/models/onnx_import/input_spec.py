"""Determine the layout and the size of an ONNX classifier's image input."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from edgeadapt.config import InputOptions
from edgeadapt.models.input_config import PretrainedConfig, resolve_inputs
from edgeadapt_runtime.backends.onnxruntime_cpu import create_session
from edgeadapt_runtime.errors import EdgeAdaptError


@dataclass(frozen=True)
class OnnxInputSpec:
    """The graph's single image input. A dynamic dimension is None.

    Attributes:
        name: The name of the input value.
        element_type: An `onnx.TensorProto` data type.
        channels_last: Whether the layout is NHWC instead of NCHW.
        batch_size: The fixed batch size.
        channel_count: 1 or 3.
        height: The fixed image height.
        width: The fixed image width.
    """

    name: str
    element_type: int
    channels_last: bool
    batch_size: int | None
    channel_count: int
    height: int | None
    width: int | None

    @property
    def shape(self) -> list[int | None]:
        """The dimensions in the graph's order."""
        if self.channels_last:
            return [self.batch_size, self.height, self.width, self.channel_count]
        return [self.batch_size, self.channel_count, self.height, self.width]


def read_input_spec(model: onnx.ModelProto, options: InputOptions, path: Path) -> OnnxInputSpec:
    """Describe the input of `model`. If its channel axis is dynamic, run it to find the layout.

    Args:
        model: The classifier.
        options: The caller's input options, for the size of that run.
        path: The file, for the error message.

    Raises:
        EdgeAdaptError: If the graph does not have exactly one image input.
    """
    initializer_names = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in initializer_names]
    specs = _list_compatible_specs(inputs[0]) if len(inputs) == 1 else []
    if not specs:
        raise EdgeAdaptError(
            f"{path} is not an image classifier: it must have one input, of batch x channels x "
            "height x width or batch x height x width x channels, with 1 or 3 channels."
        )
    if len(specs) == 1:
        return specs[0]
    session = create_session(model.SerializeToString(), ["CPUExecutionProvider"], None)
    return next((spec for spec in specs if _accepts_input(session, spec, options)), specs[0])


def _list_compatible_specs(value: onnx.ValueInfoProto) -> list[OnnxInputSpec]:
    """Return the layouts that the declared shape allows, the most common one first."""
    tensor_type = value.type.tensor_type
    shape = [max(dimension.dim_value, 0) or None for dimension in tensor_type.shape.dim]
    if not tensor_type.HasField("shape"):
        shape = [None] * 4
    if len(shape) != 4:
        return []
    layouts = [(False, shape[1], shape[2:]), (True, shape[3], shape[1:3])]
    static_layouts = [layout for layout in layouts if layout[1] in (1, 3)]
    return [
        OnnxInputSpec(value.name, tensor_type.elem_type, channels_last, shape[0], count, *size)
        for channels_last, declared_count, size in static_layouts[:1] or layouts
        for count in (3, 1)
        if declared_count in (None, count)
    ]


def _accepts_input(session: Any, spec: OnnxInputSpec, options: InputOptions) -> bool:
    default = resolve_inputs(PretrainedConfig(), InputOptions(size=options.size)).preprocessing
    sized = replace(spec, height=spec.height or default.height, width=spec.width or default.width)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(spec.element_type)
    try:
        session.run(None, {spec.name: np.zeros([size or 1 for size in sized.shape], dtype)})
    except Exception:  # ONNX Runtime's exceptions share no narrower base.
        return False
    return True
