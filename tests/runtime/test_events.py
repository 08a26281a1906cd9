"""`Smoother`, compared with a run-length reference implementation."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeadapt_runtime import Classifier, EdgeAdaptError, FrameResult, Result, Smoother
from runtime_fixtures import BUNDLES_DIRECTORY, FRAMES, generate_images


@given(st.lists(st.sampled_from("ab"), max_size=40), st.integers(1, 4), st.integers(0, 4))
def test_smoother_emits_event_for_each_sufficiently_long_label_change(labels, frames, seconds):
    expected = []
    start_index = 0
    confirmed_label = None
    for label, run in itertools.groupby(labels):
        run_length = len(list(run))
        # At one frame per second, a run of N frames lasts N - 1 seconds.
        if run_length >= max(frames, seconds + 1) and label != confirmed_label:
            expected.append((start_index, label))
            confirmed_label = label
        start_index += run_length
    smoother = Smoother(seconds, frames)
    items = (
        FrameResult(index, index, FRAMES[0], 0, False, {None: Result(label, 1, np.ones(1))})
        for index, label in enumerate(labels)
    )
    events = [event for item in items for event in smoother.update(item)]
    assert [(event.index, event.label) for event in events] == expected


def create_frame(index, label, score=1.0):
    result = Result(label, score, np.ones(1), labels=("gate open", "closed", "unavailable"))
    return FrameResult(index, index, FRAMES[0], 0, False, {None: result})


def test_smoother_ignores_results_below_class_threshold():
    smoother = Smoother(frames=2, threshold={"Gate_Open": 0.9})
    predictions = [("closed", 0.5), ("closed", 0.7)]
    predictions += [("gate open", score) for score in (0.8, 0.8, 0.95, 0.8, 0.9, 1.0)]
    events = [
        event
        for index, prediction in enumerate(predictions)
        for event in smoother.update(create_frame(index, *prediction))
    ]
    assert [(event.index, event.label) for event in events] == [(0, "closed"), (6, "gate open")]
    assert [event.score for event in events] == pytest.approx([0.6, 0.95])


def test_smoother_rejects_threshold_of_unknown_class():
    with pytest.raises(EdgeAdaptError, match="'shut', but the model has gate open, closed"):
        Smoother(threshold={"shut": 0.5}).update(create_frame(0, "closed"))


def test_mark_unavailable_differs_from_class_of_that_name():
    smoother = Smoother(frames=1)
    events = smoother.update(create_frame(0, "unavailable"))
    events += smoother.mark_unavailable(1) + smoother.mark_unavailable(2)
    events += smoother.update(create_frame(3, "unavailable"))
    assert [(event.time, event.available, event.score) for event in events] == [
        (0, True, 1.0),
        (1, False, None),
        (3, True, 1.0),
    ]


@pytest.mark.parametrize("bundle_name", ["format-2", "format-3"])
@pytest.mark.parametrize("detect_covered", [True, False])
def test_smoother_reports_covered_camera_as_unavailable(bundle_name, detect_covered):
    classifier = Classifier(BUNDLES_DIRECTORY / bundle_name, color="rgb", backend="cpu")
    images = list(generate_images(0, 3))
    frames = images + [np.full_like(images[0], 9)] * 3 + images
    smoother = Smoother(detect_covered=detect_covered)
    events = [event for frame in classifier.stream(frames) for event in smoother.update(frame)]
    assert [event.index for event in events if not event.available] == [3] * detect_covered
    assert smoother.labels == {None: "red lamp"}
