"""Scan a dataset in ImageFolder layout: one subdirectory of images per class.

This module does not import torch, so the command line can validate a dataset before loading it.
"""

import unicodedata
from pathlib import Path

from edgeadapt_runtime.errors import EdgeAdaptError
from edgeadapt_runtime.image.discovery import (
    MAX_FILES,
    collect_with_limit,
    iter_images,
    list_entries,
)
from edgeadapt_runtime.utils.text import format_list

MAX_CLASSES = 5_000
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar")


def scan_image_folder(directory: Path, max_images: int = MAX_FILES) -> dict[str, list[Path]]:
    """List the images of each class in `directory`.

    Args:
        directory: Contains one subdirectory per class. Each is searched recursively.
        max_images: Limit on the total number of images.

    Returns:
        The image paths by NFC-normalized class name, in sorted order. An empty class directory
        maps to an empty list.

    Raises:
        EdgeAdaptError: If the layout is wrong, there are no images, or a limit is exceeded.
    """
    example = directory / "CLASS" / "image.jpg"
    layout_hint = (
        f"Put the images in one subdirectory per class, as in {example}, or pass their labels as "
        "CSV, COCO JSON, a YOLO data.yaml or Pascal VOC."
    )
    if directory.is_file() and directory.suffix.lower() in _ARCHIVE_SUFFIXES:
        raise EdgeAdaptError(
            f"{directory} is an archive. Extract (unzip) it, and pass the extracted directory."
        )
    if not directory.is_dir():
        problem = "is not a directory" if directory.exists() else "does not exist"
        raise EdgeAdaptError(f"{directory} {problem}. {layout_hint}")
    entries = list_entries(directory)
    if file_names := [name for name, is_directory in entries if not is_directory]:
        raise EdgeAdaptError(
            f"{directory} has files in no class ({format_list(file_names, 3)}). {layout_hint}"
        )
    names = [name for name, _ in entries]
    if len(names) > MAX_CLASSES:
        raise EdgeAdaptError(
            f"{directory} exceeds the limit of {MAX_CLASSES:,} classes. {layout_hint}"
        )

    class_paths = {unicodedata.normalize("NFC", name): list[Path]() for name in names}
    ancestors = frozenset({directory.resolve()})
    samples = ((name, path) for name in names for path in iter_images(directory / name, ancestors))
    for name, path in collect_with_limit(samples, max_images, directory):
        class_paths[unicodedata.normalize("NFC", name)].append(path)
    if not any(class_paths.values()):
        raise EdgeAdaptError(f"{directory} contains no images. {layout_hint}")
    return class_paths
