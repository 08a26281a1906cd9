"""The property that defines each baseline of `compare`."""

import copy

import pytest
import torch
from torch.nn import functional as F

from edgeadapt.config import InputOptions
from edgeadapt.data.class_mapping import ClassMapping
from edgeadapt.data.dataset import ImageDataset
from edgeadapt.engine.device import DeviceContext
from edgeadapt.models.heads import CentroidHead
from edgeadapt.models.loading.factory import load_source_model
from edgeadapt.recipes.baselines import tta
from edgeadapt.recipes.baselines.few_shot import BaselineContext
from edgeadapt.recipes.baselines.registry import BASELINES
from runtime_fixtures import CLASSES, IMAGE_SIZE
from support.datasets import generate_labeled_images, normalize_images

DEVICE_CONTEXT = DeviceContext(torch.device("cpu"), use_bfloat16=False, micro_batch_size=32)
IMAGES, TARGETS = generate_labeled_images(5)
SUPPORT_SET = ImageDataset(torch.from_numpy(IMAGES), TARGETS, [None] * 15)
ALL_COMPONENTS = {"convolutions", "affine", "statistics", "head"}


@pytest.fixture
def module(model_with_shifted_statistics):
    return model_with_shifted_statistics


def load_classifier(module):
    return load_source_model(module, None, CLASSES, InputOptions(size=IMAGE_SIZE)).network


@torch.no_grad()
def run_baseline(module, name):
    model = load_classifier(module)
    class_mapping = ClassMapping(CLASSES, 3, {label: index for index, label in enumerate(CLASSES)})
    BASELINES[name].adapt(BaselineContext(model, SUPPORT_SET, class_mapping, DEVICE_CONTEXT, 0))
    return model


def find_changed_components(original_model, adapted_model):
    adapted_state = adapted_model.state_dict()
    components = set()
    for key, original in original_model.state_dict().items():
        if key in adapted_state and original.equal(adapted_state[key]):
            continue
        if key.startswith("head"):
            components.add("head")
        elif "running" in key:
            components.add("statistics")
        elif original.is_floating_point():
            components.add("convolutions" if original.ndim == 4 else "affine")
    return components


@pytest.mark.parametrize(
    ("name", "expected_components"),
    [
        ("adabn", {"statistics"}),
        ("finetune-bn", {"affine", "statistics"}),
        ("finetune-classifier", {"head"}),
        ("finetune-features", ALL_COMPONENTS - {"head"}),
        ("finetune", ALL_COMPONENTS),
        ("l2", ALL_COMPONENTS),
        ("l2-sp", ALL_COMPONENTS),
        ("delta", ALL_COMPONENTS),
        ("late-fusion", {"head"}),
        ("flute", {"affine", "statistics", "head"}),
        ("lccs-source", {"statistics"}),
        ("lccs", {"statistics", "head"}),
        ("lccs-finetuned", {"statistics", "head"}),
        ("lccs-centroid", {"statistics", "head"}),
        ("lccs-then-bn", {"statistics", "affine"}),
    ],
)
def test_baseline_changes_only_its_own_parameters(name, expected_components, module):
    model = run_baseline(module, name)
    assert find_changed_components(load_classifier(module), model) == expected_components
    assert isinstance(model.head, CentroidHead) == (name in ("flute", "lccs", "lccs-centroid"))


def test_adabn_matches_batch_statistics_of_support_set(module):
    expected = copy.deepcopy(module).train()(normalize_images(IMAGES))
    actual = run_baseline(module, "adabn")(SUPPORT_SET.images)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def test_lccs_then_bn_preserves_lccs_statistics(module):
    after_lccs = run_baseline(module, "lccs-source")
    assert find_changed_components(after_lccs, run_baseline(module, "lccs-then-bn")) == {"affine"}


def test_late_fusion_averages_source_and_support_classifiers(module):
    fused = run_baseline(module, "late-fusion")(SUPPORT_SET.images).softmax(1)
    support_probabilities = 2 * fused - module(normalize_images(IMAGES)).softmax(1)
    assert support_probabilities.min() > -1e-5
    assert support_probabilities.argmax(1).equal(TARGETS)


