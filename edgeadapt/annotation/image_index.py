"""Give each image of a workspace an id that follows the file when it is labeled."""

import contextlib
import itertools
from pathlib import Path
from typing import NamedTuple

from edgeadapt_runtime.workspace import SUPPORT_SPLIT, VALIDATION_SPLIT, SplitDirectories, Workspace

SPLIT_BY_DIRECTORY = {
    directory_name: split for split in (SUPPORT_SPLIT, VALIDATION_SPLIT) for directory_name in split
}


class Annotation(NamedTuple):
    """An image's `status`, a field name of `SplitDirectories`, and its class if it is labeled."""

    status: str
    label: str | None = None


class _FileVersion(NamedTuple):
    path: Path
    size: int
    modification_time: int


class ImageIndex:
    """The images of `workspace` by id. It is not thread-safe.

    An id is never reused, and a file that another program moves or replaces gets a new one. A
    request can therefore refer only to the image that the page displayed.
    """

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._files: dict[int, _FileVersion] = {}
        self._new_ids = itertools.count(1)

    def scan_images(self) -> dict[int, Path]:
        """Read the workspace's directories, and return the path of each image by id."""
        known_ids = {file: image_id for image_id, file in self._files.items()}
        files = filter(None, map(_read_version, self._workspace.list_images(*SPLIT_BY_DIRECTORY)))
        self._files = {known_ids.get(file) or next(self._new_ids): file for file in files}
        return {image_id: file.path for image_id, file in self._files.items()}

    def find_path(self, image_id: int) -> Path | None:
        """Return an image's path, or None if it has changed or links outside the workspace."""
        file = self._files.get(image_id)
        if file and file == _read_version(file.path) and self._workspace.contains(file.path):
            return file.path
        return None

    def record_move(self, image_id: int, destination: Path) -> None:
        """Keep the id of an image that has been renamed to `destination`."""
        self._files[image_id] = self._files[image_id]._replace(path=destination)

    def record_directory_move(self, source: Path, destination: Path) -> None:
        """Keep the ids of the images in a directory that has been renamed."""
        for image_id, file in self._files.items():
            if file.path.is_relative_to(source):
                self.record_move(image_id, destination / file.path.relative_to(source))


def read_annotation(workspace: Workspace, path: Path) -> tuple[SplitDirectories, Annotation]:
    """Return the split of an image and its annotation, which its directory determines."""
    directory_name, *subpath = path.parts[len(workspace.root.parts) :]
    split = SPLIT_BY_DIRECTORY[directory_name]
    if directory_name == split.labeled and len(subpath) > 1:
        return split, Annotation("labeled", subpath[0])
    return split, Annotation("skipped" if directory_name == split.skipped else "pending")


def _read_version(path: Path) -> _FileVersion | None:
    with contextlib.suppress(OSError):
        status = path.stat()
        return _FileVersion(path, status.st_size, status.st_mtime_ns)
    return None
