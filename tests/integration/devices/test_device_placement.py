"""Each workflow that prefers a GPU gives the CPU's results on a fake one."""

import dataclasses
import math

import numpy as np
import pytest
import safetensors.torch
import timm
import torch

import edgeadapt
from edgeadapt.engine import device
from edgeadapt.methods.pseudo_labeling import unsupervised
from runtime_fixtures import CLASSES, IMAGE_SIZE
from support.datasets import generate_labeled_images, write_class_directories, write_images
from support.fake_cuda_device import (
    FAKE_DEVICE,
    OperatorMode,
    install_fake_device,
    operation_counts,
)
from support.models import run_fit
from support.reference import predict_scores


@pytest.fixture
def run_on_both_devices(monkeypatch, tmp_path):
    """Return a function that calls `job(output_directory)` on the CPU, then on the fake device."""

    def run(job):
        monkeypatch.setattr(device, "supports_bfloat16", lambda device: False)
        cpu_result = job(tmp_path / "cpu")
        install_fake_device(monkeypatch)
        device_result = job(tmp_path / "device")
        assert operation_counts["convolution"] > 0
        return cpu_result, device_result

    return run


@pytest.fixture
def frames(tmp_path):
    return write_images(tmp_path / "frames", generate_labeled_images(20, seed=3)[0] // 2)


def test_fake_device_rejects_mixed_devices():
    with OperatorMode():
        device_tensor = torch.ones(3).to(FAKE_DEVICE)
        assert (device_tensor[torch.tensor([0])] * torch.tensor(2)).item() == 2
        for operation in (device_tensor.add, lambda host: host[device_tensor.long()]):
            with pytest.raises(RuntimeError, match="two devices"):
                operation(torch.ones(3))


@pytest.mark.parametrize("has_new_class", [False, True])
@pytest.mark.parametrize("with_frames", [False, True])
def test_fit_matches_cpu(
    has_new_class,
    with_frames,
    run_on_both_devices,
    model_with_shifted_statistics,
    support_directory,
    frames,
    teacher,
    tmp_path,
):
    options = {}
    if has_new_class:  # The first class also has no shots.
        counts = dict.fromkeys([*CLASSES, "amber"], 5) | {CLASSES[0]: 0}
        support_directory = write_class_directories(tmp_path / "new-shots", counts)
    if with_frames:
        options |= {"unlabelled": frames, "teacher": teacher}
    results = run_on_both_devices(
        lambda out: run_fit(support_directory, model_with_shifted_statistics, out, **options)
    )
    assert results[1].device.startswith(FAKE_DEVICE.type)
    images = generate_labeled_images(5, seed=1)[0]
    scores = [predict_scores(result.bundle, images) for result in results]
    np.testing.assert_allclose(*scores, atol=1e-3)


def test_train_matches_cpu(
    run_on_both_devices, support_directory, frames, teacher, tmp_path, monkeypatch
):
    always_use_teacher = dataclasses.replace(
        unsupervised.HYPERPARAMETERS, min_quality_margin=-math.inf
    )
    monkeypatch.setattr(unsupervised, "HYPERPARAMETERS", always_use_teacher)
    model = tmp_path / "resnet"
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), model, safe_serialization=True)
    options = {"target": frames, "teacher": teacher, "mixstyle": True, "rbn": True, "epochs": 1}
    results = run_on_both_devices(
        lambda out: edgeadapt.train(
            support_directory, model, out=out, size=IMAGE_SIZE, device="cpu", **options
        )
    )
    weights = [safetensors.torch.load_file(result.out / "model.safetensors") for result in results]
    torch.testing.assert_close(*weights, atol=1e-3, rtol=1e-3)


def test_compare_matches_cpu(
    run_on_both_devices, model_with_shifted_statistics, support_directory, tmp_path
):
    data = write_class_directories(tmp_path / "data", dict.fromkeys(CLASSES, 4), seed=4)
    model = model_with_shifted_statistics
    options = {"size": IMAGE_SIZE, "classes": CLASSES, "methods": "all", "draws": 1}
    results = run_on_both_devices(
        lambda out: edgeadapt.compare(support_directory, data, model, device="cpu", **options)
    )
    accuracies = [[method.accuracy for method in result.methods] for result in results]
    np.testing.assert_allclose(*accuracies)


def test_diagnose_matches_cpu(run_on_both_devices, model_with_shifted_statistics, frames):
    model = model_with_shifted_statistics
    results = run_on_both_devices(
        lambda out: edgeadapt.diagnose(model, frames, size=IMAGE_SIZE, device="cpu")
    )
    shifts = [[layer.esm_mean for layer in result.layers] for result in results]
    np.testing.assert_allclose(*shifts, rtol=1e-4)
