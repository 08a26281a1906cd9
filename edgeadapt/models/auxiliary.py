"""An auxiliary network: a second backbone whose features are appended to a model's own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn import functional as F

from edgeadapt.models.state_dict import StoredModule


class AuxiliaryNetwork(StoredModule):
    """Runs a backbone on the model's input, resized to the backbone's own size.

    Args:
        network: An `ImageClassifier`, of which only the features are used.
        size: The height and width that it takes.
        architecture: The stored form of its `Architecture`, from which a bundle rebuilds it.
    """

    STORED_NAMES: ClassVar[Mapping[str, str]] = {"network": "network"}

    def __init__(
        self, network: nn.Module, size: tuple[int, int], architecture: dict[str, Any]
    ) -> None:
        super().__init__()
        self.network: Any = network
        self.size = size
        self.architecture = architecture
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        """Return the features, shape (N, D), of images of shape (N, H, W, 3)."""
        if images.shape[1:3] != self.size:
            pixels = F.interpolate(images.permute(0, 3, 1, 2).float(), self.size, mode="bilinear")
            images = pixels.permute(0, 2, 3, 1)
        return self.network.forward_features(images)
