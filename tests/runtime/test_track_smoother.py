"""`TrackSmoother`: scores averaged by a tracker's ids."""

from types import SimpleNamespace

import numpy as np
import pytest

from edgeadapt_runtime import EdgeAdaptError, Result, TrackSmoother

LABELS = ("car", "van")


def create_result(car_score, labels=LABELS):
    scores = np.array([car_score, 1 - car_score], np.float32)
    return Result(labels[scores.argmax()], float(scores.max()), scores, labels)


def test_update_averages_latest_scores_of_each_track():
    rng = np.random.default_rng(0)
    smoother = TrackSmoother(frames=4)
    histories = {track_id: [] for track_id in range(5)}
    for _ in range(40):
        ids = rng.permutation(5)[: rng.integers(0, 5)]
        car_scores = rng.random(len(ids))
        results = smoother.update([create_result(score) for score in car_scores], ids)
        for track_id, car_score, result in zip(ids, car_scores, results, strict=True):
            histories[track_id].append(car_score)
            expected = np.mean(histories[track_id][-4:])
            assert result.scores[0] == pytest.approx(expected, abs=1e-6)
            assert result.label == ("car" if expected > 0.5 else "van")


@pytest.mark.parametrize(("gap", "expected_label"), [(2, "car"), (3, "van")])
def test_update_forgets_track_after_max_age(gap, expected_label):
    smoother = TrackSmoother(max_age=2)
    smoother.update([create_result(1)], ["a"])
    for _ in range(gap):
        smoother.update([], None)
    assert smoother.update([create_result(0.3)], ["a"])[0].label == expected_label


@pytest.mark.parametrize(
    ("track_ids", "expected_label"),
    [
        (SimpleNamespace(boxes=SimpleNamespace(xyxy=None, id=np.array([7.0]))), "car"),
        (SimpleNamespace(boxes=None, obb=SimpleNamespace(xyxy=None, id=np.array([7.0]))), "car"),
        (SimpleNamespace(xyxy=None, tracker_id=np.array([7])), "car"),
        ([np.int64(0)], "car"),
        (SimpleNamespace(boxes=SimpleNamespace(xyxy=None, id=None)), "van"),
        ([-1], "van"),
        ([None], "van"),
    ],
)
def test_update_reads_ids_as_trackers_give_them(track_ids, expected_label):
    smoother = TrackSmoother()
    smoother.update([create_result(1)], track_ids)
    assert smoother.update([create_result(0.3)], track_ids)[0].label == expected_label


def test_update_ignores_errors_and_scores_of_other_labels():
    smoother = TrackSmoother()
    smoother.update([create_result(1)], [1])
    failure = Result("", 0, np.zeros(2, np.float32), LABELS, error="outside")
    assert smoother.update([failure], [1]) == [failure]
    assert smoother.update([create_result(0.3, ("van", "car"))], [1])[0].score == pytest.approx(0.7)


@pytest.mark.parametrize("track_ids", [[1, 2], 1, "a", np.zeros((1, 4))])
def test_update_rejects_malformed_ids(track_ids):
    with pytest.raises(EdgeAdaptError, match="track_ids"):
        TrackSmoother().update([create_result(1)], track_ids)
