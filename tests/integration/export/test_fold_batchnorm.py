"""Every arrangement of BatchNorm is exported without it, and matches PyTorch."""

import numpy as np
import onnx
import pytest
import timm
import torch
import torchvision
from timm.layers import BatchNormAct2d, FrozenBatchNormAct2d
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

from edgeadapt import EdgeAdaptError
from edgeadapt_exporters.quantization.int8_cpu import quantize_int8_cpu
from edgeadapt_runtime.backends import openvino_compiler
from edgeadapt_runtime.backends.registry import BACKENDS
from support.datasets import generate_labeled_images, normalize_images
from support.models import (
    create_classifier,
    randomize_batchnorm,
    run_fit,
    run_fit_without_adaptation,
)
from support.reference import predict_scores, predict_torch_scores


class ConvWithTwoConsumers(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 8, 3, padding=1)
        self.norm = nn.BatchNorm2d(8)

    def forward(self, features):
        features = self.conv(features)
        return self.norm(features).relu() + features


class SharedConv(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 8, 3, padding=1)
        self.first_norm = nn.BatchNorm2d(8)
        self.second_norm = nn.BatchNorm2d(8)

    def forward(self, features):
        return self.second_norm(self.conv(self.first_norm(self.conv(features)).relu()))


class CustomFrozenBatchNorm(FrozenBatchNorm2d):
    """A copy of the class, as detection code bases have."""


class BatchMeanSubtraction(nn.Module):
    def forward(self, features):
        return features - features.mean(0)


class BatchSizeBranch(nn.Module):
    """The export follows one branch, so it is incorrect for other batch sizes."""

    def forward(self, features):
        return features * 3 if len(features) == 2 else features


def create_model(layer, norm=None):
    """Return a classifier that contains `layer`, followed by `norm` (by default, BatchNorm)."""
    norm = norm or nn.BatchNorm2d(8)
    return create_classifier(nn.Conv2d(3, 8, 3, 2), nn.ReLU(), layer, norm, nn.Tanh())


def create_model_with_batchnorm1d(bias=True):
    backbone = create_model(nn.Conv2d(8, 8, 1))[:-1]
    head = [nn.Linear(8, 6, bias), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 3)]
    return nn.Sequential(*backbone, *head)


FOLDABLE_MODELS = {
    "with bias": lambda: create_model(nn.Conv2d(8, 8, 3)),
    "no bias": lambda: create_model(nn.Conv2d(8, 8, 3, bias=False)),
    "grouped": lambda: create_model(nn.Conv2d(8, 8, 3, groups=2)),
    "depthwise": lambda: create_model(nn.Conv2d(8, 8, 3, groups=8, padding=1)),
    "dilated": lambda: create_model(nn.Conv2d(8, 8, 3, dilation=2)),
    "transposed": lambda: create_model(nn.ConvTranspose2d(8, 8, 3, 2)),
    "transposed, grouped": lambda: create_model(
        nn.ConvTranspose2d(8, 8, 3, 2, groups=2, bias=False)
    ),
    "not affine": lambda: create_model(
        nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8, affine=False, eps=0.1)
    ),
    "with activation": lambda: create_model(nn.Conv2d(8, 8, 3), BatchNormAct2d(8)),
    "sync": lambda: create_model(nn.Conv2d(8, 8, 3), nn.SyncBatchNorm(8)),
    "frozen": lambda: create_model(nn.Conv2d(8, 8, 3), FrozenBatchNorm2d(8)),
    "frozen with activation": lambda: create_model(nn.Conv2d(8, 8, 3), FrozenBatchNormAct2d(8)),
    "frozen, custom class": lambda: create_model(nn.Conv2d(8, 8, 3), CustomFrozenBatchNorm(8)),
    "twice in a row": lambda: create_model(nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8))),
    "shared conv": lambda: create_model(SharedConv(), nn.Identity()),
    "linear": create_model_with_batchnorm1d,
    "linear without bias": lambda: create_model_with_batchnorm1d(bias=False),
}
UNFOLDABLE_MODELS = {
    "conv with two consumers": lambda: create_model(ConvWithTwoConsumers(), nn.Identity()),
    "before a padded conv": lambda: create_model(nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3, padding=1)),
    "on the input": lambda: create_classifier(nn.BatchNorm2d(3), nn.Conv2d(3, 8, 7, padding=3)),
}
TIMM_ARCHITECTURES = [
    "resnet18",
    "densenet121",
    "mobilenetv3_small_100",
    "efficientnet_b0",
    "regnety_002",
]
TORCHVISION_ARCHITECTURES = [
    "resnet18",
    "densenet121",
    "mobilenet_v3_small",
    "efficientnet_b0",
    "regnet_y_400mf",
]


