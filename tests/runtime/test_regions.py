"""Named regions, detector bounding boxes, and camera color formats."""

import json
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from edgeadapt_runtime import Classifier, EdgeAdaptError, ImageError, Regions
from edgeadapt_runtime.cli import main
from runtime_fixtures import CLASSES, FORMAT_1_BUNDLE, generate_images

FRAME = np.hstack([generate_images(index, 1)[0] for index in range(3)]).repeat(2, 0).repeat(2, 1)
REGIONS = Regions(192, 64, {name: (64 * index, 0, 64, 64) for index, name in enumerate("aé<")})
XYXY_BOXES = st.tuples(
    st.integers(-9, 90), st.integers(-9, 30), st.integers(91, 210), st.integers(31, 80)
)


def create_classifier(color):
    return Classifier(FORMAT_1_BUNDLE, color=color, backend="cpu", precision="fp32")


@pytest.fixture(scope="module")
def classifier():
    """Module-scoped, because Hypothesis rejects function-scoped fixtures."""
    return create_classifier("rgb")


@given(st.lists(XYXY_BOXES, max_size=70))
def test_predict_boxes_matches_predict_on_crops(classifier, boxes):
    crops = [FRAME[max(y, 0) : bottom, max(x, 0) : right].copy() for x, y, right, bottom in boxes]
    xywh_boxes = [(x, y, right - x, bottom - y) for x, y, right, bottom in boxes]
    center_boxes = [
        (x + width / 2, y + height / 2, width, height) for x, y, width, height in xywh_boxes
    ]
    inputs = {"xyxy": np.array(boxes) + 0.2, "xywh": xywh_boxes, "cxcywh": center_boxes}
    for layout, input_boxes in inputs.items():
        results = classifier.predict_boxes(FRAME, input_boxes, layout=layout)
        for result, crop in zip(results, crops, strict=True):
            np.testing.assert_allclose(result.scores, classifier.predict(crop).scores, atol=1e-5)


def test_predict_boxes_accepts_detector_results(classifier):
    # The attributes of Ultralytics 8.4's Results, Boxes and OBB, and supervision 0.34's Detections.
    xyxy = np.float32([(128, 0, 192, 64), (0, 0, 64, 64)])
    boxes = SimpleNamespace(xyxy=xyxy, orig_shape=(64, 192))
    results = SimpleNamespace(boxes=boxes, obb=None)
    oriented_results = SimpleNamespace(boxes=None, obb=boxes)
    for detections in (boxes, results, [results], oriented_results, SimpleNamespace(xyxy=xyxy)):
        for layout in (None, "xywh"):
            predictions = classifier.predict_boxes(FRAME, detections, layout=layout)
            assert [result.label for result in predictions] == [CLASSES[2], CLASSES[0]]
    assert classifier.predict_boxes(FRAME, SimpleNamespace(xyxy=np.empty((0, 4)))) == []
    with pytest.raises(ImageError, match="detected in a 192x64 image, but the frame is 384x64"):
        classifier.predict_boxes(FRAME.repeat(2, 1), results)
    with pytest.raises(ImageError, match="for one image"):
        classifier.predict_boxes(FRAME, [results, results])


@pytest.mark.parametrize(
    "empty_box",
    [
        (200, 0, 300, 9),
        (5, 5, 5, 9),
        (9, 9, 2, 2),
        (0, 0, 0, 0),
        (-9, -9, -1, -1),
        (0, 0, np.nan, 9),
    ],
)
def test_predict_boxes_returns_error_result_for_empty_box(empty_box, classifier):
    boxes = [(0, 0, 64, 64), empty_box, (128, 0, 192, 64)]
    results = classifier.predict_boxes(FRAME, boxes, layout="xyxy")
    assert [result.label for result in results] == [CLASSES[0], "", CLASSES[2]]
    assert [result.error is None for result in results] == [True, False, True]
    (result,) = classifier.predict_boxes(FRAME, [empty_box], layout="xyxy")
    assert "no pixels of the 192x64 frame" in result.error
    assert (result.score, result.scores.tolist(), result.unfamiliar) == (0, [0, 0, 0], None)


