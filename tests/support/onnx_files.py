"""Write PyTorch modules as the ONNX files that users have."""

import warnings

import onnx
import torch
from torch import nn

from runtime_fixtures import IMAGE_SIZE


def downgrade_opset(model, opset):
    """PyTorch writes opset 18 or later. A small CNN differs from older ones in two operators."""
    for node in model.graph.node:
        if node.op_type in ("ReduceMean", "Reshape"):
            del node.attribute[:]
        if node.op_type == "ReduceMean":
            node.op_type = "GlobalAveragePool"
            del node.input[1:]
    model.opset_import[0].version = opset


def write_onnx(path, model, shape=(1, 3, IMAGE_SIZE, IMAGE_SIZE), opset=18, metadata=(), **options):
    """Export `model` as a user would, with a fixed input `shape`, and return `path`."""
    with warnings.catch_warnings(action="ignore"):
        example = (torch.zeros(shape),)
        program = torch.onnx.export(
            model.eval(), example, opset_version=max(opset, 18), verbose=False, **options
        )
    onnx_model = program.model_proto
    if opset < 18:
        downgrade_opset(onnx_model, opset)
    onnx.helper.set_model_props(onnx_model, dict(metadata))
    onnx.save(onnx_model, path)
    return path


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, tensor):
        return self.function(tensor)


def convert_to_channels_first(pixels):
    return pixels.permute(0, 3, 1, 2)
