"""`fleet`, on a real Ray instance that listens on loopback only."""

import contextlib
import ipaddress
import json
import os
import shutil
import signal
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
import psutil
import pytest
import torch

import edgeadapt
from edgeadapt.config import ExportOptions, FitOptions
from edgeadapt.models.loading import factory
from edgeadapt.models.loading import teacher as teacher_loading
from edgeadapt.option_schema import Option
from edgeadapt.workflows.fleet import job_config, worker
from edgeadapt.workflows.fleet.cameras import Camera
from edgeadapt.workflows.fleet.hashing import hash_file_contents
from edgeadapt.workflows.fleet.job_config import create_job_config
from edgeadapt.workflows.fleet.ray_cluster import restrict_ray_to_loopback
from edgeadapt.workflows.fleet.results import CameraResult
from edgeadapt_exporters.bundle.layout import CLIENT_FILES
from edgeadapt_runtime.bundle.manifest import read_variants
from edgeadapt_runtime.errors import use_cli_option_names
from edgeadapt_runtime.server.config import load_config
from runtime_fixtures import (
    CLASSES,
    IMAGE_SIZE,
    REPOSITORY_ROOT,
    read_directory_contents,
    run_python,
)
from support.cli import run_cli, run_cli_expecting_error
from support.datasets import generate_labeled_images, write_class_directories, write_images
from support.models import run_fit
from support.reference import predict_scores

ray = pytest.importorskip("ray")

FIT_OPTIONS = {"classes": CLASSES, "size": IMAGE_SIZE, "device": "cpu"}
FLEET_OPTIONS = FIT_OPTIONS | {"precision": "fp32"}
TEST_IMAGES, _ = generate_labeled_images(4, seed=50)


@pytest.fixture(autouse=True)
def worker_python_path(monkeypatch):
    """Lets the workers import the test support modules, which define the custom model."""
    directories = (REPOSITORY_ROOT / "tests", REPOSITORY_ROOT / "tests" / "runtime")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, directories)))


@pytest.fixture
def model_options(custom_model_args):
    return {"model": custom_model_args[1], "weights": custom_model_args[3]}


@pytest.fixture
def in_process_worker(monkeypatch):
    """Restores the process state that calling the worker's tasks directly modifies."""
    monkeypatch.setattr(worker, "_model_cache", None)
    monkeypatch.setenv("EDGEADAPT_THREADS", "1")
    yield
    if worker._model_cache:
        worker._model_cache.close()


def write_cameras(root, names):
    for seed, name in enumerate(names):
        write_class_directories(root / name / "shots", dict.fromkeys(CLASSES, 2), seed)
    return root


def compute_key(**options):
    return create_job_config(FitOptions(**options), ExportOptions()).key


def record_calls(monkeypatch, module, function_name):
    """Wrap a function, and return the list that receives the arguments of each call."""
    function = getattr(module, function_name)
    calls = []

    def call_and_record(*arguments, **options):
        calls.append(arguments)
        return function(*arguments, **options)

    monkeypatch.setattr(module, function_name, call_and_record)
    return calls


