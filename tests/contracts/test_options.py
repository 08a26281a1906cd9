"""The Python signatures, the Click options and the dataclasses in `edgeadapt.config` agree."""

import dataclasses
import inspect
import os
import pickle
import pydoc
import re
from typing import Annotated

import click
import numpy as np
import pytest
from click.testing import CliRunner

import edgeadapt
from edgeadapt import EdgeAdaptError, config
from edgeadapt.cli import main
from edgeadapt.cli.options import add_options
from edgeadapt.option_schema import Option, accept_options, list_declarations
from edgeadapt_runtime.errors import InvalidOptionError
from runtime_fixtures import run_python
from support.cli import run_cli, run_cli_expecting_error

CONFIG_CLASSES = {
    "collect": config.CollectConfig,
    "compare": config.CompareConfig,
    "diagnose": config.DiagnoseConfig,
    "evaluate": config.EvaluateConfig,
    "fit": config.FitConfig,
    "fleet": config.FleetConfig,
    "label": config.LabelConfig,
    "train": config.TrainConfig,
}
INPUT_OPTIONS = "size resize color mean std"
FIT_OPTIONS = (
    "weights classes method teacher latency frame head vectors epochs crop trust_class_order "
    f"report_pictures seed device {INPUT_OPTIONS}"
)
EXPORT_OPTIONS = "precision trt deploy triton deepstream"
# The documented positional order and keywords, written out so that a change in config.py fails.
PUBLIC_SIGNATURES = {
    "bench": ("bundle", "backend precision frame seconds"),
    "collect": (
        "source out",
        f"count duration model weights classes regions validation teacher seed device "
        f"{INPUT_OPTIONS}",
    ),
    "compare": (
        "support data model",
        f"weights classes methods shots draws streams seed device {INPUT_OPTIONS}",
    ),
    "diagnose": ("model data", f"weights plot device {INPUT_OPTIONS}"),
    "evaluate": ("bundle", "data backend precision"),
    "export": ("bundle", EXPORT_OPTIONS),
    "fit": ("support model", f"out unlabelled validation {FIT_OPTIONS}"),
    "fleet": ("root model", f"out address threads on_camera {FIT_OPTIONS} {EXPORT_OPTIONS}"),
    "label": ("directory", "port on_ready"),
    "train": (
        "data model",
        "weights out target teacher validation mixstyle rbn epochs batch rate seed device "
        f"on_epoch {INPUT_OPTIONS}",
    ),
}
# For each function, values of its required arguments and the equivalent command line.
REQUIRED_ARGUMENTS = {
    "collect": ({"source": "a", "out": "b"}, ["collect", "a", "--out", "b"]),
    "compare": ({"support": "a", "data": "b"}, ["compare", "--support", "a", "--data", "b"]),
    "diagnose": ({"model": "a", "data": "b"}, ["diagnose", "a", "--data", "b"]),
    "evaluate": ({"data": "a"}, ["eval", "--data", "a"]),
    "fit": ({"support": "a"}, ["fit", "--support", "a"]),
    "fleet": ({"root": "a", "out": "b"}, ["fleet", "a", "--out", "b"]),
    "label": ({"directory": "a"}, ["label", "a"]),
    "train": ({"data": "a"}, ["train", "--data", "a"]),
}


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def get_parameters(function_name):
    return inspect.signature(getattr(edgeadapt, function_name)).parameters


def get_command(function_name):
    return main.commands["eval" if function_name == "evaluate" else function_name]


def get_field_names(config_class):
    return {field.name for field in dataclasses.fields(config_class)}


def test_dir_lists_public_names():
    assert set(dir(edgeadapt)) == {
        "EdgeAdaptError",
        "LabeledImages",
        "__version__",
        *PUBLIC_SIGNATURES,
    }


