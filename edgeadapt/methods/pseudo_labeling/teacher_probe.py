"""Classify target images with a linear probe on a teacher's features.

The teacher is a foundation model, which is more robust to domain shift than the trained model.
"""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from edgeadapt.data.domains import DomainDataset
from edgeadapt.data.loader import get_decode_preprocessing, resize_images
from edgeadapt.engine.device import DeviceContext, use_device
from edgeadapt.engine.inference import ModelOutputs, extract_features
from edgeadapt.evaluation.classification_metrics import adjust_for_chance
from edgeadapt.methods.calibration import search_logit_scale
from edgeadapt.methods.linear_models import fit_ridge_with_leave_one_out
from edgeadapt.methods.losses import LABEL_SMOOTHING
from edgeadapt.models.loading.teacher import Teacher
from edgeadapt_runtime.image.preprocessing import Preprocessing
from edgeadapt_runtime.utils.progress import track_progress

# The features of a larger target set are computed on demand, so that memory use stays bounded.
MAX_CACHED_FEATURES = 4096
_CANDIDATE_SCALES = torch.logspace(-1, 2, 61)


@dataclass(frozen=True)
class ProbeHyperparameters:
    """Hyperparameters of the teacher's linear probe.

    They were chosen on Office-31 webcam to Amazon and on the `train` splits of PACS and parking
    (docs/papers.md).

    Attributes:
        sample_count: Source images that the probe is fitted to.
        min_samples_per_class: Raises `sample_count` when there are many classes.
        l2_penalty: Regularization of the ridge regression.
        zero_reliability_skill: Chance-adjusted leave-one-out balanced accuracy up to which the
            reliability is 0.
        full_reliability_skill: The value from which it is 1.
    """

    sample_count: int = 256
    min_samples_per_class: int = 5
    l2_penalty: float = 2.0
    zero_reliability_skill: float = 0.5
    full_reliability_skill: float = 0.9


HYPERPARAMETERS = ProbeHyperparameters()


class LinearProbe:
    """A ridge classifier with calibrated logits.

    Args:
        features: The training features on the CPU, shape (N, D).
        targets: Class indices, shape (N,).

    Attributes:
        reliability: From 0 to 1. It is 0 if the features do not encode what defines the classes,
            such as a small defect.
    """

    def __init__(self, features: Tensor, targets: Tensor) -> None:
        self._mean = F.normalize(features).mean(0)
        weight, held_out_logits = fit_ridge_with_leave_one_out(
            self._normalize(features), F.one_hot(targets).float(), HYPERPARAMETERS.l2_penalty
        )
        # Calibrated with the model's training loss, so that the logits of both can be added.
        compute_loss = functools.partial(F.cross_entropy, label_smoothing=LABEL_SMOOTHING)
        scale = search_logit_scale(
            held_out_logits, targets, _CANDIDATE_SCALES, compute_loss=compute_loss
        )
        self._weight = scale * weight
        is_correct = held_out_logits.argmax(1) == targets
        recalls = targets.bincount(is_correct.float()) / targets.bincount()
        skill = adjust_for_chance(float(recalls.sum()), chance_score=1, perfect_score=len(recalls))
        lower = HYPERPARAMETERS.zero_reliability_skill
        upper = HYPERPARAMETERS.full_reliability_skill
        self.reliability = min(max((skill - lower) / (upper - lower), 0), 1)

    def predict(self, features: Tensor) -> ModelOutputs:
        """Return `features`, shape (B, D), with the probe's logits for them."""
        return ModelOutputs(features, self._normalize(features) @ self._weight)

    def _normalize(self, features: Tensor) -> Tensor:
        return F.normalize(F.normalize(features) - self._mean)


class TeacherClassifier:
    """A teacher with a linear probe that is fitted to a sample of the source domain.

    Args:
        teacher: The feature extractor.
        dataset: The source and target images.
        decode_preprocessing: How images are decoded before they are resized for the teacher.
        context: The device that holds the teacher.
        source_permutation: A random permutation of the source indices. The probe is fitted to the
            first images of each class in that order.

    Attributes:
        reliability: The probe's reliability, from 0 to 1.
    """

    def __init__(
        self,
        teacher: Teacher,
        dataset: DomainDataset,
        decode_preprocessing: Preprocessing,
        context: DeviceContext,
        source_permutation: Tensor,
    ) -> None:
        self._teacher = teacher
        self._dataset = dataset
        self._decode_preprocessing = decode_preprocessing
        self._context = context
        samples_per_class = max(
            HYPERPARAMETERS.min_samples_per_class,
            HYPERPARAMETERS.sample_count // len(dataset.labels),
        )
        probe_indices = dataset.select_per_class(source_permutation, samples_per_class)
        probe_features = self._embed_images(probe_indices, "source")
        self._probe = LinearProbe(probe_features, dataset.source_targets[probe_indices])
        self.reliability = self._probe.reliability
        self._cached_features = None
        if self.reliability and len(dataset.target) <= MAX_CACHED_FEATURES:
            self._cached_features = self._embed_target_images(torch.arange(len(dataset.target)))

    def predict(self, target_indices: Tensor) -> ModelOutputs:
        """Return CPU features and logits for these indices into the dataset's target images."""
        if self._cached_features is not None:
            return self._probe.predict(self._cached_features[target_indices])
        return self._probe.predict(self._embed_target_images(target_indices))

    def _embed_target_images(self, target_indices: Tensor) -> Tensor:
        return self._embed_images(len(self._dataset.source) + target_indices, "target")

    def _embed_images(self, indices: Tensor, domain_name: str) -> Tensor:
        index_batches = track_progress(
            indices.split(self._context.micro_batch_size),
            f"Embedding the {domain_name} images with the teacher",
        )
        batches = (
            resize_images(images, self._teacher.preprocessing)
            for images in self._dataset.load_batches(index_batches, self._decode_preprocessing)
        )
        return extract_features(self._teacher.network, batches, self._context, autocast=True).cpu()


@contextlib.contextmanager
def use_teacher_classifier(
    teacher: Teacher,
    dataset: DomainDataset,
    preprocessing: Preprocessing,
    device: torch.device,
    source_permutation: Tensor,
) -> Iterator[TeacherClassifier | None]:
    """Fit the teacher's probe, and keep the teacher on `device` for the duration of the context.

    Args:
        teacher: The feature extractor.
        dataset: The source and target images.
        preprocessing: The trained model's preprocessing, whose framing the teacher shares.
        device: Where to run the teacher.
        source_permutation: A random permutation of the source indices.

    Yields:
        The classifier, or None if its reliability on the source classes is 0.
    """
    decode_preprocessing = get_decode_preprocessing(preprocessing, teacher.preprocessing)
    images = next(dataset.load_batches([source_permutation[:4]], decode_preprocessing))
    sample_images = resize_images(images, teacher.preprocessing)
    with use_device(teacher.network, device, sample_images) as context:
        classifier = TeacherClassifier(
            teacher, dataset, decode_preprocessing, context, source_permutation
        )
        yield classifier if classifier.reliability else None
