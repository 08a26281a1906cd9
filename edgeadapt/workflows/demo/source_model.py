"""Train the small CNN that the demo adapts."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edgeadapt.data.samplers import sample_epoch_batches
from edgeadapt.engine.loop import train_with_adam
from edgeadapt.workflows.demo.synthetic_data import CLASS_NAMES
from edgeadapt_runtime.utils.types import Uint8Array

MEAN = 0.5
STD = 0.25
_CHANNELS = (3, 16, 32, 64, 64)
_EPOCHS = 5


def train_demo_model(images: Uint8Array, targets: list[int], seed: int) -> nn.Module:
    """Return a CNN in evaluation mode, trained from scratch on (N, H, W, 3) `images`."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        model = _create_model()
    inputs = normalize_images(images)
    labels = torch.tensor(targets)

    def compute_losses(indices: Tensor, progress: float) -> Tensor:
        return F.cross_entropy(model(inputs[indices]), labels[indices], reduction="none")

    generator = torch.Generator().manual_seed(seed)
    train_with_adam(
        model.parameters(),
        compute_losses,
        sample_epoch_batches(len(labels), _EPOCHS, generator, labels.device),
        learning_rate=2e-3,
        description="Training the source model",
    )
    return model.eval()


@torch.no_grad()
def compute_accuracy(model: nn.Module, images: Uint8Array, targets: list[int]) -> float:
    """Return the top-1 accuracy of `model` on (N, H, W, 3) `images`."""
    predictions = model(normalize_images(images)).argmax(1)
    return float((predictions == torch.tensor(targets)).double().mean())


def normalize_images(images: Uint8Array) -> Tensor:
    """Convert (N, H, W, 3) images to the model's float input, shape (N, 3, H, W)."""
    return (torch.from_numpy(images).permute(0, 3, 1, 2) / 255 - MEAN) / STD


def _create_model() -> nn.Module:
    layers: list[nn.Module] = []
    for in_channels, out_channels in itertools.pairwise(_CHANNELS):
        convolution = nn.Conv2d(in_channels, out_channels, 3, stride=2, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(out_channels), nn.ReLU()]
    head = nn.Linear(_CHANNELS[-1], len(CLASS_NAMES))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)