@pytest.mark.parametrize("name", PUBLIC_SIGNATURES)
def test_signature_keeps_documented_arguments(name):
    positional_names, keyword_names = PUBLIC_SIGNATURES[name]
    parameters = get_parameters(name).values()
    positional = [item.name for item in parameters if item.kind is item.POSITIONAL_OR_KEYWORD]
    keywords = {item.name for item in parameters if item.kind is item.KEYWORD_ONLY}
    assert positional == positional_names.split()
    assert keywords >= set(keyword_names.split())
    assert len(positional) + len(keywords) == len(parameters), "*args or **kwargs hides options"


@pytest.mark.parametrize("name", CONFIG_CLASSES)
def test_signature_matches_config(name):
    expected = inspect.signature(CONFIG_CLASSES[name]).parameters.values()
    assert {item.name: (item.kind, item.default) for item in get_parameters(name).values()} == {
        item.name: (item.kind, item.default) for item in expected
    }


def test_export_signature_matches_export_options():
    defaults = {name: parameter.default for name, parameter in get_parameters("export").items()}
    del defaults["bundle"]
    assert defaults == config.ExportOptions().to_keywords()


@pytest.mark.parametrize("name", PUBLIC_SIGNATURES)
def test_click_parameters_match_signature(name):
    parameters = {key: item for key, item in get_parameters(name).items() if key[:3] != "on_"}
    command = get_command(name)
    click_parameters = {item.name: item for item in command.params if item.name != "as_json"}
    assert click_parameters.keys() == parameters.keys()
    _, arguments = REQUIRED_ARGUMENTS.get(name, ({}, [name]))
    parsed_values = command.make_context(name, arguments[1:]).params
    for key, parameter in parameters.items():
        assert click_parameters[key].required == (parameter.default is parameter.empty), key
        if parameter.default is not parameter.empty:
            value = parsed_values[key]
            value = os.fspath(value) if isinstance(value, os.PathLike) else value
            assert value == parameter.default, key
        if isinstance(click_parameters[key], click.Option):
            assert click_parameters[key].opts == [f"--{key.replace('_', '-')}"]


def test_fleet_has_every_fit_option_except_camera_paths():
    missing = get_field_names(config.FitConfig) - get_field_names(config.FleetConfig)
    assert missing == {"support", "unlabelled", "validation"}


@pytest.mark.parametrize("name", PUBLIC_SIGNATURES)
def test_python_help_describes_every_argument_and_result(name):
    function = getattr(edgeadapt, name)
    help_text = pydoc.render_doc(function, renderer=pydoc.plaintext)
    for argument in get_parameters(name):
        assert re.search(rf"^ +{argument}: \S", help_text, re.MULTILINE), argument
    assert "Returns:" in help_text
    result_class = inspect.signature(function, eval_str=True).return_annotation
    for field_name in get_field_names(result_class):
        assert re.search(rf"^ *{field_name}: \S", result_class.__doc__, re.MULTILINE), field_name


def test_python_help_states_defaults():
    docstring = " ".join(edgeadapt.fit.__doc__.split())
    assert "out: Output directory for the bundle. Default: 'adapted'." in docstring
    for parameter, option in list_declarations(config.FitConfig):
        assert parameter.default is not None or "Default: " in option.help, parameter.name


@pytest.mark.parametrize("name", CONFIG_CLASSES)
def test_help_text_refers_to_options_in_each_interface_style(name):
    option_names = get_field_names(CONFIG_CLASSES[name])
    for _, option in list_declarations(CONFIG_CLASSES[name]):
        assert "--" not in option.help + option.python_help
        if option.cli:
            assert set(re.findall(r"`(\w+)`", option.help)) <= option_names | {"collect"}
    for parameter in get_command(name).params:
        assert "`" not in (getattr(parameter, "help", None) or "")


def test_fit_help_explains_lccs_and_latency():
    help_text = " ".join(run_cli("fit", "--help").stdout.split())
    assert "Linear Combination Coefficients for batch normalization Statistics" in help_text
    assert "Shrinks the input" in help_text
    assert "on the same scale as --mean" in help_text


