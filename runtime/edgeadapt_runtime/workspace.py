"""The workspace: the directory that `collect` and `serve` fill, and that `label` sorts.

The directory that contains an image determines its annotation status and its label, so a file
manager can label images too. `.notes.json` holds auxiliary state, and never a label.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from edgeadapt_runtime.errors import EdgeAdaptError
from edgeadapt_runtime.image.discovery import iter_images
from edgeadapt_runtime.utils.atomic_files import (
    replace_file_keeping_previous,
    write_file_atomically,
    write_temporary_file,
)
from edgeadapt_runtime.utils.text import summarize_error


class SplitDirectories(NamedTuple):
    """The directory of a data split for each annotation status."""

    pending: str
    labeled: str
    skipped: str


SUPPORT_SPLIT = SplitDirectories("to-label", "shots", "skipped")
VALIDATION_SPLIT = SplitDirectories("validation-to-label", "validation", "validation-skipped")
UNLABELED_DIRECTORY = "unlabelled"
REFERENCE_FRAME_FILE = "frame.jpg"
REGIONS_FILE = "regions.json"
PREVIOUS_REGIONS_FILE = "regions-previous.json"
STATE_FILE = ".notes.json"
LOCK_FILE = ".lock"

# Up to release 0.3.0, the pool ended and validation started at these fractions of a run.
_LEGACY_POOL_END_FRACTION = 0.78
_LEGACY_VALIDATION_START_FRACTION = 0.8


class Prediction(NamedTuple):
    """The top-1 class of an image, and its probability."""

    label: str
    score: float


class Interval(NamedTuple):
    """The time from `start` up to `end`, in seconds. In a directory, time is a file's index."""

    start: float
    end: float


@dataclass
class SourceHistory:
    """What `collect` has done with one recording.

    Attributes:
        read: The time that its runs have covered. What is not held out may be in the pool.
        held_out: The blocks of that time that never enter the pool.
    """

    read: list[Interval] = field(default_factory=list)
    held_out: list[Interval] = field(default_factory=list)


