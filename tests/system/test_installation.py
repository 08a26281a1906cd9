"""Both distributions install and run outside the checkout, also on their oldest libraries."""

import json
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest

from runtime_fixtures import CLASSES, REPOSITORY_ROOT
from support.environments import create_empty_environment

OPTIONAL_LIBRARIES = ("av", "flask", "onnx2torch", "openvino", "pillow-heif", "waitress")
# Prints the modules that need one of those libraries.
IMPORT_ALL_MODULES = """
import importlib, pkgutil
for name in ("edgeadapt", "edgeadapt_exporters", "edgeadapt_runtime"):
    for module in pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}."):
        try:
            importlib.import_module(module.name)
        except ModuleNotFoundError:
            print(module.name)
"""


def run_command(*command, cwd):
    result = subprocess.run(
        [str(item) for item in command], cwd=cwd, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A new git repository with the working tree, so that uncommitted changes are tested too."""
    directory = tmp_path_factory.mktemp("repository")
    for name in ("edgeadapt", "exporters", "runtime"):
        shutil.copytree(REPOSITORY_ROOT / name, directory / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(REPOSITORY_ROOT / name, directory)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "Test"]):
        run_command("git", *step, cwd=directory)
    return directory


def install_distribution(directory, repository, origin, subdirectory, name, *options):
    venv.create(directory / "env")
    pip = [sys.executable, "-m", "pip"]
    options = ("--no-compile", *options)
    if origin == "wheel":
        run_command(*pip, "wheel", "--no-deps", repository / subdirectory, cwd=directory)
        url = next(directory.glob("*.whl")).as_uri()
    else:
        url = f"git+file://localhost{repository}#subdirectory={subdirectory}"
    bin_directory = directory / "env" / "bin"
    run_command(
        *pip,
        "--python",
        bin_directory / "python",
        "install",
        *options,
        f"{name} @ {url}",
        cwd=directory,
    )
    return bin_directory


@pytest.mark.parametrize(
    ("origin", "extra", "expected_modules"),
    [("wheel", "cpu-minimal", []), ("git", "cpu", ["av", "cv2", "pillow_heif"])],
)
def test_runtime_installs_without_training_packages(
    origin, extra, expected_modules, repository, exported_bundle, support_directory, tmp_path
):
    bin_directory = install_distribution(
        tmp_path, repository, origin, "runtime", f"edgeadapt-runtime[{extra}]"
    )
    code = "import importlib.util as u, sys; print(*filter(u.find_spec, sys.argv[1:]))"
    modules = ("av", "cv2", "edgeadapt", "onnx", "pillow_heif", "torch")
    output = run_command(bin_directory / "python", "-c", code, *modules, cwd=tmp_path)
    assert output.split() == expected_modules
    command = bin_directory / "edgeadapt-runtime"
    image_path = support_directory / CLASSES[1] / "000.png"
    line = run_command(command, "predict", exported_bundle, image_path, "--json", cwd=tmp_path)
    assert json.loads(line)["label"] == CLASSES[1]
    assert "int8" in run_command(command, "bench", exported_bundle, "--seconds", 0, cwd=tmp_path)


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_full_distribution_contains_all_three_packages(origin, repository, tmp_path):
    bin_directory = install_distribution(
        tmp_path, repository, origin, ".", "edgeadapt", "--no-deps"
    )
    # Reuse the installed libraries. A plain path entry does not load the checkout's .pth file.
    site = next(tmp_path.glob("env/lib/*/site-packages"))
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    code = "import edgeadapt_exporters as e; print(e.__file__)"
    assert Path(run_command(bin_directory / "python", "-c", code, cwd=tmp_path)).is_relative_to(
        site
    )
    assert "after 20 shots" in run_command(bin_directory / "edgeadapt", "demo", cwd=tmp_path)


def test_runtime_tests_pass_on_jetpack_6_versions(repository, tmp_path):
    """Python 3.10, NumPy 1.23, and libraries of the same period."""
    python = create_empty_environment("3.10", tmp_path / "env")
    old_versions = ["numpy==1.23.5", "onnxruntime==1.16.3", "opencv-python-headless==4.8.0.76"]
    packages = [f"{repository / 'runtime'}[cpu,server]", *old_versions, "pytest", "hypothesis"]
    run_command(sys.executable, "-m", "pip", "--python", python, "install", *packages, cwd=tmp_path)
    tests = REPOSITORY_ROOT / "tests" / "runtime"
    summary = run_command(python, "-m", "pytest", "-q", "--confcutdir", tests, tests, cwd=tmp_path)
    assert " passed" in summary


def test_main_job_runs_on_oldest_libraries_without_optional_ones(repository, tmp_path):
    """JetPack 7's Python, each library at its declared minimum, and no optional library."""
    python = create_empty_environment("3.12", tmp_path / "env")
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    floors = [
        requirement.replace(">=", "==")
        for requirement in project["dependencies"]
        if requirement.partition(">=")[0] not in OPTIONAL_LIBRARIES
    ]
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--no-compile"]
    run_command(*pip, *floors, "pytest", "hypothesis", cwd=tmp_path)
    run_command(*pip, "--no-deps", repository, cwd=tmp_path)
    command = python.with_name("edgeadapt")
    demo = json.loads(run_command(command, "demo", "--out", "demo", "--json", cwd=tmp_path))
    assert demo["accuracy_after"] > max(0.85, demo["accuracy_before"] + 0.2)
    exported = json.loads(
        run_command(command, "export", "demo/adapted", "--trt", "--json", cwd=tmp_path)
    )
    assert "fp16" in exported["variants"]
    # Python 3.12 evaluates annotations on import, which 3.14 defers.
    assert run_command(python, "-c", IMPORT_ALL_MODULES, cwd=tmp_path).split() == [
        "edgeadapt.annotation.app",
        "edgeadapt_runtime.server.access",
        "edgeadapt_runtime.server.routes",
        "edgeadapt_runtime.server.status_page",
    ]
    tests = REPOSITORY_ROOT / "tests" / "integration" / "devices"
    assert " passed" in run_command(python, "-m", "pytest", "-q", tests, cwd=tmp_path)
    shutil.rmtree(tmp_path / "env")  # It takes 7 GB, and pytest keeps recent directories.
