"""Seeded runs reproduce recorded scores. Those of `lccs` and `train` are from release 0.3.0.

A failure means that a hyperparameter, the arithmetic or the order of random draws changed. If that
is intended, check the benchmarks, and record the output of `run_seeded` in SCORES_PATH.
"""

import json

import numpy as np
import pytest

from support.compatibility import RELEASE_DIRECTORY
from support.seeded_runs import (
    RUN_NAMES,
    SHAPES,
    generate_test_set,
    predict_test_scores,
    run_seeded,
)

SCORES_PATH = RELEASE_DIRECTORY.with_name("seeded-scores.json")
# Relative, because most scores are close to 0 or 1. Scalar kernels and PyTorch 2.11 change a score
# by about 1e-4 of its value; a 10% change of a learning rate changes one by more than 4e-2.
RELATIVE_TOLERANCE = 5e-3
MIN_ACCURACY = 0.85


@pytest.mark.parametrize("name", RUN_NAMES)
def test_seeded_run_reproduces_recorded_scores(name, tmp_path):
    scores = run_seeded(name, tmp_path)
    _, targets = generate_test_set()
    assert (scores.argmax(1) == targets).mean() >= MIN_ACCURACY
    expected = json.loads(SCORES_PATH.read_text())[name]
    np.testing.assert_allclose(scores, expected, rtol=RELATIVE_TOLERANCE, atol=1e-9)


def test_shape_task_requires_adaptation():
    _, targets = generate_test_set()
    assert (predict_test_scores().argmax(1) == targets).mean() < 0.7


def test_shape_task_is_not_separable_by_mean_color():
    images, targets = generate_test_set()
    features = np.column_stack([images.mean((1, 2)), np.ones(len(images))])
    weights = np.linalg.lstsq(features, np.eye(len(SHAPES))[targets])[0]
    assert ((features @ weights).argmax(1) == targets).mean() < 0.5
