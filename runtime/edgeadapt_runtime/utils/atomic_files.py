"""Write files so that readers never see partial content."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from edgeadapt_runtime.utils.permissions import copy_permissions


@contextlib.contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` when the block exits without an exception.

    The temporary file has a fixed name, so the next write removes one that a killed process
    left behind. The caller must therefore serialize writes to the same path.

    Args:
        path: File to create or replace. Its directory must exist. It keeps its permissions.

    Yields:
        A file opened for binary writing.
    """
    temporary_path = path.with_name(f".{path.name}.new")
    temporary_path.unlink(missing_ok=True)
    with _create_synced_file(temporary_path) as file:
        if path.is_file():
            copy_permissions(path, temporary_path)
        yield file
    temporary_path.replace(path)


def write_file_atomically(path: Path, content: bytes) -> None:
    """Create or replace `path` with `content`, so that readers never see a partial file."""
    with open_atomically(path) as file:
        file.write(content)


def write_temporary_file(directory: Path, content: bytes) -> Path:
    """Write `content` to a hidden file with a unique name, for the caller to rename.

    Args:
        directory: An existing directory on the same file system as the final path.
        content: The complete content of the file.

    Returns:
        The path of the file, which has been synced to disk.
    """
    path = directory / f".{os.urandom(8).hex()}.part"
    with _create_synced_file(path) as file:
        file.write(content)
    return path


def replace_file_keeping_previous(path: Path, content: bytes, previous_path: Path) -> None:
    """Write `path` atomically, and keep the replaced content as `previous_path`.

    As for a bundle, an existing `previous_path` is replaced only if the content changes.
    """
    if path.is_file():
        replaced_content = path.read_bytes()
        if replaced_content != content or not previous_path.exists():
            write_file_atomically(previous_path, replaced_content)
            copy_permissions(path, previous_path)
    write_file_atomically(path, content)


@contextlib.contextmanager
def _create_synced_file(path: Path) -> Iterator[BinaryIO]:
    """Create `path` and fsync it after the block. Remove it if the block raises."""
    file = path.open("xb")
    try:
        with file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except BaseException:
        with contextlib.suppress(OSError):
            path.unlink()
        raise
