"""Small networks, and `fit` with the options that suit them."""

import copy

import safetensors.torch
import torch
from torch import nn

import edgeadapt
from edgeadapt.config import InputOptions
from edgeadapt.models.loading.factory import load_source_model
from runtime_fixtures import CLASSES, IMAGE_SIZE
from support.datasets import generate_labeled_images, normalize_images, write_class_directories


def create_classifier(*layers, width=8, class_count=3):
    """Append global pooling and a linear head to `layers`, which output `width` channels."""
    head = nn.Linear(width, class_count)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)


def create_small_model():
    first = [nn.Conv2d(3, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU()]
    second = [nn.Conv2d(8, 16, 3, 2, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()]
    return create_classifier(*first, *second, width=16)


def train_small_model():
    torch.manual_seed(0)
    model = create_small_model()
    images, targets = generate_labeled_images(20, seed=99)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(normalize_images(images)), targets).backward()
        optimizer.step()
    return model.eval()


def randomize_batchnorm(model):
    """Set every BatchNorm layer's statistics and parameters far from their defaults."""
    for layer in model.modules():
        if getattr(layer, "running_mean", None) is not None:
            layer.running_mean.normal_(0, 0.3)
            layer.running_var.uniform_(0.5, 2)
            if layer.weight is not None:
                layer.weight.data.uniform_(0.5, 1.5)
                layer.bias.data.normal_(0, 0.3)
    return model.eval()


def run_fit(support, model, out, **options):
    """Call `edgeadapt.fit`, by default on the CPU with the synthetic classes and size."""
    defaults = {"classes": CLASSES, "size": IMAGE_SIZE, "trust_class_order": True, "device": "cpu"}
    return edgeadapt.fit(support, model, out=out, **defaults | options)


def run_fit_without_adaptation(tmp_path, model, class_name=CLASSES[0], **options):
    """Fit on one class, which adapts nothing, so that the bundle must match the source model."""
    support = write_class_directories(tmp_path / "one-class", {class_name: 2})
    return run_fit(support, model, tmp_path / "adapted", **options)


def load_adapted_model(model, bundle):
    """Return a copy of `model` with the bundle's adapted weights."""
    state = safetensors.torch.load_file(bundle / "private" / "network.safetensors")
    adapted = copy.deepcopy(model)
    adapted.load_state_dict(
        {key.removeprefix("body."): state[key] for key in state if key.startswith("body.")}
    )
    return adapted


@torch.no_grad()
def load_model(model, weights=None, classes=None, **options):
    """Return the `SourceModel` that `fit` would start from."""
    return load_source_model(model, weights, classes, InputOptions(**options))
