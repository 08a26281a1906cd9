"""The commands, Python names and JSON keys that the docs and `--help` of release 0.3.0 show.

The expected names are copied from that release. Add to them, but never edit one to match the code.
"""

import inspect
import json
import operator
import threading

import click
import numpy as np
import pytest
from click.testing import CliRunner

import edgeadapt
import edgeadapt.cli
import edgeadapt_runtime
import edgeadapt_runtime.cli
from edgeadapt_runtime import Classifier, DriftMonitor, Regions, Smoother
from runtime_fixtures import CLASSES, FRAMES
from support.cli import run_cli, run_cli_json
from support.compatibility import INITIAL_MODEL, REGIONS, RELEASE_DIRECTORY, VIDEO
from support.datasets import write_class_directories

BUNDLE = RELEASE_DIRECTORY / "bundles" / "rbn"
PROGRAMS = {"edgeadapt": edgeadapt.cli.main, "edgeadapt-runtime": edgeadapt_runtime.cli.main}

INPUT_FLAGS = "--size --resize --color --mean --std"
FIT_FLAGS = (
    "--model --weights --classes --method --teacher --latency --frame --head --vectors --epochs "
    f"--crop --trust-class-order --report-pictures --seed --device {INPUT_FLAGS}"
)
EXPORT_FLAGS = "--precision --trt --deploy --triton --deepstream"
# For each command, its required arguments and its options.
SERVING_COMMANDS = {
    "bench": ("", "--backend --precision --frame --seconds"),
    "drift": ("bundle a b", "--regions --limit --backend --precision"),
    "predict": (
        "bundle a b",
        "--regions --limit --every-frame --events --annotate --backend --precision",
    ),
}
COMMANDS = {
    **{f"{name} {key}": value for name in PROGRAMS for key, value in SERVING_COMMANDS.items()},
    "edgeadapt collect": (
        "camera:0 --out a",
        "--count --duration --model --weights --classes --regions --validation --teacher --seed "
        "--device",
    ),
    "edgeadapt compare": (
        "--support a --data b",
        "--model --weights --classes --methods --shots --draws --streams --seed --device "
        f"--trust-class-order {INPUT_FLAGS}",
    ),
    "edgeadapt demo": ("", "--out --seed"),
    "edgeadapt diagnose": ("model --data a", f"--weights --plot --device {INPUT_FLAGS}"),
    "edgeadapt eval": ("--data a", "--backend --precision"),
    "edgeadapt export": ("", EXPORT_FLAGS),
    "edgeadapt fit": ("--support a", f"--out --unlabelled --validation {FIT_FLAGS}"),
    "edgeadapt fleet": ("root --out a", f"--address --threads {FIT_FLAGS} {EXPORT_FLAGS}"),
    "edgeadapt label": ("directory", "--port"),
    "edgeadapt train": (
        "--data a --data b",
        "--model --weights --out --target --teacher --validation --mixstyle --rbn --epochs "
        f"--batch --rate --seed --device {INPUT_FLAGS}",
    ),
    "edgeadapt-runtime build": ("", "--precision"),
    "edgeadapt-runtime check": ("", ""),
}
BOOLEAN_FLAGS = {
    *("--every-frame", "--json", "--mixstyle", "--rbn", "--report-pictures", "--streams"),
    *("--trt", "--trust-class-order"),
}
# The values that every command with the option accepts. Any other option is given "2".
OPTION_VALUES = {
    "--backend": "auto cpu openvino gpu tensorrt",
    "--color": "rgb bgr gray",
    "--crop": "1,2,30,40",
    "--device": "cpu cuda cuda:1",
    "--duration": "90 90s 10m 2h",
    "--frame": "1280x720",
    "--head": "source centroid finetuned",
    "--latency": "4 0.5",
    "--mean": "0.5 0.4,0.5,0.6",
    "--method": "auto lccs",
    "--methods": "all source,lccs",
    "--precision": "auto fp32 fp16 int8",
    "--rate": "0.004",
    "--resize": "squash center pad",
    "--size": "224 320x240",
    "--std": "0.5 0.4,0.5,0.6",
    "--teacher": "none vit_small_patch14_dinov2.lvd142m",
    "--vectors": "3 all 90%",
}
BASELINE_NAMES = [
    *("source", "adabn", "test-time-bn", "tent", "finetune", "finetune-bn", "finetune-classifier"),
    *("finetune-features", "l2", "l2-sp", "delta", "late-fusion", "flute", "lccs", "lccs-source"),
    *("lccs-finetuned", "lccs-centroid", "lccs-then-bn", "auto"),
]

