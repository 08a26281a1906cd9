"""BatchNorm folding: remove BatchNormalization nodes without changing the graph's outputs.

Each BatchNormalization is first expanded into a Mul and an Add by per-channel constants. Then,
wherever the intermediate value has no other consumer:

1. A per-channel Mul or Add is folded into the preceding Conv, ConvTranspose or Gemm.
2. A per-channel Mul is folded into the following Conv, if that is not grouped.

An Add is never folded into the following Conv: a convolution pads with zeros, so the outputs at
the borders would change. A Mul or Add that cannot be folded (BatchNorm before a convolution, or
after one whose output has other consumers) stays in the graph.
"""

import itertools

import numpy as np
import onnx_ir as ir

from edgeadapt_exporters.graph.editing import add_initializer, get_constant_array
from edgeadapt_runtime.errors import EdgeAdaptError
from edgeadapt_runtime.utils.types import Array


def fold_batchnorm(graph: ir.Graph) -> None:
    """Fold every BatchNormalization node of `graph`, in place.

    Args:
        graph: A graph whose shapes have been inferred.

    Raises:
        EdgeAdaptError: A BatchNormalization has non-constant statistics or an input of unknown
            rank.
    """
    for node in list(graph):
        if node.op_type == "BatchNormalization":
            _expand_batchnorm(graph, node)
    for node in list(graph):
        if node.op_type in ("Mul", "Add") and (operands := _get_per_channel_operands(node)):
            source, channel_values = operands
            folded = _fold_into_producer(graph, node, source, channel_values)
            if folded or _fold_into_consumer(graph, node, channel_values):
                node.outputs[0].replace_all_uses_with(source)
                graph.remove(node, safe=True)


def add_missing_conv_biases(graph: ir.Graph) -> None:
    """Give a zero bias to every Conv without one, for quantization's bias correction to update."""
    for node in graph:
        if node.op_type == "Conv" and len(node.inputs) == 2:
            weight = get_constant_array(node.inputs[1])
            if weight is not None:
                node.resize_inputs(3)
                node.replace_input_with(2, add_initializer(graph, np.zeros(len(weight))))


def _expand_batchnorm(graph: ir.Graph, node: ir.Node) -> None:
    """Replace a BatchNormalization node with a Mul and an Add."""
    source = node.inputs[0]
    parameters = [
        array for value in node.inputs[1:] if (array := get_constant_array(value)) is not None
    ]
    if len(parameters) != 4 or source is None or source.shape is None:
        raise EdgeAdaptError(
            f"Cannot fold BatchNorm node {node.name}: its statistics are not constant or the rank "
            "of its input is unknown. Give the layer running statistics and an input of fixed rank."
        )
    gamma, beta, mean, variance = parameters
    scale = gamma / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
    operand_shape = (-1, *[1] * (len(source.shape) - 2))
    value = source
    for op_type, channel_values in (("Mul", scale), ("Add", beta - mean * scale)):
        operand = add_initializer(graph, channel_values.reshape(operand_shape))
        new_node = ir.node(op_type, [value, operand], name=f"{operand.name}_{op_type}")
        graph.insert_before(node, new_node)
        value = new_node.outputs[0]
        value.name = f"{new_node.name}_output"
        value.shape = source.shape
        value.type = source.type
    node.outputs[0].replace_all_uses_with(value)
    graph.remove(node, safe=True)


def _get_per_channel_operands(node: ir.Node) -> tuple[ir.Value, Array] | None:
    """Return the variable input of a Mul or Add, and its constant input with shape (channels,).

    Returns None unless the constant is a scalar or varies along the channel axis only.
    """
    if node.outputs[0].is_graph_output():
        return None
    for source, other in itertools.permutations(node.inputs):
        values = get_constant_array(other)
        if values is None or source is None or source.shape is None or len(source.shape) < 2:
            continue
        rank = len(source.shape)
        channel_count = source.shape[1]
        is_float = source.dtype == ir.DataType.FLOAT
        if isinstance(channel_count, int) and values.ndim <= rank and is_float:
            broadcast_shape = (1,) * (rank - values.ndim) + values.shape
            if values.size == broadcast_shape[1] and values.size in (1, channel_count):
                return source, np.broadcast_to(values.reshape(-1), channel_count)
    return None


def _fold_into_producer(
    graph: ir.Graph, node: ir.Node, source: ir.Value, channel_values: Array
) -> bool:
    """Apply a Mul or Add to the weights of the layer that produces `source`, if possible."""
    layer = source.producer()
    if layer is None or layer.op_type not in ("Conv", "ConvTranspose", "Gemm"):
        return False
    if len(source.uses()) != 1 or source.is_graph_output():
        return False
    weight = get_constant_array(layer.inputs[1])
    has_bias = len(layer.inputs) > 2 and layer.inputs[2] is not None
    bias = get_constant_array(layer.inputs[2]) if has_bias else np.zeros(len(channel_values))
    if weight is None or bias is None or layer.attributes.get_float("beta", 1.0) != 1.0:
        return False
    if node.op_type == "Mul":
        scaled_weight = _scale_output_channels(layer, weight, channel_values)
        layer.replace_input_with(1, add_initializer(graph, scaled_weight))
    layer.resize_inputs(3)
    bias = bias * channel_values if node.op_type == "Mul" else bias + channel_values
    layer.replace_input_with(2, add_initializer(graph, bias))
    return True


def _scale_output_channels(layer: ir.Node, weight: Array, scale: Array) -> Array:
    """Return `weight` with each of the layer's output channels multiplied by its `scale`."""
    if layer.op_type == "Gemm":
        return weight * (scale[:, None] if layer.attributes.get_int("transB", 0) else scale)
    if layer.op_type == "Conv":
        return weight * scale.reshape(-1, *[1] * (weight.ndim - 1))
    # ConvTranspose weights have shape (input channels, output channels per group, *kernel).
    group_count = layer.attributes.get_int("group", 1)
    grouped_weight = weight.reshape(group_count, len(weight) // group_count, weight.shape[1], -1)
    return (grouped_weight * scale.reshape(group_count, 1, -1, 1)).reshape(weight.shape)


def _fold_into_consumer(graph: ir.Graph, node: ir.Node, scale: Array) -> bool:
    """Apply a Mul to the weights of the Conv that consumes its output, if possible."""
    uses = list(node.outputs[0].uses())
    if node.op_type != "Mul" or len(uses) != 1:
        return False
    layer, input_index = uses[0]
    if layer.op_type != "Conv" or input_index != 0 or layer.attributes.get_int("group", 1) != 1:
        return False
    weight = get_constant_array(layer.inputs[1])
    if weight is None:
        return False
    scaled_weight = weight * scale.reshape(-1, *[1] * (weight.ndim - 2))
    layer.replace_input_with(1, add_initializer(graph, scaled_weight))
    return True