def compute_expected_delta_penalties(model, source_module, source_features):
    maps = model.body[:6](normalize_images(IMAGES))
    source_maps = copy.deepcopy(source_module).train()[:6](normalize_images(IMAGES))
    ablation_losses = []
    for channel in torch.arange(16):
        logits = model.head(source_features.index_fill(1, channel, 0))
        ablation_losses.append(F.cross_entropy(logits, TARGETS, reduction="none"))
    attention = torch.stack(ablation_losses, 1).softmax(1)
    return (attention * (maps - source_maps).square().sum((2, 3))).sum(1)


def compute_expected_flute_losses(features):
    embeddings = F.normalize(features)
    losses = []
    for index, target in enumerate(TARGETS):
        is_other = torch.arange(len(TARGETS)) != index
        sums = [embeddings[(label == TARGETS) & is_other].sum(0) for label in range(3)]
        similarities = F.normalize(torch.stack(sums)) @ embeddings[index]
        losses.append(F.cross_entropy(20 * similarities, target))
    return torch.stack(losses)


@pytest.mark.parametrize(
    ("name", "expected_decays"),
    [("l2", [4e-4]), ("l2-sp", [0, 4e-4]), ("delta", [0, 4e-4]), ("flute", [0])],
)
def test_loss_and_weight_decay_match_formula(name, expected_decays, module, monkeypatch):
    checked_contexts = []

    def check_training_setup(context, optimizer, loss=None):
        model = context.model
        images = SUPPORT_SET.images
        assert [group["weight_decay"] for group in optimizer.param_groups] == expected_decays
        source_features = model.forward_features(images)
        model.body[3].weight.data += 0.1
        model.body.train()
        features = model.forward_features(images)
        actual = (loss or context.compute_cross_entropy)(images, features, torch.arange(15))
        expected = F.cross_entropy(model.head(features), TARGETS, reduction="none")
        if name == "l2-sp":
            expected += 0.01 / 2 * 0.1**2 * model.body[3].weight.numel()
        if name == "delta":
            expected += 0.01 * compute_expected_delta_penalties(model, module, source_features)
        if name == "flute":
            expected = compute_expected_flute_losses(features)
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
        model.body.eval()
        checked_contexts.append(context)

    monkeypatch.setattr(BaselineContext, "train", check_training_setup)
    run_baseline(module, name)
    assert checked_contexts


def test_tent_and_test_time_bn_match_plain_pytorch(module):
    batches = torch.randperm(15).split(5)
    reference = copy.deepcopy(module).train()
    inputs = normalize_images(IMAGES)
    model = load_classifier(module)
    expected = torch.cat([reference(inputs[indices]).argmax(1) for indices in batches])
    actual = tta.predict_with_test_time_bn(model, SUPPORT_SET.images, batches, DEVICE_CONTEXT)
    assert actual.equal(expected)
    optimizer = torch.optim.Adam([*reference[1].parameters(), *reference[4].parameters()], 1e-3)
    for indices in batches:
        optimizer.zero_grad()
        distribution = torch.distributions.Categorical(logits=reference(inputs[indices]))
        distribution.entropy().mean().backward()
        optimizer.step()
    tta.predict_with_tent(model, SUPPORT_SET.images, batches, DEVICE_CONTEXT)
    assert find_changed_components(load_classifier(module), model) == {"affine"}
    torch.testing.assert_close(model.body[4].weight, reference[4].weight)


@pytest.mark.parametrize("stream", tta.PROTOCOL_STREAMS)
def test_stream_has_configured_order_imbalance_and_batch_size(stream):
    targets = torch.arange(3).repeat(200)
    batches = stream.sample_batches(targets, seed=0)
    streamed_targets = targets[torch.cat(batches)]
    expected_counts = [round(200 / stream.imbalance**exponent) for exponent in (0, 0.5, 1)]
    assert streamed_targets.bincount().tolist() == expected_counts
    assert streamed_targets.equal(streamed_targets.sort().values) == stream.by_class
    assert {len(batch) for batch in batches[:-1]} == {stream.batch}