@dataclass
class WorkspaceState:
    """The contents of `.notes.json`. `to_json` and `from_json` define the stored keys.

    Attributes:
        class_names: The classes in a stable order, including those that have no image yet.
        model_class_names: The classes of the model that `model_arguments` names.
        model_arguments: The arguments of `edgeadapt fit` that describe the model and its input,
            as alternating flags and values.
        regions: The regions that the images were cropped to, as `Regions.to_json` returns them.
            None if the images are full frames.
        sources: The history of each recording, by source id.
        screen_times: For each file name, how long its view was on screen, relative to the mean
            image of its run. A missing name counts as 1.
        group_ids: For each file name, its cluster of similar images.
        predictions: For each file name, the model's prediction.
    """

    class_names: list[str] = field(default_factory=list)
    model_class_names: list[str] = field(default_factory=list)
    model_arguments: list[str] = field(default_factory=list)
    regions: dict[str, Any] | None = None
    sources: dict[str, SourceHistory] = field(default_factory=dict)
    screen_times: dict[str, float] = field(default_factory=dict)
    group_ids: dict[str, int] = field(default_factory=dict)
    predictions: dict[str, Prediction] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        """Return the stored representation."""
        return {
            "classes": self.class_names,
            "model_classes": self.model_class_names,
            "model": self.model_arguments,
            "regions": self.regions,
            "sources": {
                source_id: {"read": history.read, "held_out": history.held_out}
                for source_id, history in self.sources.items()
            },
            "screen_times": self.screen_times,
            "groups": self.group_ids,
            "guesses": {name: [label, score] for name, (label, score) in self.predictions.items()},
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> WorkspaceState:
        """Parse the stored representation. Missing keys are empty, and unknown keys are ignored."""
        predictions = dict(stored.get("guesses", {}))
        return cls(
            class_names=list(stored.get("classes", [])),
            model_class_names=list(stored.get("model_classes", [])),
            model_arguments=list(stored.get("model", [])),
            regions=stored.get("regions"),
            sources={
                source_id: SourceHistory(
                    _parse_intervals(record["read"]), _parse_intervals(record["held_out"])
                )
                for source_id, record in stored.get("sources", {}).items()
            },
            screen_times={
                name: float(value) for name, value in stored.get("screen_times", {}).items()
            },
            group_ids=dict(stored.get("groups", {})),
            predictions={name: Prediction(*values) for name, values in predictions.items()},
        )

    def add_groups(self, group_ids: Mapping[str, int]) -> None:
        """Add zero-based `group_ids` by file name, offset so that no existing id is reused."""
        offset = max(self.group_ids.values(), default=-1) + 1
        self.group_ids |= {name: offset + group_id for name, group_id in group_ids.items()}


def _parse_intervals(pairs: Iterable[Any]) -> list[Interval]:
    return [Interval(float(start), float(end)) for start, end in pairs]


def _migrate_sources(
    stored: Mapping[str, Any], validation_paths: list[Path]
) -> dict[str, SourceHistory]:
    """Convert the `pooled` and `held` timestamps of release 0.3.0 to intervals.

    `held` has only the start of the validation range. The end is that of the first run, unless a
    longer run took validation frames after it, which their file names show.
    """
    sources = {
        source_id: SourceHistory([Interval(0, float(pool_end))])
        for source_id, pool_end in stored.get("pooled", {}).items()
    }
    for source_id, validation_start in stored.get("held", {}).items():
        run_end = validation_start / _LEGACY_VALIDATION_START_FRACTION
        start = _LEGACY_POOL_END_FRACTION * run_end
        video_stem = Path(source_id.rpartition(" ")[0]).stem
        # A file name keeps only the end of a long stem.
        pattern = re.compile(re.escape(video_stem[-40:].lstrip(".")) + r"_(\d+)h(\d+)m([\d.]+)s")
        matches = filter(None, (pattern.search(path.name) for path in validation_paths))
        times = [3600 * int(match[1]) + 60 * int(match[2]) + float(match[3]) for match in matches]
        last_time = max(times, default=0)
        end = run_end if last_time < run_end else last_time + validation_start - start
        sources[source_id] = SourceHistory([Interval(0, end)], [Interval(start, end)])
    return sources


class Workspace:
    """File operations on the workspace at `root`. None of them overwrites an image."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def list_images(self, *directory_names: str) -> list[Path]:
        """Return the images under the named subdirectories, ignoring those that do not exist."""
        directories = (self.root / name for name in directory_names)
        return [
            path
            for directory in filter(Path.is_dir, directories)
            for path in iter_images(directory)
        ]

    def contains(self, path: Path) -> bool:
        """Return whether `path` is inside the workspace after resolving symbolic links."""
        return path.resolve().is_relative_to(self.root.resolve())

    def create_lock(self) -> FileLock:
        """Return a lock that excludes other threads and processes. It is not reentrant."""
        return FileLock(self.root / LOCK_FILE)

    def write_file(self, content: bytes, destination: Path) -> Path:
        """Create a file atomically, and return its path. `destination` is as for `move_file`."""
        return self.move_file(write_temporary_file(self.root, content), destination)

    def write_regions_file(self, content: bytes) -> Path:
        """Write `regions.json`, keep the previous version, and return the path."""
        path = self.root / REGIONS_FILE
        with self.create_lock():
            replace_file_keeping_previous(path, content, self.root / PREVIOUS_REGIONS_FILE)
        return path

    def move_file(self, source: Path, destination: Path) -> Path:
        """Rename a file, creating its new parent directory if necessary.

        Args:
            source: The file to move.
            destination: The new path. If it exists, -2, -3, ... is appended to its stem.

        Returns:
            The path that the file was moved to.

        Raises:
            EdgeAdaptError: `destination` resolves to a path outside the workspace.
        """
        if not self.contains(destination.parent):
            raise EdgeAdaptError(
                f"{destination.parent} is a symbolic link to a path outside {self.root}. "
                "Remove the link."
            )
        numbered_paths = (
            destination.with_stem(f"{destination.stem}-{number}") for number in itertools.count(2)
        )
        candidates = itertools.chain([destination], numbered_paths)
        # The lock prevents another writer from taking the name between the check and the rename.
        with self.create_lock():
            destination.parent.mkdir(parents=True, exist_ok=True)
            return source.rename(next(path for path in candidates if not os.path.lexists(path)))

    def read_state(self) -> WorkspaceState:
        """Return the stored state, or an empty one if there is no state file yet.

        Raises:
            EdgeAdaptError: The file is malformed. Treating it as empty would overwrite it, and let
                validation frames into the training data.
        """
        path = self.root / STATE_FILE
        try:
            stored = json.loads(path.read_bytes())
            state = WorkspaceState.from_json(stored)
            if "sources" not in stored:
                state.sources = _migrate_sources(stored, self.list_images(*VALIDATION_SPLIT))
        except FileNotFoundError:
            return WorkspaceState()
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise EdgeAdaptError(
                f"{path} is damaged: {summarize_error(error)}. Restore it, or delete it to keep "
                "the labels but lose the record of which frames are held out for validation."
            ) from error
        return state

    @contextlib.contextmanager
    def edit_state(self) -> Iterator[WorkspaceState]:
        """Yield the state under the lock, and store it atomically unless the block raises."""
        with self.create_lock():
            state = self.read_state()
            yield state
            write_file_atomically(self.root / STATE_FILE, json.dumps(state.to_json()).encode())

    def format_fit_command(self) -> str:
        """Return the shell command that runs `edgeadapt fit` on this workspace."""
        # Absolute paths work from any directory, and cannot be parsed as options.
        root = self.root.absolute()
        arguments = ["edgeadapt", "fit", "--support", str(root / SUPPORT_SPLIT.labeled)]
        arguments += self.read_state().model_arguments
        optional_directories = {
            "--unlabelled": root / UNLABELED_DIRECTORY,
            "--validation": root / VALIDATION_SPLIT.labeled,
        }
        for flag, directory in optional_directories.items():
            if directory.is_dir() and any(iter_images(directory)):
                arguments += [flag, str(directory)]
        return shlex.join(arguments)
