"""Measure frame-to-label latency and start-up time, against hand-written CPU deployments."""

import argparse
import random
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

import edgeadapt
from cpu_baselines import create_baseline_engines, create_cpu_baselines
from edgeadapt_runtime import BackendError, Classifier, Regions
from edgeadapt_runtime.backends.selection import list_candidates
from edgeadapt_runtime.bundle.schema import MODEL_FILES
from edgeadapt_runtime.image.discovery import iter_images
from edgeadapt_runtime.tools.frame_latency import create_candidate_classifier
from measurement import ResourceUsage, measure_command, measure_median_latencies
from onnx_baseline import InferenceFunction, load_full_hd_frame, predict_class, read_bgr_image
from shared_data import DATA_DIRECTORY, get_domain_paths, sample_support_set

STARTUP_RUN_COUNT = 9
BASELINE_STARTUP_SCRIPT = """
import sys, cv2, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
frame = cv2.resize(numpy.ones((1080, 1920, 3), "uint8"), (224, 224))
session.run(None, {"image": cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)[None]})
"""
EDGEADAPT_STARTUP_SCRIPT = """
import sys, numpy
from edgeadapt_runtime import Classifier
Classifier(sys.argv[1], color="bgr", backend=sys.argv[2]).predict(numpy.ones((1080, 1920, 3), "u1"))
"""


class Case(NamedTuple):
    """One deployment to measure.

    Attributes:
        model: The source model: a directory in timm's format, or a timm name.
        images: The camera's images, one subdirectory per class.
        size: The input size to fit. The baselines always have the source's, 224.
        region_count: The number of regions in a frame, or 0 to classify the whole frame.
    """

    model: Path | str
    images: Path
    size: int = 224
    region_count: int = 0


def print_latencies(latencies_ms: dict[str, float]) -> None:
    """Print each latency with its ratio to the one named "edgeadapt"."""
    for name, latency_ms in latencies_ms.items():
        ratio = latency_ms / latencies_ms["edgeadapt"]
        print(f"  {name:48} {latency_ms:7.2f} ms   {ratio:.2f}x edgeadapt", flush=True)


def create_bundle(case: Case, work_directory: Path) -> Path:
    """Adapt and export the case's model, unless `work_directory` has the bundle already."""
    bundle = work_directory / f"{Path(case.model).name}-{case.size}"
    if not bundle.exists():
        support_directory = sample_support_set(case.images, 5, 0, work_directory / "shots")
        edgeadapt.fit(support_directory, case.model, out=bundle, method="lccs", size=case.size)
        edgeadapt.export(bundle)
    return bundle


def load_classifiers(bundle: Path) -> dict[str, Classifier]:
    """Load the default backend and variant as "edgeadapt", and then each one by name."""
    classifier = Classifier(bundle, color="bgr")
    print(f"{bundle.name}: serving {classifier.precision} on {classifier.backend}")
    classifiers = {"edgeadapt": classifier}
    for candidate in list_candidates(bundle, "auto", "auto"):
        try:
            classifiers[f"edgeadapt, {candidate}"] = create_candidate_classifier(
                bundle, candidate, allow_build=False
            )
        except BackendError as error:
            print(f"  {error}")
    return classifiers


def measure_full_frame(bundle: Path, case: Case, work_directory: Path) -> None:
    """Print the time from a 1080p frame to its label."""
    frame = load_full_hd_frame(case.images)
    functions: dict[str, Callable[[], object]] = {
        name: partial(classifier.predict, frame)
        for name, classifier in load_classifiers(bundle).items()
    }
    functions |= create_cpu_baselines(case.model, case.images, frame, work_directory)
    print_latencies(measure_median_latencies(functions, round_count=5, runs_per_round=21))


def create_car_park_frame(image_directory: Path, region_count: int) -> tuple[np.ndarray, Regions]:
    """Paste images at their own size into a 1080p BGR frame. Return it, and their boxes."""
    frame = np.zeros((1080, 1920, 3), np.uint8)
    rng = random.Random(0)
    boxes = {}
    for index, path in enumerate(rng.choices(list(iter_images(image_directory)), k=region_count)):
        image = read_bgr_image(path)[:1080, :1920]
        height, width = image.shape[:2]
        x, y = rng.randint(0, 1920 - width), rng.randint(0, 1080 - height)
        frame[y : y + height, x : x + width] = image
        boxes[str(index)] = (x, y, width, height)
    return frame, Regions(1920, 1080, boxes)


