"""Select the PyTorch device, and explain why a GPU that is present cannot be used."""

import re
import warnings

import torch
from torch.nn import functional as F

from edgeadapt_runtime.errors import EdgeAdaptError, format_option
from edgeadapt_runtime.utils import hardware
from edgeadapt_runtime.utils.logging import logger
from edgeadapt_runtime.utils.text import summarize_error

_INSTALL_COMMAND = (
    "pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/"
)


def select_device(name: str | None) -> torch.device:
    """Return the device called `name`: "cpu", "cuda", "cuda:N", or None for the best available.

    With None, a GPU that PyTorch cannot use is reported in a warning, and the CPU is returned.

    Raises:
        EdgeAdaptError: `name` is not a usable device.
    """
    is_automatic = name in (None, "auto")
    requested = "cuda" if is_automatic else str(name)
    if requested == "cpu":
        return torch.device("cpu")
    # PyTorch warns at length about an old driver or a missing architecture. One line replaces that.
    with warnings.catch_warnings(action="ignore"):
        gpu_count = torch.cuda.device_count()
        available = ["cpu", *(f"cuda:{index}" for index in range(gpu_count))]
        is_listed = ("cuda:0" if requested == "cuda" else requested) in available
        is_hidden = (
            not gpu_count and requested.startswith("cuda") and hardware.get_gpu_description()
        )
        if not is_listed and not is_hidden:
            if is_automatic:
                return torch.device("cpu")
            raise EdgeAdaptError(
                f"{format_option('device', name)} is not available here. PyTorch finds {gpu_count} "
                f"CUDA GPU(s), so the choices are: {', '.join(available)}."
            )
        problem = _find_cuda_problem(requested if is_listed else "cuda")
    if problem is None:
        return torch.device(requested)
    if not is_automatic:
        raise EdgeAdaptError(f"{format_option('device', name)} cannot be used. {problem}")
    logger.warning("Running on the CPU. %s", problem)
    return torch.device("cpu")


def _find_cuda_problem(device: str) -> str | None:
    """Return why PyTorch cannot compute on `device` and how to fix that, or None if it can."""
    try:
        _run_test_convolution(device)
    except (AssertionError, RuntimeError) as error:  # A build without CUDA raises AssertionError.
        cause = summarize_error(error)
        if "out of memory" in str(error):
            return f"The GPU has no free memory ({cause}). Stop the processes that use it."
        gpu = hardware.get_gpu_description() or "GPU"
        return (
            f"PyTorch {torch.__version__} cannot use the {gpu}: {cause}. "
            f"Install a build that can: {_INSTALL_COMMAND}{_select_cuda_build()}"
        )
    return None


def _run_test_convolution(device: str) -> None:
    """`is_available()` is true even for a GPU that neither PyTorch nor cuDNN has kernels for."""
    ones = torch.ones(1, 1, 3, 3, device=device)
    F.conv2d(ones, ones).item()


def _select_cuda_build() -> str:
    """Return the name of the PyTorch wheel index that suits this GPU and its driver."""
    match = re.search(r"sm (\d+)\.(\d+)", hardware.get_gpu_description() or "")
    capability = (int(match[1]), int(match[2])) if match else (7, 5)
    if capability == (8, 7):  # Jetson Orin, on JetPack 7.2.
        return "cu132"
    # CUDA 13 dropped the architectures before Turing, and Blackwell needs 12.8.
    if capability >= (7, 5) and (hardware.get_cuda_driver_version() or (13, 0)) >= (13, 0):
        return "cu130"
    return "cu128" if capability >= (10, 0) else "cu126"
