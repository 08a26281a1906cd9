"""Move explicit zero padding, such as TensorFlow's SAME padding, into the following Conv.

A separate Pad node copies the feature map, and stays in float32 in the quantized variants. It is
left in place if its amounts are computed or negative, if it pads the batch or channel axis, if it
pads with anything but zeros, or if the Conv uses `auto_pad`.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from edgeadapt_exporters.graph.editing import get_constant_array
from edgeadapt_runtime.utils.types import Array


def fold_padding(graph: ir.Graph) -> None:
    """Add the amounts of each foldable Pad node to the `pads` of the Conv nodes that read it."""
    for conv in graph:
        if conv.op_type != "Conv" or conv.attributes.get_string("auto_pad", "NOTSET") != "NOTSET":
            continue
        source = conv.inputs[0]
        pad = None if source is None else source.producer()
        if pad is None or (amounts := _get_spatial_zero_padding(pad)) is None:
            continue
        pads = amounts + conv.attributes.get_ints("pads", [0])
        conv.attributes["pads"] = ir.AttrInt64s("pads", pads.tolist())
        conv.replace_input_with(0, pad.inputs[0])
        if not pad.outputs[0].uses() and not pad.outputs[0].is_graph_output():
            graph.remove(pad, safe=True)


def _get_spatial_zero_padding(node: ir.Node) -> Array | None:
    """Return a Pad node's amounts in the order of Conv's `pads`, or None if it is not foldable."""
    if node.op_type != "Pad" or node.attributes.get_string("mode", "constant") != "constant":
        return None
    if len(node.inputs) > 3:  # The fourth input selects the axes.
        return None
    amounts = get_constant_array(node.inputs[1])
    fill_value = get_constant_array(node.inputs[2]) if any(node.inputs[2:]) else np.zeros(1)
    if amounts is None or fill_value is None or fill_value.any():
        return None
    amounts = amounts.astype(int).reshape(2, -1)
    if amounts.min() < 0 or amounts[:, :2].any():
        return None
    return amounts[:, 2:].ravel()
