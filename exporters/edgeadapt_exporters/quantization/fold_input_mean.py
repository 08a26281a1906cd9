"""Fold the input mean into the first convolution's bias, so that its input quantizes losslessly.

After subtracting a per-channel mean, pixel values span more than 255 levels. Quantizing them would
round them a second time, which shifts every uniform background. If the image is instead padded
with the mean color, the mean can move into the bias and the convolution reads the exact pixels.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from edgeadapt_exporters.graph.editing import add_initializer, add_node
from edgeadapt_exporters.quantization.weight_rounding import compute_output_mean
from edgeadapt_runtime.utils.types import Array

_INPUT_CHAIN = ("Cast", "Sub", "Transpose", "Conv")


def fold_input_mean(graph: ir.Graph) -> ir.Value | None:
    """Rewrite `Cast, Sub(mean), Transpose, Conv` as `Pad, Transpose, Cast, Sub(border), Conv`.

    The graph is left unchanged unless it starts with exactly that chain, each value in it has one
    consumer, and the convolution has constant weights, a constant bias and explicit padding.

    Args:
        graph: The fp32 graph, modified in place. Call `finalize_model` afterwards.

    Returns:
        The convolution's new input, which holds integers from 0 to 255, or None if unchanged.
    """
    chain = _match_input_chain(graph)
    if chain is None:
        return None
    cast, subtract, _, convolution = chain
    pads = convolution.attributes.get_ints("pads")
    if pads is None or len(convolution.inputs) != 3:
        return None
    offsets = _get_initializer_array(subtract.inputs[1])
    weight = _get_initializer_array(convolution.inputs[1])
    bias = _get_initializer_array(convolution.inputs[2])
    if offsets is None or weight is None or bias is None:
        return None
    mean = offsets[0]
    image = graph.inputs[0]
    assert image.shape is not None
    height, width = (size for size in image.shape[1:3] if isinstance(size, int))
    top, left, bottom, right = pads

    margins = add_initializer(graph, [0, top, left, 0, 0, bottom, right, 0], np.int64)
    padded_image = add_node(graph, "Pad", [image, margins])
    # Transpose while the data is uint8. After the Cast, OpenVINO would run the Conv in float.
    cast.replace_input_with(0, add_node(graph, "Transpose", [padded_image], perm=[0, 3, 1, 2]))

    # Pad takes one value for all channels, so it pads with black and Sub adds the mean color.
    border = np.tile(mean.round(), (top + height + bottom, left + width + right, 1))
    border[top : top + height, left : left + width] = 0
    subtract.replace_input_with(1, add_initializer(graph, -border.transpose(2, 0, 1)))
    cast.outputs[0].shape = None
    subtract.outputs[0].shape = None

    folded_bias = bias - compute_output_mean(weight, mean)
    convolution.replace_input_with(0, subtract.outputs[0])
    convolution.replace_input_with(2, add_initializer(graph, folded_bias))
    convolution.attributes["pads"] = ir.AttrInt64s("pads", [0, 0, 0, 0])
    return subtract.outputs[0]


def _match_input_chain(graph: ir.Graph) -> list[ir.Node] | None:
    nodes = []
    value = graph.inputs[0]
    for op_type in _INPUT_CHAIN:
        consumers = value.consumers()
        if [node.op_type for node in consumers] != [op_type]:
            return None
        nodes.append(consumers[0])
        value = consumers[0].outputs[0]
    return nodes


def _get_initializer_array(value: ir.Value | None) -> Array | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()
