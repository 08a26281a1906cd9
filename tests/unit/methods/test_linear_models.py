"""Logistic and ridge regression, against independent solvers."""

import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch.nn import functional as F

from edgeadapt.methods import linear_models
from edgeadapt.models.heads import LinearHead


@pytest.mark.parametrize("history_elements", [linear_models.LBFGS_MAX_HISTORY_ELEMENTS, 1])
def test_logistic_regression_matches_sklearn_with_any_history_size(history_elements, monkeypatch):
    monkeypatch.setattr(linear_models, "LBFGS_MAX_HISTORY_ELEMENTS", history_elements)
    targets = torch.arange(5).repeat(8)
    features = torch.randn(5, 20)[targets] + torch.randn(40, 20) + 3
    zero_head = LinearHead(torch.zeros(5, 20), torch.zeros(5))
    head = linear_models.fit_logistic_regression(zero_head, features, targets, l2_penalty=0.2)
    centered = features - features.mean(0)
    # The intercept is a column of ones, because the bias is regularized too.
    inputs = F.pad(centered / centered.square().sum(1).mean().sqrt(), (0, 1), value=1).double()
    reference = LogisticRegression(alpha=0.2, fit_intercept=False, tol=1e-8).fit(inputs, targets)
    expected = reference.predict_proba(inputs)
    assert head(features).softmax(1).detach() == pytest.approx(expected, abs=2e-3)


def test_ridge_leave_one_out_predictions_match_refitting():
    inputs = torch.randn(12, 30)
    targets = torch.randn(12, 2)
    l2_penalty = 2.0
    _, predictions = linear_models.fit_ridge_with_leave_one_out(inputs, targets, l2_penalty)
    for index, prediction in enumerate(predictions):
        other_inputs = inputs[torch.arange(12) != index]
        other_targets = targets[torch.arange(12) != index]
        design = torch.cat([other_inputs - other_inputs.mean(0), l2_penalty**0.5 * torch.eye(30)])
        padded_targets = F.pad(other_targets - other_targets.mean(0), (0, 0, 0, 30))
        weight = torch.linalg.lstsq(design, padded_targets).solution
        expected = other_targets.mean(0) + (inputs[index] - other_inputs.mean(0)) @ weight
        torch.testing.assert_close(prediction, expected, atol=1e-3, rtol=0)
