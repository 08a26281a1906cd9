"""The serving-only copy of a bundle."""

import pytest

from edgeadapt_exporters.bundle.layout import CLIENT_FILES
from edgeadapt_exporters.targets.publish import publish_bundle
from edgeadapt_runtime import Classifier
from runtime_fixtures import CLASSES, read_directory_contents
from support.cli import run_cli_expecting_error, run_cli_json
from support.datasets import generate_labeled_images


def test_deployed_copy_contains_no_image_or_path(
    bundle, support_directory, tmp_path, tmp_path_factory
):
    deploy_directory = tmp_path / "deploy"
    (bundle / "my notes.txt").write_text("user data")
    result = run_cli_json("export", bundle, "--deploy", deploy_directory)
    deployed_files = read_directory_contents(deploy_directory)
    assert set(deployed_files) == {"manifest.json", "model.onnx", "model.int8.onnx", *CLIENT_FILES}
    assert set(result["variants"]) == {"fp32", "int8"}

    pixel_rows = [image[16].tobytes() for image in generate_labeled_images(5)[0]]
    stored_samples = (bundle / "private" / "samples.safetensors").read_bytes()
    assert all(row in stored_samples for row in pixel_rows)
    paths = [tmp_path_factory.getbasetemp().name, support_directory.name, "000.png", ".py", "/tmp"]
    for secret in [*pixel_rows, *(path.encode() for path in paths)]:
        assert not any(secret in content for content in deployed_files.values()), secret
    assert Classifier(deploy_directory).labels == CLASSES
    assert "can only serve" in run_cli_expecting_error("export", deploy_directory)

    (deploy_directory / "app.py").touch()
    result = run_cli_json("export", bundle, "--deploy", deploy_directory)
    assert result["deployed_user_files"] == ["app.py"]
    assert read_directory_contents(tmp_path / "deploy.previous") == deployed_files


def test_deploy_never_replaces_full_bundle_or_other_files(bundle, exported_bundle, tmp_path):
    photo_directory = tmp_path / "photos"
    photo_directory.mkdir()
    (photo_directory / "a.jpg").write_text("user data")
    bundles = (bundle, exported_bundle)
    original_contents = [read_directory_contents(directory) for directory in bundles]
    for target in (bundle, bundle / "inner", exported_bundle, photo_directory, tmp_path):
        assert "another directory" in run_cli_expecting_error("export", bundle, "--deploy", target)
    assert [read_directory_contents(directory) for directory in bundles] == original_contents
    assert (photo_directory / "a.jpg").read_text() == "user data"


@pytest.mark.parametrize("skip_unchanged", [False, True])
def test_publish_bundle_skips_identical_copy_only_on_request(
    skip_unchanged, exported_bundle, tmp_path
):
    for _ in range(2):
        publish_bundle(exported_bundle, deploy=tmp_path / "deploy", skip_unchanged=skip_unchanged)
    assert Classifier(tmp_path / "deploy").labels == CLASSES
    assert (tmp_path / "deploy.previous").exists() != skip_unchanged
