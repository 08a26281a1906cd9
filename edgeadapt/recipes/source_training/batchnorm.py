"""Re-estimate BatchNorm statistics during source training.

Running averages lag behind the weights, and describe augmented images, not the original ones.
"""

import torch
from torch import Tensor

from edgeadapt.data.domains import DomainDataset
from edgeadapt.data.samplers import sample_weighted_batches
from edgeadapt.engine.device import DeviceContext
from edgeadapt.methods.batchnorm_statistics import replace_batchnorm_statistics
from edgeadapt.models.batchnorm import get_batchnorm_layers
from edgeadapt.models.classifier import ImageClassifier
from edgeadapt_runtime.image.preprocessing import Preprocessing


def sample_statistics_indices(dataset: DomainDataset, sample_count: int) -> Tensor:
    """Draw at most `sample_count` dataset indices, with torch's global generator.

    Args:
        dataset: The source and target images.
        sample_count: Upper bound on the number of indices, for both domains together.

    Returns:
        Source indices, followed by as many target indices if there is a target, as in a training
        batch.
    """
    source_count = len(dataset.source)
    target_count = len(dataset.target)
    per_domain = min(sample_count // 2 if target_count else sample_count, source_count)
    # Systematic sampling keeps the class proportions. Statistics from a random excess of one class
    # would move the decision boundaries.
    weights = torch.ones(source_count)
    source_indices = sample_weighted_batches(weights, 1, per_domain, torch.default_generator)[0]
    if not target_count:
        return source_indices
    target_indices = torch.randperm(max(per_domain, target_count))[:per_domain] % target_count
    return torch.cat([source_indices, source_count + target_indices])


def recompute_batchnorm_statistics(
    model: ImageClassifier,
    dataset: DomainDataset,
    indices: Tensor,
    preprocessing: Preprocessing,
    device_context: DeviceContext,
) -> None:
    """Replace the model's BatchNorm statistics, if any, by those of the images at `indices`.

    Args:
        model: The model, which is modified in place.
        dataset: The source and target images.
        indices: Dataset indices from `sample_statistics_indices`, shape (N,).
        preprocessing: The crop and resize of the images, which are not augmented.
        device_context: The device that holds `model`.
    """
    if get_batchnorm_layers(model):
        images = next(dataset.load_batches([indices], preprocessing))
        replace_batchnorm_statistics(model, images, device_context)
