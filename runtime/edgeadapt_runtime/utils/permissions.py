"""Transfer the access permissions of a file or directory to the one that replaces it."""

import contextlib
import errno
import os
import shutil
import stat
import sys
from collections.abc import Iterator
from pathlib import Path


def copy_permissions(source: Path, destination: Path) -> None:
    """Copy the mode, owner and group of `source`, and on Linux its access control list.

    Only root can change the owner. If the group cannot be set either, the group permissions are
    removed, because they would apply to other users.
    """
    source_stat = source.stat()
    destination_stat = destination.stat()
    if sys.platform != "win32":
        for user_id, group_id in ((-1, source_stat.st_gid), (source_stat.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.chown(destination, user_id, group_id)
    with _ignore_unsupported_operation():
        shutil.copystat(source, destination)
        # `copystat` also copies the modification time, by which rsync detects a changed file.
        os.utime(destination, ns=(destination_stat.st_atime_ns, destination_stat.st_mtime_ns))
        if destination.stat().st_gid != source_stat.st_gid:
            destination.chmod(stat.S_IMODE(source_stat.st_mode) & ~stat.S_IRWXG)


def restrict_to_owner(directory: Path) -> None:
    """Set the mode of `directory` to 700."""
    with _ignore_unsupported_operation():
        directory.chmod(stat.S_IRWXU)


def check_writable(directory: Path) -> None:
    """Raise `PermissionError` if `directory` exists and its entries cannot be changed."""
    if directory.exists() and not os.access(directory, os.W_OK | os.X_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(directory))


@contextlib.contextmanager
def _ignore_unsupported_operation() -> Iterator[None]:
    """Ignore the error from a file system that has no per-file permissions, such as FAT."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise
