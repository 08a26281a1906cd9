"""Translate a `torch.export` program to ONNX directly, if it uses only common CNN operators.

`torch.onnx.export` translates nearly every operator, but on each call it rebuilds its registry and
retraces the program to decompose it, which takes several times as long as capturing the program.
`aten_converters` covers the input normalization, the heads and the usual convolutional networks.
Any other program raises `UnsupportedProgramError`, and the caller uses `torch.onnx.export`.
"""

import operator
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from edgeadapt_exporters.graph.aten_converters import (
    ALIASING_OPERATORS,
    CONVERTERS,
    UnsupportedProgramError,
    convert_reshape,
    convert_to_value,
)
from edgeadapt_exporters.graph.editing import (
    IR_VERSION,
    OPSET_VERSION,
    add_node,
)

# Stands for a number that depends on the batch size. Only reshapes accept one, and ignore it.
_DYNAMIC_SIZE = object()


def translate_program(program: ExportedProgram) -> ir.Model:
    """Translate `program`, evaluating every operator that does not depend on its input.

    Args:
        program: A program with one uint8 input and float32 outputs.

    Returns:
        The model. Its nodes are not named yet, and unused ones are not removed.

    Raises:
        UnsupportedProgramError: The program needs `torch.onnx.export`.
    """
    graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET_VERSION}, name="main_graph")
    stored_tensors = {**program.state_dict, **program.constants}
    targets = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
    results: dict[fx.Node, Any] = {}
    for node in program.graph.nodes:
        if node.op == "placeholder" and (target := targets[node.name]) is not None:
            results[node] = stored_tensors[target]
        elif node.op == "placeholder":
            results[node] = ir.val(node.name, ir.DataType.UINT8, _get_shape(node.meta["val"]))
            graph.inputs.append(results[node])
        elif node.op == "call_function":
            results[node] = _translate_node(graph, node, results)
        elif node.op == "output":
            outputs = [convert_to_value(graph, results[output]) for output in node.args[0]]
            # Identity keeps the outputs distinct from each other and from any initializer.
            graph.outputs.extend(add_node(graph, "Identity", [output]) for output in outputs)
        else:
            raise UnsupportedProgramError(node.op)
    return ir.Model(graph, ir_version=IR_VERSION)


def _translate_node(graph: ir.Graph, node: fx.Node, results: dict[fx.Node, Any]) -> Any:
    """Return the result of `node`: a constant, `_DYNAMIC_SIZE`, or one or more graph values."""
    args: Any = fx.node.map_arg(node.args, results.__getitem__)
    kwargs: Any = fx.node.map_arg(node.kwargs, results.__getitem__)
    name = _get_operator_name(node)
    example: Any = node.meta.get("val")
    if name.startswith("_assert"):
        return None
    if all(_is_constant(results[source]) for source in node.all_input_nodes):
        function: Any = node.target
        return function(*args, **kwargs)
    if isinstance(example, torch.SymInt | torch.SymBool):
        return _DYNAMIC_SIZE
    if node.target is operator.getitem:
        return args[0][args[1]]
    converter = CONVERTERS.get(name.removesuffix("_"))
    examples = example if isinstance(example, list | tuple) else [example]
    is_float = all(isinstance(item, Tensor) and item.dtype == torch.float32 for item in examples)
    uses_size = any(results[source] is _DYNAMIC_SIZE for source in node.all_input_nodes)
    if converter is None or not is_float or (uses_size and converter is not convert_reshape):
        raise UnsupportedProgramError(name)
    if name.endswith("_") and name != "dropout_" and _mutates_shared_memory(node):
        raise UnsupportedProgramError(f"{name} on a tensor with aliases")
    shapes = [_get_shape(item) for item in examples]
    try:
        result = converter(graph, shapes if examples is example else shapes[0], *args, **kwargs)
    except TypeError as error:  # An overload or an argument that the converter does not declare.
        raise UnsupportedProgramError(name) from error
    for value, shape in zip(result if examples is example else [result], shapes, strict=True):
        if isinstance(value, ir.Value):
            value.shape = shape
            value.dtype = ir.DataType.FLOAT
    return result


def _get_operator_name(node: fx.Node) -> str:
    """Return "add_" for `aten.add_.Tensor`. Operators from other libraries keep their prefix."""
    return str(node.target).removeprefix("aten.").rpartition(".")[0]


def _is_constant(result: Any) -> bool:
    first = result[0] if isinstance(result, list) and result else result
    return not isinstance(first, ir.Value) and first is not _DYNAMIC_SIZE


def _mutates_shared_memory(node: fx.Node) -> bool:
    """Return whether an in-place operator may change a tensor that is also read by another name."""
    mutated = node.all_input_nodes[0]
    return (
        mutated.op != "call_function"
        or mutated.target is operator.getitem
        or any(
            _get_operator_name(other) in ALIASING_OPERATORS for other in (mutated, *mutated.users)
        )
        or any(user > node for user in mutated.users)
    )


def _get_shape(example: Tensor) -> ir.Shape:
    return ir.Shape([size if isinstance(size, int) else None for size in example.shape])
