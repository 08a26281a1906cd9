"""Split a classifier's graph before its final linear layer, into a trunk and a head."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from edgeadapt.models.onnx_import.input_spec import OnnxInputSpec
from edgeadapt.models.onnx_import.opset_conversion import convert_to_subgraph_opset
from edgeadapt_exporters.graph.editing import (
    IR_VERSION,
    add_initializer,
    add_node,
    get_constant_array,
)

_PASS_THROUGH_OPERATORS = ("Identity", "Flatten", "Reshape", "Squeeze", "Dropout", "Cast")
_OUTPUT_ACTIVATIONS = ("Softmax", "LogSoftmax", "Sigmoid")
_QUANTIZATION_OPERATORS = ("QuantizeLinear", "DequantizeLinear")
_LINEAR_OPERATORS = ("Gemm", "MatMul", "Conv")
_FEATURES_OUTPUT_NAME = "edgeadapt_features"


@dataclass(frozen=True)
class GraphSplit:
    """The values that make up the final linear layer: logits = features @ weight.T + sum(biases).

    Attributes:
        features_name: The layer's input. If there is no such layer, the logits themselves.
        weight_name: The layer's weight, or None if there is no such layer.
        is_weight_transposed: Whether the weight has shape (D, class_count).
        bias_names: The constants that are added to the product.
        is_quantized: Whether the layer's result is quantized before it is output.
        has_sigmoid: Whether a sigmoid follows the logits.
    """

    features_name: str
    weight_name: str | None = None
    is_weight_transposed: bool = False
    bias_names: tuple[str, ...] = ()
    is_quantized: bool = False
    has_sigmoid: bool = False


def find_graph_split(
    model: onnx.ModelProto, input_spec: OnnxInputSpec, output_name: str
) -> GraphSplit:
    """Walk back from the output `output_name` to the final linear layer.

    Activations, reshapes and quantization nodes are skipped. The result is a structural match,
    which the caller must verify numerically.
    """
    producers = {name: node for node in model.graph.node for name in node.output}
    input_dependent_names = _find_input_dependent_values(model, input_spec.name)
    skipped_operators: list[str] = []

    def skip_operators(name: str, op_types: tuple[str, ...]) -> str:
        while (node := producers.get(name)) and node.op_type in op_types:
            skipped_operators.append(node.op_type)
            name = node.input[0]
        return name

    transparent_operators = _PASS_THROUGH_OPERATORS + _QUANTIZATION_OPERATORS
    logits_name = skip_operators(output_name, transparent_operators + _OUTPUT_ACTIVATIONS)
    has_sigmoid = "Sigmoid" in skipped_operators
    node = producers.get(logits_name)
    bias_names: list[str] = []
    if node and node.op_type == "Add" and len(input_dependent_names.intersection(node.input)) == 1:
        product_name, bias_name = sorted(
            node.input, key=lambda name: name not in input_dependent_names
        )
        node = producers.get(skip_operators(product_name, transparent_operators))
        bias_names.append(bias_name)
    if not node or node.op_type not in _LINEAR_OPERATORS:
        return GraphSplit(logits_name, has_sigmoid=has_sigmoid)
    if input_dependent_names.intersection(node.input[1:]):
        return GraphSplit(logits_name, has_sigmoid=has_sigmoid)
    attributes = {
        attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute
    }
    return GraphSplit(
        features_name=node.input[0],
        weight_name=node.input[1],
        is_weight_transposed=node.op_type != "Conv" and not attributes.get("transB"),
        bias_names=(*bias_names, *filter(None, node.input[2:])),
        is_quantized=any(op_type in _QUANTIZATION_OPERATORS for op_type in skipped_operators),
        has_sigmoid=has_sigmoid,
    )


def _find_input_dependent_values(model: onnx.ModelProto, input_name: str) -> set[str]:
    """Return the values that may depend on the input. A node with a subgraph is assumed to."""
    names = {input_name}
    for node in model.graph.node:
        has_subgraph = any(attribute.HasField("g") for attribute in node.attribute)
        if has_subgraph or names.intersection(node.input):
            names.update(node.output)
    return names


def copy_with_outputs(model: onnx.ModelProto, output_names: list[str]) -> onnx.ModelProto:
    """Return a copy of `model` whose outputs are the values `output_names`."""
    model = copy.deepcopy(model)
    del model.graph.output[:]
    model.graph.output.extend(
        onnx.ValueInfoProto(name=name) for name in dict.fromkeys(output_names)
    )
    return model


def extract_trunk(
    model: onnx.ModelProto, input_spec: OnnxInputSpec, features_name: str, *, dynamic_batch: bool
) -> onnx.ModelProto:
    """Extract the part of the graph that computes the features, at opset 17.

    Args:
        model: The canonicalized classifier.
        input_spec: Its input.
        features_name: The value to output.
        dynamic_batch: Whether to rewrite a fixed batch size into a dynamic one.

    Returns:
        A model from a float32 image batch to float32 features of shape (N, D).
    """
    model = copy_with_outputs(model, [features_name])
    del model.graph.value_info[:]
    del model.metadata_props[:]
    trunk = ir.from_proto(model)
    graph = trunk.graph
    flattened = add_node(graph, "Flatten", [graph.outputs[0]])
    graph.outputs[0] = add_node(graph, "Cast", [flattened], to=int(ir.DataType.FLOAT))
    graph.outputs[0].name = _FEATURES_OUTPUT_NAME
    graph.outputs[0].dtype = ir.DataType.FLOAT

    graph_input = graph.inputs[0]
    if input_spec.element_type not in (onnx.TensorProto.FLOAT, onnx.TensorProto.UINT8):
        uses = list(graph_input.uses())
        cast = add_node(graph, "Cast", [graph_input], to=input_spec.element_type)
        for node, input_index in uses:
            node.replace_input_with(input_index, cast)
    graph_input.dtype = ir.DataType.FLOAT
    batch_size = "batch" if dynamic_batch else input_spec.batch_size
    graph_input.shape = ir.Shape([batch_size, *input_spec.shape[1:]])
    if dynamic_batch:
        _replace_identity_gathers(graph)
    _rewrite_reshapes(graph, input_spec.batch_size if dynamic_batch else None)
    return convert_to_subgraph_opset(trunk)


def _replace_identity_gathers(graph: ir.Graph) -> None:
    """Replace a Gather of consecutive elements from a flattened tensor with a Reshape.

    PyTorch exports the global pooling of a channels-last tensor so, which fixes the batch size.
    """
    for node in graph:
        if node.op_type != "Gather" or (source := node.inputs[0]) is None:
            continue
        flatten = source.producer()
        if flatten is None or flatten.op_type != "Reshape":
            continue
        indices = get_constant_array(node.inputs[1])
        shape = get_constant_array(flatten.inputs[1])
        if indices is None or indices.ndim < 2 or shape is None or shape.tolist() != [-1]:
            continue
        if np.array_equal(indices.ravel(), np.arange(indices.size)):
            node.op_type = "Reshape"
            node.attributes.clear()
            node.replace_input_with(0, flatten.inputs[0])
            node.replace_input_with(1, add_initializer(graph, indices.shape, np.int64))


def _rewrite_reshapes(graph: ir.Graph, fixed_batch_size: int | None) -> None:
    """Make Reshape and Squeeze nodes keep the batch axis, and free it of `fixed_batch_size`."""
    graph.sort()
    activations: set[ir.Value | None] = set(graph.inputs)  # As opposed to sizes and weights.
    for node in list(graph):
        if node.op_type != "Shape" and activations.intersection(node.inputs):
            activations.update(node.outputs)
        if node.op_type == "Reshape" and (shape := get_constant_array(node.inputs[1])) is not None:
            if shape.all():
                node.attributes.pop("allowzero", None)
            if fixed_batch_size and len(shape) and shape[0] == fixed_batch_size:
                dynamic_shape = [0 if -1 in shape else -1, *shape[1:]]
                node.replace_input_with(1, add_initializer(graph, dynamic_shape, np.int64))
        has_axes = len(node.inputs) > 1 or bool(node.attributes)
        if node.op_type == "Squeeze" and not has_axes and node.inputs[0] in activations:
            node.op_type = "Flatten"  # Without axes, Squeeze would also remove a batch of one.


def wrap_in_scan(
    trunk: onnx.ModelProto, input_spec: OnnxInputSpec, feature_count: int
) -> onnx.ModelProto:
    """Return a model that runs `trunk` on each image of a batch separately, in a Scan loop.

    The trunk's batch size may be fixed, or its outputs may depend on the rest of the batch. Also,
    no graph rewrite descends into a loop, so the trunk is served exactly as it was imported.
    """
    prefixed = onnx.compose.add_prefix_graph(trunk.graph, "each_")
    int64 = onnx.TensorProto.INT64
    repeats = helper.make_tensor("repeats", int64, [4], [input_spec.batch_size or 1, 1, 1, 1])
    first_index = helper.make_tensor("first_index", int64, [], [0])
    loop_nodes = [
        helper.make_node("Tile", ["single_image", "repeats"], [prefixed.input[0].name]),
        *prefixed.node,
        helper.make_node("Gather", [prefixed.output[0].name, "first_index"], ["single_features"]),
    ]
    loop_body = helper.make_graph(
        loop_nodes,
        "per_image",
        [_create_float_value_info("single_image")],
        [_create_float_value_info("single_features", [feature_count])],
        [*prefixed.initializer, repeats, first_index],
    )
    nodes = [
        helper.make_node("Unsqueeze", ["image_batch", "axis"], ["scan_input"]),
        helper.make_node(
            "Scan", ["scan_input"], [_FEATURES_OUTPUT_NAME], body=loop_body, num_scan_inputs=1
        ),
    ]
    graph = helper.make_graph(
        nodes,
        "per_batch",
        [_create_float_value_info("image_batch")],
        [_create_float_value_info(_FEATURES_OUTPUT_NAME, ["batch", feature_count])],
        [helper.make_tensor("axis", int64, [1], [1])],
    )
    return helper.make_model(graph, opset_imports=trunk.opset_import, ir_version=IR_VERSION)


def _create_float_value_info(name: str, shape: list[Any] | None = None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
