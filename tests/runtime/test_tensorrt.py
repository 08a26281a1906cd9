"""The TensorRT backend and its engine cache, on the fake GPU."""

import gc
import hashlib
import json
import os
import platform
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from edgeadapt_runtime import BackendError, Classifier
from edgeadapt_runtime.backends.tensorrt_builder import build_plan, import_tensorrt
from edgeadapt_runtime.cli import main
from edgeadapt_runtime.tools import benchmark
from runtime_fixtures import (
    FORMAT_1_BUNDLE,
    FORMAT_1_SCORES,
    FRAMES,
    read_directory_contents,
    run_python,
)

with_tensorrt_rtx = pytest.mark.parametrize("gpu", ["tensorrt_rtx"], indirect=True)


def load_classifier(bundle=FORMAT_1_BUNDLE, **options):
    return Classifier(bundle, color="rgb", backend="tensorrt", precision="fp32", **options)


def assert_scores_match_reference(classifier):
    for frame, expected in list(zip(FRAMES, FORMAT_1_SCORES, strict=True)) * 2:
        np.testing.assert_allclose(classifier.predict(frame).scores, expected, atol=1e-4)


def run_bench(monkeypatch):
    # The start-up measurement runs in a child process, which has no fake GPU.
    monkeypatch.setattr(benchmark, "_measure_startup", lambda *_: (1, 1))
    return benchmark.bench(FORMAT_1_BUNDLE, backend="tensorrt", precision="fp16", seconds=0)


def test_repeated_batch_size_runs_as_cuda_graph(gpu):
    classifier = load_classifier()
    for _ in range(2):
        assert_scores_match_reference(classifier)
        enqueue_count = gpu.enqueue_count
        assert_scores_match_reference(classifier)
        assert gpu.enqueue_count == enqueue_count
        classifier.predict_batch(FRAMES[:5])


@pytest.mark.parametrize("failure", ["capture", "replay"])
def test_cuda_graph_failure_falls_back_to_direct_execution(failure, gpu, caplog):
    gpu.injected_failures.add(failure)
    assert_scores_match_reference(load_classifier())
    assert caplog.text.count("without CUDA graphs") == 1


@with_tensorrt_rtx
def test_rtx_uses_its_own_cuda_graph_strategy(gpu):
    assert_scores_match_reference(load_classifier())
    assert gpu.context_graph_strategies == ["WHOLE_GRAPH_CAPTURE"]
    assert gpu.graph_launch_count == 0


@with_tensorrt_rtx
def test_rtx_without_cuda_graph_strategy_is_never_captured(gpu):
    del sys.modules["tensorrt_rtx"].CudaGraphStrategy
    assert_scores_match_reference(load_classifier())
    assert gpu.context_graph_strategies == [None]
    assert gpu.graph_launch_count == 0


@pytest.mark.parametrize("gpu", ["tensorrt", "tensorrt_rtx"], indirect=True)
@pytest.mark.parametrize("is_closed", [True, False])
def test_engine_releases_all_resources_on_close_or_deletion(is_closed, gpu):
    classifier = load_classifier()
    assert_scores_match_reference(classifier)
    assert gpu.get_live_resources()
    if is_closed:
        classifier.close()
    else:
        del classifier
    assert gpu.get_live_resources() == []


@pytest.mark.parametrize(
    ("failure", "expected_message"),
    [
        ("device", "cudaErrorMemoryAllocation"),
        ("parse", "unsupported operator"),
        ("context", "cannot create a context"),
    ],
)
def test_load_failure_reports_cause_and_leaks_nothing(failure, expected_message, gpu):
    gpu.injected_failures.add(failure)
    with pytest.raises(BackendError, match=expected_message):
        load_classifier()
    gc.collect()
    assert gpu.get_live_resources() == []


def test_engine_is_built_once_with_warning_outside_bundle(gpu, bundle_copy, caplog):
    original_contents = read_directory_contents(bundle_copy)
    load_classifier(bundle_copy)
    load_classifier(bundle_copy)
    assert gpu.build_count == 1
    assert caplog.text.count("can take minutes") == 1
    assert read_directory_contents(bundle_copy) == original_contents


def change_gpu_model(gpu):
    gpu.name = "Fake B (sm 9.0)"


def change_multiprocessor_count(gpu):
    gpu.multiprocessor_count = 8


def change_tensorrt_version(gpu):
    sys.modules["tensorrt"].__version__ = "11.4.0"


def truncate_cached_engine(gpu):
    (path,) = Path(os.environ["XDG_CACHE_HOME"]).glob("edgeadapt/tensorrt/*")
    path.write_bytes(path.read_bytes()[:-100])


