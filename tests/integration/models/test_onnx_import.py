"""`fit --model FILE.onnx`, compared with PyTorch and with ONNX Runtime on the original file."""

import copy
import os
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
from onnxruntime import quantization
from torch import nn

import edgeadapt
from runtime_fixtures import CLASSES, IMAGE_SIZE, REPOSITORY_ROOT
from support.cli import run_cli_expecting_error
from support.datasets import (
    generate_labeled_images,
    normalize_images,
    write_class_directories,
    write_images,
)
from support.models import run_fit, run_fit_without_adaptation
from support.onnx_files import Lambda, convert_to_channels_first, write_onnx
from support.parity import IMAGES, assert_bundle_matches_model
from support.reference import compute_recalls, predict_scores

SAMPLES_DIRECTORY = Path(
    os.environ.get("EDGEADAPT_ONNX_SAMPLES", REPOSITORY_ROOT / "tests" / "fixtures" / "onnx")
)


def run_original_file(path, inputs):
    """Return the file's first output, computed one image at a time."""
    session = onnxruntime.InferenceSession(path)
    name = session.get_inputs()[0].name
    outputs = [session.run(None, {name: np.float32(image[None])})[0] for image in inputs]
    return np.concatenate(outputs)


def pool_with_dynamic_reshapes(features):
    first, second = features.chunk(2, 1)
    groups = torch.cat([second, first], 1).view(features.size(0), 2, -1).amax(1)
    return groups.view(features.size(0), 4, -1).mean(2)


class CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self):
        images = normalize_images(generate_labeled_images(5)[0])
        self.feeds = ({"input": image[None].numpy()} for image in images)

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.parametrize(
    ("opset", "batch_size", "channels_last", "has_softmax"),
    [(9, 1, False, False), (13, 4, False, True), (17, 1, True, True), (20, 2, True, False)],
)
def test_import_preserves_scores_across_layouts_batch_sizes_and_opsets(
    opset, batch_size, channels_last, has_softmax, source_model, tmp_path
):
    flatten = Lambda(lambda tensor: tensor.view(batch_size, -1))
    layers = [*source_model[:-2], flatten, source_model[-1]]
    shape = (batch_size, 3, IMAGE_SIZE, IMAGE_SIZE)
    if channels_last:
        layers.insert(0, Lambda(convert_to_channels_first))
        shape = (batch_size, IMAGE_SIZE, IMAGE_SIZE, 3)
    if has_softmax:
        layers.append(nn.Softmax(1))
    path = write_onnx(tmp_path / "source.onnx", nn.Sequential(*layers), shape, opset)
    result = run_fit_without_adaptation(tmp_path, path, size=None, mean=0.5, std=0.25)
    assert result.model_note is None
    assert_bundle_matches_model(result.bundle, source_model, normalize_images(IMAGES, 0.5, 0.25))


def test_import_converts_channels_last_export_with_dynamic_batch(source_model, tmp_path):
    model = nn.Sequential(Lambda(convert_to_channels_first), source_model)
    shape = (2, IMAGE_SIZE, IMAGE_SIZE, 3)
    path = write_onnx(tmp_path / "source.onnx", model, shape, dynamic_shapes=({0: "batch"},))
    result = run_fit_without_adaptation(tmp_path, path, mean=0.5, std=0.25)
    assert result.model_note is None
    assert_bundle_matches_model(result.bundle, source_model, normalize_images(IMAGES, 0.5, 0.25))


@pytest.mark.parametrize(
    "metadata",
    [
        {"names": repr(dict(enumerate(CLASSES)))},
        {"labels": '["red lamp", "green lamp", "blue lamp"]'},
        {"classes": '{"blue lamp": 2, "red lamp": 0, "green lamp": 1}'},
        {"class_names": "red lamp, green lamp, blue lamp"},
    ],
)
def test_import_reads_class_names_from_metadata(metadata, source_model, tmp_path):
    path = write_onnx(tmp_path / "source.onnx", source_model, metadata=metadata)
    assert run_fit_without_adaptation(tmp_path, path, classes=None).labels == CLASSES


