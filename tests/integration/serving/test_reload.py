"""`Classifier.reload` and `Classifier.stats`."""

import shutil
import threading

import numpy as np
import pytest

from edgeadapt_runtime import BackendError, BundleError, Classifier
from edgeadapt_runtime.bundle import self_check
from runtime_fixtures import CLASSES, FORMAT_1_BUNDLE, generate_images
from support.datasets import write_class_directories
from support.models import run_fit
from support.reference import predict_scores

# Blends of two classes, on which different models have different scores.
FRAMES = generate_images(0, 40, seed=3) // 2 + generate_images(1, 40, seed=3) // 2


@pytest.fixture(scope="module")
def other_bundle(source_model, support_directory, tmp_path_factory):
    """A different model, with an input size of 24."""
    output_directory = tmp_path_factory.mktemp("other") / "out"
    return run_fit(support_directory, source_model, output_directory, size=24, method="lccs").bundle


def create_classifier(bundle, backend="cpu"):
    return Classifier(bundle, color="rgb", backend=backend, precision="fp32")


@pytest.mark.parametrize("backend", ["cpu", "auto"])
def test_concurrent_predictions_never_fail_or_mix_models_during_reloads(
    backend, exported_bundle, other_bundle
):
    scores_by_model = [
        predict_scores(bundle, FRAMES, precision="fp32")
        for bundle in (exported_bundle, other_bundle)
    ]
    classifier = create_classifier(exported_bundle, backend)
    stop_requested = threading.Event()
    # For each call, whether its scores match each model; or the exception that it raised.
    outcomes = []

    def predict_until_stopped():
        try:
            while not stop_requested.is_set():
                scores = np.stack([result.scores for result in classifier.predict_batch(FRAMES)])
                matches = (np.allclose(scores, expected, atol=1e-4) for expected in scores_by_model)
                outcomes.append(tuple(matches))
        except Exception as error:
            outcomes.append(error)

    threads = [threading.Thread(target=predict_until_stopped) for _ in range(4)]
    for thread in threads:
        thread.start()
    try:
        assert all(classifier.reload(bundle) for bundle in [other_bundle, exported_bundle] * 50)
    finally:
        stop_requested.set()
        for thread in threads:
            thread.join()
    assert set(outcomes) == {(True, False), (False, True)}
    stats = classifier.stats()
    assert (stats.reloads, stats.pictures) == (100, len(FRAMES) * len(outcomes))
    assert 0 < stats.latency_ms.p50 <= stats.latency_ms.p99


def test_reload_follows_symlink_and_skips_unchanged_bundle(other_bundle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    link = tmp_path / "current"
    link.symlink_to(FORMAT_1_BUNDLE)
    classifier = create_classifier("current")
    monkeypatch.chdir(other_bundle)
    assert not classifier.reload()
    link.unlink()
    link.symlink_to(other_bundle)
    assert classifier.reload()
    assert classifier.preprocessing.width == 24


@pytest.mark.parametrize("file_name", ["model.onnx", "model.int8.onnx", "manifest.json"])
@pytest.mark.parametrize("damage", ["missing", "truncated", "stale"])
def test_reload_of_partially_copied_bundle_keeps_old_model(file_name, damage, bundle):
    deployed = shutil.copytree(FORMAT_1_BUNDLE, bundle.with_name("deployed"))
    classifier = Classifier(deployed, color="rgb", backend="cpu")
    old_scores = classifier.predict(FRAMES[0]).scores
    shutil.rmtree(deployed)
    shutil.copytree(bundle, deployed)
    path = deployed / file_name
    content = path.read_bytes()
    if damage == "missing":
        path.unlink()
    elif damage == "truncated":
        path.write_bytes(content[: len(content) // 2])
    else:
        path.write_bytes((FORMAT_1_BUNDLE / file_name).read_bytes())
    with pytest.raises(BundleError):
        classifier.reload()
    assert np.array_equal(classifier.predict(FRAMES[0]).scores, old_scores)
    path.write_bytes(content)
    assert classifier.reload()
    assert (classifier.stats().reloads, classifier.stats().failed_reloads) == (1, 1)


def test_reload_rejects_model_that_fails_self_check(exported_bundle, other_bundle, monkeypatch):
    classifier = create_classifier(exported_bundle)
    monkeypatch.setitem(self_check.TOLERANCES, "fp32", -1)
    with pytest.raises(BackendError, match="self-check"):
        classifier.reload(other_bundle)
    assert classifier.preprocessing.width == 32


def test_reload_with_new_labels_requires_allow_new_labels(exported_bundle, source_model, tmp_path):
    new_labels = [*CLASSES, "amber"]
    support_directory = write_class_directories(tmp_path / "shots", dict.fromkeys(new_labels, 2))
    new_bundle = run_fit(support_directory, source_model, tmp_path / "out", method="lccs").bundle
    classifier = create_classifier(exported_bundle)
    with pytest.raises(BundleError, match="allow_new_labels"):
        classifier.reload(new_bundle)
    old_result = classifier.predict(FRAMES[0])
    assert classifier.reload(new_bundle, allow_new_labels=True)
    assert (list(old_result.labels), classifier.labels) == (CLASSES, new_labels)
