"""The input size that `fit` chooses when it has unlabelled frames."""

import numpy as np
import pytest
import torch
from torch import nn

import edgeadapt
from edgeadapt.data.input_sizes import list_smaller_sizes
from edgeadapt.workflows import students
from edgeadapt_runtime import Classifier
from edgeadapt_runtime.image.preprocessing import Preprocessing
from runtime_fixtures import CLASSES
from support.datasets import generate_labeled_images, write_class_directories, write_images
from support.models import create_classifier, run_fit
from support.reference import compute_recalls


def with_native_size(model, side):
    """Return `model` with a timm config that states its input size."""
    model = nn.Sequential(*model).eval()
    model.pretrained_cfg = {"input_size": (3, side, side), "crop_pct": 1.0, "crop_mode": "squash"}
    return model


@pytest.fixture(scope="module")
def frame_directory(tmp_path_factory):
    images, _ = generate_labeled_images(40, seed=5)
    return write_images(tmp_path_factory.mktemp("frames"), images)


@pytest.mark.parametrize(
    ("model_side", "image_side", "expected_sides"),
    [(224, 45, [64, 144]), (224, 150, [144]), (224, 900, []), (160, 192, []), (64, 20, [])],
)
def test_smaller_sizes_follow_image_side(model_side, image_side, expected_sides):
    sizes = list_smaller_sizes(Preprocessing(model_side, model_side), image_side)
    assert [(size.height, size.width) for size in sizes] == [(s, s) for s in expected_sides]


def test_small_images_are_not_enlarged(source_model, support_directory, frame_directory, tmp_path):
    options = {"size": None, "unlabelled": frame_directory, "teacher": "none"}
    model = with_native_size(source_model, 96)
    result = run_fit(support_directory, model, tmp_path / "out", **options)
    assert Classifier(result.bundle).preprocessing.width == 64
    assert "Reduced from 96x96" in result.size_note
    assert compute_recalls(result.bundle).min() >= 0.95


@pytest.mark.parametrize(("size", "with_frames"), [(96, True), (None, False)])
def test_size_is_kept_if_requested_or_without_frames(
    size, with_frames, source_model, support_directory, frame_directory, tmp_path
):
    options = {"size": size, "unlabelled": frame_directory if with_frames else None}
    model = with_native_size(source_model, 96)
    result = run_fit(support_directory, model, tmp_path / "out", teacher="none", **options)
    assert (result.preprocessing.width, result.size_note) == (96, None)


def generate_stripes(class_index, count, seed):
    """Return stripes of one pixel, which any resizing by half averages away."""
    rng = np.random.default_rng([seed, class_index])
    stripes = np.indices((200, 200))[class_index] % 2
    noise = rng.integers(0, 100, (count, 5, 5, 1)).repeat(40, 1).repeat(40, 2)
    return (noise + 100 * stripes[..., None]).repeat(3, 3).astype(np.uint8)


def test_size_is_kept_if_classes_need_fine_detail(tmp_path, monkeypatch):
    monkeypatch.setattr(students, "measure_image_side", lambda data: 100)  # Tries 96 and 128 first.
    model = create_classifier(nn.Conv2d(3, 2, 4, 4), nn.ReLU(), width=2, class_count=2)
    signs = torch.tensor([-1.0, 1.0, -1.0, 1.0])
    filters = torch.stack([signs[:, None].expand(4, 4), signs.expand(4, 4)])
    model[0].load_state_dict(
        {"weight": filters[:, None].repeat(1, 3, 1, 1) / 8, "bias": -torch.ones(2)}
    )
    model[-1].load_state_dict({"weight": torch.eye(2), "bias": torch.zeros(2)})
    for index, name in enumerate(("rows", "columns")):
        write_images(tmp_path / "shots" / name, generate_stripes(index, 6, seed=0))
        write_images(tmp_path / "frames", generate_stripes(index, 50, seed=1))
        write_images(tmp_path / "test" / name, generate_stripes(index, 10, seed=2))
    options = {"classes": ["rows", "columns"], "unlabelled": tmp_path / "frames", "teacher": "none"}
    result = run_fit(
        tmp_path / "shots", with_native_size(model, 200), tmp_path / "out", size=None, **options
    )
    assert result.preprocessing.width == 200
    assert edgeadapt.evaluate(result.bundle, data=tmp_path / "test").accuracy == 1


def test_adaptive_pooling_is_exported_at_smaller_size(support_directory, frame_directory, tmp_path):
    layers = [nn.Conv2d(3, 8, 12, 12), nn.ReLU(), nn.AdaptiveAvgPool2d(8), nn.Flatten()]
    model = with_native_size([*layers, nn.Linear(512, 16), nn.ReLU(), nn.Linear(16, 3)], 96)
    options = {"size": None, "unlabelled": frame_directory, "teacher": "none"}
    result = run_fit(support_directory, model, tmp_path / "out", **options)
    assert result.preprocessing.width == 64
    assert compute_recalls(result.bundle).min() >= 0.95


def test_validation_set_replaces_fold_models(
    model_with_shifted_statistics, support_directory, frame_directory, tmp_path
):
    validation = write_class_directories(tmp_path / "validation", dict.fromkeys(CLASSES, 6), seed=7)
    options = {"unlabelled": frame_directory, "teacher": "none"}
    model = model_with_shifted_statistics
    cross_validated = run_fit(support_directory, model, tmp_path / "folds", **options)
    validated = run_fit(
        support_directory, model, tmp_path / "out", validation=validation, **options
    )
    sample_counts = [item.adaptation.augmented_samples for item in (validated, cross_validated)]
    assert 0 < sample_counts[0] < 0.6 * sample_counts[1]
    assert compute_recalls(validated.bundle).min() >= 0.95