def test_model_with_folded_batchnorm_adapts_exports_and_reloads(
    model_with_shifted_statistics, support_directory, tmp_path
):
    path = write_onnx(tmp_path / "source.onnx", model_with_shifted_statistics)
    assert "BatchNormalization" not in {node.op_type for node in onnx.load(path).graph.node}
    frames = write_images(tmp_path / "frames", generate_labeled_images(5, seed=5)[0])
    result = run_fit(support_directory, path, tmp_path / "out", unlabelled=frames, teacher="none")
    assert result.adaptation.augmented_samples
    assert compute_recalls(result.bundle).min() > 0.9
    assert "int8" in edgeadapt.export(result.bundle, precision="int8").variants
    reloaded = run_fit_without_adaptation(tmp_path, path, weights=result.bundle, classes=None)
    expected = predict_scores(result.bundle, IMAGES, precision="fp32")
    np.testing.assert_allclose(predict_scores(reloaded.bundle, IMAGES), expected, atol=1e-5)


def test_export_of_imported_model_contains_every_trained_weight(support_directory, tmp_path):
    """The source has a dynamic batch size, and each kind of trainable layer."""
    convolution = [nn.Conv2d(3, 8, 3, 2, bias=False), nn.ReLU(), nn.BatchNorm2d(8)]
    dense = [nn.Linear(4, 8), nn.LayerNorm(8, bias=False), nn.Tanh(), nn.Linear(8, 3)]
    model = nn.Sequential(*convolution, Lambda(pool_with_dynamic_reshapes), *dense)
    shape = (2, 3, IMAGE_SIZE, IMAGE_SIZE)
    path = write_onnx(tmp_path / "source.onnx", model, shape, dynamic_shapes=({0: "batch"},))
    frames = write_images(tmp_path / "frames", generate_labeled_images(5, seed=5)[0])
    result = run_fit(support_directory, path, tmp_path / "out", unlabelled=frames, teacher="none")
    assert result.model_note is None
    assert result.adaptation.augmented_samples
    assert result.adaptation.batchnorm_layers == 1
    assert result.largest_difference < 1e-5


def test_import_accepts_model_file_of_a_bundle(exported_bundle, tmp_path):
    path = exported_bundle / "model.onnx"
    result = run_fit_without_adaptation(tmp_path, path, classes=None, size=None)
    expected = predict_scores(exported_bundle, IMAGES, precision="fp32")
    np.testing.assert_allclose(predict_scores(result.bundle, IMAGES), expected, atol=1e-5)


def test_import_converts_float16_model_to_trainable_float32(source_model, tmp_path):
    model = nn.Sequential(Lambda(torch.Tensor.half), copy.deepcopy(source_model).half())
    result = run_fit_without_adaptation(tmp_path, write_onnx(tmp_path / "source.onnx", model))
    assert result.model_note is None
    assert_bundle_matches_model(result.bundle, source_model, atol=5e-3)


@pytest.mark.parametrize("kind", ["static", "dynamic", "transformer"])
def test_unconvertible_graph_adapts_only_the_head(kind, source_model, tmp_path):
    model = source_model
    if kind == "transformer":
        model = timm.create_model("test_vit", img_size=IMAGE_SIZE, num_classes=3, depth=1)
        nn.init.normal_(model.head.weight, std=0.2)
    float_path = write_onnx(tmp_path / "float.onnx", model, input_names=["input"])
    path = tmp_path / "quantized.onnx"
    if kind == "static":
        quantization.quantize_static(float_path, path, CalibrationReader())
    elif kind == "dynamic":
        weight_type = quantization.QuantType.QUInt8
        quantization.quantize_dynamic(float_path, path, ["Conv"], weight_type=weight_type)
    else:
        path = float_path
    unadapted = run_fit_without_adaptation(tmp_path, path)
    expected = torch.tensor(run_original_file(path, normalize_images(IMAGES).numpy())).softmax(1)
    np.testing.assert_allclose(predict_scores(unadapted.bundle, IMAGES), expected, atol=0.02)

    support = write_class_directories(tmp_path / "shots", dict.fromkeys([*CLASSES, "amber"], 5))
    result = run_fit(support, path, tmp_path / "out")
    assert "Only the head" in result.model_note
    assert compute_recalls(result.bundle, 4).mean() > 0.9
    edgeadapt.export(result.bundle)
    batch_scores = predict_scores(result.bundle, IMAGES, precision="fp32")
    single_scores = predict_scores(result.bundle, IMAGES[:1], precision="fp32")
    np.testing.assert_allclose(batch_scores[:1], single_scores, atol=1e-5)


