"""Commands and `Classifier.reload` close the inference engines that they no longer need."""

import pytest

import edgeadapt
from edgeadapt_runtime import BundleError, Classifier, EdgeAdaptError
from edgeadapt_runtime.inference import model_loader
from edgeadapt_runtime.tools.drift_check import check_drift
from runtime_fixtures import CLASSES
from support.datasets import write_class_directories
from support.models import run_fit


@pytest.fixture
def closed_flags(monkeypatch):
    """For each engine that a `Classifier` has loaded, whether it has been closed."""
    flags = []
    load_candidate = model_loader.load_fastest_candidate

    def load_and_track_candidate(*arguments):
        loaded = load_candidate(*arguments)
        close_engine = loaded.engine.close
        index = len(flags)
        flags.append(False)

        def record_close():
            flags[index] = True
            close_engine()

        loaded.engine.close = record_close
        return loaded

    monkeypatch.setattr(model_loader, "load_fastest_candidate", load_and_track_candidate)
    return flags


def test_evaluate_closes_engine(exported_bundle, support_directory, closed_flags):
    edgeadapt.evaluate(exported_bundle, data=support_directory)
    assert closed_flags == [True]


def test_collect_closes_engine(exported_bundle, support_directory, closed_flags, tmp_path):
    edgeadapt.collect(support_directory, tmp_path / "out", model=exported_bundle, teacher="none")
    assert closed_flags == [True]


def test_drift_check_closes_engine_after_error(exported_bundle, closed_flags):
    with pytest.raises(EdgeAdaptError, match="at least"):
        check_drift(exported_bundle, [], None, None)
    assert closed_flags == [True]


def test_reload_closes_rejected_engine(exported_bundle, source_model, closed_flags, tmp_path):
    class_counts = dict.fromkeys([*CLASSES, "new class"], 2)
    support = write_class_directories(tmp_path / "support", class_counts)
    other_bundle = run_fit(support, source_model, tmp_path / "out", method="lccs").bundle
    with Classifier(exported_bundle) as classifier:
        with pytest.raises(BundleError, match="allow_new_labels"):
            classifier.reload(other_bundle)
        assert closed_flags[-2:] == [False, True]
