"""Load a bundle's model with the backend settings of a `Classifier`."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from edgeadapt_runtime.backends.selection import list_candidates, load_fastest_candidate
from edgeadapt_runtime.bundle.manifest import read_variants
from edgeadapt_runtime.errors import BundleError
from edgeadapt_runtime.inference.loaded_model import LoadedModel
from edgeadapt_runtime.utils.text import format_list


@dataclass(frozen=True)
class ModelLoader:
    """The arguments of `Classifier` that apply to its first model and to every reload."""

    backend: str
    precision: str
    threads: int | None
    allow_build: bool

    def load_model(self, bundle: str | os.PathLike[str]) -> LoadedModel:
        """Load the fastest variant of `bundle` that passes the self-check."""
        checksums = read_checksums(bundle)
        loaded = load_fastest_candidate(
            bundle, self.backend, self.precision, self.threads, self.allow_build
        )
        return LoadedModel(loaded, checksums)

    def load_replacement(self, path: Path, required_labels: tuple[str, ...] | None) -> LoadedModel:
        """Load a bundle for a reload. Its labels must equal `required_labels`, unless None."""
        # Verify every eligible variant, so that a partially copied bundle is rejected.
        for candidate in list_candidates(path, self.backend, self.precision):
            candidate.variant.verify()
        model = self.load_model(path)
        if required_labels not in (None, model.metadata.labels):
            model.engine.close()
            raise BundleError(
                f"{path} has the labels {format_list(model.metadata.labels)}, but the current "
                f"model has {format_list(required_labels or ())}. To accept them, pass "
                "allow_new_labels=True."
            )
        return model


def read_checksums(bundle: str | os.PathLike[str]) -> frozenset[str]:
    """Return the checksums of all the bundle's variants, which identify its content."""
    return frozenset(variant.checksum for variant in read_variants(bundle).values())
