"""`fit --student`: shipping another architecture, or the source together with the teacher."""

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from torch import nn

import edgeadapt
from edgeadapt import EdgeAdaptError
from edgeadapt.workflows import students
from edgeadapt.workflows.latency_search import LatencySearch
from runtime_fixtures import CLASSES
from support.datasets import generate_labeled_images, write_class_directories, write_images
from support.models import run_fit, run_fit_without_adaptation
from support.reference import compute_recalls, predict_scores


class RedGreenAverage(nn.Module):
    def forward(self, pixels):
        average = (0.229 * pixels[:, :1] + 0.224 * pixels[:, 1:2]) / 0.453
        return torch.cat([average, average, pixels[:, 2:]], 1)


@pytest.fixture
def blind_model(source_model):
    """A source model that cannot tell red from green, so that only another network can."""
    return nn.Sequential(RedGreenAverage(), *source_model).eval()


@pytest.fixture
def frame_directory(tmp_path):
    return write_images(tmp_path / "frames", generate_labeled_images(8, seed=5)[0])


@pytest.fixture(autouse=True)
def local_default_backbone(monkeypatch, teacher):
    monkeypatch.setattr(students, "DEFAULT_BACKBONE", str(teacher))
    monkeypatch.setattr(students, "FAST_BACKBONE", str(teacher))


def contains_transformer(bundle):
    return any(
        node.op_type == "LayerNormalization" for node in onnx.load(bundle / "model.onnx").graph.node
    )


def test_named_student_is_shipped_and_can_be_refitted(
    blind_model, teacher, support_directory, tmp_path
):
    result = run_fit(support_directory, blind_model, tmp_path / "out", student=teacher)
    assert result.student == str(teacher)
    assert contains_transformer(result.bundle)
    assert compute_recalls(result.bundle).min() >= 0.95
    images, _ = generate_labeled_images(2, seed=2)
    refitted = run_fit_without_adaptation(tmp_path, result.bundle, classes=None, size=None)
    np.testing.assert_allclose(
        predict_scores(refitted.bundle, images), predict_scores(result.bundle, images), atol=1e-4
    )


def test_auto_student_joins_source_and_teacher(
    blind_model, teacher, support_directory, frame_directory, tmp_path
):
    options = {"teacher": teacher, "unlabelled": frame_directory}
    default = run_fit(support_directory, blind_model, tmp_path / "default", **options)
    assert default.student is None
    assert not contains_transformer(default.bundle)
    assert 'student="auto" would add the teacher' in default.student_note

    result = run_fit(support_directory, blind_model, tmp_path / "out", student="auto", **options)
    assert (result.student, result.adaptation.frames) == (f"source + {teacher}", 24)
    assert compute_recalls(result.bundle).min() >= 0.95
    edgeadapt.export(result.bundle)
    images, _ = generate_labeled_images(2, seed=2)
    refitted = run_fit_without_adaptation(
        tmp_path, blind_model, weights=result.bundle, classes=None
    )
    expected = predict_scores(result.bundle, images, precision="fp32")
    np.testing.assert_allclose(predict_scores(refitted.bundle, images), expected, atol=1e-4)


def test_centroid_head_is_kept_on_teacher_with_frames(
    blind_model, teacher, support_directory, frame_directory, tmp_path
):
    options = {"teacher": teacher, "unlabelled": frame_directory, "head": "centroid"}
    result = run_fit(support_directory, blind_model, tmp_path / "out", student="auto", **options)
    stored = safetensors.torch.load_file(result.bundle / "private" / "network.safetensors")
    assert (result.adaptation.head, "head.centroids" in stored) == ("centroid", True)


def test_auto_student_skips_networks_over_latency_budget(
    source_model, teacher, support_directory, tmp_path, monkeypatch
):
    def measure_resolution(search, preprocessing):
        return (
            1.0 if search._model.auxiliary is None and len(search._model.head.weight) == 3 else 1e6
        )

    monkeypatch.setattr(LatencySearch, "_measure_resolution", measure_resolution)
    options = {"student": "auto", "teacher": teacher, "latency": 1000, "frame": (64, 64)}
    result = run_fit(support_directory, source_model, tmp_path / "out", **options)
    assert result.student is None
    assert result.latency.ms <= 1000


def test_student_rejects_what_it_cannot_do(source_model, teacher, support_directory, tmp_path):
    partial = write_class_directories(tmp_path / "partial", dict.fromkeys(CLASSES[:2], 2))
    for support, options, message in [
        (partial, {"student": teacher}, f"only the source model knows {CLASSES[2]}"),
        (support_directory, {"student": "resnet18x"}, "student: .*Did you mean 'resnet18'"),
        (support_directory, {"student": "auto", "method": "lccs"}, "keeps the source model's"),
    ]:
        with pytest.raises(EdgeAdaptError, match=message):
            run_fit(support, source_model, tmp_path / "out", **options)
