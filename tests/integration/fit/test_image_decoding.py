"""A bundle stores the rules with which its shots were decoded."""

import cv2
import numpy as np

import edgeadapt
from edgeadapt_exporters.bundle.samples import BundleSamples
from edgeadapt_runtime import Classifier
from runtime_fixtures import CLASSES, FORMAT_2_BUNDLE, generate_images
from support.models import create_small_model, run_fit


def write_12_bit_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(path), np.rint(pixels[..., ::-1] / 255 * 4095).astype(np.uint16))
    return path


def write_12_bit_shots(directory):
    """Write three shots per class, of which one fits in 10 bits. Return them as uint8 RGB."""
    images = []
    for class_index, name in enumerate(CLASSES):
        for index, pixels in enumerate(generate_images(class_index, 3)):
            images.append(pixels // 5 if index == 0 else pixels)
            write_12_bit_image(directory / name / f"{index}.png", images[-1])
    return np.stack(images)


def assert_stored_shots(bundle, expected):
    stored_images = BundleSamples.read(bundle).support_images
    assert {image.tobytes() for image in stored_images} == {image.tobytes() for image in expected}


def test_bundle_decodes_dark_frame_at_bit_depth_of_its_shots(source_model, tmp_path):
    images = write_12_bit_shots(tmp_path / "shots")
    run_fit(tmp_path / "shots", source_model, tmp_path / "out")
    assert_stored_shots(tmp_path / "out", images)
    dark_path = write_12_bit_image(tmp_path / "dark.png", images[0])
    with Classifier(tmp_path / "out", backend="cpu") as classifier:
        assert np.array_equal(classifier.preprocess(dark_path), images[0])


def test_fit_from_released_bundle_keeps_its_decoding_rules(tmp_path):
    images = write_12_bit_shots(tmp_path / "shots")
    expected = (np.rint(images / 255 * 4095) // 256).astype(np.uint8)
    bundle = tmp_path / "out"
    model = create_small_model()
    edgeadapt.fit(tmp_path / "shots", model, weights=FORMAT_2_BUNDLE, out=bundle, method="lccs")
    assert_stored_shots(bundle, expected)
    with Classifier(bundle, backend="cpu") as classifier:
        actual = classifier.preprocess(tmp_path / "shots" / CLASSES[0] / "1.png")
    assert np.array_equal(actual, expected[1])
