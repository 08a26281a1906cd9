"""Run `fit --latency` with unlabelled frames, for a fraction of an OpenVINO int8 script's time."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import edgeadapt
from adaptation_tasks import create_task, write_unlabeled_pool
from cpu_baselines import create_cpu_baselines
from edgeadapt_runtime import Classifier
from measurement import measure_median_latencies
from onnx_baseline import load_full_hd_frame
from shared_data import PACS_DOMAINS

BASELINE_NAME = "OpenVINO NNCF int8, OpenCV linear (aliases)"


def measure_latency_search(domain: str, seed: int, speedup: float, work_directory: Path) -> None:
    """Print the network and input size that `fit` selects, with its latency and accuracy."""
    task = create_task(domain, 5, seed, work_directory)
    model_directory = task.model_directory
    if model_directory is None:
        raise ValueError(f"The baseline needs a source model, and {domain!r} has none.")
    frame = load_full_hd_frame(task.test_directory)
    baselines = create_cpu_baselines(model_directory, task.support_directory, frame, work_directory)
    functions = {BASELINE_NAME: baselines[BASELINE_NAME]}
    del baselines  # Releases the other engine and its threads.
    budget_ms = measure_median_latencies(functions, round_count=3)[BASELINE_NAME] / speedup
    bundle = work_directory / "adapted"
    fit_result = edgeadapt.fit(
        task.support_directory,
        model_directory,
        out=bundle,
        unlabelled=write_unlabeled_pool(task, "frames", seed, work_directory / "frames"),
        latency=budget_ms,
        student="auto",
        seed=seed,
    )
    functions["edgeadapt"] = partial(Classifier(bundle, color="bgr").predict, frame)
    latencies_ms = measure_median_latencies(functions)
    speedup = latencies_ms[BASELINE_NAME] / latencies_ms["edgeadapt"]
    evaluation = edgeadapt.evaluate(bundle, data=task.test_directory)
    assert fit_result.verdict is not None
    print(
        f"{domain} {seed}: {fit_result.student or 'the source'}, "
        f"{fit_result.preprocessing.width} px {evaluation.precision}, "
        f"{latencies_ms['edgeadapt']:.2f} ms, {speedup:.2f}x faster; "
        f"accuracy {evaluation.accuracy:.1%}, balanced {evaluation.balanced_accuracy:.1%}; "
        f"fit in {fit_result.seconds:.0f} s. {fit_result.verdict.summary}",
        flush=True,
    )


def main() -> None:
    """Measure each requested draw of each domain."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--domains", nargs="*", default=PACS_DOMAINS)
    parser.add_argument("--draws", nargs="*", type=int, default=[0, 1], help="Random seeds.")
    parser.add_argument("--speedup", type=float, default=6, help="The budget is 1/N of its time.")
    arguments = parser.parse_args()
    for seed in arguments.draws:
        for domain in arguments.domains:
            with tempfile.TemporaryDirectory() as work_directory:
                measure_latency_search(domain, seed, arguments.speedup, Path(work_directory))


if __name__ == "__main__":
    main()
