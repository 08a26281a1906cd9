"""The summary names each reason for which `fit` would reject a workspace's labels."""

import shutil

import pytest

from edgeadapt.annotation.summary import summarize_workspace
from edgeadapt_runtime.workspace import Workspace
from runtime_fixtures import REPOSITORY_ROOT
from support.browser import add_image

TWO_CLASSES = ["shots/busy/0.png", "shots/free/1.png"]


@pytest.mark.parametrize(
    ("paths", "model_classes", "expected_problem"),
    [
        (TWO_CLASSES, [], None),
        (["to-label/0.png"], ["busy", "free"], "at least two classes"),
        (["shots/busy/0.png"], [], "at least two classes"),
        (["shots/busy/0.png", "validation/free/1.png"], ["busy", "free"], None),
        ([*TWO_CLASSES, "validation/bike/2.png"], [], "no shots of bike"),
        (["shots/busy/0.png", "shots/freee/1.png"], ["busy", "free"], "Did you mean 'free'"),
        ([*TWO_CLASSES, "shots/2.png"], [], "in no class"),
        ([*TWO_CLASSES, "shots/free/0.png"], [], "the same image"),
    ],
)
def test_summary_reports_problem(paths, model_classes, expected_problem, tmp_path):
    with Workspace(tmp_path).edit_state() as state:
        state.model_class_names = model_classes
    for path in paths:
        add_image(tmp_path, path)
    problem = summarize_workspace(Workspace(tmp_path)).problem
    assert expected_problem in problem if expected_problem else problem is None


@pytest.mark.parametrize(
    ("name", "ignored_name", "expected_problem"),
    [("rbn", "", None), ("rbn", "private", "deployed copy"), ("onnx-source", "", "--weights")],
)
def test_summary_reports_bundle_that_fit_cannot_load(
    name, ignored_name, expected_problem, tmp_path
):
    source = REPOSITORY_ROOT / "tests" / "fixtures" / "release-0.3.0" / "bundles" / name
    shutil.copytree(source, tmp_path / "bundle", ignore=shutil.ignore_patterns(ignored_name))
    with Workspace(tmp_path).edit_state() as state:
        state.model_arguments = ["--model", str(tmp_path / "bundle")]
    for path in TWO_CLASSES:
        add_image(tmp_path, path)
    problem = summarize_workspace(Workspace(tmp_path)).problem
    assert expected_problem in problem if expected_problem else problem is None
