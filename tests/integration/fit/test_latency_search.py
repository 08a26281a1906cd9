"""The `latency` option, with fake timings so that no test depends on this machine's speed."""

import json
from dataclasses import replace

import pytest

from edgeadapt import EdgeAdaptError
from edgeadapt.workflows import latency_search
from edgeadapt_exporters.variant_builder import VARIANT_RECIPES
from edgeadapt_runtime import Classifier
from support.datasets import generate_labeled_images, write_images
from support.models import run_fit
from support.reference import compute_recalls


@pytest.fixture(autouse=True)
def fake_latencies(monkeypatch):
    """Report one millisecond per input row in fp32, and half of that in int8."""
    measure_frame_latencies = latency_search.measure_frame_latencies

    def compute_fake_latencies(bundle, frame_size):
        height = Classifier(bundle, backend="cpu", precision="fp32").preprocessing.height
        return [
            replace(latency, latency_ms=height / (2 if latency.variant == "int8" else 1))
            for latency in measure_frame_latencies(bundle, frame_size, "cpu")
        ]

    monkeypatch.setattr(latency_search, "measure_frame_latencies", compute_fake_latencies)


def fail_int8_gate(monkeypatch):
    recipe = VARIANT_RECIPES["int8"]
    impossible_limits = replace(recipe.limits, mean_total_variation=-1)
    monkeypatch.setitem(VARIANT_RECIPES, "int8", replace(recipe, limits=impossible_limits))


@pytest.mark.parametrize(("budget_ms", "expected_size"), [(100, (160, 80)), (35, (128, 64))])
def test_search_selects_largest_resolution_within_budget(
    budget_ms, expected_size, source_model, support_directory, tmp_path
):
    options = {"size": (160, 80), "latency": budget_ms, "frame": (320, 240)}
    result = run_fit(support_directory, source_model, tmp_path / "out", **options)
    preprocessing = Classifier(result.bundle, precision=result.latency.precision).preprocessing
    assert (preprocessing.width, preprocessing.height) == expected_size
    assert (result.latency.ms, result.latency.precision) == (expected_size[1] / 2, "int8")
    assert compute_recalls(result.bundle).min() == 1


def test_search_selects_smaller_resolution_when_int8_fails_gate(
    source_model, support_directory, tmp_path, monkeypatch
):
    fail_int8_gate(monkeypatch)
    result = run_fit(support_directory, source_model, tmp_path / "out", size=80, latency=52)
    assert (result.preprocessing.height, result.latency.precision) == (48, "fp32")
    assert not (result.bundle / "model.int8.onnx").exists()


def test_missed_budget_resizes_trained_network_and_reports_candidates(
    source_model, support_directory, tmp_path, monkeypatch
):
    frames = write_images(tmp_path / "frames", generate_labeled_images(5, seed=5)[0])
    options = {"size": 80, "latency": 52, "unlabelled": frames, "teacher": "none"}
    first = run_fit(support_directory, source_model, tmp_path / "first", **options)
    fail_int8_gate(monkeypatch)
    result = run_fit(support_directory, source_model, tmp_path / "out", **options)
    assert (first.preprocessing.height, result.preprocessing.height) == (80, 48)
    sample_ratio = result.adaptation.augmented_samples / first.adaptation.augmented_samples
    assert 1 < sample_ratio < 1.1
    assert compute_recalls(result.bundle).min() >= 0.95
    findings = json.loads((result.bundle / "private" / "findings.json").read_text())
    candidates = {item["size"][0]: item for item in findings["latency_candidates"]}
    assert [side for side, item in candidates.items() if item["selected"]] == [48]
    assert (candidates[48]["ms"], candidates[48]["accuracy"], candidates[80]["ms"]) == (48, 1, 80)


def test_impossible_budget_reports_best_latency(source_model, support_directory, tmp_path):
    with pytest.raises(EdgeAdaptError, match=r"best possible is 16\.00 ms .* 32x32"):
        run_fit(support_directory, source_model, tmp_path / "out", size=64, latency=10)
    assert not (tmp_path / "out").exists()
    with pytest.raises(EdgeAdaptError, match="latency must be a positive number"):
        run_fit(support_directory, source_model, tmp_path / "out", latency=float("nan"))
