"""A Triton model repository, read as Triton documents it, reproduces the runtime's scores."""

import json
import re

import numpy as np
import onnxruntime
import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

import edgeadapt
from edgeadapt_exporters import pipeline
from edgeadapt_exporters.targets.publish import publish_bundle
from runtime_fixtures import CLASSES
from support.export_fixtures import CAMERA_FRAMES, fit_with_asymmetric_input, resize_camera_frames
from support.models import run_fit_without_adaptation
from support.reference import predict_scores


@pytest.mark.parametrize("color", ["rgb", "bgr"])
def test_triton_model_matches_runtime_scores(color, source_model, tmp_path):
    bundle = fit_with_asymmetric_input(tmp_path, source_model, color)
    edgeadapt.export(bundle, precision="fp32", triton=tmp_path / "repository")
    model_directory = tmp_path / "repository" / "adapted"
    config_text = (model_directory / "config.pbtxt").read_text()
    config = text_format.Parse(config_text, model_config_pb2.ModelConfig())
    (model_input,) = config.input
    (model_output,) = config.output
    assert (config.name, config.backend) == (model_directory.name, "onnxruntime")
    assert model_input.data_type == model_config_pb2.TYPE_UINT8
    assert (model_directory / model_output.label_filename).read_text().splitlines() == CLASSES
    preprocessing = json.loads(config.parameters["preprocessing"].string_value)
    assert [preprocessing[key] for key in ("color", "resize", "crop")] == ["rgb", "squash", None]
    batch = resize_camera_frames(preprocessing["width"], preprocessing["height"])
    session = onnxruntime.InferenceSession(model_directory / "1" / "model.onnx")
    (scores,) = session.run([model_output.name], {model_input.name: batch})
    assert batch.shape[1:] == tuple(model_input.dims)
    assert scores.shape[1:] == tuple(model_output.dims)
    np.testing.assert_allclose(scores, predict_scores(bundle, CAMERA_FRAMES), atol=2e-3)


def test_triton_adds_version_only_for_changed_model(bundle, source_model, tmp_path):
    first_model = (bundle / "model.onnx").read_bytes()
    for _ in range(2):
        model_directory = edgeadapt.export(bundle, triton=tmp_path / "repository").triton
    run_fit_without_adaptation(tmp_path, source_model)
    edgeadapt.export(bundle, precision="fp32", triton=tmp_path / "repository")
    versions = [path.read_bytes() for path in sorted(model_directory.glob("*/model.onnx"))]
    assert versions == [first_model, (bundle / "model.onnx").read_bytes()]


def test_triton_gives_each_bundle_name_its_own_stable_model(bundle, tmp_path):
    names = ["north gate", "north_gate", "north.gate", "Вход", "Двор", "入口"]
    model_names = []
    for name in names + names[::-1]:
        bundle = bundle.rename(tmp_path / name)
        directory = publish_bundle(bundle, triton=tmp_path / "repository").triton
        config_text = (directory / "config.pbtxt").read_text()
        assert text_format.Parse(config_text, model_config_pb2.ModelConfig()).name == directory.name
        assert re.fullmatch(r"[\w-]+", directory.name, re.ASCII)
        model_names.append(directory.name)
    assert model_names[0] == "north_gate"
    assert model_names == model_names[::-1]
    assert len(set(model_names)) == len(names)


def test_failed_export_writes_no_server_directory(source_model, tmp_path, monkeypatch):
    def fail_parity_check(*_):
        raise edgeadapt.EdgeAdaptError("parity check failed")

    bundle = fit_with_asymmetric_input(tmp_path, source_model, "rgb")
    monkeypatch.setattr(pipeline, "check_parity", fail_parity_check)
    targets = {"triton": tmp_path / "repository", "deepstream": tmp_path / "deepstream"}
    with pytest.raises(edgeadapt.EdgeAdaptError, match="parity check failed"):
        edgeadapt.export(bundle, **targets)
    assert not any(path.exists() for path in targets.values())

    # An invalid target is reported before the parity check runs.
    targets["deepstream"].mkdir()
    (targets["deepstream"] / "notes.txt").touch()
    with pytest.raises(edgeadapt.EdgeAdaptError, match="export did not write"):
        edgeadapt.export(bundle, **targets)
    with pytest.raises(edgeadapt.EdgeAdaptError, match="is not a directory"):
        edgeadapt.export(bundle, triton=targets["deepstream"] / "notes.txt")
    assert not targets["triton"].exists()
