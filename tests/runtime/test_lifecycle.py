"""A `Classifier` across `os.fork()`, and `close` during other calls."""

import importlib.util
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from edgeadapt_runtime import EdgeAdaptError
from runtime_fixtures import CLASSES, FORMAT_1_BUNDLE, FORMAT_2_BUNDLE, FRAMES, run_python

# Prints the exit code of each child. SIGALRM ends one that hangs.
FORK_SCRIPT = """
import os, shutil, signal, sys, threading
import numpy as np
from edgeadapt_runtime import Classifier

backend, bundle, other_bundle = sys.argv[1:]
classifier = Classifier(bundle, color="rgb", backend=backend, precision="fp32", threads=2)
# A batch of this size starts OpenVINO's second set of threads.
images = np.random.default_rng(0).integers(0, 256, (20, 32, 32, 3), np.uint8)

def get_scores():
    return np.stack([result.scores for result in classifier.predict_preprocessed(images)])

def predict():
    np.testing.assert_allclose(get_scores(), expected, atol=1e-5)

def reload():
    assert classifier.reload(other_bundle)
    get_scores()

def run_in_child(*actions):
    if not (pid := os.fork()):
        signal.alarm(60)
        for action in actions:
            action()
        sys.exit()
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)

def generate_frames():
    has_started.set()
    may_finish.wait()
    yield images[0]

expected = get_scores()
run_in_child()
run_in_child(classifier.close)
run_in_child(predict, reload, classifier.close)

has_started = threading.Event()
may_finish = threading.Event()
thread = threading.Thread(target=classifier.predict_batch, args=[generate_frames()])
thread.start()
has_started.wait()
run_in_child(predict, classifier.close)
may_finish.set()
thread.join()

shutil.rmtree(bundle)
run_in_child(predict, classifier.close)
predict()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs os.fork")
@pytest.mark.parametrize(("backend", "module"), [("cpu", "onnxruntime"), ("openvino", "openvino")])
def test_classifier_works_in_forked_child(backend, module, bundle_copy):
    if importlib.util.find_spec(module) is None:
        pytest.skip(f"needs {module}")
    result = run_python(FORK_SCRIPT, backend, bundle_copy, FORMAT_2_BUNDLE)
    assert (result.returncode, result.stdout.split()) == (0, ["0"] * 5), result.stderr


def test_close_waits_for_running_call(classifier):
    has_started = threading.Event()
    may_finish = threading.Event()

    def generate_frames():
        has_started.set()
        may_finish.wait()
        yield FRAMES[0]

    with ThreadPoolExecutor() as executor:
        prediction = executor.submit(classifier.predict_batch, generate_frames())
        has_started.wait()
        closing = executor.submit(classifier.close)
        try:
            with pytest.raises(EdgeAdaptError, match="is closed"):
                while True:
                    classifier.predict(FRAMES[0])
            assert not closing.done()
        finally:
            may_finish.set()
        closing.result()
        assert prediction.result()[0].label == CLASSES[0]


def test_close_inside_call_lets_call_finish(classifier):
    def generate_frames():
        classifier.close()  # As a signal handler would.
        yield FRAMES[0]

    assert classifier.predict_batch(generate_frames())[0].label == CLASSES[0]
    with pytest.raises(EdgeAdaptError, match="is closed"):
        classifier.reload(FORMAT_1_BUNDLE)
