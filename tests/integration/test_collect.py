"""`collect`: pool sampling, frame selection, and repeated runs into one workspace."""

import csv
import itertools
import json
import re
import shlex

import numpy as np
import pytest
from PIL import Image

import edgeadapt
from edgeadapt.active_learning import embeddings, frame_sampler
from edgeadapt.data import frame_sources
from edgeadapt.data.class_names import read_class_names
from edgeadapt.workflows import collect as collect_workflow
from edgeadapt_runtime import EdgeAdaptError, Regions
from edgeadapt_runtime.workspace import Workspace
from runtime_fixtures import (
    CLASSES,
    SHARED_DIRECTORY,
    generate_images,
    needs_shared,
    read_directory_contents,
)
from support.cli import run_cli_expecting_error, run_cli_json
from support.datasets import generate_labeled_images, write_images
from video_fixtures import MEDIAMTX, PASSWORD, RtspCamera, write_video

BACKGROUND = np.random.default_rng(0).integers(90, 200, (9, 16, 3)).repeat(40, 0).repeat(40, 1)


def run_collect(source, output_directory, **options):
    return edgeadapt.collect(source, output_directory, teacher="none", device="cpu", **options)


def list_file_names(directory):
    return sorted(path.name for path in directory.iterdir())


def parse_timestamps(directory):
    """Return the time in seconds that each file name in `directory` contains."""
    matches = (re.search(r"(\d\d)m([\d.]+)s", name) for name in list_file_names(directory))
    return np.array([60 * int(match[1]) + float(match[2]) for match in matches])


def get_dominant_channels(paths):
    """Return the set of the images' brightest channels, which are their synthetic classes."""
    return {int(np.asarray(Image.open(path)).mean((0, 1)).argmax()) for path in paths}


def read_predictions(workspace):
    return json.loads((workspace / ".notes.json").read_text())["guesses"]


def get_fit_command(workspace):
    """Return the arguments of the `fit` command that `label` suggests."""
    return shlex.split(Workspace(workspace).format_fit_command())[1:]


def test_collect_copies_distinct_images_and_selects_rare_class(custom_model_args, tmp_path):
    images = [*generate_images(0, 98), *generate_images(1, 98), *generate_images(2, 4)]
    source = write_images(tmp_path / "frames", [*images, images[0]])
    (source / "broken.jpg").touch()
    source_contents = read_directory_contents(source)
    workspace = tmp_path / "out"
    options = ["--count", 12, "--teacher", "none", "--classes", ",".join(CLASSES)]
    result = run_cli_json("collect", source, "--out", workspace, *custom_model_args[:4], *options)
    assert (result["kept"], result["duplicates"], result["unlabelled"]) == (200, 1, 188)
    assert "broken.jpg" in result["read_errors"][0]
    assert get_dominant_channels(result["to_label"]) == {0, 1, 2}
    copies = read_directory_contents(workspace / "to-label")
    copies |= read_directory_contents(workspace / "unlabelled")
    assert copies.items() <= source_contents.items()
    assert read_directory_contents(source) == source_contents
    assert not (workspace / "shots").exists()


@pytest.mark.parametrize("gain_range", [(1, 1), (0.7, 1.2)])
def test_collect_selects_small_defect_and_drops_noise(gain_range, tmp_path):
    rng = np.random.default_rng(0)
    frames = [
        BACKGROUND * rng.uniform(*gain_range) + rng.normal(0, 3, BACKGROUND.shape)
        for _ in range(60)
    ]
    frames[37][100:112, 205:217] *= 0.5
    source = write_images(tmp_path / "frames", np.clip(frames, 0, 255).astype(np.uint8))
    result = run_collect(source, tmp_path / "out", count=5)
    assert "0037.png" in [path.name for path in result.to_label]
    assert (result.kept < 10) == (gain_range == (1, 1))


@pytest.mark.parametrize("min_key_frames", [50, 1000])
def test_collect_spreads_pool_and_validation_over_long_video(min_key_frames, tmp_path, monkeypatch):
    monkeypatch.setattr(collect_workflow, "POOL_SIZE", 20)
    monkeypatch.setattr(frame_sources, "MAX_FULLY_DECODED_FRAMES", 100)
    monkeypatch.setattr(frame_sources, "MIN_KEY_FRAMES", min_key_frames)
    video = write_video(tmp_path / "day.mp4", generate_images(0, 1000, size=64))
    workspace = tmp_path / "out"
    result = run_collect(video, workspace, count=6, validation=8)
    selected_times = parse_timestamps(workspace / "to-label")
    sampled_times = np.sort([*parse_timestamps(workspace / "unlabelled"), *selected_times])
    validation_times = parse_timestamps(workspace / "validation-to-label")
    assert (len(selected_times), len(validation_times), result.read_errors) == (6, 8, [])
    assert 16 <= len(sampled_times) <= 24
    assert np.diff([0, *sampled_times, 100]).max() < 15
    assert np.diff([0, *validation_times, 100]).max() < 25
    assert np.abs(sampled_times[:, None] - validation_times).min() >= 0.7


