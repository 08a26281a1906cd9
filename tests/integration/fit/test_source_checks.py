"""The checks of a source model against the shots: input normalization, outputs and class order."""

import copy
import json

import numpy as np
import pytest
import torch
from torch import nn

import edgeadapt
from edgeadapt import EdgeAdaptError
from edgeadapt_exporters.bundle.layout import REPORT_JSON_FILE
from edgeadapt_runtime import Classifier
from runtime_fixtures import CLASSES, IMAGE_SIZE
from support.cli import run_cli
from support.datasets import (
    MEAN,
    STD,
    generate_labeled_images,
    normalize_images,
    write_class_directories,
    write_images,
)
from support.models import create_small_model, run_fit, run_fit_without_adaptation
from support.onnx_files import Lambda, convert_to_channels_first, write_onnx
from support.parity import IMAGES, assert_bundle_matches_model
from support.reference import predict_scores


def convert_input(model, mean=MEAN, std=STD, color="rgb"):
    """Return `model`, which takes ImageNet's normalization, as a model of another input."""

    def renormalize(pixels):
        pixels = pixels * torch.tensor(std).view(-1, 1, 1) + torch.tensor(mean).view(-1, 1, 1)
        pixels = pixels[:, [2, 1, 0]] if color == "bgr" else pixels
        return (pixels - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1)

    return nn.Sequential(Lambda(renormalize), model)


def write_shots(directory, shot_count):
    return write_class_directories(directory / "shots", dict.fromkeys(CLASSES, shot_count))


def compare_source(support, model, **options):
    """Run `compare` on the unadapted model alone, with 30 test images."""
    data = write_class_directories(support.parent / "test", dict.fromkeys(CLASSES, 10), seed=1)
    defaults = {"classes": CLASSES, "size": IMAGE_SIZE, "device": "cpu", "methods": "source"}
    return edgeadapt.compare(support, data, model, draws=1, **defaults | options)


@pytest.mark.parametrize(
    ("mean", "std", "color", "expected_note"),
    [
        (0.0, 1 / 255, "rgb", 'color="rgb" mean=0.0 std=0.003921569'),
        (0.0, 1 / 255, "bgr", 'color="bgr" mean=0.0 std=0.003921569'),
        (MEAN[::-1], 1 / 255, "bgr", 'color="bgr" mean=(0.406, 0.456, 0.485) std=0.003921569'),
    ],
)
def test_compare_selects_unstated_input(mean, std, color, expected_note, source_model, tmp_path):
    model = convert_input(source_model, mean, std, color)
    result = compare_source(write_shots(tmp_path, 3), model, trust_class_order=True)
    assert expected_note in result.input_note
    assert result.methods[0].accuracy == 1


@pytest.mark.parametrize("shot_count", [1, 2, 5])
def test_compare_keeps_correct_default_and_class_order(shot_count, source_model, tmp_path):
    result = compare_source(write_shots(tmp_path, shot_count), source_model)
    assert (result.input_note, result.source_may_be_misfed) == (None, False)


def test_compare_never_overrides_stated_input(source_model, tmp_path):
    model = convert_input(source_model, 0.0, 1 / 255)
    options = {"color": "rgb", "mean": MEAN, "std": STD, "trust_class_order": True}
    result = compare_source(write_shots(tmp_path, 5), model, **options)
    assert (result.input_note, result.source_may_be_misfed) == (None, False)
    assert result.methods[0].accuracy < 0.5


def test_compare_keeps_default_and_flags_source_if_no_input_fits(source_model, tmp_path):
    model = copy.deepcopy(source_model)
    nn.init.zeros_(model[-1].weight)
    result = compare_source(write_shots(tmp_path, 5), model)
    assert (result.input_note, result.source_may_be_misfed) == (None, True)


def generate_exposures(count, seed):
    """Return `count` gray images of each class. Only their brightness tells the classes apart."""
    noise = np.random.default_rng(seed).integers(0, 30, (3 * count, 4, 4, 1))
    targets = torch.arange(3).repeat_interleave(count)
    images = noise + np.array([130, 175, 220])[targets.numpy(), None, None, None]
    images = images.repeat(IMAGE_SIZE // 4, 1).repeat(IMAGE_SIZE // 4, 2).repeat(3, 3)
    return images.astype(np.uint8), targets


@pytest.fixture(scope="module")
def unit_range_model():
    """A model of the classes of `generate_exposures`, trained on pixels from 0 to 1."""
    torch.manual_seed(0)
    model = create_small_model()
    images, targets = generate_exposures(8, seed=1)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(normalize_images(images, 0.0, 1.0)), targets).backward()
        optimizer.step()
    return model.eval()


