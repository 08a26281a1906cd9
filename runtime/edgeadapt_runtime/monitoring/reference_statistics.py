"""What a model file stores about the images that `fit` used: pooled aggregates and thresholds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from edgeadapt_runtime.monitoring.appearance import Appearance
from edgeadapt_runtime.monitoring.appearance_reference import AppearanceReference, CauseScore
from edgeadapt_runtime.monitoring.embedding_reference import EmbeddingReference
from edgeadapt_runtime.utils.types import Float32Array

# Measuring an appearance takes most of a millisecond, and more of them barely improve the mean.
_MAX_MEASURED_RESULTS = 64
_GOLDEN_RATIO = (1 + 5**0.5) / 2


class Observation(NamedTuple):
    """What drift detection keeps of one result. The indices count from the monitor's start."""

    frame_index: int
    result_index: int
    appearance: Appearance
    statistics: Float32Array
    class_index: int


@dataclass(frozen=True, eq=False)
class ReferenceStatistics:
    """The reference for out-of-distribution and drift detection.

    Attributes:
        vector_length: The length of one image's `statistics` output.
        embedding_offset: Where the embedding starts in that output. It is 0 unless the graph was
            written in format 2, which put layer means before it.
        appearance: The same in every variant, so that drift does not depend on the precision.
        embedding: Measured on each variant. None if there were too few images to pool.
    """

    vector_length: int
    embedding_offset: int
    appearance: AppearanceReference
    embedding: EmbeddingReference | None

    def extract_embeddings(self, statistics: Float32Array) -> Float32Array:
        """Return the columns of the `statistics` output that are the embedding."""
        return statistics[..., self.embedding_offset :]

    def is_blank(self, appearance: Appearance) -> bool:
        """Return whether the frame has almost no detail."""
        return self.appearance.is_blank(appearance)

    def is_out_of_distribution(self, statistics: Float32Array, appearance: Appearance) -> bool:
        """Return whether a frame's appearance or `statistics` output is unlike the reference."""
        return self.appearance.is_out_of_distribution(appearance) or (
            self.embedding is not None
            and self.embedding.is_out_of_distribution(self.extract_embeddings(statistics))
        )

    def compute_drift_scores(self, window: Sequence[Observation]) -> list[CauseScore]:
        """Return the score of each test. Of those above 1, the first explains the others."""
        # A low-discrepancy sample, which covers every region and changes little as a window slides.
        sample = sorted(window, key=lambda item: item.result_index * _GOLDEN_RATIO % 1)
        appearances = [item.appearance for item in sample[:_MAX_MEASURED_RESULTS]]
        return self.appearance.compute_drift_scores(appearances)

    def to_json(self) -> dict[str, Any]:
        """Return the `monitors` object of the model metadata."""
        return {
            "vector_length": self.vector_length,
            "embedding_offset": self.embedding_offset,
            "appearance": self.appearance.to_json(),
            "embedding": self.embedding.to_json() if self.embedding else None,
        }

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> ReferenceStatistics:
        """Parse the output of `to_json`."""
        embedding = document["embedding"]
        return cls(
            vector_length=document["vector_length"],
            embedding_offset=document["embedding_offset"],
            appearance=AppearanceReference.from_json(document["appearance"]),
            embedding=EmbeddingReference.from_json(embedding) if embedding else None,
        )