@pytest.mark.parametrize("seed", range(3))
def test_collect_selects_five_frames_of_static_state(seed, tmp_path):
    rng = np.random.default_rng(seed)
    frames = generate_images(0, 400, seed, size=64)
    # The state is on screen for 15% of the time, in three visits.
    visit_starts = rng.integers(0, 110, 3) + np.array([0, 130, 260])
    state_indices = (visit_starts[:, None] + np.arange(20)).ravel()
    frames[state_indices] = generate_images(0, 1, seed=9, size=64) + rng.integers(
        0, 4, (60, 1, 1, 1)
    )
    result = run_collect(write_images(tmp_path / "frames", frames), tmp_path / "out", seed=seed)
    selected_indices = [int(path.stem) for path in result.to_label]
    assert len(selected_indices) == 35
    assert 5 <= np.isin(selected_indices, state_indices).sum() <= 6
    assert result.duplicates >= 50


@needs_shared
def test_collect_selects_empty_room_and_no_consecutive_frames(tmp_path):
    directory = SHARED_DIRECTORY / "data" / "cameras" / "room"
    with (directory / "labels.csv").open() as file:
        empty_ranges = [row for row in csv.DictReader(file) if row["label"] == "empty"]
    run_collect(directory / "room.mp4", tmp_path, duration=58, validation=20)

    def count_empty_frames(indices):
        return sum(
            int(row["first_frame"]) <= index <= int(row["last_frame"])
            for row in empty_ranges
            for index in indices
        )

    selected_indices = np.rint(10 * parse_timestamps(tmp_path / "to-label"))
    assert count_empty_frames(selected_indices) >= 5
    assert (selected_indices[3:] - selected_indices[:-3]).min() > 3
    validation_indices = np.rint(10 * parse_timestamps(tmp_path / "validation-to-label"))
    assert len(validation_indices) == 20
    assert (np.diff(validation_indices) > 10).sum() >= 8


def test_later_runs_read_past_validation_of_first_run(tmp_path):
    video = write_video(tmp_path / "day.mp4", generate_images(0, 600))
    workspace = tmp_path / "out"
    run_collect(video, workspace, count=5, duration=20, validation=10)
    first_validation_times = parse_timestamps(workspace / "validation-to-label")
    first_selection = set(parse_timestamps(workspace / "to-label"))
    run_collect(video, workspace, count=5, start="30s", duration=10, validation=4)
    new_times = set(parse_timestamps(workspace / "validation-to-label")) - {*first_validation_times}
    assert len(new_times) == 4
    assert all(30 <= time < 40 for time in new_times)
    assert not any(
        20 <= time < 30 or time >= 40 for time in parse_timestamps(workspace / "unlabelled")
    )
    run_collect(video, workspace, count=20)
    selected_times = parse_timestamps(workspace / "to-label")
    assert first_selection < set(selected_times)
    assert selected_times.max() > 40
    pool_times = np.array([*parse_timestamps(workspace / "unlabelled"), *selected_times])
    validation_times = parse_timestamps(workspace / "validation-to-label")
    assert np.abs(pool_times[:, None] - validation_times).min() > 0.15


@pytest.mark.parametrize(
    ("class_sizes", "has_subdirectories"), [((40, 40, 40), False), ((150, 6, 12), True)]
)
def test_validation_covers_directory_sorted_by_class(class_sizes, has_subdirectories, tmp_path):
    source = tmp_path / "frames"
    for index, size in enumerate(class_sizes):
        directory = source / CLASSES[index] if has_subdirectories else source
        write_images(directory, generate_images(index, size))
    result = run_collect(source, tmp_path / "out", count=3, validation=12)
    assert result.validation == 12
    assert get_dominant_channels((tmp_path / "out" / "validation-to-label").iterdir()) == {0, 1, 2}


def test_collect_staggers_regions_and_sanitizes_their_names(tmp_path, monkeypatch):
    monkeypatch.setattr(collect_workflow, "POOL_SIZE", 60)
    frames = np.concatenate([generate_images(index, 100) for index in range(3)], 2)
    boxes = {name: (32 * index, 0, 32, 32) for index, name in enumerate(["A 1", "../b", "<c>"])}
    video = write_video(tmp_path / "yard.mp4", frames)
    workspace = tmp_path / "out"
    run_collect(video, workspace, regions=Regions(96, 32, boxes), count=3, duration="8s")
    assert list_file_names(tmp_path) == ["out", "yard.mp4"]
    assert parse_timestamps(workspace / "unlabelled").max() < 8
    assert len(set(parse_timestamps(workspace / "unlabelled"))) > 30
    for channel, suffix in enumerate(["_A_1", "____b", "__c_"]):
        assert get_dominant_channels(workspace.glob(f"*/*s{suffix}.jpg")) == {channel}
    assert Image.open(workspace / "frame.jpg").size == (96, 32)


