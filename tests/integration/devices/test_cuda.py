"""Training on a real GPU gives the CPU's results. `scripts/check_gpu` runs these tests."""

import numpy as np
import pytest
import timm
import torch

import edgeadapt
from runtime_fixtures import CLASSES, IMAGE_SIZE
from support.datasets import generate_labeled_images, write_class_directories, write_images
from support.models import run_fit
from support.reference import predict_scores

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"),
]
DEVICES = ("cpu", "auto")


@pytest.fixture
def frames(tmp_path):
    return write_images(tmp_path / "frames", generate_labeled_images(20, seed=3)[0])


@pytest.mark.parametrize("with_frames", [False, True])
def test_fit_matches_cpu(with_frames, source_model, support_directory, frames, teacher, tmp_path):
    options = {"unlabelled": frames, "teacher": teacher} if with_frames else {}
    results = [
        run_fit(support_directory, source_model, tmp_path / device, device=device, **options)
        for device in DEVICES
    ]
    assert results[1].device.startswith("cuda")
    images = generate_labeled_images(5, seed=1)[0]
    scores = [predict_scores(result.bundle, images, backend="cpu") for result in results]
    np.testing.assert_allclose(*scores, atol=0.02)


def test_train_learns_with_every_option(support_directory, frames, teacher, tmp_path):
    model = tmp_path / "resnet"
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), model, safe_serialization=True)
    options = {"target": frames, "teacher": teacher, "mixstyle": True, "rbn": True}
    result = edgeadapt.train(
        support_directory,
        model,
        out=tmp_path / "out",
        validation=write_test_set(tmp_path),
        size=IMAGE_SIZE,
        **options,
    )
    assert result.device.startswith("cuda")
    assert result.epochs[-1].accuracy >= 0.9


def test_compare_matches_cpu(source_model, support_directory, tmp_path):
    data = write_test_set(tmp_path)
    options = {"size": IMAGE_SIZE, "classes": CLASSES, "methods": "all", "draws": 1}
    results = [
        edgeadapt.compare(support_directory, data, source_model, device=device, **options)
        for device in DEVICES
    ]
    accuracies = [[method.accuracy for method in result.methods] for result in results]
    np.testing.assert_allclose(*accuracies, atol=0.04)


def test_diagnose_matches_cpu(model_with_shifted_statistics, frames):
    results = [
        edgeadapt.diagnose(model_with_shifted_statistics, frames, size=IMAGE_SIZE, device=device)
        for device in DEVICES
    ]
    shifts = [[layer.esm_mean for layer in result.layers] for result in results]
    np.testing.assert_allclose(*shifts, rtol=0.02)


def write_test_set(tmp_path):
    return write_class_directories(tmp_path / "test", dict.fromkeys(CLASSES, 10), seed=4)
