"""Error messages name an option as a keyword argument in Python and as a flag in the CLI."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from click.testing import CliRunner

from edgeadapt_runtime.cli import main
from edgeadapt_runtime.errors import (
    InvalidOptionError,
    check_choice,
    format_option,
    use_cli_option_names,
    uses_cli_option_names,
)
from edgeadapt_runtime.tools.benchmark import bench
from runtime_fixtures import FORMAT_1_BUNDLE


@pytest.mark.parametrize(
    ("arguments", "expected_keyword", "expected_flag"),
    [
        (("every_frame",), "every_frame", "--every-frame"),
        (("device", "cpu"), 'device="cpu"', "--device cpu"),
        (("trt", True), "trt=True", "--trt"),
        (("epochs", 1), "epochs=1", "--epochs 1"),
        (("mean", (1, 2, 3)), "mean=(1, 2, 3)", "--mean 1,2,3"),
        (("out", Path("adapted")), 'out="adapted"', "--out adapted"),
    ],
)
def test_format_option_follows_caller_style(arguments, expected_keyword, expected_flag):
    with use_cli_option_names():
        assert format_option(*arguments) == expected_flag
    assert format_option(*arguments) == expected_keyword


def test_cli_option_names_apply_to_worker_threads():
    with use_cli_option_names(), ThreadPoolExecutor() as pool:
        assert pool.submit(uses_cli_option_names).result()


def test_invalid_option_error_survives_pickling():
    with pytest.raises(InvalidOptionError) as raised:
        check_choice("color", "cmyk", ("rgb", "bgr"))
    restored = pickle.loads(pickle.dumps(raised.value))
    assert str(restored) == "color must be one of rgb, bgr, got 'cmyk'."


def test_bench_error_names_flag_only_on_command_line():
    arguments = ["bench", str(FORMAT_1_BUNDLE), "--backend", "cpu", "--frame", "0x10"]
    assert "Error: --frame must be from 1" in CliRunner().invoke(main, arguments).output
    with pytest.raises(InvalidOptionError, match=r"^frame must be from 1 .* got \(0, 10\)"):
        bench(FORMAT_1_BUNDLE, backend="cpu", frame=(0, 10))
