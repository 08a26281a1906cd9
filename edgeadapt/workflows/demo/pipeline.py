"""Run the demo: train a source model, then fit, export, evaluate and benchmark it."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgeadapt.workflows.demo.source_model import MEAN, STD, compute_accuracy, train_demo_model
from edgeadapt.workflows.demo.synthetic_data import (
    CLASS_NAMES,
    IMAGE_SIZE,
    generate_dataset,
    write_dataset,
)
from edgeadapt.workflows.evaluate import evaluate
from edgeadapt.workflows.fit import fit
from edgeadapt_exporters.pipeline import export
from edgeadapt_exporters.utils.temporary_directory import create_temporary_directory
from edgeadapt_runtime.backends.registry import BACKENDS
from edgeadapt_runtime.errors import EdgeAdaptError, format_option
from edgeadapt_runtime.tools.benchmark import bench

_TRAINING_IMAGES_PER_CLASS = 300
_SHOTS_PER_CLASS = 5
_TEST_IMAGES_PER_CLASS = 100


@dataclass(frozen=True)
class DemoResult:
    """The result of `run_demo`.

    Attributes:
        lab_accuracy: The source model's accuracy in the source domain.
        accuracy_before: The source model's accuracy in the target domain.
        accuracy_after: The exported model's accuracy in the target domain.
        shots: Number of support images.
        count: Number of test images in each domain.
        adapt_seconds: Duration of the adaptation.
        device: Description of the device that ran the adaptation.
        latency_ms: Median time from a 1080p frame to a label.
        backend: The inference backend that the runtime selected.
        precision: The precision that the runtime selected.
        out: The directory with the images and the bundle, or None if they were deleted.
    """

    lab_accuracy: float
    accuracy_before: float
    accuracy_after: float
    shots: int
    count: int
    adapt_seconds: float
    device: str
    latency_ms: float
    backend: str
    precision: str
    out: Path | None


def run_demo(out: Path | None = None, seed: int = 0) -> DemoResult:
    """Train, fit, export and evaluate on generated images, with a GPU and TensorRT if available.

    Args:
        out: A new or empty directory for the images and the bundle. None uses a temporary one.
        seed: Seeds the images, the source model and the adaptation.

    Returns:
        The accuracies and timings.
    """
    if out is not None and out.exists() and any(out.iterdir()):
        raise EdgeAdaptError(f"{out} is not empty. Set {format_option('out')} to a new directory.")
    rng = np.random.default_rng(seed)
    training_set = generate_dataset(_TRAINING_IMAGES_PER_CLASS, rng, target_domain=False)
    test_set = generate_dataset(_TEST_IMAGES_PER_CLASS, rng, target_domain=True)
    support_set = generate_dataset(_SHOTS_PER_CLASS, rng, target_domain=True)
    source_test_set = generate_dataset(_TEST_IMAGES_PER_CLASS, rng, target_domain=False)
    model = train_demo_model(*training_set, seed)
    with contextlib.nullcontext(out) if out else create_temporary_directory() as directory:
        fitted = fit(
            write_dataset(directory / "shots", *support_set),
            model,
            classes=CLASS_NAMES,
            trust_class_order=True,
            out=directory / "adapted",
            size=IMAGE_SIZE,
            color="rgb",
            mean=MEAN,
            std=STD,
            seed=seed,
        )
        exported = export(fitted.bundle, trt=BACKENDS["tensorrt"].get_unavailable_reason() is None)
        evaluation = evaluate(fitted.bundle, data=write_dataset(directory / "test", *test_set))
        benchmark = bench(
            fitted.bundle, backend=exported.backend, precision=exported.selected_precision
        )
    return DemoResult(
        lab_accuracy=compute_accuracy(model, *source_test_set),
        accuracy_before=compute_accuracy(model, *test_set),
        accuracy_after=evaluation.accuracy,
        shots=sum(fitted.shots.values()),
        count=evaluation.count,
        adapt_seconds=fitted.adapt_seconds,
        device=fitted.device,
        latency_ms=benchmark.variants[0].total_ms.p50,
        backend=exported.backend,
        precision=exported.selected_precision,
        out=out,
    )
