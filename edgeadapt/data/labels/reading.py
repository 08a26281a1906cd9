"""Read the labelled data that an option names, in any format, and select its splits."""

import itertools
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from edgeadapt.config import (
    MAX_SUPPORT_IMAGES,
    SUFFICIENT_SHOTS_PER_CLASS,
    LabeledData,
    LabeledImages,
)
from edgeadapt.data.image_folder import scan_image_folder
from edgeadapt.data.labels.assembly import assemble_label_set
from edgeadapt.data.labels.discovery import SplitSource, find_splits, list_table_files
from edgeadapt.data.labels.label_set import LabelSet
from edgeadapt.data.labels.memory import read_memory
from edgeadapt.data.labels.records import UNSPLIT
from edgeadapt.data.samples import Sample
from edgeadapt_runtime.image.discovery import MAX_FILES

# A fit on the maximum number of shots takes several gigabytes, so a sample is smaller.
_SAMPLED_SHOT_COUNT = 2000
# The splits that each option reads, in order of preference.
_SPLIT_PREFERENCES = {
    "support": ("train", UNSPLIT, "val", "test"),
    "validation": ("val", "test", UNSPLIT, "train"),
    "data": ("test", "val", UNSPLIT, "train"),
}


def read_label_set(source: LabeledData, option: str) -> LabelSet:
    """Return the samples of `source`, or of its split that suits `option`.

    Args:
        source: Class directories, a label file, a dataset's directory, or images in memory.
        option: "support", "validation", or "data" for a test set.

    Raises:
        EdgeAdaptError: The format is not recognized, a label is invalid, or an image is missing.
    """
    if isinstance(source, LabeledImages):
        return read_memory(source, option)
    path = Path(source)
    return _read_split(path, _find_splits(path), _SPLIT_PREFERENCES[option], MAX_FILES)


def read_training_sets(
    source: LabeledData, validation: LabeledData | None, max_directory_images: int = MAX_FILES
) -> tuple[LabelSet, LabelSet | None]:
    """Return the training set, and `validation` or else the validation split of `source`.

    Args:
        source: As for `read_label_set`.
        validation: Likewise, or None.
        max_directory_images: The limit on a training set that consists of class directories.
    """
    validation_set = None if validation is None else read_label_set(validation, "validation")
    if isinstance(source, LabeledImages):
        return read_memory(source, "support"), validation_set
    path = Path(source)
    splits = _find_splits(path)
    training_set = _read_split(path, splits, _SPLIT_PREFERENCES["support"], max_directory_images)
    if validation is None and "val" in splits and splits.keys() & {"train", UNSPLIT}:
        validation_set = _read_split(path, splits, ["val"], MAX_FILES)
        # A data.yaml must have `val`, so small datasets repeat their training images there.
        if set(validation_set.image_files) <= set(training_set.image_files):
            validation_set = None
    return training_set, validation_set


def read_fit_sets(
    support: LabeledData, validation: LabeledData | None, seed: int
) -> tuple[LabelSet, LabelSet | None]:
    """Like `read_training_sets`, but sample from a support set over `MAX_SUPPORT_IMAGES`."""
    support_set, validation_set = read_training_sets(support, validation, MAX_SUPPORT_IMAGES)
    if len(support_set.samples) > MAX_SUPPORT_IMAGES:
        count = max(_SAMPLED_SHOT_COUNT, SUFFICIENT_SHOTS_PER_CLASS * len(support_set.classes))
        support_set = _sample_evenly(support_set, min(count, MAX_SUPPORT_IMAGES), seed)
    return support_set, validation_set


def _find_splits(path: Path) -> Mapping[str, SplitSource]:
    """Like `find_splits`, but the entries without a split join the train split, if there is one."""
    splits = dict(find_splits(path))
    train = splits.get("train")
    unsplit = splits.get(UNSPLIT)
    if isinstance(train, Iterable) and isinstance(unsplit, Iterable):
        splits["train"] = itertools.chain(train, unsplit)
        del splits[UNSPLIT]
    return splits


def _read_split(
    path: Path, splits: Mapping[str, SplitSource], preferences: Sequence[str], max_images: int
) -> LabelSet:
    split = next(name for name in preferences if name in splits)
    source = splits[split]
    if isinstance(source, Path):
        class_paths = scan_image_folder(source, max_images)
        classes = {name: list(map(Sample, paths)) for name, paths in class_paths.items()}
        label_set = LabelSet(str(source), classes, source, has_class_directories=True)
    else:
        name = f"{path} ({split})" if split and len(splits) > 1 else str(path)
        label_set = assemble_label_set(name, source)
    label_set = replace(label_set, notes=[*_describe_table_use(path, label_set), *label_set.notes])
    if len(splits) == 1:
        return label_set
    subset = f"the {split} split" if split else "the entries without a split"
    note = f"Read {subset} of {path}: {len(label_set.samples):,} samples."
    return replace(label_set, notes=[note, *label_set.notes])


def _describe_table_use(path: Path, label_set: LabelSet) -> list[str]:
    """Return a note on what gave the classes, if `path` has both a CSV file and subdirectories."""
    if not path.is_dir() or not (files := list_table_files(path)):
        return []
    if label_set.has_class_directories:
        return [f"The directories are the classes. If {files[0]} has the labels, pass that file."]
    if any(image.parent != path for image in label_set.image_files) and (
        used_files := [file for file in files if file in label_set.label_files]
    ):
        return [f"Read the labels from {used_files[0]}, not from the names of directories."]
    return []


def _sample_evenly(label_set: LabelSet, max_count: int, seed: int) -> LabelSet:
    """Keep `max_count` samples, as class-balanced as possible, and from few images."""
    samples = label_set.samples
    rng = random.Random(seed)
    priorities = {path: rng.random() for path in dict.fromkeys(item.path for item in samples)}
    ranked_samples = [
        (rank, sample)
        for members in label_set.classes.values()
        for rank, sample in enumerate(sorted(members, key=lambda item: priorities[item.path]))
    ]
    ranked_samples.sort(key=lambda entry: entry[0])
    note = f"Sampled {max_count:,} of {len(samples):,} shots, evenly across the classes."
    subset = label_set.select({sample for _, sample in ranked_samples[:max_count]})
    return replace(subset, notes=[*label_set.notes, note])
