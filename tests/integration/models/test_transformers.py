"""Hugging Face `transformers` classifiers, compared with that library's own outputs."""

import json
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import edgeadapt
from edgeadapt import EdgeAdaptError
from edgeadapt.config import ExportOptions, FitOptions
from edgeadapt.models.loading.architectures import Architecture
from edgeadapt.workflows.fleet.job_config import create_job_config
from edgeadapt.workflows.fleet.worker import ModelCache
from runtime_fixtures import CLASSES
from support.models import load_model, randomize_batchnorm, run_fit
from support.parity import IMAGES, compute_source_scores
from support.reference import compute_recalls, predict_scores
from support.transformers_files import (
    compute_library_scores,
    create_resnet,
    create_vit,
    write_transformers_directory,
)

transformers = pytest.importorskip("transformers")


def update_config(directory, **fields):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize("create_model", [create_resnet, create_vit])
def test_directory_fits_exports_and_refits(create_model, support_directory, tmp_path):
    model = randomize_batchnorm(create_model())
    directory = write_transformers_directory(tmp_path / "lab", model)
    source = load_model(directory)
    assert (source.labels, source.inputs.assumed_options) == (CLASSES, [])
    expected = compute_library_scores(model, IMAGES)
    np.testing.assert_allclose(compute_source_scores(source, IMAGES), expected, atol=1e-5)

    bundle = run_fit(support_directory, directory, tmp_path / "out", classes=None, size=None).bundle
    assert compute_recalls(bundle).mean() > 0.9
    assert "int8" in edgeadapt.export(bundle, precision="int8").variants
    directory.rename(tmp_path / "moved")
    expected = predict_scores(bundle, IMAGES, precision="fp32")
    np.testing.assert_allclose(
        compute_source_scores(load_model(bundle), IMAGES), expected, atol=1e-4
    )


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ConvNext", {"size": {"shortest_edge": 56}, "crop_pct": 0.875}),
        ("DeiT", {"size": 64, "crop_size": 56}),
        ("MobileViT", {"size": {"shortest_edge": 64}, "crop_size": 56}),
        ("EfficientNet", {"size": {"height": 48, "width": 64}, "rescale_offset": True}),
        ("ViT", {"size": 64, "do_rescale": False, "do_normalize": False}),
    ],
)
def test_preprocessing_matches_image_processor(name, settings, tmp_path):
    if settings.get("rescale_offset"):
        settings = settings | {"rescale_factor": 2 / 255}
    processor = getattr(transformers, f"{name}ImageProcessor")(**settings)
    source = load_model(write_transformers_directory(tmp_path, create_resnet(), processor))
    horizontal, vertical = np.meshgrid(np.linspace(0, 255, 512), np.linspace(0, 255, 256))
    frame = np.dstack([horizontal, vertical, vertical / 3]).astype(np.uint8)
    expected = processor(Image.fromarray(frame), return_tensors="pt")["pixel_values"]
    image = source.inputs.preprocessing.apply(frame, "rgb")
    normalization = source.network.input_normalization
    errors = (normalization(torch.tensor(image[None])) - expected) / normalization.scale
    assert errors.abs().mean() < 1  # In pixel values from 0 to 255.


def test_directory_without_image_processor_assumes_scaling(tmp_path):
    create_vit().save_pretrained(tmp_path)
    inputs = load_model(tmp_path).inputs
    assert (inputs.preprocessing.width, inputs.assumed_options) == (32, ["mean", "std"])


def test_placeholder_labels_require_classes(tmp_path):
    directory = write_transformers_directory(tmp_path, create_vit(id2label=None, num_labels=3))
    with pytest.raises(EdgeAdaptError, match="List all 3"):
        load_model(directory)
    assert load_model(directory, classes=CLASSES).labels == CLASSES


def test_directory_without_head_is_backbone(tmp_path):
    directory = write_transformers_directory(tmp_path, create_vit().vit)
    assert load_model(directory).labels == []


def test_directory_with_missing_layer_is_rejected(tmp_path):
    update_config(write_transformers_directory(tmp_path, create_vit()), num_hidden_layers=2)
    with pytest.raises(EdgeAdaptError, match="its weights lack"):
        load_model(tmp_path)


@pytest.mark.parametrize("file_name", ["model.safetensors", "best.pt"])
def test_weights_replace_those_of_directory(file_name, tmp_path):
    directory = write_transformers_directory(tmp_path / "base", create_vit())
    model = create_vit(id2label=None, num_labels=2)
    model.save_pretrained(tmp_path / "tuned")
    torch.save({"model": model.state_dict()}, tmp_path / "tuned" / "best.pt")
    source = load_model(directory, tmp_path / "tuned" / file_name, ["a", "b"])
    expected = compute_library_scores(model, IMAGES)
    np.testing.assert_allclose(compute_source_scores(source, IMAGES), expected, atol=1e-5)


def test_fleet_transfers_image_processor(tmp_path):
    directory = write_transformers_directory(tmp_path / "lab", create_resnet())
    expected = load_model(directory).inputs
    job_config = create_job_config(FitOptions(model=directory), ExportOptions()).embed_model_files()
    directory.rename(tmp_path / "moved")
    model_cache = ModelCache(job_config)
    assert model_cache.get_source_model().inputs == expected
    model_cache.close()


def test_repository_code_is_never_executed(tmp_path):
    directory = write_transformers_directory(tmp_path / "lab", create_vit())
    marker = tmp_path / "executed"
    (directory / "custom.py").write_text(f"open({str(marker)!r}, 'w').close()")
    auto_map = dict.fromkeys(["AutoConfig", "AutoModelForImageClassification"], "custom.Model")
    update_config(directory, auto_map=auto_map, attn_implementation="unknown")
    source = load_model(directory)
    assert not {"auto_map", "attn_implementation"} & source.architecture.arguments.keys()
    update_config(directory, model_type="custom")
    with pytest.raises(EdgeAdaptError, match="code from its own repository"):
        load_model(directory)
    assert not marker.exists()


def test_stored_architecture_must_name_image_classifier():
    with pytest.raises(EdgeAdaptError, match="no image classifier named 'Trainer'"):
        Architecture("transformers", "Trainer", {"num_classes": 2}).build()


def test_missing_extra_error_gives_install_command(tmp_path, monkeypatch):
    directory = write_transformers_directory(tmp_path, create_vit())
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(EdgeAdaptError, match=r"pip install '\.\[transformers\]'"):
        load_model(directory)
