"""Regularizers that keep a fine-tuned model close to the source: L2-SP and DELTA."""

import copy
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.hooks import RemovableHandle

from edgeadapt.data.dataset import ImageDataset
from edgeadapt.engine.device import DeviceContext
from edgeadapt.engine.inference import extract_features
from edgeadapt.models.batchnorm import use_batch_statistics
from edgeadapt.models.classifier import ImageClassifier
from edgeadapt.models.introspection import find_stage_output_modules


def compute_l2_sp_penalty(module: nn.Module, source_module: nn.Module) -> Tensor:
    """Return half the squared distance between parameters, so its coefficient is a weight decay."""
    pairs = zip(module.parameters(), source_module.parameters(), strict=True)
    distances = [(current - source.detach()).square().sum() for current, source in pairs]
    return torch.stack(distances).sum() / 2


def compute_channel_attention(head: nn.Module, features: Tensor, targets: Tensor) -> Tensor:
    """Compute DELTA's attention: a softmax over the loss when each feature is zeroed.

    Args:
        head: Maps features to logits.
        features: Shape (N, D).
        targets: Class indices, shape (N,).

    Returns:
        Weights, shape (N, D), whose rows sum to 1.
    """
    feature_count = features.shape[1]
    masks = 1 - torch.eye(feature_count, device=features.device)
    ablation_losses = [
        F.cross_entropy(head(sample * masks), target.expand(feature_count), reduction="none")
        for sample, target in zip(features, targets, strict=True)
    ]
    return torch.stack(ablation_losses).softmax(1)


class DeltaRegularizer:
    """The attention-weighted squared distance between a model's activations and the source's.

    It compares the last stage's feature maps if their channels are the model's features, and
    otherwise the features themselves. As a context manager, it installs the hooks that record them.
    """

    def __init__(
        self, model: ImageClassifier, support_set: ImageDataset, device_context: DeviceContext
    ) -> None:
        self._model = model
        self._source_model = copy.deepcopy(model)
        self._device_context = device_context
        features = extract_features(model, support_set.images, device_context)
        targets = support_set.targets.to(device_context.device)
        self._attention = compute_channel_attention(model.head, features, targets)
        self._sample_image = support_set.images[0].to(device_context.device)
        self._activations: list[Tensor] = []
        self._hooks: list[RemovableHandle] = []

    def __enter__(self) -> Self:
        self._hooks = [self._register_hook(model) for model in (self._model, self._source_model)]
        return self

    def __exit__(self, *exception_info: object) -> None:
        for hook in self._hooks:
            hook.remove()

    def compute_penalties(self, images: Tensor, indices: Tensor) -> Tensor:
        """Compute the distance for the batch that the fine-tuned model has just processed.

        Args:
            images: That batch, shape (B, H, W, 3).
            indices: Its indices in the support set, shape (B,).

        Returns:
            Penalties, shape (B,).
        """
        with torch.no_grad(), use_batch_statistics(self._source_model, track_running_stats=False):
            self._device_context.forward_features(self._source_model, images)
        source_activations = self._activations.pop().float()
        activations = self._activations.pop().float()
        squared_errors = (activations - source_activations).square()
        channel_distances = squared_errors.reshape(*activations.shape[:2], -1).sum(2)
        return (self._attention[indices] * channel_distances).sum(1)

    def _register_hook(self, model: ImageClassifier) -> RemovableHandle:
        def record_output(module: nn.Module, inputs: object, output: Tensor) -> None:
            self._activations.append(output)

        def record_input(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            self._activations.append(inputs[0])

        if stages := find_stage_output_modules(model, self._sample_image):
            hook = stages[-1].register_forward_hook(record_output)
            model.forward_features(self._sample_image[None])
            channel_count = self._activations[-1].shape[1]
            runs_once = len(self._activations) == 1
            self._activations.clear()
            if runs_once and channel_count == self._attention.shape[1]:
                return hook
            hook.remove()
        if model.final_layer_name is None:
            return model.body.register_forward_hook(record_output)
        final_layer = model.body.get_submodule(model.final_layer_name)
        return final_layer.register_forward_pre_hook(record_input)
