"""The disk cache of a frozen network's features."""

import stat

import pytest
import torch

from edgeadapt.engine.device import DeviceContext
from edgeadapt.engine.feature_cache import extract_cached_features
from runtime_fixtures import CLASSES, IMAGE_SIZE
from support.datasets import generate_labeled_images, normalize_images
from support.models import load_model

IMAGES, _ = generate_labeled_images(4)


@pytest.fixture
def network(source_model, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return load_model(source_model, classes=CLASSES, size=IMAGE_SIZE).network


@torch.no_grad()
def check_features(network, images):
    """Compare the cached features with PyTorch's, and return how many images were computed."""
    batch_sizes = []
    context = DeviceContext(torch.device("cpu"), False, 64)
    with network.body.register_forward_pre_hook(lambda _, x: batch_sizes.append(len(x[0]))):
        features = extract_cached_features(network, torch.from_numpy(images), context, "Test")
    expected = network.body[:-1](normalize_images(images))
    torch.testing.assert_close(features, expected, rtol=0, atol=1e-4)
    return sum(batch_sizes) - 1  # One image identifies the model.


def test_only_new_images_are_computed(network):
    assert check_features(network, IMAGES[:8]) == 8
    assert check_features(network, IMAGES[::-1].copy()) == 4
    assert check_features(network, IMAGES) == 0


def test_changed_weights_or_damaged_entry_are_computed_again(network, tmp_path):
    check_features(network, IMAGES)
    (entry,) = (tmp_path / "edgeadapt" / "features").iterdir()
    assert stat.S_IMODE(entry.parent.stat().st_mode) == 0o700
    entry.write_bytes(entry.read_bytes()[:-1])
    assert check_features(network, IMAGES) == 12
    network.body[0].weight *= 1.01
    assert check_features(network, IMAGES) == 12
