"""Files that release 0.3.0 wrote stay usable, and new files have the same names and keys.

Never regenerate the fixtures. `support.compatibility` has the calls that wrote them.
"""

import contextlib
import dataclasses
import json
import os
import re
import shlex
import shutil

import numpy as np
import pytest

import edgeadapt
from edgeadapt_runtime import Classifier
from runtime_fixtures import CLASSES, FORMAT_2_BUNDLE, FRAMES, read_directory_contents
from support.annotation import AnnotationServer
from support.compatibility import (
    BUNDLE_NAMES,
    ONNX_MODEL,
    REGIONS,
    RELEASE_DIRECTORY,
    TRAINED_MODEL,
    VIDEO,
    collect_workspace,
    fit_bundle,
    list_files,
    read_schema,
    train_rbn_model,
)
from support.datasets import write_class_directories
from support.reference import predict_scores

BUNDLES = RELEASE_DIRECTORY / "bundles"
WORKSPACE = RELEASE_DIRECTORY / "workspace"
RELEASED_SCORES = json.loads((RELEASE_DIRECTORY / "bundle-scores.json").read_text())
# Undocumented keys that have been renamed since that release, by file and old key path.
RENAMED_KEYS = {
    "report.json": {
        "adaptation.need": "strength",
        "adaptation.views": "augmented_samples",
        "computed_on": "device",
        "lookalikes": "cross_class_duplicates",
        "normalisation": "normalization",
        "review": "error_analysis",
        "review.suspects": "label_issues",
        "review.suspects.looks_like": "predicted_label",
        "unlabelled.no_teacher": "teacher_skip_reason",
        "validation_left_out": "excluded_validation_images",
    },
    "training.json": {
        "computed_on": "device",
        "no_teacher": "teacher_skip_reason",
        "own_code": "needs_definition",
        "pictures": "image_count",
        "target_pictures": "target_image_count",
        "validation_pictures": "validation_image_count",
    },
}
# The metadata that bundle format 3 added or removed.
FORMAT_3_KEYS = tuple(
    f"edgeadapt.info.{key}" for key in ("expected", "monitors", "preprocessing.decoding")
)


# The keys that the result of `fit` has gained since that release.
ADDED_KEYS = (
    *("input_note", "preprocessing.decoding", "size_note", "student"),
    *("verdict.more_shots", "verdict.recommendation"),
    *("adapted", "latency_budget", "latency_candidates"),
    *("data_notes", "preprocessing.box_margin", "edgeadapt.info.preprocessing.box_margin"),
)


def read_common_schema(path):
    """Return the part of a file's schema that has neither been added nor removed since then."""
    return {
        key_path
        for key_path in read_schema(path)
        if not key_path.startswith(FORMAT_3_KEYS + ADDED_KEYS)
    }


def rename_key_path(key_path, renamed_keys):
    keys = key_path.split(".")
    return ".".join(
        renamed_keys.get(".".join(keys[: index + 1]), key) for index, key in enumerate(keys)
    )


def assert_same_schema(directory, released_directory):
    assert list_files(directory) == list_files(released_directory)
    for file_name in list_files(released_directory):
        path = directory / file_name
        schema = read_common_schema(path)
        expected = read_common_schema(released_directory / file_name)
        if path.name in RENAMED_KEYS and schema != expected:
            expected = {rename_key_path(key, RENAMED_KEYS[path.name]) for key in expected}
        assert schema == expected, file_name


def assert_serves_released_scores(bundle, name):
    scores = predict_scores(bundle, FRAMES, backend="cpu", precision="fp32")
    np.testing.assert_allclose(scores, RELEASED_SCORES[name], rtol=0, atol=1e-4)


def assert_file_contains_result(path, result):
    """Assert that the JSON file at `path` equals the `--json` output for `result`."""
    printed_json = json.dumps(dataclasses.asdict(result), default=os.fspath)
    assert json.loads(path.read_text(encoding="utf-8")) == json.loads(printed_json)


def read_notes(workspace):
    return json.loads((workspace / ".notes.json").read_text())


@pytest.mark.parametrize("name", BUNDLE_NAMES)
def test_released_bundle_serves_recorded_scores(name):
    assert_serves_released_scores(BUNDLES / name, name)
    with Classifier(BUNDLES / name, color="rgb", backend="cpu") as classifier:
        assert classifier.predict(np.zeros_like(FRAMES[0])).unfamiliar is True


