"""A corrupted bundle or regions file must either behave correctly or raise a documented error."""

import contextlib
import copy
import json
import shutil

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from edgeadapt_runtime import BundleError, Classifier, EdgeAdaptError, Regions
from runtime_fixtures import FORMAT_1_BUNDLE, FORMAT_1_SCORES, FRAMES

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "7", "../x"]),
    lambda children: (
        st.lists(children, max_size=2) | st.dictionaries(st.text(max_size=2), children, max_size=2)
    ),
    max_leaves=3,
)
REGIONS = Regions(64, 48, {"a": (0, 0, 9, 9), "b": (5, 5, 30, 9)})


def mutate_json(document, data):
    """Return `document` as JSON text, with one value at any depth replaced or deleted."""
    root = [copy.deepcopy(document)]
    parent = root
    key = 0
    while isinstance(child := parent[key], dict | list) and child and data.draw(st.integers(0, 4)):
        keys = list(child) if isinstance(child, dict) else range(len(child))
        parent = child
        key = data.draw(st.sampled_from(keys))
    parent[key] = data.draw(JSON_VALUES)
    if parent is not root and data.draw(st.booleans()):
        del parent[key]
    return json.dumps(root[0])


def predict_first_frame(bundle, precision):
    classifier = Classifier(bundle, color="rgb", backend="cpu", precision=precision)
    return classifier.predict(FRAMES[0]).scores


def test_classifier_accepts_unmodified_bundle(bundle_copy):
    """The control for the fuzz test, which a reader that rejects everything would pass."""
    manifest_path = bundle_copy / "manifest.json"
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text())))
    expected = FORMAT_1_SCORES[0]
    np.testing.assert_allclose(predict_first_frame(bundle_copy, "fp32"), expected, atol=1e-4)
    assert predict_first_frame(bundle_copy, "int8").argmax() == expected.argmax()


@settings(max_examples=200)
@given(st.data())
def test_classifier_rejects_mutated_bundle_or_predicts_correctly(tmp_path_factory, data):
    bundle = tmp_path_factory.getbasetemp() / "fuzzed"
    shutil.copytree(FORMAT_1_BUNDLE, bundle, dirs_exist_ok=True)
    path = bundle / data.draw(st.sampled_from(["manifest.json", "model.onnx", "model.int8.onnx"]))
    content = bytearray(path.read_bytes())
    if path.suffix == ".json":
        content = mutate_json(json.loads(content), data).encode()
    else:
        content[data.draw(st.integers(-300, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    path.write_bytes(content)
    with contextlib.suppress(BundleError):
        scores = predict_first_frame(bundle, "int8" if "int8" in path.name else "fp32")
        assert path.suffix == ".json"
        np.testing.assert_allclose(scores, FORMAT_1_SCORES[0], atol=1e-4)


def test_regions_load_accepts_unmodified_file(tmp_path):
    """The control for the fuzz test, which a reader that rejects everything would pass."""
    path = tmp_path / "regions.json"
    path.write_text(json.dumps(REGIONS.to_json()))
    assert Regions.load(path) == REGIONS
    assert Regions.load(path).get_boxes(48, 64) == [(0, 0, 9, 9), (5, 5, 30, 9)]


@settings(max_examples=300)
@given(st.data())
def test_regions_load_rejects_mutated_file_or_returns_valid_boxes(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "regions.json"
    path.write_text(mutate_json(REGIONS.to_json(), data))
    with contextlib.suppress(EdgeAdaptError):
        regions = Regions.load(path)
        for x, y, width, height in regions.get_boxes(regions.height, regions.width):
            assert 0 <= x < x + width <= regions.width
            assert 0 <= y < y + height <= regions.height
