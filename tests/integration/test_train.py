"""The `train` command and function."""

import math
import shutil

import numpy as np
import onnx
import pytest
import safetensors.torch
import timm
from torch import nn

import edgeadapt
from edgeadapt.engine.checkpoint import CheckpointManager
from edgeadapt.engine.device import supports_bfloat16
from edgeadapt.engine.device_selection import select_device
from edgeadapt.methods.pseudo_labeling import teacher_probe, unsupervised
from edgeadapt.recipes.source_training import pipeline, trainer
from runtime_fixtures import CLASSES, IMAGE_SIZE, generate_images
from support.cli import run_cli, run_cli_expecting_error, run_cli_json
from support.datasets import (
    generate_labeled_images,
    normalize_images,
    write_class_directories,
    write_images,
)
from support.hyperparameters import override_hyperparameters
from support.models import create_classifier, create_small_model, randomize_batchnorm

FAST_OPTIONS = {"size": IMAGE_SIZE, "epochs": 2, "device": "cpu", "teacher": "none"}


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    return write_class_directories(directory, dict.fromkeys(CLASSES, 12), seed=4)


@pytest.fixture
def resnet_directory(tmp_path):
    """The timm directory of a narrow ResNet with five unrelated classes."""
    model = randomize_batchnorm(timm.create_model("test_resnet", num_classes=5))
    timm.models._hub.save_for_hf(model, tmp_path / "resnet", safe_serialization=True)
    return tmp_path / "resnet"


def read_weights_file(result):
    return (result.out / "model.safetensors").read_bytes()


def test_trained_model_loads_in_timm_and_reproduces_validation_accuracy(
    resnet_directory, data_directory, support_directory, tmp_path
):
    second_domain = write_class_directories(tmp_path / "other", {"Red_Lamp": 3})
    command = ["train", "--data", data_directory, "--data", second_domain, "--epochs", 20]
    command += ["--model", resnet_directory, "--size", IMAGE_SIZE, "--resize", "squash"]
    result = run_cli_json(*command, "--validation", support_directory, "--out", tmp_path / "out")
    assert (result["labels"], result["image_count"]) == (sorted(CLASSES), 39)
    model = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True).eval()
    images, targets = generate_labeled_images(5)
    config = model.pretrained_cfg
    predictions = model(normalize_images(images, config["mean"], config["std"])).argmax(1)
    predicted_labels = np.array(config["label_names"])[predictions]
    accuracy = np.mean(predicted_labels == np.array(CLASSES)[targets])
    assert accuracy == pytest.approx(result["epochs"][-1]["accuracy"])
    assert accuracy > 0.9


def test_custom_model_gains_classes_and_needs_its_definition_for_fit(
    custom_model_args, support_directory, tmp_path
):
    data = write_class_directories(tmp_path / "data", dict.fromkeys([*CLASSES, "amber"], 10))
    trained = tmp_path / "trained"
    result = run_cli("train", "--data", data, *custom_model_args, "--out", trained)
    assert "--weights" in result.stdout
    command = ["fit", "--support", support_directory, "--method", "lccs"]
    command += ["--out", tmp_path / "adapted"]
    assert "FILE.py:FUNCTION" in run_cli_expecting_error(*command, "--model", trained)
    assert len(run_cli_json(*command, *custom_model_args[:2], "--weights", trained)["labels"]) == 4


@pytest.mark.parametrize("max_cached_features", [0, 99])
def test_resumed_run_equals_uninterrupted_run(
    max_cached_features, source_model, data_directory, teacher, tmp_path, monkeypatch
):
    target = write_images(tmp_path / "target", generate_labeled_images(3)[0] // 2)
    options = FAST_OPTIONS | {"target": target, "teacher": teacher, "mixstyle": True, "batch": 8}
    override_hyperparameters(monkeypatch, unsupervised, min_quality_margin=-math.inf)
    monkeypatch.setattr(teacher_probe, "MAX_CACHED_FEATURES", max_cached_features)
    monkeypatch.setattr(pipeline, "CHECKPOINT_INTERVAL", 3)
    save_checkpoint = CheckpointManager.save_checkpoint

    def train_into(name, options):
        return edgeadapt.train(data_directory, source_model, out=tmp_path / name, **options)

    def save_and_interrupt(manager, state):
        save_checkpoint(manager, state)
        if state["step"] == 8:
            raise KeyboardInterrupt

    uninterrupted = train_into("uninterrupted", options)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CheckpointManager, "save_checkpoint", save_and_interrupt)
        train_into("resumed", options)
    assert not train_into("resumed", FAST_OPTIONS).resumed_at_step  # Other options start afresh.
    resumed = train_into("resumed", options)
    assert (resumed.resumed_at_step, resumed.epochs) == (8, uninterrupted.epochs)
    assert resumed.teacher == str(teacher)
    assert read_weights_file(resumed) == read_weights_file(uninterrupted)
    names = sorted(path.name for path in tmp_path.iterdir())
    assert names == ["resumed", "resumed.previous", "target", "uninterrupted"]


