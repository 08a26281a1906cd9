"""Read files into memory and write them back, to send them between nodes with no shared disk."""

from collections.abc import Mapping
from pathlib import Path

from edgeadapt_runtime.errors import EdgeAdaptError

# The bytes of each file, by relative POSIX path.
type FileContents = dict[str, bytes]

MAX_TRANSFER_BYTES = 4 << 30


def list_files(directory: Path) -> dict[str, Path]:
    """Return every file under `directory`, by relative POSIX path."""
    paths = filter(Path.is_file, sorted(directory.rglob("*")))
    return {path.relative_to(directory).as_posix(): path for path in paths}


def read_files(files: Mapping[str, Path]) -> FileContents:
    """Return the contents of `files`, or raise if they exceed `MAX_TRANSFER_BYTES` in total."""
    total_bytes = sum(path.stat().st_size for path in files.values())
    if total_bytes > MAX_TRANSFER_BYTES:
        raise EdgeAdaptError(
            f"The files total {total_bytes / 2**30:.1f} GB, which exceeds the transfer limit of "
            f"{MAX_TRANSFER_BYTES >> 30} GB. Use fewer or smaller files."
        )
    return {name: path.read_bytes() for name, path in files.items()}


def write_files(contents: FileContents, directory: Path) -> None:
    """Write `contents` under `directory`, or raise if a path resolves to outside it."""
    for name, content in contents.items():
        path = directory / name
        if not path.resolve().is_relative_to(directory.resolve()):
            raise EdgeAdaptError(f"The transferred file {name} is outside its target directory.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