def export_and_get_op_types(tmp_path, model):
    """Export `model`, assert that it matches PyTorch, and return the graph's operator types."""
    bundle = run_fit_without_adaptation(tmp_path, model).bundle
    images, _ = generate_labeled_images(2)
    expected = predict_torch_scores(model, normalize_images(images))
    assert np.ptp(expected, axis=0).max() > 1e-3, "the scores must depend on the image"
    np.testing.assert_allclose(predict_scores(bundle, images), expected, atol=2e-5)
    exported = onnx.load(bundle / "model.onnx")
    onnx.checker.check_model(exported, full_check=True)
    return {node.op_type for node in exported.graph.node}


@pytest.mark.parametrize("case", FOLDABLE_MODELS)
def test_foldable_batchnorm_leaves_no_nodes(case, tmp_path):
    op_types = export_and_get_op_types(tmp_path, randomize_batchnorm(FOLDABLE_MODELS[case]()))
    assert not op_types & {"BatchNormalization", "Mul", "Add"}


@pytest.mark.parametrize("case", UNFOLDABLE_MODELS)
def test_unfoldable_batchnorm_becomes_mul_and_add(case, tmp_path):
    op_types = export_and_get_op_types(tmp_path, randomize_batchnorm(UNFOLDABLE_MODELS[case]()))
    assert "BatchNormalization" not in op_types
    assert {"Mul", "Add"} <= op_types


@pytest.mark.parametrize("case", ["with activation", "sync", "frozen", "not affine", "linear"])
def test_lccs_adapts_every_kind_of_batchnorm(case, support_directory, tmp_path):
    model = randomize_batchnorm(FOLDABLE_MODELS[case]())
    result = run_fit(support_directory, model, tmp_path / "out", method="lccs")
    assert result.adaptation.batchnorm_layers == (2 if case == "linear" else 1)


@pytest.mark.parametrize(
    "name", TIMM_ARCHITECTURES + [f"torchvision:{name}" for name in TORCHVISION_ARCHITECTURES]
)
def test_architecture_adapts_exports_and_compiles_in_int8(name, support_directory, tmp_path):
    create_architecture = torchvision.models.get_model if ":" in name else timm.create_model
    model = create_architecture(name.rpartition(":")[2], num_classes=3)
    batchnorm_layers = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    for layer in batchnorm_layers:
        layer.momentum = 1.0
    with torch.no_grad():
        model.train()(normalize_images(generate_labeled_images(10, seed=5, size=64)[0]))
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    options = {"weights": tmp_path / "weights.pt", "method": "lccs", "size": 64, "epochs": 1}
    result = run_fit(support_directory, name, tmp_path / "out", **options)

    model_path = result.bundle / "model.onnx"
    assert "BatchNormalization" not in {node.op_type for node in onnx.load(model_path).graph.node}
    assert result.adaptation.batchnorm_layers == len(batchnorm_layers)
    images, targets = generate_labeled_images(5)
    assert (predict_scores(result.bundle, images).argmax(1) == targets.numpy()).mean() > 0.7
    assert result.assumed == ["color", "mean", "std"]

    # The int8 model must compile, whether or not it would pass the accuracy gate.
    int8_model = quantize_int8_cpu(model_path, generate_labeled_images(1, size=64)[0], 0)
    onnx.save(int8_model, tmp_path / "int8.onnx")
    if reason := BACKENDS["openvino"].get_unavailable_reason():
        pytest.skip(f"only the OpenVINO compilation was not checked: {reason}")
    assert openvino_compiler.compile_model(str(tmp_path / "int8.onnx"), (1, 64, 64, 3), {})


def test_global_pooling_keeps_precision_on_large_uniform_image(tmp_path):
    model = create_classifier(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), width=16)
    model.requires_grad_(False)
    white_image = np.full((1, 384, 384, 3), 255, np.uint8)
    model[-1].weight *= 10
    model[-1].bias -= model(normalize_images(white_image))[0]
    bundle = run_fit_without_adaptation(tmp_path, model, size=384).bundle
    expected = predict_torch_scores(model.double(), normalize_images(white_image).double())
    scores = predict_scores(bundle, white_image, backend="cpu")
    np.testing.assert_allclose(scores, expected, atol=1e-4)


@pytest.mark.parametrize(
    "layer", [nn.BatchNorm2d(8, track_running_stats=False), BatchMeanSubtraction()]
)
def test_fit_rejects_batch_dependent_layer_by_name(layer, tmp_path):
    with pytest.raises(EdgeAdaptError, match=rf"Layer '3' \({type(layer).__name__}\)"):
        run_fit_without_adaptation(tmp_path, create_model(nn.Conv2d(8, 8, 3), layer))


def test_fit_rejects_export_that_differs_from_pytorch(tmp_path):
    with pytest.raises(EdgeAdaptError, match="differs from PyTorch"):
        run_fit_without_adaptation(tmp_path, create_model(BatchSizeBranch()))
    assert not (tmp_path / "adapted").exists()
