"""Batched inference without gradients: the feature extractor, and the record of its outputs."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from edgeadapt.engine.device import DeviceContext
from edgeadapt.models.classifier import ImageClassifier
from edgeadapt_runtime.utils.progress import track_progress


@dataclass(frozen=True)
class ModelOutputs:
    """One model's outputs for N images, on the CPU. An output that it does not give is None.

    Attributes:
        features: Embeddings, shape (N, D).
        logits: Shape (N, class_count).
        scores: Class probabilities, shape (N, class_count). A bundle outputs these, not logits.
        unfamiliar: A bundle's out-of-distribution flags, bool, shape (N,).
    """

    features: Tensor
    logits: Tensor | None = None
    scores: Tensor | None = None
    unfamiliar: Tensor | None = None

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, selection: Tensor | slice) -> ModelOutputs:
        """Return the outputs of the images that a mask, indices or a slice select."""

        def select(values: Tensor | None) -> Tensor | None:
            return None if values is None else values[selection]

        return ModelOutputs(
            self.features[selection],
            select(self.logits),
            select(self.scores),
            select(self.unfamiliar),
        )

    @staticmethod
    def concatenate(batches: Sequence[ModelOutputs]) -> ModelOutputs:
        """Join the outputs of one model for consecutive batches."""

        def join(tensors: list[Tensor | None]) -> Tensor | None:
            present = [tensor for tensor in tensors if tensor is not None]
            return torch.cat(present) if present else None

        return ModelOutputs(
            torch.cat([batch.features for batch in batches]),
            join([batch.logits for batch in batches]),
            join([batch.scores for batch in batches]),
            join([batch.unfamiliar for batch in batches]),
        )

    def get_logits(self) -> Tensor:
        """Return `logits`, or raise `ValueError` if there are none."""
        if self.logits is None:
            raise ValueError("These model outputs have no logits.")
        return self.logits


@torch.no_grad()
def extract_features(
    model: ImageClassifier,
    images: Tensor | Iterable[Tensor],
    context: DeviceContext,
    *,
    autocast: bool = False,
    description: str | None = None,
) -> Tensor:
    """Compute features in micro-batches, which shrink if the device runs out of memory.

    Args:
        model: A model on the context's device.
        images: Pixel values from 0 to 255, shape (N, H, W, 3), or an iterable of such batches.
        context: The result of `use_device`.
        autocast: Whether to use the context's fast precision. Otherwise the features are computed
            in float32, as the exported model will compute them.
        description: Label of a progress bar over each tensor's micro-batches, or None for no bar.

    Returns:
        float32 features on the device, shape (N, D).
    """

    def extract_from_batch(batch: Tensor) -> Tensor:
        micro_batches: Iterable[Tensor] = batch.split(context.micro_batch_size)
        if description is not None:
            micro_batches = track_progress(micro_batches, description)
        forward = functools.partial(context.forward_features, model, autocast=autocast)
        return torch.cat([forward(micro_batch) for micro_batch in micro_batches])

    batches = [images] if isinstance(images, Tensor) else images
    operations = (functools.partial(extract_from_batch, batch) for batch in batches)
    return torch.cat([context.run_with_oom_retry(operation) for operation in operations])


def compute_logits(model: ImageClassifier, images: Tensor, context: DeviceContext) -> Tensor:
    """Return the float32 logits of `images` on the CPU, shape (N, class_count)."""
    return model.head(extract_features(model, images, context)).cpu()


def compute_outputs(
    model: ImageClassifier,
    images: Tensor | Iterable[Tensor],
    context: DeviceContext,
    *,
    autocast: bool = False,
) -> ModelOutputs:
    """Return features and logits on the CPU. The arguments are those of `extract_features`."""
    features = extract_features(model, images, context, autocast=autocast)
    return ModelOutputs(features.cpu(), model.head(features).cpu())
