"""Run a loaded model on preprocessed images and convert its outputs to results."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from edgeadapt_runtime.backends.fork_safe import ForkSafeEngine
from edgeadapt_runtime.backends.selection import LoadedCandidate
from edgeadapt_runtime.errors import ImageError
from edgeadapt_runtime.image.box_cropping import BoxCropper
from edgeadapt_runtime.image.loader import BATCH_SIZE
from edgeadapt_runtime.image.regions import Box
from edgeadapt_runtime.monitoring.appearance import create_appearances
from edgeadapt_runtime.results import Result
from edgeadapt_runtime.utils.types import Uint8Array

_MAX_BOX_BATCH_SIZE = 64


class LoadedModel:
    """An inference engine with its model's metadata.

    A prediction call uses one instance throughout, so a concurrent reload cannot mix two models.

    Args:
        loaded: The selected backend and variant.
        checksums: The checksums of all the bundle's variants, by which `reload` detects a change.
    """

    def __init__(self, loaded: LoadedCandidate, checksums: frozenset[str]) -> None:
        self.engine = ForkSafeEngine(loaded)
        self.candidate = loaded.candidate
        self.metadata = loaded.config.metadata
        self.image_shape = loaded.config.image_shape
        self.checksums = checksums
        self._box_cropper = BoxCropper(self.metadata.preprocessing)

    def infer(self, images: Uint8Array) -> list[Result]:
        """Return one result per preprocessed image of a uint8 RGB array (N, *image_shape)."""
        labels = self.metadata.labels
        batch_scores, *other_outputs = self.engine.infer(images)
        batch_statistics = other_outputs[0] if other_outputs else [None] * len(batch_scores)
        class_indices = batch_scores.argmax(1).tolist()
        return [
            Result(
                label=labels[class_index],
                score=float(scores[class_index]),
                scores=scores,
                labels=labels,
                statistics=statistics,
                appearance=appearance,
                reference_statistics=self.metadata.reference_statistics,
            )
            for class_index, scores, statistics, appearance in zip(
                class_indices,
                batch_scores,
                batch_statistics,
                create_appearances(images),
                strict=True,
            )
        ]

    def infer_in_batches(self, images: Iterable[Uint8Array]) -> list[Result]:
        """Return one result per preprocessed image, each uint8 RGB of shape `image_shape`.

        Each image is copied into the batch immediately, because an iterator may reuse its buffer.
        """
        batch = np.empty((BATCH_SIZE, *self.image_shape), np.uint8)
        results: list[Result] = []
        remaining_images = iter(images)
        while True:
            count = 0
            for count, image in enumerate(itertools.islice(remaining_images, BATCH_SIZE), 1):
                batch[count - 1] = image
            if not count:
                return results
            results += self.infer(batch[:count])

    def infer_boxes(
        self, pixels: Uint8Array, channel_order: str, boxes: Sequence[Box | ImageError]
    ) -> list[Result]:
        """Return one result per box. `pixels` and `channel_order` are from `load_pixels`."""
        valid_boxes = [box for box in boxes if isinstance(box, Box)]
        valid_results: list[Result] = []
        for start in range(0, len(valid_boxes), _MAX_BOX_BATCH_SIZE):
            batch = valid_boxes[start : start + _MAX_BOX_BATCH_SIZE]
            valid_results += self.infer(self._box_cropper.crop_boxes(pixels, channel_order, batch))
        results = iter(valid_results)
        return [
            next(results) if isinstance(box, Box) else self._create_error_result(box)
            for box in boxes
        ]

    def _create_error_result(self, error: ImageError) -> Result:
        labels = self.metadata.labels
        return Result("", 0.0, np.zeros(len(labels), np.float32), labels, error=str(error))
