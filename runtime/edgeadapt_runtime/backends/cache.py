"""The disk cache of compiled engines and backend timings. Any entry may be deleted at any time.

Each file holds a SHA-256 digest followed by the content that it covers.
"""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from edgeadapt_runtime.utils.logging import logger

_DIGEST_SIZE = hashlib.sha256().digest_size
_MAX_NAMESPACE_BYTES = 2 << 30


def get_entry_path(namespace: str, *key: object) -> Path:
    """Return the path of the entry for `key`, whose `repr` must be the same in every process."""
    # Unlike Path.home, expanduser does not raise for a service account with no home directory.
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(root, "edgeadapt", namespace, hashlib.sha256(repr(key).encode()).hexdigest())


def read_entry(path: Path) -> bytes | None:
    """Return the content, or None if it is missing or corrupt.

    The digest is always checked, because a truncated engine can crash the library that loads it.
    """
    try:
        with path.open("rb", buffering=0) as file:
            digest = file.read(_DIGEST_SIZE)
            content = file.read()
    except OSError:
        return None
    return content if hashlib.sha256(content).digest() == digest else None


def write_entry(path: Path, content: bytes) -> None:
    """Store `content`, evicting old entries as needed. Logs a warning if the write fails."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _evict_lru(path.parent, len(content))
        # No atomic rename is needed: `read_entry` treats a partially written file as missing.
        path.write_bytes(hashlib.sha256(content).digest() + content)
    except OSError as error:
        logger.warning(
            "Cannot write the cache, so start-up will stay slow: %s. "
            "Set XDG_CACHE_HOME to a writable directory.",
            error,
        )


def get_or_build(
    path: Path, build: Callable[[], bytes], rejected_content: bytes | None = None
) -> bytes:
    """Return the cached content, building it on a miss. Of concurrent processes, one builds.

    Args:
        path: The result of `get_entry_path`.
        build: Produces the content.
        rejected_content: Content that failed to load. If the entry holds it, it counts as a miss.
    """
    content = read_entry(path)
    if content is not None and content != rejected_content:
        return content
    with _lock_directory(path.parent):
        content = read_entry(path)
        if content is None or content == rejected_content:
            content = build()
            write_entry(path, content)
        return content


@contextlib.contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    from filelock import FileLock

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # `write_entry` reports a read-only cache.
            stack.enter_context(FileLock(directory.with_suffix(".lock")))
        yield


def _evict_lru(directory: Path, new_entry_size: int) -> None:
    """Delete the least recently used entries until the new one fits within the size limit."""
    entries = [(path.stat(), path) for path in directory.iterdir()]
    total_size = new_entry_size
    for stat, path in sorted(entries, key=lambda entry: entry[0].st_atime, reverse=True):
        total_size += stat.st_size
        if total_size > _MAX_NAMESPACE_BYTES:
            path.unlink(missing_ok=True)
