"""`DriftMonitor` and the `drift` command, on fitted bundles."""

from random import Random

import cv2
import numpy as np
import pytest

import edgeadapt
from edgeadapt_runtime import BundleError, Classifier, DriftMonitor, Regions
from edgeadapt_runtime.image.decoding import read_image
from runtime_fixtures import (
    CLASSES,
    FORMAT_1_BUNDLE,
    FORMAT_2_BUNDLE,
    SHARED_DIRECTORY,
    generate_images,
    needs_shared,
)
from support.cli import run_cli_expecting_error, run_cli_json
from support.datasets import write_class_directories, write_images
from support.models import run_fit
from video_fixtures import write_video


def check_drift(classifier, images):
    monitor = DriftMonitor(window=None)
    for result in classifier.predict_batch(images):
        monitor.add(result)
    return monitor.check()


def detect_drift(classifier, images):
    return check_drift(classifier, images).drifted


def add_noise(images):
    noise = np.random.default_rng(0).normal(0, 2, np.shape(images))
    return (images + noise).clip(0, 255).astype(np.uint8)


def scale_brightness(images, gain):
    return (images * gain).astype(np.uint8)


def test_monitor_detects_brightness_shift_but_not_label_shift(classifier, held_out_images):
    mixed_classes = held_out_images[:50]
    long_window = np.tile(held_out_images, (3, 1, 1, 1))
    single_class = generate_images(1, 50, seed=4)
    static_scene = add_noise(held_out_images[[0] * 50])
    for images in (mixed_classes, long_window, single_class, static_scene):
        assert not detect_drift(classifier, images)
    assert detect_drift(classifier, scale_brightness(mixed_classes, 0.3))


def test_monitor_scores_every_precision_equally(monitored_bundle, held_out_images):
    for images in (held_out_images[:50], scale_brightness(held_out_images[:50], 0.3)):
        fp32_drift, int8_drift = (
            check_drift(Classifier(monitored_bundle, color="rgb", precision=precision), images)
            for precision in ("fp32", "int8")
        )
        assert fp32_drift == int8_drift


@pytest.mark.parametrize("format_version", [2, 3])
def test_monitor_names_black_covered_and_frozen_camera(
    format_version, monitored_bundle, held_out_images
):
    classifier = Classifier(
        monitored_bundle if format_version == 3 else FORMAT_2_BUNDLE, color="rgb"
    )
    images = held_out_images[:12]
    assert check_drift(classifier, images).cause is None
    assert check_drift(classifier, np.zeros_like(images)).cause == "black"
    assert check_drift(classifier, add_noise(np.full_like(images, 150))).cause == "covered"
    assert check_drift(classifier, images[[0] * 12]).cause == "frozen"
    assert check_drift(classifier, scale_brightness(images, 0.3)).drifted


def test_monitor_skips_boxes_with_errors(classifier, held_out_images):
    monitor = DriftMonitor(window=None)
    for image in held_out_images[:12]:
        monitor.add(*classifier.predict_boxes(image, [(0, 0, 32, 32), (5, 5, 5, 5)], layout="xyxy"))
    assert monitor.check().frames == 12


def test_monitor_detects_frozen_regions_but_not_repeats_between_key_frames(
    monitored_bundle, held_out_images
):
    classifier = Classifier(monitored_bundle, color="rgb")
    frames = held_out_images[:24].reshape(3, 8 * 32, 32, 3)
    boxes = {str(index): (0, 32 * index, 32, 32) for index in range(8)}
    regions = Regions(boxes=boxes, width=32, height=8 * 32)
    # More results than a monitor without a window keeps.
    for indices, expected in (([0] * 150, "frozen"), (np.repeat([0, 1, 2], 50), None)):
        monitor = DriftMonitor(window=None)
        for frame in classifier.stream(frames[indices], regions=regions):
            monitor.add(frame)
        assert (monitor.check().cause, monitor.check().frames) == (expected, 1200)


