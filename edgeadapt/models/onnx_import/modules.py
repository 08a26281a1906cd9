"""PyTorch modules for an ONNX trunk: a trainable conversion, or a frozen ONNX Runtime session."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any, ClassVar

import onnx
import onnx_ir as ir
import torch
from torch import Tensor, nn

from edgeadapt.models.onnx_import.padding import PaddedLayer, extract_paddings
from edgeadapt.models.state_dict import StoredModule
from edgeadapt_exporters.graph.editing import add_initializer, finalize_model
from edgeadapt_exporters.graph.onnx_subgraph import OnnxSubgraphModule, insert_placeholder
from edgeadapt_runtime.backends.onnxruntime_cpu import create_session
from edgeadapt_runtime.utils.imports import import_optional

# onnx2torch indexes with lists. The loader verifies its outputs, so the warning is only noise.
warnings.filterwarnings("ignore", "Using a non-tuple sequence for multidimensional indexing")

# For each tensor of a converted layer, the index of the ONNX input that it came from. The order is
# the same in Conv, ConvTranspose, Gemm and the normalization operators.
_ONNX_INPUT_INDICES = {"weight": 1, "bias": 2, "running_mean": 3, "running_var": 4}


class ImportedClassifier(StoredModule, OnnxSubgraphModule):
    """An ONNX classifier as a PyTorch module, from normalized NCHW images to logits.

    Args:
        trunk: Computes features of shape (N, D).
        head: The graph's final linear layer.
        channels_last: Whether `trunk` takes NHWC images.
        graph: The ONNX form of `trunk`. An export contains it, with the trunk's current weights.
    """

    STORED_NAMES: ClassVar[Mapping[str, str]] = {"trunk": "trunk", "head": "head"}

    def __init__(
        self, trunk: nn.Module, head: nn.Linear, channels_last: bool, graph: onnx.ModelProto
    ) -> None:
        super().__init__()
        self.trunk = trunk
        self.head = head
        self.channels_last = channels_last
        self._serialized_graph = graph.SerializeToString()  # Deep copies share the bytes.

    def forward(self, pixels: Tensor) -> Tensor:
        pixels = pixels.permute(0, 2, 3, 1) if self.channels_last else pixels
        if torch.compiler.is_exporting():
            return self.head(insert_placeholder(pixels, self.head.in_features))
        return self.head(self.trunk(pixels))

    def build_graph(self) -> onnx.ModelProto:
        """Return the trunk's ONNX graph with its current weights."""
        model = ir.from_proto(onnx.load_from_string(self._serialized_graph))
        layers = dict(self.trunk.named_children())
        for node in model.graph:
            if node.name in layers:
                _copy_layer_weights(layers[node.name], node, model.graph)
        return finalize_model(model)


def _copy_layer_weights(layer: nn.Module, node: ir.Node, graph: ir.Graph) -> None:
    """Give `node` the current tensors of the layer that it was converted to."""
    for key, tensor in layer.state_dict().items():
        if input_index := _ONNX_INPUT_INDICES.get(key.rpartition(".")[2]):
            initializer = add_initializer(graph, tensor.cpu().contiguous().numpy())
            node.resize_inputs(max(len(node.inputs), input_index + 1))
            node.replace_input_with(input_index, initializer)
    if isinstance(layer, nn.Linear):  # onnx2torch applied the Gemm's attributes to the tensors.
        node.attributes.clear()
        node.attributes["transB"] = ir.AttrInt64("transB", 1)


class OnnxRuntimeModule(nn.Module):
    """A frozen trunk that runs in ONNX Runtime."""

    def __init__(self, graph: onnx.ModelProto) -> None:
        super().__init__()
        self._input_name = graph.graph.input[0].name
        self._session = create_session(graph.SerializeToString(), ["CPUExecutionProvider"], None)

    def __deepcopy__(self, memo: Any) -> OnnxRuntimeModule:
        return self  # It is immutable.

    def forward(self, pixels: Tensor) -> Tensor:
        """Run the graph on the CPU, and return its output on the device of `pixels`."""
        feed = {self._input_name: pixels.detach().float().cpu().contiguous().numpy()}
        return torch.from_numpy(self._session.run(None, feed)[0]).to(pixels.device)


def convert_to_torch(model: onnx.ModelProto) -> nn.Module:
    """Convert `model`, which must come from `replace_names`, to a trainable module.

    Raises:
        MissingDependencyError: If onnx2torch is not installed.
    """
    onnx2torch = import_optional("onnx2torch", "onnx2torch", "Loading an ONNX model")
    unpadded = onnx.shape_inference.infer_shapes(model)
    paddings = extract_paddings(unpadded.graph)
    module = onnx2torch.convert(unpadded)
    for name, padding in paddings.items():
        module.set_submodule(name, PaddedLayer(module.get_submodule(name), padding))
    return module.eval()


def replace_names(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy in which all node and value names are generated.

    This is a security measure: onnx2torch inserts names into Python source code. The node names
    also become keys in `network.safetensors`, so their format must not change.
    """
    renamed = onnx.ModelProto()
    renamed.CopyFrom(model)
    graph = renamed.graph
    safe_names = {"": ""}  # The empty name marks an omitted optional input.

    def get_safe_name(name: str) -> str:
        return safe_names.setdefault(name, f"value_{len(safe_names)}")

    for index, node in enumerate(graph.node):
        node.name = f"{node.op_type.lower()}_{index}" if node.op_type.isalnum() else f"n_{index}"
        node.input[:] = list(map(get_safe_name, node.input))
        node.output[:] = list(map(get_safe_name, node.output))
    for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
        value.name = get_safe_name(value.name)
    return renamed
