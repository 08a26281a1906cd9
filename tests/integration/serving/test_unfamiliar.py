"""The `statistics` output, and out-of-distribution detection through `Result.unfamiliar`."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import fake_gpu
from edgeadapt_exporters.bundle.samples import BundleSamples
from edgeadapt_exporters.validation.embedding_calibration import calibrate_embeddings
from edgeadapt_exporters.validation.reference_statistics import measure_reference_statistics
from edgeadapt_runtime import Classifier
from edgeadapt_runtime.backends.onnxruntime_cpu import OnnxRuntimeCpuEngine
from edgeadapt_runtime.monitoring.ridge_subspace import RidgeSubspace
from runtime_fixtures import generate_images
from support.datasets import normalize_images
from support.models import load_adapted_model


@pytest.mark.parametrize("backend", ["cpu", "auto", "gpu", "tensorrt"])
def test_statistics_output_is_embedding(
    backend, monitored_bundle, source_model, held_out_images, monkeypatch
):
    uses_gpu = backend in ("gpu", "tensorrt")
    if uses_gpu:
        gpu = fake_gpu.install_fake_gpu(monkeypatch)
        fake_gpu.install_fake_onnxruntime_gpu(monkeypatch)
    images = held_out_images[:20]
    model = load_adapted_model(source_model, monitored_bundle)
    inputs = normalize_images(images)
    with torch.no_grad():
        expected = model[:-1](inputs)
    with Classifier(monitored_bundle, color="rgb", backend=backend, precision="fp32") as classifier:
        results = classifier.predict_batch(images[:15]) + list(map(classifier.predict, images[15:]))
    np.testing.assert_allclose([result.statistics for result in results], expected, atol=1e-4)
    if uses_gpu:
        assert gpu.violations == []


def test_ridge_subspace_residuals_match_explicit_leave_one_out_regression():
    ridge = 0.3
    samples = np.random.default_rng(0).normal(size=(12, 30))
    expected_residuals = []
    for index, sample in enumerate(samples):
        others = np.delete(samples, index, 0)
        basis = others - others.mean(0)
        centered = sample - others.mean(0)
        solution = np.linalg.solve(basis.T @ basis + ridge * np.eye(30), centered)
        expected = np.sqrt(ridge * centered @ solution)
        actual = RidgeSubspace(others, ridge).compute_residual(sample)
        assert actual == pytest.approx(expected, rel=1e-4)
        expected_residuals.append(expected)
    closed_form_residuals = RidgeSubspace(samples, ridge).leave_one_out_residuals
    assert closed_form_residuals == pytest.approx(expected_residuals, rel=0.1)


def test_unfamiliar_flags_blank_frames_and_unknown_class(classifier, held_out_images):
    def compute_unfamiliar_fraction(images):
        return np.mean([result.unfamiliar for result in classifier.predict_batch(images)])

    noise = np.random.default_rng(0).normal(0, 3, (32, 32, 3))
    colors = [0, 20, 128, 255, (185, 65, 65)]
    blank_frames = [(noise + color).clip(0, 255).astype(np.uint8) for color in colors]
    assert compute_unfamiliar_fraction(blank_frames) == 1
    assert compute_unfamiliar_fraction(held_out_images) < 0.1
    assert compute_unfamiliar_fraction(generate_images(3, 50)) > 0.8


@pytest.mark.parametrize("level", [0, 128, 255])
def test_unfamiliar_flags_half_covered_frames(level, classifier, held_out_images):
    images = held_out_images[:40].copy()
    for index, half in enumerate([np.s_[:16], np.s_[16:], np.s_[:, :16], np.s_[:, 16:]] * 10):
        images[index][half] = level
    assert all(result.unfamiliar for result in classifier.predict_batch(images))


def test_threshold_calibration_discounts_near_duplicates():
    """Many frames of a few scenes must not make every other scene out of distribution."""
    rng = np.random.default_rng(0)
    scenes = rng.normal(5, 1, (120, 40)).astype(np.float32)
    statistics = (scenes[:16].repeat(10, 0) + rng.normal(0, 0.1, (160, 40))).astype(np.float32)
    reference = calibrate_embeddings(statistics, statistics[:12])
    assert np.mean([reference.is_out_of_distribution(scene) for scene in scenes[16:]]) < 0.15
    assert reference.is_out_of_distribution(-scenes[0])


def test_reference_statistics_size_is_bounded_with_many_classes(monitored_bundle):
    images = np.random.default_rng(0).integers(256, size=(1100, 32, 32, 3), dtype=np.uint8)
    samples = replace(
        BundleSamples.read(monitored_bundle), support_images=images, support_targets=np.arange(1100)
    )
    engine = OnnxRuntimeCpuEngine(monitored_bundle / "model.onnx")
    reference = measure_reference_statistics(engine, samples)
    assert len(json.dumps(reference.to_json())) < 50_000
    flags = list(map(reference.embedding.is_out_of_distribution, engine.infer(images)[1]))
    assert np.mean(flags) < 0.1
