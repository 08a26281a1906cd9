"""Input normalization: from uint8 RGB images to the float tensor that a network expects."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from edgeadapt.config import MODEL_COLORS
from edgeadapt_runtime.errors import EdgeAdaptError, check_choice, format_option

# ITU-R BT.601.
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)


@dataclass(frozen=True)
class Normalization:
    """A network's input channels and their normalization constants.

    Attributes:
        color: "rgb", "bgr" or "gray".
        mean: One value per channel, in the order of `color`, for pixels scaled to [0, 1].
        std: The standard deviations, likewise.
    """

    color: str
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __post_init__(self) -> None:
        check_choice("color", self.color, MODEL_COLORS)
        channel_count = 1 if self.color == "gray" else 3
        has_channel_count = len(self.mean) == len(self.std) == channel_count
        if not (has_channel_count and min(self.std) > 0):
            raise EdgeAdaptError(
                f"A {self.color} model needs {channel_count} value(s) each for "
                f"{format_option('mean')} and {format_option('std')}, and standard deviations "
                f"above zero, got {self.mean} and {self.std}."
            )
        if max(self.mean) > 1 or max(self.std) > 1:
            raise EdgeAdaptError(
                f"{format_option('mean')} and {format_option('std')} are for pixels scaled from 0 "
                f"to 1, got {self.mean} and {self.std}. Divide yours by 255."
            )

    @property
    def mean_rgb(self) -> tuple[float, ...]:
        """The mean as an RGB color with values from 0 to 255."""
        mean = tuple(255 * value for value in self.mean)
        return {"rgb": mean, "bgr": mean[::-1], "gray": mean * 3}[self.color]

    def to_json(self) -> dict[str, Any]:
        """Return the stored form."""
        return {"color": self.color, "mean": list(self.mean), "std": list(self.std)}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Normalization:
        """Parse the result of `to_json`."""
        return cls(fields["color"], tuple(fields["mean"]), tuple(fields["std"]))


class InputNormalization(nn.Module):
    """Subtract the mean, convert the channels and the layout, and divide by the standard deviation.

    The exporters' graph rewrites depend on this order of operations.

    Args:
        normalization: The channels and constants.
        width: The image width to optimize for. Other widths work too.
    """

    offset: Tensor
    scale: Tensor
    luma_weights: Tensor
    bgr_indices: Tensor

    def __init__(self, normalization: Normalization, width: int) -> None:
        super().__init__()
        self.color = normalization.color
        # The offset is a whole image row: ONNX Runtime is ten times slower at broadcasting a pixel.
        offset = torch.tensor(normalization.mean_rgb).repeat(width, 1)
        scale = 1 / (255 * torch.tensor(normalization.std))
        luma_weights = torch.tensor(_LUMA_WEIGHTS).view(3, 1)
        self.register_buffer("offset", offset, persistent=False)
        self.register_buffer("scale", scale.view(1, -1, 1, 1), persistent=False)
        self.register_buffer("luma_weights", luma_weights, persistent=False)
        self.register_buffer("bgr_indices", torch.tensor([2, 1, 0]), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """Convert (N, H, W, 3) RGB images with values from 0 to 255 to float32 (N, C, H, W)."""
        offset = self.offset if len(self.offset) == images.shape[2] else self.offset[0]
        pixels = images.float() - offset
        if self.color == "gray":
            pixels = pixels @ self.luma_weights
        pixels = pixels.permute(0, 3, 1, 2)
        if self.color == "bgr":
            pixels = pixels.index_select(1, self.bgr_indices)
        return pixels * self.scale

    def set_width(self, width: int) -> None:
        """Optimize for images of another width."""
        self.offset = self.offset[:1].repeat(width, 1)
