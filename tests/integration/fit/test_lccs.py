"""The `lccs` method against its formulas, and the properties that it shares with `auto`."""

import copy
import functools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import edgeadapt
from edgeadapt.engine import device
from edgeadapt.methods import batchnorm_statistics
from runtime_fixtures import CLASSES, SHARED_DIRECTORY, needs_shared, read_directory_contents
from support.datasets import generate_labeled_images, normalize_images, write_class_directories
from support.models import create_classifier, load_adapted_model, run_fit
from support.reference import predict_scores

run_lccs_fit = functools.partial(run_fit, method="lccs")
both_methods = pytest.mark.parametrize("method", ["lccs", "auto"])


@pytest.fixture
def model(model_with_shifted_statistics):
    return model_with_shifted_statistics


@pytest.fixture
def disable_bfloat16(monkeypatch):
    monkeypatch.setattr(device, "supports_bfloat16", lambda _: False)


def pair_batchnorm_layers(actual_model, expected_model):
    pairs = zip(actual_model.modules(), expected_model.modules(), strict=True)
    return [pair for pair in pairs if isinstance(pair[0], nn.BatchNorm2d)]


def get_std(layer):
    return (layer.running_var + layer.eps).sqrt()


@torch.no_grad()
def mix_statistics_by_formula(model, mix, images):
    """Return a copy of a sequential `model` whose statistics are mixed with those of `images`."""
    model = copy.deepcopy(model)
    activations = normalize_images(images)
    for layer in model:
        if isinstance(layer, nn.BatchNorm2d):
            variance, mean = torch.var_mean(activations, (0, 2, 3), correction=0)
            mixed_std = (1 - mix) * get_std(layer) + mix * (variance + layer.eps).sqrt()
            layer.running_var = mixed_std**2 - layer.eps
            layer.running_mean = (1 - mix) * layer.running_mean + mix * mean
        activations = layer(activations)
    return model


