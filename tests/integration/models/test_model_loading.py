"""Loading each form of `--model`, and resolving its preprocessing."""

import json
import os

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image
from torch import nn

import edgeadapt
from edgeadapt import EdgeAdaptError
from edgeadapt.config import InputOptions
from edgeadapt.models.loading.factory import load_source_model
from edgeadapt_runtime import Classifier, ImageError
from edgeadapt_runtime.image.preprocessing import Crop
from runtime_fixtures import CLASSES, run_python
from support.cli import run_cli_expecting_error
from support.datasets import normalize_images
from support.models import (
    create_classifier,
    load_model,
    randomize_batchnorm,
    run_fit,
    run_fit_without_adaptation,
)
from support.parity import IMAGES, assert_bundle_matches_model
from support.reference import predict_scores

TIMM_CONFIG = {"input_size": [3, 32, 32], "mean": [0.5, 0.4, 0.3], "std": [0.2, 0.3, 0.4]}


def write_timm_directory(directory, labels=CLASSES, **config_overrides):
    """Write a small ResNet in timm's layout, and return it."""
    class_count = len(labels) if labels else 1000
    model = randomize_batchnorm(timm.create_model("test_resnet", num_classes=class_count))
    config = {
        "architecture": "test_resnet",
        "num_classes": class_count,
        "label_names": labels,
        "pretrained_cfg": TIMM_CONFIG | config_overrides,
    }
    directory.mkdir()
    (directory / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(model.state_dict(), directory / "model.safetensors")
    return model


def test_python_file_loads_safetensors_and_bundle_weights(source_model, tmp_path):
    (tmp_path / "parts.py").write_text("from support.models import create_small_model")
    (tmp_path / "lab.py").write_text(
        "import parts\ndef build():\n    return parts.create_small_model()"
    )
    weights = tmp_path / "lab.safetensors"
    safetensors.torch.save_file(source_model.state_dict(), weights)
    model = f"{tmp_path / 'lab.py'}:build"
    bundle = run_fit_without_adaptation(tmp_path, model, weights=weights).bundle
    assert_bundle_matches_model(bundle, source_model)
    with pytest.raises(EdgeAdaptError, match=r'model="FILE.py:FUNCTION".* weights=".*adapted"'):
        run_fit_without_adaptation(tmp_path, bundle)
    result = run_fit_without_adaptation(tmp_path, model, weights=bundle, classes=None)
    assert_bundle_matches_model(result.bundle, source_model)


def test_directory_and_its_bundle_provide_preprocessing(support_directory, tmp_path):
    model = write_timm_directory(tmp_path / "lab", crop_pct=1.0, crop_mode="squash")
    inputs = normalize_images(IMAGES, TIMM_CONFIG["mean"], TIMM_CONFIG["std"])
    result = run_fit_without_adaptation(tmp_path, tmp_path / "lab", classes=None, size=None)
    assert result.labels == CLASSES
    assert result.assumed == []
    assert_bundle_matches_model(result.bundle, model, inputs)
    adapted = run_fit(support_directory, result.bundle, result.bundle, classes=None)
    expected = predict_scores(adapted.bundle, IMAGES)
    reloaded = run_fit_without_adaptation(tmp_path, result.bundle, classes=None, size=None)
    np.testing.assert_allclose(predict_scores(reloaded.bundle, IMAGES), expected, atol=1e-6)


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_directory_crop_mode_matches_timm_transform(crop_mode, tmp_path):
    config = {"crop_pct": 0.8, "crop_mode": crop_mode, "interpolation": "bicubic"}
    write_timm_directory(tmp_path / "lab", **config)
    bundle = run_fit_without_adaptation(tmp_path, tmp_path / "lab", classes=None, size=None).bundle
    horizontal, vertical = np.meshgrid(np.linspace(0, 255, 400), np.linspace(0, 255, 200))
    frame = Image.fromarray(np.dstack([horizontal, vertical, vertical]).astype(np.uint8))
    transform = timm.data.create_transform(**TIMM_CONFIG, **config, normalize=False)
    expected = transform(frame).permute(1, 2, 0).numpy()
    assert np.abs(Classifier(bundle).preprocess(frame) - expected.astype(int)).mean() < 2


def test_backbone_ignores_center_crop(support_directory, tmp_path):
    write_timm_directory(tmp_path / "lab", labels=None, crop_pct=0.875, crop_mode="center")
    bundle = edgeadapt.fit(support_directory, tmp_path / "lab", out=tmp_path / "out").bundle
    frame = np.zeros((90, 320, 3), np.uint8)
    frame[:, :10] = 255
    assert Classifier(bundle, color="rgb").preprocess(frame)[:, 0].min() > 200


def test_options_set_channel_order_mean_and_std(source_model, tmp_path):
    mean = (0.1, 0.5, 0.9)
    result = run_fit_without_adaptation(tmp_path, source_model, color="bgr", mean=mean, std=0.5)
    inputs = normalize_images(IMAGES[..., ::-1], mean, 0.5)
    assert_bundle_matches_model(result.bundle, source_model, inputs)
    assert result.assumed == []
    assert run_fit_without_adaptation(tmp_path, source_model).assumed == ["color", "mean", "std"]


def test_grayscale_model_receives_luma(tmp_path):
    model = randomize_batchnorm(create_classifier(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU()))
    bundle = run_fit_without_adaptation(tmp_path, model, color="gray", mean=0.5, std=0.25).bundle
    luma = (IMAGES @ np.float32([0.299, 0.587, 0.114]))[..., None]
    assert_bundle_matches_model(bundle, model, normalize_images(luma, 0.5, 0.25))


def test_crop_applies_only_to_frames_of_the_same_aspect_ratio(source_model, tmp_path):
    result = run_fit_without_adaptation(tmp_path, source_model, crop=(4, 8, 24, 16), size=(24, 16))
    inputs = normalize_images(IMAGES[:, 8:24, 4:28])
    assert_bundle_matches_model(result.bundle, source_model, inputs)
    with pytest.raises(ImageError, match="set on 32x32 frames"):
        predict_scores(result.bundle, [np.zeros((48, 64, 3), np.uint8)])


def test_with_crop_replaces_center_crop_at_both_sizes(tmp_path):
    write_timm_directory(tmp_path / "lab", crop_pct=0.8, crop_mode="center")
    source = load_source_model(tmp_path / "lab", None, None, InputOptions(size=16))
    crop = Crop(4, 8, 24, 16, 32, 32)
    cropped = source.with_crop(crop)
    for preprocessing, width in (
        (cropped.inputs.preprocessing, 16),
        (cropped.native_preprocessing, 32),
    ):
        assert preprocessing.width == width
        assert preprocessing.crop == crop
        assert preprocessing.crop_pct == 1
    assert source.inputs.preprocessing.crop is None
    assert source.with_crop(None).inputs.preprocessing.crop_pct == 0.8


def test_source_model_copy_shares_no_weights(source_model):
    source = load_source_model(source_model, None, CLASSES, InputOptions(size=32))
    images = torch.from_numpy(IMAGES)
    expected = source.network(images)
    clone = source.copy()
    assert clone.network(images).equal(expected)
    for tensor in clone.network.state_dict().values():
        tensor.zero_()
    assert source.network(images).equal(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--model", "resnet81"], "Did you mean 'resnet18'"),
        (["--model", "torchvision:nothing"], "torchvision model"),
        (["--model", "resnet18"], "do not match the network"),
        (["--model", "absent.py:build"], "absent.py does not exist"),
        (["--model", "model.onnx"], "model.onnx does not exist"),
        (["--weights", "absent.pt"], "absent.pt does not exist"),
        (["--mean", "123,116,103"], "--mean must be for pixels scaled to [0, 1]"),
        (["--size", "0"], "--size must be at least 1"),
        (["--color", "gray"], "Check --size and --color"),
        (["--crop", "10,10,30,30"], "does not lie inside the 32x32"),
        (["--device", "cuda:99"], "not available"),
        (["--vectors", "0"], "--vectors must be"),
    ],
)
def test_cli_explains_invalid_option(
    options, message, custom_model_args, support_directory, tmp_path
):
    bundle = tmp_path / "out"
    arguments = ["fit", "--support", support_directory, "--classes", "a,b,c", "--out", bundle]
    assert message in run_cli_expecting_error(*arguments, *custom_model_args, *options)
    assert not bundle.exists()