def test_second_run_selects_hard_images_and_keeps_existing_files(exported_bundle, tmp_path):
    easy_images, _ = generate_labeled_images(30, seed=6)
    hard_images = [*generate_images(3, 5), *generate_images(4, 5)]
    workspace = tmp_path / "out"
    run_collect(write_images(tmp_path / "first", easy_images), workspace, count=6)
    first_selection = read_directory_contents(workspace / "to-label")
    # The second source reuses the first one's file names, and contains all of its images.
    second_source = write_images(tmp_path / "second", [*hard_images, *easy_images])
    result = run_collect(second_source, workspace, count=4, model=exported_bundle)
    assert (result.kept, result.duplicates, result.unlabelled) == (10, 90, 90)
    selected_pixels = {np.asarray(Image.open(path)).tobytes() for path in result.to_label}
    assert len(selected_pixels & {image.tobytes() for image in hard_images}) >= 3
    assert first_selection.items() <= read_directory_contents(workspace / "to-label").items()
    assert read_predictions(workspace).keys() == {path.name for path in result.to_label}


def test_later_runs_preserve_validation_split_and_regions(tmp_path):
    video = write_video(tmp_path / "day.mp4", generate_images(0, 100, size=64))
    workspace = tmp_path / "out"
    regions = Regions(64, 64, {"a": (0, 0, 32, 32)})
    run_collect(video, workspace, count=3, validation=5, regions=regions)
    run_collect(video, workspace, count=3, validation=5)
    run_collect(video, workspace, count=3)
    validation_times = parse_timestamps(workspace / "validation-to-label")
    assert len(set(validation_times)) == len(validation_times) >= 5
    for name in ("unlabelled", "to-label"):
        assert np.abs(parse_timestamps(workspace / name)[:, None] - validation_times).min() > 0.1
    assert {Image.open(path).size for path in workspace.glob("*/*.jpg")} == {(32, 32)}

    uncropped_workspace = tmp_path / "uncropped"
    run_collect(video, uncropped_workspace, count=3)
    with pytest.raises(EdgeAdaptError, match=r"already in the pool.* For validation, "):
        run_collect(video, uncropped_workspace, validation=5)
    with pytest.raises(EdgeAdaptError, match=r"contains full frames\. For regions, "):
        run_collect(video, uncropped_workspace, regions=regions)


def test_input_options_apply_to_model_predictions(custom_model_args, tmp_path):
    source = write_images(tmp_path / "frames", generate_labeled_images(2, seed=6)[0])
    options = [*custom_model_args, "--classes", ",".join(CLASSES), "--teacher", "none"]
    labels_by_color = {}
    for color in ("rgb", "bgr"):
        run_cli_json("collect", source, "--out", tmp_path / color, *options, "--color", color)
        predictions = sorted(read_predictions(tmp_path / color).items())
        labels_by_color[color] = [label for _, (label, _) in predictions]
    # The first class is red and the last is blue, so reversing the channels swaps them.
    expected_labels = [name for name in CLASSES for _ in range(2)]
    assert labels_by_color == {"rgb": expected_labels, "bgr": expected_labels[::-1]}


