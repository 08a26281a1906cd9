"""`edgeadapt demo` with TensorRT. tests/integration/test_cli.py covers it on the CPU."""

from edgeadapt_runtime.backends.registry import BACKENDS
from edgeadapt_runtime.tools import benchmark
from fake_gpu import install_fake_gpu
from support.cli import run_cli


def test_demo_serves_with_tensorrt_when_available(monkeypatch):
    gpu = install_fake_gpu(monkeypatch)
    # The fake is no faster than the CPU, so leave no other backend to select.
    monkeypatch.setitem(BACKENDS, "cpu", BACKENDS["tensorrt"])
    for name in ("openvino", "gpu"):
        monkeypatch.delitem(BACKENDS, name)
    monkeypatch.setattr(benchmark, "_measure_startup", lambda *_: (0, 0))  # A child has no fake.
    assert "tensorrt backend" in run_cli("demo").stdout
    assert gpu.build_count >= 2
