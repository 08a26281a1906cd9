"""Choose the nodes and feature maps that int8 quantization for CPUs applies to.

The range of a feature map differs most between channels before an activation such as SiLU or
hard-swish, and around a depthwise convolution. Quantizing those maps makes EfficientNet and
MobileNetV3 fail the accuracy gate. It also saves no time: the activation is always computed in
float, and a depthwise convolution is limited by memory.
"""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

QUANTIZED_OP_TYPES = ["Conv", "Relu", "Clip", "Add", "MaxPool", "AveragePool"]
# The operators that read the input of SiLU, hard-swish, GELU, Mish and their relatives.
_FLOAT_ACTIVATION_OP_TYPES = ("Sigmoid", "HardSwish", "HardSigmoid", "Softplus", "Div", "Erf")


def select_nodes(nodes: Iterable[ir.Node]) -> list[ir.Node]:
    """Return those of `nodes` that should compute on integers."""
    return [node for node in nodes if _should_quantize(node)]


def remove_activation_input_quantizers(graph: ir.Graph) -> None:
    """Make each float activation read its input directly, instead of through a Q/DQ pair.

    The convolution before it still multiplies integers, and OpenVINO fuses the activation into it.
    Call `finalize_model` afterwards.
    """
    for node in graph:
        if node.op_type != "DequantizeLinear" or not _feeds_float_activation(node):
            continue
        if quantizer := _get_producer(node):
            source = quantizer.inputs[0]
            assert source is not None
            node.outputs[0].replace_all_uses_with(source)


def _should_quantize(node: ir.Node) -> bool:
    if node.op_type not in QUANTIZED_OP_TYPES:
        return False
    # The Add that remains of an unfolded BatchNorm crashes OpenVINO's compiler if it is quantized.
    if node.op_type == "Add" and any(value and value.is_initializer() for value in node.inputs):
        return False
    producer = _get_producer(node)
    if node.op_type in ("Relu", "Clip") and producer and producer.op_type == "Conv":
        return _should_quantize(producer)
    adjoins_float_activation = _feeds_float_activation(node) or _reads_float_activation(node)
    if adjoins_float_activation and _is_narrow_convolution(node):
        return False
    return not _computes_vector(node)


def _computes_vector(node: ir.Node) -> bool:
    """Return whether `node` follows global pooling, in the head or a squeeze-and-excitation block.

    Such layers take negligible time, and determine the class margins. A value with no shape
    annotation is assumed to be a feature map.
    """
    shape = node.outputs[0].shape
    if shape is None or any(size != 1 for size in shape[2:]):
        return False
    if len(shape) <= 2 or node.op_type in ("ReduceMean", "GlobalAveragePool"):
        return True
    producer = _get_producer(node)
    return producer is not None and _computes_vector(producer)


def _is_narrow_convolution(node: ir.Node) -> bool:
    """Return whether each filter reads few channels, as in a depthwise or a first convolution."""
    weight = node.inputs[1] if node.op_type == "Conv" else None
    return weight is not None and weight.shape is not None and weight.shape[1] in (1, 2, 3)


def _feeds_float_activation(node: ir.Node) -> bool:
    op_types = {consumer.op_type for consumer in node.outputs[0].consumers()} - {"Mul"}
    return bool(op_types) and op_types.issubset(_FLOAT_ACTIVATION_OP_TYPES)


def _reads_float_activation(node: ir.Node) -> bool:
    producer = _get_producer(node)
    return producer is not None and producer.op_type in ("HardSwish", "Mul")


def _get_producer(node: ir.Node) -> ir.Node | None:
    source = node.inputs[0] if node.inputs else None
    return None if source is None else source.producer()
