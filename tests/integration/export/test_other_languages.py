"""A deploy directory on plain ONNX Runtime: its client files, and the example in examples/node."""

import json
import shutil
import subprocess
from dataclasses import replace

import cv2
import numpy as np
import onnx
import pytest
from PIL import Image

import edgeadapt
from edgeadapt_exporters.bundle.layout import CLIENT_FILES, list_user_files
from edgeadapt_exporters.bundle.model_file import write_model_file
from edgeadapt_exporters.targets.preprocessing_description import describe_preprocessing
from edgeadapt_exporters.targets.publish import publish_bundle
from edgeadapt_runtime import Classifier, Regions
from edgeadapt_runtime.bundle.manifest import Variant, read_variants, write_manifest
from edgeadapt_runtime.image.preprocessing import Crop, Preprocessing
from runtime_fixtures import (
    BUNDLES_DIRECTORY,
    CLASSES,
    REPOSITORY_ROOT,
    SHARED_DIRECTORY,
    needs_shared,
    read_directory_contents,
)

EXAMPLE_DIRECTORY = REPOSITORY_ROOT / "examples" / "node"
FORMAT_3_BUNDLE = BUNDLES_DIRECTORY / "format-3"
ODD_LABELS = ("two\nlines\r", ' "quoted" ', "空\u3000席 a\\n;b")

needs_node = pytest.mark.skipif(
    not (shutil.which("node") and (EXAMPLE_DIRECTORY / "node_modules").is_dir()),
    reason="needs Node.js, and `npm ci` in examples/node",
)


def deploy_modified_bundle(parent_directory, **metadata_changes):
    """Deploy the format 3 model with other labels or preprocessing, and return the directory."""
    source = read_variants(FORMAT_3_BUNDLE)["fp32"]
    path = parent_directory / "bundle" / "model.onnx"
    path.parent.mkdir(parents=True)
    metadata = replace(source.verify(), **metadata_changes)
    checksum = write_model_file(onnx.load(source.path), metadata, path)
    write_manifest(path.parent, {"fp32": Variant("fp32", path, checksum)})
    publish_bundle(path.parent, deploy=parent_directory / "deploy")
    return parent_directory / "deploy"


def load_classifier(directory):
    return Classifier(directory, color="rgb", backend="cpu", precision="fp32")


def run_node(*arguments):
    command = ["node", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, cwd=EXAMPLE_DIRECTORY, timeout=600)


def assert_example_matches(expected_results, *arguments):
    process = run_node("classify.js", *arguments)
    assert process.returncode == 0, process.stderr
    actual = [json.loads(line) for line in process.stdout.splitlines()]
    assert [row["label"] for row in actual] == [result.label for result in expected_results]
    np.testing.assert_allclose(
        [row["scores"] for row in actual], [result.scores for result in expected_results], atol=0.05
    )


@pytest.mark.parametrize("format_version", [1, 2, 3])
def test_client_files_describe_bundle_of_each_format(format_version, tmp_path):
    publish_bundle(BUNDLES_DIRECTORY / f"format-{format_version}", deploy=tmp_path / "deploy")
    files = read_directory_contents(tmp_path / "deploy")
    classifier = load_classifier(tmp_path / "deploy")
    assert files["labels.txt"].decode().splitlines() == classifier.labels
    config = json.loads(files["preprocessing.json"])
    assert config["color_profiles"] == (format_version == 3)
    assert config["box_margin"] == 0
    expected = json.loads(files["test-scores.json"])
    result = classifier.predict(files[expected["image"]])
    np.testing.assert_allclose(result.scores, expected["scores"], atol=1e-4)


def test_reference_image_reveals_swapped_channels_and_aliasing(tmp_path):
    directory = deploy_modified_bundle(tmp_path, preprocessing=Preprocessing(32, 32))
    expected = json.loads((directory / "test-scores.json").read_text())
    classifier = load_classifier(directory)
    bgr_frame = cv2.imread(directory / "test-image.png")
    score_error = np.abs(classifier.predict(bgr_frame).scores - expected["scores"]).max()
    assert score_error > expected["tolerance"]
    # This model averages colors, so aliasing is measured on its input.
    area_error, linear_error, cubic_error = (
        cv2.absdiff(
            cv2.resize(bgr_frame, (32, 32), interpolation=flag), classifier.preprocess(bgr_frame)
        ).mean()
        for flag in (cv2.INTER_AREA, cv2.INTER_LINEAR, cv2.INTER_CUBIC)
    )
    assert min(linear_error, cubic_error) > 3 * area_error


def test_labels_file_has_one_line_per_class(tmp_path):
    labels = (*ODD_LABELS[:2], "a\u2028b\x85\0")
    text = (deploy_modified_bundle(tmp_path, labels=labels) / "labels.txt").read_text("utf-8")
    assert tuple(map(json.loads, text.splitlines())) == labels


def test_deployment_refreshes_client_files_and_keeps_user_files(tmp_path):
    directory = tmp_path / "deploy"
    # An earlier release's copy, to which the user added a label file.
    shutil.copytree(FORMAT_3_BUNDLE, directory, ignore=shutil.ignore_patterns("private"))
    (directory / "labels.txt").write_text("written by the user")
    publish_bundle(FORMAT_3_BUNDLE, deploy=directory, skip_unchanged=True)
    assert (directory / "labels.txt").read_text().splitlines() == CLASSES
    (directory / "preprocessing.json").write_text("edited by the user")

    expected = read_directory_contents(
        deploy_modified_bundle(tmp_path / "new", labels=tuple("abc"))
    )
    publish_bundle(tmp_path / "new" / "bundle", deploy=directory)
    user_files = {
        "labels.txt.1": b"written by the user",
        "preprocessing.json.1": b"edited by the user",
    }
    assert read_directory_contents(directory) == expected | user_files
    assert [path.name for path in list_user_files(directory)] == list(user_files)
    assert (tmp_path / "deploy.previous" / "labels.txt").read_text().splitlines() == CLASSES

    (directory / "test-image.png").unlink()
    publish_bundle(tmp_path / "new" / "bundle", deploy=directory, skip_unchanged=True)
    assert all((directory / name).is_file() for name in CLIENT_FILES)


