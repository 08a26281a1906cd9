"""The GPU backends are tested on the fake GPU, so check its API against NVIDIA's real bindings."""

import enum
import inspect
import json
import operator
import os
import re
import shutil
import subprocess
import sys

import pytest

import fake_gpu
from edgeadapt_runtime.utils import hardware
from support.environments import create_empty_environment

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("gcc"), reason="needs Linux and gcc"
)

PRINT_DOCSTRINGS_SCRIPT = """
import json, operator, sys, tensorrt_bindings
names = json.loads(sys.argv[1])
print(json.dumps([operator.attrgetter(name)(tensorrt_bindings).__doc__ for name in names]))
"""


def list_members(namespace, prefix=""):
    """Map each public dotted name in `namespace` to its parameters, or to None if not a method."""
    members = {}
    for name, member in namespace.items():
        if name.startswith("_"):
            continue
        is_class = inspect.isclass(member)
        is_method = callable(member) and not is_class
        members[prefix + name] = (
            list(inspect.signature(member).parameters)[1:] if is_method else None
        )
        if is_class:
            children = member.__members__ if issubclass(member, enum.Enum) else vars(member)
            members |= list_members(children, f"{prefix}{name}.")
    return members


def install_requirement(requirement, python, target_directory):
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-deps"]
    subprocess.run([*pip, "--target", target_directory, requirement], check=True)


def build_stub_libraries(directory):
    """Compile shared libraries whose functions all return null, so that the bindings import."""
    (extension_module,) = directory.glob("tensorrt_bindings/*.so")
    symbol_table = subprocess.check_output(["nm", "-Du", extension_module], text=True)
    source = "".join(
        f"void *{name}() {{ return 0; }}"
        for name in re.findall(r"U (\w+)$", symbol_table, re.M)
        if "Py" not in name and not name.startswith(("_", "dl"))
    )
    dynamic_section = subprocess.check_output(["readelf", "-d", extension_module], text=True)
    for library in re.findall(r"\[(libnv.*?)\]", dynamic_section):
        command = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", directory / library]
        subprocess.run(command, input=source, text=True, check=True)


def assert_signatures_match(members, docstrings):
    """Assert that each fake method's parameters are a prefix of one real overload's."""
    for (name, parameters), docstring in zip(members.items(), docstrings, strict=True):
        if parameters is not None:
            overloads = re.findall(rf"{name.rpartition('.')[2]}\(self: (.*)\) ->", docstring)
            real_parameters = [
                re.findall(r"(\w+): ", overload)[: len(parameters)] for overload in overloads
            ]
            assert parameters in real_parameters, name


@pytest.mark.parametrize(
    ("requirement", "python_version"),
    [("tensorrt-cu12-bindings==10.3.0", "3.10"), ("tensorrt-cu13-bindings==11.*", None)],
    ids=["jetpack-6", "latest"],
)
def test_fake_tensorrt_matches_real_bindings(requirement, python_version, tmp_path):
    python = sys.executable
    if python_version:
        python = create_empty_environment(python_version, tmp_path / "env")
    install_requirement(requirement, python, tmp_path)
    build_stub_libraries(tmp_path)
    members = list_members(fake_gpu.TENSORRT_CLASSES)
    assert members["IExecutionContext.execute_async_v3"] == ["stream_handle"]
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "PYTHONPATH": str(tmp_path)}
    command = [python, "-c", PRINT_DOCSTRINGS_SCRIPT, json.dumps(list(members))]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert_signatures_match(members, json.loads(result.stdout))


def test_fake_tensorrt_rtx_matches_real_bindings():
    tensorrt_rtx = pytest.importorskip("tensorrt_rtx")
    members = list_members(fake_gpu.TENSORRT_RTX_CLASSES)
    assert "CudaGraphStrategy.WHOLE_GRAPH_CAPTURE" in members
    docstrings = [operator.attrgetter(name)(tensorrt_rtx).__doc__ for name in members]
    assert_signatures_match(members, docstrings)
    assert tensorrt_rtx.IRuntimeConfig.cuda_graph_strategy.fset is not None


def test_fake_cuda_runtime_matches_real_bindings():
    cudart = pytest.importorskip("cuda.bindings.runtime")
    for name, parameters in list_members(vars(fake_gpu.Cudart)).items():
        real_member = operator.attrgetter(name)(cudart)
        if parameters is not None:
            assert list(inspect.signature(real_member).parameters) == parameters, name


def test_device_attribute_constants_match_real_driver_api():
    attributes = pytest.importorskip("cuda.bindings.driver").CUdevice_attribute
    for name in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT"):
        expected = getattr(attributes, f"CU_DEVICE_ATTRIBUTE_{name}")
        assert getattr(hardware, f"_{name}") == expected, name
