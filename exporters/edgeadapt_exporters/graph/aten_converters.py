"""The ONNX converter of each ATen operator that `aten_translation` supports.

Each converter takes the graph, the shape of its result, and the arguments of its ATen operator.
A tensor argument is an `ir.Value` if it depends on the input, and otherwise a `torch.Tensor`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from edgeadapt_exporters.graph.editing import (
    add_initializer,
    add_node,
    add_reduction,
)
from edgeadapt_exporters.graph.onnx_subgraph import PLACEHOLDER_OP_TYPE

Converter = Callable[..., Any]


class UnsupportedProgramError(Exception):
    """The program has an operator or an argument that no converter supports."""


def _require_supported(condition: object) -> None:
    if not condition:
        raise UnsupportedProgramError


def convert_to_value(graph: ir.Graph, operand: Any, dtype: Any = np.float32) -> ir.Value:
    """Return `operand` if it is a graph value, and otherwise add it as an initializer."""
    if isinstance(operand, ir.Value):
        return operand
    array = operand.detach().contiguous().numpy() if isinstance(operand, Tensor) else operand
    return add_initializer(graph, array, dtype)


def _add_operator(graph: ir.Graph, op_type: str, *operands: Any, **attributes: Any) -> ir.Value:
    """Add a node. Constant operands become float32 initializers, and None operands are dropped."""
    inputs = [convert_to_value(graph, operand) for operand in operands if operand is not None]
    return add_node(graph, op_type, inputs, **attributes)


def _to_int64(graph: ir.Graph, values: Any) -> ir.Value:
    return convert_to_value(graph, values, np.int64)


def _to_pair(values: Sequence[int]) -> list[int]:
    return list(values) * (2 // len(values))


def _get_static_sizes(sizes: Sequence[Any]) -> list[int]:
    _require_supported(all(isinstance(size, int) for size in sizes))
    return list(sizes)


def _convert_unary(op_type: str, **attributes: Any) -> Converter:
    return lambda graph, shape, source: _add_operator(graph, op_type, source, **attributes)


def _convert_binary(op_type: str) -> Converter:
    return lambda graph, shape, left, right: _add_operator(graph, op_type, left, right)


def _convert_softmax(op_type: str) -> Converter:
    return lambda graph, shape, source, dim: _add_operator(graph, op_type, source, axis=dim)


def _convert_reduction(
    op_type: str, graph: ir.Graph, shape: ir.Shape, source: Any, dim: Any, keepdim: bool = False
) -> ir.Value:
    _require_supported(dim)
    return add_reduction(graph, op_type, source, dim, keepdims=keepdim)


def _convert_identity(graph: ir.Graph, shape: ir.Shape, source: Any, **_: Any) -> Any:
    return source


def _convert_dropout(graph: ir.Graph, shape: ir.Shape, source: Any, p: float, train: bool) -> Any:
    _require_supported(not train or not p)
    return source


def _convert_to(graph: ir.Graph, shape: ir.Shape, source: Any, *_: Any, **__: Any) -> Any:
    _require_supported(isinstance(source, ir.Value))
    if source.dtype == ir.DataType.FLOAT:
        return source
    return _add_operator(graph, "Cast", source, to=int(ir.DataType.FLOAT))


def convert_reshape(graph: ir.Graph, shape: ir.Shape, source: Any, *_: Any) -> Any:
    """Reshape `source` to `shape`. The operator's own size arguments are ignored."""
    _require_supported(isinstance(source, ir.Value) and len(shape))
    sizes = _get_static_sizes(shape[1:])
    source_sizes = list(source.shape[1:])
    if len(source.shape) and source_sizes == sizes:
        return source
    if all(isinstance(size, int) for size in source_sizes) and sizes == [math.prod(source_sizes)]:
        return _add_operator(graph, "Flatten", source, axis=1)
    return _add_operator(graph, "Reshape", source, _to_int64(graph, [-1, *sizes]))


def _convert_permute(graph: ir.Graph, shape: ir.Shape, source: Any, dims: list[int]) -> ir.Value:
    return _add_operator(graph, "Transpose", source, perm=[dim % len(shape) for dim in dims])


def _convert_transpose(
    graph: ir.Graph, shape: ir.Shape, source: Any, dim0: int, dim1: int
) -> ir.Value:
    dims = list(range(len(shape)))
    dims[dim0], dims[dim1] = dims[dim1], dims[dim0]
    return _convert_permute(graph, shape, source, dims)


