"""Measure frame-to-label latency and accuracy on each usable GPU backend and precision.

ResNet-18 is adapted to PACS sketch, and classifies a 1080p BGR frame. Each backend and precision is
interleaved with a plain script that runs the source network on the same engine, with float
preprocessing on the host. The script has no int8 model, so int8 is compared with its fp16 model on
a GPU and with its fp32 model on the CPU. Neither OpenVINO nor NNCF is imported.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from scipy.special import softmax

import edgeadapt
from edgeadapt_runtime import BackendError, Classifier
from edgeadapt_runtime.backends.registry import BACKENDS
from edgeadapt_runtime.backends.selection import list_candidates
from edgeadapt_runtime.utils import hardware
from gpu_baselines import TensorRtBaseline, convert_baseline_to_fp16, create_onnxruntime_baseline
from measurement import measure_median_latencies
from onnx_baseline import (
    INTERPOLATIONS,
    InferenceFunction,
    export_baseline_model,
    load_full_hd_frame,
    predict_class,
    preprocess_frame,
)
from shared_data import get_domain_paths, sample_support_set
from timm_reference import load_timm_model

DOMAIN_PATHS = get_domain_paths("sketch")
GPU_BACKENDS = ("gpu", "tensorrt")
ENGINE_NAMES = {"cpu": "ONNX Runtime CPU", "gpu": "ONNX Runtime CUDA", "tensorrt": "TensorRT"}
PROVIDERS = {"cpu": "CPUExecutionProvider", "gpu": "CUDAExecutionProvider"}
# The maximum difference between a script's probabilities and those of fp32 on the CPU.
BASELINE_TOLERANCE = 0.05


def create_bundle(work_directory: Path, include_gpu_variants: bool) -> Path:
    """Adapt the source model with LCCS on 5 shots per class, export it, and return the bundle."""
    support_directory = sample_support_set(DOMAIN_PATHS.train, 5, 0, work_directory / "shots")
    bundle = work_directory / "adapted"
    edgeadapt.fit(support_directory, DOMAIN_PATHS.model, out=bundle, method="lccs")
    edgeadapt.export(bundle, trt=include_gpu_variants)
    return bundle


def load_classifiers(bundle: Path, backend: str, resources: ExitStack) -> list[Classifier]:
    """Load each precision that `backend` can run, and print why any other is skipped."""
    classifiers = []
    for candidate in list_candidates(bundle, backend, "auto"):
        try:
            classifier = Classifier(
                bundle, color="bgr", backend=backend, precision=candidate.precision
            )
        except BackendError as error:
            print(f"Skipping {candidate}: {error}", flush=True)
        else:
            classifiers.append(resources.enter_context(classifier))
    return classifiers


def create_baseline(
    model: onnx.ModelProto, backend: str, precision: str, frame: np.ndarray, resources: ExitStack
) -> InferenceFunction:
    """Load the fp32 `model` in `precision` on the engine of `backend`, and verify it on `frame`.

    Raises:
        RuntimeError: Its probabilities differ from the CPU's by more than BASELINE_TOLERANCE.
    """
    inputs = preprocess_frame(frame)
    expected_logits = create_onnxruntime_baseline(model, PROVIDERS["cpu"])(inputs)
    if precision == "fp16":
        model = convert_baseline_to_fp16(model)
    infer: InferenceFunction
    if backend == "tensorrt":
        infer = TensorRtBaseline(model, resources).infer
    else:
        infer = create_onnxruntime_baseline(model, PROVIDERS[backend])
    max_difference = np.abs(softmax(infer(inputs)) - softmax(expected_logits)).max()
    if not max_difference <= BASELINE_TOLERANCE:  # Also true for NaN.
        raise RuntimeError(
            f"The {ENGINE_NAMES[backend]} {precision} script differs from the CPU by "
            f"{max_difference:.3g}, which exceeds the tolerance {BASELINE_TOLERANCE}."
        )
    return infer


def get_baseline_precision(classifier: Classifier) -> str:
    """Return the precision of the script with which `classifier` is compared."""
    return "fp32" if classifier.backend == "cpu" or classifier.precision == "fp32" else "fp16"


def measure_backend(
    bundle: Path, backend: str, baseline_model: onnx.ModelProto, round_count: int
) -> list[str]:
    """Print the latencies of `backend` and of its scripts, and return the precisions that ran."""
    frame = load_full_hd_frame(DOMAIN_PATHS.train)
    with ExitStack() as resources:
        classifiers = load_classifiers(bundle, backend, resources)
        functions: dict[str, Callable[[], object]] = {
            classifier.precision: partial(classifier.predict, frame) for classifier in classifiers
        }
        script_names: dict[str, list[str]] = {}
        for precision in dict.fromkeys(map(get_baseline_precision, classifiers)):
            infer = create_baseline(baseline_model, backend, precision, frame, resources)
            scripts = {
                f"{ENGINE_NAMES[backend]} {precision}, OpenCV {name}": partial(
                    predict_class, infer, frame, interpolation
                )
                for name, interpolation in INTERPOLATIONS.items()
            }
            script_names[precision] = list(scripts)
            functions |= scripts
        latencies_ms = measure_median_latencies(functions, round_count)
        for classifier in classifiers:
            edgeadapt_ms = latencies_ms[classifier.precision]
            title = (
                f"edgeadapt, {backend} {classifier.precision}, {classifier.preprocessing.width} px"
            )
            print(f"  {title:52} {edgeadapt_ms:7.2f} ms")
            for name in script_names[get_baseline_precision(classifier)]:
                ratio = latencies_ms[name] / edgeadapt_ms
                print(f"    {name:50} {latencies_ms[name]:7.2f} ms   {ratio:.2f}x edgeadapt")
        return [classifier.precision for classifier in classifiers]


def print_accuracies(bundle: Path, configurations: list[tuple[str, str]]) -> None:
    """Print the test accuracy of each (backend, precision) pair, beside fp32's on the CPU."""
    evaluate = partial(edgeadapt.evaluate, bundle, data=DOMAIN_PATHS.test)
    reference = evaluate(backend="cpu", precision="fp32")
    print(f"accuracy on {reference.count} test images:")
    print(f"  {'cpu fp32':16} {reference.accuracy:.1%}")
    for backend, precision in configurations:
        name = f"{backend} {precision}"
        if name != "cpu fp32":
            accuracy = evaluate(backend=backend, precision=precision).accuracy
            difference = 100 * (accuracy - reference.accuracy)
            print(f"  {name:16} {accuracy:.1%}, {difference:+.1f} points from cpu fp32", flush=True)


