"""The `compare` command and function."""

import numpy as np
import pytest

import edgeadapt
from edgeadapt.config import COMPARED_METHODS
from runtime_fixtures import CLASSES, IMAGE_SIZE
from support.cli import run_cli, run_cli_expecting_error, run_cli_json
from support.datasets import generate_labeled_images, normalize_images, write_class_directories
from support.models import create_small_model, run_fit


def test_all_methods_are_evaluated_on_same_images(
    model_with_shifted_statistics, support_directory, tmp_path
):
    model = model_with_shifted_statistics
    data = write_class_directories(tmp_path / "data", dict.fromkeys(CLASSES, 10), seed=1)
    options = {"classes": CLASSES, "size": IMAGE_SIZE, "device": "cpu"}
    result = edgeadapt.compare(support_directory, data, model, methods="all", draws=1, **options)
    accuracies = {score.method: score.accuracy for score in result.methods}
    assert list(accuracies) == list(COMPARED_METHODS)
    images, targets = generate_labeled_images(10, seed=1)
    source_predictions = model(normalize_images(images)).argmax(1)
    assert accuracies["source"] == (source_predictions == targets).double().mean()
    for method in ("lccs", "auto"):
        bundle = run_fit(support_directory, model, tmp_path / method, method=method).bundle
        assert accuracies[method] == edgeadapt.evaluate(bundle, data=data).accuracy
        assert accuracies[method] > accuracies["source"]


def test_stream_order_affects_test_time_methods_but_not_lccs(
    custom_model_args, support_directory, tmp_path
):
    data = write_class_directories(tmp_path / "data", dict.fromkeys(CLASSES, 32), seed=1)
    command = ["compare", "--support", support_directory, "--data", data, *custom_model_args]
    command += ["--classes", ",".join(CLASSES), "--shots", 2, "--draws", 2]
    result = run_cli_json(*command, "--methods", "test-time-bn,tent,lccs", "--streams")
    assert (result["shots"], len(result["streams"])) == (6, 3 * 18)
    for stream in result["streams"]:
        if stream["method"] == "lccs":
            assert stream["changed"] == 0
        elif (stream["batch"], stream["imbalance"]) == (32, 1):
            assert (stream["accuracy"] < 0.7) == stream["by_class"]
    for score in result["methods"]:
        assert score["accuracy_std"] == pytest.approx(np.std(score["draws"], ddof=1))
    assert "source: 0 of" in run_cli(*command, "--methods", "source", "--streams").stdout
    assert "must be one of" in run_cli_expecting_error(*command, "--methods", "magic")


def test_methods_that_need_source_head_are_skipped_for_new_classes(tmp_path):
    support = write_class_directories(tmp_path / "shots", {"x": 3, "y": 3}, seed=0)
    data = write_class_directories(tmp_path / "data", {"x": 3, "y": 3}, seed=1)
    options = {"classes": CLASSES, "size": IMAGE_SIZE, "draws": 1, "methods": "source,l2-sp,flute"}
    result = edgeadapt.compare(support, data, create_small_model(), **options)
    assert list(result.skipped) == ["source"]
    assert [score.method for score in result.methods] == ["l2-sp", "flute"]
