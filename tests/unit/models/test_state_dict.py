"""The keys of `network.safetensors`, which must not depend on attribute names."""

import onnx
import pytest
import torch
from torch import nn

from edgeadapt.models.classifier import ImageClassifier
from edgeadapt.models.heads import CentroidHead, LinearHead, PartialHead, create_head_from_state
from edgeadapt.models.normalization import Normalization
from edgeadapt.models.onnx_import.modules import ImportedClassifier
from edgeadapt.models.rbn import RefinedNorm
from edgeadapt.models.state_dict import get_stored_state, load_stored_state


def create_partial_head():
    return PartialHead(
        LinearHead(torch.randn(3, 4), torch.randn(3)),
        CentroidHead(torch.randn(2, 4)),
        LinearHead(torch.randn(1, 4), torch.randn(1)),
        torch.tensor([1, 3]),
    )


def test_stored_state_has_the_documented_keys():
    trunk = nn.Sequential(RefinedNorm(4, 2))
    body = ImportedClassifier(trunk, nn.Linear(4, 3), channels_last=False, graph=onnx.ModelProto())
    network = ImageClassifier(body, Normalization("gray", (0.5,), (0.5,)), 8)
    network.head = create_partial_head()
    assert set(get_stored_state(network)) == {
        "body.trunk.0.weight",
        "body.trunk.0.bias",
        "body.trunk.0.gain",
        "body.trunk.0.shift",
        "body.trunk.0.rbn_groups",
        "body.head.weight",
        "body.head.bias",
        "head.source.weight",
        "head.source.bias",
        "head.shot.centroids",
        "head.novelty.weight",
        "head.novelty.bias",
        "head.shot_labels",
    }


def test_stored_state_restores_head():
    head = create_partial_head()
    features = torch.randn(5, 4)
    state = get_stored_state(head)
    assert create_head_from_state(state)(features).equal(head(features))
    other_head = create_partial_head()
    load_stored_state(other_head, state)
    assert other_head(features).equal(head(features))


def test_stored_state_rejects_undeclared_attribute():
    head = CentroidHead(torch.randn(2, 4))
    head.register_buffer("temperature", torch.ones(1))
    with pytest.raises(KeyError, match="temperature"):
        get_stored_state(head)
