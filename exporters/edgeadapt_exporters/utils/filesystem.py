"""Durable renames, copies and inter-process locks."""

import contextlib
import ctypes
import errno
import itertools
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from edgeadapt_runtime.errors import EdgeAdaptError, format_option

# Arguments of Linux's renameat2(2).
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def swap_directories(staging_directory: Path, destination: Path, temporary_path: Path) -> None:
    """Exchange `staging_directory`, which must be synced to disk, with `destination`.

    Afterwards `destination` has the new content, and `staging_directory` has the old content if
    `destination` existed.

    Args:
        staging_directory: The complete new directory, on the file system of `destination`.
        destination: The final path.
        temporary_path: Holds the old directory between two renames on systems with no atomic
            exchange. If the process is killed at that point, the caller must restore it.
    """
    if not destination.exists():
        staging_directory.rename(destination)
    elif not _exchange_paths(staging_directory, destination):
        destination.rename(temporary_path)
        try:
            staging_directory.rename(destination)
        finally:
            temporary_path.rename(staging_directory if destination.exists() else destination)
    sync_directory_entries(destination.parent)


def sync_directory_tree(directory: Path) -> None:
    """Call fsync on every file under `directory`, on it, and on its direct subdirectories.

    Otherwise a later rename could reach the disk before the data, and a power failure would leave
    incomplete files under the final name.
    """
    for path in directory.rglob("*"):
        if path.is_file():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
    for path in (directory, *directory.glob("*/")):
        sync_directory_entries(path)


def copy_files(
    source_directory: Path, destination_directory: Path, relative_paths: Iterable[str]
) -> None:
    """Copy each of `relative_paths` that is a file in `source_directory`, and skip the others."""
    for relative_path in relative_paths:
        source = source_directory / relative_path
        if source.is_file():
            destination = destination_directory / relative_path
            destination.parent.mkdir(exist_ok=True)
            shutil.copyfile(source, destination)


def find_unused_path(path: Path) -> Path:
    """Return the first of `path`, `path.1`, `path.2` and so on that does not exist."""
    numbered_paths = (path.with_name(f"{path.name}.{number}") for number in itertools.count(1))
    candidates = itertools.chain([path], numbered_paths)
    return next(candidate for candidate in candidates if not os.path.lexists(candidate))


def get_previous_path(path: Path) -> Path:
    """Return `NAME.previous`, the path that keeps the replaced version of `path`."""
    return path.with_name(f"{path.name}.previous")


@contextlib.contextmanager
def lock_path(path: Path) -> Iterator[None]:
    """Hold an inter-process write lock on `path` for the duration of the block.

    Args:
        path: File or directory to lock. It need not exist: the lock file is created beside it.

    Raises:
        EdgeAdaptError: The lock is already held. This function does not wait.
    """
    lock_file = path.with_name(f".{path.name}.lock")
    lock_file.parent.mkdir(parents=True, exist_ok=True)
    # Raises OSError for an unwritable directory, which must not be reported as a held lock.
    lock_file.touch()
    try:
        lock = FileLock(lock_file, timeout=0).acquire()
    except Timeout as error:
        raise EdgeAdaptError(
            f"Another command is writing {path}. Wait for it to finish."
        ) from error
    with lock:
        try:
            yield
        finally:
            # Safe while the lock is held: filelock discards a lock acquired on an unlinked file.
            with contextlib.suppress(OSError):
                lock_file.unlink()


def _exchange_paths(first: Path, second: Path) -> bool:
    """Exchange two paths atomically. Return False if the OS or the file system cannot."""
    if sys.platform != "linux":
        return False
    renameat2 = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if renameat2 is None:
        return False
    if renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0:
        return True
    error_code = ctypes.get_errno()
    if error_code in (errno.EINVAL, errno.ENOSYS):
        return False
    raise OSError(error_code, os.strerror(error_code), str(second))


def sync_directory_entries(directory: Path) -> None:
    """Call fsync on `directory`, so that the renames in it survive a power failure."""
    # Windows and some network file systems cannot fsync a directory.
    with contextlib.suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def check_output_outside_input(
    option_name: str, output_directory: Path, input_directory: Path
) -> None:
    """Raise `EdgeAdaptError` if a later run would read `output_directory` as part of its input."""
    if output_directory.resolve().is_relative_to(input_directory.resolve()):
        raise EdgeAdaptError(
            f"{format_option(option_name, output_directory)} is inside {input_directory}. "
            "Use a directory outside it."
        )