def test_cli_explains_failed_download(support_directory, tmp_path):
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    code = "from edgeadapt.cli import main; main()"
    result = run_python(code, "fit", "--support", support_directory, cwd=tmp_path, env=environment)
    assert result.returncode == 1
    assert "Cannot download the weights" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("model", "function"),
    [("zzzzzz", "timm.list_models()"), ("torchvision:zzzzzz", "torchvision.models.list_models()")],
)
def test_unknown_model_error_names_listing_function(model, function):
    with pytest.raises(EdgeAdaptError) as raised:
        load_source_model(model, None, None, InputOptions())
    assert function in str(raised.value)


def test_fit_rejects_channels_last_input_size(support_directory, tmp_path):
    model = timm.create_model("test_resnet", num_classes=3)
    timm.models._hub.save_for_hf(model, tmp_path / "model", safe_serialization=True)
    config_path = tmp_path / "model" / "config.json"
    config = json.loads(config_path.read_text())
    config["pretrained_cfg"]["input_size"] = [32, 32, 3]
    config_path.write_text(json.dumps(config))
    with pytest.raises(EdgeAdaptError, match=r"input_size must be .* got \[32, 32, 3\]"):
        run_fit(support_directory, tmp_path / "model", tmp_path / "out", size=None)


def test_fit_names_argument_of_wrong_type(source_model, support_directory, tmp_path):
    with pytest.raises(EdgeAdaptError, match=r"model must be .* type OrderedDict"):
        run_fit(support_directory, source_model.state_dict(), tmp_path / "out")
    with pytest.raises(EdgeAdaptError, match=r"support must be a path, or .* got None"):
        run_fit(None, source_model, tmp_path / "out")
    with pytest.raises(EdgeAdaptError, match="validation must be a path"):
        run_fit(support_directory, source_model, tmp_path / "out", validation=True)


