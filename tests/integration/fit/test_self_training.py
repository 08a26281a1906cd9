"""`fit --unlabelled`: loading the frames, the teacher, and self-training."""

import json
import os
import shutil
import sys

import pytest
import safetensors.torch
import timm
from PIL import Image

import edgeadapt
from edgeadapt import EdgeAdaptError
from edgeadapt_exporters.bundle.samples import BundleSamples
from runtime_fixtures import CLASSES, generate_images, run_python
from support.cli import run_cli_expecting_error
from support.datasets import generate_labeled_images, write_class_directories, write_images
from support.models import create_classifier, run_fit
from support.reference import compute_recalls

FRAMES, _ = generate_labeled_images(20, seed=5)


@pytest.fixture
def frame_directory(tmp_path):
    return write_images(tmp_path / "frames", FRAMES)


def test_frames_are_used_for_training_and_accuracy_gate(
    model_with_shifted_statistics, support_directory, frame_directory, tmp_path
):
    shutil.copy(frame_directory / "0000.png", frame_directory / "duplicate.png")
    (frame_directory / "truncated file.jpg").write_bytes(b"\xff\xd8")
    options = {"unlabelled": frame_directory, "teacher": "none"}
    result = run_fit(support_directory, model_with_shifted_statistics, tmp_path / "out", **options)
    summary = result.unlabelled
    assert (summary.found, summary.used, summary.duplicates) == (62, 60, 1)
    assert "truncated file.jpg" in summary.unreadable[0]
    assert result.adaptation.frames > 50
    assert compute_recalls(result.bundle).min() == 1
    exported = edgeadapt.export(result.bundle)
    assert exported.attempts[-1].unlabeled_gate.image_count == 45
    assert exported.costs["int8"].basis == "unlabelled frames"


def test_reencoded_validation_images_are_excluded_from_frames(
    source_model, support_directory, frame_directory, tmp_path
):
    validation = write_class_directories(tmp_path / "validation", dict.fromkeys(CLASSES, 4), seed=7)
    for index, path in enumerate(validation.glob("*/*")):
        Image.open(path).save(frame_directory / f"copy{index}.jpg", quality=95, subsampling=0)
    options = {"unlabelled": frame_directory, "teacher": "none", "validation": validation}
    result = run_fit(support_directory, source_model, tmp_path / "out", **options)
    assert result.unlabelled.in_validation == 12
    stored_frames = BundleSamples.read(result.bundle).unlabeled_images
    assert {image.tobytes() for image in stored_frames} == {image.tobytes() for image in FRAMES}


def test_teacher_directory_is_used_and_not_stored_in_bundle(
    model_with_shifted_statistics, support_directory, frame_directory, tmp_path
):
    arguments = {"depth": 1, "img_size": 256, "patch_size": 32}
    teacher = timm.create_model("vit_tiny_patch16_224", num_classes=0, **arguments)
    directory = tmp_path / "teacher"
    directory.mkdir()
    config = {"architecture": "vit_tiny_patch16_224", "num_classes": 0, "model_args": arguments}
    (directory / "config.json").write_text(json.dumps(config | {"input_size": [3, 256, 256]}))
    safetensors.torch.save_file(teacher.state_dict(), directory / "model.safetensors")
    options = {"unlabelled": frame_directory, "teacher": directory}
    result = run_fit(support_directory, model_with_shifted_statistics, tmp_path / "out", **options)
    assert result.unlabelled.teacher == str(directory)
    assert result.adaptation.frames > 50
    assert compute_recalls(result.bundle).min() == 1
    bundle_size = sum(path.stat().st_size for path in result.bundle.rglob("*"))
    assert bundle_size < (directory / "model.safetensors").stat().st_size / 4


def test_offline_fit_continues_without_teacher(
    custom_model_args, support_directory, frame_directory, tmp_path
):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    arguments = ["fit", "--support", support_directory, "--classes", ",".join(CLASSES)]
    arguments += ["--unlabelled", frame_directory, *custom_model_args]
    code = "from edgeadapt.cli import main; main()"
    process = run_python(code, *arguments, env=environment, cwd=tmp_path)
    assert "continued without a teacher" in process.stdout, process.stderr
    assert compute_recalls(tmp_path / "adapted").min() == 1


def test_invalid_unlabelled_and_teacher_options_are_reported(
    source_model, custom_model_args, support_directory, frame_directory, tmp_path
):
    (tmp_path / "notes.mp4").write_text("not a video")
    command = ["fit", "--support", support_directory, "--classes", ",".join(CLASSES)]
    command += [*custom_model_args, "--out", tmp_path / "out", "--teacher", "none", "--unlabelled"]
    for arguments, expected_message in [
        ([tmp_path / "absent"], "does not exist"),
        ([tmp_path / "notes.mp4"], "notes.mp4 as a video"),
        ([frame_directory, "--method", "lccs"], "does not use unlabelled"),
        ([frame_directory, "--teacher", "resnet18x"], "Did you mean 'resnet18'"),
    ]:
        assert expected_message in run_cli_expecting_error(*command, *arguments)
    with pytest.raises(EdgeAdaptError, match="needs unlabelled"):
        run_fit(support_directory, source_model, tmp_path / "out", teacher="resnet18")


def test_frames_are_ignored_when_teacher_cannot_separate_classes(source_model, tmp_path):
    for name, seed in (("a", 1), ("b", 2)):  # Both classes are drawn from one distribution.
        write_images(tmp_path / "shots" / name, generate_images(0, 10, seed=seed))
    frames = write_images(tmp_path / "frames", generate_images(0, 30, seed=3))
    backbone = create_classifier(*source_model[:6], width=16, class_count=1000)
    options = {"classes": None, "unlabelled": frames, "teacher": "none"}
    result = run_fit(tmp_path / "shots", backbone, tmp_path / "out", **options)
    assert (result.unlabelled.used, result.adaptation.frames) == (30, 0)
