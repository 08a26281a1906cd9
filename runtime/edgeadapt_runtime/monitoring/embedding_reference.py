"""Compare the network's embedding of a frame with group means of the fit's embeddings."""

from __future__ import annotations

import base64
import functools
import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgeadapt_runtime.monitoring.ridge_subspace import RidgeSubspace
from edgeadapt_runtime.utils.types import Array, Float32Array

SKETCH_LENGTH = 128


@dataclass(frozen=True, eq=False)
class EmbeddingReference:
    """Means over groups of similar images, and the distance from their span that is unfamiliar.

    Attributes:
        group_means: Each group's mean of `sketch_embeddings`, shape (G, SKETCH_LENGTH).
        ridge: The penalty of the `RidgeSubspace` that they span.
        max_residual: A frame with a larger residual is out of distribution.
    """

    group_means: Array
    ridge: float
    max_residual: float

    def is_out_of_distribution(self, embedding: Float32Array) -> bool:
        """Return whether an embedding, of shape (D,), is far from the span of the group means."""
        return self._subspace.compute_residual(sketch_embeddings(embedding)) > self.max_residual

    @functools.cached_property
    def _subspace(self) -> RidgeSubspace:
        return RidgeSubspace(self.group_means, self.ridge)

    def to_json(self) -> dict[str, Any]:
        """Return the `embedding` object of the model metadata."""
        return {
            "group_means": base64.b64encode(self.group_means.astype("<f4").tobytes()).decode(),
            "ridge": self.ridge,
            "max_residual": self.max_residual,
        }

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> EmbeddingReference:
        """Parse the output of `to_json`."""
        group_means = np.frombuffer(base64.b64decode(document["group_means"]), "<f4")
        return cls(
            group_means=group_means.reshape(-1, SKETCH_LENGTH),
            ridge=document["ridge"],
            max_residual=document["max_residual"],
        )


def sketch_embeddings(embeddings: Float32Array) -> Array:
    """Compress embeddings by a count sketch, which preserves distances but not feature maps.

    Args:
        embeddings: Shape (..., D).

    Returns:
        Unit vectors, shape (..., SKETCH_LENGTH).
    """
    *batch_shape, length = embeddings.shape
    signs, order = _get_sketch_pattern(length)
    padded = np.zeros((*batch_shape, len(order)), np.float32)
    padded[..., :length] = embeddings * signs
    sketches = padded[..., order].reshape(*batch_shape, -1, SKETCH_LENGTH).sum(-2)
    return sketches / (np.linalg.norm(sketches, axis=-1, keepdims=True) + 1e-12)


@functools.lru_cache(maxsize=8)
def _get_sketch_pattern(length: int) -> tuple[Array, Array]:
    """Return a sign for each feature, and a permutation of the zero-padded features."""
    padded_length = length + -length % SKETCH_LENGTH
    # A hash, because NumPy's generators may change their output between releases.
    numbers = np.frombuffer(hashlib.shake_128(b"edgeadapt").digest(4 * padded_length), "<u4")
    signs = np.where(numbers[:length] % 2, 1, -1).astype(np.float32)
    return signs, numbers.argsort(kind="stable")
