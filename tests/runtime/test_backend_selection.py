"""Selection of a backend and variant, and the self-check that gates it."""

import json
import os
import re
import sys
import time

import numpy as np
import onnxruntime
import pytest
from click.testing import CliRunner

from edgeadapt_runtime import BackendError, Classifier
from edgeadapt_runtime.backends import openvino_compiler
from edgeadapt_runtime.backends.registry import BACKENDS, Backend
from edgeadapt_runtime.cli import main
from fake_gpu import install_fake_onnxruntime_gpu
from runtime_fixtures import FORMAT_1_BUNDLE, FRAMES, run_python

needs_openvino = pytest.mark.skipif(
    bool(BACKENDS["openvino"].get_unavailable_reason()), reason="needs OpenVINO"
)

SCORE_CORRUPTIONS = {
    "constant": lambda scores: np.full_like(scores, 1 / 3),
    "classes reversed": lambda scores: scores[:, ::-1],
    "NaN": lambda scores: scores * np.nan,
    "first row repeated": lambda scores: scores[[0] * len(scores)],
    "wrong at batch size 1": lambda scores: scores if len(scores) > 1 else np.roll(scores, 1),
}


def make_fastest(monkeypatch, fastest_candidate):
    """Delay every other (backend, precision), and return a list to which each load is appended."""
    create_engine = Backend.create_engine
    loads = []

    def create_delayed_engine(backend, config):
        engine = create_engine(backend, config)
        candidate = (backend.name, config.metadata.precision)
        loads.append(candidate)
        if candidate != fastest_candidate:
            infer = engine.infer
            engine.infer = lambda images: time.sleep(0.02) or infer(images)
        return engine

    monkeypatch.setattr(Backend, "create_engine", create_delayed_engine)
    return loads


@pytest.mark.parametrize("candidate", [("cpu", "fp32"), ("cpu", "int8"), ("tensorrt", "fp16")])
def test_auto_selects_fastest_candidate_and_caches_timings(candidate, gpu, monkeypatch):
    install_fake_onnxruntime_gpu(monkeypatch)
    loads = make_fastest(monkeypatch, candidate)
    for _ in range(2):
        loads.clear()
        classifier = Classifier(FORMAT_1_BUNDLE)
        assert (classifier.backend, classifier.precision) == candidate
    assert loads == [candidate]


@pytest.mark.parametrize("setting", ["argument", "environment", "affinity"])
def test_timing_cache_depends_on_thread_count(setting, monkeypatch):
    loads = make_fastest(monkeypatch, ("cpu", "fp32"))
    monkeypatch.delenv("EDGEADAPT_THREADS", raising=False)
    load_counts = []
    for thread_count in (1, 2, 1):
        if setting == "environment":
            monkeypatch.setenv("EDGEADAPT_THREADS", str(thread_count))
        elif setting == "affinity":
            cpus = set(range(thread_count))
            monkeypatch.setattr(os, "sched_getaffinity", lambda _, cpus=cpus: cpus, raising=False)
        loads.clear()
        threads = thread_count if setting == "argument" else None
        Classifier(FORMAT_1_BUNDLE, backend="cpu", threads=threads)
        load_counts.append(len(loads))
    # A cache miss loads both variants to time them, and then the faster one to serve it.
    assert load_counts == [3, 3, 1]


@pytest.mark.parametrize("corruption", SCORE_CORRUPTIONS)
def test_self_check_rejects_backend_with_wrong_scores(corruption, gpu, monkeypatch, caplog):
    make_fastest(monkeypatch, ("tensorrt", "fp32"))
    gpu.transform_scores = SCORE_CORRUPTIONS[corruption]
    with pytest.raises(BackendError, match="fails the self-check"):
        Classifier(FORMAT_1_BUNDLE, backend="tensorrt")
    assert not BACKENDS[Classifier(FORMAT_1_BUNDLE).backend].needs_gpu
    assert "Not using tensorrt fp32: it fails the self-check" in caplog.text
    assert "not on the Fake A" in caplog.text


