"""Unsupervised domain adaptation for `train --target`: self-training combined with CDAN."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from edgeadapt.data.domains import DomainDataset
from edgeadapt.engine.device import DeviceContext
from edgeadapt.engine.inference import ModelOutputs, compute_outputs
from edgeadapt.methods.cdan import DomainDiscriminator, compute_reversal_coefficient
from edgeadapt.methods.losses import LABEL_SMOOTHING
from edgeadapt.methods.pseudo_labeling.teacher_probe import TeacherClassifier
from edgeadapt.methods.pseudo_labeling.unsupervised import (
    TargetPseudoLabels,
    exceeds_quality_margin,
)
from edgeadapt.models.batchnorm import get_batchnorm_layers
from edgeadapt.models.classifier import ImageClassifier
from edgeadapt.recipes.source_training.batchnorm import (
    recompute_batchnorm_statistics,
    sample_statistics_indices,
)
from edgeadapt_runtime.image.preprocessing import Preprocessing
from edgeadapt_runtime.utils.progress import track_progress


@dataclass(frozen=True)
class TargetDomainHyperparameters:
    """Hyperparameters of training with a target domain.

    They were chosen on Office-31 webcam to Amazon and on the `train` splits of PACS and parking
    (docs/papers.md).

    Attributes:
        source_only_fraction: Fraction of steps trained on source data only. Earlier pseudo-labels
            cause confirmation bias.
        statistics_sample_count: Images that set the BatchNorm statistics before pseudo-labeling.
        label_shift_sample_count: Target images in the test for label shift.
        teacher_comparison_sample_count: Target images on which teacher and model are compared.
    """

    source_only_fraction: float = 1 / 3
    statistics_sample_count: int = 64
    label_shift_sample_count: int = 128
    teacher_comparison_sample_count: int = 512


HYPERPARAMETERS = TargetDomainHyperparameters()


class TargetDomainAdapter:
    """Maintains the target's pseudo-labels, and computes the loss of a two-domain batch.

    A target index counts from the first target image, not from the start of the dataset.

    Attributes:
        discriminator: CDAN's domain discriminator, which the trainer optimizes.
        source_only_fraction: The training progress at which the target joins the batches.
        uses_teacher: Whether the teacher contributes to the pseudo-labels. It is decided before the
            first ones, because self-training then makes the model agree with them.
    """

    def __init__(
        self,
        model: ImageClassifier,
        dataset: DomainDataset,
        preprocessing: Preprocessing,
        device_context: DeviceContext,
        teacher: TeacherClassifier | None,
    ) -> None:
        self._model = model
        self._dataset = dataset
        self._preprocessing = preprocessing
        self._device_context = device_context
        self._teacher = teacher
        self._pseudo_labels = TargetPseudoLabels(len(dataset.target), dataset.source_targets)
        class_count, feature_count = model.head.get_parameter("weight").shape
        self.discriminator = DomainDiscriminator(feature_count, class_count).to(
            device_context.device
        )
        self.source_only_fraction = HYPERPARAMETERS.source_only_fraction
        self.uses_teacher = False

    def update_pseudo_labels(self, target_indices: Tensor, is_first_update: bool) -> None:
        """Re-estimate the BatchNorm statistics, and pseudo-label the images of the next steps.

        Args:
            target_indices: The target images that need a pseudo-label.
            is_first_update: Whether the model has so far been trained on the source only.
        """
        sample_count = HYPERPARAMETERS.statistics_sample_count
        if is_first_update and get_batchnorm_layers(self._model) and self._biases_statistics():
            indices = sample_statistics_indices(self._dataset, 2 * sample_count)
            self._recompute_statistics(indices.chunk(2)[0])  # The source half.
        else:
            self._recompute_statistics(sample_statistics_indices(self._dataset, sample_count))
        if is_first_update and self._teacher:
            self.uses_teacher = self._is_teacher_better(self._teacher)
        if self._teacher and self.uses_teacher:
            self._pseudo_labels.update(
                target_indices, self._predict, self._teacher.predict, self._teacher.reliability
            )
        else:
            self._pseudo_labels.update(target_indices, self._predict)

    def compute_losses(
        self,
        features: Tensor,
        logits: Tensor,
        source_targets: Tensor,
        target_indices: Tensor,
        progress: float,
    ) -> Tensor:
        """Compute classification plus adversarial loss for S source and then T target images.

        Args:
            features: Shape (S + T, D).
            logits: Shape (S + T, class_count).
            source_targets: Class indices of the source images on the CPU, shape (S,).
            target_indices: Target indices on the CPU, shape (T,).
            progress: Fraction of the whole training that is complete.

        Returns:
            Losses, shape (S + T,).
        """
        device = self._device_context.device
        pseudo_labels = self._pseudo_labels
        source_count = len(source_targets)
        targets = torch.cat([source_targets, pseudo_labels.predictions[target_indices]]).to(device)
        losses = F.cross_entropy(logits, targets, reduction="none", label_smoothing=LABEL_SMOOTHING)
        start = self.source_only_fraction
        adaptation_progress = max(progress - start, 0) / (1 - start)
        ramp = compute_reversal_coefficient(adaptation_progress)
        target_weights = ramp * pseudo_labels.confidence[target_indices]
        sample_weights = torch.cat([torch.ones(source_count), target_weights])
        # Weight the source to the target's class distribution. Otherwise adversarial training
        # would force the two to match (Tachet des Combes et al., NeurIPS 2020).
        importance = pseudo_labels.class_weights[source_targets]
        importance = torch.cat([importance / importance.mean(), torch.ones(len(target_indices))])
        adversarial_losses = self.discriminator(
            features, logits.softmax(1), source_count, adaptation_progress
        )
        # The factor 2 compensates for each domain being half of the batch.
        return 2 * sample_weights.to(device) * losses + importance.to(device) * adversarial_losses

    def _is_teacher_better(self, teacher: TeacherClassifier) -> bool:
        # A separate generator, so that a rejected teacher does not change the trained model.
        generator = torch.Generator().manual_seed(0)
        permutation = torch.randperm(len(self._dataset.target), generator=generator)
        indices = permutation[: HYPERPARAMETERS.teacher_comparison_sample_count]
        return exceeds_quality_margin(teacher.predict(indices), self._predict(indices))

    def _biases_statistics(self) -> bool:
        """Return whether including the target in the BatchNorm statistics harms the predictions.

        A target that is mostly one class does, until the model has been trained on it. A large
        covariate shift also skews the predictions, but there the target's statistics help, so the
        two cases are distinguished by confidence.
        """
        permutation = torch.randperm(len(self._dataset.target))
        target_indices = permutation[: HYPERPARAMETERS.label_shift_sample_count]
        sample_count = HYPERPARAMETERS.statistics_sample_count
        both_domains = sample_statistics_indices(self._dataset, sample_count)

        def predict_with_statistics_of(indices: Tensor) -> Tensor:
            self._recompute_statistics(indices)
            return self._predict(target_indices).get_logits().softmax(1)

        source_probabilities = predict_with_statistics_of(both_domains.chunk(2)[0])
        if not self._pseudo_labels.has_label_shift(source_probabilities):
            return False
        mixed_probabilities = predict_with_statistics_of(both_domains)
        return bool(source_probabilities.amax(1).mean() > mixed_probabilities.amax(1).mean())

    def _recompute_statistics(self, indices: Tensor) -> None:
        recompute_batchnorm_statistics(
            self._model, self._dataset, indices, self._preprocessing, self._device_context
        )

    def _predict(self, target_indices: Tensor) -> ModelOutputs:
        """Run the model on unaugmented images, where it is more accurate than on augmented ones."""
        indices = len(self._dataset.source) + target_indices
        index_batches = track_progress(
            indices.split(self._device_context.micro_batch_size),
            "Pseudo-labelling the target images",
        )
        batches = self._dataset.load_batches(index_batches, self._preprocessing)
        return compute_outputs(self._model, batches, self._device_context, autocast=True)