@pytest.mark.parametrize("name", BUNDLE_NAMES)
def test_released_bundle_exports_with_report(name, tmp_path):
    bundle = shutil.copytree(BUNDLES / name, tmp_path / name)
    report_path = bundle / "private" / "report.html"
    report_path.unlink()
    edgeadapt.export(bundle, deploy=tmp_path / "deploy")
    assert_serves_released_scores(tmp_path / "deploy", name)
    report = report_path.read_text(encoding="utf-8")
    findings = json.loads((bundle / "private" / "findings.json").read_text())
    assert all(label in report for label in findings["shots"])
    if name == "crop":
        assert findings["verdict"]["summary"] in report
        assert findings["review"]["suspects"][0]["file"] in report


@pytest.mark.parametrize("name", BUNDLE_NAMES)
def test_released_bundle_loads_as_source_model(name, tmp_path):
    options = {"model": BUNDLES / name}
    if name == "onnx-source":
        options = {"model": ONNX_MODEL, "weights": BUNDLES / name}
    # With shots of one class and the source head, LCCS changes nothing.
    support = write_class_directories(tmp_path / "shots", {CLASSES[0]: 2})
    result = edgeadapt.fit(
        support, out=tmp_path / "adapted", method="lccs", head="source", device="cpu", **options
    )
    assert_serves_released_scores(result.bundle, name)


@pytest.mark.parametrize("name", BUNDLE_NAMES)
def test_new_bundle_has_released_schema(name, tmp_path):
    result = fit_bundle(name, tmp_path)
    bundle = result.bundle
    assert_same_schema(bundle, BUNDLES / name)
    assert_file_contains_result(bundle / "private" / "report.json", result)
    if name == "rbn":  # Its source model is the released output of `train`.
        assert_serves_released_scores(bundle, name)


def test_exported_files_have_released_schema(tmp_path):
    bundle = shutil.copytree(BUNDLES / "onnx-source", tmp_path / "adapted")
    targets = {name: tmp_path / name for name in ("deploy", "triton", "deepstream")}
    edgeadapt.export(bundle, precision="int8", **targets)
    assert list_files(targets["deploy"]) == [
        *("labels.txt", "manifest.json", "model.int8.onnx", "model.onnx"),
        *("preprocessing.json", "test-image.png", "test-scores.json"),
    ]
    assert read_common_schema(bundle / "model.int8.onnx") == read_common_schema(
        FORMAT_2_BUNDLE / "model.int8.onnx"
    )
    assert read_schema(bundle / "manifest.json") == {
        key_path
        for key_path in read_schema(FORMAT_2_BUNDLE / "manifest.json")
        if not key_path.startswith(("variants.fp16", "variants.int8-trt"))
    }
    assert list_files(targets["triton"]) == [
        "adapted/1/model.onnx",
        "adapted/config.pbtxt",
        "adapted/labels.txt",
    ]
    triton_config = (targets["triton"] / "adapted" / "config.pbtxt").read_text()
    assert 'key: "preprocessing"' in triton_config
    # `export` identifies the directories that it may update by this line.
    marker = (
        "# Written by edgeadapt export. The next export keeps this file under a numbered name.\n"
    )
    assert triton_config.startswith(marker)
    assert (targets["deepstream"] / "config_infer.txt").read_text().startswith(marker)


def test_new_trained_model_has_released_schema_and_replaces_released_one(tmp_path):
    output_directory = shutil.copytree(TRAINED_MODEL, tmp_path / "trained")
    result = dataclasses.replace(train_rbn_model(tmp_path), previous=None)
    assert_file_contains_result(output_directory / "training.json", result)
    assert_same_schema(output_directory, TRAINED_MODEL)
    previous_contents = read_directory_contents(tmp_path / "trained.previous")
    assert previous_contents == read_directory_contents(TRAINED_MODEL)


