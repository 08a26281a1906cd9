"""Export with torch.export: both translators, and Python code that reads tensor values."""

import logging
import shutil
import warnings

import numpy as np
import onnx
import pytest
import timm
import torch
from timm.layers import ScaledStdConv2d
from torch import nn
from torch.nn import functional as F

import edgeadapt
from edgeadapt import EdgeAdaptError
from edgeadapt_exporters.quantization.int8_cpu import quantize_int8_cpu
from edgeadapt_runtime.bundle.manifest import read_variants
from runtime_fixtures import BUNDLES_DIRECTORY
from support.datasets import generate_labeled_images, normalize_images
from support.models import (
    create_classifier,
    randomize_batchnorm,
    run_fit,
    run_fit_without_adaptation,
)
from support.reference import predict_scores, predict_torch_scores


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, features):
        return self.function(features)


class Temperature(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(0.5))

    def forward(self, features):
        return features / float(self.temperature) + self.temperature.item()


class CachedMask(nn.Module):
    def forward(self, features):
        self.mask = torch.linspace(0, 2, features.shape[3])
        return features * self.mask


def shuffle_channels(features):
    batch_size, _, height, width = features.shape
    first, second = features.chunk(2, 1)
    groups = torch.cat([second.relu(), first], 1).view(batch_size, 2, 4, height, width)
    return groups.transpose(1, 2).contiguous().view(batch_size, -1, height, width)


def apply_gates(features):
    return F.hardsigmoid(features) * features.mean((-2, -1), True).sigmoid() - features


def mutate_view(features):
    features = features * 2
    features.flatten(2).relu_()
    return features


def mutate_base(features):
    features = features * 2
    transposed = features.transpose(2, 3)
    features.relu_()
    return transposed


def assign_slice(features):
    features = features * 2
    features[:, :3] = 0
    return features


def reject_nan(features):
    if features.isnan().any():
        raise ValueError("NaN")
    return features


def reject_empty_batch(features):
    assert len(features) > 0
    return F.elu(features.view(features.size(0), 8, -1)).view_as(features)


def crop_center(features):
    margin = int(np.ceil(features.shape[2] / 4))
    return features[:, :, margin:-margin, margin:-margin]


DIRECT_LAYERS = {
    "activations": lambda: nn.Sequential(
        nn.LeakyReLU(0.2), nn.Hardswish(), nn.SiLU(True), nn.Hardtanh(-0.1, 2), nn.ReLU6()
    ),
    "gates": lambda: Lambda(apply_gates),
    "max pooling": lambda: nn.MaxPool2d((3, 2), 2, (1, 0), ceil_mode=True),
    "padded average pooling": lambda: nn.AvgPool2d(3, 2, 1),
    "average pooling with ceil_mode": lambda: nn.AvgPool2d(2, ceil_mode=True),
    "adaptive pooling": lambda: nn.Sequential(nn.AdaptiveAvgPool2d((3, 5)), nn.Tanh()),
    "asymmetric padding": lambda: nn.Sequential(nn.ZeroPad2d((0, 1, 2, 3)), nn.Conv2d(8, 8, 3, 2)),
    "nonzero padding": lambda: nn.Sequential(nn.ConstantPad2d(1, 2.0), nn.Conv2d(8, 8, 3)),
    "group norm": lambda: nn.Sequential(nn.GroupNorm(2, 8), nn.ReLU()),
    "channel shuffle": lambda: Lambda(shuffle_channels),
    "linear on a feature map": lambda: nn.Linear(15, 4),
    "standardized weights": lambda: ScaledStdConv2d(8, 8, 3),
    "parameter as a number": Temperature,
    "len in a reshape": lambda: Lambda(lambda features: features.view(len(features), 8, -1, 5)),
    "cached tensor": CachedMask,
}
ONNXSCRIPT_LAYERS = {
    "gelu": nn.GELU,
    "add with alpha": lambda: Lambda(
        lambda features: torch.add(features, features.relu(), alpha=3)
    ),
    "reflection padding": lambda: nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect"),
    "in-place on a view": lambda: Lambda(mutate_view),
    "in-place on a base": lambda: Lambda(mutate_base),
    "slice assignment": lambda: Lambda(assign_slice),
    "branch on values": lambda: Lambda(reject_nan),
    "len in an assertion": lambda: Lambda(reject_empty_batch),
    "shape arithmetic": lambda: Lambda(crop_center),
    "large standardized weights": lambda: nn.Sequential(
        nn.Conv2d(8, 128, 1), nn.GELU(), ScaledStdConv2d(128, 8, 3)
    ),
}


