"""Load the unlabeled frames of `fit`, and embed them once with the teacher and the source model."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from edgeadapt.data.duplicates import find_near_duplicates
from edgeadapt.data.fit_data import FitData
from edgeadapt.data.loader import get_decode_preprocessing, resize_images
from edgeadapt.data.unlabeled import UnlabeledSummary, load_unlabeled_images
from edgeadapt.engine.device import use_device
from edgeadapt.engine.feature_cache import extract_cached_features
from edgeadapt.engine.inference import ModelOutputs, extract_features
from edgeadapt.methods.pseudo_labeling.few_shot import PseudoLabeler
from edgeadapt.methods.pseudo_labeling.training_set import UnlabeledFrames
from edgeadapt.models.classifier import ImageClassifier
from edgeadapt.models.loading.teacher import Teacher
from edgeadapt_exporters.bundle.samples import MAX_STORED_FRAMES
from edgeadapt_runtime.image.preprocessing import Preprocessing
from edgeadapt_runtime.utils.types import Uint8Array

_INLIER_THRESHOLD = 0.5


@dataclass(frozen=True)
class UnlabeledPool:
    """The unlabeled images of one `fit` call.

    Attributes:
        images: uint8, shape (F, H, W, 3).
        frames: The same images with their embeddings, or None if there are none.
        summary: Counts of the images that were found and dropped, and the teacher's name.
        inlier_mask: Shape (F,). False for an image that appears to be of none of the classes.
    """

    images: Tensor
    frames: UnlabeledFrames | None
    summary: UnlabeledSummary
    inlier_mask: Tensor

    def get_export_frames(
        self, preprocessing: Preprocessing
    ) -> tuple[Uint8Array, NDArray[np.bool_]]:
        """Return the images that the bundle stores, resized, and their inlier mask."""
        images = resize_images(self.images[:MAX_STORED_FRAMES], preprocessing)
        return images.numpy(), self.inlier_mask[:MAX_STORED_FRAMES].numpy()


def embed_unlabeled_images(
    source: Path,
    teacher: Teacher | None,
    model: ImageClassifier,
    anchor_features: Tensor,
    fit_data: FitData,
    output_preprocessing: Preprocessing,
    device: torch.device,
) -> UnlabeledPool:
    """Load unlabeled images, and compute the features that pseudo-labeling needs.

    Args:
        source: A directory of images, or a video file.
        teacher: The teacher, or None.
        model: The source model.
        anchor_features: Its features of the support images that `fit_data.anchors` selects.
        fit_data: The support and validation sets. Frames that match a validation image are dropped.
        output_preprocessing: The preprocessing of the bundle.
        device: Where to run both models.

    Returns:
        The images, with their embeddings unless there is no image.
    """
    native_preprocessing = fit_data.native_preprocessing
    decode_preprocessing = get_decode_preprocessing(
        output_preprocessing,
        native_preprocessing,
        teacher.preprocessing if teacher else output_preprocessing,
    )
    validation_set = fit_data.get_validation_set(decode_preprocessing)
    validation_images = validation_set.images if validation_set else None
    images, summary = load_unlabeled_images(
        source, decode_preprocessing, validation_images, fit_data.seed
    )
    if not len(images):
        return UnlabeledPool(images, None, summary, torch.ones(0, dtype=torch.bool))

    anchors = fit_data.get_support_set(decode_preprocessing)[fit_data.anchors]
    teacher_outputs = None
    if teacher:
        teacher_outputs = ModelOutputs(_embed_with_teacher(teacher, anchors.images, images, device))
    frame_features = _embed_with_source(model, resize_images(images, native_preprocessing), device)
    features = torch.cat([anchor_features, frame_features])
    mapping = fit_data.class_mapping
    logits = model.head(features)[:, : mapping.source_class_count]
    model_outputs = ModelOutputs(features, logits if mapping.source_class_count else None)
    labeler = PseudoLabeler(model_outputs, teacher_outputs, anchors.targets, len(mapping.labels))
    near_duplicate_mask = find_near_duplicates(images, anchors.images, anchors.targets)
    teacher_features = teacher_outputs.features if teacher_outputs else None
    frames = UnlabeledFrames(images, labeler, logits, teacher_features, near_duplicate_mask)
    return UnlabeledPool(images, frames, summary, labeler.inlier_weights > _INLIER_THRESHOLD)


def _embed_with_teacher(
    teacher: Teacher, anchor_images: Tensor, frames: Tensor, device: torch.device
) -> Tensor:
    images = torch.cat(
        [resize_images(item, teacher.preprocessing) for item in (anchor_images, frames)]
    )
    description = "Embedding the frames with the teacher"
    with use_device(teacher.network, device, images) as context:
        return extract_cached_features(teacher.network, images, context, description)


def _embed_with_source(model: ImageClassifier, frames: Tensor, device: torch.device) -> Tensor:
    description = "Embedding the frames with the source model"
    with use_device(model, device, frames) as context:
        return extract_features(
            model, frames, context, autocast=True, description=description
        ).cpu()
