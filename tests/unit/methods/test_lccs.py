"""The grid search of LCCS."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeadapt.methods import lccs


@pytest.mark.parametrize(
    ("shots_per_class", "slope", "expected_index"),
    [(1, 0.1, 5), (3, 0.1, 7), (5, 0.1, 10), (1, 1.0, 10)],
)
def test_grid_search_limits_mix_for_few_shots_unless_loss_is_at_chance(
    shots_per_class, slope, expected_index
):
    best_index = lccs._search_grid(
        lambda index: slope * (10 - index),
        sample_count=7 * shots_per_class,
        class_count=7,
        max_mix=1.0,
        soft_max_mix=1.0,
    )
    assert best_index == expected_index


@given(st.integers(0, 10), st.integers(0, 10))
def test_fibonacci_search_finds_minimum_in_five_evaluations(minimum_index, max_index):
    evaluated_indices = []

    def compute_loss(index):
        evaluated_indices.append(index)
        return abs(index - minimum_index)

    assert lccs._fibonacci_search(compute_loss, max_index) == min(minimum_index, max_index)
    assert len(evaluated_indices) <= 5
