"""Keep the support images out of a head that is fitted on flattened feature maps.

A centroid or a ridge update is a linear combination of the support images' features. If those are
flattened feature maps, gradient descent on an input recovers the images from the head's weights.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from edgeadapt.engine.device import DeviceContext
from edgeadapt.engine.inference import extract_features
from edgeadapt.models.classifier import ImageClassifier
from edgeadapt.models.heads import CentroidHead, LinearHead, PartialHead

_PROBE_COUNT = 8
# Smaller feature vectors or maps hold no recognizable picture, and could match a layout by chance.
_MIN_FEATURE_COUNT = 64
_MIN_POSITION_COUNT = 4
# The correlation between one channel's positions above which features are a flattened map.
_MIN_CORRELATION = 0.15
# Its minimum significance, in standard errors, because a few features can correlate by chance.
_MIN_Z_SCORE = 8.0


def create_feature_projection(
    model: ImageClassifier, images: Tensor, device_context: DeviceContext
) -> Callable[[Tensor], Tensor] | None:
    """Return a projection that removes the spatial layout from `model`'s features.

    It keeps each channel's mean and the logits of `model.head`. A linear head that is fitted on
    projected features therefore applies unchanged to the original ones.

    Args:
        model: The classifier, with the head that the fit starts from.
        images: uint8, shape (N, H, W, 3). Only their size is used.
        device_context: The device that holds `model`.

    Returns:
        An orthogonal projection of CPU features, shape (N, D); or None if they are already pooled.
    """
    generator = torch.Generator().manual_seed(0)
    colors = torch.randint(256, (_PROBE_COUNT, 1, 1, 3), generator=generator, dtype=torch.uint8)
    probes = colors.expand(-1, *images.shape[1:]).contiguous()
    responses = extract_features(model, probes, device_context).cpu()
    layout = _detect_layout(responses)
    if layout is None:
        return None
    tensors = model.head.state_dict().values()
    rows = torch.cat([tensor.cpu() for tensor in tensors if tensor.ndim == 2] or [responses[:0]])
    _, singular_values, basis = torch.linalg.svd(
        rows - _average_positions(rows, layout), full_matrices=False
    )
    basis = basis[singular_values > 1e-4 * rows.norm()]
    return lambda features: _average_positions(features, layout) + features @ basis.T @ basis


def fit_pooled_head(
    fit: Callable[[Tensor], nn.Module],
    features: Tensor,
    projection: Callable[[Tensor], Tensor] | None,
) -> nn.Module:
    """Fit any head on projected features, and correct it for use on the original ones.

    Args:
        fit: Returns a new head on the CPU, given the support set's features.
        features: CPU features of the support set, shape (N, D).
        projection: The result of `create_feature_projection`.
    """
    if projection is None:
        return fit(features)
    projected = projection(features)
    head = fit(projected)
    # Cosine heads divide by the norm of the original features, which is larger by this factor.
    gain = features.norm() / projected.norm().clamp(min=1e-12)
    support_head = head.support_head if isinstance(head, PartialHead) else head
    if isinstance(support_head, CentroidHead):
        support_head.centroids *= gain
    elif isinstance(support_head, LinearHead):  # Adam's elementwise steps leave the subspace.
        support_head.weight.copy_(projection(support_head.weight))
    if isinstance(head, PartialHead) and head.novelty_head is not None:
        head.novelty_head.weight.mul_(gain)
    return head


def _detect_layout(responses: Tensor) -> tuple[int, int, int] | None:
    """Find the feature map from the responses to uniform images, shape (_PROBE_COUNT, D).

    All positions of a channel respond alike to them. This needs no access to the network's layers,
    so it also works for an imported graph.

    Returns:
        (channels, positions, 1) or (1, positions, channels); None if there is no such layout.
    """
    feature_count = responses.shape[1]
    if feature_count < _MIN_FEATURE_COUNT:
        return None
    deviations = responses - responses.mean(0)
    standardized = deviations / (deviations.norm(dim=0) + 1e-4 * deviations.norm(dim=0).max())
    standardized -= standardized.mean(1, keepdim=True)
    best_layout = None
    best_z_score = _MIN_Z_SCORE
    for position_count in range(_MIN_POSITION_COUNT, feature_count // 2 + 1):
        channel_count, remainder = divmod(feature_count, position_count)
        if remainder:
            continue
        for layout in ((channel_count, position_count, 1), (1, position_count, channel_count)):
            means = _average_positions(standardized, layout)
            explained = float(means.square().sum() / standardized.square().sum())
            correlation = (position_count * explained - 1) / (position_count - 1)
            # Lower for a part of a map and for several maps together than for one whole map.
            z_score = correlation * (position_count - 1) * channel_count**0.5
            if correlation > _MIN_CORRELATION and z_score > best_z_score:
                best_layout = layout
                best_z_score = z_score
    return best_layout


def _average_positions(features: Tensor, layout: tuple[int, int, int]) -> Tensor:
    """Replace each feature by the mean of its channel."""
    maps = features.unflatten(1, layout)
    return maps.mean(2, keepdim=True).expand_as(maps).flatten(1)
