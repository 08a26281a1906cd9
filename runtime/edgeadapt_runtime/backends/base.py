"""The interface that every backend implements, and the configuration that it receives."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from edgeadapt_runtime.bundle.manifest import Variant
from edgeadapt_runtime.bundle.metadata import ModelMetadata
from edgeadapt_runtime.bundle.schema import SCORES_OUTPUT_NAME, STATISTICS_OUTPUT_NAME
from edgeadapt_runtime.utils.types import Float32Array, Uint8Array

THREADS_ENVIRONMENT_VARIABLE = "EDGEADAPT_THREADS"
# Up to this size, starting a layer takes longer than its arithmetic, so batches are much faster.
MAX_SMALL_IMAGE_BYTES = 112 * 112 * 3


@dataclass(frozen=True)
class EngineConfig:
    """A verified model file and the options with which to run it.

    Attributes:
        variant: The model file.
        metadata: The result of `variant.verify()`.
        threads: Number of CPU threads, or None for `resolve_thread_count`'s default.
        allow_build: Whether a TensorRT engine may be built, which can take minutes.
        use_cuda_graphs: Whether TensorRT may run as a CUDA graph.
    """

    variant: Variant
    metadata: ModelMetadata
    threads: int | None = None
    allow_build: bool = True
    use_cuda_graphs: bool = True

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """The shape of one input image: (height, width, 3)."""
        return self.metadata.preprocessing.height, self.metadata.preprocessing.width, 3

    @property
    def output_sizes(self) -> dict[str, int]:
        """The length of each output for one image, by output name, with the scores first."""
        sizes = {SCORES_OUTPUT_NAME: len(self.metadata.labels)}
        if reference_statistics := self.metadata.reference_statistics:
            sizes[STATISTICS_OUTPUT_NAME] = reference_statistics.vector_length
        return sizes


class Engine(Protocol):
    """A model loaded by a backend."""

    def infer(self, images: Uint8Array) -> list[Float32Array]:
        """Run the model. Safe to call from any thread.

        Args:
            images: RGB images, uint8, shape (N, height, width, 3), for any N of at least 1.

        Returns:
            One newly allocated float32 array of shape (N, size) per output, with the scores first.
        """

    def close(self) -> None:
        """Release the model's memory."""


def infer_in_batches(
    infer: Callable[[Uint8Array], list[Float32Array]], images: Uint8Array, max_batch_size: int
) -> list[Float32Array]:
    """Call `infer` on at most `max_batch_size` images at a time, and concatenate each output."""
    if len(images) <= max_batch_size:
        return infer(images)
    starts = range(0, len(images), max_batch_size)
    batch_outputs = [infer(images[start : start + max_batch_size]) for start in starts]
    return [np.concatenate(output) for output in zip(*batch_outputs, strict=True)]


def resolve_thread_count(threads: int | None = None) -> int:
    """Return `threads`, else EDGEADAPT_THREADS, else the size of a restricted CPU affinity, else 0.

    With 0, a library uses every physical core, even those outside the process's CPU affinity.
    """
    if threads:
        return threads
    if (environment_value := os.environ.get(THREADS_ENVIRONMENT_VARIABLE, "")).isdecimal():
        return int(environment_value)
    if hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) != os.cpu_count():
        return len(os.sched_getaffinity(0))
    return 0
