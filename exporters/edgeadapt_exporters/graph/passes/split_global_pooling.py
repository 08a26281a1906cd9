"""Compute global average pooling with ReduceMean, in two steps for large feature maps.

ONNX Runtime accumulates a whole feature map in one float32 sum, which loses precision on a large,
uniform map. The loss is largest in GlobalAveragePool.
"""

import numpy as np
import onnx_ir as ir

from edgeadapt_exporters.graph.editing import add_initializer, add_reduction, get_constant_array

# Wider feature maps are averaged over each row first.
MAX_SINGLE_STEP_WIDTH = 64


def split_global_pooling(graph: ir.Graph) -> None:
    """Rewrite the global average pooling nodes of `graph`, whose shapes must be inferred."""
    for node in list(graph):
        source = node.inputs[0] if node.op_type in ("GlobalAveragePool", "ReduceMean") else None
        if source is None or source.shape is None or len(source.shape) != 4:
            continue
        if node.op_type == "GlobalAveragePool":
            node.op_type = "ReduceMean"
            node.resize_inputs(2)
            node.replace_input_with(1, add_initializer(graph, [2, 3], np.int64))
        width = source.shape[3]
        axes = get_constant_array(node.inputs[1]) if len(node.inputs) > 1 else None
        is_spatial = axes is not None and set(axes.ravel() % 4) == {2, 3}
        if is_spatial and isinstance(width, int) and width > MAX_SINGLE_STEP_WIDTH:
            row_means = add_reduction(graph, "ReduceMean", source, [3])
            node.replace_input_with(0, row_means)
