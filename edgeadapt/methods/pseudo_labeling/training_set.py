"""Build the training set from the support set and pseudo-labeled frames."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from edgeadapt.data.dataset import ImageDataset
from edgeadapt.data.loader import resize_images
from edgeadapt.methods.finetune import TrainingSet
from edgeadapt.methods.label_propagation import center_features
from edgeadapt.methods.losses import compute_class_balanced_weights
from edgeadapt.methods.pseudo_labeling.few_shot import PseudoLabeler
from edgeadapt_runtime.image.preprocessing import Preprocessing


@dataclass(frozen=True)
class SelfTrainingHyperparameters:
    """Sampling weights for self-training, chosen on the `train` splits of docs/benchmarks.md.

    Attributes:
        support_weight: Sampling weight of a support image; a frame's is at most 1.
        min_frame_weight: Frames whose pseudo-label has no more weight than this are dropped.
        held_out_fraction: Of the frames, on which trained networks are compared.
        max_held_out_count: Limit on those frames.
        min_held_out_count: With fewer, the frames cannot compare networks.
    """

    support_weight: float = 2.0
    min_frame_weight: float = 0.02
    held_out_fraction: float = 0.15
    max_held_out_count: int = 150
    min_held_out_count: int = 15


HYPERPARAMETERS = SelfTrainingHyperparameters()

# Folds in the cross-validation of the pseudo-labeler, and of closed-form fits to its labels.
PSEUDO_LABEL_FOLD_COUNT = 10


@dataclass(frozen=True)
class UnlabeledFrames:
    """F unlabeled frames, with what pseudo-labeling needs.

    The anchors are the first images of the support set, which the pseudo-labeler learns from.

    Attributes:
        images: uint8, shape (F, H, W, 3), at any size.
        labeler: The pseudo-labeler of the anchors and the frames.
        source_logits: The source model's logits of the same images, with no column for a backbone.
        teacher_features: The teacher's features of the same images, or None without a teacher.
        near_duplicate_mask: Shape (F, anchor_count). True where a frame is a near-duplicate of an
            anchor.
        held_out_count: This many leading frames are not trained on. The frames are in random order.
    """

    images: Tensor
    labeler: PseudoLabeler
    source_logits: Tensor
    teacher_features: Tensor | None
    near_duplicate_mask: Tensor
    held_out_count: int = 0
    _logit_cache: dict[bytes, Tensor] = field(default_factory=dict, repr=False)

    def hold_out(self) -> UnlabeledFrames:
        """Return the same frames with some held out, or with none if there are too few."""
        count = int(HYPERPARAMETERS.held_out_fraction * len(self.images))
        if count < HYPERPARAMETERS.min_held_out_count:
            return self
        return replace(self, held_out_count=min(count, HYPERPARAMETERS.max_held_out_count))

    def get_held_out_set(self) -> tuple[Tensor, Tensor]:
        """Return the held-out frames that have a usable pseudo-label, and their class indices."""
        support_mask = torch.ones(self.near_duplicate_mask.shape[1], dtype=torch.bool)
        _, probabilities, weights = self.predict(support_mask)
        indices = weights[: self.held_out_count].nonzero()[:, 0]
        return self.images[indices], probabilities[indices].argmax(1)

    def predict(self, support_mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Pseudo-label without the held-out support images and their near-duplicate frames.

        Args:
            support_mask: Shape (support_count,). False for the held-out images.

        Returns:
            The anchors' logits; the frames' class probabilities; and their weights from 0 to 1.
        """
        anchor_count = self.near_duplicate_mask.shape[1]
        anchor_mask = support_mask[:anchor_count]
        frame_mask = ~self.near_duplicate_mask[:, ~anchor_mask].any(1)
        key = anchor_mask.numpy().tobytes()
        if key not in self._logit_cache:
            self._logit_cache[key] = self.labeler.predict(anchor_mask, frame_mask)
        logits = self._logit_cache[key]
        probabilities = logits[anchor_count:].softmax(1)
        weights = probabilities.amax(1).square() * self.labeler.inlier_weights * frame_mask
        weights[weights <= HYPERPARAMETERS.min_frame_weight] = 0
        return logits[:anchor_count], probabilities, weights


def build_training_set(
    support_set: ImageDataset,
    support_mask: Tensor,
    frames: UnlabeledFrames | None,
    preprocessing: Preprocessing,
    class_count: int,
) -> TrainingSet:
    """Combine support images with pseudo-labeled frames.

    Args:
        support_set: The labeled target images, at the size of `preprocessing`.
        support_mask: Shape (support_count,). False for the held-out images.
        frames: The unlabeled frames, or None.
        preprocessing: The input size of the model to train.
        class_count: Number of classes.

    Returns:
        The selected support images, followed by the frames that have a usable pseudo-label.
    """
    shots = support_set[support_mask]
    one_hot = F.one_hot(shots.targets, class_count).float()
    if frames is None:
        return TrainingSet(shots.images, one_hot, compute_class_balanced_weights(shots.targets))
    anchor_logits, probabilities, frame_weights = frames.predict(support_mask)
    is_selected = frame_weights > 0
    is_selected[: frames.held_out_count] = False
    soft_targets = torch.cat([one_hot, probabilities[is_selected]])
    support_weights = torch.full((len(shots),), HYPERPARAMETERS.support_weight)
    weights = torch.cat([support_weights, frame_weights[is_selected]])
    # Square-root resampling keeps a rare class present without amplifying its few wrong labels.
    weights = weights / (weights @ soft_targets)[soft_targets.argmax(1)].sqrt()
    teacher_features = None
    if frames.teacher_features is not None:
        anchor_count = len(anchor_logits)
        embeddings = center_features(frames.teacher_features, anchor_count)
        # Support images past the anchors get zero vectors, whose cosine loss has no gradient.
        padded = F.pad(embeddings[:anchor_count], (0, 0, 0, len(support_set) - anchor_count))
        teacher_features = torch.cat([padded[support_mask], embeddings[anchor_count:][is_selected]])
    images = torch.cat([shots.images, resize_images(frames.images[is_selected], preprocessing)])
    return TrainingSet(images, soft_targets, weights, teacher_features)
