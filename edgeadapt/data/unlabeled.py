"""Load a bounded, deduplicated random sample of unlabeled images from a directory or a video."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgeadapt.data.duplicates import THUMBNAIL_LENGTH, compute_thumbnails, has_matching_thumbnail
from edgeadapt.data.frame_sources import sample_video_frames
from edgeadapt_runtime.errors import EdgeAdaptError, ImageError, format_option
from edgeadapt_runtime.image.discovery import list_images
from edgeadapt_runtime.image.loader import iter_decoded_batches
from edgeadapt_runtime.image.preprocessing import Preprocessing
from edgeadapt_runtime.utils.progress import track_progress
from edgeadapt_runtime.utils.types import Uint8Array

# Training sees a few thousand augmented samples in total, so more images would only add teacher
# inference time.
MAX_UNLABELED_IMAGES = 1500
_MAX_MEMORY_BYTES = 512 << 20
# Looser than the duplicate tolerance: excluding an image wrongly costs little, whereas training on
# a validation image inflates the measured accuracy.
VALIDATION_MATCH_TOLERANCE = 20


@dataclass
class UnlabeledSummary:
    """What happened to the unlabeled images.

    Reading stops once there are enough images, so the other counts may not add up to `found`.

    Attributes:
        found: The number of files in the directory, or of frames in the video.
        used: The number of images that were loaded.
        duplicates: The number skipped as duplicates of a loaded image.
        in_validation: The number skipped because they match a validation image.
        unreadable: One error message per unreadable file.
        teacher: The name of the teacher, if one was used.
        teacher_skip_reason: Why the requested teacher was unavailable, if it was.
    """

    found: int = 0
    used: int = 0
    duplicates: int = 0
    in_validation: int = 0
    unreadable: list[str] = field(default_factory=list)
    teacher: str | None = None
    teacher_skip_reason: str | None = None

    def to_json(self) -> dict[str, Any]:
        """Return the `unlabelled` object of the fit report."""
        return {
            "found": self.found,
            "used": self.used,
            "duplicates": self.duplicates,
            "in_validation": self.in_validation,
            "unreadable": list(self.unreadable),
            "teacher": self.teacher,
            "teacher_skip_reason": self.teacher_skip_reason,
        }


def load_unlabeled_images(
    source: Path, preprocessing: Preprocessing, validation_images: Tensor | None, seed: int
) -> tuple[Tensor, UnlabeledSummary]:
    """Load distinct images in random order, up to a count and a memory limit.

    Args:
        source: A directory of images, or a video file.
        preprocessing: The crop and resize to apply.
        validation_images: uint8, shape (M, H, W, 3). Images that match one of these are skipped.
        seed: Seeds the order.

    Returns:
        uint8 images of shape (N, H, W, 3), where N may be 0, and a summary.

    Raises:
        EdgeAdaptError: If `source` does not exist or has no readable image.
    """
    if not (source.is_dir() or source.is_file()):
        raise EdgeAdaptError(
            f"{format_option('unlabelled', source)} does not exist. Pass a directory or a video."
        )
    image_shape = (preprocessing.height, preprocessing.width, 3)
    max_images = max(1, min(MAX_UNLABELED_IMAGES, _MAX_MEMORY_BYTES // math.prod(image_shape)))
    summary = UnlabeledSummary()
    rng = np.random.default_rng(seed)
    if source.is_dir():
        candidates = _iter_directory_images(source, preprocessing, rng, summary)
    else:
        candidates = _iter_video_frames(source, preprocessing, max_images, rng, summary)

    images = torch.empty((max_images, *image_shape), dtype=torch.uint8)
    thumbnails = torch.empty(max_images, THUMBNAIL_LENGTH)
    validation_thumbnails = None
    if validation_images is not None:
        validation_thumbnails = compute_thumbnails(validation_images)
    for candidate in candidates:
        images[summary.used] = torch.tensor(candidate)
        thumbnail = compute_thumbnails(images[summary.used, None])[0]
        if validation_thumbnails is not None and has_matching_thumbnail(
            thumbnail, validation_thumbnails, VALIDATION_MATCH_TOLERANCE
        ):
            summary.in_validation += 1
        elif has_matching_thumbnail(thumbnail, thumbnails[: summary.used]):
            summary.duplicates += 1
        else:
            thumbnails[summary.used] = thumbnail
            summary.used += 1
            if summary.used == max_images:
                break
    if len(summary.unreadable) == summary.found:
        raise ImageError(
            f"{format_option('unlabelled')} has no readable frame. {summary.unreadable[0]}"
        )
    return images[: summary.used], summary


def _iter_directory_images(
    directory: Path,
    preprocessing: Preprocessing,
    rng: np.random.Generator,
    summary: UnlabeledSummary,
) -> Iterator[Uint8Array]:
    """Decode the files lazily in random order, and record counts and errors in `summary`."""
    paths = list_images(directory)
    summary.found = len(paths)
    indices = track_progress(rng.permutation(len(paths)), "Reading unlabelled images")
    batches = iter_decoded_batches((paths[index] for index in indices), preprocessing.apply)
    for result in itertools.chain.from_iterable(batches):
        if isinstance(result, ImageError):
            summary.unreadable.append(str(result))
        else:
            yield result


def _iter_video_frames(
    path: Path,
    preprocessing: Preprocessing,
    max_images: int,
    rng: np.random.Generator,
    summary: UnlabeledSummary,
) -> Iterator[Uint8Array]:
    """Shuffle evenly spaced frames of a video, and record counts and errors in `summary`."""
    sample = sample_video_frames(path, preprocessing.apply, max_images)
    summary.found = sample.found_count
    if sample.error is not None:
        summary.unreadable.append(sample.error)
    return (sample.frames[index] for index in rng.permutation(len(sample.frames)))
