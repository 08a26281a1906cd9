"""Identify the GPU and the CPU, and return free heap memory to the operating system."""

import ctypes
import functools
import os
import platform
import sys
from pathlib import Path

# Values of CUdevice_attribute.
_MULTIPROCESSOR_COUNT = 16
_COMPUTE_CAPABILITY_MAJOR = 75
_COMPUTE_CAPABILITY_MINOR = 76

# A parameter of mallopt(3).
_M_ARENA_MAX = -8

_STABLE_CPUINFO_FIELDS = ("model name", "flags", "Features", "CPU part")


@functools.cache
def get_gpu_description() -> str | None:
    """Return the first NVIDIA GPU's name and compute capability, or None if there is no GPU.

    Engine records in bundles contain this string, so its format must not change.
    """
    major = _get_gpu_attribute(_COMPUTE_CAPABILITY_MAJOR)
    minor = _get_gpu_attribute(_COMPUTE_CAPABILITY_MINOR)
    driver = _load_cuda_driver()
    if driver is None or major is None or minor is None:
        return None
    device = ctypes.c_int()
    name = ctypes.create_string_buffer(256)
    if driver.cuDeviceGet(ctypes.byref(device), 0):
        return None
    if driver.cuDeviceGetName(name, len(name), device):
        return None
    return f"{name.value.decode()} (sm {major}.{minor})"


def get_gpu_multiprocessor_count() -> int | None:
    """Return the first NVIDIA GPU's number of streaming multiprocessors (SMs), or None."""
    return _get_gpu_attribute(_MULTIPROCESSOR_COUNT)


def get_gpu_fingerprint() -> str | None:
    """Return the GPU's description and SM count, for cache keys, or None if there is no GPU.

    All Jetson Orin modules report the same name and compute capability, with 4 to 16 SMs.
    """
    description = get_gpu_description()
    return description and f"{description}, {get_gpu_multiprocessor_count()} SMs"


def get_cuda_driver_version() -> tuple[int, int] | None:
    """Return the newest CUDA version that the driver supports as (major, minor), or None."""
    driver = _load_cuda_driver()
    version = ctypes.c_int()
    if driver is None or driver.cuDriverGetVersion(ctypes.byref(version)):
        return None
    return version.value // 1000, version.value % 1000 // 10


@functools.cache
def get_cpu_description() -> str:
    """Return the CPU's model, instruction sets and core count, for use in cache keys."""
    try:
        first_core = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    except OSError:
        return f"{platform.machine()} {platform.node()}"
    lines = [line for line in first_core.splitlines() if line.startswith(_STABLE_CPUINFO_FIELDS)]
    return f"{lines} {os.cpu_count()}"


def limit_heap_arenas() -> None:
    """Make new threads share glibc's heaps. By default each retains its own free memory."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_ARENA_MAX, 2)


def release_free_memory() -> None:
    """Call `malloc_trim`: loading a model frees about twice its size, which glibc would retain."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


@functools.cache
def _load_cuda_driver() -> ctypes.CDLL | None:
    """Load and initialize the CUDA driver library, or return None.

    Querying the driver directly detects a GPU when no GPU package is installed, and does so before
    any call to TensorRT, which can crash the process if there is no driver.
    """
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    return None if driver.cuInit(0) else driver


def _get_gpu_attribute(attribute: int) -> int | None:
    driver = _load_cuda_driver()
    device = ctypes.c_int()
    value = ctypes.c_int()
    if driver is None or driver.cuDeviceGet(ctypes.byref(device), 0):
        return None
    if driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, device):
        return None
    return value.value