REQUIRED = inspect.Parameter.empty
INPUT_KEYWORDS = dict.fromkeys(("size", "resize", "color", "mean", "std"))
COMMON_KEYWORDS = {"weights": None, "seed": 0, "device": None}
FIT_KEYWORDS = {
    **dict.fromkeys(("classes", "teacher", "latency", "frame", "head", "vectors", "epochs")),
    **{"method": "auto", "crop": None, "trust_class_order": False, "report_pictures": False},
    **COMMON_KEYWORDS,
    **INPUT_KEYWORDS,
}
EXPORT_KEYWORDS = {
    **{"precision": "auto", "trt": False},
    **dict.fromkeys(("deploy", "triton", "deepstream")),
}
BACKEND_KEYWORDS = {"backend": "auto", "precision": "auto"}
# For each callable, the defaults of its positional parameters in order, and of its keywords.
SIGNATURES = {
    "bench": ({"bundle": "adapted"}, {"frame": None, "seconds": 2, **BACKEND_KEYWORDS}),
    "collect": (
        {"source": REQUIRED, "out": REQUIRED},
        {"count": 35, "validation": 0, **COMMON_KEYWORDS}
        | dict.fromkeys(("duration", "model", "classes", "regions", "teacher")),
    ),
    "compare": (
        {"support": REQUIRED, "data": REQUIRED, "model": None},
        {"draws": 3, "streams": False, "trust_class_order": False}
        | COMMON_KEYWORDS
        | INPUT_KEYWORDS
        | dict.fromkeys(("classes", "methods", "shots")),
    ),
    "diagnose": (
        {"model": REQUIRED, "data": REQUIRED},
        {"weights": None, "plot": None, "device": None, **INPUT_KEYWORDS},
    ),
    "evaluate": ({"bundle": "adapted"}, {"data": REQUIRED, **BACKEND_KEYWORDS}),
    "export": ({"bundle": "adapted"}, EXPORT_KEYWORDS),
    "fit": (
        {"support": REQUIRED, "model": None},
        {"out": "adapted", "unlabelled": None, "validation": None, **FIT_KEYWORDS},
    ),
    "fleet": (
        {"root": REQUIRED, "model": None},
        {"out": REQUIRED, "address": None, "threads": 1, **FIT_KEYWORDS, **EXPORT_KEYWORDS},
    ),
    "train": (
        {"data": REQUIRED, "model": None},
        {"out": "trained", "mixstyle": False, "rbn": False, "epochs": 10, "batch": 16}
        | dict.fromkeys(("target", "teacher", "validation", "rate"))
        | COMMON_KEYWORDS
        | INPUT_KEYWORDS,
    ),
    "Classifier": (
        {"bundle": "adapted"},
        {"color": None, "threads": None, "allow_build": True, **BACKEND_KEYWORDS},
    ),
    "Classifier.predict": ({"frame": REQUIRED}, {}),
    "Classifier.predict_batch": ({"frames": REQUIRED}, {}),
    "Classifier.predict_boxes": ({"frame": REQUIRED, "boxes": REQUIRED}, {"layout": None}),
    "Classifier.predict_regions": ({"frame": REQUIRED, "regions": REQUIRED}, {}),
    "Classifier.reload": ({"bundle": None}, {"allow_new_labels": False}),
    "Classifier.stream": (
        {"source": REQUIRED},
        {"every_frame": False, "backlog": 64, "timeout": 5, "wait_for_source": False}
        | dict.fromkeys(("regions", "live", "on_status")),
    ),
    "DriftMonitor": ({"window": 200, "every": 1}, {}),
    "Regions.load": ({"path": REQUIRED}, {}),
    "Smoother": ({"seconds": 0, "frames": 3}, {}),
    "Smoother.update": ({"frame": REQUIRED}, {}),
}
ERROR_NAMES = ("BackendError", "BundleError", "ImageError", "StreamError", "StreamOverflow")
VERDICT_FIELDS = "outcome before after low high rejected basis count scenes unjudged summary"


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def data_directory(tmp_path):
    return write_class_directories(tmp_path / "data", dict.fromkeys(CLASSES, 4), seed=7)


@pytest.fixture
def regions_path(tmp_path):
    path = tmp_path / "regions.json"
    path.write_text(json.dumps(REGIONS))
    return path


@pytest.fixture
def classifier():
    with Classifier(BUNDLE, color="rgb", backend="cpu") as classifier:
        yield classifier


def assert_has_attributes(instance, names):
    assert [name for name in names.split() if not hasattr(instance, name)] == []


def assert_has_keys(document, keys):
    assert document.keys() >= set(keys.split())