def test_import_never_executes_node_names(source_model, tmp_path):
    path = write_onnx(tmp_path / "source.onnx", source_model)
    onnx_model = onnx.load(path)
    onnx_model.graph.node[0].name = 'x")(1/0) or getattr(self, "y'
    onnx.save(onnx_model, path)
    assert run_fit_without_adaptation(tmp_path, path).model_note is None


def test_import_without_onnx2torch_gives_install_command(source_model, tmp_path, monkeypatch):
    path = write_onnx(tmp_path / "source.onnx", source_model)
    monkeypatch.setitem(sys.modules, "onnx2torch", None)
    with pytest.raises(edgeadapt.EdgeAdaptError, match="pip install onnx2torch"):
        run_fit_without_adaptation(tmp_path, path)
    assert run_fit_without_adaptation(tmp_path, source_model).labels == CLASSES


def test_cli_explains_unusable_onnx_files(source_model, support_directory, tmp_path):
    valid_path = write_onnx(tmp_path / "unnamed-classes.onnx", source_model)
    (tmp_path / "truncated.onnx").write_bytes(valid_path.read_bytes()[:900])
    write_onnx(tmp_path / "feature-maps.onnx", source_model[:3])
    write_onnx(tmp_path / "vector-input.onnx", source_model[-1], (1, 16))
    arguments = ["fit", "--support", support_directory, "--out", tmp_path / "out", "--model"]
    expected_messages = {
        "truncated": "Check that it is complete",
        "feature-maps": "not a classifier",
        "vector-input": "not an image classifier",
        "unnamed-classes": "List all 3 with --classes",
    }
    for name, message in expected_messages.items():
        assert message in run_cli_expecting_error(*arguments, tmp_path / f"{name}.onnx")
    assert "accepts only 32x32" in run_cli_expecting_error(*arguments, valid_path, "--size", 64)


@pytest.mark.parametrize(
    "name",
    ["keras-sigmoid", "keras-mobilenetv2", "keras-mobilenetv3", "yolov8n-cls", "yolo11n-cls"],
)
def test_import_supports_files_from_keras_and_ultralytics(name, tmp_path):
    path = SAMPLES_DIRECTORY / f"{name}.onnx"
    if not path.exists():
        pytest.skip("needs the files of scripts/export_onnx_samples.py in EDGEADAPT_ONNX_SAMPLES")
    images = generate_labeled_images(2, size=64)[0]
    options = {"size": None}
    inputs = images
    if name.startswith("yolo"):
        inputs = images.transpose(0, 3, 1, 2) / 255
        options |= {"classes": None}
    elif name.endswith("v2"):
        inputs = images / 127.5 - 1
        options |= {"mean": 0.5, "std": 0.5}
    expected = run_original_file(path, inputs)
    if name.endswith("sigmoid"):
        expected = np.hstack([1 - expected, expected])
        options |= {"classes": CLASSES[:2]}
    unadapted = run_fit_without_adaptation(tmp_path, path, **options)
    np.testing.assert_allclose(predict_scores(unadapted.bundle, images), expected, atol=1e-4)
    assert unadapted.model_note is None

    counts = dict.fromkeys(unadapted.labels, 4)
    support = write_class_directories(tmp_path / "shots", counts, size=64)
    bundle = run_fit(support, path, tmp_path / "out", **options).bundle
    edgeadapt.export(bundle)
    assert edgeadapt.evaluate(bundle, data=support).accuracy > 0.9