@needs_node
def test_node_preprocessing_matches_runtime_pixels(tmp_path):
    rng = np.random.default_rng(0)
    frame = rng.integers(0, 256, (400, 400, 3), np.uint8)
    Image.fromarray(frame).save(tmp_path / "frame.png")
    cases = []
    expected_images = []
    for _ in range(150):
        width, height = np.exp(rng.uniform(0, np.log(390), 2)).astype(int).tolist()
        preprocessing = Preprocessing(
            *rng.integers(8, 40, 2).tolist(),
            resize=rng.choice(["squash", "center", "pad"]).item(),
            crop_pct=rng.choice([1, 0.875, 1.15]).item(),
            interpolation=rng.choice(["bilinear", "bicubic"]).item(),
            fill=(114, 0, 255),
            crop=Crop(3, 7, width, height, 400, 400),
        )
        metadata = replace(
            read_variants(FORMAT_3_BUNDLE)["fp32"].verify(), preprocessing=preprocessing
        )
        cases.append(describe_preprocessing(metadata))
        expected_images.append(preprocessing.apply(frame, "rgb"))
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    code = """
        import { readFileSync } from "node:fs";
        import { decodeImage, getDefaultBox, preprocessBox } from "./preprocessing.js";
        const cases = JSON.parse(readFileSync(process.argv[1]));
        const frame = await decodeImage(process.argv[2], cases[0]);
        for (const config of cases) {
          process.stdout.write(preprocessBox(frame, getDefaultBox(frame, config), config));
        }"""
    process = run_node("--eval", code, tmp_path / "cases.json", tmp_path / "frame.png")
    assert process.returncode == 0, process.stderr
    offsets = np.cumsum([image.size for image in expected_images])[:-1]
    actual_images = np.split(np.frombuffer(process.stdout, np.uint8).astype(int), offsets)
    for config, actual, expected in zip(cases, actual_images, expected_images, strict=True):
        assert np.abs(actual - expected.ravel()).max() <= 2, config


@needs_node
def test_node_example_matches_runtime_on_crops_regions_and_boxes(tmp_path):
    preprocessing = Preprocessing(
        32, 32, "pad", crop=Crop(70, 10, 60, 40, 200, 100), box_margin=0.4
    )
    directory = deploy_modified_bundle(tmp_path, labels=ODD_LABELS, preprocessing=preprocessing)
    frame = np.full((100, 200, 3), 60, np.uint8)
    for channel in range(3):
        frame[:, 67 * channel : 67 * (channel + 1), channel] = 190
    path = tmp_path / "frame.png"
    Image.fromarray(frame).save(path)
    regions = Regions(300, 150, {str(index): (90 * index, 31, 99, 60) for index in range(3)})
    (tmp_path / "regions.json").write_text(json.dumps(regions.to_json()))
    boxes = [(30.5, 20, 40, 45.5), (-5, 60, 150, 70), (125, 30, 20, 20)]
    classifier = load_classifier(directory)

    assert_example_matches([classifier.predict(path)], directory, path)
    expected = classifier.predict_regions(path, regions).values()
    assert_example_matches(expected, directory, path, "--regions", tmp_path / "regions.json")
    options = [f"--box={','.join(map(str, box))}" for box in boxes]
    expected = classifier.predict_boxes(path, boxes, layout="xywh")
    assert_example_matches(expected, directory, path, *options)

    Image.fromarray(frame[:50]).save(path)
    assert b"Expected a 200x100 frame" in run_node("classify.js", directory, path).stderr
    Image.fromarray(frame).save(directory / "test-image.png")
    assert b"test-image.png are off" in run_node("classify.js", directory, path).stderr


@needs_node
@needs_shared
def test_node_example_matches_runtime_on_real_images(tmp_path):
    data_directory = SHARED_DIRECTORY / "data"
    (tmp_path / "shots" / "free").mkdir(parents=True)
    for path in sorted(data_directory.glob("parking/b/train/free/*"))[:2]:
        shutil.copy(path, tmp_path / "shots" / "free")
    model = SHARED_DIRECTORY / "models" / "parking-a"
    result = edgeadapt.fit(
        tmp_path / "shots", model, out=tmp_path / "adapted", method="lccs", device="cpu"
    )
    publish_bundle(result.bundle, deploy=tmp_path / "deploy")
    paths = [
        *sorted(data_directory.glob("parking/b/test/*/*"))[::40],
        *sorted(data_directory.glob("cameras/karoo-b02/test/*/*"))[::30],
        *sorted(data_directory.glob("formats/exif/*.jpg")),
        *sorted(data_directory.glob("formats/pillow/*.webp")),
        *sorted(data_directory.glob("formats/pngsuite/basn*08.png")),
    ]
    assert len(paths) > 30
    expected = list(map(load_classifier(tmp_path / "deploy").predict, paths))
    assert_example_matches(expected, tmp_path / "deploy", *paths)
