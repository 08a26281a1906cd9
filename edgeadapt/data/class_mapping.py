"""Map the classes of labelled data to a model's class indices by name, never by position."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import SupportsInt

from edgeadapt.data.labels.label_set import LabelSet
from edgeadapt.data.labels.records import FALLBACK_ENCODING
from edgeadapt_runtime.errors import EdgeAdaptError
from edgeadapt_runtime.utils.text import format_list, normalize_class_name

# The difflib similarity ratio from which an unknown name is treated as a misspelled class.
_MIN_TYPO_SIMILARITY = 0.8
# The Windows code pages that a label file read as Windows-1252 may really have.
_OTHER_CODE_PAGES = (1250, 1251, 1253, 1254, 1257)
_INDEX_PREFIX = re.compile(r"^\d+\W+")


@dataclass(frozen=True)
class ClassMapping:
    """The classes of the adapted model, and the directories that have images of them.

    Attributes:
        labels: The source model's classes in their original order, followed by the new classes.
        source_class_count: The number of leading `labels` that the source model has.
        directory_to_index: The index in `labels` of each non-empty class directory.
    """

    labels: list[str]
    source_class_count: int
    directory_to_index: dict[str, int]

    @property
    def new_classes(self) -> list[str]:
        """The labels that the source model does not have."""
        return self.labels[self.source_class_count :]

    @property
    def absent_classes(self) -> list[str]:
        """The labels that have no images."""
        present_indices = set(self.directory_to_index.values())
        return [label for index, label in enumerate(self.labels) if index not in present_indices]

    def with_present_classes(self, targets: Iterable[SupportsInt]) -> ClassMapping:
        """Return a copy in which exactly the class indices in `targets` have images."""
        present_indices = set(map(int, targets))
        directory_to_index = {self.labels[index]: index for index in present_indices}
        return replace(self, directory_to_index=directory_to_index)


def match_classes(label_set: LabelSet, known_classes: Sequence[str]) -> ClassMapping:
    """Match a set's classes to `known_classes`, and append the other names as new classes.

    Args:
        label_set: The labelled data.
        known_classes: The model's class names, in the order of its outputs.

    Raises:
        EdgeAdaptError: If two names denote one class, or if a directory with an unknown name is
            empty, looks like a misspelled class, or contains class directories itself.
    """
    class_indices = index_class_names(known_classes, "the model's classes")
    directory_keys = index_class_names(label_set.classes, label_set.name)
    unmatched_classes = {
        key: known_classes[index]
        for key, index in class_indices.items()
        if key not in directory_keys
    }
    labels = list(known_classes)
    directory_to_index = {}
    for name, key in zip(label_set.classes, directory_keys, strict=True):
        if key not in class_indices:
            _check_new_class(label_set, name, unmatched_classes)
            class_indices[key] = len(labels)
            labels.append(name)
        if label_set.classes[name]:
            directory_to_index[name] = class_indices[key]
    return ClassMapping(labels, len(known_classes), directory_to_index)


def match_known_classes(label_set: LabelSet, known_classes: Sequence[str]) -> ClassMapping:
    """Like `match_classes`, but raise on a new class. Evaluation data cannot add classes."""
    class_mapping = match_classes(label_set, known_classes)
    if class_mapping.new_classes:
        raise EdgeAdaptError(
            f"{label_set.name} has classes that the model lacks: "
            f"{format_list(class_mapping.new_classes)}. Rename or remove them. "
            f"The model's classes are {format_list(known_classes)}."
        )
    return class_mapping


def index_class_names(names: Iterable[str], origin: str) -> dict[str, int]:
    """Return the index of each name, keyed by `normalize_class_name`.

    Args:
        names: Class names.
        origin: Where the names come from, for the error message.

    Raises:
        EdgeAdaptError: If two names have the same key.
    """
    names_by_key: dict[str, str] = {}
    for name in names:
        key = normalize_class_name(name)
        if key in names_by_key:
            raise EdgeAdaptError(
                f"{names_by_key[key]!r} and {name!r} in {origin} name the same class. "
                "Merge them, or give them names that differ by more than case and separators."
            )
        names_by_key[key] = name
    return {key: index for index, key in enumerate(names_by_key)}


def _check_new_class(label_set: LabelSet, name: str, unmatched_classes: dict[str, str]) -> None:
    """Raise if an unknown name is more likely a mistake than a new class.

    `unmatched_classes` has the model's classes that `label_set` lacks, by normalized name.
    """
    samples = label_set.classes[name]
    subject = f"{name!r} in {label_set.name}"
    if label_set.has_class_directories:
        subject = str(label_set.root / name)
        depth = len(label_set.root.parts) + 1
        nested_names = {part for sample in samples for part in sample.path.parts[depth:-1]}
        if len(unmatched_classes.keys() & map(normalize_class_name, nested_names)) > 1:
            raise EdgeAdaptError(
                f"{subject} is not a class, but contains directories of the model's classes. "
                "Pass it instead of its parent, or move the class directories up."
            )
    _check_encoding(subject, name, unmatched_classes)
    if intended_key := _find_intended_class(normalize_class_name(name), list(unmatched_classes)):
        intended_name = unmatched_classes[intended_key]
        raise EdgeAdaptError(
            f"{subject} is not one of the model's classes. Did you mean {intended_name!r}? "
            f"Rename it. If it really is another class, add images of {intended_name!r} too."
        )
    if not samples:
        raise EdgeAdaptError(f"{subject} contains no images. Add some, or remove it.")


def _check_encoding(subject: str, name: str, unmatched_classes: dict[str, str]) -> None:
    """Raise if `name` is one of `unmatched_classes`, decoded with the wrong code page."""
    content = name.encode(FALLBACK_ENCODING, errors="replace")
    for code_page in _OTHER_CODE_PAGES:
        key = normalize_class_name(content.decode(f"cp{code_page}", errors="replace"))
        if key in unmatched_classes:
            raise EdgeAdaptError(
                f"{subject} is the model's class {unmatched_classes[key]!r} in "
                f"Windows-{code_page}, read as Windows-1252. Save the labels as UTF-8 (in Excel: "
                "CSV UTF-8)."
            )


def _find_intended_class(key: str, candidates: Sequence[str]) -> str | None:
    """Return the candidate that `key` misspells, or that differs by a numeric prefix."""
    for candidate in candidates:
        if _INDEX_PREFIX.sub("", candidate) == key or _INDEX_PREFIX.sub("", key) == candidate:
            return candidate
    # Names that differ in their numbers ("part 11", "part 12") are distinct classes, not typos.
    numbers = re.findall(r"\d+", key)
    comparable = [name for name in candidates if re.findall(r"\d+", name) == numbers]
    close_matches = difflib.get_close_matches(key, comparable, n=1, cutoff=_MIN_TYPO_SIMILARITY)
    typo_matches = (name for name in comparable if _is_single_typo(key, name))
    return next(iter(close_matches), None) or next(typo_matches, None)


def _is_single_typo(actual: str, expected: str) -> bool:
    """Return whether two letters are swapped, or one is substituted in a name of four or more.

    In a short name, these typos fall below `_MIN_TYPO_SIMILARITY`.
    """
    if len(actual) != len(expected) or len(expected) < 3:
        return False
    mismatch_count = sum(left != right for left, right in zip(actual, expected, strict=True))
    is_transposition = mismatch_count == 2 and sorted(actual) == sorted(expected)
    return is_transposition or (mismatch_count == 1 and len(expected) >= 4)
