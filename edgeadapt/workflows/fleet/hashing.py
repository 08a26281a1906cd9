"""The SHA-256 hashes with which `fleet` detects changed inputs.

They are stored in the cameras' records, so changing a hash function invalidates every record.
"""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path


def hash_value(value: object) -> str:
    """Hash the `repr` of `value`, which must consist of built-in types."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def hash_file_metadata(files: Mapping[str, Path]) -> str:
    """Hash the names, sizes and timestamps of `files`.

    No file is read. The hash changes if a file does, but also if a file is only touched or copied.
    """
    stats = ((name, path.stat()) for name, path in files.items())
    return hash_value(
        [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]
    )


def hash_file_contents(files: Mapping[str, Path]) -> str:
    """Hash the names and contents of `files`."""
    digest = hashlib.sha256()
    for name, path in files.items():
        with path.open("rb") as file:
            digest.update(os.fsencode(name) + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
