"""`scripts/check_gpu`, as far as it runs without a GPU."""

import os
import subprocess
import sys

from runtime_fixtures import REPOSITORY_ROOT


def run_check_gpu(*arguments):
    command = [sys.executable, REPOSITORY_ROOT / "scripts" / "check_gpu", *arguments]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, capture_output=True, text=True, env=environment)


def test_check_gpu_fails_without_gpu():
    result = run_check_gpu()
    assert result.returncode == 1
    assert "No NVIDIA GPU" in result.stderr


def test_check_gpu_runs_every_stage_on_cpu():
    result = run_check_gpu("--cpu", "--model", "test_resnet", "--size", "48")
    assert result.returncode == 0, result.stdout + result.stderr
    for expected in ("fit --unlabelled", "export --trt", "absent tensorrt", "| cpu | fp32 |"):
        assert expected in result.stdout
