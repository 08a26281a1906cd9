"""A feature tap: an intermediate feature map, pooled to a coarse grid, as an input of the head.

A network's final features discard where things are. Classes such as digits need that layout.
"""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

from edgeadapt.models.heads import l2_normalize


@dataclass(frozen=True)
class FeatureTap:
    """Where to read a feature map, and how to pool it. The fields are stored in bundles.

    Attributes:
        layer_name: The submodule of the network's body whose output is read.
        grid_side: Number of cells along each axis.
    """

    layer_name: str
    grid_side: int

    def pool(self, feature_map: Tensor) -> Tensor:
        """Return unit vectors, shape (N, C * grid_side**2), for a map of shape (N, C, H, W)."""
        # ONNX has no adaptive pooling, so cells overlap where the grid does not divide the map.
        sides = [int(side) for side in feature_map.shape[2:]]
        if min(sides) < self.grid_side:  # The input is smaller than the one that was fitted.
            return l2_normalize(F.adaptive_avg_pool2d(feature_map, self.grid_side).flatten(1))
        strides = [side // self.grid_side for side in sides]
        kernel = [side // self.grid_side + side % self.grid_side for side in sides]
        return l2_normalize(F.avg_pool2d(feature_map, kernel, strides).flatten(1).float())
