"""The command line: default paths, text and JSON output, error messages and lazy imports."""

import json
import shutil

import pytest

from edgeadapt.cli import main
from runtime_fixtures import CLASSES, run_python
from support.cli import run_cli, run_cli_expecting_error, run_cli_json
from support.datasets import write_class_directories


@pytest.fixture
def fit_command(custom_model_args, tmp_path):
    """The arguments of `fit` other than `--support`."""
    return ["fit", "--classes", ",".join(CLASSES), "--out", tmp_path / "out", *custom_model_args]


def test_fit_export_eval_and_bench_share_default_bundle_path(
    custom_model_args, support_directory, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    options = ["--support", support_directory, "--classes", ",".join(CLASSES), *custom_model_args]
    fit_output = run_cli("fit", *options).stdout
    assert "stretched to 32x32" in fit_output
    assert "RGB, mean 0.485,0.456,0.406" in fit_output
    assert "set --color, --mean, --std" in fit_output
    assert "kept" in run_cli("export").stdout
    assert "Accuracy 100.0%" in run_cli("eval", "--data", support_directory).stdout
    assert "start-up" in run_cli("bench", "--seconds", 0, "--precision", "fp32").stdout


@pytest.mark.parametrize(
    ("class_counts", "expected_warning"),
    [
        ({"stop": 2, "go": 2}, "rename the directory"),
        (
            dict.fromkeys(CLASSES, 0) | {"amber": 4, "cyan": 4},
            "no directory names one of the model's",
        ),
        ({CLASSES[0]: 2}, "nothing was adapted"),
    ],
)
def test_fit_reports_likely_mistakes(class_counts, expected_warning, fit_command, tmp_path):
    support = write_class_directories(tmp_path / "data", class_counts)
    assert expected_warning in run_cli(*fit_command, "--support", support).output


def test_fit_json_is_only_stdout_and_equals_stored_report(fit_command, support_directory, tmp_path):
    result = run_cli_json(*fit_command, "--support", support_directory)
    assert result["shots"] == dict.fromkeys(CLASSES, 5)
    assert json.loads((tmp_path / "out" / "private" / "report.json").read_text()) == result


def test_errors_name_invalid_directories(exported_bundle, fit_command, support_directory, tmp_path):
    (tmp_path / "empty" / "red lamp").mkdir(parents=True)
    corrupt = shutil.copytree(support_directory, tmp_path / "corrupt")
    (corrupt / CLASSES[1] / "bad.jpg").write_text("not an image")
    misspelled = write_class_directories(tmp_path / "misspelled", {"red lmap": 1})
    expected_messages = {
        tmp_path / "absent": "absent does not exist",
        tmp_path / "empty": "empty contains no images",
        support_directory / CLASSES[0]: "one subdirectory per class",
        corrupt: "bad.jpg: it is empty or not an image",
        misspelled: "Did you mean 'red lamp'",
    }
    eval_command = ["eval", exported_bundle, "--data"]
    for directory, expected in expected_messages.items():
        assert expected in run_cli_expecting_error(*fit_command, "--support", directory)
        assert expected in run_cli_expecting_error(*eval_command, directory)
    unknown = write_class_directories(tmp_path / "unknown", {"zebra": 1})
    assert "the model lacks: zebra" in run_cli_expecting_error(*eval_command, unknown)
    image_paths = sorted((support_directory / CLASSES[0]).iterdir())
    assert "is not a bundle" in run_cli_expecting_error("predict", *image_paths)
    assert "no bundle at" in run_cli_expecting_error(
        "eval", tmp_path / "absent", "--data", support_directory
    )


def test_predict_continues_after_unreadable_file(exported_bundle, support_directory, tmp_path):
    (tmp_path / "bad.jpg").touch()
    inputs = [tmp_path / "bad.jpg", support_directory / CLASSES[2]]
    result = run_cli("predict", exported_bundle, *inputs, "--json")
    records = [json.loads(line) for line in result.stdout.splitlines()]
    assert result.exit_code == 1
    assert "bad.jpg" in records[0]["error"]
    assert [record["label"] for record in records[1:]] == [CLASSES[2]] * 5


def test_class_names_are_printed_literally(custom_model_args, tmp_path):
    class_names = ["[bold]a[x", "\x1b]0;b\x07", ":smile:"]
    data = write_class_directories(tmp_path / "data", dict.fromkeys(class_names, 1))
    out = tmp_path / "out"
    options = ["--classes", ",".join(class_names), "--out", out, *custom_model_args]
    for command in (
        ["fit", "--support", data, *options],
        ["eval", out, "--data", data],
        ["predict", out, data],
    ):
        output = run_cli(*command).stdout
        assert all(text in output for text in ("[bold]a[x", r"\x1b]0;b\x07", ":smile:"))
        assert "\x1b" not in output


def test_closing_markup_tag_is_printed_literally(support_directory, tmp_path, monkeypatch):
    """A directory name cannot contain `/`, so the tag reaches a table as a layer's name."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tagged.py").write_text(
        "from torch import nn\n"
        "from support.models import create_classifier\n"
        "def create_model():\n"
        "    block = nn.Sequential(nn.Conv2d(3, 8, 3))\n"
        "    block.add_module('[bold]a[/x]', nn.BatchNorm2d(8))\n"
        "    return create_classifier(block)\n"
    )
    result = run_cli(
        "diagnose", "tagged.py:create_model", "--data", support_directory, "--size", 32
    )
    assert "[bold]a[/x]" in result.stdout, result.output


def test_bench_times_every_variant(exported_bundle):
    options = ["--seconds", 0, "--frame", "64x48", "--backend", "cpu"]
    result = run_cli_json("bench", exported_bundle, *options)
    assert (result["frame_width"], result["frame_height"]) == (64, 48)
    assert [variant["precision"] for variant in result["variants"]] == ["fp32", "int8"]
    for variant in result["variants"]:
        assert set(variant["network_ms"]) == {"p50", "p95", "p99"}
        assert variant["resident_mb"] > variant["file_mb"] > 0


def test_demo_improves_accuracy():
    result = run_cli_json("demo")
    assert result["lab_accuracy"] > 0.9
    assert result["accuracy_after"] > max(0.85, result["accuracy_before"] + 0.2)


@pytest.mark.parametrize("command", main.commands)
def test_help_has_example(command):
    assert f"edgeadapt {command} " in run_cli(command, "--help").stdout.partition("Example")[2]


def test_serving_commands_import_neither_torch_nor_onnx(exported_bundle, support_directory):
    code = """
import sys
from edgeadapt.cli import main
bundle, data = sys.argv[1:]
main(["--help"], standalone_mode=False)
main(["predict", bundle, data], standalone_mode=False)
main(["eval", bundle, "--data", data], standalone_mode=False)
main(["bench", bundle, "--seconds", "0"], standalone_mode=False)
print({"torch", "onnx"} & set(sys.modules))
"""
    assert run_python(code, exported_bundle, support_directory).stdout.splitlines()[-1] == "set()"


def test_fit_reports_bad_arguments_before_importing_torch(support_directory, tmp_path):
    code = """
import sys
from edgeadapt.cli import main
for option in sys.argv[2:]:
    try:
        main(["fit", "--support", sys.argv[1], option])
    except SystemExit as error:
        assert error.code
print("torch" in sys.modules)
"""
    (tmp_path / "notes.txt").touch()
    expected_messages = {
        "--model=./absent": "path in --model",
        "--weights=absent.pt": "path in --weights",
        "--student=absent.onnx": "path in --student",
        "--unlabelled=absent": "path in --unlabelled",
        "--validation=absent": "absent does not exist",
        "--classes=absent.txt": "absent.txt",
        "--size=100000": "smaller --size",
        "--out=notes.txt": "notes.txt",
    }
    process = run_python(code, support_directory, *expected_messages, cwd=tmp_path)
    assert process.stdout == "False\n", process.stderr
    for message in expected_messages.values():
        assert message in process.stderr


def test_help_imports_no_array_library():
    result = run_python("import sys, edgeadapt.cli; print('numpy' in sys.modules)")
    assert result.stdout == "False\n", result.stderr


def test_fit_logs_progress_when_stderr_is_not_a_terminal(
    support_directory, custom_model_args, tmp_path
):
    arguments = ["--support", support_directory, *custom_model_args, "--out", tmp_path / "out"]
    result = run_cli(
        "fit", *arguments, "--classes", ",".join(CLASSES), "--method", "lccs", "--json"
    )
    assert json.loads(result.stdout)["labels"] == CLASSES
    assert {"Loading the model", "Reading images"} <= set(result.stderr.splitlines())
    assert "\x1b" not in result.stderr
    assert run_cli("predict", tmp_path / "out", support_directory, "--backend", "cpu").stderr == ""
