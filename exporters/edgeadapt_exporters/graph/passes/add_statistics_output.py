"""Add the `statistics` output, which the runtime uses for out-of-distribution detection."""

import math

import numpy as np
import onnx_ir as ir

from edgeadapt_exporters.graph.editing import add_initializer, add_node
from edgeadapt_runtime.bundle.schema import STATISTICS_OUTPUT_NAME

MAX_FEATURES = 2048


def add_statistics_output(graph: ir.Graph, feature_count: int) -> None:
    """Replace the second output of `graph` with at most `MAX_FEATURES` evenly spaced columns of it.

    Args:
        graph: A graph whose second output is the features, shape (batch, feature_count).
        feature_count: The length of the feature vector.
    """
    features = graph.outputs[1]
    features.name = "features"
    step = math.ceil(feature_count / MAX_FEATURES)
    # Also for a step of 1, so that the output is not a tensor that quantization rewrites.
    slice_inputs = [
        add_initializer(graph, [number], np.int64) for number in (0, feature_count, 1, step)
    ]
    output = add_node(graph, "Slice", [features, *slice_inputs])
    output.name = STATISTICS_OUTPUT_NAME
    output.shape = ir.Shape(["batch", math.ceil(feature_count / step)])
    output.dtype = ir.DataType.FLOAT
    graph.outputs[1] = output