def run_predict_json(*arguments):
    result = run_cli("predict", BUNDLE, *arguments, "--backend=cpu", "--json")
    return result.exit_code, [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.parametrize("command_line", COMMANDS)
def test_command_accepts_documented_options_and_values(command_line):
    program_name, command_name = command_line.split()
    program = PROGRAMS[program_name]
    command = program.get_command(click.Context(program), command_name)
    required_arguments, flags = COMMANDS[command_line]
    help_words = CliRunner().invoke(program, [command_name, "--help"]).stdout.split()
    command.make_context(command_name, required_arguments.split())
    for flag in [*flags.split(), "--json"]:
        assert flag in help_words
        for value in OPTION_VALUES.get(flag, "2").split():
            option = flag if flag in BOOLEAN_FLAGS else f"{flag}={value}"
            command.make_context(command_name, [*required_arguments.split(), option])


@pytest.mark.parametrize("name", ["bench", "eval", "export"])
def test_command_reads_default_bundle(name):
    command = edgeadapt.cli.main.get_command(click.Context(edgeadapt.cli.main), name)
    arguments = COMMANDS[f"edgeadapt {name}"][0].split()
    assert str(command.make_context(name, [*arguments]).params["bundle"]) == "adapted"
    assert str(command.make_context(name, ["other", *arguments]).params["bundle"]) == "other"


@pytest.mark.parametrize("program_name", PROGRAMS)
def test_program_prints_version(program_name):
    assert edgeadapt.__version__ in CliRunner().invoke(PROGRAMS[program_name], ["--version"]).stdout


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature_keeps_order_names_and_defaults(name):
    module = edgeadapt_runtime if name[0].isupper() else edgeadapt
    signature = inspect.signature(operator.attrgetter(name)(module))
    parameters = {key: item for key, item in signature.parameters.items() if key != "self"}
    positional_defaults, keyword_defaults = SIGNATURES[name]
    positional_names = [
        key for key, item in parameters.items() if item.kind is item.POSITIONAL_OR_KEYWORD
    ]
    assert positional_names[: len(positional_defaults)] == list(positional_defaults)
    signature.bind_partial(**keyword_defaults)
    expected = positional_defaults | keyword_defaults
    for key, parameter in parameters.items():
        if key in expected:
            assert parameter.default == expected[key], key
        elif parameter.kind is not parameter.VAR_KEYWORD:
            assert parameter.default is not REQUIRED, f"{key} is a new required parameter"


def test_label_takes_directory_and_port():
    signature = inspect.signature(edgeadapt.label)
    signature.bind("camera")
    assert signature.parameters["port"].default == 0


def test_packages_export_released_names():
    function_names = {name for name in SIGNATURES if name[0].islower()}
    assert set(edgeadapt.__all__) >= {"EdgeAdaptError", "__version__", "label", *function_names}
    assert edgeadapt.EdgeAdaptError is edgeadapt_runtime.EdgeAdaptError
    class_names = "Classifier Drift DriftMonitor Event FrameResult Regions Result Smoother"
    assert set(edgeadapt_runtime.__all__) >= {"EdgeAdaptError", *class_names.split(), *ERROR_NAMES}
    assert_has_attributes(edgeadapt_runtime, class_names)
    for name in ERROR_NAMES:
        assert issubclass(getattr(edgeadapt_runtime, name), edgeadapt.EdgeAdaptError)


def test_classifier_has_documented_attributes(classifier):
    result = classifier.predict(FRAMES[0])
    assert isinstance(result, edgeadapt_runtime.Result)
    assert list(result.labels) == list(classifier.labels) == sorted(CLASSES)
    assert result.scores[result.labels.index(result.label)] == result.score
    assert isinstance(result.unfamiliar, bool)
    assert (classifier.backend, classifier.precision) == ("cpu", "fp32")
    for layout in ("xyxy", "xywh"):
        (box_result,) = classifier.predict_boxes(FRAMES[0], [(0, 0, 32, 32)], layout=layout)
        assert box_result.label == result.label
    assert classifier.reload() is False
    statistics = classifier.stats()
    assert (statistics.pictures, statistics.reloads, statistics.failed_reloads) == (3, 0, 0)
    assert_has_attributes(statistics.latency_ms, "p50 p95 p99")
    classifier.close()


@pytest.mark.parametrize(
    ("color", "shape"),
    [
        ("rgb", (32, 32, 3)),
        ("bgr", (32, 32, 3)),
        ("rgba", (32, 32, 4)),
        ("bgra", (32, 32, 4)),
        ("gray", (32, 32)),
        ("nv12", (48, 32)),
    ],
)
def test_classifier_accepts_documented_color(color, shape):
    with Classifier(BUNDLE, color=color, backend="cpu") as classifier:
        assert classifier.predict(np.resize(FRAMES, shape)).label in CLASSES


def test_stream_event_and_drift_have_documented_attributes(classifier, regions_path):
    assert_has_attributes(
        next(classifier.stream(VIDEO)),
        "label score scores unfamiliar index time frame dropped resumed",
    )
    smoother = Smoother(seconds=0, frames=1)
    monitor = DriftMonitor(window=10, every=1)
    events = []
    assert monitor.check() is None
    with classifier.stream(VIDEO, regions=Regions.load(regions_path)) as stream:
        for frame in stream:
            assert frame.regions["left"].label in CLASSES
            events += smoother.update(frame)
            monitor.add(frame)
        assert_has_attributes(stream.stats(), "frames dropped stalls reconnections age_ms")
        assert_has_attributes(stream.stats().age_ms, "p50 p95 p99")
        stream.close()
    assert_has_attributes(events[0], "region label previous index time")
    assert smoother.labels.keys() == {"left", "right"}
    assert_has_attributes(monitor.check(), "drifted score cause")


def test_stream_status_has_documented_states(classifier, caplog):
    states = []
    stall_reported = threading.Event()

    def generate_frames():
        yield FRAMES[0]
        stall_reported.wait(10)
        yield FRAMES[1]

    def record_status(status):
        states.append(status.state)
        stall_reported.set()

    list(classifier.stream(generate_frames(), live=True, timeout=0.2, on_status=record_status))
    assert states[-2:] == ["stalled", "resumed"]
    assert {record.name for record in caplog.records} == {"edgeadapt"}


def test_fit_verdict_has_documented_fields(data_directory, tmp_path):
    support = write_class_directories(tmp_path / "shots", dict.fromkeys(CLASSES, 2))
    options = {"validation": data_directory, "method": "lccs", "device": "cpu"}
    assert_has_attributes(edgeadapt.fit(support, INITIAL_MODEL, **options).verdict, VERDICT_FIELDS)
    flags = [f"--{name}={value}" for name, value in options.items()]
    document = run_cli_json("fit", "--support", support, "--model", INITIAL_MODEL, *flags)
    assert_has_keys(document["verdict"], VERDICT_FIELDS)
    assert document["verdict"]["outcome"] == "unclear"
    assert json.loads((tmp_path / "adapted/private/report.json").read_text()) == document
    assert (tmp_path / "adapted.previous" / "manifest.json").is_file()


def test_predict_json_has_documented_keys(data_directory, regions_path):
    exit_code, (line, error_line) = run_predict_json(
        data_directory / CLASSES[0] / "000.png", "a.png"
    )
    assert exit_code == 1
    assert_has_keys(line, "input label score unfamiliar")
    assert_has_keys(error_line, "input error")
    _, lines = run_predict_json(VIDEO, "--regions", regions_path, "--limit=1")
    assert [line["region"] for line in lines] == ["left", "right"]
    assert_has_keys(lines[0], "input frame time label score unfamiliar")


def test_predict_text_has_tab_separated_columns(data_directory):
    path = data_directory / CLASSES[0] / "000.png"
    name, label, score = run_cli("predict", BUNDLE, path, "--backend=cpu").stdout.split("\t")
    assert (name, label) == (str(path), CLASSES[0])
    assert 0 < float(score) <= 1


def test_drift_json_has_documented_keys(data_directory):
    assert_has_keys(
        run_cli_json("drift", BUNDLE, data_directory, "--backend=cpu"), "drifted score cause"
    )


def test_eval_json_has_documented_keys(data_directory):
    document = run_cli_json("eval", BUNDLE, "--data", data_directory, "--backend=cpu")
    assert_has_keys(document, "accuracy balanced_accuracy macro_f1 calibration_error confusions")
    assert len({row["threshold"] for row in document["thresholds"]}) == 9
    assert_has_keys(document["thresholds"][0], "misses false_alarms")


def test_diagnose_json_has_documented_keys(data_directory, tmp_path):
    document = run_cli_json("diagnose", BUNDLE, "--data", data_directory, "--device=cpu")
    assert_has_keys(document["layers"][0], "esm_mean esm_std relative")
    assert (tmp_path / "estimation-shift.png").is_file()


def test_compare_runs_documented_methods(tmp_path, data_directory):
    support = write_class_directories(tmp_path / "shots", dict.fromkeys(CLASSES, 2))
    document = run_cli_json(
        *("compare", "--support", support, "--data", data_directory, "--model", INITIAL_MODEL),
        *("--methods", ",".join(BASELINE_NAMES), "--draws=1", "--device=cpu"),
    )
    assert {row["method"] for row in document["methods"]} == set(BASELINE_NAMES)


def test_fleet_json_has_documented_keys(tmp_path):
    # A camera with an empty class directory fails before Ray starts.
    (tmp_path / "site" / "gate" / "shots" / CLASSES[0]).mkdir(parents=True)
    result = run_cli("fleet", "site", "--model", INITIAL_MODEL, "--out", "bundles", "--json")
    assert result.exit_code == 1
    (camera,) = json.loads(result.stdout)["cameras"]
    assert_has_keys(camera, "seconds before")
    assert (tmp_path / "bundles" / "fleet.html").is_file()
