"""Helpers for editing ONNX graphs with onnx-ir."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import DTypeLike
from onnx_ir.passes import common as common_passes

from edgeadapt_runtime.utils.types import Array

# The oldest opset that `torch.onnx.export` writes. ONNX Runtime 1.16 and TensorRT 10 read it.
OPSET_VERSION = 18
# The oldest IR version that has opset 18. The exporter's default, 10, needs ONNX Runtime 1.18.
IR_VERSION = 8


def get_constant_array(value: ir.Value | None) -> Array | None:
    """Return the contents of `value`, or None if it is not a constant.

    The array is float64, so that arithmetic on it is rounded only once, when it is stored.
    """
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy().astype(np.float64)


def add_initializer(graph: ir.Graph, values: Any, dtype: DTypeLike = np.float32) -> ir.Value:
    """Add `values` to `graph` as a new initializer, and return it.

    Rewrites add initializers instead of modifying them, because several nodes may share one.

    Args:
        graph: The graph to extend.
        values: An array, or anything that `numpy.asarray` accepts.
        dtype: The element type of the initializer.
    """
    index = len(graph.initializers)
    while (name := f"constant_{index}") in graph.initializers:
        index += 1
    tensor = ir.tensor(np.asarray(values, dtype), name=name)
    value = ir.Value(name=name, const_value=tensor, shape=ir.Shape(np.shape(values)))
    value.dtype = tensor.dtype
    graph.register_initializer(value)
    return value


def add_node(
    graph: ir.Graph, op_type: str, inputs: Sequence[ir.Value], **attributes: float | list[int]
) -> ir.Value:
    """Append a node to `graph` and return its output.

    The graph may be out of topological order afterwards; `finalize_model` sorts it.
    """
    node = ir.node(op_type, inputs, attributes)
    graph.append(node)
    return node.outputs[0]


def add_reduction(
    graph: ir.Graph, op_type: str, source: ir.Value, axes: Sequence[int], keepdims: bool = True
) -> ir.Value:
    """Append a Reduce node, which takes `axes` as an input since opset 18; return its output."""
    inputs = [source, add_initializer(graph, axes, np.int64)]
    return add_node(graph, op_type, inputs, keepdims=int(keepdims))


def replace_uses(uses: Sequence[tuple[ir.Node, int]], replacement: ir.Value) -> None:
    """Set each (node, input index) in `uses` to `replacement`."""
    for node, input_index in uses:
        node.replace_input_with(input_index, replacement)


def get_nodes_from_conv(graph: ir.Graph, conv_index: int) -> list[ir.Node]:
    """Return the Conv node with index `conv_index` among the Conv nodes, and every later node."""
    nodes = list(graph)
    conv_node_indices = [index for index, node in enumerate(nodes) if node.op_type == "Conv"]
    return nodes[conv_node_indices[conv_index] :]


def finalize_model(model: ir.Model) -> onnx.ModelProto:
    """Sort the nodes, remove unused ones, make all names unique, and serialize `model`."""
    model.graph.sort()
    common_passes.RemoveUnusedNodesPass()(model)
    common_passes.NameFixPass()(model)
    return ir.to_proto(model)
