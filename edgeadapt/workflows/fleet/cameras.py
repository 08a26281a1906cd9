"""Find the cameras and their images, and record the inputs from which each bundle was made."""

import contextlib
import json
from dataclasses import replace
from pathlib import Path

from edgeadapt.data.labels.image_paths import normalize_path
from edgeadapt.data.labels.reading import read_label_set
from edgeadapt.workflows.fleet.hashing import hash_file_contents, hash_file_metadata
from edgeadapt.workflows.fleet.results import CameraResult
from edgeadapt.workflows.fleet.server_config import SERVER_CONFIG_FILE
from edgeadapt_runtime.bundle.manifest import read_variants
from edgeadapt_runtime.errors import EdgeAdaptError, format_option
from edgeadapt_runtime.image.discovery import is_ignored_file, iter_images
from edgeadapt_runtime.workspace import SUPPORT_SPLIT, UNLABELED_DIRECTORY, VALIDATION_SPLIT

# Both are in the output directory, beside the bundles.
REPORT_FILE = "fleet.html"
RECORDS_DIRECTORY = ".fleet"

_DIRECTORY_MISSPELLINGS = {
    "unlabeled": UNLABELED_DIRECTORY,
    "val": VALIDATION_SPLIT.labeled,
    "valid": VALIDATION_SPLIT.labeled,
}


def find_camera_names(root: Path) -> list[str]:
    """Return the sorted names of the subdirectories of `root`, or raise if none has shots."""
    entries = sorted(root.iterdir()) if root.is_dir() else []
    names = [entry.name for entry in entries if not entry.is_file() and not is_ignored_file(entry)]
    if not any((root / name / SUPPORT_SPLIT.labeled).is_dir() for name in names):
        example_path = root / "CAMERA" / SUPPORT_SPLIT.labeled / "CLASS"
        raise EdgeAdaptError(f"{root} contains no cameras. Put their images in {example_path}.")
    return names


class Camera:
    """A camera's input files, and its record under `.fleet/` in the output directory.

    Args:
        directory: The camera's directory, which has the layout of a workspace.
        output_directory: The directory of the fleet's bundles.
        config_key: The `key` of the run's `JobConfig`.
        use_unlabeled: Whether the images in `unlabelled/` are inputs.

    Attributes:
        name: The name of `directory`.
        bundle_directory: The path of the camera's bundle.
        files: The input images and label files, by POSIX path relative to `directory`.
        subdirectory_names: The subdirectories of `directory` that contain input images.

    Raises:
        EdgeAdaptError: The name is reserved, or the directory's layout is invalid.
    """

    def __init__(
        self, directory: Path, output_directory: Path, config_key: str, use_unlabeled: bool
    ) -> None:
        _check_directory_names(directory)
        self.directory = directory
        self.name = directory.name
        self.bundle_directory = output_directory / self.name
        self.files = _list_input_files(directory, use_unlabeled)
        self.subdirectory_names = {name.partition("/")[0] for name in self.files}
        self._record_path = output_directory / RECORDS_DIRECTORY / self.name
        self._config_key = config_key
        self._metadata_hash = hash_file_metadata(self.files)
        self._content_hash: str | None = None

    def read_previous_result(self) -> CameraResult | None:
        """Return the recorded result as "unchanged", or None if the camera must be adapted.

        The result is current if the options, the images and the bundle all match the record. The
        images are read only if their metadata has changed.
        """
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, EdgeAdaptError):
            record = json.loads(self._record_path.read_bytes())
            if record["recipe"] != self._config_key or record["seals"] != self._read_checksums():
                return None
            result = CameraResult.from_record(record["result"], self.bundle_directory)
            if record["glance"] != self._metadata_hash:
                if record["contents"] != self.hash_contents():
                    return None
                self.write_record(result)  # The next run then need not read the images.
            return replace(result, status="unchanged")
        return None

    def hash_contents(self) -> str:
        """Return the hash of the input images, as they were at the first call.

        Call this before adapting, so that an image modified meanwhile counts as a change.
        """
        if self._content_hash is None:
            self._content_hash = hash_file_contents(self.files)
        return self._content_hash

    def write_record(self, result: CameraResult) -> None:
        """Record `result`, after its bundle has been written.

        The write is not atomic: a missing or truncated record only makes the next run repeat the
        camera.
        """
        record = {
            "recipe": self._config_key,
            "glance": self._metadata_hash,
            "contents": self.hash_contents(),
            "seals": self._read_checksums(),
            "result": result.to_record(),
        }
        self._record_path.parent.mkdir(exist_ok=True)
        self._record_path.write_text(json.dumps(record), encoding="utf-8")

    def _read_checksums(self) -> dict[str, str]:
        """Return each variant's checksum, or raise if a model file does not match the manifest."""
        variants = read_variants(self.bundle_directory)
        for variant in variants.values():
            variant.check_stored_checksum()
        return {name: variant.checksum for name, variant in variants.items()}


def _check_directory_names(directory: Path) -> None:
    if directory.name in (REPORT_FILE, SERVER_CONFIG_FILE) or directory.name.endswith(".previous"):
        raise EdgeAdaptError(
            f"The name {directory.name} is reserved in {format_option('out')}. "
            "Rename the camera's directory."
        )
    for misspelling, expected_name in _DIRECTORY_MISSPELLINGS.items():
        if (directory / misspelling).is_dir():
            raise EdgeAdaptError(
                f"{directory / misspelling} would be ignored. Rename it to {expected_name}."
            )


def _list_input_files(directory: Path, use_unlabeled: bool) -> dict[str, Path]:
    paths = _list_labeled_files(directory / SUPPORT_SPLIT.labeled, "support")
    validation_directory = directory / VALIDATION_SPLIT.labeled
    if validation_directory.exists() and any(iter_images(validation_directory)):
        paths += _list_labeled_files(validation_directory, "validation")
    if use_unlabeled and (directory / UNLABELED_DIRECTORY).exists():
        paths += iter_images(directory / UNLABELED_DIRECTORY)
    # Slicing is much faster than Path.relative_to, which matters for a large unchanged fleet.
    prefix_length = len(directory.parts)
    return {"/".join(path.parts[prefix_length:]): path for path in paths}


def _list_labeled_files(directory: Path, option: str) -> list[Path]:
    """Return every file that a worker needs to read the labelled data in `directory`."""
    label_set = read_label_set(directory, option)
    if label_set.has_class_directories and label_set.root == directory:
        return label_set.image_files
    absolute_directory = normalize_path(directory.absolute())
    for path in (*label_set.label_files, *label_set.image_files):
        if not normalize_path(path.absolute()).is_relative_to(absolute_directory):
            raise EdgeAdaptError(f"{directory} refers to {path}, which is outside it. Move it in.")
    text_files = [
        path
        for path in sorted(directory.rglob("[!.]*"))
        if is_ignored_file(path) and path.is_file()
    ]
    return [*iter_images(directory), *text_files, *label_set.label_files]
