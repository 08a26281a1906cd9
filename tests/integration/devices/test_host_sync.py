"""A training step launches few optimizer kernels, and never makes the host wait for the device."""

import collections

import pytest
import torch

from edgeadapt.engine import loop
from edgeadapt.engine.optim import LayerwiseAdam
from support.fake_cuda_device import install_fake_device, operation_counts
from support.models import run_fit

# Each of these reads a value or a data-dependent shape back from the device.
SYNCHRONIZING_OPERATIONS = {
    "device_to_host",
    "_local_scalar_dense",
    "nonzero",
    "_unique2",
    "masked_select",
    "bincount",
}


@pytest.mark.parametrize("has_new_classes", [False, True])
def test_training_steps_never_read_from_device(
    has_new_classes, source_model, support_directory, tmp_path, monkeypatch
):
    counts_by_loop = collections.defaultdict(collections.Counter)

    def record_steps(batches, description):
        for batch in batches:
            counts_before = operation_counts.copy()
            yield batch
            counts_by_loop[description] += operation_counts - counts_before
            counts_by_loop[description]["steps"] += 1

    install_fake_device(monkeypatch)
    monkeypatch.setattr(loop, "track_progress", record_steps)
    model = source_model
    options = {"epochs": 1}
    if has_new_classes:
        model = torch.nn.Sequential(*source_model[:-1], torch.nn.Linear(16, 1000))
        options["classes"] = None
    run_fit(support_directory, model, tmp_path / "out", **options)
    assert {"Training the LCCS coefficients", "Fold 1 of 3"} <= set(counts_by_loop)
    for description, counts in counts_by_loop.items():
        assert counts["convolution_backward"] > 0, description
        assert counts["_fused_adam_"] == counts["steps"], description
        assert not SYNCHRONIZING_OPERATIONS & set(counts), description


def test_layerwise_adam_single_call_matches_per_tensor_adam():
    actual = [torch.randn(5, 3) * scale for scale in (1e-4, 0.1, 10)]
    expected = [tensor.clone().requires_grad_() for tensor in actual]
    groups = [
        {"params": [tensor], "lr": 0.01 * max(tensor.detach().square().mean().sqrt().item(), 0.01)}
        for tensor in expected
    ]
    steps = [
        (LayerwiseAdam((actual, 0.01)).step_in_one_call, actual),
        (torch.optim.Adam(groups).step, expected),
    ]
    for _ in range(5):
        gradients = [torch.randn(5, 3) for _ in actual]
        for step, tensors in steps:
            for tensor, gradient in zip(tensors, gradients, strict=True):
                tensor.grad = gradient.clone()
            step()
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-8)