def test_fleet_adapts_all_cameras_then_only_changed_ones(
    custom_model_args, model_options, source_model, tmp_path
):
    root = write_cameras(tmp_path / "site", ["<b>a #1", "b", "broken", "c"])
    output_directory = tmp_path / "out"
    (root / "broken" / "shots" / CLASSES[0] / "000.png").write_text("not an image")
    (root / "no shots").mkdir()
    write_images(root / "b" / "unlabelled", generate_labeled_images(4, seed=8)[0])
    write_class_directories(root / "b" / "validation", dict.fromkeys(CLASSES, 8), seed=9)
    listening_addresses = set()
    program_names = set()

    def inspect_child_processes(camera, *progress):
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                program_names.update(Path(argument).name for argument in process.cmdline()[:3])
                listening_addresses.update(
                    ipaddress.ip_address(connection.laddr.ip.removeprefix("::ffff:"))
                    for connection in process.net_connections()
                    if connection.status == psutil.CONN_LISTEN
                )

    sigterm_handler = signal.getsignal(signal.SIGTERM)
    first_result = edgeadapt.fleet(
        root,
        out=output_directory,
        deploy=tmp_path / "deploy",
        teacher="none",
        on_camera=inspect_child_processes,
        **model_options | FLEET_OPTIONS,
    )
    assert signal.getsignal(signal.SIGTERM) == sigterm_handler
    assert not ray.is_initialized()
    assert "RAY_AUTH_TOKEN" not in os.environ
    assert listening_addresses
    assert all(address.is_loopback for address in listening_addresses)
    assert "raylet" in program_names
    assert "dashboard.py" not in program_names
    cameras = first_result.cameras
    assert [camera.name for camera in cameras] == ["broken", "no shots", "<b>a #1", "c", "b"]
    assert "broken/shots/red lamp/000.png" in cameras[0].error
    assert cameras[2].warnings == ["too few shots to evaluate"]
    report = first_result.report.read_text()
    assert "<b>a" not in report
    assert 'href="./%3Cb%3Ea%20%231/private/report.html"' in report
    assert "3 adapted, 0 unchanged and 2 failed" in report
    assert "too few shots to evaluate" in report
    deployed_files = read_directory_contents(tmp_path / "deploy" / "c")
    assert deployed_files.keys() == {"model.onnx", "manifest.json", *CLIENT_FILES}
    assert load_config(tmp_path / "deploy" / "server.toml").cameras["c"].bundle.is_dir()
    directory_options = {name: root / "b" / name for name in ("unlabelled", "validation")}
    for name, options in (("c", {}), ("b", directory_options | {"teacher": "none"})):
        reference = run_fit(root / name / "shots", source_model, tmp_path / "reference", **options)
        np.testing.assert_allclose(
            predict_scores(output_directory / name, TEST_IMAGES),
            predict_scores(reference.bundle, TEST_IMAGES),
            atol=1e-3,
        )

    # Touched files are unchanged, and a run with nothing to adapt imports neither Ray nor torch.
    shutil.rmtree(root / "broken")
    for path in (root / "b").rglob("*.png"):
        path.touch()
    command = ["fleet", root, *custom_model_args, "--classes", ",".join(CLASSES)]
    command += ["--teacher", "none", "--device", "cpu", "--precision", "fp32"]
    command += ["--out", output_directory]
    code = "import sys, atexit; atexit.register(lambda: print({'ray', 'torch'} & set(sys.modules)))"
    second_run = run_python(f"{code}; from edgeadapt.cli import main; main()", *command, "--json")
    result_json, imported_modules = second_run.stdout.splitlines()
    assert (second_run.returncode, imported_modules) == (1, "set()")
    statuses = [camera["status"] for camera in json.loads(result_json)["cameras"]]
    assert statuses == ["failed", "unchanged", "unchanged", "unchanged"]

    # A modified image and a damaged bundle are both changes.
    (root / "no shots").rmdir()
    write_class_directories(root / "c" / "shots", {CLASSES[1]: 1}, seed=77)
    (output_directory / "b" / "model.onnx").unlink()
    third_run = run_cli(*command)
    assert third_run.exit_code == 0
    assert "2 adapted, 1 unchanged and 0 failed" in third_run.stdout


def test_key_changes_with_options_and_model_files(model_options, source_model):
    keys = [
        compute_key(**model_options),
        compute_key(**model_options, seed=1),
        compute_key(**model_options, size=48),
        compute_key(model=source_model),
    ]
    assert compute_key(**model_options, seed=0) == keys[0]
    torch.save({}, model_options["weights"])
    keys.append(compute_key(**model_options))
    model_options["weights"].with_name("layers.py").write_text("")
    keys.append(compute_key(**model_options))
    assert len(set(keys)) == 6


