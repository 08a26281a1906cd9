"""Users' own modules: each keeps its predictions, or is rejected with the reason."""

import collections
import copy

import numpy as np
import pytest
from timm.layers import StdConv2d
from torch import nn

from edgeadapt import EdgeAdaptError
from runtime_fixtures import CLASSES
from support.datasets import normalize_images, write_class_directories
from support.models import create_classifier, run_fit, run_fit_without_adaptation
from support.parity import IMAGES, assert_bundle_matches_model
from support.reference import compute_recalls, predict_scores

NamedOutputs = collections.namedtuple("NamedOutputs", "embedding out")


class CustomOutputModel(nn.Module):
    """Returns `create_outputs(features, logits, auxiliary_head)`."""

    def __init__(self, model, create_outputs):
        super().__init__()
        self.trunk = model[:-1]
        self.head = model[-1]
        self.auxiliary_head = nn.Linear(16, 3)
        self.create_outputs = create_outputs

    def forward(self, pixels):
        features = self.trunk(pixels)
        return self.create_outputs(features, self.head(features), self.auxiliary_head)


class ViewFlatten(nn.Module):
    """Flattens with `view`, which fails on a channels-last feature map."""

    def forward(self, feature_maps):
        return feature_maps.view(feature_maps.size(0), -1)


@pytest.mark.parametrize(
    "create_outputs",
    [
        lambda features, logits, _: (logits, features),
        lambda features, logits, _: [features, logits.softmax(1), logits.argmax(1)],
        lambda features, logits, _: NamedOutputs(features, logits),
        lambda features, logits, _: {"maps": features[..., None], "scores": logits, "loss": None},
        lambda features, logits, head: {"aux": head(features), "logits": logits},
        lambda features, logits, _: logits[..., None, None],
        lambda features, logits, _: logits.sigmoid(),
    ],
    ids=["tuple", "list", "named-tuple", "dict", "auxiliary-head", "4d", "sigmoid"],
)
def test_fit_finds_scores_among_other_outputs(create_outputs, source_model, tmp_path):
    model = CustomOutputModel(source_model, create_outputs)
    assert_bundle_matches_model(run_fit_without_adaptation(tmp_path, model).bundle, source_model)


def test_fit_rejects_two_heads_of_equal_size(source_model, tmp_path):
    model = CustomOutputModel(source_model, lambda features, logits, head: (logits, head(features)))
    with pytest.raises(EdgeAdaptError, match="outputs 0, 1 could each be"):
        run_fit_without_adaptation(tmp_path, model)


@pytest.mark.parametrize("activation", [nn.Softmax(1), nn.LogSoftmax(1)])
def test_fit_does_not_apply_softmax_twice(activation, source_model, tmp_path):
    result = run_fit_without_adaptation(tmp_path, nn.Sequential(source_model, activation))
    assert_bundle_matches_model(result.bundle, source_model)


@pytest.mark.parametrize("final_layers", [[], [nn.Sigmoid()], [nn.Flatten(0)]])
def test_fit_treats_single_logit_as_log_odds_of_second_class(final_layers, source_model, tmp_path):
    logit_model = nn.Sequential(*source_model[:-1], nn.Linear(16, 1))
    model = nn.Sequential(*logit_model, *final_layers)
    classes = CLASSES[:2]
    bundle = run_fit_without_adaptation(tmp_path, model, classes=classes).bundle
    expected = logit_model(normalize_images(IMAGES)).sigmoid().detach()
    np.testing.assert_allclose(predict_scores(bundle, IMAGES)[:, 1:], expected, atol=1e-5)
    support = write_class_directories(tmp_path / "shots", dict.fromkeys(classes, 4))
    adapted = run_fit(support, model, tmp_path / "out", classes=classes)
    assert compute_recalls(adapted.bundle, 2).min() > 0.9


def test_fit_adapts_model_that_flattens_with_view(support_directory, tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4), ViewFlatten(), nn.Linear(64, 3))
    assert (
        run_fit(support_directory, model, tmp_path / "out", method="lccs").adaptation.mix
        is not None
    )
    assert compute_recalls(run_fit(support_directory, model, tmp_path / "out").bundle).min() > 0.9


def test_fit_does_not_count_weight_standardization_as_batchnorm(support_directory, tmp_path):
    model = create_classifier(StdConv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
    result = run_fit(support_directory, model, tmp_path / "out")
    assert result.adaptation.batchnorm_layers == 1
    assert compute_recalls(result.bundle).min() > 0.9


def test_fit_warns_if_source_already_predicts_one_class(
    source_model, support_directory, tmp_path, caplog
):
    model = copy.deepcopy(source_model)
    model[-1].bias.data[0] += 100
    run_fit(support_directory, model, tmp_path / "out", method="lccs", head="source")
    assert f"like its source, the model predicts {CLASSES[0]!r}" in caplog.text


def test_fit_rejects_model_with_constant_output(support_directory, tmp_path):
    model = create_classifier(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
    model[1].bias.data -= 1e4
    for method in ("auto", "lccs"):
        with pytest.raises(EdgeAdaptError, match="for shots of every class"):
            run_fit(support_directory, model, tmp_path / "out", method=method)
    assert not list(tmp_path.iterdir())


def test_fit_rejects_weights_that_overflow(source_model, support_directory, tmp_path):
    model = copy.deepcopy(source_model)
    model[0].weight.data *= 1e20
    model[3].weight.data *= 1e20
    with pytest.raises(EdgeAdaptError, match=r"NaN|diverged"):
        run_fit(support_directory, model, tmp_path / "out")