def _convert_cat(graph: ir.Graph, shape: ir.Shape, tensors: list[Any], dim: int = 0) -> ir.Value:
    _require_supported(all(len(tensor.shape) == len(shape) for tensor in tensors))
    return _add_operator(graph, "Concat", *tensors, axis=dim)


def _convert_split(
    graph: ir.Graph, shapes: list[ir.Shape], source: Any, sections: Any, dim: int = 0
) -> list[ir.Value]:
    _require_supported(dim % len(source.shape))
    sizes = _to_int64(graph, _get_static_sizes([shape[dim] for shape in shapes]))
    node = ir.node("Split", [source, sizes], {"axis": dim}, num_outputs=len(shapes))
    graph.append(node)
    return list(node.outputs)


def _convert_index_select(
    graph: ir.Graph, shape: ir.Shape, source: Any, dim: int, index: Any
) -> ir.Value:
    _require_supported(index.ndim == 1)
    return _add_operator(graph, "Gather", source, _to_int64(graph, index), axis=dim)


def _convert_pad(
    graph: ir.Graph,
    shape: ir.Shape,
    source: Any,
    pad: list[int],
    mode: str = "constant",
    value: float | None = None,
) -> ir.Value:
    _require_supported(mode == "constant")
    # PyTorch lists (start, end) from the last axis backward; ONNX lists all starts, then all ends.
    pad = [*pad, *[0] * (2 * len(shape) - len(pad))]
    return _add_operator(
        graph, "Pad", source, _to_int64(graph, pad[-2::-2] + pad[::-2]), value or None
    )


def _convert_conv2d(
    graph: ir.Graph,
    shape: ir.Shape,
    source: Any,
    weight: Any,
    bias: Any = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] | str = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> ir.Value:
    if isinstance(padding, str) or len(shape) != 4:
        raise UnsupportedProgramError
    return _add_operator(
        graph,
        "Conv",
        source,
        weight,
        bias,
        kernel_shape=_get_static_sizes(weight.shape[2:]),
        strides=_to_pair(stride),
        pads=_to_pair(padding) * 2,
        dilations=_to_pair(dilation),
        group=groups,
    )


def _convert_linear(
    graph: ir.Graph, shape: ir.Shape, source: Any, weight: Any, bias: Any = None
) -> ir.Value:
    _require_supported(isinstance(weight, Tensor) and weight.ndim == 2)
    if len(shape) == 2:
        return _add_operator(graph, "Gemm", source, weight, bias, transB=1)
    product = _add_operator(graph, "MatMul", source, weight.T)
    return product if bias is None else _add_operator(graph, "Add", product, bias)


