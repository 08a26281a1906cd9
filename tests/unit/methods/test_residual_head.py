"""The residual head and the evidence for it, against scikit-learn and the formulas."""

import numpy as np
import pytest
import torch
from sklearn.kernel_ridge import KernelRidge
from torch.nn import functional as F

from edgeadapt.methods.model_selection import compute_evidence
from edgeadapt.methods.residual_head import HYPERPARAMETERS, ResidualRegression
from edgeadapt.models.heads import CentroidHead, LinearHead


@pytest.mark.parametrize("is_linear", [True, False])
def test_head_and_held_out_logits_match_refitted_kernel_ridge(is_linear):
    features = torch.randn(18, 10) + 1
    weight = torch.randn(3, 10) / 4
    source_head = LinearHead(weight, torch.zeros(3)) if is_linear else CentroidHead(weight)
    logits = source_head(features)
    one_hot = F.one_hot(torch.arange(18) % 3).float()
    group_ids = torch.arange(18) % 6
    regression = ResidualRegression([features], torch.ones(18), logits, one_hot, torch.arange(3))

    centered = features - features.mean(0)
    kernel = centered @ centered.T / centered.square().sum(1).mean() + HYPERPARAMETERS.kernel_offset
    prior = logits - logits.mean(1, keepdim=True)

    def predict(is_training):
        ridge = KernelRidge(alpha=HYPERPARAMETERS.l2_penalty, kernel="precomputed")
        ridge.fit(
            kernel[is_training][:, is_training].numpy(),
            (one_hot - prior.softmax(1))[is_training].numpy(),
        )
        return prior.numpy() + HYPERPARAMETERS.max_gain / 2 * ridge.predict(
            kernel[:, is_training].numpy()
        )

    head = regression.fit_head(source_head, strength=0.5)
    np.testing.assert_allclose(head(features), predict(group_ids >= 0), atol=1e-4)
    held_out_logits = regression.predict_held_out(group_ids, strength=0.5)
    for group_id in range(6):
        is_member = group_ids == group_id
        expected = predict(~is_member)[is_member.numpy()]
        np.testing.assert_allclose(held_out_logits[is_member], expected, atol=1e-4)


def test_evidence_ignores_confidence_and_grows_with_corrected_errors():
    targets = torch.arange(30) % 3
    correct = 10 * F.one_hot(targets).float()
    assert abs(compute_evidence(correct, correct / 4, targets)) < 0.01
    for error_count in (1, 4, 9):
        wrong = torch.cat([correct[:error_count].roll(1, 1), correct[error_count:]])
        assert compute_evidence(correct, wrong, targets) == pytest.approx(
            error_count**0.5, rel=0.05
        )
