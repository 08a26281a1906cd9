"""How `fit` matches class directories to a model's classes, and adds new classes."""

import numpy as np
import pytest
from torch import nn

import edgeadapt
from edgeadapt import EdgeAdaptError
from edgeadapt_runtime import Classifier
from runtime_fixtures import CLASSES, generate_images
from support.datasets import write_class_directories, write_images
from support.models import create_classifier, run_fit
from support.reference import compute_recalls


def test_fit_matches_names_ignoring_case_separators_and_order(source_model, tmp_path):
    counts = {"RED_lamp": 5, "Green-Lamp": 5, "blue lamp": 5}
    support = write_class_directories(tmp_path / "shots", counts)
    result = run_fit(support, source_model, tmp_path / "out")
    assert result.labels == CLASSES
    assert result.new_classes == []
    assert compute_recalls(result.bundle, 3).min() == 1


@pytest.mark.parametrize("head", [None, "centroid", "finetuned"])
@pytest.mark.parametrize("counts", [(5, 0, 5), (0, 5, 0)])
def test_fit_preserves_classes_without_shots(head, counts, source_model, tmp_path):
    counts_by_class = dict(zip(CLASSES, counts, strict=True))
    support = write_class_directories(tmp_path / "shots", counts_by_class)
    result = run_fit(support, source_model, tmp_path / "out", head=head)
    assert result.classes_without_shots == [name for name in CLASSES if not counts_by_class[name]]
    assert compute_recalls(result.bundle, 3).min() >= 0.95


@pytest.mark.parametrize(
    ("method", "head"), [("auto", None), ("lccs", None), ("lccs", "finetuned")]
)
@pytest.mark.parametrize("counts", [(5, 5, 5, 5), (1, 1, 1, 1), (5, 5, 0, 5), (0, 0, 0, 8)])
def test_fit_adds_unknown_name_as_new_class(method, head, counts, source_model, tmp_path):
    names = [*CLASSES, "amber"]
    support = write_class_directories(tmp_path / "shots", dict(zip(names, counts, strict=True)))
    result = run_fit(support, source_model, tmp_path / "out", method=method, head=head)
    assert result.labels == names
    assert result.new_classes == ["amber"]
    assert compute_recalls(result.bundle, 4).min() >= 0.75


def test_fit_rejects_new_class_with_source_head(source_model, tmp_path):
    support = write_class_directories(tmp_path / "shots", {"red lamp": 1, "amber": 1})
    with pytest.raises(EdgeAdaptError, match="no output for amber"):
        run_fit(support, source_model, tmp_path / "out", head="source")


@pytest.mark.parametrize(
    ("misspelled", "expected"),
    [("giraff", "giraffe"), ("dgo", "dog"), ("dogs", "dog"), ("Frea", "free")],
)
def test_fit_suggests_spelling_for_typo(misspelled, expected, source_model, tmp_path):
    support = write_class_directories(tmp_path / "shots", {misspelled: 1})
    with pytest.raises(EdgeAdaptError, match=f"Did you mean '{expected}'"):
        run_fit(support, source_model, tmp_path / "out", classes=["giraffe", "dog", "free"])


@pytest.mark.parametrize("names", [["horse", "house"], ["part 12"]])
def test_fit_adds_similar_name_that_is_not_a_typo(names, source_model, tmp_path):
    counts = dict.fromkeys(["horse", "part 11", "dog"], 0) | dict.fromkeys(names, 2)
    support = write_class_directories(tmp_path / "shots", counts)
    result = run_fit(support, source_model, tmp_path / "out", classes=["horse", "part 11", "dog"])
    assert result.new_classes == names[-1:]


@pytest.mark.parametrize("method", ["auto", "lccs"])
def test_fit_asks_for_shots_of_old_class_that_new_class_would_take(method, source_model, tmp_path):
    support = tmp_path / "shots"
    write_images(support / "lookalike", generate_images(1, 5, seed=3))
    with pytest.raises(EdgeAdaptError, match=f"Add a few shots of {CLASSES[1]}"):
        run_fit(support, source_model, tmp_path / "out", method=method)
    assert not (tmp_path / "out").exists()


