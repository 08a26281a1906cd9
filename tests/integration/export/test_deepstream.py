"""The DeepStream files, read as nvinfer documents them, reproduce the runtime's scores."""

import configparser

import numpy as np
import onnxruntime
import pytest

import edgeadapt
from runtime_fixtures import CLASSES
from support.cli import run_cli_expecting_error, run_cli_json
from support.export_fixtures import CAMERA_FRAMES, fit_with_asymmetric_input, resize_camera_frames
from support.models import run_fit_without_adaptation
from support.reference import predict_scores


@pytest.mark.parametrize("color", ["rgb", "bgr"])
def test_deepstream_model_matches_runtime_scores(color, source_model, tmp_path):
    bundle = fit_with_asymmetric_input(tmp_path, source_model, color)
    directory = tmp_path / "deepstream"
    result = run_cli_json("export", bundle, "--precision", "fp32", "--deepstream", directory)
    parser = configparser.ConfigParser()
    parser.read(result["deepstream"])
    config = parser["property"]
    assert config["network-type"] == "1"
    assert config["model-color-format"] == "0"
    assert config["maintain-aspect-ratio"] == "0"
    assert config.getint("secondary-reinfer-interval") == 0
    assert (directory / config["labelfile-path"]).read_text().strip().split(";") == CLASSES
    session = onnxruntime.InferenceSession(directory / config["onnx-file"])
    _, _, height, width = session.get_inputs()[0].shape
    offsets = np.float32(config["offsets"].split(";"))
    batch = config.getfloat("net-scale-factor") * (resize_camera_frames(width, height) - offsets)
    (scores,) = session.run(None, {"image": batch.transpose(0, 3, 1, 2)})
    np.testing.assert_allclose(scores, predict_scores(bundle, CAMERA_FRAMES), atol=2e-3)


def test_deepstream_rejects_crop_and_separator_in_class_name(source_model, tmp_path):
    options = ["--deepstream", tmp_path / "deepstream"]
    bundle = run_fit_without_adaptation(tmp_path, source_model, crop=(0, 0, 8, 8)).bundle
    assert "cannot crop" in run_cli_expecting_error("export", bundle, *options)
    classes = [CLASSES[0], "a;b", "c"]
    bundle = run_fit_without_adaptation(tmp_path, source_model, classes=classes).bundle
    assert "'a;b'" in run_cli_expecting_error("export", bundle, *options)


def test_deepstream_preserves_user_files_and_edits(bundle, tmp_path):
    user_directory = tmp_path / "user"
    user_directory.mkdir()
    (user_directory / "labels.txt").write_text("user data")
    message = run_cli_expecting_error("export", bundle, "--deepstream", user_directory)
    assert "did not write" in message
    config_path = edgeadapt.export(bundle, deepstream=tmp_path / "deepstream").deepstream
    for edit in ("batch-size=4", "batch-size=8"):
        config_path.write_text(config_path.read_text().replace("batch-size=1", edit))
        edgeadapt.export(bundle, deepstream=tmp_path / "deepstream")
    backups = "".join(path.read_text() for path in config_path.parent.glob("config_infer.txt.*"))
    assert "batch-size=4" in backups
    assert "batch-size=8" in backups
