"""The annotation store: the workspace operations that the labeling page can request.

Labeling or skipping an image is one rename inside the workspace, so it is atomic.
"""

import contextlib
import functools
import json
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from edgeadapt.annotation.class_list import ClassList
from edgeadapt.annotation.image_index import Annotation, ImageIndex, read_annotation
from edgeadapt.data.class_mapping import normalize_class_name
from edgeadapt_runtime.errors import EdgeAdaptError, check_choice
from edgeadapt_runtime.image.regions import Regions
from edgeadapt_runtime.workspace import (
    REFERENCE_FRAME_FILE,
    REGIONS_FILE,
    SUPPORT_SPLIT,
    VALIDATION_SPLIT,
    SplitDirectories,
    Workspace,
    WorkspaceState,
)

_MAX_REMEMBERED_BATCHES = 64


class AnnotationStore:
    """Reads and changes the labels, classes and regions of `workspace`. It is thread-safe."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self._images = ImageIndex(workspace)
        self._classes = ClassList(workspace)
        self._lock = threading.Lock()
        self._errors_by_batch: dict[str, list[str]] = {}

    def get_state(self) -> dict[str, Any]:
        """Return all the `items` and `classes` that the page displays."""
        with self._lock:
            return self._describe_state(self._images.scan_images())

    def apply_changes(self, batch_id: str, changes: Sequence[Any]) -> dict[str, Any]:
        """Apply changes in order. One that fails does not stop the others.

        Args:
            batch_id: A unique id. A batch that is sent again, because its response was lost, is
                not applied again.
            changes: Objects as `static/workspace.js` describes them.

        Returns:
            The `errors`, all `classes`, and the `items` that the changes may have affected.
        """
        with self._lock:
            if batch_id not in self._errors_by_batch:
                self._errors_by_batch[batch_id] = self._apply_batch(changes)
                if len(self._errors_by_batch) > _MAX_REMEMBERED_BATCHES:
                    del self._errors_by_batch[next(iter(self._errors_by_batch))]
            errors = self._errors_by_batch[batch_id]
            is_complete = bool(errors) or any(change["type"] != "move" for change in changes)
            paths: Mapping[int, Path | None] = (
                self._images.scan_images()
                if is_complete
                else {change["id"]: self._images.find_path(change["id"]) for change in changes}
            )
            return self._describe_state(paths) | {"errors": errors, "partial": not is_complete}

    def find_image(self, image_id: int) -> Path | None:
        """Return the file of `image_id`, or None if it has changed or is outside the workspace."""
        with self._lock:
            return self._images.find_path(image_id)

    def find_reference_frame(self) -> Path | None:
        """Return the frame to draw regions on: `frame.jpg`, or else the first pending image."""
        candidates = [self.workspace.root / REFERENCE_FRAME_FILE]
        candidates += self.workspace.list_images(SUPPORT_SPLIT.pending)[:1]
        return next(filter(self.workspace.contains, filter(Path.is_file, candidates)), None)

    def get_regions(self) -> dict[str, Any]:
        """Return the regions that are `saved`, and those `in_use` for the workspace's images."""
        saved_regions = None
        with contextlib.suppress(EdgeAdaptError):
            saved_regions = Regions.load(self.workspace.root / REGIONS_FILE).to_json()
        return {"saved": saved_regions, "in_use": self.workspace.read_state().regions}

    def save_regions(self, regions_json: Any) -> Path:
        """Validate and write `regions.json`, keep any previous version, and return the path."""
        content = json.dumps(Regions.from_json(regions_json).to_json(), indent=1).encode()
        return self.workspace.write_regions_file(content)

    def _apply_batch(self, changes: Sequence[Any]) -> list[str]:
        # Cached, because it reads the state file, and a batch can label thousands of images.
        get_directory_name = functools.cache(self._classes.get_directory_name)
        errors = []
        for change in changes:
            try:
                if not self._apply_move(change, get_directory_name):
                    get_directory_name.cache_clear()
                    self._apply_class_change(change)
            except (EdgeAdaptError, OSError) as error:
                errors.append(str(error))
        return list(dict.fromkeys(errors))

    def _apply_move(self, change: Any, get_directory_name: Callable[[str], str]) -> bool:
        """Apply `change` if it is a move, and return whether it is one."""
        match change:
            case {
                "type": "move",
                "id": int(image_id),
                "before": {"status": str(old_status), "label": str() | None as old_label},
                "after": {"status": str(status), "label": str() | None as label},
            }:
                check_choice("status", status, SplitDirectories._fields)
                label = get_directory_name(label or "") if status == "labeled" else None
                self._move_image(
                    image_id, Annotation(old_status, old_label), Annotation(status, label)
                )
                return True
        return False

    def _apply_class_change(self, change: Any) -> None:
        match change:
            case {"type": "add-class", "name": str(name)}:
                self._classes.add_class(name)
            case {"type": "rename-class", "name": str(name), "newName": str(new_name)}:
                for source, destination in self._classes.rename_class(name, new_name).items():
                    self._images.record_directory_move(source, destination)
            case {"type": "remove-class", "name": str(name)}:
                self._classes.remove_class(name)
            case _:
                raise EdgeAdaptError("A change has an unknown type or a field of the wrong type.")

    def _move_image(self, image_id: int, before: Annotation, after: Annotation) -> None:
        """Move an image within its split, provided that it still has the annotation `before`."""
        conflict = EdgeAdaptError("An image had been moved elsewhere, so it was not changed.")
        if (source := self._images.find_path(image_id)) is None:
            raise conflict
        split, current = read_annotation(self.workspace, source)
        if _is_same_annotation(current, after):
            return
        if not _is_same_annotation(current, before):
            raise conflict
        directory = self.workspace.root / getattr(split, after.status) / (after.label or "")
        destination = self.workspace.move_file(source, directory / source.name)
        self._images.record_move(image_id, destination)
        if current.label:
            # Remove the class directory if it is now empty, because `fit` rejects an empty one.
            with contextlib.suppress(OSError), self.workspace.create_lock():
                source.parent.rmdir()

    def _describe_state(self, paths: Mapping[int, Path | None]) -> dict[str, Any]:
        state = self.workspace.read_state()
        slots = self._classes.read_slots(state)
        spellings = {normalize_class_name(name): name for name in filter(None, slots)}

        @functools.cache
        def get_spelling(name: str) -> str:
            return spellings.get(normalize_class_name(name), name)

        items = [
            {"id": image_id, **self._describe_image(path, state, get_spelling)}
            for image_id, path in paths.items()
            if path
        ]
        return {"items": items, "classes": slots}

    def _describe_image(
        self, path: Path, state: WorkspaceState, get_spelling: Callable[[str], str]
    ) -> dict[str, Any]:
        split, annotation = read_annotation(self.workspace, path)
        # Showing a prediction would bias the labels that the model is evaluated on.
        prediction = None if split is VALIDATION_SPLIT else state.predictions.get(path.name)
        return {
            "name": path.name,
            "validation": split is VALIDATION_SPLIT,
            "status": annotation.status,
            "label": annotation.label and get_spelling(annotation.label),
            "group": state.group_ids.get(path.name),
            "prediction": prediction
            and {"label": get_spelling(prediction.label), "score": prediction.score},
        }


def _is_same_annotation(first: Annotation, second: Annotation) -> bool:
    first_key, second_key = (normalize_class_name(other.label or "") for other in (first, second))
    return first.status == second.status and first_key == second_key