@pytest.mark.parametrize("labels", [CLASSES, dict(enumerate(CLASSES))])
def test_directory_reads_legacy_timm_config(labels, tmp_path):
    write_timm_directory(tmp_path / "lab")
    config = {"architecture": "test_resnet", "num_classes": 3, "labels": labels, **TIMM_CONFIG}
    (tmp_path / "lab" / "config.json").write_text(json.dumps(config))
    assert load_model(tmp_path / "lab").labels == CLASSES


@pytest.mark.parametrize("is_stale", [True, False])
def test_directory_reconciles_input_size_and_model_args(is_stale, tmp_path):
    arguments = {"img_size": 32, "in_chans": 1}
    model = timm.create_model("test_vit", num_classes=3, **arguments)
    input_size = [3, 160, 160] if is_stale else [1, 32, 32]
    config = {
        "architecture": "test_vit",
        "num_classes": 3,
        "model_args": arguments if is_stale else {},
        "pretrained_cfg": {"input_size": input_size, "fixed_input_size": True},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(model.state_dict(), tmp_path / "model.safetensors")
    inputs = load_model(tmp_path, classes=CLASSES).inputs
    assert (inputs.preprocessing.width, inputs.normalization.color) == (32, "gray")


@pytest.mark.parametrize("leading_names", [[], ["background"]])
def test_model_with_imagenet_names_is_backbone_unless_classes_are_given(leading_names, tmp_path):
    labels = [*leading_names, "tench", "goldfish", *(f"class {index}" for index in range(998))]
    write_timm_directory(tmp_path / "lab", labels, crop_pct=0.875, crop_mode="center")
    backbone = load_model(tmp_path / "lab")
    assert (backbone.labels, backbone.inputs.preprocessing.resize) == ([], "squash")
    classifier = load_model(tmp_path / "lab", classes=labels)
    assert (classifier.labels, classifier.inputs.preprocessing.resize) == (labels, "center")
