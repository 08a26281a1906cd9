"""`ImageClassifier`: one interface to any network, from uint8 images to features to logits."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from edgeadapt.models.auxiliary import AuxiliaryNetwork
from edgeadapt.models.feature_tap import FeatureTap
from edgeadapt.models.normalization import InputNormalization, Normalization
from edgeadapt.models.state_dict import StoredModule


class ImageClassifier(StoredModule):
    """Input normalization, the user's network as a feature extractor, and a replaceable head.

    It starts in eval mode with all parameters frozen. Its methods take RGB images of shape
    (N, H, W, 3) with values from 0 to 255, as uint8 or float.

    Args:
        body: The user's module, including its original final layer. It is not copied.
        normalization: The input channels and constants that `body` expects.
        width: The image width to optimize for.

    Attributes:
        final_layer_name: The submodule of `body` whose input is the feature vector. If None, the
            features are the output of `body`. Set by `attach_source_head`.
        feature_tap: An intermediate layer whose pooled output is appended to the features, or None.
        auxiliary: A second backbone whose features are appended last, or None.
        head: Maps features to logits. The identity until `attach_source_head` sets it.
    """

    STORED_NAMES: ClassVar[Mapping[str, str]] = {
        "body": "body",
        "head": "head",
        "auxiliary": "auxiliary",
    }

    def __init__(self, body: nn.Module, normalization: Normalization, width: int) -> None:
        super().__init__()
        self.body = body
        self.normalization = normalization
        self.input_normalization = InputNormalization(normalization, width)
        self.final_layer_name: str | None = None
        self.feature_tap: FeatureTap | None = None
        self.auxiliary: AuxiliaryNetwork | None = None
        self.head: nn.Module = nn.Identity()
        self.memory_format = torch.contiguous_format
        self.eval().requires_grad_(False)

    @property
    def device(self) -> torch.device:
        """The device that the model is on."""
        return self.input_normalization.offset.device

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits, shape (N, class_count)."""
        return self.head(self.forward_features(images))

    def forward_features(self, images: Tensor) -> Tensor:
        """Return the float32 input of the head, shape (N, D)."""
        blocks: list[Tensor] = []
        with contextlib.ExitStack() as hooks:
            if tap := self.feature_tap:
                layer = self.body.get_submodule(tap.layer_name)
                hooks.enter_context(
                    layer.register_forward_hook(
                        lambda _, __, output: blocks.append(tap.pool(output))
                    )
                )
            blocks.insert(0, self._forward_final_features(images))
        if self.auxiliary is not None:
            blocks.append(self.auxiliary(images))
        return torch.cat(blocks, 1) if len(blocks) > 1 else blocks[0]

    def _forward_final_features(self, images: Tensor) -> Tensor:
        if self.final_layer_name is None:
            return self.forward_body(images).unsqueeze(-1).flatten(1).float()
        layer_inputs: list[Tensor] = []
        layer = self.body.get_submodule(self.final_layer_name)
        with layer.register_forward_pre_hook(lambda _, inputs: layer_inputs.append(inputs[0])):
            self.forward_body(images)
        return layer_inputs[-1].flatten(1).float()

    def forward_body(self, images: Tensor) -> Any:
        """Normalize `images` and return the unprocessed output of the user's module."""
        pixels = self.input_normalization(images)
        return self.body(pixels.contiguous(memory_format=self.memory_format))

    def supports_input_size(self, height: int, width: int) -> bool:
        """Return whether the model gives finite logits at this size, as most CNNs do at any."""
        image = torch.zeros(1, height, width, 3, dtype=torch.uint8, device=self.device)
        try:
            return bool(self(image).isfinite().all())
        except torch.OutOfMemoryError:
            raise
        except Exception:  # The user's code may raise anything.
            return False

    def copy_for_width(self, width: int) -> ImageClassifier:
        """Return a deep copy that is optimized for images of `width`."""
        clone = copy.deepcopy(self)
        clone.input_normalization.set_width(width)
        return clone

    def copy_with_head(self, head: nn.Module) -> ImageClassifier:
        """Return a model with another head, which shares everything else with this one."""
        clone = copy.copy(self)
        clone._modules = {**self._modules, "head": head}
        clone.memory_format = torch.contiguous_format
        return clone

    def set_normalization(self, normalization: Normalization) -> None:
        """Replace the input channel order and constants."""
        width = len(self.input_normalization.offset)
        self.normalization = normalization
        self.input_normalization = InputNormalization(normalization, width).to(self.device).eval()

    def set_memory_format(self, memory_format: torch.memory_format) -> None:
        """Use `memory_format` for the inputs and the convolution weights."""
        self.memory_format = memory_format
        for parameter in self.body.parameters():
            if parameter.ndim == 4:
                parameter.data = parameter.data.contiguous(memory_format=memory_format)

    def as_export_module(self) -> nn.Module:
        """Return a wrapper that outputs (probabilities, features), as the ONNX graph does."""
        return _ExportModule(self)


class _ExportModule(nn.Module):
    def __init__(self, network: ImageClassifier) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.network.forward_features(images)
        return self.network.head(features).softmax(1), features
