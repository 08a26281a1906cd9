"""Temporary directories that are cleaned up even if their process is killed, as Ray workers are."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

_PREFIX = "edgeadapt-scratch-"
_LOCK_FILE = "lock"
_WORK_DIRECTORY = "work"


@contextlib.contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """Yield an empty directory, and delete it when the block exits.

    Directories left by this user's killed processes are deleted first.
    """
    with tempfile.TemporaryDirectory(prefix=_PREFIX) as name:
        root = Path(name)
        _remove_stale_directories(root)
        with FileLock(root / _LOCK_FILE):
            # Created under the lock, so that other processes never see it unlocked and delete it.
            work_directory = root / _WORK_DIRECTORY
            work_directory.mkdir()
            try:
                yield work_directory
            finally:
                # At interpreter exit, the finalizer of `tempfile` may already have removed it.
                shutil.rmtree(work_directory, ignore_errors=True)


def _remove_stale_directories(current_root: Path) -> None:
    """Delete the siblings of `current_root` that this user owns and no process has locked."""
    for root in current_root.parent.glob(f"{_PREFIX}*"):
        # Also suppresses filelock.Timeout, an OSError, which means that the directory is in use.
        with contextlib.suppress(OSError):
            is_owned = root.lstat().st_uid == current_root.stat().st_uid and not root.is_symlink()
            if is_owned and (root / _WORK_DIRECTORY).is_dir():
                with FileLock(root / _LOCK_FILE, timeout=0):
                    shutil.rmtree(root / _WORK_DIRECTORY)
                shutil.rmtree(root)