def test_label_opens_released_workspace(tmp_path):
    workspace = shutil.copytree(WORKSPACE, tmp_path / "workspace")
    notes = read_notes(workspace)
    with contextlib.closing(AnnotationServer(workspace)) as server:  # Reads the `url` key.
        state = server.send_request("state")
        regions = server.send_request("regions")
        server.send_request("finish", {})
        summary = json.loads(server.process.stdout.readline())
    assert state["classes"] == notes["classes"]
    assert regions["saved"] == REGIONS
    paths = {
        path.name: path.relative_to(workspace)
        for path in workspace.glob("*/**/*.jpg")
        if path.parent.name != "unlabelled"
    }
    assert sorted(item["name"] for item in state["items"]) == sorted(paths)
    for item in state["items"]:
        split_name, *class_names, _ = paths[item["name"]].parts
        assert item["validation"] == split_name.startswith("validation")
        assert item["label"] == next(iter(class_names), None)
        assert item["group"] == notes["groups"].get(item["name"])
        # The page's HTTP API is internal. Release 0.3.0 sends `guess`, as [label, score].
        prediction = item["guess"] if "guess" in item else item["prediction"]
        if isinstance(prediction, dict):
            prediction = [prediction["label"], prediction["score"]]
        assert prediction == notes["guesses"].get(item["name"])
    assert sum(summary["shots"].values()) == 2
    assert summary["validation"] == {CLASSES[0]: 1}
    assert summary["waiting"] == len(list(workspace.glob("*to-label/*.jpg")))
    assert "broken lamp" in summary["few_shots"]
    assert shlex.split(summary["command"]) == [
        *("edgeadapt", "fit", "--support", str(workspace / "shots"), *notes["model"]),
        *("--unlabelled", str(workspace / "unlabelled")),
        *("--validation", str(workspace / "validation")),
    ]


def test_collect_extends_released_workspace_and_keeps_validation_split(tmp_path):
    workspace = shutil.copytree(WORKSPACE, tmp_path / "workspace")
    # Neither `regions` nor `validation` is repeated, so both must come from `.notes.json`.
    result = edgeadapt.collect(VIDEO, workspace, count=2, teacher="none", device="cpu")
    assert len(result.to_label) == 2
    assert all(path.stem.endswith(("_left", "_right")) for path in result.to_label)
    contents = read_directory_contents(workspace)
    for file_name, content in read_directory_contents(WORKSPACE).items():
        if not file_name.startswith((".", "unlabelled/")):
            assert contents[file_name] == content
    notes = read_notes(workspace)
    released_notes = read_notes(WORKSPACE)
    for key in ("classes", "model", "regions", "guesses"):
        assert notes[key] == released_notes[key], key
    assert notes["groups"].items() > released_notes["groups"].items()
    # The validation split is the video's last 3 seconds, and file names contain the timestamp.
    [history] = notes["sources"].values()
    assert history["held_out"] == [pytest.approx([11.7, 15])]
    for path in (*workspace.glob("unlabelled/*"), *workspace.glob("to-label/*")):
        assert path.name < "lamps_00h00m11.7"


def test_new_workspace_has_released_schema(tmp_path):
    workspace = tmp_path / "workspace"
    collect_workspace(workspace, BUNDLES / "rbn")
    # `label` wrote these in the fixture.
    labeling_outputs = {"shots", "skipped", "validation", "validation-skipped"}
    labeling_outputs.add("regions-previous.json")
    expected_names = {path.name for path in WORKSPACE.iterdir()} - labeling_outputs
    assert {path.name for path in workspace.iterdir()} - {".lock"} == expected_names
    for path in workspace.glob("*/*.jpg"):
        assert re.fullmatch(r"lamps_00h00m\d\d\.\d{3}s_(left|right)\.jpg", path.name)
    notes = read_notes(workspace)
    released_notes = read_notes(WORKSPACE)
    # Intervals have replaced two timestamps for each source.
    assert released_notes.keys() - notes.keys() == {"pooled", "held"}
    assert notes["sources"].keys() == released_notes["held"].keys()
    assert notes["regions"] == released_notes["regions"]
    assert notes["model"] == ["--model", str(BUNDLES / "rbn")]
    pending_names = {path.name for path in workspace.glob("to-label/*")}
    assert notes["groups"].keys() == notes["guesses"].keys() == pending_names
    assert {type(group) for group in notes["groups"].values()} == {int}
    assert {tuple(map(type, item)) for item in notes["guesses"].values()} == {(str, float)}
