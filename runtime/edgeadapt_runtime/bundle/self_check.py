"""The self-check: stored inputs and scores that a backend must reproduce before it is used."""

from __future__ import annotations

import base64
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgeadapt_runtime.errors import SelfCheckError
from edgeadapt_runtime.utils.types import Float32Array, Uint8Array

MOSAIC_SIZE = 16
# The maximum absolute score error by precision. Backends round at different operations, and the
# rounding error grows as the precision falls. The inputs lie on decision boundaries, where two
# correct int8 backends have differed by 0.08.
TOLERANCES = {"fp32": 1e-3, "fp16": 0.02, "int8": 0.15}


@dataclass(frozen=True, eq=False)
class SelfCheck:
    """Synthetic inputs, which derive from no user image, and the model's scores for them.

    Attributes:
        mosaics: uint8 RGB color grids, shape (N, MOSAIC_SIZE, MOSAIC_SIZE, 3).
        scores: The expected float32 probabilities, shape (N, class_count).
    """

    mosaics: Uint8Array
    scores: Float32Array

    def to_json(self) -> dict[str, Any]:
        """Return the `probes` object of the model metadata."""
        mosaics = base64.b64encode(self.mosaics.tobytes()).decode()
        return {"mosaics": mosaics, "scores": self.scores.tolist()}

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> SelfCheck:
        """Parse the output of `to_json`."""
        mosaics = np.frombuffer(base64.b64decode(document["mosaics"]), np.uint8)
        return cls(
            mosaics=mosaics.reshape(-1, MOSAIC_SIZE, MOSAIC_SIZE, 3),
            scores=np.array(document["scores"], np.float32),
        )

    def run(
        self,
        infer: Callable[[Uint8Array], list[Float32Array]],
        height: int,
        width: int,
        precision: str,
    ) -> None:
        """Compare a backend's scores with the stored ones, at batch sizes N - 1 and 1.

        Args:
            infer: Maps uint8 images of shape (B, height, width, 3) to the graph's outputs.
            height: The model's input height.
            width: The model's input width.
            precision: A key of `TOLERANCES`.

        Raises:
            SelfCheckError: The scores have the wrong shape, are NaN, or exceed the tolerance.
        """
        images = upscale_mosaics(self.mosaics, height, width)
        tolerance = TOLERANCES[precision]
        for batch in (slice(1, None), slice(0, 1)):
            actual = infer(images[batch])[0]
            expected = self.scores[batch]
            error = np.abs(actual - expected).max() if actual.shape == expected.shape else np.inf
            if not error <= tolerance:
                raise SelfCheckError(
                    f"it fails the self-check: at batch size {len(expected)} its maximum score "
                    f"error is {error:.2g}, above the tolerance of {tolerance:g}"
                )


def upscale_mosaics(mosaics: Uint8Array, height: int, width: int) -> Uint8Array:
    """Upscale by nearest-neighbor indexing, which gives identical bytes on every machine.

    Args:
        mosaics: uint8, shape (N, MOSAIC_SIZE, MOSAIC_SIZE, 3).
        height: Output height in pixels.
        width: Output width in pixels.

    Returns:
        uint8, shape (N, height, width, 3).
    """
    row_indices = np.arange(height) * MOSAIC_SIZE // height
    column_indices = np.arange(width) * MOSAIC_SIZE // width
    return mosaics.take(column_indices, axis=2).take(row_indices, axis=1)
