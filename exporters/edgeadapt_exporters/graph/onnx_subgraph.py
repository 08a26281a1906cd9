"""Export a module that came from an ONNX file by inserting its graph, instead of tracing it."""

import onnx
import onnx_ir as ir
import torch
from torch import Tensor, nn

from edgeadapt_exporters.graph.editing import add_initializer

PLACEHOLDER_OP_TYPE = "EdgeAdaptPlaceholder"
# The opset that `OnnxSubgraphModule.build_graph` returns: the newest that onnx2torch converts.
# It also determines the node order, and so the weight keys that bundles store for ONNX sources.
SUBGRAPH_OPSET_VERSION = 17


class OnnxSubgraphModule(nn.Module):
    """A module whose feature extractor is equivalent to an ONNX graph.

    While `torch.compiler.is_exporting()`, its `forward` must call `insert_placeholder` instead of
    computing the features. A model may contain one such module.
    """

    def build_graph(self) -> onnx.ModelProto:
        """Return the graph with the current weights: one input, and one output of the features."""
        raise NotImplementedError


@torch.library.custom_op("edgeadapt::onnx_subgraph", mutates_args=())
def insert_placeholder(pixels: Tensor, width: int) -> Tensor:
    """Mark where the graph belongs, and return a tensor of shape (batch, `width`)."""
    raise NotImplementedError("The placeholder operator can only be exported.")


@insert_placeholder.register_fake
def _create_placeholder_output(pixels: Tensor, width: int) -> Tensor:
    return pixels.new_empty((pixels.shape[0], width))


def replace_placeholder(model: ir.Model, network: nn.Module) -> None:
    """Replace the placeholder node, if `model` has one, with the graph of `network`'s module."""
    graph = model.graph
    placeholder = next((node for node in graph if node.op_type == PLACEHOLDER_OP_TYPE), None)
    if placeholder is None:
        return
    module = next(module for module in network.modules() if isinstance(module, OnnxSubgraphModule))
    # The prefix keeps its names, those inside loops too, distinct from the outer graph's.
    subgraph = ir.from_proto(onnx.compose.add_prefix(module.build_graph(), "source_")).graph
    _upgrade_to_opset_18(subgraph)
    model.opset_imports.update(item for item in subgraph.opset_imports.items() if item[0])
    pixels = placeholder.inputs[0]
    assert pixels is not None
    subgraph.inputs[0].replace_all_uses_with(pixels)
    features = subgraph.outputs.pop()
    for name in list(subgraph.initializers):
        graph.register_initializer(subgraph.initializers.pop(name))
    nodes = list(subgraph)
    subgraph.remove(nodes)
    for node in nodes:
        for value in node.outputs:
            value.shape = None  # Inferred again, for the input size of the bundle.
    graph.insert_before(placeholder, nodes)
    features.shape = placeholder.outputs[0].shape
    placeholder.outputs[0].replace_all_uses_with(features)
    graph.remove(placeholder, safe=True)


def _upgrade_to_opset_18(graph: ir.Graph) -> None:
    """Apply the two changes from opset 17 to 18 that are not backward compatible.

    ONNX's version converter is not used, because it rejects operators from other domains.
    """
    for node in list(graph.all_nodes()):
        if node.domain:
            continue
        if node.op_type.startswith("Reduce") and "axes" in node.attributes:
            axes = add_initializer(graph, node.attributes.pop("axes").as_ints(), "int64")
            axes.name = f"source_axes_{axes.name}"
            node.resize_inputs(2)
            node.replace_input_with(1, axes)
        elif node.op_type == "Split" and not any(node.inputs[1:]):
            node.attributes["num_outputs"] = ir.AttrInt64("num_outputs", len(node.outputs))
