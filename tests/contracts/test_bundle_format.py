"""Released bundle formats stay readable, and a damaged bundle is never served."""

import json
import shutil

import numpy as np
import pytest

import edgeadapt
from edgeadapt_runtime import BundleError, Classifier
from runtime_fixtures import BUNDLES_DIRECTORY, CLASSES, FRAMES
from support.cli import run_cli_expecting_error
from support.datasets import generate_labeled_images
from support.models import create_small_model, run_fit, run_fit_without_adaptation
from support.reference import predict_scores

CORRUPTIONS = {
    "flipped bit": lambda content: content[:2000] + bytes([content[2000] ^ 1]) + content[2001:],
    "truncated": lambda content: content[:-9],
    "empty": lambda content: b"",
}


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_damaged_model_is_detected(precision, corruption, bundle):
    path = bundle / {"fp32": "model.onnx", "int8": "model.int8.onnx"}[precision]
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
    for target in (bundle, path):
        with pytest.raises(BundleError, match=f"Damaged bundle: .*{path.name}"):
            Classifier(target, precision=precision)


@pytest.mark.parametrize("manifest", ["", "[]", "{}", '{"edgeadapt.format": 1, "variants": {}}'])
def test_damaged_manifest_is_detected_and_replaced_by_fit(
    manifest, bundle, source_model, support_directory
):
    (bundle / "manifest.json").write_text(manifest)
    assert "not a valid manifest" in run_cli_expecting_error("bench", bundle)
    assert Classifier(run_fit(support_directory, source_model, bundle).bundle).labels == CLASSES


def test_stale_variant_is_never_served(bundle, source_model, support_directory, tmp_path):
    newer = run_fit(support_directory, source_model, tmp_path / "newer", head="source").bundle
    shutil.copy(bundle / "model.int8.onnx", newer)
    with pytest.raises(BundleError, match="no int8 variant"):
        Classifier(newer, precision="int8")
    shutil.copy(newer / "model.onnx", bundle)
    with pytest.raises(BundleError, match="not the file that the manifest records"):
        Classifier(bundle, precision="int8")


def test_newer_format_requests_upgrade(bundle):
    (bundle / "manifest.json").write_text('{"edgeadapt.format": 4}')
    assert "Upgrade" in run_cli_expecting_error("bench", bundle)


def test_model_file_serves_without_bundle_directory(exported_bundle, tmp_path):
    model_path = shutil.copy(exported_bundle / "model.onnx", tmp_path / "renamed.onnx")
    images = generate_labeled_images(2)[0]
    assert Classifier(model_path).labels == CLASSES
    expected = predict_scores(exported_bundle, images, precision="fp32")
    assert np.array_equal(predict_scores(model_path, images), expected)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_released_bundle_can_be_served_exported_and_refitted(version, tmp_path):
    released = BUNDLES_DIRECTORY / f"format-{version}"
    scores_path = BUNDLES_DIRECTORY / f"format-{version}-scores.json"
    expected = json.loads(scores_path.read_text())["scores"]
    for precision, tolerance in (("fp32", 1e-5), ("int8", 0.1)):
        scores = predict_scores(released, FRAMES, precision=precision)
        np.testing.assert_allclose(scores, expected, atol=tolerance)
    blank_result = Classifier(released, color="rgb").predict(np.zeros_like(FRAMES[0]))
    assert blank_result.unfamiliar is (True if version > 1 else None)
    bundle = shutil.copytree(released, tmp_path / "adapted")
    assert len(edgeadapt.export(bundle).variants) == 4
    model = create_small_model()
    refitted = run_fit_without_adaptation(tmp_path, model, weights=bundle, classes=None).bundle
    np.testing.assert_allclose(predict_scores(refitted, FRAMES), expected, atol=1e-5)


def test_manifest_check_records_have_released_keys(exported_bundle):
    released, current = (
        json.loads((directory / "manifest.json").read_text())["variants"]
        for directory in (BUNDLES_DIRECTORY / "format-2", exported_bundle)
    )
    for name in ("fp32", "int8"):
        assert current[name]["check"].keys() == released[name]["check"].keys()
    assert current["int8"]["check"]["cost"].keys() == released["int8"]["check"]["cost"].keys()
