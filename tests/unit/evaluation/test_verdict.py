"""The verdict's significance test and confidence interval, against SciPy and simulation."""

import pytest
import torch
from scipy import stats

from edgeadapt.evaluation.verdict import PairedPredictions, compute_verdict


@pytest.mark.parametrize(
    ("regression_count", "improvement_count"), [(3, 0), (4, 0), (5, 0), (6, 1), (7, 1), (9, 4)]
)
def test_worse_outcome_matches_exact_sign_test(regression_count, improvement_count):
    targets = torch.zeros(35, dtype=torch.long)
    indices = torch.arange(35)
    before = (indices >= 35 - improvement_count).long()
    after = (indices < regression_count).long()
    predictions = PairedPredictions("validation", targets, indices, before, after, 2)
    sign_test = stats.binomtest(
        regression_count, regression_count + improvement_count, alternative="greater"
    )
    expected = "worse" if sign_test.pvalue < 0.05 else "unclear"
    assert compute_verdict(predictions, ["a", "b"]).outcome == expected


def test_confidence_interval_has_nominal_coverage():
    generator = torch.Generator().manual_seed(0)
    targets = torch.arange(4).repeat_interleave(torch.tensor([3, 6, 12, 20]))
    covered_count = 0
    for _ in range(400):
        recalls = 0.55 + 0.45 * torch.rand(4, generator=generator)
        after = torch.where(torch.rand(41, generator=generator) < recalls[targets], targets, 9)
        predictions = PairedPredictions("validation", targets, torch.arange(41), after, after, 4)
        verdict = compute_verdict(predictions, list("abcd"))
        covered_count += verdict.low <= recalls.mean() <= verdict.high
    assert 0.87 < covered_count / 400 < 0.97


def judge(before_correct, after_correct, count=30, source_class_count=2):
    """Return the verdict on two equal classes, where each model's first images are correct."""
    indices = torch.arange(count)
    targets = indices % 2
    before, after = (
        torch.where(indices < correct_count, targets, 1 - targets)
        for correct_count in (before_correct, after_correct)
    )
    predictions = PairedPredictions(
        "validation", targets, indices, before, after, source_class_count
    )
    return compute_verdict(predictions, ["a", "b"])


@pytest.mark.parametrize(
    ("before_correct", "after_correct", "expected"),
    [
        (20, 27, "deploy"),
        (22, 25, "deploy"),
        (22, 23, "label more"),
        (20, 20, "label more"),
        (10, 16, "label more"),
        (30, 30, "keep source"),
        (27, 20, "keep source"),
    ],
)
def test_recommendation(before_correct, after_correct, expected):
    verdict = judge(before_correct, after_correct)
    assert verdict.recommendation == expected
    assert f"Recommendation: {expected}" in verdict.summary
    assert bool(verdict.more_shots) == (expected == "label more")


def test_suggested_shots_settle_observed_difference():
    factor = 1 + sum(judge(22, 23).more_shots.values()) / 30
    assert judge(22 * factor, 23 * factor, round(30 * factor)).recommendation == "deploy"


@pytest.mark.parametrize("correct_count", range(15, 24))
def test_better_without_source_means_significantly_above_chance(correct_count):
    low, _ = stats.binomtest(correct_count, 30).proportion_ci(0.9, "wilson")
    verdict = judge(0, correct_count, source_class_count=0)
    assert verdict.outcome == ("better" if low > 0.5 else "unclear")
