"""Both pseudo-labelers and the teacher's linear probe, on synthetic features."""

import math

import pytest
import torch
from torch.nn import functional as F

from edgeadapt.engine.inference import ModelOutputs
from edgeadapt.methods.pseudo_labeling.few_shot import PseudoLabeler
from edgeadapt.methods.pseudo_labeling.teacher_probe import LinearProbe
from edgeadapt.methods.pseudo_labeling.unsupervised import (
    TargetPseudoLabels,
    exceeds_quality_margin,
)


def generate_axis_clusters(counts, generator, noise_scale=0.5, first_axis=0):
    """Return features around one coordinate axis per class, and their class indices."""
    targets = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    noise = torch.randn(len(targets), 64, generator=generator) * noise_scale / 8
    return torch.eye(64)[first_axis + targets] + noise, targets


def generate_random_clusters(targets, class_count):
    """Return features around one random center per class."""
    return torch.randn(class_count, 64)[targets] + torch.randn(len(targets), 64) / 2


def pseudo_label_frames(support_features, support_targets, frame_features):
    """Return the frames' class indices and inlier weights."""
    outputs = ModelOutputs(torch.cat([support_features, frame_features]))
    labeler = PseudoLabeler(outputs, outputs, support_targets, int(support_targets.max()) + 1)
    masks = (torch.ones(len(rows), dtype=torch.bool) for rows in (support_features, frame_features))
    return labeler.predict(*masks)[len(support_targets) :].argmax(1), labeler.inlier_weights


def create_predictor(features, logits):
    return lambda indices: ModelOutputs(features, logits)[indices]


def test_few_shot_labeler_beats_nearest_centroid():
    generator = torch.Generator().manual_seed(0)
    support, support_targets = generate_axis_clusters([5] * 4, generator, 2.5)
    frames, frame_targets = generate_axis_clusters([100] * 4, generator, 2.5)
    centroid_predictions = (frames @ support.view(4, 5, -1).mean(1).T).argmax(1)
    predictions, _ = pseudo_label_frames(support, support_targets, frames)
    assert (predictions != frame_targets).sum() < 0.7 * (
        centroid_predictions != frame_targets
    ).sum()


def test_few_shot_labeler_keeps_rare_class_and_downweights_outliers():
    generator = torch.Generator().manual_seed(0)
    support, support_targets = generate_axis_clusters([5, 5, 5], generator)
    frames, frame_targets = generate_axis_clusters([300, 30, 3], generator)
    outliers, _ = generate_axis_clusters([300], generator, first_axis=9)
    pool = torch.cat([frames + 0.1, outliers])
    predictions, weights = pseudo_label_frames(support + 0.1, support_targets, pool)
    assert predictions[:333].equal(frame_targets)
    assert weights[:333].min() > 0.5
    assert weights[333:].mean() < 0.1


@pytest.mark.parametrize("counts", [(50, 50, 50, 50), (170, 10, 10, 10), (100, 100, 0, 0)])
def test_target_pseudo_labels_correct_errors_and_estimate_class_distribution(counts):
    targets = torch.arange(4).repeat_interleave(torch.tensor(counts))
    features = generate_random_clusters(targets, 4).relu()
    predictions = torch.where(torch.arange(200) % 5 == 0, (targets + 1) % 4, targets)
    predict = create_predictor(features, 2.0 * F.one_hot(predictions, 4))
    pseudo_labels = TargetPseudoLabels(200, torch.arange(4))
    pseudo_labels.update(torch.arange(9), predict)
    assert (pseudo_labels.predictions == targets).float().mean() > 0.93
    expected_weights = torch.tensor(counts) / 50
    torch.testing.assert_close(pseudo_labels.class_weights, expected_weights, atol=0.4, rtol=0)


def test_teacher_overrides_confidently_wrong_model():
    targets = torch.arange(400) % 4
    model_features = generate_random_clusters(targets, 4).relu()
    teacher_features = generate_random_clusters(targets, 4).relu()
    probe = LinearProbe(teacher_features[200:], targets[200:])
    shifted_features = teacher_features + torch.rand(64) / 2
    pseudo_labels = TargetPseudoLabels(200, targets)
    pseudo_labels.update(
        torch.arange(200),
        create_predictor(model_features, 3.0 * F.one_hot((targets + 1) % 4)),
        lambda indices: probe.predict(shifted_features[indices]),
        probe.reliability,
    )
    assert pseudo_labels.predictions.equal(targets[:200])


def test_target_pseudo_labels_cover_only_required_indices_in_bounded_chunks():
    pseudo_labels = TargetPseudoLabels(50_000, torch.arange(2))
    required_indices = torch.arange(2100)
    chunk_sizes = []

    def predict(indices):
        chunk_sizes.append(len(indices))
        return ModelOutputs(torch.rand(len(indices), 8), torch.randn(len(indices), 2))

    pseudo_labels.update(required_indices, predict)
    assert chunk_sizes == [1050, 1050]
    assert pseudo_labels.confidence.nonzero()[:, 0].equal(required_indices)


def test_probe_reliability_follows_held_out_accuracy():
    targets = torch.arange(60) % 3
    # There are more features than samples, so a linear head can memorize any labels.
    noise = torch.randn(60, 200)
    signal = torch.randn(3, 200)[targets]
    reliabilities = [
        LinearProbe(noise + gain * signal, targets).reliability for gain in (0, 0.2, 1)
    ]
    assert reliabilities[0] == 0 < reliabilities[1] < reliabilities[2] == 1


def test_comparison_requires_higher_consistency_or_confidence():
    targets = torch.arange(200) % 4

    def create_outputs(predictions, logit_scale=3.0):
        logits = logit_scale * F.one_hot(predictions, 4)
        return ModelOutputs(generate_random_clusters(targets, 4), logits)

    accurate = create_outputs(targets)
    noisy = create_outputs(targets.where(torch.rand(200) < 0.6, torch.randint(4, (200,))))
    underconfident = create_outputs(targets, 1.0)
    collapsed = create_outputs(0 * targets, 9.0)
    for worse in (noisy, underconfident, collapsed):
        assert exceeds_quality_margin(accurate, worse)
        assert not exceeds_quality_margin(worse, accurate)
    assert not exceeds_quality_margin(create_outputs(targets), accurate)
    single_image = ModelOutputs(torch.rand(1, 8), torch.rand(1, 4))
    assert not exceeds_quality_margin(single_image, single_image)


def test_comparison_prefers_noisy_teacher_to_collapsed_model():
    targets = torch.arange(420) % 7
    features = generate_random_clusters(targets, 7)
    # It still separates one class, so its predictions are consistent among all neighbors.
    collapsed = ModelOutputs(features, 2.0 * F.one_hot(6 * (targets == 6), 7))
    predictions = targets.where(torch.rand(420) < 0.75, torch.randint(7, (420,)))
    noisy = ModelOutputs(features, 2.0 * F.one_hot(predictions, 7))
    assert exceeds_quality_margin(noisy, collapsed)
    assert not exceeds_quality_margin(collapsed, noisy)


def test_comparison_margin_grows_with_agreement():
    targets = torch.arange(200) % 4
    features = generate_random_clusters(targets, 4)

    def create_outputs(predictions, confidence):
        odds = 3 * confidence / (1 - confidence)
        return ModelOutputs(features, math.log(odds) * F.one_hot(predictions, 4))

    candidate = create_outputs(targets, 0.88)
    assert not exceeds_quality_margin(candidate, create_outputs(targets, 0.8))
    assert exceeds_quality_margin(candidate, create_outputs((targets + 1) % 4, 0.8))
