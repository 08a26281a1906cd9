"""A network's final features and those of its feature tap, from one forward pass."""

from __future__ import annotations

import copy
from dataclasses import dataclass

from torch import Tensor

from edgeadapt.engine.device import DeviceContext
from edgeadapt.engine.inference import extract_features
from edgeadapt.models.classifier import ImageClassifier
from edgeadapt.models.feature_tap import FeatureTap
from edgeadapt.models.introspection import find_feature_tap


@dataclass(frozen=True)
class TappedFeatures:
    """The float32 CPU features of N images.

    Attributes:
        final: The input of the model's own head, shape (N, D).
        tapped: The features of `tap`, shape (N, T). T is 0 without one.
        tap: A tap that can be added to the model, or None.
    """

    final: Tensor
    tapped: Tensor
    tap: FeatureTap | None

    def __getitem__(self, selection: slice) -> TappedFeatures:
        """Return the features of some of the images."""
        return TappedFeatures(self.final[selection], self.tapped[selection], self.tap)


def add_feature_tap(model: ImageClassifier, tap: FeatureTap | None) -> ImageClassifier:
    """Return a model that shares the weights of `model`, and also reads `tap` if there is one."""
    clone = copy.copy(model)
    clone.feature_tap = tap or model.feature_tap
    return clone


def extract_tapped_features(
    model: ImageClassifier, images: Tensor, class_count: int, context: DeviceContext
) -> TappedFeatures:
    """Run `model` on uint8 `images`. `class_count` bounds the size of the tap."""
    tap = None
    if model.feature_tap is None and model.auxiliary is None:
        tap = find_feature_tap(model, images[0], class_count)
    final_count = extract_features(model, images[:1], context).shape[1]
    features = extract_features(add_feature_tap(model, tap), images, context).cpu()
    return TappedFeatures(features[:, :final_count], features[:, final_count:], tap)