def test_invalid_options_are_rejected_without_writing_files(
    custom_model_args, data_directory, tmp_path
):
    command = ["train", "--data", data_directory, *custom_model_args]
    assert "outside it" in run_cli_expecting_error(*command, "--out", data_directory)
    command += ["--out", tmp_path / "out"]
    for arguments, expected_message in [
        (["--out", data_directory / "trained"], "is inside"),
        (["--rbn"], "ResNet-like"),
        (["--validation", data_directory], "are in --data too"),
        (["--batch", 1], "--batch must be at least 2"),
        (["--target", tmp_path / "absent"], "absent is not a directory"),
        (["--teacher", "resnet18"], "needs --target"),
        (["--target", tmp_path / "lab.pt"], "For a video"),
    ]:
        assert expected_message in run_cli_expecting_error(*command, *arguments)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["lab.pt", "lab.py"]


def test_final_statistics_follow_source_class_distribution(tmp_path, monkeypatch):
    override_hyperparameters(monkeypatch, trainer, final_statistics_sample_count=20)
    for name, intensity, count in (("dark", 0, 30), ("light", 200, 10)):
        images = np.full((count, IMAGE_SIZE, IMAGE_SIZE, 3), intensity, np.uint8)
        write_images(tmp_path / "data" / name, images)
    model = create_classifier(nn.BatchNorm2d(3), nn.Conv2d(3, 8, 1))
    options = FAST_OPTIONS | {"mean": 0, "std": 1, "out": tmp_path / "out", "epochs": 1}
    for seed in range(4):
        result = edgeadapt.train(tmp_path / "data", model, seed=seed, **options)
        state = safetensors.torch.load_file(result.out / "model.safetensors")
        assert state["0.running_mean"] == pytest.approx([200 / 255 / 4] * 3, abs=2e-3)


@pytest.mark.parametrize(
    "corrupt_splits", [("data", "data"), ("target", "data"), ("target", "validation")]
)
def test_all_corrupt_images_are_reported_before_first_epoch_ends(
    corrupt_splits, source_model, data_directory, support_directory, tmp_path
):
    sources = {"data": data_directory, "validation": support_directory, "target": support_directory}
    splits = {name: shutil.copytree(path, tmp_path / name) for name, path in sources.items()}
    corrupt_paths = [
        splits[name] / CLASSES[index] / "corrupt.png" for index, name in enumerate(corrupt_splits)
    ]
    for path in corrupt_paths:
        path.write_text(str(path))
    epochs = []
    options = FAST_OPTIONS | {"epochs": 9, "out": tmp_path / "out", "on_epoch": epochs.append}
    with pytest.raises(edgeadapt.EdgeAdaptError) as raised:
        edgeadapt.train(model=source_model, **splits, **options)
    assert not epochs
    assert all(str(path) in str(raised.value) for path in corrupt_paths)


def test_model_without_batchnorm_converges_by_default_and_diverges_at_high_rate(
    data_directory, tmp_path
):
    layers = [layer for _ in range(4) for layer in (nn.Conv2d(8, 8, 3), nn.ReLU())]
    model = create_classifier(nn.Conv2d(3, 8, 3), *layers)
    options = FAST_OPTIONS | {"out": tmp_path / "out"}
    with pytest.raises(edgeadapt.EdgeAdaptError, match="diverged"):
        edgeadapt.train(data_directory, model, rate=1, **options)
    assert edgeadapt.train(data_directory, model, **options).epochs[-1].accuracy == 1


