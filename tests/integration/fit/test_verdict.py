"""The verdict of `fit`: its held-out images, its interval, and the fallback to the source model."""

import copy
import shutil

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.metrics import balanced_accuracy_score

import edgeadapt
from edgeadapt import EdgeAdaptError
from runtime_fixtures import CLASSES, generate_images
from support.cli import run_cli_json
from support.datasets import (
    generate_labeled_images,
    normalize_images,
    write_class_directories,
    write_images,
)
from support.models import run_fit
from support.reference import predict_scores, predict_torch_scores

STATED_INPUT = {"color": "rgb", "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


@pytest.fixture
def validation_directory(tmp_path):
    return write_class_directories(tmp_path / "validation", dict.fromkeys(CLASSES, 20), seed=1)


def create_near_duplicate(image, rng):
    shifted = np.roll(image, rng.integers(-1, 2, 2), (0, 1))
    return (shifted + rng.normal(0, 3, image.shape)).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("method", ["auto", "lccs"])
def test_verdict_matches_source_and_bundle_on_validation_set(
    method, model_with_shifted_statistics, support_directory, validation_directory, tmp_path
):
    model = model_with_shifted_statistics
    model[-1].bias.data[0] += 8
    result = run_fit(
        support_directory,
        model,
        tmp_path / "out",
        validation=validation_directory,
        method=method,
        **STATED_INPUT,
    )
    verdict = result.verdict
    images, targets = generate_labeled_images(20, seed=1)
    source_predictions = predict_torch_scores(model, normalize_images(images)).argmax(1)
    accuracy = edgeadapt.evaluate(result.bundle, data=validation_directory).balanced_accuracy
    assert verdict.before == pytest.approx(balanced_accuracy_score(targets, source_predictions))
    assert (verdict.after, verdict.outcome) == (pytest.approx(accuracy), "better")
    expected_interval = stats.binomtest(round(accuracy * 60), 60).proportion_ci(0.9, "wilson")
    assert (verdict.low, verdict.high) == pytest.approx(expected_interval)
    cost = edgeadapt.export(result.bundle).costs["int8"]
    int8_result = edgeadapt.evaluate(
        result.bundle, data=validation_directory, precision="int8", backend="cpu"
    )
    assert cost.fp32_balanced_accuracy == pytest.approx(accuracy)
    assert cost.variant_balanced_accuracy == pytest.approx(int8_result.balanced_accuracy)


def test_verdict_is_not_better_against_source_that_may_be_misfed(
    source_model, support_directory, validation_directory, tmp_path
):
    model = copy.deepcopy(source_model)
    model[-1].weight.data.zero_()  # No input normalization can confirm this model.
    options = {"validation": validation_directory}
    guessed = run_fit(support_directory, model, tmp_path / "out", **options).verdict
    stated = run_fit(support_directory, model, tmp_path / "out", **options, **STATED_INPUT).verdict
    assert (guessed.outcome, stated.outcome) == ("unclear", "better")
    assert "scaling is a guess" in guessed.summary


def test_cross_validation_requires_auto_and_accepts_one_shot(custom_model_args, tmp_path):
    large_support = write_class_directories(tmp_path / "large", dict.fromkeys(CLASSES, 10))
    command = ["fit", "--classes", ",".join(CLASSES), "--out", tmp_path / "out", *custom_model_args]
    verdict = run_cli_json(*command, "--support", large_support)["verdict"]
    assert verdict["low"] < verdict["after"] <= verdict["high"] == verdict["before"] == 1
    assert (verdict["basis"], verdict["count"]) == ("cross-validation", 30)
    small_support = write_class_directories(tmp_path / "small", dict.fromkeys(CLASSES, 1))
    small_verdict = run_cli_json(*command, "--support", small_support)["verdict"]
    assert (small_verdict["count"], small_verdict["recommendation"]) == (3, "label more")
    assert small_verdict["more_shots"] == dict.fromkeys(CLASSES, 4)
    assert run_cli_json(*command, "--support", large_support, "--method", "lccs")["verdict"] is None


@pytest.mark.parametrize("with_frames", [False, True])
def test_verdict_is_not_inflated_by_memorized_near_duplicates(with_frames, tmp_path):
    """The labels are arbitrary, so only leakage between folds could beat chance."""
    rng = np.random.default_rng(0)
    for index, image in enumerate(generate_images(0, 24, size=16).repeat(4, 1).repeat(4, 2)):
        duplicates = [create_near_duplicate(image, rng) for _ in range(3)]
        write_images(tmp_path / "shots" / "ab"[index % 2], duplicates)
        write_images(tmp_path / "frames", [create_near_duplicate(image, rng)])
    model = torch.nn.Sequential(
        torch.nn.AvgPool2d(8),
        torch.nn.Flatten(),
        torch.nn.Linear(192, 128),
        torch.nn.Linear(128, 1000),
    )
    options = {"unlabelled": tmp_path / "frames", "teacher": "none"} if with_frames else {}
    result = run_fit(tmp_path / "shots", model, tmp_path / "out", classes=None, size=64, **options)
    assert edgeadapt.evaluate(result.bundle, data=tmp_path / "shots").accuracy > 0.9
    assert (result.verdict.count, result.verdict.scenes) == (72, 24)
    assert result.verdict.low < 0.5
    assert (result.verdict.outcome, result.verdict.recommendation) == ("unclear", "label more")


def test_fit_keeps_source_when_adaptation_is_significantly_worse(
    source_model, validation_directory, tmp_path
):
    mislabeled = write_class_directories(tmp_path / "mislabeled", dict.fromkeys(CLASSES[::-1], 5))
    # The color is stated, because BGR input would explain the reversed labels.
    options = {"validation": validation_directory, "head": "centroid", "color": "rgb"}
    result = run_fit(mislabeled, source_model, tmp_path / "out", **options)
    verdict = result.verdict
    assert (verdict.outcome, verdict.after, verdict.before) == ("source kept", 1, 1)
    assert verdict.rejected < 0.5
    assert "keeps the source model" in verdict.summary
    images, _ = generate_labeled_images(5, seed=2)
    expected = predict_torch_scores(source_model, normalize_images(images))
    np.testing.assert_allclose(predict_scores(result.bundle, images), expected, atol=1e-4)


def test_verdict_excludes_shots_from_validation_set(
    source_model, support_directory, validation_directory, tmp_path
):
    out = tmp_path / "out"
    shutil.copytree(support_directory / CLASSES[0], validation_directory / CLASSES[0] / "copies")
    result = run_fit(
        support_directory, source_model, out, validation=validation_directory, method="lccs"
    )
    assert (result.shots_in_validation, result.verdict.count) == (5, 60)
    with pytest.raises(EdgeAdaptError, match="is also a s"):
        run_fit(support_directory, source_model, out, validation=support_directory)


def test_calibration_lowers_confidence_after_validation_errors(
    source_model, support_directory, validation_directory, tmp_path
):
    images, _ = generate_labeled_images(5, seed=2)

    def compute_mean_confidence():
        result = run_fit(
            support_directory, source_model, tmp_path / "out", validation=validation_directory
        )
        return predict_scores(result.bundle, images).max(1).mean()

    assert compute_mean_confidence() > 0.9
    for index, name in enumerate(CLASSES):
        write_images(validation_directory / name, generate_images((index + 1) % 3, 10, seed=3))
    assert compute_mean_confidence() == pytest.approx(2 / 3, abs=0.15)
