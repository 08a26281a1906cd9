"""Bring an ONNX graph into a canonical form, and convert it to the opset that onnx2torch reads."""

import sys
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from edgeadapt.models.onnx_import.legacy_operators import decompose_scaling_operators
from edgeadapt_exporters.graph.editing import (
    IR_VERSION,
    add_initializer,
    add_node,
    finalize_model,
    get_constant_array,
)
from edgeadapt_exporters.graph.onnx_subgraph import SUBGRAPH_OPSET_VERSION

# Attributes that opset 17 lacks, each with the value at which it has no effect (None for any).
_NEWER_ATTRIBUTES: dict[str, dict[str, object]] = {
    "AveragePool": {"dilations": (1, 1)},
    "Cast": {"saturate": None},
    "QuantizeLinear": {"saturate": None, "block_size": 0, "output_dtype": 0},
    "DequantizeLinear": {"block_size": 0},
    "Resize": {"antialias": 0, "keep_aspect_ratio_policy": "stretch"},
    "Split": {"num_outputs": None},
}


def canonicalize_model(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return an equivalent float32 model, with functions inlined and constants as initializers."""
    ir_model = ir.from_proto(model)
    # Before IR version 4, every initializer must also be an input.
    ir_model.ir_version = max(ir_model.ir_version, IR_VERSION)
    passes.RemoveInitializersFromInputsPass()(ir_model)
    passes.InlinePass()(ir_model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(ir_model)
    passes.IdentityEliminationPass()(ir_model)
    passes.ClearMetadataAndDocStringPass()(ir_model)
    decompose_scaling_operators(ir_model.graph)
    _convert_float16_to_float32(ir_model.graph)
    return finalize_model(ir_model)


def convert_to_subgraph_opset(model: ir.Model) -> onnx.ModelProto:
    """Convert `model`, which may be modified, to `SUBGRAPH_OPSET_VERSION`.

    ONNX's version converter upgrades well but downgrades poorly, so downgrading is done here. Since
    opset 17, most operators have only gained data types. Any other difference is either rewritten,
    or makes the result fail to load or fail the comparison with the original.
    """
    graph = model.graph
    passes.RemoveUnusedNodesPass()(model)
    passes.RemoveUnusedOpsetsPass()(model)
    if graph.opset_imports.get("", SUBGRAPH_OPSET_VERSION) < SUBGRAPH_OPSET_VERSION:
        original = onnx.shape_inference.infer_shapes(finalize_model(model))
        upgraded = onnx.version_converter.convert_version(original, SUBGRAPH_OPSET_VERSION)
        upgraded.ir_version = IR_VERSION
        return canonicalize_model(upgraded)
    for node in list(graph):
        if node.op_type.startswith("Reduce") and node.op_type != "ReduceSum":
            _move_axes_to_attribute(node)
        elif node.op_type == "Gelu":
            _decompose_gelu(graph, node)
        for name, neutral_value in _NEWER_ATTRIBUTES.get(node.op_type, {}).items():
            if name in node.attributes and neutral_value in (None, node.attributes[name].value):
                del node.attributes[name]
    graph.opset_imports[""] = SUBGRAPH_OPSET_VERSION
    model.ir_version = IR_VERSION
    return finalize_model(model)


def simplify_for_conversion(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return an equivalent trunk without some forms that onnx2torch rejects.

    It needs every weight and Clip bound as an initializer, and has no GlobalMaxPool.
    """
    import onnxscript.optimizer

    ir_model = ir.from_proto(model)
    graph = ir_model.graph
    for node in graph:
        if node.op_type == "GlobalMaxPool":
            node.op_type = "ReduceMax"
            node.attributes["axes"] = ir.AttrInt64s("axes", [2, 3])
        elif node.op_type == "Clip" and len(node.inputs) == 3 and node.inputs[1] is None:
            node.replace_input_with(1, add_initializer(graph, np.finfo(np.float32).min))
    onnxscript.optimizer.fold_constants(
        ir_model, input_size_limit=sys.maxsize, output_size_limit=sys.maxsize
    )
    return canonicalize_model(finalize_model(ir_model))


def _convert_float16_to_float32(graph: ir.Graph) -> None:
    for value in list(graph.initializers.values()):
        if value.dtype == ir.DataType.FLOAT16:
            value.replace_all_uses_with(add_initializer(graph, get_constant_array(value)))
    for value in (*graph.inputs, *(output for node in graph for output in node.outputs)):
        if value.dtype == ir.DataType.FLOAT16:
            value.dtype = ir.DataType.FLOAT
    for node in graph:
        if node.op_type == "Cast" and node.attributes.get_int("to") == ir.DataType.FLOAT16:
            node.attributes["to"] = ir.AttrInt64("to", int(ir.DataType.FLOAT))


def _move_axes_to_attribute(node: ir.Node) -> None:
    """Rewrite a reduction to its form before opset 18, where `axes` is not an input."""
    node.attributes.pop("noop_with_empty_axes", None)
    if len(node.inputs) > 1 and (axes := get_constant_array(node.inputs[1])) is not None:
        node.attributes["axes"] = ir.AttrInt64s("axes", axes.astype(int).tolist())
        node.resize_inputs(1)


def _decompose_gelu(graph: ir.Graph, node: ir.Node) -> None:
    """Replace a Gelu node, which needs opset 20, with elementary operators."""

    def apply(op_type: str, *operands: Any) -> ir.Value:
        inputs = [
            operand if isinstance(operand, ir.Value) else add_initializer(graph, operand)
            for operand in operands
        ]
        return add_node(graph, op_type, inputs)

    x = node.inputs[0]
    if node.attributes.get_string("approximate", "none") == "tanh":
        cubic = apply("Add", x, apply("Mul", apply("Mul", apply("Mul", x, x), x), 0.044715))
        erf = apply("Tanh", apply("Mul", cubic, (2 / np.pi) ** 0.5))
    else:
        erf = apply("Erf", apply("Div", x, 2**0.5))
    gelu = apply("Mul", apply("Mul", x, apply("Add", erf, 1)), 0.5)
    node.outputs[0].replace_all_uses_with(gelu)
