"""Measure drift and out-of-distribution detection on the room video and the camera tasks.

Each task has one network, whose results are cached. Every draw of shots, alone and with unlabelled
frames, then gets its own reference statistics in fp32 and in int8.
"""

import argparse
import itertools
import random
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

import edgeadapt
from camera_faults import FAULTS, cover_half
from edgeadapt_exporters.bundle.samples import BundleSamples
from edgeadapt_exporters.validation.augmentation import generate_augmented_images
from edgeadapt_exporters.validation.reference_statistics import measure_reference_statistics
from edgeadapt_runtime import Classifier, Drift, DriftMonitor, Result
from edgeadapt_runtime.backends.onnxruntime_cpu import OnnxRuntimeCpuEngine
from edgeadapt_runtime.bundle.manifest import read_variants
from edgeadapt_runtime.image.decoding import read_image
from edgeadapt_runtime.image.discovery import iter_images
from room import FIRST_TEST_FRAME, read_frame_labels
from shared_data import DATA_DIRECTORY, MODELS_DIRECTORY, OFFICE_DIRECTORY

SHOTS_PER_CLASS = 5
UNLABELED_FRAME_COUNT = 150
WINDOW_SIZE = 200
SHORT_WINDOW_SIZE = 50
FAULT_FRAME_COUNT = 100
# By task: its directory, its source model, a camera of the same kind, and one of another kind.
TASKS = {
    "room": ("cameras/room", "parking-a", None, "parking/a"),
    "karoo-b02": ("cameras/karoo-b02", "karoo-source", "cameras/karoo-b03/test", "parking/a"),
    "karoo-b03": ("cameras/karoo-b03", "karoo-source", "cameras/karoo-b02/test", "parking/a"),
    "pucpr": ("cameras/pklot-pucpr", "parking-a", "cameras/pklot-ufpr04/test", "cameras/karoo-b02"),
    "ufpr04": (
        "cameras/pklot-ufpr04",
        "parking-a",
        "cameras/pklot-pucpr/test",
        "cameras/karoo-b02",
    ),
    "parking": ("parking/b", "parking-a", "parking/a", "cameras/karoo-b02"),
}


class Split(NamedTuple):
    """RGB images in the order of their capture, and their labels. An unlabelled image has ""."""

    images: list[np.ndarray]
    labels: list[str]


def read_room_splits(directory: Path) -> tuple[Split, Split]:
    """Return every third frame before the first test frame, and every frame from it on."""
    labels = read_frame_labels()
    train, test = Split([], []), Split([], [])
    capture = cv2.VideoCapture(str(directory / "room.mp4"))
    for index in range(int(capture.get(cv2.CAP_PROP_FRAME_COUNT))):
        frame = capture.read()[1]
        if index >= FIRST_TEST_FRAME or index % 3 == 0:
            split = test if index >= FIRST_TEST_FRAME else train
            split.images.append(cv2.cvtColor(frame, cv2.COLOR_BGR2RGB))
            split.labels.append(labels.get(index, ""))
    return train, test


def read_split(directory: Path) -> Split:
    """Read one subdirectory per class. File names start with the time of capture."""
    paths = sorted(iter_images(directory), key=lambda path: path.name)
    return Split(list(map(read_image, paths)), [path.parent.name for path in paths])


def sample_images(directory: Path) -> list[np.ndarray]:
    """Return random RGB images from `directory` and its subdirectories."""
    paths = random.Random(0).sample(sorted(iter_images(directory)), FAULT_FRAME_COUNT)
    return list(map(read_image, paths))


def sample_shots(train: Split, seed: int) -> list[int]:
    """Return the indices of a support set, sorted by class."""
    rng = random.Random(seed)
    return [
        index
        for name in sorted(set(train.labels) - {""})
        for index in rng.sample(
            np.flatnonzero(np.equal(train.labels, name)).tolist(), SHOTS_PER_CLASS
        )
    ]


def create_bundle(train: Split, model_name: str, directory: Path) -> Path:
    """Fit the source model on the first draw without training, and add int8."""
    for index in sample_shots(train, 0):
        class_directory = directory / "shots" / train.labels[index]
        class_directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(train.images[index]).save(class_directory / f"{index}.png")
    model = MODELS_DIRECTORY / model_name
    fit = edgeadapt.fit(directory / "shots", model, out=directory / "out", method="lccs", epochs=0)
    return edgeadapt.export(fit.bundle).bundle


