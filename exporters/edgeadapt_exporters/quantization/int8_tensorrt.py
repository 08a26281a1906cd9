"""Symmetric int8 quantization for TensorRT, with Q/DQ pairs placed where it can fuse them.

A pair goes on each convolution's input and weights, and on the skip input of a residual Add. None
goes on a convolution's output, where it would prevent fusion with the Add and the activation.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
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
)
from edgeadapt_exporters.quantization.calibration import (
    QuantizationParameters,
    compute_activation_absmax,
    compute_channel_means,
)
from edgeadapt_exporters.quantization.channel_equalization import equalize_channels
from edgeadapt_exporters.quantization.weight_rounding import correct_bias, round_kernels
from edgeadapt_runtime.bundle.schema import SCORES_OUTPUT_NAME
from edgeadapt_runtime.utils.types import Array, Uint8Array

_MAX_LEVEL = 127
# TensorRT rejects a scale of zero, which a dead channel would have.
_MIN_SCALE = 1e-12


def quantize_int8_tensorrt(
    model_path: Path, calibration_images: Uint8Array, fp32_layer_count: int
) -> onnx.ModelProto:
    """Insert symmetric Q/DQ pairs for TensorRT's explicit quantization.

    Args:
        model_path: The fp32 ONNX model.
        calibration_images: uint8 images, shape (N, H, W, 3).
        fp32_layer_count: Number of leading convolutions to keep in fp32.

    Returns:
        The quantized model. Its head and all biases stay in fp32.
    """
    model = ir.from_proto(onnx.load(model_path))
    equalize_channels(model, calibration_images)
    graph = model.graph
    nodes = get_nodes_from_conv(graph, fp32_layer_count)
    convolutions = {
        node: (weight, bias)
        for node in nodes
        if node.op_type == "Conv"
        and (weight := get_constant_array(node.inputs[1])) is not None
        and (bias := get_constant_array(node.inputs[-1])) is not None
    }
    uses = [(node, 0) for node in convolutions]
    uses += [
        (node, index)
        for node in nodes
        if (index := _find_skip_input(node, convolutions)) is not None
    ]
    activations = {(node, index): value for node, index in uses if (value := node.inputs[index])}
    absmax = compute_activation_absmax(model, activations.values(), calibration_images)
    parameters = {
        value: QuantizationParameters(float(_compute_scale(maximum)), -_MAX_LEVEL - 1, _MAX_LEVEL)
        for value, maximum in absmax.items()
    }
    channel_means = compute_channel_means(model, parameters, calibration_images)
    dequantized: dict[ir.Value, ir.Value] = {}
    for (node, index), value in activations.items():
        if value not in parameters:
            continue
        if value not in dequantized:
            dequantized[value] = _insert_qdq(graph, value, np.asarray(parameters[value].scale))
        node.replace_input_with(index, dequantized[value])
        if node in convolutions:
            _quantize_weights(graph, node, *convolutions[node], channel_means[value])
    _redirect_statistics_inputs(nodes, dequantized)
    return finalize_model(model)


def _redirect_statistics_inputs(
    nodes: Sequence[ir.Node], dequantized: dict[ir.Value, ir.Value]
) -> None:
    """Compute a format 2 graph's layer means from the dequantized feature maps.

    A consumer of the float value would force the preceding layer to write float as well as int8.
    """
    for node in nodes:
        if node.op_type == "ReduceMean" and _feeds_only_statistics(node):
            value = node.inputs[0]
            if value is not None and value in dequantized:
                node.replace_input_with(0, dequantized[value])


def _feeds_only_statistics(node: ir.Node) -> bool:
    output = node.outputs[0]
    return output.name != SCORES_OUTPUT_NAME and all(
        consumer.op_type in ("Slice", "Concat") and _feeds_only_statistics(consumer)
        for consumer in output.consumers()
    )


def _find_skip_input(node: ir.Node, convolutions: Container[ir.Node]) -> int | None:
    """Return the index of a residual Add's skip connection, or None for any other node."""
    if node.op_type != "Add" or any(get_constant_array(value) is not None for value in node.inputs):
        return None
    for index, value in enumerate(node.inputs):
        # The residual branch ends in a convolution that has no other consumer.
        if value is not None and value.producer() in convolutions and len(value.uses()) == 1:
            return 1 - index
    return None


def _quantize_weights(
    graph: ir.Graph, convolution: ir.Node, weight: Array, bias: Array, input_means: Array
) -> None:
    scales = _compute_scale(np.abs(weight).max(tuple(range(1, weight.ndim)), keepdims=True))
    rounded_weight = round_kernels(weight / scales, _MAX_LEVEL) * scales
    weight_value = add_initializer(graph, rounded_weight)
    convolution.replace_input_with(1, _insert_qdq(graph, weight_value, scales.ravel(), axis=0))
    # The bias stays in float, because TensorRT rejects a quantized one.
    corrected_bias = correct_bias(bias, weight, rounded_weight, input_means)
    convolution.replace_input_with(2, add_initializer(graph, corrected_bias))


def _compute_scale(absmax: Array | float) -> Array:
    return np.maximum(np.float32(absmax) / _MAX_LEVEL, np.float32(_MIN_SCALE))


def _insert_qdq(graph: ir.Graph, value: ir.Value, scales: Array, **attributes: int) -> ir.Value:
    """Add a QuantizeLinear and a DequantizeLinear node on `value`, and return the result."""
    scale = add_initializer(graph, scales)
    zero_point = add_initializer(graph, np.zeros_like(scales), np.int8)
    quantized = add_node(graph, "QuantizeLinear", [value, scale, zero_point], **attributes)
    return add_node(graph, "DequantizeLinear", [quantized, scale, zero_point], **attributes)