def reject_existing_plans(gpu):
    gpu.injected_failures.add("driver")


@pytest.mark.parametrize(
    "invalidate_engine",
    [
        change_gpu_model,
        change_multiprocessor_count,
        change_tensorrt_version,
        truncate_cached_engine,
        reject_existing_plans,
    ],
)
def test_stale_engine_is_rebuilt_once(invalidate_engine, gpu):
    load_classifier()
    invalidate_engine(gpu)
    with pytest.raises(BackendError, match="building is disabled"):
        load_classifier(allow_build=False)
    assert_scores_match_reference(load_classifier())
    assert_scores_match_reference(load_classifier(allow_build=False))
    assert gpu.build_count == 2


@pytest.mark.parametrize(
    ("recorded_gpu", "expected_build_count"),
    [
        ("Fake A (sm 8.7), 16 SMs", 0),
        ("Fake A (sm 8.7), 8 SMs", 1),
        # Releases up to 0.3.0 recorded no SM count.
        ("Fake A (sm 8.7)", 0),
        ("Fake B (sm 9.0)", 1),
    ],
)
def test_bundled_engine_is_used_only_if_record_matches_gpu(
    recorded_gpu, expected_build_count, gpu, bundle_copy
):
    plan = build_plan((bundle_copy / "model.onnx").read_bytes(), FRAMES.shape[1:])
    (bundle_copy / "model.fp32.engine").write_bytes(plan)
    manifest = json.loads((bundle_copy / "manifest.json").read_text())
    system = f"{platform.system()} {platform.machine()}"
    manifest["variants"]["fp32"]["engine"] = {
        "built_for": {"library": "tensorrt 10.3.0", "gpu": recorded_gpu, "system": system},
        "sha256": hashlib.sha256(plan).hexdigest(),
    }
    (bundle_copy / "manifest.json").write_text(json.dumps(manifest))
    gpu.build_count = 0
    assert_scores_match_reference(load_classifier(bundle_copy))
    assert gpu.build_count == expected_build_count


def test_concurrent_processes_build_engine_once():
    code = """
import sys, pytest, fake_gpu
from edgeadapt_runtime import Classifier
gpu = fake_gpu.install_fake_gpu(pytest.MonkeyPatch())
gpu.build_seconds = 2
Classifier(sys.argv[1], backend="tensorrt", precision="fp32")
print(gpu.build_count)
"""
    with ThreadPoolExecutor() as pool:
        results = pool.map(
            lambda _: run_python(code, FORMAT_1_BUNDLE, cwd=Path(__file__).parent), range(3)
        )
    assert sorted(result.stdout for result in results) == ["0\n", "0\n", "1\n"]


def test_engine_loads_when_cache_is_not_writable(gpu, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    assert_scores_match_reference(load_classifier())
    assert "writable directory" in caplog.text


def test_tensorrt_is_not_called_without_gpu(gpu):
    gpu.name = None
    with pytest.raises(BackendError, match="no NVIDIA GPU"):
        load_classifier()
    result = CliRunner().invoke(main, ["build", str(FORMAT_1_BUNDLE)])
    assert result.exit_code == 1
    assert "No engine was built" in result.output


def test_tensorrt_older_than_10_is_rejected(gpu):
    sys.modules["tensorrt"].__version__ = "8.6.2"
    import_tensorrt.cache_clear()
    with pytest.raises(BackendError, match="10 or later"):
        load_classifier()


def test_build_command_caches_every_engine(gpu):
    result = CliRunner().invoke(main, ["build", str(FORMAT_1_BUNDLE), "--json"])
    engines = json.loads(result.stdout)["engines"]
    assert [(engine["precision"], engine["checked"]) for engine in engines] == [
        (precision, True) for precision in ("fp32", "fp16", "int8")
    ]
    assert Classifier(FORMAT_1_BUNDLE, backend="tensorrt", allow_build=False).backend == "tensorrt"
    assert gpu.build_count == 3


def test_bench_times_execution_with_and_without_cuda_graph(gpu, monkeypatch):
    (timing,) = run_bench(monkeypatch).variants
    assert timing.network_without_cuda_graph_ms.p50 > 0
    assert min(gpu.graph_launch_count, gpu.enqueue_count) > 20


@with_tensorrt_rtx
def test_bench_disables_rtx_cuda_graphs_for_baseline(gpu, monkeypatch):
    run_bench(monkeypatch)
    assert gpu.context_graph_strategies[-2:] == ["WHOLE_GRAPH_CAPTURE", "DISABLED"]
