"""Run a source model without edgeadapt: in timm, with timm's own preprocessing."""

from pathlib import Path
from typing import Any

import timm
import torch
from PIL import Image
from torch import Tensor, nn

from edgeadapt.data.image_folder import scan_image_folder


def load_timm_model(model_directory: Path) -> nn.Module:
    """Load a model directory in timm's format, in evaluation mode."""
    return timm.create_model(f"local-dir:{model_directory}", pretrained=True).eval()


def get_class_names(model: Any) -> list[str]:
    """Return a timm model's class names, in the order of its logits."""
    return model.pretrained_cfg["label_names"]


def load_labeled_images(model: nn.Module, directory: Path) -> tuple[Tensor, Tensor]:
    """Read a directory with one subdirectory per class, and preprocess it for `model`.

    Returns:
        The normalized float32 images, shape (N, 3, H, W), and their class indices, shape (N,).
    """
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    class_names = get_class_names(model)
    images = []
    targets = []
    for class_name, paths in scan_image_folder(directory).items():
        images += [transform(Image.open(path).convert("RGB")) for path in paths]
        targets += [class_names.index(class_name)] * len(paths)
    return torch.stack(images), torch.tensor(targets)


@torch.no_grad()
def compute_accuracy(model: nn.Module, test_directory: Path) -> float:
    """Return the fraction of the images in `test_directory` that `model` classifies correctly."""
    images, targets = load_labeled_images(model, test_directory)
    predictions = torch.cat([model(batch).argmax(1) for batch in images.split(8)])
    return float((predictions == targets).double().mean())
