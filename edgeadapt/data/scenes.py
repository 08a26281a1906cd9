"""Group labeled images into scenes: one frame, one burst, one visit or one object.

Images of one scene are not independent evidence, so they stay in one cross-validation fold.
"""

import contextlib
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

import torch
from PIL import ExifTags, Image
from torch import Tensor
from torch.nn import functional as F

from edgeadapt.data.dataset import ImageDataset
from edgeadapt.data.duplicates import compute_thumbnails, group_near_duplicates

# The longest visit, in seconds and in steps of a file counter.
_MAX_SPANS = {"time": 300.0, "counter": 20.0}
# A visit also covers at most this fraction of the range of all images. Files that are simply
# numbered from 1, or frames from a short video, are therefore not one visit.
_MAX_RANGE_FRACTION = 0.05
# Both the embeddings and the thumbnails of two images of one object correlate at least this much.
_MIN_SIMILARITY = 0.6
_THUMBNAIL_SIDE = 16
# Links would chain a densely sampled class into one scene. They stop at the larger of these sizes.
_MAX_SCENE_SIZE = 10
_MAX_SCENE_FRACTION = 0.2

_NAME_TIME_PATTERN = re.compile(
    r"(?:(20\d\d)[-_]?(\d\d)[-_]?(\d\d)[-_T ]?|(?<!\d)(?=\d\dh))(\d\d)[-_.:h]?(\d\d)[-_.:m]?(\d\d)"
)
_COUNTER_PATTERN = re.compile(r"(.*\D|)(\d{3,12})(?!\d)")


def group_scenes(dataset: ImageDataset, embeddings: Tensor | None = None) -> Tensor:
    """Link images of one class that are near-duplicates, close in time or file order, or similar.

    The boxes of one image are always linked, so a scene can have several classes.

    Args:
        dataset: The labeled images.
        embeddings: Features that preserve the layout of each image, shape (N, D). None skips the
            similarity test.

    Returns:
        int64 scene ids from 0, shape (N,).
    """
    from scipy.cluster.hierarchy import DisjointSet

    targets = dataset.targets.tolist()
    scenes = DisjointSet(range(len(dataset)))
    image_ids = [sample.path if sample else index for index, sample in enumerate(dataset.samples)]
    for first, second in _link_equal_ids(image_ids):
        scenes.merge(first, second)
    # Nearly any two frames of a fixed camera share a box, which would chain them all.
    has_boxes = any(sample and sample.box for sample in dataset.samples)
    max_size = len(dataset) * (_MAX_SCENE_FRACTION if has_boxes else 1)
    duplicate_ids = group_near_duplicates(dataset.images, dataset.targets).tolist()
    for first, second in _link_equal_ids(duplicate_ids):
        if scenes.subset_size(first) + scenes.subset_size(second) <= max(max_size, _MAX_SCENE_SIZE):
            scenes.merge(first, second)
    paths = [item.path if item and not item.memory_image else None for item in dataset.samples]
    links = _link_visits(paths, targets)
    if embeddings is not None:
        links = itertools.chain(links, _link_similar_images(dataset, embeddings))
    max_sizes = (_MAX_SCENE_FRACTION * dataset.targets.bincount()).clamp(min=_MAX_SCENE_SIZE)
    for first, second in links:
        if scenes.subset_size(first) + scenes.subset_size(second) <= max_sizes[targets[first]]:
            scenes.merge(first, second)
    roots = torch.tensor([scenes[index] for index in range(len(dataset))])
    return roots.unique(return_inverse=True)[1]


def _link_equal_ids(ids: Sequence[Hashable]) -> Iterator[tuple[int, int]]:
    """Yield (the previous index with the same id, index)."""
    previous_indices: dict[Hashable, int] = {}
    for index, key in enumerate(ids):
        if key in previous_indices:
            yield previous_indices[key], index
        previous_indices[key] = index


def _link_visits(paths: Sequence[Path | None], targets: list[int]) -> Iterator[tuple[int, int]]:
    """Yield (first image of a visit, later image of it)."""
    sequences: dict[tuple[str, str], list[tuple[float, int]]] = defaultdict(list)
    names = [path.name for path in set(paths) if path]
    # Files that are numbered within each class have been renamed, so their numbers mean nothing.
    has_counter = len(set(names)) == len(names)
    read_capture_time = functools.cache(_read_capture_time)
    for index, path in enumerate(paths):
        if path is None:
            continue
        if (seconds := read_capture_time(path)) is not None:
            sequences["time", ""].append((seconds, index))
        elif has_counter and (match := _COUNTER_PATTERN.match(path.stem)):
            sequences["counter", match[1]].append((int(match[2]), index))
    for (kind, _), entries in sequences.items():
        entries.sort()
        max_span = min(_MAX_SPANS[kind], _MAX_RANGE_FRACTION * (entries[-1][0] - entries[0][0]))
        visit_starts: dict[int, tuple[float, int]] = {}
        for position, index in entries:
            start = visit_starts.get(targets[index])
            if start and position - start[0] < max_span:
                yield start[1], index
            else:
                visit_starts[targets[index]] = (position, index)


def _read_capture_time(path: Path) -> float | None:
    """Return the seconds in the file's name or EXIF data. A copy changes its modification time."""
    if match := _NAME_TIME_PATTERN.search(path.stem):
        year, month, day, hours, minutes, seconds = (int(text or 1) for text in match.groups())
        with contextlib.suppress(ValueError):
            midnight = datetime(year, month, day, tzinfo=UTC).timestamp()
            return midnight + 3600 * hours + 60 * minutes + seconds
    # Damaged metadata can raise anything, and must not block an image whose pixels are good.
    with contextlib.suppress(Exception), Image.open(path) as image:
        text = image.getexif().get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal]
        return datetime.strptime(text, "%Y:%m:%d %H:%M:%S").replace(tzinfo=UTC).timestamp()
    return None


def _link_similar_images(dataset: ImageDataset, embeddings: Tensor) -> Iterator[tuple[int, int]]:
    """Yield (the most similar earlier image of the class, image) where the two are similar."""
    channels = compute_thumbnails(dataset.images, _THUMBNAIL_SIDE).view(len(dataset), 3, -1)
    thumbnails = F.normalize((channels - channels.mean(2, keepdim=True)).flatten(1))
    embeddings = F.normalize(embeddings - embeddings.mean(0))
    for target in dataset.targets.unique():
        members = (dataset.targets == target).nonzero()[:, 0]
        similarity = embeddings[members] @ embeddings[members].T
        similarity = similarity.minimum(thumbnails[members] @ thumbnails[members].T)
        values, nearest = similarity.tril(-1).max(1)
        is_similar = values >= _MIN_SIMILARITY
        yield from torch.stack([members[nearest], members], 1)[is_similar].tolist()