@pytest.fixture
def onnxscript_calls(monkeypatch):
    """The programs that were translated by `torch.onnx.export`."""
    programs = []
    export = torch.onnx.export

    def record_call(program, **options):
        programs.append(program)
        return export(program, **options)

    monkeypatch.setattr(torch.onnx, "export", record_call)
    return programs


def assert_ir_version_8_fields_only(model):
    graph = model.graph
    messages = [graph, *graph.node, *graph.input, *graph.output, *graph.value_info]
    for message in (*messages, *graph.initializer):
        assert not message.metadata_props
        assert not message.doc_string
    assert not model.functions
    assert model.ir_version == 8
    assert {opset.domain: opset.version for opset in model.opset_import} == {"": 18}


@pytest.mark.parametrize("case", [*DIRECT_LAYERS, *ONNXSCRIPT_LAYERS])
def test_export_matches_pytorch_silently(case, onnxscript_calls, tmp_path, capfd, caplog):
    layer = (DIRECT_LAYERS | ONNXSCRIPT_LAYERS)[case]()
    model = randomize_batchnorm(create_classifier(nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), layer))
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        bundle = run_fit_without_adaptation(tmp_path, model).bundle
    assert not caught_warnings
    assert tuple(capfd.readouterr()) == ("", "")
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert len(onnxscript_calls) == (case in ONNXSCRIPT_LAYERS)
    images, _ = generate_labeled_images(3)
    expected = predict_torch_scores(model, normalize_images(images))
    assert np.ptp(expected, axis=0).max() > 1e-3
    np.testing.assert_allclose(predict_scores(bundle, images, backend="cpu"), expected, atol=2e-5)
    exported = onnx.load(bundle / "model.onnx")
    onnx.checker.check_model(exported, full_check=True)
    assert_ir_version_8_fields_only(exported)
    assert b".py" not in (bundle / "model.onnx").read_bytes()
    initializer_names = {tensor.name for tensor in exported.graph.initializer}
    for node in exported.graph.node:
        assert node.op_type != "BatchNormalization"
        assert node.op_type != "Conv" or set(node.input[1:]) <= initializer_names


def test_transformer_exports_with_dynamic_batch_and_embedding(tmp_path):
    model = timm.create_model("test_vit", img_size=32, num_classes=3, depth=1).eval()
    nn.init.normal_(model.head.weight, std=0.2)
    bundle = run_fit_without_adaptation(tmp_path, model, mean=0.5, std=0.5).bundle
    images, _ = generate_labeled_images(3)
    expected = predict_torch_scores(model, normalize_images(images, 0.5, 0.5))
    np.testing.assert_allclose(predict_scores(bundle, images, backend="cpu"), expected, atol=2e-5)
    assert_ir_version_8_fields_only(onnx.load(bundle / "model.onnx"))
    assert read_variants(bundle)["fp32"].verify().reference_statistics.vector_length == 64
    assert "fp16" in edgeadapt.export(bundle, precision="fp16").variants


def test_unsupported_operator_is_named(tmp_path):
    model = create_classifier(
        nn.Conv2d(3, 8, 3, 2), Lambda(lambda features: torch.lgamma(features.abs() + 1))
    )
    with pytest.raises(EdgeAdaptError, match=r"cannot be exported to ONNX.*lgamma"):
        run_fit_without_adaptation(tmp_path, model)


def test_default_backbone_exports_static_padding(support_directory, onnxscript_calls, tmp_path):
    model = timm.create_model("tf_efficientnet_b0", num_classes=3)
    with torch.no_grad():
        torch.optim.swa_utils.update_bn(
            [normalize_images(generate_labeled_images(4, size=64)[0])], model
        )
    bundle = run_fit(
        support_directory, model, tmp_path / "out", method="lccs", size=64, epochs=1
    ).bundle
    assert not onnxscript_calls
    op_types = [node.op_type for node in onnx.load(bundle / "model.onnx").graph.node]
    assert len(op_types) < 260
    assert not {"Pad", "Shape"} & set(op_types)
    int8 = quantize_int8_cpu(bundle / "model.onnx", generate_labeled_images(1, size=64)[0], 0)
    # The first convolution reads unrounded pixels, because it stays in float32.
    op_types = [node.op_type for node in int8.graph.node]
    assert op_types.index("Conv") < op_types.index("QuantizeLinear")


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_export_builds_variants_of_opset_17_bundle(name, tmp_path):
    bundle = shutil.copytree(BUNDLES_DIRECTORY / name, tmp_path / name)
    edgeadapt.export(bundle, precision="fp32")
    assert set(read_variants(bundle)) == {"fp32"}
    assert set(edgeadapt.export(bundle, trt=True).variants) == {"fp32", "int8", "fp16", "int8-trt"}
    for path in bundle.glob("*.onnx"):
        onnx.checker.check_model(path, full_check=True)
        assert onnx.load(path).opset_import[0].version == 17
