"""Read and verify the trailer of a model file, without an ONNX parser.

A model file ends with two ONNX metadata entries. The first holds the `ModelMetadata` JSON.
The value of the second is the length of that JSON in `LENGTH_DIGITS` decimal digits, followed by
the checksum: the hexadecimal SHA-256 of all preceding bytes.
"""

import hashlib
import os
from pathlib import Path

from edgeadapt_runtime.bundle.schema import create_damaged_bundle_error

CHECKSUM_KEY = "edgeadapt.seal"
CHECKSUM_LENGTH = 64
LENGTH_DIGITS = 10
# The tag and length bytes of a metadata entry, of its key and of its value.
_PROTOBUF_OVERHEAD = 6
_CHECKSUM_ENTRY_LENGTH = _PROTOBUF_OVERHEAD + len(CHECKSUM_KEY) + LENGTH_DIGITS + CHECKSUM_LENGTH
_READ_BLOCK_BYTES = 1 << 18


def read_stored_checksum(path: Path) -> str:
    """Return the checksum at the end of a model file, without verifying it.

    Raises:
        BundleError: The file is missing or has no trailer.
    """
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _CHECKSUM_ENTRY_LENGTH))
            entry = file.read()
    except FileNotFoundError as error:
        raise create_damaged_bundle_error(path, "is missing") from error
    if CHECKSUM_KEY.encode() not in entry[:-CHECKSUM_LENGTH]:
        raise create_damaged_bundle_error(path, "is truncated, or was not written by edgeadapt")
    return entry[-CHECKSUM_LENGTH:].decode("latin-1")


def read_verified_metadata(path: Path, checksum: str) -> bytes:
    """Hash a whole model file and return the `ModelMetadata` JSON in its trailer.

    Both steps use one open file, so the metadata belongs to the bytes that were hashed even if the
    file is replaced concurrently.

    Args:
        path: A model file that has a trailer.
        checksum: The expected hexadecimal SHA-256.

    Raises:
        BundleError: The file's content does not match `checksum`.
    """
    digest = hashlib.sha256()
    with path.open("rb") as file:
        remaining_bytes = os.fstat(file.fileno()).st_size - CHECKSUM_LENGTH
        while block := file.read(min(remaining_bytes, _READ_BLOCK_BYTES)):
            digest.update(block)
            remaining_bytes -= len(block)
        if digest.hexdigest() != checksum:
            raise create_damaged_bundle_error(path, "does not match its checksum")
        file.seek(-CHECKSUM_LENGTH - LENGTH_DIGITS, os.SEEK_END)
        metadata_length = int(file.read(LENGTH_DIGITS))
        file.seek(-_CHECKSUM_ENTRY_LENGTH - metadata_length, os.SEEK_END)
        return file.read(metadata_length)
