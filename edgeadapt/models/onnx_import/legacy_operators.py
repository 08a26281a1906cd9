"""Rewrite the operators of Core ML conversions and Custom Vision, which ONNX's tools reject."""

import numpy as np
import onnx
import onnx_ir as ir

from edgeadapt_exporters.graph.editing import add_initializer, add_node


def remove_zipmap(model: onnx.ModelProto) -> list[str]:
    """Replace each output that maps class names to scores with the tensor of those scores.

    The model is modified in place.

    Returns:
        The class names, or an empty list if there is no ZipMap node with names.
    """
    labels: list[str] = []
    for node in model.graph.node:
        if node.op_type != "ZipMap":
            continue
        labels = [name.decode() for attribute in node.attribute for name in attribute.strings]
        node.CopyFrom(onnx.helper.make_node("Identity", node.input, node.output))
        for value in (*model.graph.output, *model.graph.value_info):
            if value.name == node.output[0]:
                value.type.CopyFrom(
                    onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None)
                )
    return labels


def decompose_scaling_operators(graph: ir.Graph) -> None:
    """Replace ImageScaler and Affine, which ONNX removed in opset 10, with Mul and Add."""
    for node in list(graph):
        if node.op_type == "ImageScaler":
            scale = node.attributes.get_float("scale", 1.0)
            bias = np.reshape(node.attributes.get_floats("bias", [0.0]), (-1, 1, 1))
        elif node.op_type == "Affine":
            scale = node.attributes.get_float("alpha", 1.0)
            bias = np.array(node.attributes.get_float("beta", 0.0))
        else:
            continue
        assert node.inputs[0] is not None
        scaled = add_node(graph, "Mul", [node.inputs[0], add_initializer(graph, scale)])
        shifted = add_node(graph, "Add", [scaled, add_initializer(graph, bias)])
        node.outputs[0].replace_all_uses_with(shifted, replace_graph_outputs=True)