def test_key_includes_new_fit_option_unless_at_default(monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class ExtendedFitOptions(FitOptions):
        dropout: Annotated[float, Option("A new option.")] = 0.0

    original_key = compute_key()
    monkeypatch.setattr(job_config, "FitOptions", ExtendedFitOptions)
    assert create_job_config(ExtendedFitOptions(), ExportOptions()).key == original_key
    assert create_job_config(ExtendedFitOptions(dropout=0.1), ExportOptions()).key != original_key


def test_key_matches_version_0_3(tmp_path, monkeypatch):
    monkeypatch.setattr(job_config, "__version__", "0.3.0")
    (tmp_path / "lab.py").write_text("definition")
    (tmp_path / "lab.pt").write_text("weights")
    key = compute_key(
        model=f"{tmp_path}/lab.py:build",
        weights=tmp_path / "lab.pt",
        classes="busy,free",
        size=(48, 32),
        method="lccs",
    )
    assert key == "9967fd716d138592920f0dbfc8f89afe02dba7031cd9a875e73eb1d08ca8fb87"


def test_camera_reads_and_rewrites_version_0_3_record(exported_bundle, tmp_path):
    root = write_cameras(tmp_path / "site", ["a"])
    bundle = shutil.copytree(exported_bundle, tmp_path / "out" / "a")
    camera = Camera(root / "a", tmp_path / "out", "key", use_unlabeled=True)
    common_fields = {"name": "a", "error": None, "outcome": "better", "shots": 6, "seconds": 3.5}
    common_fields |= {"before": 0.5, "after": 0.7, "low": 0.6, "high": 0.8, "variants": ["fp32"]}
    record = {
        "recipe": "key",
        "glance": "outdated",
        "contents": hash_file_contents(camera.files),
        "seals": {name: variant.checksum for name, variant in read_variants(bundle).items()},
        "result": common_fields | {"status": "done", "attention": ["warning"], "bundle": None},
    }
    record_path = tmp_path / "out" / ".fleet" / "a"
    record_path.parent.mkdir()
    record_path.write_text(json.dumps(record))
    assert camera.read_previous_result() == CameraResult(
        status="unchanged", warnings=["warning"], bundle=bundle, **common_fields
    )
    rewritten_record = json.loads(record_path.read_text())
    assert rewritten_record["glance"] != "outdated"
    assert rewritten_record | {"glance": "outdated"} == record


@pytest.mark.usefixtures("in_process_worker")
def test_worker_loads_model_once_and_isolates_cameras(model_options, tmp_path, monkeypatch):
    root = write_cameras(tmp_path / "site", ["a", "b"])
    load_calls = record_calls(monkeypatch, factory, "resolve_model")
    fit_options = FitOptions(**model_options, **FIT_OPTIONS)
    config = create_job_config(fit_options, ExportOptions(precision="fp32")).embed_model_files()
    model_options["weights"].unlink()
    model_bytes = []
    for name in ("a", "b", "a"):
        job = worker.CameraJob(name, {"shots"}, read_directory_contents(root / name))
        _, bundle_files = worker.adapt_camera(job, config, torch.get_num_threads())
        model_bytes.append(bundle_files["model.onnx"])
    assert model_bytes[0] == model_bytes[2] != model_bytes[1]
    assert len(load_calls) == 1


@pytest.mark.usefixtures("in_process_worker")
def test_local_worker_needs_no_symbolic_link(model_options, tmp_path, monkeypatch):
    def reject_link(*arguments, **options):
        raise OSError("A required privilege is not held by the client")

    root = write_cameras(tmp_path / "site", ["a"])
    original_contents = read_directory_contents(root)
    monkeypatch.setattr(os, "symlink", reject_link)
    fit_options = FitOptions(**model_options, **FIT_OPTIONS, method="lccs")
    config = create_job_config(fit_options, ExportOptions(precision="fp32"))
    job = worker.CameraJob("a", {"shots"}, root / "a")
    result, bundle_files = worker.adapt_camera(job, config, torch.get_num_threads())
    assert (result.status, "model.onnx" in bundle_files) == ("done", True)
    assert read_directory_contents(root) == original_contents


def test_model_cache_loads_teacher_once_and_returns_copies(teacher, monkeypatch):
    load_calls = record_calls(monkeypatch, teacher_loading, "try_load_teacher")
    model_cache = worker.ModelCache(create_job_config(FitOptions(), ExportOptions()))
    first_teacher, _ = model_cache.get_teacher(str(teacher))
    second_teacher, _ = model_cache.get_teacher(str(teacher))
    assert first_teacher.network is not second_teacher.network
    assert len(load_calls) == 1


@pytest.mark.usefixtures("in_process_worker")
@pytest.mark.parametrize("is_cli", [False, True])
def test_worker_errors_name_options_as_caller_does(is_cli):
    with use_cli_option_names(is_cli):
        config = create_job_config(FitOptions(device="cuda:99"), ExportOptions())
    message = worker.check_model(config, torch.get_num_threads())
    assert "cuda:99" in message
    assert ("--device" in message) == is_cli


def test_fleet_completes_after_node_failure(model_options, tmp_path):
    from ray.cluster_utils import Cluster

    root = write_cameras(tmp_path / "site", [f"camera {index}" for index in range(8)])
    output_directory = tmp_path / "out"
    health_checks = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300}
    with restrict_ray_to_loopback():
        cluster = Cluster(True, head_node_args={"num_cpus": 1, "_system_config": health_checks})
        try:
            nodes_to_remove = [cluster.add_node(num_cpus=1)]

            def remove_node(camera, *progress):
                if nodes_to_remove:
                    assert ray.available_resources().get("CPU", 0) < 2
                    cluster.remove_node(nodes_to_remove.pop(), allow_graceful=False)

            result = edgeadapt.fleet(
                root,
                out=output_directory,
                address=cluster.address,
                on_camera=remove_node,
                **model_options | FLEET_OPTIONS,
            )
        finally:
            cluster.shutdown()
    assert (result.done, nodes_to_remove) == (8, [])
    for camera in result.cameras:
        assert read_variants(camera.bundle)["fp32"].verify().labels == tuple(CLASSES)
    # The bundles, the report and the records.
    assert len(list(output_directory.iterdir())) == 8 + 2


def test_invalid_arguments_fail_before_any_camera(support_directory, tmp_path):
    root = write_cameras(tmp_path / "site", ["a"])
    output_directory = tmp_path / "out"
    command = ["fleet", "--out", output_directory]
    assert "contains no cameras" in run_cli_expecting_error(*command, support_directory)
    assert "is inside" in run_cli_expecting_error("fleet", root, "--out", root / "out")
    message = run_cli_expecting_error(*command, root, "--model", "resnet81")
    assert "Did you mean 'resnet18'" in message
    assert not list(output_directory.iterdir())
