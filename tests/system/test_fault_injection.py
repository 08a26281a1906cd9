"""After a kill, an interrupt or a full disk, either the old or the new bundle is intact."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile

import pytest

from edgeadapt_exporters.utils.temporary_directory import create_temporary_directory
from runtime_fixtures import CLASSES, REPOSITORY_ROOT, read_directory_contents, run_python
from support.fault_injector import EXIT_INTERRUPTED, EXIT_UNEXPECTED_ERROR, USER_FILE

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and POSIX signals")

TEST_PYTHONPATH = os.pathsep.join(
    str(REPOSITORY_ROOT / name) for name in (".", "exporters", "runtime", "tests", "tests/runtime")
)


@pytest.mark.parametrize(
    ("fault", "run_count"), [("SIGKILL", 50), ("SIGINT", 12), ("disk-full", 8)]
)
def test_fault_at_any_write_leaves_intact_bundle_and_no_temporary_files(
    fault, run_count, bundle, support_directory
):
    arguments = map(str, (bundle, support_directory, fault, run_count))
    command = [sys.executable, "-m", "support.fault_injector", *arguments]
    environment = os.environ | {"PYTHONPATH": TEST_PYTHONPATH}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    exit_codes = json.loads(result.stdout)
    assert EXIT_UNEXPECTED_ERROR not in exit_codes, result.stderr
    fault_exit_code = -signal.SIGKILL if fault == "SIGKILL" else EXIT_INTERRUPTED
    assert exit_codes.count(fault_exit_code) > run_count / 2
    assert exit_codes[-1] == 0
    assert sorted(path.name for path in bundle.parent.iterdir()) == ["adapted", "adapted.previous"]
    files = read_directory_contents(bundle)
    public_files = {name for name in files if not name.startswith("private/")}
    assert public_files == {"manifest.json", "model.onnx", USER_FILE}
    assert len(list((bundle / "private").iterdir())) == 5


def test_read_only_bundle_is_served_and_writes_fail_with_its_path(
    bundle, support_directory, custom_model_args
):
    # Root ignores file permissions unless it drops this capability.
    drop_capability = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []

    def run_unprivileged(*arguments):
        program = [sys.executable, "-c", "from edgeadapt.cli import main; main()"]
        environment = os.environ | {"XDG_CACHE_HOME": str(bundle.parent / "cache")}
        command = [*drop_capability, *program, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, env=environment)

    if drop_capability and (
        not shutil.which("setpriv") or run_unprivileged("--version").returncode
    ):
        pytest.skip("root cannot drop CAP_DAC_OVERRIDE here")
    original_contents = read_directory_contents(bundle.parent)
    directories = [bundle.parent, bundle, bundle / "private"]
    for directory in directories:
        directory.chmod(0o555)
    fit_arguments = ["--support", support_directory, *custom_model_args, "--method", "lccs"]
    write_results = [
        run_unprivileged("export", bundle),
        run_unprivileged("fit", *fit_arguments, "--out", bundle),
    ]
    predict_result = run_unprivileged("predict", bundle, support_directory / CLASSES[0])
    for directory in directories:
        directory.chmod(0o755)
    for result in write_results:
        assert result.returncode == 1
        assert "Traceback" not in result.stderr
        assert str(bundle.parent) in result.stderr
        assert "Permission denied" in result.stderr
    assert predict_result.returncode == 0, predict_result.stderr
    assert CLASSES[0] in predict_result.stdout
    assert read_directory_contents(bundle.parent) == original_contents


def test_export_creates_temporary_files_only_in_managed_directories(bundle, tmp_path):
    temporary_root = tmp_path / "tmp"
    temporary_root.mkdir()
    code = """
import sys, edgeadapt
edgeadapt.export(sys.argv[1], precision="fp32")  # Otherwise the existing int8 variant is reused.
sys.addaudithook(lambda event, paths: event.startswith("tempfile.") and print(paths[0]))
edgeadapt.export(sys.argv[1], precision="int8")
"""
    overrides = {"TMPDIR": str(temporary_root), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    result = run_python(code, bundle, env=os.environ | overrides)
    assert result.returncode == 0, result.stderr
    created = [line for line in result.stdout.splitlines() if line.startswith(str(temporary_root))]
    managed_prefix = str(temporary_root / "edgeadapt-scratch-")
    assert created
    assert all(path.startswith(managed_prefix) for path in created), created


def test_temporary_directory_cleanup_removes_only_those_of_dead_processes(tmp_path, monkeypatch):
    temporary_root = tmp_path / "tmp"
    temporary_root.mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary_root))
    monkeypatch.setattr(tempfile, "tempdir", None)
    (tmp_path / "user" / "work").mkdir(parents=True)
    symlink = temporary_root / "edgeadapt-scratch-link"
    symlink.symlink_to(tmp_path / "user")
    import_statement = (
        "from edgeadapt_exporters.utils.temporary_directory import create_temporary_directory"
    )
    killed_code = f"""
import os, signal
{import_statement}
with create_temporary_directory() as directory:
    (directory / "dead").touch()
    os.kill(os.getpid(), signal.SIGKILL)
"""

    def list_temporary_files():
        return sorted(path.name for path in temporary_root.glob("*/work/*"))

    with create_temporary_directory() as live_directory:
        (live_directory / "alive").touch()
        assert run_python(killed_code).returncode == -signal.SIGKILL
        assert list_temporary_files() == ["alive", "dead"]
        with create_temporary_directory():
            assert list_temporary_files() == ["alive"]
    unclosed_code = f"{import_statement}; (context := create_temporary_directory()).__enter__()"
    result = run_python(unclosed_code)
    assert (result.returncode, result.stderr) == (0, "")
    assert list(temporary_root.iterdir()) == [symlink]
    assert (symlink / "work").is_dir()