@pytest.mark.parametrize("name", CONFIG_CLASSES)
def test_mistyped_keyword_raises_type_error(name):
    keywords, _ = REQUIRED_ARGUMENTS[name]
    with pytest.raises(TypeError, match=rf"^{name}\(\) got an unexpected keyword argument 'sede'"):
        getattr(edgeadapt, name)(**keywords, sede=1)


@pytest.mark.parametrize(
    ("name", "option", "value", "requirement"),
    [
        ("collect", "count", 0, "must be at least 1"),
        ("collect", "validation", 2001, "must be at most 2000"),
        ("compare", "draws", 101, "must be at most 100"),
        ("compare", "methods", "unknown", "must be one of source, "),
        ("compare", "shots", 0, "must be at least 1"),
        ("diagnose", "plot", "shift.txt", "must end in .png"),
        ("fit", "epochs", -1, "must be at least 0"),
        ("fit", "latency", 0.0, "must be a positive number"),
        ("fit", "seed", -1, "must be at least 0"),
        ("fit", "vectors", "half", "must be a positive integer"),
        ("fleet", "threads", 0, "must be at least 1"),
        ("fleet", "vectors", 0, "must be a positive integer"),
        ("label", "port", 65536, "must be at most 65535"),
        ("train", "batch", 1, "must be at least 2"),
        ("train", "epochs", 0, "must be at least 1"),
        ("train", "rate", 2.0, "must be greater than 0"),
    ],
)
def test_invalid_value_names_argument_in_python_and_flag_in_cli(name, option, value, requirement):
    keywords, arguments = REQUIRED_ARGUMENTS[name]
    cli_message = run_cli_expecting_error(*arguments, f"--{option}={value}")
    assert cli_message.startswith(f"Error: --{option} {requirement}")
    assert str(value).removesuffix(".0") in cli_message.rpartition("got")[2]
    with pytest.raises(InvalidOptionError) as error:
        getattr(edgeadapt, name)(**keywords, **{option: value})
    assert str(error.value).startswith(f"{option} {requirement}")
    assert "--" not in str(error.value)


@pytest.mark.parametrize(
    ("option", "value"),
    [("method", "tent"), ("color", "rgba"), ("crop", (1, 2, 3)), ("frame", 640), ("seed", None)],
)
def test_python_rejects_values_that_click_rejects(option, value):
    with pytest.raises(InvalidOptionError, match=rf"^{option} must "):
        edgeadapt.fit("a", **{option: value})


@pytest.mark.parametrize(
    ("name", "options", "python_text", "cli_text"),
    [
        ("fit", {"teacher": "b"}, "teacher needs unlabelled", "--teacher needs --unlabelled"),
        ("fit", {"method": "lccs", "unlabelled": "b"}, 'method="lccs" does', "--method lccs does"),
        ("train", {"teacher": "b"}, "teacher needs target", "--teacher needs --target"),
    ],
)
def test_conflicting_options_name_arguments_in_python_and_flags_in_cli(
    name, options, python_text, cli_text
):
    keywords, arguments = REQUIRED_ARGUMENTS[name]
    flags = [f"--{option}={value}" for option, value in options.items()]
    assert cli_text in run_cli_expecting_error(*arguments, *flags)
    with pytest.raises(EdgeAdaptError, match=python_text):
        getattr(edgeadapt, name)(**keywords, **options)


