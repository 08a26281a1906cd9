"""List, add, rename and remove the classes of a workspace."""

import unicodedata
from pathlib import Path

from edgeadapt.data.class_mapping import normalize_class_name
from edgeadapt_runtime.errors import EdgeAdaptError
from edgeadapt_runtime.image.discovery import is_ignored_file, iter_images
from edgeadapt_runtime.workspace import SUPPORT_SPLIT, VALIDATION_SPLIT, Workspace, WorkspaceState

MAX_CLASS_NAME_BYTES = 120


def list_classes(workspace: Workspace, state: WorkspaceState) -> dict[str, str]:
    """Return the stored classes, then the predicted ones, then those that are only directories.

    Returns:
        The names by `normalize_class_name`. The spelling of a directory takes precedence.
    """
    predicted_names = sorted({prediction.label for prediction in state.predictions.values()})
    names: dict[str, str] = {}
    for name in (*state.class_names, *predicted_names):
        names.setdefault(normalize_class_name(name), name)
    return names | {
        normalize_class_name(path.name): path.name for path in _list_class_directories(workspace)
    }


class ClassList:
    """The classes of `workspace`. It is not thread-safe.

    A class keeps its index, and so its key and its button, for the lifetime of this object.
    """

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._slots: list[str | None] = []

    def read_slots(self, state: WorkspaceState) -> list[str | None]:
        """Return the class names, with None at the index of each class that was removed."""
        names = list_classes(self._workspace, state)
        self._slots = [name and names.pop(normalize_class_name(name), None) for name in self._slots]
        self._slots += names.values()
        return list(self._slots)

    def add_class(self, name: str) -> None:
        """Add a class, unless `name` matches an existing one."""
        name = unicodedata.normalize("NFC", name.strip())
        _check_class_name(name)
        with self._workspace.edit_state() as state:
            self.read_slots(state)
            if self._find_index(name) is None:
                self._slots.append(name)
            self._store_names(state)

    def get_directory_name(self, name: str) -> str:
        """Return the spelling of an existing class, and store it, so it outlasts its images."""
        state = self._workspace.read_state()
        self.read_slots(state)
        directory_name = self._slots[self._get_index(name)] or ""
        _check_class_name(directory_name)
        if directory_name not in state.class_names:
            self.add_class(directory_name)
        return directory_name

    def rename_class(self, name: str, new_name: str) -> dict[Path, Path]:
        """Rename a class, its directories and its predictions, and return the directories' moves.

        Raises:
            EdgeAdaptError: `new_name` is invalid, or is another class. Classes are never merged,
                because that could not be reversed.
        """
        new_name = unicodedata.normalize("NFC", new_name.strip())
        _check_class_name(new_name)
        with self._workspace.edit_state() as state:
            self.read_slots(state)
            index = self._get_index(name)
            if self._find_index(new_name) not in (None, index):
                raise EdgeAdaptError(f"The class {new_name!r} exists. Choose another name.")
            moves = {path: path.with_name(new_name) for path in self._find_directories(name)}
            if len(set(moves.values())) < len(moves):
                raise EdgeAdaptError(f"{name!r} has directories of two spellings. Merge them.")
            for source, destination in moves.items():
                source.rename(destination)
            for file_name in _list_predicted_files(state, name):
                state.predictions[file_name] = state.predictions[file_name]._replace(label=new_name)
            self._slots[index] = new_name
            self._store_names(state)
        return moves

    def remove_class(self, name: str) -> None:
        """Remove a class and its predictions, or raise `EdgeAdaptError` if it has images."""
        with self._workspace.edit_state() as state:
            self.read_slots(state)
            index = self._get_index(name)
            directories = self._find_directories(name)
            if any(any(iter_images(directory)) for directory in directories):
                raise EdgeAdaptError(f"The class {name!r} has images. Relabel or skip them first.")
            for directory in directories:
                directory.rmdir()
            for file_name in _list_predicted_files(state, name):
                del state.predictions[file_name]
            self._slots[index] = None
            self._store_names(state)

    def _find_index(self, name: str) -> int | None:
        keys = [other and normalize_class_name(other) for other in self._slots]
        key = normalize_class_name(name)
        return keys.index(key) if key in keys else None

    def _get_index(self, name: str) -> int:
        if (index := self._find_index(name)) is None:
            raise EdgeAdaptError(f"There is no class {name!r}. It may have been renamed.")
        return index

    def _find_directories(self, name: str) -> list[Path]:
        return [
            path
            for path in _list_class_directories(self._workspace)
            if normalize_class_name(path.name) == normalize_class_name(name)
            and self._workspace.contains(path.parent)
        ]

    def _store_names(self, state: WorkspaceState) -> None:
        state.class_names = list(filter(None, self._slots))


def _list_class_directories(workspace: Workspace) -> list[Path]:
    return [
        path
        for split in (VALIDATION_SPLIT, SUPPORT_SPLIT)
        for path in sorted((workspace.root / split.labeled).glob("*/"))
        if path.is_dir() and not is_ignored_file(path)
    ]


def _list_predicted_files(state: WorkspaceState, class_name: str) -> list[str]:
    return [
        file_name
        for file_name, prediction in state.predictions.items()
        if normalize_class_name(prediction.label) == normalize_class_name(class_name)
    ]


def _check_class_name(name: str) -> None:
    """Raise unless `name` is a directory name that `fit` reads as a class."""
    is_valid = (
        name.isprintable()
        and {"/", "\\"}.isdisjoint(name)
        and not is_ignored_file(Path(name))
        and 0 < len(name.encode()) <= MAX_CLASS_NAME_BYTES
    )
    if not is_valid:
        raise EdgeAdaptError(
            f"{name!r} cannot be a class directory. Use a name of at most {MAX_CLASS_NAME_BYTES} "
            "bytes, with no slash, no leading dot and no text-file extension."
        )
