"""Find the images that a label file names. An export often has the paths of another machine."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import unquote

from edgeadapt.data.labels.records import NoImagesError, create_record_error, find_split
from edgeadapt_runtime.image.discovery import list_entries
from edgeadapt_runtime.utils.text import format_list

IMAGE_DIRECTORY_NAMES = ("images", "jpegimages")
LABEL_DIRECTORY_NAMES = ("annotations", "labels")
# A root, a drive, a URL scheme or a parent directory.
_FOREIGN_PREFIX = re.compile(r"/|[A-Za-z][A-Za-z0-9+]*:/|\.\./")
# Label Studio prefixes an uploaded file with a random id.
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")

type _Directories = tuple[Path, ...]


def normalize_path(path: Path) -> Path:
    """Remove the `..` components of `path`, which stays relative if it is."""
    return Path(os.path.normpath(path))


def list_path_suffixes(name: str) -> list[list[str]]:
    """Return the components of a POSIX or Windows path, then the shorter forms that it may have.

    Only a path from outside the dataset has shorter forms, which lack its leading directories.
    """
    name = name.replace("\\", "/")
    if not _FOREIGN_PREFIX.match(name):
        return [[part for part in name.split("/") if part not in ("", ".")]]
    if "://" in name or "?d=" in name:
        name = unquote(name.replace("?d=", "").partition("?")[0])
    parts = [part for part in name.split("/") if part not in ("", ".", "..")]
    return [parts[start:] for start in range(len(parts))]


def find_images(
    references: Mapping[str, tuple[Path, str]],
    directory: Path,
    split: str,
    alternative_names: Mapping[str, str] | None = None,
) -> dict[str, Path]:
    """Return the file of each image name.

    All names are looked up in the same directories: the first candidates that contain most of them.
    A missing image is therefore reported, and not replaced by a namesake from elsewhere.

    Args:
        references: The label file and the location that mention each name.
        directory: The directory of the label files.
        split: Their split. The directories of other splits are not searched.
        alternative_names: What to look up for a name that does not denote exactly one file.

    Raises:
        EdgeAdaptError: An image is missing, or its name matches several files.
    """
    index = _FileIndex()
    matches: dict[str, list[Path]] = {name: [] for name in references}
    for directories in _iter_search_directories(directory, split):
        candidates = {name: index.find_files(name, directories) for name in references}
        for name, alternative in (alternative_names or {}).items():
            if len(candidates[name]) != 1:
                candidates[name] = index.find_files(alternative, directories) or candidates[name]
        if sum(map(bool, candidates.values())) > sum(map(bool, matches.values())):
            matches = candidates
        if 2 * sum(map(bool, matches.values())) > len(references):
            break
    if missing_names := [name for name, paths in matches.items() if not paths]:
        first_name, *other_names = missing_names
        others = f" Also missing: {format_list(other_names, 3)}." if other_names else ""
        error = create_record_error(
            *references[first_name],
            f"the image {first_name!r} does not exist. Put the images beside the labels or in "
            f"images/, or correct the path.{others}",
        )
        if len(missing_names) == len(references):
            error = NoImagesError(str(error))
            error.image_names = missing_names
        raise error
    for name, paths in matches.items():
        if len(paths) > 1:
            raise create_record_error(
                *references[name],
                f"the image {name!r} could be {paths[0]} or {paths[1]}. Give its path relative to "
                "the label file.",
            )
    return {name: paths[0] for name, paths in matches.items()}


def list_subdirectories(*directories: Path, names: Sequence[str] | None = None) -> _Directories:
    """Return the subdirectories of `directories`, or only those with these lowercase `names`."""
    return tuple(
        directory / name
        for directory in directories
        if os.access(directory, os.R_OK | os.X_OK)
        for name, is_directory in list_entries(directory)
        if is_directory and (names is None or name.lower() in names)
    )


def _iter_search_directories(directory: Path, split: str) -> Iterator[_Directories]:
    """Yield groups of directories that image names may be relative to, most likely first."""
    yield (directory,)
    parent = normalize_path(directory / "..")
    is_label_directory = directory.absolute().name.lower() in LABEL_DIRECTORY_NAMES
    root = parent if is_label_directory else directory
    image_directories = list_subdirectories(root, names=IMAGE_DIRECTORY_NAMES)
    yield image_directories
    for parents in (image_directories, (root,)):
        children = list_subdirectories(*parents)
        if split:
            yield tuple(child for child in children if find_split(child.name) == split)
        yield tuple(child for child in children if not (split and find_split(child.name)))
    yield (parent,)
    yield (Path(),)


class _FileIndex:
    """Looks up paths in cached directory listings, ignoring case as Windows does."""

    def __init__(self) -> None:
        self._listings: dict[_Directories, dict[str, list[tuple[Path, bool]]]] = {}

    def find_files(self, name: str, directories: _Directories) -> list[Path]:
        """Return the files that `name` can denote, relative to any of `directories`."""
        posix_name = name.replace("\\", "/")
        if posix_name.startswith("/") or "../" in posix_name:
            paths = {normalize_path(directory / posix_name) for directory in directories}
            if existing_paths := sorted(filter(os.path.isfile, paths)):
                return existing_paths
        suffixes = list(filter(None, list_path_suffixes(name)))
        if suffixes and _UPLOAD_PREFIX.match(file_name := suffixes[0][-1]):
            suffixes.append([_UPLOAD_PREFIX.sub("", file_name)])
        for *directory_names, file_name in suffixes:
            parents = directories
            for directory_name in directory_names:
                parents = self._find_entries(parents, directory_name, is_directory=True)
            if files := self._find_entries(parents, file_name, is_directory=False):
                return list(files)
        return []

    def _find_entries(self, parents: _Directories, name: str, is_directory: bool) -> _Directories:
        if parents not in self._listings:
            self._listings[parents] = _index_entries(parents)
        entries = self._listings[parents].get(_normalize_name(name), ())
        paths = tuple(path for path, kind in entries if kind == is_directory)
        return tuple(path for path in paths if path.name == name) or paths


def _index_entries(directories: _Directories) -> dict[str, list[tuple[Path, bool]]]:
    """Return (path, is_directory) by normalized name. A file is also listed by its stem."""
    listing = defaultdict(list)
    for directory in directories:
        if os.access(directory, os.R_OK | os.X_OK):
            for name, is_directory in list_entries(directory):
                path = directory / name
                for key in {name, name if is_directory else path.stem}:
                    listing[_normalize_name(key)].append((path, is_directory))
    return listing


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
