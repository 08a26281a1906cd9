"""The stored format of a workspace's `.notes.json`."""

import json

import pytest

import edgeadapt
from edgeadapt.annotation.store import AnnotationStore
from edgeadapt_runtime import EdgeAdaptError, Regions
from edgeadapt_runtime.workspace import (
    Interval,
    Prediction,
    SourceHistory,
    Workspace,
    WorkspaceState,
)

REGIONS = {
    "frame": {"width": 64, "height": 64},
    "regions": [{"name": "a", "x": 0, "y": 0, "width": 32, "height": 32}],
}
# The stored format, with a value for every key.
STORED_STATE = {
    "classes": ["busy", "free"],
    "model": ["--model", "/models/lab", "--classes", "busy,free"],
    "regions": REGIONS,
    "sources": {"day.mp4 5120": {"read": [[0, 10]], "held_out": [[1, 2], [6, 7]]}},
    "screen_times": {"day_00h00m01.200s_a.jpg": 2.5},
    "groups": {"day_00h00m01.200s_a.jpg": 2},
    "guesses": {"day_00h00m01.200s_a.jpg": ["free", 0.75]},
}


def write_state(directory, text):
    (directory / ".notes.json").write_text(text)
    return Workspace(directory)


def test_read_state_maps_every_stored_key(tmp_path):
    assert write_state(tmp_path, json.dumps(STORED_STATE)).read_state() == WorkspaceState(
        class_names=["busy", "free"],
        model_arguments=["--model", "/models/lab", "--classes", "busy,free"],
        regions=REGIONS,
        sources={
            "day.mp4 5120": SourceHistory([Interval(0, 10)], [Interval(1, 2), Interval(6, 7)])
        },
        screen_times={"day_00h00m01.200s_a.jpg": 2.5},
        group_ids={"day_00h00m01.200s_a.jpg": 2},
        predictions={"day_00h00m01.200s_a.jpg": Prediction("free", 0.75)},
    )


def test_edit_state_preserves_stored_format(tmp_path):
    with write_state(tmp_path, json.dumps(STORED_STATE)).edit_state() as state:
        state.class_names.append("blocked")
    expected = STORED_STATE | {"classes": ["busy", "free", "blocked"], "model_classes": []}
    assert json.loads((tmp_path / ".notes.json").read_text()) == expected


def test_read_state_tolerates_missing_and_unknown_keys(tmp_path):
    workspace = write_state(tmp_path, json.dumps({"classes": ["a"], "unknown": 1}))
    assert workspace.read_state() == WorkspaceState(class_names=["a"])


@pytest.mark.parametrize(
    ("validation_file_name", "expected_end"),
    [
        ("my day_00h01m30.000s.jpg", 100),
        ("night_00h02m30.000s.jpg", 100),
        ("my day_00h02m30.000s_left.jpg", 152),  # From a second, longer run.
    ],
)
def test_state_of_release_0_3_migrates_to_intervals(validation_file_name, expected_end, tmp_path):
    (tmp_path / "validation" / "busy").mkdir(parents=True)
    (tmp_path / "validation" / "busy" / validation_file_name).touch()
    stored = {"pooled": {"my day.mp4 51": 78, "other.mp4 9": 30}, "held": {"my day.mp4 51": 80}}
    workspace = write_state(tmp_path, json.dumps(stored))
    expected = {
        "my day.mp4 51": SourceHistory([(0, expected_end)], [(78, expected_end)]),
        "other.mp4 9": SourceHistory([(0, 30)]),
    }
    with workspace.edit_state() as state:
        assert state.sources == expected
    assert workspace.read_state().sources == expected


@pytest.mark.parametrize(
    "text", ["", '{"classes": [', "[]", "null", '{"guesses": {"a": 1}}', '{"sources": {"a": {}}}']
)
def test_read_state_rejects_malformed_file(text, tmp_path):
    with pytest.raises(EdgeAdaptError, match=r"\.notes\.json is damaged"):
        write_state(tmp_path, text).read_state()


def test_collect_never_overwrites_malformed_state(tmp_path, support_directory):
    write_state(tmp_path, '{"held": {"a": 8')
    with pytest.raises(EdgeAdaptError, match="is damaged"):
        edgeadapt.collect(support_directory, tmp_path, teacher="none", device="cpu")
    assert (tmp_path / ".notes.json").read_text() == '{"held": {"a": 8'


def test_save_regions_keeps_last_different_version(tmp_path):
    store = AnnotationStore(Workspace(tmp_path))
    for name in "abcc":
        store.save_regions(REGIONS | {"regions": [REGIONS["regions"][0] | {"name": name}]})
    names = {path.name: list(Regions.load(path).boxes) for path in tmp_path.glob("regions*")}
    assert names == {"regions.json": ["c"], "regions-previous.json": ["b"]}
