"""File names in a bundle directory, and how to distinguish them from the user's own files."""

import contextlib
import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from edgeadapt_runtime.bundle.schema import ENGINE_FILES, FORMAT_KEY, MANIFEST_FILE, MODEL_FILES
from edgeadapt_runtime.errors import BundleError

PRIVATE_DIRECTORY = "private"
WEIGHTS_FILE = f"{PRIVATE_DIRECTORY}/network.safetensors"
WEIGHTS_METADATA_KEY = "edgeadapt.network"
SAMPLES_FILE = f"{PRIVATE_DIRECTORY}/samples.safetensors"
REPORT_JSON_FILE = f"{PRIVATE_DIRECTORY}/report.json"
FINDINGS_FILE = f"{PRIVATE_DIRECTORY}/findings.json"
REPORT_HTML_FILE = f"{PRIVATE_DIRECTORY}/report.html"
# REPORT_HTML_FILE is not listed: it is rendered from FINDINGS_FILE, never copied.
PRIVATE_FILES = (WEIGHTS_FILE, SAMPLES_FILE, REPORT_JSON_FILE, FINDINGS_FILE)
SERVING_FILES = (*MODEL_FILES.values(), *ENGINE_FILES.values(), MANIFEST_FILE)

# Only a deployed copy has these. Its manifest records their SHA-256 under CLIENT_FILES_KEY.
LABELS_FILE = "labels.txt"
PREPROCESSING_FILE = "preprocessing.json"
TEST_IMAGE_FILE = "test-image.png"
TEST_SCORES_FILE = "test-scores.json"
CLIENT_FILES = (LABELS_FILE, PREPROCESSING_FILE, TEST_IMAGE_FILE, TEST_SCORES_FILE)
CLIENT_FILES_KEY = "client_files"


@dataclass(frozen=True)
class DirectoryLayout:
    """A kind of directory that edgeadapt writes and replaces.

    Attributes:
        name: What error messages call it.
        matches: Returns whether a directory is of this kind.
        list_generated_files: Returns the relative POSIX paths that are edgeadapt's in a directory.
        model_files: The files whose content identifies the model.
    """

    name: str
    matches: Callable[[Path], bool]
    list_generated_files: Callable[[Path], set[str]]
    model_files: tuple[str, ...]


def is_bundle(directory: Path) -> bool:
    """Return whether `directory` is a bundle. A damaged one counts, so `fit` can replace it."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        if FORMAT_KEY in json.loads((directory / MANIFEST_FILE).read_bytes()):
            return True
    return (directory / WEIGHTS_FILE).is_file() and (directory / SAMPLES_FILE).is_file()


def list_intact_client_files(directory: Path) -> set[str]:
    """Return the `CLIENT_FILES` in `directory` that have the checksum that its manifest records."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        checksums = json.loads((directory / MANIFEST_FILE).read_bytes())[CLIENT_FILES_KEY]
        return {
            name
            for name in CLIENT_FILES
            if (path := directory / name).is_file()
            and hashlib.sha256(path.read_bytes()).hexdigest() == checksums[name]
        }
    return set()


def _list_generated_files(directory: Path) -> set[str]:
    """Return the names that are edgeadapt's in a bundle, which may be damaged or incomplete.

    A file with a model's or an engine's name is the user's unless the manifest records it. In a
    deployed copy, so is everything in `private/`, and a client file that the user wrote or edited.
    """
    generated = {*SERVING_FILES, *list_intact_client_files(directory)}
    if (directory / WEIGHTS_FILE).exists() or (directory / SAMPLES_FILE).exists():
        generated.update(PRIVATE_FILES)
        if (directory / FINDINGS_FILE).exists():
            generated.add(REPORT_HTML_FILE)
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        variants = json.loads((directory / MANIFEST_FILE).read_bytes())["variants"]
        generated -= {file for name, file in MODEL_FILES.items() if name not in ("fp32", *variants)}
        generated -= {
            file for name, file in ENGINE_FILES.items() if not variants.get(name, {}).get("engine")
        }
    return generated


# `export` derives every other serving file from the fp32 model.
BUNDLE_LAYOUT = DirectoryLayout("bundle", is_bundle, _list_generated_files, (MODEL_FILES["fp32"],))


def list_user_files(directory: Path, layout: DirectoryLayout = BUNDLE_LAYOUT) -> list[Path]:
    """List the entries of a directory that edgeadapt did not write.

    Returns:
        Sorted paths of files and directories directly in `directory` or, unless that is a link, in
        its `private/`.
    """
    generated = layout.list_generated_files(directory)
    paths = list(directory.iterdir())
    private_directory = directory / PRIVATE_DIRECTORY
    if private_directory.is_symlink():
        paths.remove(private_directory)
    elif private_directory.is_dir():
        paths.remove(private_directory)
        paths += private_directory.iterdir()
    return sorted(path for path in paths if path.relative_to(directory).as_posix() not in generated)


def get_private_file(bundle_directory: Path, relative_path: str) -> Path:
    """Return the path of one of a bundle's `PRIVATE_FILES`.

    Raises:
        BundleError: The file is missing, as it is from a deployed copy.
    """
    path = bundle_directory / relative_path
    if not path.is_file():
        raise BundleError(
            f"{bundle_directory} has no {relative_path}, so it can only serve predictions. "
            "Use the bundle that `edgeadapt fit` wrote, not a copy made for deployment."
        )
    return path
