"""Measure `fit` on a GPU.

lccs:     the LCCS stage against the paper's procedure, on 35 PACS support images with ResNet-18.
          The two alternate in one warm process.
memory:   the peak GPU memory of the default method, with and without unlabelled images.
accuracy: the balanced accuracy after adapting on the GPU, against adapting on the CPU.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import edgeadapt
from edgeadapt.config import DEFAULT_TEACHER
from measurement import format_mean_and_standard_error
from paper_lccs import adapt_with_lccs
from shared_data import (
    DATA_DIRECTORY,
    MODELS_DIRECTORY,
    DomainPaths,
    get_domain_paths,
    sample_support_set,
)
from timm_reference import load_labeled_images, load_timm_model


def measure_lccs_stage(work_directory: Path, draw_count: int) -> None:
    """Print the time of both LCCS implementations. An extra first draw is the warm-up."""
    model_directory, train_directory, _ = get_domain_paths("sketch")
    bundle = work_directory / "adapted"
    edgeadapt_seconds = []
    paper_seconds = []
    for seed in range(draw_count + 1):
        support_directory = sample_support_set(train_directory, 5, seed, work_directory / "shots")
        result = edgeadapt.fit(
            support_directory, model_directory, out=bundle, method="lccs", device="cuda"
        )
        edgeadapt_seconds.append(result.adapt_seconds)
        model = load_timm_model(model_directory).cuda()
        support_set = [tensor.cuda() for tensor in load_labeled_images(model, support_directory)]
        torch.cuda.synchronize()
        start_time = time.perf_counter()
        adapt_with_lccs(model, *support_set)
        torch.cuda.synchronize()
        paper_seconds.append(time.perf_counter() - start_time)
    print(
        f"first run, which loads the CUDA libraries: edgeadapt {edgeadapt_seconds[0]:.2f} s, "
        f"paper {paper_seconds[0]:.2f} s"
    )
    ratios = [paper_seconds[draw] / edgeadapt_seconds[draw] for draw in range(1, draw_count + 1)]
    print(
        f"LCCS stage: edgeadapt {statistics.median(edgeadapt_seconds[1:]):.3f} s, paper "
        f"{statistics.median(paper_seconds[1:]):.2f} s, ratio {statistics.median(ratios):.1f} "
        f"({min(ratios):.1f} to {max(ratios):.1f})"
    )


def measure_peak_memory(work_directory: Path, teacher: str) -> None:
    """Print the peak GPU memory of `fit`. No other process may be using the GPU."""
    model_directory, train_directory, _ = get_domain_paths("sketch")
    support_directory = sample_support_set(train_directory, 5, 0, work_directory / "shots")
    bundle = work_directory / "adapted"
    options_by_name: dict[str, dict[str, Any]] = {
        "support set only": {},
        "with unlabelled images": {"unlabelled": train_directory, "teacher": teacher},
    }
    for name, options in options_by_name.items():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        result = edgeadapt.fit(support_directory, model_directory, out=bundle, **options)
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        # The memory in use outside PyTorch's allocator is the CUDA context and its kernels.
        context_bytes = total_bytes - free_bytes - torch.cuda.memory_reserved()
        peak_bytes = torch.cuda.max_memory_reserved() + context_bytes
        print(
            f"default fit, {name}: {peak_bytes / 1e9:.2f} GB at peak "
            f"({context_bytes / 1e9:.2f} GB of CUDA context), "
            f"adapted in {result.adapt_seconds:.1f} s, {result.seconds:.1f} s in total"
        )


def compare_device_accuracy(work_directory: Path, draw_count: int) -> None:
    """Print the balanced accuracy of bundles that were adapted on each device."""
    camera_directory = DATA_DIRECTORY / "cameras" / "karoo-b03"
    domains = {
        "karoo-b03": DomainPaths(
            MODELS_DIRECTORY / "karoo-source", camera_directory / "train", camera_directory / "test"
        ),
        "sketch": get_domain_paths("sketch"),
    }
    bundle = work_directory / "adapted"
    differences = []
    for name, paths in domains.items():
        for seed in range(draw_count):
            support_directory = sample_support_set(paths.train, 5, seed, work_directory / "shots")
            accuracy = {}
            for device in ("cpu", "cuda"):
                edgeadapt.fit(support_directory, paths.model, out=bundle, seed=seed, device=device)
                evaluation = edgeadapt.evaluate(bundle, data=paths.test, backend="cpu")
                accuracy[device] = 100 * evaluation.balanced_accuracy
            differences.append(accuracy["cuda"] - accuracy["cpu"])
            print(f"{name}, draw {seed}: CPU {accuracy['cpu']:.1f}, GPU {accuracy['cuda']:.1f}")
    print("balanced accuracy, GPU - CPU:", format_mean_and_standard_error(differences))


def main() -> None:
    """Run the requested part."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=("lccs", "memory", "accuracy"))
    parser.add_argument("--draws", type=int, default=5, help="Number of support sets.")
    parser.add_argument("--teacher", default=DEFAULT_TEACHER, help="As for fit. Used by memory.")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA device.")
    with tempfile.TemporaryDirectory() as work_directory:
        match arguments.part:
            case "lccs":
                measure_lccs_stage(Path(work_directory), arguments.draws)
            case "memory":
                measure_peak_memory(Path(work_directory), arguments.teacher)
            case "accuracy":
                compare_device_accuracy(Path(work_directory), arguments.draws)


if __name__ == "__main__":
    main()
