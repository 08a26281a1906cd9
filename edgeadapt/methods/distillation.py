"""Feature distillation: train the student's features to predict the teacher's."""

from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn import functional as F

from edgeadapt.engine.device import DeviceContext
from edgeadapt.engine.inference import extract_features
from edgeadapt.methods.linear_models import solve_ridge_regression
from edgeadapt.models.classifier import ImageClassifier


@dataclass(frozen=True)
class DistillationHyperparameters:
    """Hyperparameters of distillation, chosen on the `train` splits of docs/benchmarks.md.

    Attributes:
        distillation_weight: Weight of the cosine loss relative to the classification loss.
        projector_sample_count: Approximate number of images that initialize the projector.
        relative_l2_penalty: Ridge penalty of that initialization, as a fraction of the mean
            squared norm of the centered features.
    """

    distillation_weight: float = 20.0
    projector_sample_count: int = 64
    relative_l2_penalty: float = 0.5


HYPERPARAMETERS = DistillationHyperparameters()


def create_distillation_projector(
    model: ImageClassifier, images: Tensor, teacher_features: Tensor, context: DeviceContext
) -> nn.Linear:
    """Create a linear map from student to teacher features, initialized by ridge regression.

    Args:
        model: The student.
        images: uint8 training images, shape (N, H, W, 3).
        teacher_features: The teacher's features of `images` on the device, shape (N, T).
        context: The device that holds `model`.

    Returns:
        A trainable layer on the device, which is discarded after training.
    """
    stride = max(1, len(images) // HYPERPARAMETERS.projector_sample_count)
    features = extract_features(model, images[::stride], context)
    targets = teacher_features[::stride]
    centered_features = features - features.mean(0)
    gram = centered_features @ centered_features.T
    l2_penalty = (gram.diagonal().mean() * HYPERPARAMETERS.relative_l2_penalty).clamp(min=1e-6)
    dual_coefficients = solve_ridge_regression(gram, targets - targets.mean(0), l2_penalty)
    weight = dual_coefficients.T @ centered_features
    bias = targets.mean(0) - weight @ features.mean(0)
    projector = nn.Linear(weight.shape[1], len(weight), device=weight.device)
    projector.load_state_dict({"weight": weight, "bias": bias})
    return projector


def compute_distillation_losses(projected_features: Tensor, teacher_features: Tensor) -> Tensor:
    """Return the weighted cosine distances, shape (B,), between two (B, T) feature tensors."""
    distances = 1 - F.cosine_similarity(projected_features, teacher_features)
    return HYPERPARAMETERS.distillation_weight * distances
