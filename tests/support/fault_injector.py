"""Interrupt `fit` and `export` at random points, and verify the bundle after each interruption.

    python -m support.fault_injector BUNDLE SUPPORT_DIRECTORY SIGKILL|SIGINT|disk-full RUN_COUNT

Prints the exit code of every run as a JSON list. Each run is forked from this process, because
importing torch fifty times would take minutes.
"""

import json
import os
import random
import signal
import sys
from pathlib import Path

import torch

import edgeadapt
from edgeadapt.models.loading.serialization import read_bundle_network
from edgeadapt_exporters.bundle.layout import REPORT_HTML_FILE
from edgeadapt_exporters.bundle.samples import BundleSamples
from edgeadapt_runtime.bundle.manifest import read_variants
from edgeadapt_runtime.tools import frame_latency
from support.models import run_fit, train_small_model

EXIT_INTERRUPTED = 1
EXIT_UNEXPECTED_ERROR = 2
USER_FILE = "user-file.txt"
# Audit events that modify the file system. Deletions may use a path relative to a descriptor.
_DELETE_EVENTS = ("os.remove", "os.rmdir")
_WRITE_EVENTS = ("os.rename", "os.mkdir", "shutil.copyfile", "open")


class FaultInjector:
    """Runs `fit` (at even run indices) or `export` (at odd ones) in a forked process."""

    def __init__(self, bundle, support_directory, model):
        self.bundle = bundle
        self.support_directory = support_directory
        self.model = model
        self.exit_codes = []

    def run_forked(self, run_index, signal_number=None, signal_at_write=None, max_file_size=None):
        """Run once, and return the number of file system writes, or 0 if the child was killed.

        Args:
            run_index: Selects the operation, and seeds `fit`.
            signal_number: The signal that the child sends itself.
            signal_at_write: The 1-based index of the write just before which it does so.
            max_file_size: The size in bytes beyond which a write fails, as on a full disk.
        """
        read_descriptor, write_descriptor = os.pipe()
        if not (child_pid := os.fork()):
            write_count = 0

            def count_write(event, arguments):
                nonlocal write_count
                if self._is_bundle_write(event, arguments):
                    write_count += 1
                    if write_count == signal_at_write:
                        os.kill(os.getpid(), signal_number)

            sys.addaudithook(count_write)
            if max_file_size:
                import resource  # POSIX only.

                resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, max_file_size))
            exit_code = self._run_operation(run_index)
            os.write(write_descriptor, str(write_count).encode())
            os._exit(exit_code)
        os.close(write_descriptor)
        self.exit_codes.append(os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]))
        with os.fdopen(read_descriptor, "rb", buffering=0) as pipe:
            return int(pipe.read(99) or 0)

    def _is_bundle_write(self, event, arguments):
        if event in _DELETE_EVENTS:
            return True
        if event == "open" and not any(mode in str(arguments[1]) for mode in "wx"):
            return False
        return event in _WRITE_EVENTS and str(self.bundle.parent) in str(arguments[:1])

    def _run_operation(self, run_index):
        try:
            if run_index % 2:
                edgeadapt.export(self.bundle, precision="fp32")
            else:
                options = {"method": "lccs", "seed": run_index, "epochs": 1}
                run_fit(self.support_directory, self.model, self.bundle, **options)
        except (OSError, KeyboardInterrupt):
            return EXIT_INTERRUPTED
        except BaseException:
            sys.excepthook(*sys.exc_info())
            return EXIT_UNEXPECTED_ERROR
        return 0


def verify_bundle(bundle):
    """Raise unless every file of the bundle is complete."""
    for variant in read_variants(bundle).values():
        variant.verify()
    BundleSamples.read(bundle)
    read_bundle_network(bundle)
    assert (bundle / REPORT_HTML_FILE).read_text().rstrip().endswith("</html>")


def main(bundle, support_directory, fault, run_count):
    torch.set_num_threads(1)
    # A shell starts background jobs with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    assert frame_latency.QUICK_TIMING_SECONDS > 0  # Fails if the constant is renamed.
    frame_latency.QUICK_TIMING_SECONDS = 0
    injector = FaultInjector(bundle, support_directory, train_small_model())
    rng = random.Random(0)
    (bundle / USER_FILE).write_text("written by the user")
    # Also loads every lazily imported module before the forks.
    run_fit(support_directory, injector.model, bundle, method="lccs")
    write_counts = [injector.run_forked(0), injector.run_forked(1)]
    for run_index in range(run_count):
        if fault == "disk-full":
            injector.run_forked(run_index, max_file_size=rng.randrange(1, 40_000))
        else:
            write_index = rng.randint(1, write_counts[run_index % 2])
            injector.run_forked(run_index, getattr(signal, fault), write_index)
        verify_bundle(bundle)
    injector.run_forked(0)
    print(json.dumps(injector.exit_codes))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[4]))
