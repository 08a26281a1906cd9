"""The dataset of `train`: labeled source domains, a validation split and an unlabeled target.

Images stay on disk and are decoded per batch, so memory use does not grow with the dataset.
"""

import hashlib
import math
import os
import random
from collections import Counter, defaultdict
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from edgeadapt.data.class_mapping import match_classes, match_known_classes, normalize_class_name
from edgeadapt.data.duplicates import find_duplicate_files
from edgeadapt.data.labels.label_set import LabelSet
from edgeadapt.data.labels.reading import read_label_set, read_training_sets
from edgeadapt.data.loader import load_batches
from edgeadapt.data.samplers import compute_class_ranks
from edgeadapt.data.samples import Sample
from edgeadapt_runtime.errors import EdgeAdaptError, format_option
from edgeadapt_runtime.image.discovery import list_images
from edgeadapt_runtime.image.preprocessing import Preprocessing
from edgeadapt_runtime.utils.types import StrPath

# Without a validation directory, this fraction of each class is held out, up to a total limit.
_HOLDOUT_FRACTION = 0.1
_MAX_HOLDOUT_IMAGES = 500

# A sample and its class index.
LabeledSample = tuple[Sample, int]


@dataclass(frozen=True)
class DomainDataset:
    """Source and target images. A sample index counts through `source`, then through `target`.

    Attributes:
        labels: The class names.
        source: The training samples of all source domains, sorted by class.
        validation: The labeled samples that are not trained on.
        target: The unlabeled images of the target domain. May be empty.
        label_sets: The sets that `source` and `validation` were read from.
    """

    labels: list[str]
    source: list[LabeledSample]
    validation: list[LabeledSample]
    target: list[Sample]
    label_sets: list[LabelSet]

    @cached_property
    def source_targets(self) -> Tensor:
        """The class index of each source sample: int64, shape (len(source),)."""
        return torch.tensor([class_index for _, class_index in self.source])

    @property
    def validation_and_target_samples(self) -> list[Sample]:
        """The samples that training may not read until after its first epoch."""
        return [*(sample for sample, _ in self.validation), *self.target]

    def select_per_class(self, permutation: Tensor, max_per_class: int) -> Tensor:
        """Keep the first `max_per_class` indices of each class in a permutation of the source."""
        return permutation[compute_class_ranks(self.source_targets[permutation]) < max_per_class]

    def load_batches(
        self, index_batches: Iterable[Tensor], preprocessing: Preprocessing
    ) -> Generator[Tensor]:
        """Yield a uint8 (B, H, W, 3) tensor for each batch of sample indices."""
        sample_batches = (list(map(self._get_sample, batch.tolist())) for batch in index_batches)
        return load_batches(sample_batches, preprocessing)

    def sample_epoch(self, batch_size: int, generator: torch.Generator) -> list[Tensor]:
        """Return the index batches of one pass over the source.

        Each batch has about `batch_size` source indices, followed by as many target indices if
        there is a target.
        """
        source_count = len(self.source)
        # BatchNorm needs at least two samples per batch.
        step_count = min(math.ceil(source_count / batch_size), source_count // 2)
        source_batches = torch.randperm(source_count, generator=generator).tensor_split(step_count)
        if not self.target:
            return list(source_batches)
        target_permutations = [
            torch.randperm(len(self.target), generator=generator)
            for _ in range(math.ceil(source_count / len(self.target)))
        ]
        target_indices = source_count + torch.cat(target_permutations)[:source_count]
        target_batches = target_indices.tensor_split(step_count)
        return [torch.cat(pair) for pair in zip(source_batches, target_batches, strict=True)]

    def compute_fingerprint(self) -> str:
        """Identify a run by the class names and each sample's file name, size, box and class."""
        digest = hashlib.sha256(ascii(self.labels).encode())
        target_samples = [(sample, -1) for sample in self.target]
        for sample, class_index in (*self.source, *self.validation, *target_samples):
            path = sample.path
            digest.update(ascii(sample.box).encode() if sample.box else b"")
            digest.update(os.fsencode(f"{path.name} {path.stat().st_size} {class_index}\n"))
        return digest.hexdigest()

    def _get_sample(self, index: int) -> Sample:
        if index < len(self.source):
            return self.source[index][0]
        return self.target[index - len(self.source)]


def scan_domains(
    domains: Sequence[Path], target_directory: StrPath | None, validation: StrPath | None, seed: int
) -> DomainDataset:
    """List the training, validation and target samples.

    Args:
        domains: The labelled data of each source domain. Classes are matched across domains by
            name, and a domain may lack some.
        target_directory: A directory of unlabeled images, or None.
        validation: Labelled data, or None for the domains' validation splits. If they have none,
            part of the source is held out. Copies of training files are always removed.
        seed: Seeds the order within each class, and so the held-out split.

    Raises:
        EdgeAdaptError: If the data has the wrong layout or classes, or if every validation image is
            a training image.
    """
    if target_directory and Path(target_directory).is_file():
        raise EdgeAdaptError(
            f"{format_option('target', target_directory)} is not a directory. For a "
            "video, run `edgeadapt collect` on it, and pass the resulting unlabelled directory."
        )
    if validation:
        training_sets = [read_label_set(domain, "support") for domain in domains]
        validation_sets = [read_label_set(validation, "validation")]
    else:
        pairs = [read_training_sets(domain, None) for domain in domains]
        training_sets = [training_set for training_set, _ in pairs]
        validation_sets = [label_set for _, label_set in pairs if label_set]
    labels, samples_by_class = _merge_domains(training_sets)
    holdout_fraction = 0.0
    if not validation_sets:
        image_count = sum(map(len, samples_by_class))
        holdout_fraction = min(_HOLDOUT_FRACTION, _MAX_HOLDOUT_IMAGES / image_count)
    source, candidates = _split_holdout(samples_by_class, holdout_fraction, seed)
    for label_set in validation_sets:
        indices = match_known_classes(label_set, labels).directory_to_index
        candidates += [
            (item, indices[name]) for name in indices for item in label_set.classes[name]
        ]
    held_out = _remove_training_duplicates(candidates, source)
    if validation_sets and not held_out:
        raise EdgeAdaptError(
            f"All {len(candidates)} images in {validation_sets[0].name} are in "
            f"{format_option('data')} too. Use validation images that are not trained on."
        )
    target = list(map(Sample, list_images(Path(target_directory)))) if target_directory else []
    return DomainDataset(labels, source, held_out, target, [*training_sets, *validation_sets])


def _merge_domains(label_sets: Sequence[LabelSet]) -> tuple[list[str], list[list[Sample]]]:
    """Return the class names, and the samples of each class."""
    labels: list[str] = []
    samples_by_key: dict[str, list[Sample]] = {}
    for label_set in label_sets:
        classes = {name: samples for name, samples in label_set.classes.items() if samples}
        if labels and samples_by_key.keys().isdisjoint(map(normalize_class_name, classes)):
            option = format_option("data")
            raise EdgeAdaptError(
                f"{label_set.name} has none of the classes of the preceding {option} directories. "
                "Each must be one domain of the same classes: rename the classes, or put them all "
                "in one directory."
            )
        labels = match_classes(replace(label_set, classes=classes), labels).labels
        for name, samples in classes.items():
            samples_by_key.setdefault(normalize_class_name(name), []).extend(samples)
    if len(labels) < 2:
        raise EdgeAdaptError(
            f"{format_option('data')} has one class. Add images of at least one more."
        )
    return labels, [samples_by_key[normalize_class_name(label)] for label in labels]


def _split_holdout(
    samples_by_class: list[list[Sample]], holdout_fraction: float, seed: int
) -> tuple[list[LabeledSample], list[LabeledSample]]:
    """Return a stratified random split in which all boxes of an image are on one side."""
    rng = random.Random(seed)
    shuffled = [list(dict.fromkeys(samples)) for samples in samples_by_class]
    image_classes: dict[Path, Counter[int]] = defaultdict(Counter)
    for class_index, samples in enumerate(shuffled):
        rng.shuffle(samples)
        for sample in samples:
            image_classes[sample.path][class_index] += 1
    quotas = [int(holdout_fraction * len(samples)) for samples in shuffled]
    held_out_images = set()
    for path, counts in image_classes.items():
        if all(count <= quotas[class_index] for class_index, count in counts.items()):
            held_out_images.add(path)
            for class_index, count in counts.items():
                quotas[class_index] -= count
    labeled = [(sample, index) for index, samples in enumerate(shuffled) for sample in samples]
    return (
        [entry for entry in labeled if entry[0].path not in held_out_images],
        [entry for entry in labeled if entry[0].path in held_out_images],
    )


def _remove_training_duplicates(
    validation: list[LabeledSample], training: list[LabeledSample]
) -> list[LabeledSample]:
    validation_paths = list({sample.path for sample, _ in validation})
    duplicates = find_duplicate_files(validation_paths, {sample.path for sample, _ in training})
    return [entry for entry in validation if entry[0].path not in duplicates]