def test_timing_cache_does_not_store_disabled_build_failure(gpu, monkeypatch, caplog):
    make_fastest(monkeypatch, ("tensorrt", "int8"))
    assert Classifier(FORMAT_1_BUNDLE, allow_build=False).backend != "tensorrt"
    assert gpu.build_count == 0
    assert "building is disabled" in caplog.text
    assert Classifier(FORMAT_1_BUNDLE).backend == "tensorrt"


def test_gpu_backend_never_falls_back_to_cpu(gpu, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", list)
    with pytest.raises(BackendError, match="no CUDA support"):
        Classifier(FORMAT_1_BUNDLE, backend="gpu")
    install_fake_onnxruntime_gpu(monkeypatch)
    gpu.injected_failures.add("cudnn")
    with pytest.raises(BackendError, match="cannot start CUDA"):
        Classifier(FORMAT_1_BUNDLE, backend="gpu")


def test_gpu_backend_names_cuda_12_extra_for_cuda_12_driver(gpu, monkeypatch):
    command = re.escape("pip install './runtime[gpu-cuda12]'")
    gpu.driver_version = (12, 8)
    monkeypatch.setattr(onnxruntime, "get_available_providers", list)
    with pytest.raises(BackendError, match=f"no CUDA support.*{command}"):
        Classifier(FORMAT_1_BUNDLE, backend="gpu")
    install_fake_onnxruntime_gpu(monkeypatch)
    with pytest.raises(BackendError, match=f"needs a CUDA 13 driver.*CUDA 12.8.*{command}"):
        Classifier(FORMAT_1_BUNDLE, backend="gpu")
    # A newer minor version than the driver's is compatible.
    monkeypatch.setattr(onnxruntime, "cuda_version", "12.9")
    assert Classifier(FORMAT_1_BUNDLE, backend="gpu").backend == "gpu"
    gpu.driver_version = (11, 8)
    with pytest.raises(BackendError, match=r"CUDA 11.8 \(update the driver\)"):
        Classifier(FORMAT_1_BUNDLE, backend="gpu")


def test_missing_library_error_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    with pytest.raises(BackendError, match=r"\[openvino\] extra"):
        Classifier(FORMAT_1_BUNDLE, backend="openvino")
    assert Classifier(FORMAT_1_BUNDLE, color="rgb", backend="cpu").predict(FRAMES[0]).score > 0.5


def test_check_reports_status_and_reason_for_each_backend(gpu):
    Classifier(FORMAT_1_BUNDLE, backend="tensorrt", precision="fp32")
    result = CliRunner().invoke(main, ["check", str(FORMAT_1_BUNDLE), "--json"])
    report = json.loads(result.stdout)
    statuses = {(status["backend"], status["precision"]): status for status in report["backends"]}
    assert report["gpu"] == gpu.name
    assert report["libraries"]["numpy"] == np.__version__
    assert statuses["cpu", "int8"]["works"]
    assert statuses["tensorrt", "fp32"]["works"]
    assert "edgeadapt-runtime build" in statuses["tensorrt", "fp16"]["reason"]
    assert "pass a bundle" in CliRunner().invoke(main, ["check"]).output


@needs_openvino
def test_openvino_backend_does_not_import_telemetry():
    code = """
import sys
from edgeadapt_runtime import Classifier
Classifier(sys.argv[1], backend="openvino")
print([name for name, module in sys.modules.items() if module and "telemetry" in name])
"""
    assert run_python(code, FORMAT_1_BUNDLE).stdout == "[]\n"


@needs_openvino
def test_auto_survives_openvino_compiler_crash(monkeypatch, caplog):
    crash_script = "import os, signal; os.kill(os.getpid(), signal.SIGSEGV)"
    monkeypatch.setattr(openvino_compiler, "_COMPILE_SCRIPT", crash_script)
    assert Classifier(FORMAT_1_BUNDLE).backend != "openvino"
    assert "OpenVINO crashes on this graph" in caplog.text
