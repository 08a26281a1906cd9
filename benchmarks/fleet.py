"""Compare `fleet` with a warm Python loop over `fit` and `export`, and time an up-to-date fleet."""

import argparse
import os
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import edgeadapt
from edgeadapt.config import ExportOptions, FitOptions
from edgeadapt.workflows.fleet.cameras import Camera
from edgeadapt.workflows.fleet.job_config import create_job_config
from edgeadapt.workflows.fleet.results import CameraResult
from edgeadapt_runtime import Classifier
from edgeadapt_runtime.image.discovery import iter_images
from measurement import EDGEADAPT_EXECUTABLE, ResourceUsage, measure_command
from shared_data import PACS_DOMAINS, get_domain_paths, sample_support_set

MODEL_DIRECTORY = get_domain_paths("sketch").model
TEST_DIRECTORY = get_domain_paths("sketch").test
UNCHANGED_CAMERA_COUNT = 300


def predict_labels(bundle: Path) -> np.ndarray:
    """Return the fp32 model's label for every ninth test image."""
    classifier = Classifier(bundle, backend="cpu", precision="fp32")
    results = classifier.predict_batch(list(iter_images(TEST_DIRECTORY))[::9])
    return np.array([result.label for result in results])


def measure_fleet_command(root: Path, output_directory: Path, size: int) -> ResourceUsage:
    """Run the `fleet` command with LCCS on the cameras in `root`."""
    options = ["--model", MODEL_DIRECTORY, "--out", output_directory, "--method", "lccs"]
    return measure_command(EDGEADAPT_EXECUTABLE, "fleet", root, *options, "--size", size)


def compare_with_loop(root: Path, output_directory: Path, camera_count: int, size: int) -> None:
    """Create cameras in `root`, adapt them both ways, and print the times and label agreement."""
    camera_names = [f"camera-{index}" for index in range(camera_count)]
    for index, name in enumerate(camera_names):
        train_directory = get_domain_paths(PACS_DOMAINS[index % len(PACS_DOMAINS)]).train
        sample_support_set(train_directory, 5, index, root / name / "shots")

    def fit_and_export(name: str, bundle: Path, **options: Any) -> None:
        support_directory = root / name / "shots"
        edgeadapt.fit(
            support_directory, MODEL_DIRECTORY, out=bundle, method="lccs", size=size, **options
        )
        edgeadapt.export(bundle)

    fit_and_export(camera_names[0], output_directory.with_name("warmup"), epochs=0)
    loop_directory = output_directory.with_name("loop")
    start_time = time.perf_counter()
    for name in camera_names:
        fit_and_export(name, loop_directory / name)
    loop_seconds = time.perf_counter() - start_time
    fleet_seconds = measure_fleet_command(root, output_directory, size).seconds
    print(
        f"{camera_count} cameras: {fleet_seconds:.0f} s, "
        f"{fleet_seconds / loop_seconds:.2f}x the loop's {loop_seconds:.0f} s"
    )
    is_equal = [
        predict_labels(output_directory / name) == predict_labels(loop_directory / name)
        for name in camera_names[:4]
    ]
    print(f"the same label on {np.mean(is_equal):.1%} of {np.size(is_equal)} images")


def measure_unchanged_fleet(root: Path, output_directory: Path, size: int) -> None:
    """Replicate the first camera with its bundle and record, and time a run that adapts nothing."""
    fit_options = FitOptions(model=MODEL_DIRECTORY, method="lccs", size=size)
    config_key = create_job_config(fit_options, ExportOptions()).key
    first_camera = Camera(root / "camera-0", output_directory, config_key, use_unlabeled=False)
    if first_camera.read_previous_result() is None:
        raise RuntimeError(
            f"The record of {first_camera.name} does not match config_key {config_key}, "
            "so fleet would adapt every replicated camera."
        )
    for index in range(len(list(root.iterdir())), UNCHANGED_CAMERA_COUNT):
        name = f"camera-{index}"
        shutil.copytree(first_camera.directory, root / name)
        shutil.copytree(
            first_camera.bundle_directory, output_directory / name, copy_function=os.link
        )
        camera = Camera(root / name, output_directory, config_key, use_unlabeled=False)
        camera.write_record(CameraResult(name, "done"))
    usage = measure_fleet_command(root, output_directory, size)
    print(f"{UNCHANGED_CAMERA_COUNT} unchanged cameras: {usage}")


def main() -> None:
    """Run both measurements."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cameras", type=int, default=20, help="Number of cameras to adapt.")
    parser.add_argument("--size", type=int, default=224, help="The input size in pixels.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work_directory:
        root = Path(work_directory, "site")
        output_directory = Path(work_directory, "out")
        compare_with_loop(root, output_directory, arguments.cameras, arguments.size)
        measure_unchanged_fleet(root, output_directory, arguments.size)


if __name__ == "__main__":
    main()
