"""The fine-tuning baseline in plain PyTorch: all weights, 30 Adam steps, random crops and flips."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.transforms import v2

STEP_COUNT = 30
BATCH_SIZE = 32
LEARNING_RATE = 1e-4


def finetune_model(model: nn.Module, images: Tensor, targets: Tensor) -> nn.Module:
    """Fine-tune `model` in place, and return it in evaluation mode.

    Args:
        model: A classifier that returns logits.
        images: Normalized float32 support images, shape (N, 3, H, W).
        targets: Class indices, shape (N,).
    """
    augment = v2.Compose(
        [v2.RandomResizedCrop(images.shape[2:], scale=(0.7, 1)), v2.RandomHorizontalFlip()]
    )
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)
    model.train().requires_grad_().to(memory_format=torch.channels_last)
    for _ in range(STEP_COUNT):
        indices = torch.randperm(len(images))[:BATCH_SIZE]
        augmented_images = torch.stack([augment(image) for image in images[indices]])
        optimizer.zero_grad()
        F.cross_entropy(model(augmented_images), targets[indices]).backward()
        optimizer.step()
    return model.eval()