@pytest.mark.usefixtures("disable_bfloat16")
def test_grid_search_selects_best_of_eleven_mixes(model, support_directory, tmp_path):
    result = run_lccs_fit(support_directory, model, tmp_path / "out", epochs=0, head="source")
    images, targets = generate_labeled_images(5)

    @torch.no_grad()
    def compute_loss(mix):
        logits = mix_statistics_by_formula(model, mix, images)(normalize_images(images))
        return float(F.cross_entropy(logits, targets))

    best_mix = min((index / 10 for index in range(11)), key=compute_loss)
    assert result.adaptation.mix == best_mix > 0
    adapted_model = load_adapted_model(model, result.bundle)
    expected_model = mix_statistics_by_formula(model, best_mix, images)
    for actual, expected in pair_batchnorm_layers(adapted_model, expected_model):
        torch.testing.assert_close(actual.running_mean, expected.running_mean, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(actual.running_var, expected.running_var, atol=1e-4, rtol=1e-4)


@pytest.mark.usefixtures("disable_bfloat16")
def test_chunked_statistics_match_single_pass(model, tmp_path, monkeypatch):
    support = write_class_directories(tmp_path / "shots", dict.fromkeys(CLASSES, 60))
    monkeypatch.setattr(batchnorm_statistics, "MAX_ACTIVATION_ELEMENTS", 30 * 8 * 16 * 16)
    result = run_lccs_fit(support, model, tmp_path / "out", epochs=0)
    images, _ = generate_labeled_images(60)
    adapted_model = load_adapted_model(model, result.bundle)
    expected_model = mix_statistics_by_formula(model, result.adaptation.mix, images)
    for actual, expected in pair_batchnorm_layers(adapted_model, expected_model):
        mean_error = (actual.running_mean - expected.running_mean) / get_std(expected)
        assert mean_error.abs().max() < 0.02
        assert (get_std(actual) / get_std(expected) - 1).abs().max() < 0.02


@pytest.mark.usefixtures("disable_bfloat16")
@pytest.mark.parametrize("vectors", [1, 3, "90%", "all"])
def test_gradient_stage_lowers_loss_within_span(vectors, model, support_directory, tmp_path):
    images, targets = generate_labeled_images(5)
    losses = []
    for epochs in (0, 10):
        options = {"epochs": epochs, "vectors": vectors, "head": "source"}
        bundle = run_lccs_fit(support_directory, model, tmp_path / "out", **options).bundle
        losses.append(F.nll_loss(torch.tensor(predict_scores(bundle, images)).log(), targets))
    assert losses[1] < losses[0]
    adapted_model = load_adapted_model(model, bundle)
    with torch.no_grad():
        support_mean = model[0](normalize_images(images)).mean((0, 2, 3))
    basis = torch.stack([model[1].running_mean, support_mean], 1)
    mean = adapted_model[1].running_mean
    residual_norm = (basis @ torch.linalg.lstsq(basis, mean).solution - mean).norm()
    assert (residual_norm < 1e-5) == (vectors == 1)
    for name, parameter in adapted_model.named_parameters():
        assert parameter.equal(model.get_parameter(name))


def test_centroid_head_scores_by_cosine_similarity(model, support_directory, tmp_path):
    result = run_lccs_fit(support_directory, model, tmp_path / "out")
    assert result.adaptation.head == "centroid"
    backbone = load_adapted_model(model, result.bundle)[:-1].requires_grad_(False)
    support_features = backbone(normalize_images(generate_labeled_images(5)[0]))
    centroids = F.normalize(F.normalize(support_features).view(3, 5, -1).mean(1))
    queries = np.random.default_rng(0).integers(0, 256, (20, 32, 32, 3), np.uint8)
    similarities = F.normalize(backbone(normalize_images(queries))) @ centroids.T
    logits = np.log(predict_scores(result.bundle, queries))
    actual = logits - logits[:, :1]
    expected = (similarities - similarities[:, :1]).numpy()
    np.testing.assert_allclose(actual, expected * np.ptp(actual) / np.ptp(expected), atol=1e-3)


@pytest.mark.parametrize("head", [None, "source", "centroid", "finetuned"])
@pytest.mark.parametrize("counts", [(1, 1, 1), (11, 11, 11), (1, 4, 20)])
def test_lccs_corrects_shift_with_any_head_and_shot_count(head, counts, model, tmp_path):
    support = write_class_directories(tmp_path / "shots", dict(zip(CLASSES, counts, strict=True)))
    result = run_lccs_fit(support, model, tmp_path / "out", head=head)
    assert result.adaptation.head == (head or ("centroid" if min(counts) >= 5 else "source"))
    images, targets = generate_labeled_images(20, seed=1)
    assert (predict_scores(result.bundle, images).argmax(1) == targets.numpy()).mean() > 0.95


@both_methods
def test_seed_determines_model(method, model, support_directory, tmp_path):
    def fit_onnx_bytes(name, seed):
        result = run_fit(support_directory, model, tmp_path / name, method=method, seed=seed)
        return read_directory_contents(result.bundle)["model.onnx"]

    assert fit_onnx_bytes("a", 1) == fit_onnx_bytes("b", 1) != fit_onnx_bytes("c", 2)


@both_methods
def test_fit_preserves_caller_module_and_rng_state(method, model, support_directory, tmp_path):
    initial_state = copy.deepcopy(model.train().state_dict())
    rng_state = torch.get_rng_state()
    run_fit(support_directory, model, tmp_path / "out", method=method)
    assert all(initial_state[key].equal(value) for key, value in model.state_dict().items())
    assert model.training
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert torch.get_rng_state().equal(rng_state)


@both_methods
def test_dead_channels_give_finite_scores(method, model, support_directory, tmp_path):
    model[0].weight.data[:3] = 0
    model[1].running_var[:2] = 0
    model[1].running_mean[:2] = 0
    result = run_fit(support_directory, model, tmp_path / "out", method=method)
    assert np.isfinite(predict_scores(result.bundle, generate_labeled_images(2)[0])).all()


@both_methods
def test_bfloat16_matches_float32(method, model, support_directory, tmp_path, monkeypatch):
    images, _ = generate_labeled_images(5, seed=1)
    scores = {}
    for is_supported in (False, True):  # Emulated on a CPU that lacks it.
        monkeypatch.setattr(device, "supports_bfloat16", lambda _, value=is_supported: value)
        result = run_fit(support_directory, model, tmp_path / "out", method=method)
        scores[result.device] = predict_scores(result.bundle, images)
    np.testing.assert_allclose(scores["cpu in bfloat16"], scores["cpu in float32"], atol=0.02)


def test_lccs_rejects_model_without_batchnorm(support_directory, tmp_path):
    model = create_classifier(nn.Conv2d(3, 8, 3), nn.ReLU())
    with pytest.raises(edgeadapt.EdgeAdaptError, match="no BatchNorm"):
        run_lccs_fit(support_directory, model, tmp_path / "out")


@needs_shared
def test_lccs_improves_pacs_sketch_accuracy_in_fp32_and_int8(tmp_path):
    dataset = SHARED_DIRECTORY / "data" / "pacs" / "sketch"
    support = tmp_path / "shots"
    rng = random.Random(0)
    for class_directory in sorted((dataset / "train").iterdir()):
        (support / class_directory.name).mkdir(parents=True)
        for path in rng.sample(sorted(class_directory.iterdir()), 5):
            (support / class_directory.name / path.name).symlink_to(path)
    bundle = tmp_path / "out"
    edgeadapt.fit(support, SHARED_DIRECTORY / "models" / "pacs-sketch", out=bundle, method="lccs")
    edgeadapt.export(bundle, precision="int8")
    fp32 = edgeadapt.evaluate(bundle, data=dataset / "test", precision="fp32")
    int8 = edgeadapt.evaluate(bundle, data=dataset / "test", precision="int8")
    assert fp32.accuracy > 0.68  # The source model scores 0.64.
    assert int8.accuracy > fp32.accuracy - 0.015
