"""A GPU that PyTorch cannot use is reported with the install command, never skipped in silence."""

import pytest
import torch

from edgeadapt.engine.device_selection import select_device
from edgeadapt_runtime import EdgeAdaptError
from edgeadapt_runtime.utils import hardware

NO_KERNELS = RuntimeError("CUDA error: no kernel image is available for execution on the device")
OLD_DRIVER = RuntimeError("The NVIDIA driver on your system is too old (found version 12040)")
CPU_BUILD = AssertionError("Torch not compiled with CUDA enabled")


def simulate_gpu(monkeypatch, description, driver_version, visible_count, error):
    def raise_error(*shape, device):
        raise error

    monkeypatch.setattr(hardware, "get_gpu_description", lambda: description)
    monkeypatch.setattr(hardware, "get_cuda_driver_version", lambda: driver_version)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible_count)
    monkeypatch.setattr(torch, "ones", raise_error)


@pytest.mark.parametrize(
    ("description", "driver_version", "visible_count", "error", "build"),
    [
        ("GTX 1080 (sm 6.1)", (13, 0), 1, NO_KERNELS, "cu126"),
        ("Orin (sm 8.7)", (13, 2), 1, NO_KERNELS, "cu132"),
        ("RTX 3060 (sm 8.6)", (12, 4), 1, OLD_DRIVER, "cu126"),
        ("RTX 5090 (sm 12.0)", (12, 8), 0, OLD_DRIVER, "cu128"),
        ("RTX 4070 (sm 8.9)", (13, 1), 0, CPU_BUILD, "cu130"),
    ],
)
def test_unusable_gpu_is_reported_with_install_command(
    description, driver_version, visible_count, error, build, monkeypatch, caplog
):
    simulate_gpu(monkeypatch, description, driver_version, visible_count, error)
    assert select_device(None) == torch.device("cpu")
    with pytest.raises(EdgeAdaptError) as raised:
        select_device("cuda")
    for message in (caplog.text, str(raised.value)):
        for expected in (description, str(error), "pip install", f"/whl/{build}"):
            assert expected in message


def test_out_of_memory_error_omits_install_command(monkeypatch):
    simulate_gpu(monkeypatch, "A2 (sm 8.6)", (13, 0), 1, RuntimeError("CUDA error: out of memory"))
    with pytest.raises(EdgeAdaptError, match="no free memory") as raised:
        select_device("cuda:0")
    assert "pip install" not in str(raised.value)


@pytest.mark.parametrize(("description", "name"), [(None, None), ("A2 (sm 8.6)", "cpu")])
def test_cpu_is_silent_without_gpu_or_when_requested(description, name, monkeypatch, caplog):
    simulate_gpu(monkeypatch, description, (13, 0), 0, CPU_BUILD)
    assert select_device(name) == torch.device("cpu")
    assert not caplog.text
