"""The metadata that each model file stores under the key `edgeadapt.info`."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

from edgeadapt_runtime.bundle.schema import (
    FORMAT_KEY,
    FORMAT_VERSION,
    check_format_version,
    get_precision,
)
from edgeadapt_runtime.bundle.self_check import SelfCheck
from edgeadapt_runtime.image.preprocessing import Preprocessing
from edgeadapt_runtime.monitoring.format2_reference import Format2Reference
from edgeadapt_runtime.monitoring.reference_statistics import ReferenceStatistics

MonitorReference = ReferenceStatistics | Format2Reference


@dataclass(frozen=True)
class ModelMetadata:
    """Everything that inference needs besides the graph.

    Attributes:
        labels: Class names, in the order of the `scores` output.
        preprocessing: The transform from a frame to the graph's input.
        variant: The variant's name, a key of `MODEL_FILES`.
        self_check: The inputs and scores that a backend must reproduce.
        reference_statistics: The reference for out-of-distribution and drift detection. None in
            bundle format 1.
    """

    labels: tuple[str, ...]
    preprocessing: Preprocessing
    variant: str
    self_check: SelfCheck
    reference_statistics: MonitorReference | None = None

    @property
    def precision(self) -> str:
        """The variant's precision: "fp32", "fp16" or "int8"."""
        return get_precision(self.variant)

    def to_json(self) -> str:
        """Return the JSON text to store in a model file."""
        reference = self.reference_statistics
        assert not isinstance(reference, Format2Reference), "per-image rows must not be written"
        document = {
            FORMAT_KEY: FORMAT_VERSION,
            "labels": self.labels,
            "preprocessing": self.preprocessing.to_json(),
            "variant": self.variant,
            "probes": self.self_check.to_json(),
            "monitors": reference.to_json() if reference else None,
        }
        return json.dumps(document)

    @classmethod
    def from_json(cls, text: str | bytes, path: Path) -> ModelMetadata:
        """Parse the output of `to_json`.

        Args:
            text: The JSON text.
            path: The model file that it was read from, for error messages.

        Raises:
            BundleError: The format version is newer than this release supports.
        """
        document = json.loads(text)
        check_format_version(document[FORMAT_KEY], path)
        reference: MonitorReference | None = None
        if document.get("monitors"):
            reference = ReferenceStatistics.from_json(document["monitors"])
        elif document.get("expected"):
            reference = Format2Reference.from_json(document["expected"])
        return cls(
            labels=tuple(document["labels"]),
            preprocessing=Preprocessing.from_json(document["preprocessing"]),
            variant=document["variant"],
            self_check=SelfCheck.from_json(document["probes"]),
            reference_statistics=reference,
        )
