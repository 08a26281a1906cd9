"""The samples of each class, whichever format they were read from."""

import itertools
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from edgeadapt.data.samples import Sample


@dataclass(frozen=True)
class LabelSet:
    """One set of labelled samples. No image has been decoded.

    Attributes:
        name: How messages refer to the set, such as its path.
        classes: The samples of each class. Both are sorted, so no format affects their order.
        root: The directory that reports name the images relative to.
        has_class_directories: Whether each class is a subdirectory of `root`.
        label_files: The files that the labels were read from.
        notes: What was selected or left out, in sentences for the user.
    """

    name: str
    classes: Mapping[str, Sequence[Sample]]
    root: Path
    has_class_directories: bool = False
    label_files: Sequence[Path] = ()
    notes: Sequence[str] = ()

    @property
    def samples(self) -> list[Sample]:
        """The samples of all classes, in the order of `classes`."""
        return list(itertools.chain.from_iterable(self.classes.values()))

    @property
    def example(self) -> Sample:
        """The first sample of the largest class."""
        return max(self.classes.values(), key=len)[0]

    @property
    def image_files(self) -> list[Path]:
        """The distinct image files."""
        return list(dict.fromkeys(item.path for item in self.samples if not item.memory_image))

    def select(self, samples: Container[Sample]) -> Self:
        """Return this set with only those of its samples that are in `samples`."""
        classes = {
            name: [sample for sample in members if sample in samples]
            for name, members in self.classes.items()
        }
        return replace(self, classes=classes)
