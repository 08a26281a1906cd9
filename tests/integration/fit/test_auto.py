"""The `auto` method: what it learns, and what it leaves unchanged."""

import copy
import itertools
import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image, ImageDraw
from torch import nn

import edgeadapt
from runtime_fixtures import CLASSES, SHARED_DIRECTORY, generate_images, needs_shared
from support.datasets import (
    generate_labeled_images,
    normalize_images,
    write_class_directories,
    write_images,
)
from support.models import create_classifier, load_adapted_model, run_fit
from support.reference import compute_recalls, predict_scores, predict_torch_scores


@pytest.mark.parametrize(
    ("head", "counts"),
    [
        *itertools.product([None, "centroid"], [(1, 1, 1), (1, 4, 20)]),
        *itertools.product(["source"], [(3, 3, 3), (1, 4, 20)]),
    ],
)
def test_auto_corrects_shift_with_any_head_and_shot_count(
    head, counts, model_with_shifted_statistics, tmp_path
):
    support = write_class_directories(tmp_path / "shots", dict(zip(CLASSES, counts, strict=True)))
    result = run_fit(support, model_with_shifted_statistics, tmp_path / "out", head=head)
    assert result.adaptation.head == (head or "finetuned")
    assert compute_recalls(result.bundle).mean() > 0.95


def test_auto_keeps_weights_without_domain_shift(source_model, support_directory, tmp_path):
    result = run_fit(support_directory, source_model, tmp_path / "out")
    adapted_state = load_adapted_model(source_model, result.bundle).state_dict()
    torch.testing.assert_close(adapted_state, source_model.state_dict(), rtol=0, atol=0)
    assert result.verdict.recommendation == "keep source"


@pytest.mark.parametrize("with_frames", [False, True])
def test_auto_leaves_model_unchanged_with_shots_of_one_class(with_frames, source_model, tmp_path):
    support = write_class_directories(tmp_path / "shots", {CLASSES[0]: 8})
    images, _ = generate_labeled_images(5, seed=2)
    frames = write_images(tmp_path / "frames", images) if with_frames else None
    result = run_fit(support, source_model, tmp_path / "out", unlabelled=frames, teacher="none")
    expected = predict_torch_scores(source_model, normalize_images(images))
    np.testing.assert_allclose(predict_scores(result.bundle, images), expected, atol=1e-5)
    assert result.verdict.recommendation == "label more"


@pytest.mark.parametrize("with_frames", [False, True])
def test_auto_keeps_class_without_shots_while_others_adapt(with_frames, source_model, tmp_path):
    model = copy.deepcopy(source_model)
    head = model[-1]
    head.weight.data[[0, 1]] = head.weight.data[[0, 1]].mean(0)  # Confuses two of three classes.
    head.bias.data[[0, 1]] = head.bias.data[[0, 1]].mean()
    support = write_class_directories(tmp_path / "shots", dict.fromkeys(CLASSES[:2], 6))
    images, _ = generate_labeled_images(20, seed=5)
    frames = write_images(tmp_path / "frames", images) if with_frames else None
    result = run_fit(support, model, tmp_path / "out", unlabelled=frames, teacher="none")
    assert compute_recalls(result.bundle).min() >= 0.95
    assert (result.adaptation.frames >= 40) == with_frames
    assert result.verdict.unjudged == CLASSES[2:]


def test_auto_is_not_misled_by_one_mislabeled_shot_per_class(source_model, tmp_path):
    support = write_class_directories(tmp_path / "shots", dict.fromkeys(CLASSES, 1))
    shutil.rmtree(support / CLASSES[0])
    write_images(support / CLASSES[0], generate_images(1, 1, seed=8))
    assert compute_recalls(run_fit(support, source_model, tmp_path / "out").bundle).min() >= 0.95


def write_position_task(directory, count, seed):
    """Write noise with one bright square. Its quadrant, which pooling discards, is the class."""
    rng = np.random.default_rng(seed)
    for index, name in enumerate("abcd"):
        images = rng.integers(0, 120, (count, 32, 32, 3), np.uint8)
        for image in images:
            top, left = 12 * np.array(divmod(index, 2)) + rng.integers(5, 9, 2)
            image[top : top + 6, left : left + 6] = 255
        write_images(directory / name, images)
    return directory


