"""Loading weights from the checkpoint layouts that training scripts write."""

import argparse
import collections
import datetime
import os
import pathlib

import numpy as np
import pytest
import torch
import torchvision
from torch import nn

from edgeadapt import EdgeAdaptError
from runtime_fixtures import CLASSES
from support.datasets import normalize_images
from support.models import (
    create_small_model,
    load_model,
    randomize_batchnorm,
    run_fit_without_adaptation,
)
from support.parity import IMAGES, assert_bundle_matches_model, compute_source_scores
from support.reference import predict_torch_scores

HYPERPARAMETERS = {
    "args": argparse.Namespace(data=pathlib.Path("a"), when=datetime.date(2020, 1, 1)),
    "best": np.float64(0.5),
    "curve": np.arange(3.0),
    "counts": collections.defaultdict(None, a=1),
}


def get_prefixed_state(prefix, model):
    return {prefix + key: tensor for key, tensor in model.state_dict().items()}


def fit_from_checkpoint(tmp_path, checkpoint, file_name="lab.ckpt"):
    """Save `checkpoint`, and load it as the weights of an untrained small model."""
    torch.save(checkpoint, tmp_path / file_name)
    return run_fit_without_adaptation(tmp_path, create_small_model(), weights=tmp_path / file_name)


@pytest.mark.parametrize(
    "create_checkpoint",
    [
        lambda model: model.state_dict(),
        lambda model: {"state_dict": get_prefixed_state("module.", model), "epoch": 3},
        lambda model: {"model": get_prefixed_state("_orig_mod.", model)},
        lambda model: {
            key: tensor for key, tensor in model.state_dict().items() if "num_batches" not in key
        },
    ],
    ids=["plain", "data-parallel", "compiled", "no-counters"],
)
def test_checkpoint_loads_with_common_wrappers(create_checkpoint, source_model, tmp_path):
    result = fit_from_checkpoint(tmp_path, create_checkpoint(source_model), "lab.pth")
    assert_bundle_matches_model(result.bundle, source_model)


@pytest.mark.parametrize(
    ("create_checkpoint", "expected_note"),
    [
        (
            lambda model, other: {
                "state_dict": get_prefixed_state("classifier.", model)
                | {"loss.weight": torch.ones(3)},
                "hyper_parameters": HYPERPARAMETERS,
                "callbacks": {"ModelCheckpoint": {"best_model_score": torch.tensor(0.1)}},
                "optimizer_states": [torch.optim.Adam(other.parameters()).state_dict()],
            },
            None,
        ),
        (
            lambda model, other: {
                "state_dict": get_prefixed_state("", other),
                "state_dict_ema": get_prefixed_state("", model),
            },
            "ema",
        ),
        (
            lambda model, other: (
                get_prefixed_state("model.", other) | get_prefixed_state("model_ema.module.", model)
            ),
            "ema",
        ),
        (lambda model, other: torch.optim.swa_utils.AveragedModel(model).state_dict(), None),
    ],
    ids=["lightning", "nested-ema", "prefixed-ema", "swa"],
)
def test_checkpoint_loads_lightning_and_averaged_weights(
    create_checkpoint, expected_note, source_model, tmp_path
):
    result = fit_from_checkpoint(tmp_path, create_checkpoint(source_model, create_small_model()))
    assert_bundle_matches_model(result.bundle, source_model)
    if expected_note is None:
        assert result.model_note is None
    else:
        assert expected_note in result.model_note.partition("those under")[2]


@pytest.mark.parametrize(
    ("create_checkpoint", "message"),
    [
        (
            lambda model: (
                get_prefixed_state("teacher.", model)
                | get_prefixed_state("student.", create_small_model())
            ),
            "several versions",
        ),
        (
            lambda model: (
                get_prefixed_state("backbone.", model)
                | get_prefixed_state("head.", nn.Linear(3, 3))
            ),
            "unexpected: head",
        ),
        (
            lambda model: (
                get_prefixed_state("a.", model[:1])
                | get_prefixed_state("b.", create_small_model()[:1])
            ),
            "do not match the network",
        ),
        (lambda model: model, "could run code"),
    ],
    ids=["two-models", "external-head", "other-architecture", "pickled-module"],
)
def test_checkpoint_is_rejected_if_ambiguous_or_mismatched(
    create_checkpoint, message, source_model, tmp_path
):
    with pytest.raises(EdgeAdaptError, match=message):
        fit_from_checkpoint(tmp_path, create_checkpoint(source_model))


class CreatesDirectoryWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_checkpoint_pickle_is_never_executed(tmp_path):
    marker = tmp_path / "executed"
    with pytest.raises(EdgeAdaptError, match="could run code"):
        fit_from_checkpoint(
            tmp_path, {"state_dict": CreatesDirectoryWhenUnpickled(marker)}, "lab.pt"
        )
    assert not marker.exists()


def test_checkpoint_loads_into_network_that_checks_state_version(tmp_path):
    weights = tmp_path / "lab.pt"
    torch.save(torchvision.models.mnasnet0_5(num_classes=3).state_dict(), weights)
    result = run_fit_without_adaptation(tmp_path, "torchvision:mnasnet0_5", weights=weights)
    assert result.labels == CLASSES
    assert result.largest_difference < 1e-4


@torch.no_grad()
def assert_source_matches_model(source, model):
    expected = model.eval()(normalize_images(IMAGES))
    torch.testing.assert_close(source.network(torch.tensor(IMAGES)), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "layer_name", "create_head"),
    [
        ("shufflenet_v2_x0_5", "fc", lambda: nn.Sequential(nn.Dropout(), nn.Linear(1024, 3))),
        ("mobilenet_v2", "classifier", lambda: nn.Linear(1280, 3)),
        ("mobilenet_v2", "classifier.1", lambda: nn.Sequential(nn.Dropout(), nn.Linear(1280, 3))),
    ],
)
def test_checkpoint_loads_replaced_head(name, layer_name, create_head, tmp_path):
    model = randomize_batchnorm(torchvision.models.get_model(name))
    model.set_submodule(layer_name, create_head())
    torch.save(model.state_dict(), tmp_path / "best.pt")
    source = load_model(f"torchvision:{name}", tmp_path / "best.pt", CLASSES, size=32)
    assert_source_matches_model(source, model)


def test_checkpoint_with_hidden_layer_in_head_is_rejected(tmp_path):
    model = torchvision.models.shufflenet_v2_x0_5()
    model.fc = nn.Sequential(nn.Linear(1024, 3), nn.Tanh(), nn.Linear(3, 3))
    torch.save(model.state_dict(), tmp_path / "best.pt")
    with pytest.raises(EdgeAdaptError, match="FUNCTION if you added layers"):
        load_model("torchvision:shufflenet_v2_x0_5", tmp_path / "best.pt", CLASSES)


@pytest.mark.parametrize("aux_logits", [False, True])
def test_googlenet_checkpoint_keeps_input_transform(aux_logits, tmp_path):
    """The auxiliary heads are either absent, or still have ImageNet's class count."""
    arguments = {"aux_logits": aux_logits, "transform_input": True, "init_weights": False}
    model = torchvision.models.googlenet(**arguments)
    model.fc = nn.Linear(1024, 3)
    for layer in model.modules():
        layer.momentum = None
    with torch.no_grad():  # Without real statistics, the output does not depend on the input.
        model(normalize_images(IMAGES))
    torch.save(model.state_dict(), tmp_path / "best.pt")
    source = load_model("torchvision:googlenet", tmp_path / "best.pt", CLASSES, size=32)
    assert "transform_input" in source.note
    np.testing.assert_allclose(
        compute_source_scores(source, IMAGES),
        predict_torch_scores(model.eval(), normalize_images(IMAGES)),
        atol=1e-3,
    )


@pytest.mark.parametrize(
    ("entries", "labels"),
    [
        ({"class_to_idx": {"c": 2, "a": 0, "b": 1}}, ["a", "b", "c"]),
        ({"class_to_idx": {"1": 0, "10": 1, "2": 2}}, ["1", "10", "2"]),
        ({"idx_to_class": {2: "c", 0: "a", 1: "b"}}, ["a", "b", "c"]),
        ({"classes": 3, "labels": [0, 2], "meta": {"CLASSES": ("a", "b", "c")}}, ["a", "b", "c"]),
    ],
)
def test_checkpoint_provides_class_names(entries, labels, source_model, tmp_path):
    torch.save({"state_dict": source_model.state_dict(), **entries}, tmp_path / "best.pt")
    assert load_model(create_small_model(), tmp_path / "best.pt").labels == labels
    assert load_model(create_small_model(), tmp_path / "best.pt", CLASSES).labels == CLASSES
