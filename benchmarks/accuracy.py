"""Compare `fit` with the source, a linear probe and fine-tuning, on the cameras and on PACS.

Each run is appended to a results file and is not repeated, so the table can be built incrementally.
"""

import argparse
import itertools
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

import edgeadapt
from accuracy_baselines import BASELINE_METHODS, run_baseline
from accuracy_summary import RunRecord, print_summary
from adaptation_tasks import TASK_NAME_HELP, AdaptationTask, create_task, write_unlabeled_pool
from edgeadapt.data.image_folder import scan_image_folder
from edgeadapt_runtime import Classifier
from onnx_baseline import export_baseline_model
from shared_data import CAMERA_MODELS, PACS_DOMAINS
from timm_reference import get_class_names, load_timm_model

# Balanced accuracy is over the classes with at least this many test images.
MIN_TEST_IMAGES = 8
# The options of `fit`, and the kind of unlabelled frames. "onnx" passes the source as an ONNX file.
FIT_METHODS: dict[str, tuple[dict[str, Any], str | None]] = {
    "lccs": ({"method": "lccs"}, None),
    "auto": ({}, None),
    "onnx": ({}, None),
    "student": ({"student": "auto"}, None),
    "frames": ({}, "frames"),
    "frames-224": ({"size": 224}, "frames"),
    "lopsided": ({}, "lopsided"),
    "unrelated": ({}, "unrelated"),
    "student-frames": ({"student": "auto"}, "frames"),
}


def export_source_model(model_directory: Path, output_path: Path) -> Path:
    """Write a typical user's ONNX file: BatchNorm folded, batch size 1, class names as metadata."""
    model = load_timm_model(model_directory)
    onnx_model = export_baseline_model(model)
    onnx.helper.set_model_props(onnx_model, {"names": json.dumps(get_class_names(model))})
    onnx.save(onnx_model, output_path)
    return output_path


def run_edgeadapt(task: AdaptationTask, method: str, seed: int, work_directory: Path) -> RunRecord:
    """Run `fit`, and evaluate its bundle in the runtime."""
    options, pool_kind = FIT_METHODS[method]
    model = task.model_directory
    if method == "onnx" and model is not None:
        model = export_source_model(model, work_directory / "model.onnx")
    frames = pool_kind and write_unlabeled_pool(task, pool_kind, seed, work_directory / "frames")
    start_time = time.process_time()
    result = edgeadapt.fit(
        task.support_directory,
        model,
        out=work_directory / "adapted",
        unlabelled=frames,
        seed=seed,
        **options,
    )
    cpu_seconds = time.process_time() - start_time
    scores = []
    targets = []
    with Classifier(result.bundle, backend="cpu", threads=torch.get_num_threads()) as classifier:
        for class_name, paths in scan_image_folder(task.test_directory).items():
            scores += [classifier.predict(path).scores for path in paths]
            targets += [classifier.labels.index(class_name)] * len(paths)
    return {
        "cpu_seconds": cpu_seconds,
        "verdict": result.verdict and result.verdict.to_json(),
        "size": result.preprocessing.width,
        "adaptation": result.adaptation.to_json(),
        **compute_metrics(np.stack(scores), np.array(targets)),
    }


def compute_metrics(scores: np.ndarray, targets: np.ndarray) -> RunRecord:
    """Return the metrics of probabilities `scores`, shape (N, C), for `targets`, shape (N,)."""
    is_correct = scores.argmax(1) == targets
    classes = np.flatnonzero(np.bincount(targets) >= MIN_TEST_IMAGES)
    return {
        "accuracy": is_correct.mean(),
        "balanced": np.mean([is_correct[targets == target].mean() for target in classes]),
        "right": is_correct.astype(int).tolist(),
        "confidence": scores.max(1).round(3).tolist(),
    }


def main() -> None:
    """Run each combination that the results file lacks, then summarize the whole file."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="The results file, in JSON Lines format.")
    parser.add_argument(
        "--tasks", nargs="*", default=[*CAMERA_MODELS, *PACS_DOMAINS], help=TASK_NAME_HELP
    )
    parser.add_argument(
        "--methods",
        nargs="*",
        choices=[*BASELINE_METHODS, *FIT_METHODS],
        default=[*BASELINE_METHODS, "auto", "frames", "student-frames"],
    )
    parser.add_argument("--shots", nargs="*", type=int, default=[5], help="Shots per class.")
    parser.add_argument("--draws", nargs="*", type=int, default=[0, 1], help="Random seeds.")
    arguments = parser.parse_args()
    arguments.results.touch()

    def read_runs() -> list[RunRecord]:
        return [json.loads(line) for line in arguments.results.read_text().splitlines()]

    for task_name, shots_per_class, seed, method in itertools.product(
        arguments.tasks, arguments.shots, arguments.draws, arguments.methods
    ):
        settings = {"shots": shots_per_class, "draw": seed, "task": task_name, "method": method}
        if any(settings.items() <= run.items() for run in read_runs()):
            continue
        with tempfile.TemporaryDirectory() as work_directory:
            task = create_task(task_name, shots_per_class, seed, Path(work_directory))
            if method == "source" and task.model_directory is None:
                continue
            if method in BASELINE_METHODS:
                start_time = time.process_time()
                scores, targets = run_baseline(task, method, seed)
                run = {"cpu_seconds": time.process_time() - start_time, "verdict": None}
                run |= compute_metrics(scores, targets)
            else:
                run = run_edgeadapt(task, method, seed, Path(work_directory))
        with arguments.results.open("a") as file:
            file.write(json.dumps(settings | run) + "\n")
        print(
            *settings.values(),
            f"{run['balanced']:.1%}, {run['cpu_seconds']:.0f} s",
            run.get("size", ""),
            flush=True,
        )
    print_summary(read_runs())


if __name__ == "__main__":
    main()