def test_one_declaration_adds_keyword_flag_validation_and_help():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class ExtendedConfig(config.FitConfig):
        warmup_steps: Annotated[int, Option("Steps before `epochs` start.", minimum=0)] = 7

    @accept_options(ExtendedConfig)
    def get_warmup_steps(options):
        """Return the new option."""
        return options.warmup_steps

    @click.command()
    @add_options(ExtendedConfig)
    def command(**options):
        click.echo(get_warmup_steps(**options) + 1)

    assert get_warmup_steps("a") == 7
    assert "warmup_steps: Steps before `epochs` start. Default: 7." in get_warmup_steps.__doc__
    with pytest.raises(InvalidOptionError, match="warmup_steps must be at least 0, got -1"):
        get_warmup_steps("a", warmup_steps=-1)
    assert CliRunner().invoke(command, ["--support=a", "--warmup-steps=3"]).stdout == "4\n"
    assert "Steps before --epochs start." in CliRunner().invoke(command, ["--help"]).stdout


def test_cli_parses_values_to_documented_types():
    flags = "--size 64x32 --mean 0.5 --crop 1,2,3,4 --vectors 3 --latency 4 --teacher ./none"
    values = get_command("fit").make_context("fit", ["--support=a", *flags.split()]).params
    assert (values["size"], values["mean"], values["crop"]) == ((64, 32), 0.5, (1, 2, 3, 4))
    assert (values["vectors"], values["latency"], values["teacher"]) == (3, 4.0, "./none")
    url = "rtsp://camera/live"
    assert get_command("collect").make_context("collect", [url, "--out=a"]).params["source"] == url


def test_fleet_options_survive_pickling_and_build_fit_config():
    fleet_config = config.FleetConfig("root", "model", out="out", seed=3, on_camera=lambda *_: None)
    fit_options = pickle.loads(pickle.dumps(config.FitOptions.select_from(fleet_config)))
    assert config.FitConfig.select_from(fit_options, support="a") == config.FitConfig(
        "a", "model", seed=3
    )


def test_invalid_options_are_reported_without_importing_torch():
    code = """
import sys
import click
from edgeadapt.cli import main
for arguments in sys.argv[1:]:
    try:
        main(arguments.split(), standalone_mode=False)
    except click.ClickException as error:
        print(error.message.split()[0])
print("torch" in sys.modules)
"""
    command_lines = [
        "fit --support=a --epochs=-1",
        "train --data=a --batch=1",
        "compare --support=a --data=b --methods=unknown",
        "diagnose a --data=b --plot=shift.txt",
    ]
    output = run_python(code, *command_lines).stdout
    assert output.split() == ["--epochs", "--batch", "--methods", "--plot", "False"]


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("epochs", 2.5),
        ("epochs", float("inf")),
        ("seed", 1.5),
        ("crop", "1234"),
        ("crop", (0, 0, 1.5, 2)),
        ("latency", "4"),
        ("latency", [4]),
        ("size", "64"),
        ("mean", "red"),
        ("std", np.ones((3, 3))),
    ],
)
def test_wrong_option_type_raises_invalid_option_error(option, value):
    with pytest.raises(InvalidOptionError, match=rf"^{option} must "):
        config.FitConfig("a", **{option: value})


@pytest.mark.parametrize(
    ("option", "value", "expected"),
    [
        ("size", (224,), 224),
        ("size", np.int32(224), 224),
        ("size", np.array([64, 32]), (64, 32)),
        ("mean", [0.5], 0.5),
        ("std", np.array([0.5]), 0.5),
        ("mean", ["0.5", "0.25", "0"], (0.5, 0.25, 0.0)),
        ("crop", np.array([1.0, 2.0, 3.0, 4.0]), (1, 2, 3, 4)),
        ("epochs", 2.0, 2),
        ("seed", np.uint64(2**63 - 1), 2**63 - 1),
        ("latency", np.float32(4), 4.0),
        ("vectors", np.int64(3), 3),
    ],
)
def test_numeric_options_are_converted_to_builtin_types(option, value, expected):
    assert repr(getattr(config.FitConfig("a", **{option: value}), option)) == repr(expected)


def test_compare_help_states_test_set_limit():
    assert "At most 2,000" in " ".join(run_cli("compare", "--help").stdout.split())
