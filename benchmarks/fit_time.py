"""Compare the `fit` command with the LCCS paper's procedure in time and accuracy.

Each run adapts ResNet-18 to one PACS domain with 35 support images.
"""

import argparse
import itertools
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
from huggingface_hub import constants

import edgeadapt
from adaptation_tasks import AdaptationTask, create_task, write_unlabeled_pool
from edgeadapt_exporters.bundle.layout import REPORT_JSON_FILE
from measurement import EDGEADAPT_EXECUTABLE, measure_command
from paper_lccs import adapt_with_lccs
from shared_data import PACS_DOMAINS
from timm_reference import load_labeled_images, load_timm_model

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
METHODS = ("lccs", "auto", "frames")


def measure_paper(task: AdaptationTask, seed: int) -> dict[str, float]:
    """Return the time and accuracy of the paper's procedure."""
    torch.manual_seed(seed)
    model = load_timm_model(task.model_directory).to(DEVICE)
    support_set = [item.to(DEVICE) for item in load_labeled_images(model, task.support_directory)]
    start_time = time.perf_counter()
    predict_classes = adapt_with_lccs(model, *support_set)
    seconds = time.perf_counter() - start_time
    images, targets = load_labeled_images(model, task.test_directory)
    accuracy = float((predict_classes(images.to(DEVICE)).cpu() == targets).double().mean())
    return {"seconds": seconds, "accuracy": 100 * accuracy}


def measure_fit(task: AdaptationTask, method: str, seed: int, directory: Path) -> dict[str, float]:
    """Run the whole command with an empty feature cache, and write its bundle to `directory`."""
    bundle = directory / method
    options = ["--support", task.support_directory, "--model", task.model_directory]
    if method == "lccs":
        options += ["--method", "lccs"]
    if method == "frames":
        options += ["--unlabelled", write_unlabeled_pool(task, "frames", seed, directory / "pool")]
    usage = measure_command(EDGEADAPT_EXECUTABLE, "fit", *options, "--out", bundle, "--seed", seed)
    report = json.loads((bundle / REPORT_JSON_FILE).read_text())
    return {
        "seconds": usage.seconds,
        "accuracy": 100 * edgeadapt.evaluate(bundle, data=task.test_directory).accuracy,
        "adaptation seconds": report["adapt_seconds"],
        "peak MB": usage.peak_megabytes,
        "size": report["preprocessing"]["width"],
    }


def main() -> None:
    """Print each run's measurements, then each method's mean time relative to the paper's."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--domains", nargs="*", default=PACS_DOMAINS)
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=METHODS)
    parser.add_argument("--draws", type=int, default=2, help="Support sets per domain.")
    parser.add_argument("--work-directory", type=Path, help="Keep the bundles here.")
    arguments = parser.parse_args()
    ratios: dict[str, list[float]] = {method: [] for method in arguments.methods}
    with tempfile.TemporaryDirectory() as temporary_directory:
        # The hub's cache follows XDG_CACHE_HOME too, and must stay where it is.
        os.environ.setdefault("HF_HOME", constants.HF_HOME)
        for seed, domain in itertools.product(range(arguments.draws), arguments.domains):
            directory = (arguments.work_directory or Path(temporary_directory)) / f"{domain}-{seed}"
            os.environ["XDG_CACHE_HOME"] = str(Path(temporary_directory, f"cache-{domain}-{seed}"))
            task = create_task(domain, 5, seed, directory)
            rows = {"paper": measure_paper(task, seed)}
            for method in arguments.methods:
                rows[method] = measure_fit(task, method, seed, directory)
                ratios[method].append(rows[method]["seconds"] / rows["paper"]["seconds"])
            for name, row in rows.items():
                print(domain, seed, name, {key: round(row[key], 1) for key in row}, flush=True)
    for method, values in ratios.items():
        print(f"{method}: {statistics.fmean(values):.2f}x the paper's time")


if __name__ == "__main__":
    main()