def main() -> None:
    """Measure the requested backends, and exit with an error if none is usable."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--backend",
        nargs="+",
        choices=list(ENGINE_NAMES),
        default=GPU_BACKENDS,
        help="Default: gpu tensorrt. cpu needs no GPU.",
    )
    parser.add_argument("--bundle", type=Path, help="An exported 224 px bundle of pacs-sketch.")
    parser.add_argument("--rounds", type=int, default=8, help="Number of interleaved rounds.")
    arguments = parser.parse_args()
    # `export` times every installed backend. This makes OpenVINO count as not installed.
    sys.modules["openvino"] = None  # type: ignore[assignment]

    backends = []
    for backend in arguments.backend:
        if reason := BACKENDS[backend].get_unavailable_reason():
            print(f"Skipping {backend}: {reason}.", flush=True)
        else:
            backends.append(backend)
    if not backends:
        sys.exit("No requested backend is available. Without a GPU, use --backend cpu.")
    print("GPU:", hardware.get_gpu_description() or "none")
    with tempfile.TemporaryDirectory() as work_directory:
        uses_gpu = any(backend in GPU_BACKENDS for backend in backends)
        bundle = arguments.bundle or create_bundle(Path(work_directory), uses_gpu)
        baseline_model = export_baseline_model(load_timm_model(DOMAIN_PATHS.model))
        print("ResNet-18, 1080p BGR frame to label:", flush=True)
        configurations = [
            (backend, precision)
            for backend in backends
            for precision in measure_backend(bundle, backend, baseline_model, arguments.rounds)
        ]
        if not configurations:
            sys.exit("No requested backend can load the bundle.")
        print_accuracies(bundle, configurations)


if __name__ == "__main__":
    main()
