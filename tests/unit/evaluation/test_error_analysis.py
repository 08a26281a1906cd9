"""A label is questioned only where the model is reliable."""

import pytest
import torch
from torch.nn import functional as F

from edgeadapt.evaluation.error_analysis import find_label_issues


@pytest.mark.parametrize(
    ("other_errors", "is_questioned"),
    [
        ({}, True),
        ({1: 2, 2: 2}, False),  # The model often fails on this label.
        ({20: 1, 21: 1}, False),  # It predicts class 1 for images of other classes too.
        (dict.fromkeys(range(20, 27), 3), False),  # It is poor in general.
    ],
)
def test_find_label_issues_needs_reliable_model(other_errors, is_questioned):
    targets = torch.arange(4).repeat_interleave(10)
    predictions = targets.clone()
    for index, prediction in (other_errors | {0: 1}).items():
        predictions[index] = prediction
    probabilities = (5.0 * F.one_hot(predictions)).softmax(1)
    issues = find_label_issues(probabilities, targets, list(map(str, range(40))), list("abcd"))
    assert ("0" in [issue.file for issue in issues]) == is_questioned