def test_fit_accepts_empty_directory_only_for_known_class(source_model, tmp_path):
    support = write_class_directories(tmp_path / "shots", dict.fromkeys(CLASSES[:2], 2))
    (support / CLASSES[2]).mkdir()
    assert run_fit(support, source_model, tmp_path / "out").classes_without_shots == CLASSES[2:]
    (support / "truck").mkdir()
    with pytest.raises(EdgeAdaptError, match="truck contains no images"):
        run_fit(support, source_model, tmp_path / "out")


def test_fit_rejects_two_directories_for_one_class(source_model, tmp_path):
    support = write_class_directories(tmp_path / "shots", {"red lamp": 1, "red_lamp": 1})
    with pytest.raises(EdgeAdaptError, match="name the same class"):
        run_fit(support, source_model, tmp_path / "out")


def test_fit_replaces_backbone_classes_with_support_classes(tmp_path):
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()]
    backbone = create_classifier(*layers, class_count=1000)
    support = write_class_directories(tmp_path / "shots", {"banana": 3, "bruised": 3})
    result = run_fit(support, backbone, tmp_path / "out", classes=None)
    assert result.backbone
    assert Classifier(result.bundle).labels == ["banana", "bruised"]
    assert compute_recalls(result.bundle, 2).min() == 1
    single_class = write_class_directories(tmp_path / "single-class", {"a": 3})
    with pytest.raises(EdgeAdaptError, match="one class"):
        run_fit(single_class, backbone, tmp_path / "out", classes=None)


@pytest.mark.parametrize("order", [(1, 0, 2), (1, 2, 0)])
def test_fit_rejects_wrong_class_order_and_suggests_correct_one(
    order, source_model, support_directory, tmp_path
):
    options = {"out": tmp_path / "out", "size": 32}
    permuted_classes = [CLASSES[index] for index in order]
    with pytest.raises(EdgeAdaptError, match=",".join(CLASSES)):
        edgeadapt.fit(support_directory, source_model, classes=permuted_classes, **options)
    result = edgeadapt.fit(support_directory, source_model, classes=CLASSES, **options)
    assert result.labels == CLASSES


@pytest.mark.parametrize(
    ("classes", "message"),
    [(None, "List all 3 with classes"), ("a,b", "3 outputs but 2"), ("a,,b", "empty")],
)
def test_fit_requires_one_class_name_per_output(
    classes, message, source_model, support_directory, tmp_path
):
    with pytest.raises(EdgeAdaptError, match=message):
        run_fit(support_directory, source_model, tmp_path / "out", classes=classes)


@pytest.mark.parametrize(
    "content",
    [
        b"red lamp\ngreen lamp\nblue lamp",
        b"\xef\xbb\xbfred lamp \r\ngreen lamp\r\n\r\nblue lamp\r\n\r\n",
        b'"red lamp"\n"green lamp"\n"blue lamp"\n',
        b"red lamp, green lamp, blue lamp\n",
    ],
)
def test_fit_reads_class_names_from_file(content, source_model, support_directory, tmp_path):
    path = tmp_path / "classes.txt"
    path.write_bytes(content)
    result = run_fit(support_directory, source_model, tmp_path / "out", classes=path)
    assert result.labels == CLASSES


@pytest.mark.parametrize("method", ["auto", "lccs"])
def test_fit_replays_bundle_shots_when_adding_class(method, source_model, bundle, tmp_path):
    counts = dict.fromkeys(CLASSES, 0) | {"amber": 20}
    support = write_class_directories(tmp_path / "amber", counts)
    result = run_fit(support, source_model, bundle, classes=None, weights=bundle, method=method)
    assert result.replayed == 15
    assert result.classes_without_shots == []
    if method == "auto":
        assert (result.verdict.count, result.verdict.unjudged) == (20, CLASSES)
    assert compute_recalls(bundle, 4).min() >= 0.95


def test_fit_adds_classes_incrementally(source_model, tmp_path):
    names = [*CLASSES, "amber", "cyan"]
    bundle = tmp_path / "out"
    steps = {"amber": {"classes": CLASSES}, "cyan": {"classes": None, "weights": bundle}}
    for new_class, options in steps.items():
        counts = dict.fromkeys(names, 0) | {new_class: 8}
        support = write_class_directories(tmp_path / new_class, counts)
        run_fit(support, source_model, bundle, **options)
    assert Classifier(bundle).labels == names
    assert np.all(compute_recalls(bundle, 5) >= 0.75)