def test_suggested_fit_command_carries_input_options(custom_model_args, tmp_path):
    source = write_images(tmp_path / "frames", generate_labeled_images(2, seed=6)[0])
    workspace = tmp_path / "out"
    result = run_collect(
        source,
        workspace,
        model=custom_model_args[1],
        weights=custom_model_args[3],
        classes=CLASSES,
        size=(48, 32),
        resize="pad",
        color="bgr",
        mean=(-0.1, 0.4, 0.5),
        std=0.25,
    )
    for path in result.to_label:
        class_directory = workspace / "shots" / CLASSES[int(path.stem) // 2]
        class_directory.mkdir(parents=True, exist_ok=True)
        path.rename(class_directory / path.name)
    options = ["--method", "lccs", "--trust-class-order", "--device", "cpu"]
    fit_result = run_cli_json(*get_fit_command(workspace), *options, "--out", tmp_path / "adapted")
    preprocessing = fit_result["preprocessing"]
    assert [preprocessing[key] for key in ("width", "height", "resize")] == [48, 32, "pad"]
    assert fit_result["normalization"] == {
        "color": "bgr",
        "mean": [-0.1, 0.4, 0.5],
        "std": [0.25] * 3,
    }
    assert fit_result["labels"] == list(CLASSES)


def test_later_runs_update_suggested_model_options(custom_model_args, exported_bundle, tmp_path):
    source = write_images(tmp_path / "frames", generate_labeled_images(1)[0])
    workspace = tmp_path / "out"
    command = ["collect", source, "--out", workspace, "--teacher", "none"]
    model_arguments = [*map(str, custom_model_args[:4]), "--classes", ",".join(CLASSES)]

    def get_model_arguments():
        return get_fit_command(workspace)[3:]

    run_cli_json(*command, *model_arguments, "--size", 32)
    run_cli_json(*command)
    assert get_model_arguments() == [*model_arguments, "--size", "32"]
    run_cli_json(*command, "--size", 48, "--resize", "pad")
    assert get_model_arguments() == [*model_arguments, "--size", "48", "--resize", "pad"]
    run_cli_json(*command, "--model", exported_bundle)
    assert get_model_arguments() == ["--model", str(exported_bundle)]


def test_keyboard_interrupt_selects_among_sampled_frames(tmp_path, monkeypatch):
    compute_thumbnail = frame_sampler.compute_frame_thumbnail
    call_counter = itertools.count()

    def interrupt_after_20_frames(pixels):
        if next(call_counter) == 20:
            raise KeyboardInterrupt
        return compute_thumbnail(pixels)

    monkeypatch.setattr(frame_sampler, "compute_frame_thumbnail", interrupt_after_20_frames)
    source = write_images(tmp_path / "frames", generate_images(0, 50))
    result = run_collect(source, tmp_path / "out", count=5)
    assert (result.interrupted, len(result.to_label), result.unlabelled) == (True, 5, 15)


@pytest.mark.skipif(not MEDIAMTX, reason="needs mediamtx on the PATH")
def test_collect_reads_camera_for_duration(tmp_path):
    with RtspCamera(tmp_path, generate_images(0, 1, size=128)[0]) as camera:
        result = run_collect(camera.url, tmp_path / "out", count=3, duration=2)
    assert len(result.to_label) == 3
    assert re.fullmatch(r"\d{4}-\d\d-\d\d_\d\dh\d\dm[\d.]+s\.jpg", result.to_label[0].name)
    assert PASSWORD not in str(result) + str(read_directory_contents(tmp_path / "out"))


def test_invalid_arguments_are_named_and_write_nothing(tmp_path):
    source = write_images(tmp_path / "frames", generate_images(0, 2))
    command = ["collect", "--teacher", "none", "--out", tmp_path / "out"]
    assert "absent.mp4" in run_cli_expecting_error(*command, tmp_path / "absent.mp4")
    assert "such as 90" in run_cli_expecting_error(*command, source, "--duration", "soon")
    assert "is a directory" in run_cli_expecting_error(*command, source, "--duration", 5)
    assert "--start applies to a video" in run_cli_expecting_error(*command, source, "--start", 5)
    assert "--start must be" in run_cli_expecting_error(*command, source, "--start", "5 weeks")
    video = write_video(source / "day.mp4", generate_images(0, 20))
    assert "read up to 2 s" in run_cli_expecting_error(*command, video, "--start", "1m")
    assert "--count" in run_cli_expecting_error(*command, source, "--count", 0)
    assert "is inside" in run_cli_expecting_error(*command, tmp_path)
    assert "no to-label" in run_cli_expecting_error("label", source)
    with pytest.raises(EdgeAdaptError, match=r"^duration must be"):
        run_collect(source, tmp_path / "out", duration="soon")
    assert list_file_names(tmp_path) == ["frames"]


def test_collect_rejects_weights_for_bundle(exported_bundle, custom_model_args, tmp_path):
    source = write_images(tmp_path / "frames", generate_labeled_images(1)[0])
    with pytest.raises(EdgeAdaptError, match="weights"):
        run_collect(source, tmp_path / "out", model=exported_bundle, weights=custom_model_args[3])
    assert not (tmp_path / "out").exists()


def test_suggested_fit_command_preserves_class_names(custom_model_args, tmp_path):
    source = write_images(tmp_path / "frames", generate_labeled_images(1)[0])
    classes = ["bolt, long", '2" nut', "washer"]
    _, model, _, weights = custom_model_args[:4]
    run_collect(source, tmp_path / "out", model=model, weights=weights, classes=classes, size=32)
    command = get_fit_command(tmp_path / "out")
    assert read_class_names(command[command.index("--classes") + 1]) == classes


def test_collect_serves_bundle_in_home_directory(bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(bundle.parent))
    source = write_images(tmp_path / "frames", generate_labeled_images(1)[0])
    monkeypatch.delattr(embeddings, "load_source_model")  # A bundle must run in the runtime.
    run_collect(source, tmp_path / "out", model=f"~/{bundle.name}")
    assert get_fit_command(tmp_path / "out")[3:] == ["--model", str(bundle)]
