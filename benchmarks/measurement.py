"""Measure latency and peak memory, and format the mean of repeated measurements."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

EDGEADAPT_EXECUTABLE = str(Path(sys.executable).with_name("edgeadapt"))

# Long enough for the previous function's worker threads to stop busy-waiting.
_COOLDOWN_SECONDS = 0.15
# A child process's peak memory starts from its parent's, so a small process launches the command.
_LAUNCHER_SCRIPT = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class ResourceUsage(NamedTuple):
    """A command's wall-clock time and peak resident memory."""

    seconds: float
    peak_megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.peak_megabytes:.0f} MB"


def measure_command(*command: object) -> ResourceUsage:
    """Run a command with its standard output discarded, and return its resource usage (Linux)."""
    launcher = [sys.executable, "-c", _LAUNCHER_SCRIPT, *map(str, command)]
    seconds, kibibytes = subprocess.check_output(launcher).split()
    return ResourceUsage(float(seconds), int(kibibytes) * 1024 / 1e6)


def measure_median_latencies(
    functions: Mapping[str, Callable[[], object]], round_count: int = 8, runs_per_round: int = 35
) -> dict[str, float]:
    """Time functions in interleaved rounds, so that a temporary slowdown affects all of them.

    Args:
        functions: The functions to time, by name.
        round_count: Number of rounds. Each round runs every function.
        runs_per_round: Consecutive calls of a function in a round. The first seventh are warm-up.

    Returns:
        Each function's median latency in milliseconds, by name.
    """
    durations: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(round_count):
        for name, function in functions.items():
            time.sleep(_COOLDOWN_SECONDS)
            for run_index in range(runs_per_round):
                start_time = time.perf_counter()
                function()
                if run_index >= runs_per_round / 7:
                    durations[name].append(time.perf_counter() - start_time)
    return {name: 1000 * statistics.median(values) for name, values in durations.items()}


def format_mean_and_standard_error(values: Sequence[float]) -> str:
    """Return text such as "+1.2 ± 0.3". The standard error of a single value is NaN."""
    deviation = statistics.stdev(values) if len(values) > 1 else float("nan")
    return f"{statistics.fmean(values):+.1f} ± {deviation / len(values) ** 0.5:.1f}"