def test_auto_reads_intermediate_layer_when_layout_decides_class(tmp_path):
    layers = [nn.Conv2d(3, 8, 2, 2), nn.ReLU(), nn.Conv2d(8, 8, 2, 2), nn.ReLU()]
    backbone = create_classifier(*layers, class_count=1000)
    support = write_position_task(tmp_path / "shots", 5, seed=0)
    test_directory = write_position_task(tmp_path / "test", 20, seed=1)
    result = run_fit(support, backbone, tmp_path / "out", classes=None)
    assert edgeadapt.evaluate(result.bundle, data=test_directory).accuracy > 0.95
    assert (result.verdict.outcome, result.verdict.recommendation) == ("better", "deploy")
    edgeadapt.export(result.bundle, precision="int8")
    assert edgeadapt.evaluate(result.bundle, data=test_directory, precision="int8").accuracy > 0.95
    refitted = run_fit(support, backbone, tmp_path / "again", classes=None, weights=result.bundle)
    assert refitted.verdict.before == 1
    assert edgeadapt.evaluate(refitted.bundle, data=test_directory).accuracy > 0.95


@pytest.mark.parametrize(
    ("name", "model_arguments"),
    [
        ("vit_tiny_patch16_224", {"img_size": 32, "patch_size": 8, "depth": 2}),
        ("convnext_atto", {"depths": (1, 1, 1, 1)}),
    ],
)
def test_auto_finetunes_model_without_batchnorm(name, model_arguments, support_directory, tmp_path):
    model = timm.create_model(name, num_classes=3, **model_arguments)
    frames = write_images(tmp_path / "frames", generate_labeled_images(5, seed=5)[0])
    result = run_fit(support_directory, model, tmp_path / "out", unlabelled=frames, teacher="none")
    weight_name = next(key for key, parameter in model.named_parameters() if parameter.ndim == 4)
    adapted_weight = load_adapted_model(model, result.bundle).get_parameter(weight_name)
    assert not adapted_weight.equal(model.get_parameter(weight_name))
    assert compute_recalls(result.bundle).min() >= 0.95


def test_auto_trains_fixed_size_model_at_full_size(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 2, 56, 56), nn.ReLU(), nn.Flatten(), nn.Linear(32, 3))
    support = write_class_directories(tmp_path / "shots", dict.fromkeys(CLASSES, 3))
    frames = write_images(tmp_path / "frames", generate_labeled_images(2, seed=5)[0])
    result = run_fit(support, model, tmp_path / "out", size=224, unlabelled=frames, teacher="none")
    assert result.adaptation.augmented_samples > 0


def test_auto_exports_accurately_with_nearly_identical_shots(source_model, tmp_path):
    for channel, name in enumerate(CLASSES):
        image = np.full((32, 32, 3), 128, np.uint8)
        image[5, 5, channel] += 1
        write_images(tmp_path / "shots" / name, [image, image])
    assert run_fit(tmp_path / "shots", source_model, tmp_path / "out").largest_difference < 1e-4


def render_scene(task, class_index, rng):
    """Draw the one object that determines the class on a fixed, textured background."""
    texture = np.random.default_rng(0).integers(130, 220, (14, 14, 3), np.uint8)
    image = Image.fromarray(texture).resize((224, 224), Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(image)
    center_x, center_y = rng.integers(70, 154, 2)
    if task == "lamp":
        draw.circle((center_x, center_y), 20, (30, 200, 30) if class_index else (220, 30, 30))
    if task == "arrow":
        outline = [(-50, -10), (10, -10), (10, -32), (55, 0), (10, 32), (10, 10), (-50, 10)]
        direction = 1 if class_index else -1
        draw.polygon([(center_x + direction * x, center_y + y) for x, y in outline], (30, 30, 30))
    if task == "defect" and class_index:
        draw.circle(rng.integers(12, 212, 2).tolist(), 10, (70, 50, 40))
    noisy = np.asarray(image) * rng.uniform(0.9, 1.1) + rng.normal(0, 4, (224, 224, 3))
    return noisy.clip(0, 255).astype(np.uint8)


@needs_shared
@pytest.mark.parametrize(("task", "frame_count"), [("lamp", 0), ("arrow", 0), ("defect", 200)])
def test_auto_learns_color_direction_and_rare_small_defect(task, frame_count, tmp_path):
    rng = np.random.default_rng(0)
    for class_index, name in enumerate(("busy", "free")):
        images = [render_scene(task, class_index, rng) for _ in range(5)]
        write_images(tmp_path / "shots" / name, images)
    options = {}
    if frame_count:
        frames = [render_scene(task, index % 100 == 0, rng) for index in range(frame_count)]
        options = {"unlabelled": write_images(tmp_path / "frames", frames), "teacher": "none"}
    model = SHARED_DIRECTORY / "models" / "parking-a"  # Trained on an unrelated task.
    result = edgeadapt.fit(tmp_path / "shots", model, out=tmp_path / "out", **options)
    for class_index in (0, 1):
        images = [render_scene(task, class_index, rng) for _ in range(30)]
        predictions = predict_scores(result.bundle, images).argmax(1)
        assert (predictions == class_index).mean() >= 0.9
