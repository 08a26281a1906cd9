"""The applications in examples/, run on generated videos."""

import json

import numpy as np

from edgeadapt_runtime import Regions
from runtime_fixtures import CLASSES, REPOSITORY_ROOT, generate_images, run_python
from video_fixtures import write_video


def run_example(file_name, *arguments):
    """Run an example, which must succeed, and return its output lines."""
    result = run_python((REPOSITORY_ROOT / "examples" / file_name).read_text(), *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def generate_clip(class_index):
    """Return 30 frames of one class, shape (30, 128, 128, 3)."""
    return generate_images(class_index, 30, seed=4).repeat(4, 1).repeat(4, 2)


def test_webcam_example_prints_label_changes_and_skips_blank_frames(monitored_bundle, tmp_path):
    red = generate_clip(0)
    frames = np.concatenate([red, np.zeros_like(red), generate_clip(1)])
    lines = run_example("webcam.py", monitored_bundle, write_video(tmp_path / "lamp.mp4", frames))
    assert [line.split(": ")[1] for line in lines] == CLASSES[:2]


def test_parking_example_prints_label_changes_per_region(monitored_bundle, tmp_path):
    left_frames = np.concatenate([generate_clip(0), generate_clip(1)])
    right_frames = np.concatenate([generate_clip(2), generate_clip(2)])
    video_path = write_video(tmp_path / "yard.mp4", np.concatenate([left_frames, right_frames], 2))
    regions = Regions(256, 128, {"A1": (0, 0, 128, 128), "A2": (128, 0, 128, 128)})
    regions_path = tmp_path / "spaces.json"
    regions_path.write_text(json.dumps(regions.to_json()))
    lines = run_example("parking.py", monitored_bundle, regions_path, video_path)
    assert lines == ["A1 is red lamp", "A2 is blue lamp", "A1 is green lamp"]
