"""Convert a model to mixed fp16 for GPUs, and simulate fp16 arithmetic on a CPU."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from edgeadapt_exporters.graph.editing import (
    add_initializer,
    add_node,
    finalize_model,
    get_constant_array,
    get_nodes_from_conv,
    replace_uses,
)
from edgeadapt_exporters.quantization.calibration import compute_activation_absmax
from edgeadapt_runtime.utils.types import Uint8Array

# Normalization and power operators are excluded: their internal sums of squares overflow.
_FP16_OP_TYPES = {
    *("Conv", "ConvTranspose", "Add", "Mul", "Concat"),
    *("Relu", "LeakyRelu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh"),
    *("MaxPool", "AveragePool", "GlobalAveragePool", "ReduceMean"),
}
_FP16_MAX = float(np.finfo(np.float16).max)
# Safety factor on activations, which are larger on real frames than on the calibration images.
_ACTIVATION_HEADROOM = 8


def convert_to_fp16(
    model_path: Path, calibration_images: Uint8Array, fp32_layer_count: int
) -> onnx.ModelProto:
    """Convert each node whose weights and activations fit the fp16 range, and keep the rest.

    Args:
        model_path: The fp32 ONNX model.
        calibration_images: uint8 images, shape (N, H, W, 3).
        fp32_layer_count: Number of leading convolutions to keep in fp32.

    Returns:
        The mixed-precision model. Its head and outputs stay in fp32.
    """
    model = ir.from_proto(onnx.load(model_path))
    graph = model.graph
    nodes = _select_fp16_nodes(model, calibration_images, fp32_layer_count)
    fp16_nodes = set(nodes)
    fp16_values = {node.outputs[0]: node.outputs[0] for node in nodes}
    for node in nodes:
        for index, value in enumerate(_get_data_inputs(node)):
            if value is not None:
                if value not in fp16_values:
                    fp16_values[value] = _convert_value(graph, value)
                node.replace_input_with(index, fp16_values[value])
        output = node.outputs[0]
        output.type = ir.TensorType(ir.DataType.FLOAT16)
        if fp32_uses := [use for use in output.uses() if use.node not in fp16_nodes]:
            replace_uses(fp32_uses, _add_cast(graph, output, ir.DataType.FLOAT))
    return finalize_model(model)


def simulate_fp16(fp16_model: onnx.ModelProto) -> onnx.ModelProto:
    """Return an fp32 model that rounds and overflows wherever `fp16_model` has an fp16 value.

    Running `fp16_model` itself on a CPU would hide both effects, because ONNX Runtime keeps fp32
    between consecutive operators.
    """
    model = ir.from_proto(fp16_model)
    graph = model.graph
    for value in list(graph.initializers.values()):
        if value.dtype == ir.DataType.FLOAT16:
            value.replace_all_uses_with(add_initializer(graph, get_constant_array(value)))
    for node in [node for node in graph if node.outputs[0].dtype == ir.DataType.FLOAT16]:
        output = node.outputs[0]
        uses = list(output.uses())
        if node.op_type != "Cast":
            output.type = ir.TensorType(ir.DataType.FLOAT)
            output = _add_cast(graph, output, ir.DataType.FLOAT16)
        replace_uses(uses, _add_cast(graph, output, ir.DataType.FLOAT))
    return finalize_model(model)


def _select_fp16_nodes(
    model: ir.Model, calibration_images: Uint8Array, fp32_layer_count: int
) -> list[ir.Node]:
    operands = {
        node: [value for value in (*_get_data_inputs(node), *node.outputs) if value is not None]
        for node in model.graph
        if node.op_type in _FP16_OP_TYPES
    }
    values = [value for node_operands in operands.values() for value in node_operands]
    absmax = compute_activation_absmax(model, values, calibration_images)

    def fits_fp16(value: ir.Value) -> bool:
        if (array := get_constant_array(value)) is not None:
            return bool(np.abs(array).max(initial=0) <= _FP16_MAX)
        return absmax.get(value, np.inf) * _ACTIVATION_HEADROOM <= _FP16_MAX

    return [
        node
        for node in get_nodes_from_conv(model.graph, fp32_layer_count)
        if node in operands and all(map(fits_fp16, operands[node]))
    ]


def _get_data_inputs(node: ir.Node) -> Sequence[ir.Value | None]:
    """Return the inputs of `node`, without the int64 axes that ReduceMean has since opset 18."""
    return node.inputs[:1] if node.op_type == "ReduceMean" else node.inputs


def _convert_value(graph: ir.Graph, value: ir.Value) -> ir.Value:
    """Return `value` in fp16: a new initializer if it is constant, otherwise a Cast."""
    array = get_constant_array(value)
    if array is None:
        return _add_cast(graph, value, ir.DataType.FLOAT16)
    return add_initializer(graph, array, np.float16)


def _add_cast(graph: ir.Graph, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    output = add_node(graph, "Cast", [value], to=int(dtype))
    output.type = ir.TensorType(dtype)
    output.shape = value.shape
    return output