def _convert_batch_norm(
    graph: ir.Graph,
    shape: ir.Shape,
    source: Any,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> ir.Value:
    _require_supported(not training)
    weight = torch.ones_like(mean) if weight is None else weight
    bias = torch.zeros_like(mean) if bias is None else bias
    return _add_operator(
        graph, "BatchNormalization", source, weight, bias, mean, variance, epsilon=eps
    )


def _convert_group_norm(
    graph: ir.Graph,
    shape: ir.Shape,
    source: Any,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> ir.Value:
    # GroupNormalization is deprecated in opset 18, so each group is normalized as an instance.
    _require_supported(isinstance(weight, Tensor) and isinstance(bias, Tensor))
    groups = _add_operator(graph, "Reshape", source, _to_int64(graph, [0, num_groups, -1]))
    unit_affine = (np.ones(num_groups), np.zeros(num_groups))
    groups = _add_operator(graph, "InstanceNormalization", groups, *unit_affine, epsilon=eps)
    sizes = _to_int64(graph, [0, *_get_static_sizes(shape[1:])])
    channel_shape = (-1, *[1] * (len(shape) - 2))
    scaled = _add_operator(
        graph, "Mul", _add_operator(graph, "Reshape", groups, sizes), weight.view(channel_shape)
    )
    return _add_operator(graph, "Add", scaled, bias.view(channel_shape))


def _get_pool_attributes(
    shape: ir.Shape,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
) -> dict[str, Any]:
    _require_supported(len(shape) == 4)
    return {
        "kernel_shape": _to_pair(kernel_size),
        "strides": _to_pair(stride or kernel_size),
        "pads": _to_pair(padding) * 2,
        "ceil_mode": int(ceil_mode),
    }


def _convert_max_pool2d(
    graph: ir.Graph,
    shape: ir.Shape,
    source: Any,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> ir.Value:
    attributes = _get_pool_attributes(shape, kernel_size, stride, padding, ceil_mode)
    return _add_operator(graph, "MaxPool", source, dilations=_to_pair(dilation), **attributes)


def _convert_avg_pool2d(
    graph: ir.Graph,
    shape: ir.Shape,
    source: Any,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> ir.Value:
    attributes = _get_pool_attributes(shape, kernel_size, stride, padding, ceil_mode)
    # With ceil_mode, older ONNX Runtime versions also count what lies beyond the padding.
    counts_padding = count_include_pad and any(padding)
    return _add_operator(
        graph, "AveragePool", source, count_include_pad=int(counts_padding), **attributes
    )


def _convert_adaptive_avg_pool2d(
    graph: ir.Graph, shape: ir.Shape, source: Any, output_size: Sequence[int]
) -> ir.Value:
    if list(output_size) == [1, 1]:
        return add_reduction(graph, "ReduceMean", source, [len(shape) - 2, len(shape) - 1])
    kernel_size, remainders = np.divmod(_get_static_sizes(source.shape[-2:]), output_size)
    _require_supported(not remainders.any())
    return _convert_avg_pool2d(graph, shape, source, kernel_size.tolist())


def _convert_hardtanh(
    graph: ir.Graph, shape: ir.Shape, source: Any, min_val: float = -1, max_val: float = 1
) -> ir.Value:
    return _add_operator(graph, "Clip", source, min_val, max_val)


def _convert_leaky_relu(
    graph: ir.Graph, shape: ir.Shape, source: Any, negative_slope: float = 0.01
) -> ir.Value:
    return _add_operator(graph, "LeakyRelu", source, alpha=float(negative_slope))


def _convert_silu(graph: ir.Graph, shape: ir.Shape, source: Any) -> ir.Value:
    return _add_operator(graph, "Mul", source, _add_operator(graph, "Sigmoid", source))


def _convert_square(graph: ir.Graph, shape: ir.Shape, source: Any) -> ir.Value:
    return _add_operator(graph, "Mul", source, source)


def _convert_placeholder(graph: ir.Graph, shape: ir.Shape, source: Any, width: int) -> ir.Value:
    return _add_operator(graph, PLACEHOLDER_OP_TYPE, source)


_RESHAPES = ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
_IDENTITIES = ("contiguous", "detach", "alias")
_SPLITS = ("chunk", "split", "split_with_sizes")
# Operators whose result may share memory with their first argument.
ALIASING_OPERATORS = {*_RESHAPES, *_IDENTITIES, *_SPLITS, "permute", "transpose", "dropout", "to"}

# By ATen name. The in-place form of an operator uses the same converter.
CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(_RESHAPES, convert_reshape),
    **dict.fromkeys((*_IDENTITIES, "clone"), _convert_identity),
    **dict.fromkeys(_SPLITS, _convert_split),
    "adaptive_avg_pool2d": _convert_adaptive_avg_pool2d,
    "add": _convert_binary("Add"),
    "avg_pool2d": _convert_avg_pool2d,
    "batch_norm": _convert_batch_norm,
    "cat": _convert_cat,
    "conv2d": _convert_conv2d,
    "div": _convert_binary("Div"),
    "dropout": _convert_dropout,
    "edgeadapt.onnx_subgraph": _convert_placeholder,
    "group_norm": _convert_group_norm,
    "hardsigmoid": _convert_unary("HardSigmoid", alpha=1 / 6),
    "hardswish": _convert_unary("HardSwish"),
    "hardtanh": _convert_hardtanh,
    "index_select": _convert_index_select,
    "leaky_relu": _convert_leaky_relu,
    "linear": _convert_linear,
    "log_softmax": _convert_softmax("LogSoftmax"),
    "logsumexp": functools.partial(_convert_reduction, "ReduceLogSumExp"),
    "matmul": _convert_binary("MatMul"),
    "max_pool2d": _convert_max_pool2d,
    "mean": functools.partial(_convert_reduction, "ReduceMean"),
    "mul": _convert_binary("Mul"),
    "pad": _convert_pad,
    "permute": _convert_permute,
    "relu": _convert_unary("Relu"),
    "relu6": functools.partial(_convert_hardtanh, min_val=0, max_val=6),
    "sigmoid": _convert_unary("Sigmoid"),
    "silu": _convert_silu,
    "softmax": _convert_softmax("Softmax"),
    "sqrt": _convert_unary("Sqrt"),
    "square": _convert_square,
    "sub": _convert_binary("Sub"),
    "sum": functools.partial(_convert_reduction, "ReduceSum"),
    "tanh": _convert_unary("Tanh"),
    "to": _convert_to,
    "transpose": _convert_transpose,
}
