"""Rescale the channels between two convolutions, so that one int8 scale suits all of them.

A feature map has one quantization scale, which its widest channel sets, so a channel with a
hundredth of that range keeps two or three levels. Dividing a convolution's output channel by a
positive factor, and multiplying the weights that read it by the same factor, does not change the
network's output and costs nothing at run time.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from edgeadapt_exporters.graph.editing import add_initializer, get_constant_array
from edgeadapt_exporters.quantization.calibration import compute_channel_absmax
from edgeadapt_runtime.utils.types import Array, Uint8Array

# A factor is the channel's relative range to this power. A dense convolution has one weight scale
# for all its input channels, so the weights take half of the imbalance. A depthwise convolution
# has one per channel, and the rest is headroom for a channel that calibration underestimates.
_DENSE_EXPONENT = 0.5
_DEPTHWISE_EXPONENT = 0.75
# Channels with a smaller relative range are treated as having this one. Some are always zero.
_MIN_RELATIVE_RANGE = 1 / 64


def equalize_channels(model: ir.Model, calibration_images: Uint8Array) -> None:
    """Rescale, in place, each convolution's output that only other convolutions read.

    Args:
        model: The fp32 model. Call `finalize_model` afterwards.
        calibration_images: uint8 images, shape (N, H, W, 3).
    """
    groups = {}
    for node in model.graph:
        if _has_constant_parameters(node) and (readers := _find_reading_convolutions(node)):
            groups[_get_activation(node)] = node, readers
    for activation, ranges in compute_channel_absmax(model, groups, calibration_images).items():
        writer, readers = groups[activation]
        is_depthwise = all(_get_weight(reader).shape[1] == 1 for reader in readers)
        relative_ranges = (ranges / (ranges.max() or 1)).clip(_MIN_RELATIVE_RANGE)
        factors = relative_ranges ** (_DEPTHWISE_EXPONENT if is_depthwise else _DENSE_EXPONENT)
        _divide_output_channels(model.graph, writer, factors)
        for reader in readers:
            _multiply_input_channels(model.graph, reader, factors)


def _has_constant_parameters(node: ir.Node) -> bool:
    return node.op_type == "Conv" and all(
        value is not None and value.is_initializer() for value in node.inputs[1:]
    )


def _get_activation(convolution: ir.Node) -> ir.Value:
    """Return the value that is quantized: the output of the convolution, or that of its ReLU."""
    consumers = convolution.outputs[0].consumers()
    has_relu = [node.op_type for node in consumers] == ["Relu"]
    return (consumers[0] if has_relu else convolution).outputs[0]


def _find_reading_convolutions(writer: ir.Node) -> list[ir.Node]:
    """Return the convolutions that read `writer`, or none if rescaling affects other nodes."""
    readers = []
    visited_nodes = set()
    values = [writer.outputs[0]]
    while values:
        value = values.pop()
        if value.is_graph_output():
            return []
        for node, input_index in value.uses():
            if node in visited_nodes:  # Both inputs of a Mul would be scaled.
                return []
            visited_nodes.add(node)
            if input_index == 0 and _has_constant_parameters(node):
                readers.append(node)
            elif _preserves_channel_scales(node, value):
                values.append(node.outputs[0])
            else:
                return []
    return readers


def _preserves_channel_scales(node: ir.Node, value: ir.Value) -> bool:
    """Return whether scaling a channel of `value` scales that channel of the output equally."""
    output_shape = node.outputs[0].shape
    if not value.shape or not output_shape or len(output_shape) != len(value.shape):
        return False
    # The Mul and the ReduceMean are those of a squeeze-and-excitation block.
    is_homogeneous = node.op_type in ("Relu", "MaxPool", "AveragePool", "ReduceMean", "Mul")
    return is_homogeneous and output_shape[1] == value.shape[1]


def _divide_output_channels(graph: ir.Graph, convolution: ir.Node, factors: Array) -> None:
    for index, value in enumerate(convolution.inputs[1:], 1):
        parameter = np.asarray(get_constant_array(value))
        convolution.replace_input_with(index, add_initializer(graph, (parameter.T / factors).T))


def _multiply_input_channels(graph: ir.Graph, convolution: ir.Node, factors: Array) -> None:
    weight = _get_weight(convolution)
    group_factors = factors.reshape(-1, 1, weight.shape[1], 1)
    grouped_weight = weight.reshape(len(group_factors), -1, weight.shape[1], weight[0, 0].size)
    scaled_weight = (grouped_weight * group_factors).reshape(weight.shape)
    convolution.replace_input_with(1, add_initializer(graph, scaled_weight))


def _get_weight(convolution: ir.Node) -> Array:
    return np.asarray(get_constant_array(convolution.inputs[1]))
