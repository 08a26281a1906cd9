"""Run the tutorial's path on the room video, and count its errors on unseen people."""

import argparse
import csv
import re
import tempfile
from collections import Counter
from pathlib import Path

import cv2

import edgeadapt
from edgeadapt_runtime import Classifier
from shared_data import DATA_DIRECTORY

ROOM_DIRECTORY = DATA_DIRECTORY / "cameras" / "room"
VIDEO_PATH = ROOM_DIRECTORY / "room.mp4"
COLLECTED_SECONDS = 58
FIRST_TEST_FRAME = 730


def read_frame_labels() -> dict[int, str]:
    """Return the label of each frame index that has one."""
    with (ROOM_DIRECTORY / "labels.csv").open() as file:
        return {
            index: row["label"]
            for row in csv.DictReader(file)
            for index in range(int(row["first_frame"]), int(row["last_frame"]) + 1)
        }


def label_collected_frames(workspace: Path, labels: dict[int, str]) -> None:
    """Move each selected frame to its class, as a user would on the labelling page."""
    frame_rate = cv2.VideoCapture(str(VIDEO_PATH)).get(cv2.CAP_PROP_FPS)
    for path in (workspace / "to-label").glob("*.jpg"):
        minutes, seconds = re.findall(r"(\d\d)m([\d.]+)s", path.stem)[0]
        if label := labels.get(round((60 * int(minutes) + float(seconds)) * frame_rate)):
            (workspace / "shots" / label).mkdir(parents=True, exist_ok=True)
            path.rename(workspace / "shots" / label / path.name)


def main() -> None:
    """Collect, label and fit; then print the errors by class."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-frames", action="store_true", help="Fit on the shots alone.")
    arguments = parser.parse_args()
    labels = read_frame_labels()
    with tempfile.TemporaryDirectory() as directory:
        workspace = Path(directory, "room")
        edgeadapt.collect(VIDEO_PATH, workspace, duration=COLLECTED_SECONDS, seed=arguments.seed)
        label_collected_frames(workspace, labels)
        frames = None if arguments.no_frames else workspace / "unlabelled"
        result = edgeadapt.fit(
            workspace / "shots",
            unlabelled=frames,
            out=Path(directory, "adapted"),
            seed=arguments.seed,
        )
        print(result.shots, result.adaptation, result.verdict and result.verdict.summary, sep="\n")
        print(f"Shots reported as mislabelled: {len(result.error_analysis.label_issues)}")
        outcomes = Counter(
            (labels[frame.index], frame.label)
            for frame in Classifier(result.bundle, backend="cpu").stream(VIDEO_PATH)
            if frame.index >= FIRST_TEST_FRAME and frame.index in labels
        )
    for (label, prediction), count in sorted(outcomes.items()):
        print(f"{label} as {prediction}: {count}")


if __name__ == "__main__":
    main()
