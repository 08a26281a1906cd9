"""How `fit` handles irregular support directories, bad images and inputs over the limits."""

import os
import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image

from edgeadapt.data.image_folder import scan_image_folder
from edgeadapt_exporters.bundle.samples import BundleSamples
from edgeadapt_runtime import Classifier
from edgeadapt_runtime.image.discovery import iter_images
from runtime_fixtures import CLASSES, SHARED_DIRECTORY, generate_images, needs_shared
from support.cli import run_cli, run_cli_expecting_error
from support.datasets import write_class_directories, write_images
from support.models import run_fit


@pytest.fixture
def fit_args(custom_model_args, tmp_path):
    """A `fit` command line that lacks only the value of `--support`."""
    options = ["--classes", ",".join(CLASSES), "--method", "lccs", "--out", tmp_path / "out"]
    return ["fit", *custom_model_args, *options, "--support"]


def test_fit_accepts_unicode_names_nested_directories_and_symlinks(source_model, tmp_path):
    names = ["café crème", "10", "2", "ねこ"]
    support = tmp_path / "data"
    for class_index, name in enumerate(names):
        directory = support / unicodedata.normalize("NFD", name) / "2026-01-05"
        write_images(directory, generate_images(class_index, 4))
    (support / "2").rename(tmp_path / "elsewhere")
    (support / "2").symlink_to(tmp_path / "elsewhere")
    os.mkfifo(support / "10" / "pipe.jpg")
    result = run_fit(support, source_model, tmp_path / "out", classes=names[:3])
    assert result.labels == names
    assert sum(result.shots.values()) == 16
    classifier = Classifier(result.bundle, color="rgb")
    images = [generate_images(class_index, 1, 5)[0] for class_index in range(4)]
    assert [classifier.predict(image).label for image in images] == names


def test_fit_explains_extra_nesting_and_archives(fit_args, support_directory, tmp_path):
    shutil.copytree(support_directory, tmp_path / "nested" / "monday")
    assert "monday is not a class" in run_cli_expecting_error(*fit_args, tmp_path / "nested")

    archive = shutil.make_archive(tmp_path / "archive", "zip", support_directory)
    assert "unzip" in run_cli_expecting_error(*fit_args, archive)

    vehicles = write_class_directories(tmp_path / "vehicles", {"train": 2, "bus": 2})
    assert list(scan_image_folder(vehicles)) == ["bus", "train"]


def test_fit_reports_duplicates_across_classes_and_splits(fit_args, support_directory, tmp_path):
    support = shutil.copytree(support_directory, tmp_path / "data")
    original = support / CLASSES[0] / "002.png"
    duplicate = support / CLASSES[1] / "duplicate.bmp"
    Image.open(original).save(duplicate)
    message = run_cli_expecting_error(*fit_args, support)
    assert str(original) in message
    assert str(duplicate) in message

    # A lossy copy is not identical, so it causes a warning instead of an error.
    Image.open(original).save(duplicate, "JPEG", quality=100, subsampling=0)
    validation = write_class_directories(tmp_path / "held-out", dict.fromkeys(CLASSES, 2), seed=9)
    shutil.copy(support / CLASSES[2] / "001.png", validation / CLASSES[2] / "leaked.png")
    output = run_cli(*fit_args, support, "--validation", validation).stdout
    warnings = [line for line in output.splitlines() if "Warn" in line]
    assert "duplicate.bmp" in warnings[0]
    assert "002.png" in warnings[0]
    assert "leaked.png" in warnings[1]


def test_fit_lists_all_unreadable_images_in_one_error(fit_args, support_directory, tmp_path):
    support = shutil.copytree(support_directory, tmp_path / "shots")
    corrupt_paths = [support / name / "corrupt.png" for name in CLASSES]
    for path in corrupt_paths:
        path.write_text(str(path))
    message = run_cli_expecting_error(*fit_args, support)
    assert all(str(path) in message for path in corrupt_paths)


def test_fit_rejects_blank_images(fit_args, tmp_path):
    for name in CLASSES:
        write_images(tmp_path / "black" / name, np.zeros((3, 32, 32, 3), np.uint8))
    assert "same blank image" in run_cli_expecting_error(*fit_args, tmp_path / "black")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("command", ["fit", "fit --validation", "compare"])
def test_pixel_limit_is_checked_before_the_model_is_loaded(
    command, support_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr("edgeadapt.data.pixel_limit.MAX_DATASET_PIXELS", 14 * 64 * 64)
    write_images(tmp_path / "few" / CLASSES[0], np.zeros((1, 32, 32, 3), np.uint8))
    arguments = {
        "fit": ["fit", "--support", support_directory, "--out", tmp_path / "out"],
        "fit --validation": [
            "fit",
            "--support",
            tmp_path / "few",
            "--validation",
            support_directory,
        ],
        "compare": ["compare", "--support", tmp_path / "few", "--data", support_directory],
    }[command]
    message = run_cli_expecting_error(*arguments, "--model", tmp_path / "absent.onnx", "--size", 64)
    assert "15 images at 64x64 exceed" in message


def test_fit_rejects_datasets_over_the_limits(fit_args, support_directory, monkeypatch):
    arguments = [*fit_args, support_directory]
    monkeypatch.setattr("edgeadapt.data.pixel_limit.MAX_DATASET_PIXELS", 15 * 32 * 32)
    result = run_cli(*arguments)
    assert result.exit_code == 0, result.output
    monkeypatch.setattr("edgeadapt.data.pixel_limit.MAX_DATASET_PIXELS", 14 * 32 * 32)
    assert "smaller --size" in run_cli_expecting_error(*arguments)
    monkeypatch.setattr("edgeadapt.data.labels.reading.MAX_SUPPORT_IMAGES", 14)
    assert "limit of 14 images" in run_cli_expecting_error(*arguments)
    monkeypatch.setattr("edgeadapt.data.image_folder.MAX_CLASSES", 2)
    assert "limit of 2 classes" in run_cli_expecting_error(*arguments)


@needs_shared
def test_fit_decodes_real_files_identically_to_runtime(source_model, tmp_path):
    formats = SHARED_DIRECTORY / "data" / "formats"
    paths = [path for name in ("pillow", "phone", "exif") for path in iter_images(formats / name)]
    class_directory = tmp_path / "data" / CLASSES[0]
    class_directory.mkdir(parents=True)
    for index, path in enumerate(paths):
        suffix = "png" if index % 2 else "JPG"
        shutil.copy(path, class_directory / f"{index}.{suffix}")
    bundle = run_fit(tmp_path / "data", source_model, tmp_path / "out").bundle
    classifier = Classifier(bundle)
    expected = [classifier.preprocess(path.read_bytes()).tobytes() for path in paths]
    actual = [image.tobytes() for image in BundleSamples.read(bundle).support_images]
    assert sorted(actual) == sorted(expected)