@pytest.mark.parametrize(
    ("boxes", "layout", "message"),
    [
        ([(0.1, 0.1, 1.002, 0.9)], "xyxy", "normalized"),
        ((0, 0, 9, 9), "xyxy", "four numbers"),
        ([(0, 0, 9, 9, 0.9, 2)], "xyxy", "has 6 numbers"),
        (None, "xyxy", "NoneType"),
        ([(0, 0, 9, 9)], None, "need a layout"),
    ],
)
def test_predict_boxes_rejects_malformed_boxes(boxes, layout, message, classifier):
    with pytest.raises(ImageError, match=message):
        classifier.predict_boxes(FRAME, boxes, layout=layout)


def test_predict_regions_is_consistent_across_color_formats(classifier):
    def predict_scores(color, frame):
        results = create_classifier(color).predict_regions(frame, REGIONS)
        return np.stack([result.scores for result in results.values()])

    bgra = np.dstack([FRAME[..., ::-1], np.zeros(FRAME.shape[:2], np.uint8)])
    planar = np.ascontiguousarray(FRAME.transpose(2, 0, 1)).transpose(1, 2, 0)
    for color, frame in (("bgra", bgra), ("bgr", bgra[..., :3]), ("rgb", planar)):
        assert np.array_equal(predict_scores(color, frame), predict_scores("rgb", FRAME))
    gray = FRAME[..., 1]
    assert np.array_equal(
        predict_scores("gray", gray), predict_scores("rgb", np.dstack([gray] * 3))
    )
    luma, chroma = np.split(cv2.cvtColor(FRAME, cv2.COLOR_RGB2YUV_I420), [64])
    nv12 = np.vstack([luma, chroma.reshape(2, -1).T.reshape(32, 192)])
    expected = classifier.preprocess(FRAME).astype(int)
    assert np.abs(create_classifier("nv12").preprocess(nv12) - expected).max() <= 3
    assert predict_scores("nv12", nv12).argmax(1).tolist() == [0, 1, 2]
    for color, frame in (("nv12", FRAME), ("nv12", luma), ("gray", FRAME), ("rgb", FRAME / 255)):
        with pytest.raises(ImageError):
            predict_scores(color, frame)


def test_predict_regions_rejects_other_frame_size(classifier):
    with pytest.raises(ImageError, match="set on 192x64 frames, but this one is 384x64"):
        classifier.predict_regions(FRAME.repeat(2, 1), REGIONS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_predict_command_prints_one_line_per_region(encoding, tmp_path):
    regions_path = tmp_path / "regions.json"
    text = json.dumps(REGIONS.to_json(), ensure_ascii=False, indent=1).replace("\n", "\r\n")
    regions_path.write_bytes(text.encode(encoding))
    image_path = tmp_path / "frame.png"
    Image.fromarray(FRAME).save(image_path)
    command = ["predict", FORMAT_1_BUNDLE, image_path, "--regions", regions_path]
    output = CliRunner().invoke(main, [*map(str, command), "--json", "--backend", "cpu"]).stdout
    labels = {record["region"]: record["label"] for record in map(json.loads, output.splitlines())}
    assert labels == dict(zip("aé<", CLASSES, strict=True))


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        ('"<"', '"a"', "Two regions are named 'a'"),
        ('"x": 128', '"x": 129', "inside the 192x64"),
        ('"x": 64', '"x": 0.3', "integer pixels"),
        ('"x": 64', '"left": 64', "'x' is missing"),
        ('"a"', "null", "non-empty string"),
        ("]", ",]", "not valid JSON"),
        ('"regions": [', '"regions": [1, ', "malformed"),
    ],
)
def test_regions_load_reports_file_and_cause(original, replacement, message, tmp_path):
    path = tmp_path / "spaces.json"
    path.write_text(json.dumps(REGIONS.to_json()).replace(original, replacement))
    with pytest.raises(EdgeAdaptError, match=f"spaces.json.*{message}"):
        Regions.load(path)