def test_final_statistics_cover_source_and_target(data_directory, support_directory, tmp_path):
    both_domains = tmp_path / "both"
    target = write_images(both_domains / "target", generate_labeled_images(12)[0] // 3)
    shutil.copytree(data_directory, both_domains / "source")
    model = create_small_model()
    options = FAST_OPTIONS | {"epochs": 10, "validation": support_directory}

    def train_and_measure_shift(name, target):
        result = edgeadapt.train(
            data_directory, model, out=tmp_path / name, target=target, **options
        )
        return edgeadapt.diagnose(model, both_domains, weights=result.out, device="cpu").early

    shift_without_target = train_and_measure_shift("source-only", None)
    shift_with_target = train_and_measure_shift("with-target", target)
    tolerance = 0.01 if supports_bfloat16(select_device(options["device"])) else 1e-3
    assert shift_with_target < tolerance < 0.2 < shift_without_target


@pytest.mark.parametrize("counts", [(12, 12, 12), (30, 3, 3), (36,), (1,)])
def test_darker_target_is_learned_with_any_class_distribution(counts, data_directory, tmp_path):
    class_images = [generate_images(index, count, seed=7) for index, count in enumerate(counts)]
    images = np.concatenate(class_images) // 4 * 3
    target = write_images(tmp_path / "target", images)
    model = create_small_model().eval()
    options = FAST_OPTIONS | {"epochs": 30, "target": target, "out": tmp_path / "out"}
    result = edgeadapt.train(data_directory, model, **options)
    model.load_state_dict(safetensors.torch.load_file(result.out / "model.safetensors"))
    predictions = [result.labels[index] for index in model(normalize_images(images)).argmax(1)]
    assert predictions == np.repeat(CLASSES[: len(counts)], counts).tolist()


@pytest.mark.parametrize(
    ("has_random_classes", "expected_reason"),
    [(True, "cannot separate the source classes"), (False, "is not clearly better")],
)
def test_rejected_teacher_does_not_change_model(
    has_random_classes,
    expected_reason,
    source_model,
    data_directory,
    teacher,
    tmp_path,
    monkeypatch,
):
    noise = np.random.default_rng(0).integers(0, 256, (3, 20, IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
    if has_random_classes:
        data_directory = tmp_path / "data"
        write_images(data_directory / "a", noise[0])
        write_images(data_directory / "b", noise[1])
    override_hyperparameters(monkeypatch, unsupervised, min_quality_margin=math.inf)
    options = FAST_OPTIONS | {"target": write_images(tmp_path / "target", noise[2])}
    without_teacher = edgeadapt.train(data_directory, source_model, out=tmp_path / "a", **options)
    options["teacher"] = teacher
    with_teacher = edgeadapt.train(data_directory, source_model, out=tmp_path / "b", **options)
    assert with_teacher.teacher is None
    assert expected_reason in with_teacher.teacher_skip_reason
    assert read_weights_file(with_teacher) == read_weights_file(without_teacher)


def test_rbn_model_adapts_exports_and_adapts_again(
    resnet_directory, data_directory, support_directory, tmp_path, subtests
):
    options = FAST_OPTIONS | {"size": 64, "epochs": 6, "rbn": True, "out": tmp_path / "trained"}
    trained = edgeadapt.train(data_directory, resnet_directory, **options)
    first = edgeadapt.fit(support_directory, trained.out, out=tmp_path / "first", method="lccs")
    exported = edgeadapt.export(first.bundle, trt=True)
    assert set(exported.variants) == {"fp32", "int8", "fp16", "int8-trt"}
    with subtests.test("TensorRT builds all three engines"):
        if exported.engine_skip_reason:
            pytest.skip(exported.engine_skip_reason)
        assert [engine.error for engine in exported.engines] == [None] * 3
    operators = [node.op_type for node in onnx.load(first.bundle / "model.onnx").graph.node]
    assert operators.count("InstanceNormalization") == len(trained.rbn_layers) == 2
    assert "BatchNormalization" not in operators
    second = edgeadapt.fit(support_directory, first.bundle, out=tmp_path / "second", method="lccs")
    assert edgeadapt.evaluate(second.bundle, data=data_directory).accuracy > 0.9


def test_train_keeps_last_different_model_as_previous(data_directory, source_model, tmp_path):
    def train_with_seed(seed, **options):
        options = FAST_OPTIONS | {"epochs": 1, "seed": seed} | options
        return edgeadapt.train(data_directory, source_model, out=tmp_path / "trained", **options)

    weights = [read_weights_file(train_with_seed(seed)) for seed in (0, 1, 2, 2)]
    previous = tmp_path / "trained.previous"
    with pytest.raises(edgeadapt.EdgeAdaptError, match="would be deleted"):
        train_with_seed(3, weights=previous)
    assert (previous / "model.safetensors").read_bytes() == weights[1] != weights[2]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["trained", "trained.previous"]