@pytest.mark.parametrize("channels_last", [False, True])
def test_fit_selects_and_reports_input_of_onnx_file(channels_last, unit_range_model, tmp_path):
    images, targets = generate_exposures(3, seed=2)
    test_images, test_targets = generate_exposures(10, seed=3)
    for index, name in enumerate(CLASSES):
        write_images(tmp_path / "shots" / name, images[targets == index])
        write_images(tmp_path / "test" / name, test_images[test_targets == index])
    model = nn.Sequential(unit_range_model)
    shape = (1, 3, IMAGE_SIZE, IMAGE_SIZE)
    if channels_last:
        model.insert(0, Lambda(convert_to_channels_first))
        shape = (1, IMAGE_SIZE, IMAGE_SIZE, 3)
    metadata = {"labels": json.dumps(CLASSES)}
    path = write_onnx(tmp_path / "source.onnx", model, shape, metadata=metadata)
    command = ["fit", "--support", tmp_path / "shots", "--model", path, "--resize", "pad"]
    command += ["--validation", tmp_path / "test"]
    output = run_cli(*command, "--out", tmp_path / "out", "--device", "cpu").stdout
    assert "Selected --color rgb --mean 0.0 --std 1.0" in output
    assert predict_scores(tmp_path / "out", test_images).argmax(1).tolist() == test_targets.tolist()
    report = json.loads((tmp_path / "out" / REPORT_JSON_FILE).read_text())
    assert report["verdict"]["before"] == 1
    letterbox = Classifier(tmp_path / "out", color="rgb").preprocess(images[0, :8])
    assert letterbox[0].max() == 0
    if channels_last:
        with pytest.raises(EdgeAdaptError, match="how its pixels are scaled"):
            run_fit_without_adaptation(tmp_path, path)
        with pytest.raises(EdgeAdaptError, match="how its pixels are scaled"):
            edgeadapt.diagnose(path, data=tmp_path / "shots")


def test_fit_reads_input_from_onnx_image_metadata(source_model, tmp_path):
    metadata = {"Image.BitmapPixelFormat": "Bgr8", "Image.NominalPixelRange": "Normalized_1_1"}
    path = write_onnx(tmp_path / "source.onnx", source_model, metadata=metadata)
    result = run_fit_without_adaptation(tmp_path, path)
    assert result.assumed == []
    inputs = normalize_images(IMAGES[..., ::-1], 0.5, 0.5)
    assert_bundle_matches_model(result.bundle, source_model, inputs)


@pytest.mark.parametrize("shot_count", [1, 2, 3])
@pytest.mark.parametrize("order", [(1, 0, 2), (2, 1, 0), (1, 2, 0)])
def test_fit_and_compare_reject_wrong_class_order(order, shot_count, source_model, tmp_path):
    support = write_shots(tmp_path, shot_count)
    options = {"classes": [CLASSES[index] for index in order], "trust_class_order": False}
    with pytest.raises(EdgeAdaptError, match=",".join(CLASSES)):
        run_fit(support, source_model, tmp_path / "out", **options)
    with pytest.raises(EdgeAdaptError, match=",".join(CLASSES)):
        compare_source(support, source_model, **options)


def test_class_order_is_checked_with_selected_input(source_model, tmp_path):
    model = convert_input(source_model, 0.0, 1 / 255)
    classes = [CLASSES[index] for index in (1, 0, 2)]
    with pytest.raises(EdgeAdaptError, match=",".join(CLASSES)):
        compare_source(write_shots(tmp_path, 3), model, classes=classes, color="rgb")


def test_suggested_class_order_includes_classes_without_shots(source_model, tmp_path):
    support = write_class_directories(tmp_path / "shots", dict.fromkeys(CLASSES[:2], 5))
    with pytest.raises(EdgeAdaptError, match=",".join(CLASSES)):
        compare_source(support, source_model, classes=CLASSES[1:] + CLASSES[:1], color="rgb")


def train_sigmoid_model(source_model, label_matrix):
    """Train a sigmoid head, whose targets for class `index` are `label_matrix[index]`."""
    images, targets = generate_labeled_images(10, seed=5)
    features = source_model[:-1](normalize_images(images)).detach()
    head = nn.Linear(16, 3)
    optimizer = torch.optim.Adam(head.parameters(), 0.1)
    for _ in range(60):
        optimizer.zero_grad()
        loss = nn.functional.binary_cross_entropy_with_logits(head(features), label_matrix[targets])
        loss.backward()
        optimizer.step()
    return nn.Sequential(*source_model[:-1], head, nn.Sigmoid()).eval()


@pytest.mark.parametrize("is_onnx", [False, True])
def test_multi_label_model_is_rejected_and_one_of_many_is_not(is_onnx, source_model, tmp_path):
    label_matrices = [torch.eye(3), torch.tensor([[1.0, 0, 1], [0, 1, 0], [0, 0, 1]])]
    models = [train_sigmoid_model(source_model, matrix) for matrix in label_matrices]
    if is_onnx:
        models = [write_onnx(tmp_path / f"{index}.onnx", models[index]) for index in range(2)]
    one_of_many, multi_label = models
    support = write_shots(tmp_path, 2)
    assert compare_source(support, one_of_many).methods[0].accuracy == 1
    message = "multi-label.* 'red lamp' and 'blue lamp'"
    with pytest.raises(EdgeAdaptError, match=message):
        run_fit(support, multi_label, tmp_path / "out")
    with pytest.raises(EdgeAdaptError, match=message):
        compare_source(support, multi_label)
