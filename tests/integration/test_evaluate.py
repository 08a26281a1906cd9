"""`eval`, against scikit-learn's metrics."""

import json
import shutil

import numpy as np
import pytest
from sklearn import metrics

from runtime_fixtures import CLASSES
from support.cli import run_cli, run_cli_json
from support.datasets import generate_labeled_images, write_class_directories, write_images
from support.reference import predict_scores


@pytest.mark.parametrize("counts", [(9, 4, 6), (9, 0, 6)])
def test_eval_matches_scikit_learn(counts, exported_bundle, tmp_path):
    class_counts = dict(zip(CLASSES, counts, strict=True))
    data_directory = write_class_directories(tmp_path / "data", class_counts, seed=2)
    mislabeled = write_class_directories(tmp_path / "mislabeled", dict.fromkeys(CLASSES, 2), seed=3)
    shutil.copytree(mislabeled / CLASSES[1], data_directory / CLASSES[0] / "monday")
    shutil.copytree(mislabeled / CLASSES[0], data_directory / CLASSES[2] / "monday")
    output = run_cli("predict", exported_bundle, data_directory, "--json").stdout
    records = [json.loads(line) for line in output.splitlines()]
    targets = [next(name for name in CLASSES if name in record["input"]) for record in records]
    predictions = [record["label"] for record in records]
    result = run_cli_json("eval", exported_bundle, "--data", data_directory)
    averaging = {"labels": sorted(set(targets)), "average": "macro"}
    assert result["count"] == sum(counts) + 4
    assert result["accuracy"] == pytest.approx(metrics.accuracy_score(targets, predictions))
    assert result["balanced_accuracy"] == pytest.approx(
        metrics.recall_score(targets, predictions, **averaging)
    )
    assert result["macro_f1"] == pytest.approx(metrics.f1_score(targets, predictions, **averaging))
    assert {"actual": CLASSES[0], "predicted": CLASSES[1], "count": 2} in result["confusions"]


def test_eval_reports_threshold_errors_and_calibration_error(exported_bundle, tmp_path):
    images, _ = generate_labeled_images(20, seed=2)
    weights = np.linspace(0, 0.7, 60)[:, None, None, None]
    blends = ((1 - weights) * images + weights * np.roll(images, 20, 0)).astype(np.uint8)
    for name, class_images in zip(CLASSES, np.split(blends, 3), strict=True):
        write_images(tmp_path / name, class_images)
    scores = predict_scores(exported_bundle, blends, precision="fp32")
    targets = np.arange(60) // 20
    result = run_cli_json("eval", exported_bundle, "--data", tmp_path, "--precision", "fp32")
    assert any(row["misses"] and row["false_alarms"] == 0 for row in result["thresholds"])
    for row in result["thresholds"]:
        index = CLASSES.index(row["label"])
        matrix = metrics.confusion_matrix(targets == index, scores[:, index] >= row["threshold"])
        assert (row["misses"], row["false_alarms"]) == (matrix[1, 0], matrix[0, 1])
        assert (row["miss_rate"], row["false_alarm_rate"]) == (matrix[1, 0] / 20, matrix[0, 1] / 40)
    is_correct = scores.argmax(1) == targets
    confidences = scores.max(1)
    bin_masks = [(confidences * 10).astype(int) == index for index in range(10)]
    weighted_errors = [
        mask.mean() * abs(is_correct[mask].mean() - confidences[mask].mean())
        for mask in bin_masks
        if mask.any()
    ]
    assert result["calibration_error"] == pytest.approx(sum(weighted_errors), abs=1e-4)


def test_eval_ignores_system_files_and_symlink_cycles(exported_bundle, support_directory, tmp_path):
    data_directory = shutil.copytree(support_directory, tmp_path / "data")
    for name in (".DS_Store", "._000.png", "Thumbs.db", ".hidden/x.png", "__MACOSX/x.png"):
        for directory in (data_directory, data_directory / CLASSES[0]):
            (directory / name).parent.mkdir(exist_ok=True)
            (directory / name).write_text("not an image")
    (data_directory / CLASSES[0] / "cycle").symlink_to(data_directory)
    assert run_cli_json("eval", exported_bundle, "--data", data_directory)["count"] == 15
