"""A deployed model file does not reveal the support images."""

import base64
import copy
import json
import shutil

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional as F

import edgeadapt
from edgeadapt.engine.device import DeviceContext
from edgeadapt.methods.feature_pooling import create_feature_projection
from edgeadapt.models.classifier import ImageClassifier
from edgeadapt.models.head_extraction import attach_source_head
from edgeadapt.models.normalization import Normalization
from edgeadapt_runtime import Classifier
from runtime_fixtures import CLASSES, FORMAT_2_BUNDLE, FRAMES, generate_images
from support.datasets import (
    MEAN,
    STD,
    generate_labeled_images,
    normalize_images,
    write_class_directories,
)
from support.models import load_adapted_model, run_fit
from support.reference import predict_scores


class ChannelsLast(nn.Module):
    def forward(self, features):
        return features.permute(0, 2, 3, 1)


def create_flattening_model(source_model, channels_last):
    """Return the trained convolutions, with their linear layer spread over the 8 x 8 positions."""
    source = copy.deepcopy(source_model)
    weight = source[-1].weight.data[:, :, None].expand(-1, -1, 64) / 64
    head = nn.Linear(16 * 64, 3)
    head.weight.data = (weight.transpose(1, 2) if channels_last else weight).flatten(1).clone()
    head.bias.data = source[-1].bias.data
    order = ChannelsLast() if channels_last else nn.Identity()
    return nn.Sequential(*source[:6], order, nn.Flatten(), head).eval()


def measure_reconstruction(body, rows, images):
    """Optimize an input to match each row, and return its best correlation with any image.

    The attack is given the images' block size, which makes it stronger.
    """
    blocks = torch.zeros(len(rows), 3, 8, 8, requires_grad=True)
    optimizer = torch.optim.Adam([blocks], 0.1)
    for _ in range(100):
        optimizer.zero_grad()
        inputs = F.interpolate(blocks, scale_factor=4)
        (-F.cosine_similarity(body(inputs), rows).mean()).backward()
        optimizer.step()

    def extract_pattern(pixels):
        return F.normalize((pixels - pixels.mean((2, 3), keepdim=True)).flatten(1))

    correlations = extract_pattern(inputs.detach()) @ extract_pattern(normalize_images(images)).T
    return float(correlations.max())


def read_info(path):
    (entry,) = (item for item in onnx.load(path).metadata_props if item.key == "edgeadapt.info")
    return json.loads(entry.value)


@pytest.mark.parametrize("channels_last", [False, True])
def test_centroids_of_flattened_features_do_not_reconstruct_shots(
    channels_last, source_model, tmp_path
):
    model = create_flattening_model(source_model, channels_last)
    support = write_class_directories(tmp_path / "shots", dict.fromkeys(CLASSES, 1))
    shots = generate_labeled_images(1)[0]
    options = {"method": "lccs", "epochs": 0, "head": "centroid"}
    bundle = run_fit(support, model, tmp_path / "out", **options).bundle
    body = load_adapted_model(model, bundle)[:-1].requires_grad_(False)
    # The control: the attack does recover the shots from their own features.
    assert measure_reconstruction(body, body(normalize_images(shots)), shots) > 0.4
    tensors = map(onnx.numpy_helper.to_array, onnx.load(bundle / "model.onnx").graph.initializer)
    (weight,) = (torch.tensor(tensor) for tensor in tensors if tensor.size == 3 * 1024)
    weight = weight if len(weight) == 3 else weight.T
    assert measure_reconstruction(body, weight, shots) < 0.2
    images, targets = generate_labeled_images(20, seed=5)
    assert (predict_scores(bundle, images).argmax(1) == targets.numpy()).mean() > 0.95


def test_ridge_head_on_projected_features_does_not_reconstruct_shots(source_model):
    body = create_flattening_model(source_model, channels_last=False)
    model = ImageClassifier(body, Normalization("rgb", MEAN, STD), width=32)
    attach_source_head(model, 32, 32)
    shots = generate_labeled_images(1)[0]
    features = body[:-1](normalize_images(shots))
    projection = create_feature_projection(
        model, torch.tensor(shots), DeviceContext(torch.device("cpu"), False, 8)
    )
    assert torch.allclose(model.head(projection(features)), model.head(features), atol=1e-4)
    raw_update, projected_update = (
        torch.linalg.solve(inputs @ inputs.T + 0.1 * torch.eye(3), inputs)
        for inputs in (features, projection(features))
    )
    assert measure_reconstruction(body[:-1], raw_update, shots) > 0.3
    assert measure_reconstruction(body[:-1], projected_update, shots) < 0.2


@pytest.mark.parametrize("head", ["centroid", "finetuned"])
def test_new_class_is_learned_on_flattened_features(head, source_model, tmp_path):
    model = create_flattening_model(source_model, channels_last=False)
    counts = {CLASSES[0]: 5, CLASSES[1]: 0, CLASSES[2]: 0, "yellow lamp": 5}
    support = write_class_directories(tmp_path / "shots", counts)
    bundle = run_fit(support, model, tmp_path / "out", method="lccs", epochs=0, head=head).bundle
    images, targets = generate_labeled_images(20, seed=5, class_count=4)
    is_correct = predict_scores(bundle, images).argmax(1) == targets.numpy()
    assert is_correct.reshape(4, 20).mean(1).min() >= 0.8


@pytest.mark.parametrize("shot_count", [1, 7])
def test_metadata_has_only_means_of_five_or_more_images(shot_count, source_model, tmp_path):
    support = write_class_directories(tmp_path / "shots", dict.fromkeys(CLASSES, shot_count))
    model = create_flattening_model(source_model, channels_last=False)
    bundle = run_fit(support, model, tmp_path / "out", method="lccs", epochs=0).bundle
    monitors = read_info(bundle / "model.onnx")["monitors"]
    # Less than one feature map of 1,024 float32 values per group, apart from fixed-size aggregates.
    assert len(json.dumps(monitors["appearance"])) < 5000
    encoded_means = monitors["embedding"]["group_means"] if monitors["embedding"] else ""
    group_means = np.frombuffer(base64.b64decode(encoded_means), "<f4").reshape(-1, 128)
    assert len(group_means) == 3 * shot_count // 5
    # One image's sketch has norm 1, and a mean of different images has less.
    assert (np.linalg.norm(group_means, axis=1) < 0.999).all()


def test_export_removes_rows_of_format_2_bundle(tmp_path):
    bundle = shutil.copytree(FORMAT_2_BUNDLE, tmp_path / "adapted")
    edgeadapt.export(bundle, deploy=tmp_path / "deploy", triton=tmp_path / "triton")
    released_paths = FORMAT_2_BUNDLE.glob("*.onnx")
    rows = [row.encode() for path in released_paths for row in read_info(path)["expected"]["rows"]]
    paths = list(tmp_path.rglob("*.onnx"))
    assert len(paths) == 9
    for path in paths:
        assert not any(row in path.read_bytes() for row in rows)
    for precision in ("fp32", "int8"):
        expected = predict_scores(FORMAT_2_BUNDLE, FRAMES, precision=precision, backend="cpu")
        actual = predict_scores(tmp_path / "deploy", FRAMES, precision=precision, backend="cpu")
        assert np.array_equal(actual, expected)
    classifier = Classifier(tmp_path / "deploy", color="rgb")
    shots = safetensors.torch.load_file(bundle / "private" / "samples.safetensors")["shots"].numpy()
    assert not any(result.unfamiliar for result in classifier.predict_batch(shots))
    assert classifier.predict(generate_images(0, 1)[0] * 0).unfamiliar
