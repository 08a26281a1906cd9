"""The inputs that `Classifier` accepts, and its documented guarantees."""

import os

import numpy as np
import pytest
from PIL import Image

from edgeadapt_runtime import Classifier, EdgeAdaptError, ImageError
from runtime_fixtures import CLASSES, FORMAT_1_BUNDLE, FRAMES, read_directory_contents, run_python


def test_predict_returns_same_scores_for_every_input_type(classifier, tmp_path):
    frame = FRAMES[0]
    path = tmp_path / "frame.png"
    Image.fromarray(frame).save(path)
    expected = classifier.predict(frame)
    assert (expected.label, expected.score) == (CLASSES[0], expected.scores.max())
    bgr_classifier = Classifier(FORMAT_1_BUNDLE, color="bgr", backend="cpu", precision="fp32")
    for source in (frame[..., ::-1], path, str(path), path.read_bytes(), Image.open(path)):
        assert np.array_equal(bgr_classifier.predict(source).scores, expected.scores)


def test_predict_batch_accepts_iterator_that_reuses_buffer(classifier):
    def generate_frames(buffer):
        for buffer[:] in FRAMES[:12]:
            yield buffer

    results = classifier.predict_batch(generate_frames(np.empty_like(FRAMES[0])))
    assert [result.label for result in results] == np.repeat(CLASSES, 4).tolist()
    assert classifier.predict_batch([]) == []


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (FRAMES[0] / 255, "float64"),
        (FRAMES[0].transpose(2, 0, 1), "shape"),
        (FRAMES[0][:0], "shape"),
        (FRAMES, "shape"),
        (None, "NoneType"),
        ("absent.jpg", "absent.jpg does not exist"),
    ],
)
def test_predict_rejects_invalid_frame(frame, message, classifier):
    with pytest.raises(ImageError, match=message):
        classifier.predict(frame)


def test_classifier_requires_valid_color_for_arrays():
    with pytest.raises(ImageError, match="channel order"):
        Classifier(FORMAT_1_BUNDLE).predict(FRAMES[0])
    with pytest.raises(EdgeAdaptError, match="color must be"):
        Classifier(FORMAT_1_BUNDLE, color="yuv")


def test_predict_batch_rejects_single_frame(classifier):
    with pytest.raises(ImageError, match="list of frames"):
        classifier.predict_batch(FRAMES[0])


def test_classifier_without_cache_does_not_write_to_bundle(bundle_copy, monkeypatch):
    original_contents = read_directory_contents(bundle_copy)
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    assert Classifier(bundle_copy, color="rgb").predict(FRAMES[0]).label == CLASSES[0]
    assert read_directory_contents(bundle_copy) == original_contents


@pytest.mark.parametrize("module", ["edgeadapt_runtime", "edgeadapt_exporters", "edgeadapt"])
def test_import_disables_telemetry_before_onnx_runtime_loads(module):
    pytest.importorskip(module)
    environment = dict(os.environ)
    environment.pop("ORT_DISABLE_TELEMETRY", None)
    code = f"import os, sys, {module}\n"
    code += "print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    assert run_python(code, env=environment).stdout == "1 False\n"
