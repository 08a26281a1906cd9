"""Measure the accuracy gain of LCCS over the source model on PACS, with 3 draws of each domain."""

import argparse
import tempfile
from pathlib import Path

import edgeadapt
from measurement import format_mean_and_standard_error
from shared_data import PACS_DOMAINS, get_domain_paths, sample_support_set
from timm_reference import compute_accuracy, load_timm_model

DRAW_COUNT = 3
# The gain in percentage points that the LCCS paper reports, by shots per class.
PUBLISHED_GAINS = {1: 2.8, 5: 7.0, 10: 8.8}


def measure_lccs_accuracy(
    domain: str, shots_per_class: int, seed: int, work_directory: Path
) -> float:
    """Adapt a domain's source model with LCCS, and return its test accuracy."""
    paths = get_domain_paths(domain)
    support_directory = sample_support_set(
        paths.train, shots_per_class, seed, work_directory / "shots"
    )
    bundle = work_directory / "adapted"
    edgeadapt.fit(support_directory, paths.model, out=bundle, method="lccs", seed=seed)
    return edgeadapt.evaluate(bundle, data=paths.test).accuracy


def measure_gains(shot_counts: list[int], work_directory: Path) -> None:
    """Print the gain for each number of shots per class, by domain and overall."""
    source_accuracies = {}
    for domain in PACS_DOMAINS:
        paths = get_domain_paths(domain)
        source_accuracies[domain] = compute_accuracy(load_timm_model(paths.model), paths.test)
    mean_accuracy = 100 * sum(source_accuracies.values()) / len(PACS_DOMAINS)
    print(f"source accuracy {mean_accuracy:.1f}", source_accuracies, flush=True)
    for shots_per_class in shot_counts:
        gains = []
        for domain in PACS_DOMAINS:
            for seed in range(DRAW_COUNT):
                accuracy = measure_lccs_accuracy(domain, shots_per_class, seed, work_directory)
                gains.append(100 * (accuracy - source_accuracies[domain]))
            domain_gain = format_mean_and_standard_error(gains[-DRAW_COUNT:])
            print(f"  {shots_per_class} shots, {domain}: {domain_gain}", flush=True)
        summary = f"{shots_per_class} shots: {format_mean_and_standard_error(gains)} points"
        if shots_per_class in PUBLISHED_GAINS:
            summary += f"; paper +{PUBLISHED_GAINS[shots_per_class]}"
        print(summary, flush=True)


def main() -> None:
    """Measure the requested numbers of shots."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "shots", nargs="*", type=int, default=list(PUBLISHED_GAINS), help="Default: 1 5 10."
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work_directory:
        measure_gains(arguments.shots, Path(work_directory))


if __name__ == "__main__":
    main()
