"""Converting BatchNorm layers to RBN."""

import copy

import pytest
import timm
import torch
from torch.nn import functional as F

from edgeadapt.config import InputOptions
from edgeadapt.models import rbn
from edgeadapt.models.loading.factory import load_source_model
from support.datasets import generate_labeled_images, normalize_images


@pytest.mark.parametrize(("architecture", "layer_name"), [("resnet18", "bn1"), ("resnet26", "bn2")])
def test_rbn_replaces_one_layer_per_deep_block_and_preserves_features(architecture, layer_name):
    images = torch.from_numpy(generate_labeled_images(2, size=128)[0])
    body = timm.create_model(architecture, zero_init_last=False)
    torch.optim.swa_utils.update_bn([normalize_images(images.numpy())], body)
    model = load_source_model(body, None, None, InputOptions(size=128)).network
    original_model = copy.deepcopy(model)
    names = rbn.find_rbn_layer_names(model.body)
    assert names == [f"layer{stage}.{block}.{layer_name}" for stage in (3, 4) for block in (0, 1)]
    rbn.convert_to_rbn(model, names, images)
    assert all(isinstance(model.body.get_submodule(name), rbn.RefinedNorm) for name in names)
    original_features = original_model.forward_features(images)
    assert F.cosine_similarity(original_features, model.forward_features(images)).min() > 0.95
