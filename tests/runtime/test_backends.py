"""The contract of every backend. `pytest -m gpu` runs it on a real GPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from edgeadapt_runtime import Classifier, EdgeAdaptError
from edgeadapt_runtime.backends.registry import BACKENDS
from edgeadapt_runtime.bundle.schema import get_precision
from fake_gpu import install_fake_onnxruntime_gpu
from runtime_fixtures import FORMAT_1_BUNDLE, FORMAT_1_SCORES, FRAMES

BACKEND_CASES = [
    pytest.param(
        (name, get_precision(variant), is_fake),
        id=f"{name}-{variant}{'-fake' if is_fake else ''}",
        marks=[pytest.mark.gpu] if backend.needs_gpu and not is_fake else [],
    )
    for name, backend in BACKENDS.items()
    for variant in backend.variants + backend.explicit_variants
    for is_fake in ([False, True] if backend.needs_gpu else [False])
]


@pytest.fixture(params=BACKEND_CASES)
def classifier(request, monkeypatch):
    name, precision, is_fake = request.param
    if is_fake:
        request.getfixturevalue("gpu")
    if is_fake and name == "gpu":
        install_fake_onnxruntime_gpu(monkeypatch)
    if reason := BACKENDS[name].get_unavailable_reason():
        pytest.skip(reason)
    if name == "gpu" and "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("onnxruntime-gpu is not installed")
    with Classifier(FORMAT_1_BUNDLE, color="rgb", backend=name, precision=precision) as loaded:
        assert (loaded.backend, loaded.precision) == (name, precision)
        yield loaded


def test_backend_matches_pytorch_at_any_batch_size(classifier):
    tolerance = {"fp32": 1e-4, "fp16": 0.01, "int8": 0.1}[classifier.precision]
    for batch_size in (1, 2, 16, 17, 75):
        indices = np.arange(batch_size) % len(FRAMES)
        scores = [result.scores for result in classifier.predict_preprocessed(FRAMES[indices])]
        np.testing.assert_allclose(scores, FORMAT_1_SCORES[indices], atol=tolerance)


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.integers(0, len(FRAMES) - 1), min_size=1, max_size=40), st.data())
def test_backend_scores_are_independent_of_other_frames_in_batch(classifier, frame_indices, data):
    index = data.draw(st.integers(0, len(frame_indices) - 1))
    frames = FRAMES[frame_indices]
    expected = classifier.predict_batch(frames)[index].scores
    frames[np.arange(len(frames)) != index] = 0
    assert np.array_equal(expected, classifier.predict_batch(frames)[index].scores)
    tolerance = 1e-5 if classifier.precision == "fp32" else 1e-2
    np.testing.assert_allclose(expected, classifier.predict(frames[index]).scores, atol=tolerance)


def test_backend_is_thread_safe_and_never_overwrites_results(classifier):
    batches = [FRAMES[index : index + 1 + index // 9] for index in range(len(FRAMES))] * 8
    expected = [classifier.predict_batch(batch)[0].scores.copy() for batch in batches]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(classifier.predict_batch, batches))
    assert np.array_equal([result[0].scores for result in results], expected)


def test_close_rejects_new_calls_and_preserves_earlier_results(classifier):
    result = classifier.predict(FRAMES[0])
    expected = result.scores.copy()
    classifier.close()
    with pytest.raises(EdgeAdaptError, match="closed"):
        classifier.predict(FRAMES[0])
    assert np.array_equal(result.scores, expected)