def measure_regions(bundle: Path, case: Case, work_directory: Path) -> None:
    """Print the time from a 1080p frame to the labels of all its regions."""
    frame, regions = create_car_park_frame(case.images, case.region_count)
    crops = [frame[y : y + height, x : x + width] for x, y, width, height in regions.boxes.values()]
    classifiers = load_classifiers(bundle)
    classifier = classifiers["edgeadapt"]
    batch = np.stack([classifier.preprocess(crop) for crop in crops])

    def predict_with_monitors() -> list[bool | None]:
        return [result.unfamiliar for result in classifier.predict_regions(frame, regions).values()]

    def predict_by_hand(infer: InferenceFunction) -> list[int]:
        return [predict_class(infer, crop, cv2.INTER_LINEAR) for crop in crops]

    functions: dict[str, Callable[[], object]] = {
        name: partial(item.predict_regions, frame, regions) for name, item in classifiers.items()
    }
    functions["edgeadapt, reading unfamiliar too"] = predict_with_monitors
    functions["edgeadapt's network alone"] = partial(classifier._model.engine.infer, batch)
    for name, infer in create_baseline_engines(case.model, case.images, work_directory).items():
        functions[f"{name}, a crop at a time"] = partial(predict_by_hand, infer)
    print(f"  {case.region_count} regions from {case.images}:")
    print_latencies(measure_median_latencies(functions, round_count=4, runs_per_round=4))


def measure_startup(bundle: Path) -> None:
    """Print the time and peak memory from launching Python to the first prediction."""
    model_path = bundle / MODEL_FILES[Classifier(bundle).precision]
    script_arguments = {
        "edgeadapt": (EDGEADAPT_STARTUP_SCRIPT, bundle, "auto"),
        "edgeadapt, cpu": (EDGEADAPT_STARTUP_SCRIPT, bundle, "cpu"),
        "plain ONNX Runtime script": (BASELINE_STARTUP_SCRIPT, model_path),
    }
    usages: dict[str, list[ResourceUsage]] = {name: [] for name in script_arguments}
    for _ in range(STARTUP_RUN_COUNT):
        for name, arguments in script_arguments.items():
            usages[name].append(measure_command(sys.executable, "-c", *arguments))
    latencies_ms = {}
    peak_megabytes = {}
    for name, runs in usages.items():
        latencies_ms[name] = 1000 * statistics.median(run.seconds for run in runs)
        peak_megabytes[name] = round(max(run.peak_megabytes for run in runs))
    print(f"{bundle.name}, launch to first prediction:")
    print_latencies(latencies_ms)
    print("  peak MB:", peak_megabytes)


def list_default_cases() -> list[Case]:
    """Return three networks at their own input size, and two car parks at 64 pixels."""
    photo = get_domain_paths("photo")
    parking = get_domain_paths("parking")
    return [
        Case(photo.model, photo.train),
        Case("resnet50.a1_in1k", photo.train),
        Case(parking.model, parking.train),
        Case(parking.model, DATA_DIRECTORY / "cameras/pklot-pucpr/train", 64, region_count=100),
        Case(parking.model, parking.train, 64, region_count=40),
    ]


def measure_bundle(bundle: Path, case: Case, work_directory: Path) -> None:
    """Print the latency on whole frames, or on regions if the case has any."""
    measure = measure_regions if case.region_count else measure_full_frame
    measure(bundle, case, work_directory)


def main() -> None:
    """Measure the default cases, or one bundle."""
    parking = get_domain_paths("parking")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bundle", type=Path, help="measure only this exported bundle")
    parser.add_argument("--model", default=str(parking.model), help="its source: a timm model")
    parser.add_argument("--images", type=Path, default=parking.train, help="its camera's images")
    parser.add_argument("--regions", type=int, default=0, help="classify this many regions")
    parser.add_argument("--work-directory", type=Path, help="keep and reuse the models here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = arguments.work_directory or Path(temporary_directory)
        work_directory.mkdir(parents=True, exist_ok=True)
        if arguments.bundle:
            model = Path(arguments.model) if Path(arguments.model).is_dir() else arguments.model
            case = Case(model, arguments.images, region_count=arguments.regions)
            measure_bundle(arguments.bundle, case, work_directory)
            return
        cases = list_default_cases()
        for case in cases:
            measure_bundle(create_bundle(case, work_directory), case, work_directory)
        measure_startup(create_bundle(cases[0], work_directory))


if __name__ == "__main__":
    main()