def create_conditions(name: str, test: Split) -> Iterator[tuple[str, list[np.ndarray]]]:
    """Yield the name and the images of the ordinary test set and of each fault."""
    rng = np.random.default_rng(0)
    # Two runs of consecutive images, each of which is one short window.
    starts = (0, len(test.images) // 2)
    images = [test.images[start + step] for start in starts for step in range(SHORT_WINDOW_SIZE)]
    yield "ordinary", test.images
    for fault_name, (_, apply_fault) in FAULTS.items():
        yield fault_name, [apply_fault(image, rng) for image in images]
    yield "frozen", [test.images[start] for start in starts for _ in range(SHORT_WINDOW_SIZE)]
    objects = sample_images(OFFICE_DIRECTORY)
    covers = (
        cv2.resize(item, image.shape[1::-1]) for item, image in zip(objects, images, strict=True)
    )
    yield "half covered, by an object", list(map(cover_half, images, covers, itertools.repeat(rng)))
    yield "Office-31", objects
    _, _, similar_camera, other_camera = TASKS[name]
    if similar_camera:
        yield "another camera, same kind", sample_images(DATA_DIRECTORY / similar_camera)
    yield "another camera, other kind", sample_images(DATA_DIRECTORY / other_camera)


def draw_samples(
    stored: BundleSamples, train: Split, classifier: Classifier, seed: int, frame_count: int
) -> BundleSamples:
    """Return what `fit` stores for one draw of shots and `frame_count` unlabelled frames."""
    images = np.stack([classifier.preprocess(train.images[i]) for i in sample_shots(train, seed)])
    targets = np.arange(len(images)) // SHOTS_PER_CLASS
    augmented = generate_augmented_images(images, targets, seed=0)
    frames = list(map(classifier.preprocess, random.Random(seed).sample(train.images, frame_count)))
    return replace(
        stored,
        support_images=images,
        support_targets=targets,
        augmented_images=np.stack(list(itertools.islice(augmented, len(stored.augmented_images)))),
        unlabeled_images=np.stack(frames) if frames else None,
        inlier_mask=np.ones(frame_count, bool) if frames else None,
    )


def check_windows(results: list[Result], window_size: int) -> list[Drift]:
    """Return the checks of a monitor that is queried after every short window of `results`."""
    monitor = DriftMonitor(window_size)
    checks = []
    for count, result in enumerate(results, 1):
        monitor.add(result)
        if count % SHORT_WINDOW_SIZE == 0 and (drift := monitor.check()):
            checks.append(drift)
    return checks


def evaluate_results(results: dict[str, list[Result]], labels: list[str]) -> dict[str, list[bool]]:
    """Return whether a detector fired in each trial, by the row of the report."""
    outcomes: dict[str, list[bool]] = defaultdict(list)
    ordinary = results["ordinary"]
    for size in (WINDOW_SIZE, SHORT_WINDOW_SIZE):
        checks = check_windows(ordinary, size)
        outcomes[f"drift, ordinary, window of {size}"] = [drift.drifted for drift in checks]
    for name in sorted(set(labels) - {""}):
        members = [result for result, label in zip(ordinary, labels, strict=True) if label == name]
        checks = check_windows(members, SHORT_WINDOW_SIZE)
        row = "drift, idle room" if name == "empty" else "drift, ordinary, one class"
        outcomes[row] += [drift.drifted for drift in checks]
    for condition, items in results.items():
        if condition.startswith(("ordinary", "half covered", "Office", "black", "covered")):
            outcomes[f"unfamiliar, {condition}"] = [bool(item.unfamiliar) for item in items]
        if condition not in ("ordinary", "Office-31"):
            checks = check_windows(items, SHORT_WINDOW_SIZE)
            cause = FAULTS[condition][0] if condition in FAULTS else "changed"
            cause = "frozen" if condition == "frozen" else cause
            outcomes[f"drift, {condition}"] = [drift.drifted for drift in checks]
            outcomes[f"named, {condition}"] = [drift.cause == cause for drift in checks]
    return outcomes


def measure_task(
    name: str, draw_count: int, work_directory: Path
) -> dict[tuple[str, int], list[bool]]:
    """Return the fp32 outcomes of one task, by the row and the number of unlabelled frames."""
    directory = DATA_DIRECTORY / TASKS[name][0]
    if name == "room":
        train, test = read_room_splits(directory)
    else:
        train, test = read_split(directory / "train"), read_split(directory / "test")
    bundle = create_bundle(train, TASKS[name][1], work_directory)
    variants = read_variants(bundle)
    classifiers = {
        precision: Classifier(bundle, color="rgb", backend="cpu", precision=precision)
        for precision in variants
    }
    results: dict[str, dict[str, list[Result]]] = defaultdict(dict)
    for condition, images in create_conditions(name, test):
        for precision, classifier in classifiers.items():
            results[precision][condition] = classifier.predict_batch(images)
    sessions = {precision: OnnxRuntimeCpuEngine(variants[precision].path) for precision in variants}
    stored = BundleSamples.read(bundle)
    totals: dict[tuple[str, int], list[bool]] = defaultdict(list)
    for seed, frame_count in itertools.product(range(draw_count), (0, UNLABELED_FRAME_COUNT)):
        samples = draw_samples(stored, train, classifiers["fp32"], seed, frame_count)
        outcomes = {}
        for precision, session in sessions.items():
            reference = measure_reference_statistics(session, samples)
            rebound = {
                condition: [replace(item, reference_statistics=reference) for item in items]
                for condition, items in results[precision].items()
            }
            outcomes[precision] = evaluate_results(rebound, test.labels)
        for row, trials in outcomes["fp32"].items():
            totals[row, frame_count] += trials
            if "int8" in outcomes:
                agreements = np.equal(trials, outcomes["int8"][row]).tolist()
                totals[f"same in int8, {row.partition(',')[0]}", frame_count] += agreements
    return totals


def main() -> None:
    """Print how often each detector fires, in %: with shots alone / with unlabelled frames."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--draws", type=int, default=3)
    arguments = parser.parse_args()
    columns = {}
    pooled: dict[tuple[str, int], list[bool]] = defaultdict(list)
    for name in arguments.tasks:
        with tempfile.TemporaryDirectory() as work_directory:
            columns[name] = measure_task(name, arguments.draws, Path(work_directory))
        for key, trials in columns[name].items():
            pooled[key] += trials
    columns["all"] = pooled
    print(f"{'':40}", *(f"{name:>13}" for name in columns), "trials")
    for row in sorted({row for row, _ in pooled}):
        keys = [(row, frame_count) for frame_count in (0, UNLABELED_FRAME_COUNT)]
        cells = [
            " / ".join(f"{100 * np.mean(column[key]):.1f}" if column[key] else "-" for key in keys)
            for column in columns.values()
        ]
        print(f"{row:40}", *(f"{cell:>13}" for cell in cells), len(pooled[keys[0]]))


if __name__ == "__main__":
    main()
