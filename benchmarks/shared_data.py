"""Locate the benchmarks' datasets and source models, and copy samples of the datasets.

They are in `$EDGEADAPT_SHARED`, or else in the `shared` directory beside the repository.
"""

import os
import random
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from edgeadapt.data.image_folder import scan_image_folder

SHARED_DIRECTORY = Path(
    os.environ.get("EDGEADAPT_SHARED", Path(__file__).resolve().parents[2] / "shared")
)
DATA_DIRECTORY = SHARED_DIRECTORY / "data"
MODELS_DIRECTORY = SHARED_DIRECTORY / "models"
OFFICE_DIRECTORY = DATA_DIRECTORY / "office31"
PARKING_SOURCE_DIRECTORY = DATA_DIRECTORY / "parking" / "a"
PACS_DOMAINS = ("art_painting", "cartoon", "photo", "sketch")
# The source model of each camera task, or None if it has none.
CAMERA_MODELS = {
    "karoo-b02": "karoo-source",
    "karoo-b03": "karoo-source",
    "pklot-pucpr": "parking-a",
    "pklot-ufpr04": "parking-a",
    "tiles": None,
    "digits": None,
}


class DomainPaths(NamedTuple):
    """The directories of one target domain.

    Attributes:
        model: A source model that was trained without this domain, in timm's format.
        train: The images from which support sets are sampled, one subdirectory per class.
        test: The test images, one subdirectory per class.
    """

    model: Path
    train: Path
    test: Path


def get_domain_paths(domain: str) -> DomainPaths:
    """Return the directories of a PACS domain, or those of parking camera B for "parking"."""
    if domain == "parking":
        model_directory = MODELS_DIRECTORY / "parking-a"
        data_directory = DATA_DIRECTORY / "parking" / "b"
    else:
        model_directory = MODELS_DIRECTORY / f"pacs-{domain}"
        data_directory = DATA_DIRECTORY / "pacs" / domain
    return DomainPaths(model_directory, data_directory / "train", data_directory / "test")


def write_image_folder(class_paths: Mapping[str, Sequence[Path]], output_directory: Path) -> Path:
    """Replace `output_directory` with one subdirectory of copied images per class; return it."""
    shutil.rmtree(output_directory, ignore_errors=True)
    for class_name, paths in class_paths.items():
        (output_directory / class_name).mkdir(parents=True)
        for path in paths:
            shutil.copyfile(path, output_directory / class_name / path.name)
    return output_directory


def sample_support_set(
    train_directory: Path, shots_per_class: int, seed: int, output_directory: Path
) -> Path:
    """Copy up to `shots_per_class` random images per class to `output_directory`; return it."""
    rng = random.Random(seed)
    class_paths = {
        class_name: rng.sample(paths, min(shots_per_class, len(paths)))
        for class_name, paths in scan_image_folder(train_directory).items()
    }
    return write_image_folder(class_paths, output_directory)
