"""Decode many image files in parallel, one batch at a time, so that memory use is constant."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from edgeadapt_runtime.errors import ImageError

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

BATCH_SIZE = 32
# Each thread holds one full-resolution image in memory.
_MAX_DECODING_THREADS = 8

T = TypeVar("T")


def create_decoding_pool() -> ThreadPoolExecutor:
    """Return a thread pool for decoding images, with one thread per CPU up to a limit."""
    # Imported here, because the runtime imports this module at start-up for BATCH_SIZE.
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(min(_MAX_DECODING_THREADS, os.cpu_count() or 1))


def iter_decoded_batches(
    paths: Iterable[Path], decode: Callable[[Path], T]
) -> Iterator[list[T | ImageError]]:
    """Apply `decode` to each file on a thread pool.

    Args:
        paths: The image files.
        decode: A thread-safe function that reads one file.

    Yields:
        Lists of at most `BATCH_SIZE` items, in the order of `paths`. Each item is the return value
        of `decode`, or the `ImageError` that it raised.
    """

    def try_decode(path: Path) -> T | ImageError:
        try:
            return decode(path)
        except ImageError as error:
            return error

    remaining_paths = iter(paths)
    with create_decoding_pool() as pool:
        while batch := list(pool.map(try_decode, itertools.islice(remaining_paths, BATCH_SIZE))):
            yield batch
