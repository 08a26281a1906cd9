"""Create adaptation tasks: a source model, a support set, unlabelled images and a test set."""

import random
import shutil
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from edgeadapt.data.image_folder import scan_image_folder
from edgeadapt_runtime.image.discovery import iter_images
from shared_data import (
    CAMERA_MODELS,
    DATA_DIRECTORY,
    MODELS_DIRECTORY,
    OFFICE_DIRECTORY,
    PACS_DOMAINS,
    get_domain_paths,
    sample_support_set,
    write_image_folder,
)

MAX_UNLABELED_IMAGES = 450
UNLABELED_POOL_KINDS = ("frames", "lopsided", "unrelated")
TASK_NAME_HELP = (
    'A camera, a PACS domain, "parking" or "office". "NAME:partial" has support images of two '
    'classes only, and "DOMAIN:unshifted" has a source model that was trained on that PACS domain.'
)


@dataclass(frozen=True)
class AdaptationTask:
    """The inputs of one adaptation run.

    Attributes:
        model_directory: The source model, or None for the default backbone.
        support_directory: The support set, one subdirectory per class.
        unused_paths: Each class's images that are in neither the support set nor the test set.
        test_directory: The test set, one subdirectory per class.
    """

    model_directory: Path | None
    support_directory: Path
    unused_paths: dict[str, list[Path]]
    test_directory: Path


def create_task(name: str, shots_per_class: int, seed: int, work_directory: Path) -> AdaptationTask:
    """Sample a support set, and return the task that uses it.

    Args:
        name: The task, as `TASK_NAME_HELP` describes.
        shots_per_class: Number of support images of each class.
        seed: The seed of the sample.
        work_directory: Receives the copied images.
    """
    domain, _, variant = name.partition(":")
    if domain == "office":
        return _create_office_task(shots_per_class, work_directory)
    model_directory: Path | None
    if domain in CAMERA_MODELS:
        model_name = CAMERA_MODELS[domain]
        model_directory = MODELS_DIRECTORY / model_name if model_name else None
        train_directory = DATA_DIRECTORY / "cameras" / domain / "train"
        test_directory = train_directory.with_name("test")
    else:
        model_directory, train_directory, test_directory = get_domain_paths(domain)
    if variant == "unshifted":
        model_directory = get_domain_paths(PACS_DOMAINS[PACS_DOMAINS.index(domain) - 1]).model
    support_directory = sample_support_set(
        train_directory, shots_per_class, seed, work_directory / "shots"
    )
    if variant == "partial":
        class_directories = sorted(support_directory.iterdir())
        rng = random.Random(f"{domain}{seed}")
        for directory in rng.sample(class_directories, len(class_directories) - 2):
            shutil.rmtree(directory)
    unused_paths = {
        label: [path for path in paths if not (support_directory / label / path.name).exists()]
        for label, paths in scan_image_folder(train_directory).items()
    }
    return AdaptationTask(model_directory, support_directory, unused_paths, test_directory)


def _create_office_task(shots_per_class: int, work_directory: Path) -> AdaptationTask:
    """Split by file order, because consecutive files show the same object.

    The support set is the first files of each class, and the test set is the second half.
    """
    support_paths = {}
    unused_paths = {}
    test_paths = {}
    for label, paths in scan_image_folder(OFFICE_DIRECTORY / "webcam").items():
        train_paths = paths[: len(paths) // 2]
        support_paths[label] = train_paths[:shots_per_class]
        unused_paths[label] = train_paths[shots_per_class:]
        test_paths[label] = paths[len(paths) // 2 :]
    return AdaptationTask(
        model_directory=None,
        support_directory=write_image_folder(support_paths, work_directory / "shots"),
        unused_paths=unused_paths,
        test_directory=write_image_folder(test_paths, work_directory / "test"),
    )


def write_unlabeled_pool(
    task: AdaptationTask, kind: str, seed: int, output_directory: Path
) -> Path:
    """Replace `output_directory` with a sample of the task's unused images, and return it.

    Args:
        task: The task whose `unused_paths` are sampled.
        kind: "frames" keeps the class distribution; "lopsided" is 90% one class; in "unrelated",
            half of the images are out-of-distribution.
        seed: The seed of the sample.
        output_directory: Receives the images, numbered so that no name reveals a class.
    """
    rng = random.Random(seed)
    paths = [path for class_paths in task.unused_paths.values() for path in class_paths]
    rng.shuffle(paths)
    paths = paths[:MAX_UNLABELED_IMAGES]
    if kind == "lopsided":
        majority_paths = max(task.unused_paths.values(), key=len)
        minority_paths = [path for path in paths if path not in majority_paths][: len(paths) // 10]
        majority_count = len(paths) - len(minority_paths)
        paths = minority_paths + [
            majority_paths[index % len(majority_paths)] for index in range(majority_count)
        ]
    if kind == "unrelated":
        half_count = len(paths) // 2
        outlier_paths = rng.sample(list(iter_images(OFFICE_DIRECTORY / "amazon")), half_count)
        paths = paths[:half_count] + outlier_paths
    shutil.rmtree(output_directory, ignore_errors=True)
    output_directory.mkdir()
    for index, path in enumerate(paths):
        image = Image.open(path).convert("RGB")
        if path in paths[:index]:  # Crop a repeated image, to imitate an adjacent video frame.
            left = rng.randrange(1, image.width // 12)
            top = rng.randrange(1, image.height // 12)
            image = image.crop((left, top, image.width, image.height))
        image.save(output_directory / f"{index}.png", compress_level=1)
    return output_directory
