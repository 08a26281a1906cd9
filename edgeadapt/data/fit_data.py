"""The support and validation sets of one fit, decoded on demand and cached by resolution."""

import functools
from dataclasses import dataclass, field, replace
from pathlib import Path

from torch import Tensor

from edgeadapt.config import MAX_VALIDATION_IMAGES
from edgeadapt.data.class_mapping import ClassMapping, match_known_classes
from edgeadapt.data.dataset import ImageDataset, load_dataset
from edgeadapt.data.duplicates import find_copies, find_label_conflicts
from edgeadapt.data.labels.label_set import LabelSet
from edgeadapt.data.loader import resize_images
from edgeadapt_runtime.errors import EdgeAdaptError
from edgeadapt_runtime.image.preprocessing import Preprocessing

# Or two per class, if that is more. Closed-form fits are cubic in the number of images.
MAX_ANCHOR_COUNT = 1000


@dataclass
class FitData:
    """The labeled data of one fit. Samples are in the same order at every resolution.

    Attributes:
        support: The samples of the support set.
        class_mapping: Gives the class index of each class of `support`.
        native_preprocessing: The source model's own input. Duplicates are detected at this size.
        seed: Seeds the order of the samples.
        replay_set: An earlier fit's support images, which are merged into the support set.
        validation: The samples of the validation set, if there is one.
        source_may_be_misfed: Whether the source model's input normalization is an assumption that
            the shots do not confirm. Its accuracy may then be understated.
    """

    support: LabelSet
    class_mapping: ClassMapping
    native_preprocessing: Preprocessing
    seed: int
    replay_set: ImageDataset | None
    validation: LabelSet | None
    source_may_be_misfed: bool = False
    _support_cache: dict[Preprocessing, ImageDataset] = field(default_factory=dict, init=False)
    _validation_cache: dict[Preprocessing, ImageDataset] = field(default_factory=dict, init=False)

    def get_support_set(self, preprocessing: Preprocessing) -> ImageDataset:
        """Return the support set, including the replayed images, under `preprocessing`."""
        if preprocessing not in self._support_cache:
            dataset = load_dataset(self.support, self.class_mapping, preprocessing, self.seed)
            if self.replay_set is not None:
                replay_images = resize_images(self.replay_set.images, preprocessing)
                dataset = dataset.merge(replace(self.replay_set, images=replay_images))
            self._support_cache[preprocessing] = dataset
        return self._support_cache[preprocessing]

    def get_validation_set(self, preprocessing: Preprocessing) -> ImageDataset | None:
        """Return the validation set without copies of support images, or None if there is none.

        Raises:
            EdgeAdaptError: If every validation image is a copy of a support image.
        """
        if self.validation is None:
            return None
        dataset = self._get_unfiltered_validation_set(preprocessing)
        return dataset[~self._leak_mask] if self._leak_mask.any() else dataset

    @property
    def leaked_validation_paths(self) -> list[Path]:
        """The validation files that are excluded because they are copies of support images."""
        if self.validation is None:
            return []
        dataset = self._get_unfiltered_validation_set(self.native_preprocessing)
        return [sample.path for sample in dataset[self._leak_mask].samples if sample]

    @property
    def anchors(self) -> slice:
        """The support images that closed-form models are fitted to and evaluated on."""
        return slice(max(MAX_ANCHOR_COUNT, 2 * len(self.class_mapping.labels)))

    def find_cross_class_duplicates(self) -> list[tuple[Path, Path]]:
        """Return pairs of support files in different classes that may be the same image.

        Raises:
            EdgeAdaptError: If such a pair is identical after preprocessing.
        """
        support_set = self.get_support_set(self.native_preprocessing)
        images = support_set.images
        pairs = []
        for first_index, second_index in find_label_conflicts(images, support_set.targets):
            first = support_set.samples[first_index]
            second = support_set.samples[second_index]
            if first is None or second is None:
                continue
            # A large detection dataset has some tiny or blank boxes in every class.
            if not first.box and images[first_index].equal(images[second_index]):
                is_blank = images[first_index].flatten(0, 1).float().std(0).max() < 1
                raise EdgeAdaptError(
                    f"{first} and {second} are the same {'blank ' if is_blank else ''}"
                    "image after preprocessing, but in two classes. Remove the mislabelled one."
                )
            pairs.append((first.path, second.path))
        return pairs

    @functools.cached_property
    def _leak_mask(self) -> Tensor:
        """True for each validation image that is a copy of a support image."""
        validation_set = self._get_unfiltered_validation_set(self.native_preprocessing)
        support_set = self.get_support_set(self.native_preprocessing)
        leak_mask = find_copies(validation_set.images, support_set.images)
        if leak_mask.all():
            assert self.validation is not None
            raise EdgeAdaptError(
                f"Every image in {self.validation.name} is also a shot, so it cannot "
                "evaluate the fit. Use validation images that are not in the support set."
            )
        return leak_mask

    def _get_unfiltered_validation_set(self, preprocessing: Preprocessing) -> ImageDataset:
        if preprocessing not in self._validation_cache:
            assert self.validation is not None
            class_mapping = match_known_classes(self.validation, self.class_mapping.labels)
            self._validation_cache[preprocessing] = load_dataset(
                self.validation, class_mapping, preprocessing, self.seed, MAX_VALIDATION_IMAGES
            )
        return self._validation_cache[preprocessing]
