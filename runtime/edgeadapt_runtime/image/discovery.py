"""Find image files in directories, ignoring hidden, system and sidecar files."""

import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from edgeadapt_runtime.errors import EdgeAdaptError

MAX_FILES = 2_000_000
# These are denylists: every other file counts as an image, so that none is silently skipped
# because of its extension.
_SYSTEM_FILE_NAMES = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r"}
_DOCUMENT_NAMES = {"license", "licence", "readme"}
_SIDECAR_SUFFIXES = (
    *(".txt", ".md", ".rst", ".csv", ".json"),
    *(".xml", ".xmp", ".yaml", ".yml", ".aae"),
)

T = TypeVar("T")


def iter_images(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the image files in a directory tree, sorted by name, following symbolic links.

    Args:
        directory: The root of the tree.
        ancestors: Resolved directories that are not entered, which breaks symbolic link cycles.
    """
    resolved_directory = directory.resolve()
    if resolved_directory in ancestors:
        return
    for name, is_directory in list_entries(directory):
        if is_directory:
            yield from iter_images(directory / name, ancestors | {resolved_directory})
        else:
            yield directory / name


def list_images(directory: Path) -> list[Path]:
    """Return the image files in a directory tree that the user specified.

    Raises:
        EdgeAdaptError: `directory` is not a directory, or has no images or over `MAX_FILES`.
    """
    if not directory.is_dir():
        raise EdgeAdaptError(f"{directory} is not a directory. Specify a directory of images.")
    paths = collect_with_limit(iter_images(directory), MAX_FILES, directory)
    if not paths:
        raise EdgeAdaptError(f"{directory} contains no images. Specify a directory of images.")
    return paths


def expand_image_paths(inputs: Iterable[Path]) -> list[Path]:
    """Return `inputs` with each directory replaced by the image files in its tree."""
    return [image for path in inputs for image in (list_images(path) if path.is_dir() else [path])]


def collect_with_limit(items: Iterator[T], max_count: int, directory: Path) -> list[T]:
    """Return `items` as a list, or raise an error that names `directory` if over `max_count`."""
    collected = list(itertools.islice(items, max_count + 1))
    if len(collected) > max_count:
        raise EdgeAdaptError(
            f"{directory} exceeds the limit of {max_count:,} images. Use a subset of it."
        )
    return collected


def list_entries(directory: Path) -> list[tuple[str, bool]]:
    """Return the sorted (name, is_directory) pairs of a directory, without ignored files.

    Pipes and devices are omitted, because reading one could block indefinitely. Broken symbolic
    links are included, so that decoding reports them.
    """
    with os.scandir(directory) as entries:
        return sorted(
            (entry.name, entry.is_dir())
            for entry in entries
            if not is_ignored_file(entry)
            and (entry.is_file() or entry.is_dir() or not os.path.exists(entry))  # noqa: PTH110
        )


def is_ignored_file(path: Path | os.DirEntry[str]) -> bool:
    """Return whether `path` is hidden, operating system metadata, a sidecar file or a document."""
    name = path.name.lower()
    if name.startswith(".") or name in _SYSTEM_FILE_NAMES:
        return True
    return (name.endswith(_SIDECAR_SUFFIXES) or name in _DOCUMENT_NAMES) and not path.is_dir()