@needs_shared
def test_monitor_accepts_new_people_and_names_faults_in_room_video(source_model, tmp_path):
    capture = cv2.VideoCapture(str(SHARED_DIRECTORY / "data" / "cameras" / "room" / "room.mp4"))
    frames = np.stack([cv2.resize(capture.read()[1], (128, 128))[..., ::-1] for _ in range(700)])
    # The shots show the first of three visitors.
    write_images(tmp_path / "shots" / "empty", frames[0:60:12])
    write_images(tmp_path / "shots" / "person", frames[70:195:25])
    options = {"method": "lccs", "epochs": 0, "size": 128}
    bundle = run_fit(tmp_path / "shots", source_model, tmp_path / "out", **options).bundle
    classifier = Classifier(bundle, color="rgb", backend="cpu")
    monitor = DriftMonitor(window=20)
    for index, result in enumerate(classifier.predict_batch(frames[200:]), 1):
        monitor.add(result)
        assert index % 20 or not monitor.check().drifted
    images = frames[450:700:12]
    half_covered = images.copy()
    half_covered[:, :, :64] = add_noise(np.full_like(images, 90))[:, :, :64]
    faults = [
        ("covered", half_covered),
        ("dark", scale_brightness(images, 0.3)),
        ("defocused", [cv2.GaussianBlur(image, (0, 0), 2) for image in images]),
        ("turned", np.rot90(images, 1, (1, 2))),
        ("turned", np.rot90(images, 2, (1, 2))),
        ("turned", np.roll(images, 32, 2)),
        ("changed", generate_images(0, 20, size=128)),
    ]
    for cause, faulty_images in faults:
        assert check_drift(classifier, faulty_images).cause == cause


@needs_shared
def test_monitor_detects_defocus_darkness_and_other_camera_on_real_images(tmp_path):
    rng = Random(0)

    def sample_images(subdirectory, count):
        paths = sorted((SHARED_DIRECTORY / "data" / "parking" / subdirectory).rglob("*.*"))
        return [read_image(path) for path in rng.sample(paths, count)]

    for name in ("busy", "free"):
        write_images(tmp_path / "shots" / name, sample_images(f"b/train/{name}", 15))
    model = SHARED_DIRECTORY / "models" / "parking-a"
    images = sample_images("b/test", 50)
    options = {"out": tmp_path / "out", "method": "lccs", "epochs": 0}
    bundle = edgeadapt.fit(tmp_path / "shots", model, **options).bundle
    classifier = Classifier(bundle, color="rgb", backend="cpu")
    assert not detect_drift(classifier, images)
    assert detect_drift(classifier, [cv2.GaussianBlur(image, (0, 0), 3) for image in images])
    assert detect_drift(classifier, [scale_brightness(image, 0.25) for image in images])
    assert detect_drift(classifier, sample_images("a", 50))


@pytest.mark.parametrize("night_split", ["support", "unlabeled"])
def test_monitor_accepts_intermediate_brightness_after_fit_on_day_and_night(
    night_split, source_model, monitored_bundle, held_out_images, tmp_path
):
    support_directory = write_class_directories(tmp_path / "shots", dict.fromkeys(CLASSES, 5))
    unlabeled_directory = tmp_path / "frames"
    for class_index, name in enumerate(CLASSES):
        directory = support_directory / name if night_split == "support" else unlabeled_directory
        write_images(directory, scale_brightness(generate_images(class_index, 5, seed=8), 0.3))
    options = {}
    if night_split == "unlabeled":
        options = {"unlabelled": unlabeled_directory, "teacher": "none"}
    bundle = run_fit(support_directory, source_model, tmp_path / "out", **options).bundle
    dusk_images = scale_brightness(held_out_images[:50], 0.45)
    assert not detect_drift(Classifier(bundle, color="rgb"), dusk_images)
    assert detect_drift(Classifier(monitored_bundle, color="rgb"), dusk_images)


def test_monitor_window_slides_and_resets_after_reload(
    monitored_bundle, exported_bundle, held_out_images
):
    classifier = Classifier(monitored_bundle, color="rgb")
    monitor = DriftMonitor(window=20, every=2)

    def add_and_check(images):
        for item in classifier.stream(images):
            monitor.add(item)
        drift = monitor.check()
        return None if drift is None else drift.drifted

    assert add_and_check(held_out_images[:30]) is None
    assert add_and_check(held_out_images[30:40]) is False
    assert add_and_check(scale_brightness(held_out_images[:40], 0.3)) is True
    assert add_and_check(held_out_images[:40]) is False
    classifier.reload(exported_bundle)
    assert add_and_check(held_out_images[:10]) is None


def test_drift_command_evaluates_images_and_videos(monitored_bundle, held_out_images, tmp_path):
    images = held_out_images[:50]
    image_directory = write_images(tmp_path / "day", images)
    assert run_cli_json("drift", monitored_bundle, image_directory)["score"] < 1
    video_path = write_video(tmp_path / "night.mp4", scale_brightness(images, 0.3))
    drift = run_cli_json("drift", monitored_bundle, video_path)
    assert (drift["drifted"], drift["frames"]) == (True, 50)
    message = run_cli_expecting_error("drift", monitored_bundle, video_path, "--limit", 3)
    assert "10 frames" in message


def test_format_1_bundle_predicts_but_supports_no_monitoring(held_out_images):
    result = Classifier(FORMAT_1_BUNDLE, color="rgb").predict(held_out_images[0])
    assert result.unfamiliar is None
    with pytest.raises(BundleError, match="Fit it again"):
        DriftMonitor().add(result)
