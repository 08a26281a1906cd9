"""Padding that onnx2torch cannot convert: `auto_pad=SAME_*`, and asymmetric pads in pooling."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edgeadapt.models.state_dict import StoredModule

_POOLING_OPERATORS = ("MaxPool", "AveragePool")
_PADDING_ATTRIBUTES = ("auto_pad", "pads")


@dataclass(frozen=True)
class Padding:
    """The padding attributes of a Conv or pooling node, with ONNX's names and meanings."""

    auto_pad: str
    pads: tuple[int, ...]
    count_include_pad: bool


class PaddedLayer(StoredModule):
    """Pads its input as an ONNX node does, then applies a layer that has no padding.

    SAME padding is computed for each input, because it depends on the input's size.
    """

    STORED_NAMES: ClassVar[Mapping[str, str]] = {"layer": "layer"}

    def __init__(self, layer: nn.Module, padding: Padding) -> None:
        super().__init__()
        self.layer: Any = layer
        self.padding = padding

    def forward(self, features: Tensor) -> Tensor:
        amounts = self._compute_amounts(features.shape[2:])
        if isinstance(self.layer, nn.modules.pooling._MaxPoolNd):
            return self.layer(F.pad(features, amounts, value=-torch.inf))
        output = self.layer(F.pad(features, amounts))
        if isinstance(self.layer, nn.modules.conv._ConvNd) or self.padding.count_include_pad:
            return output
        return output / self.layer(F.pad(torch.ones_like(features[:1, :1]), amounts))

    def _compute_amounts(self, sizes: torch.Size) -> list[int]:
        """Return the argument of `F.pad`: the leading and trailing amount, last axis first."""
        amounts: list[int] = []
        for axis, size in enumerate(sizes):
            if self.padding.auto_pad.startswith("SAME"):
                kernel_size = self._get_axis_value("kernel_size", axis)
                extent = (kernel_size - 1) * self._get_axis_value("dilation", axis) + 1
                total = max(extent - 1 - (size - 1) % self._get_axis_value("stride", axis), 0)
                leading = (total + (self.padding.auto_pad == "SAME_LOWER")) // 2
                amounts[:0] = (leading, total - leading)
            else:
                amounts[:0] = self.padding.pads[axis :: len(sizes)]
        return amounts

    def _get_axis_value(self, name: str, axis: int) -> int:
        value = getattr(self.layer, name, 1)
        return value if isinstance(value, int) else value[axis]


def extract_paddings(graph: onnx.GraphProto) -> dict[str, Padding]:
    """Remove the padding that onnx2torch cannot convert from `graph`; return it by node name."""
    paddings = {}
    for node in graph.node:
        if node.op_type not in ("Conv", *_POOLING_OPERATORS):
            continue
        attributes = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
        auto_pad = attributes.get("auto_pad", b"").decode()
        pads = tuple(attributes.get("pads", ()))
        is_asymmetric = pads[: len(pads) // 2] != pads[len(pads) // 2 :]
        if auto_pad.startswith("SAME") or (is_asymmetric and node.op_type in _POOLING_OPERATORS):
            paddings[node.name] = Padding(auto_pad, pads, bool(attributes.get("count_include_pad")))
            for item in list(node.attribute):
                if item.name in _PADDING_ATTRIBUTES:
                    node.attribute.remove(item)
    if paddings:  # The sizes no longer hold, and the converter reads only the ranks.
        for value in (*graph.value_info, *graph.output):
            for dimension in value.type.tensor_type.shape.dim:
                dimension.Clear()
    return paddings
