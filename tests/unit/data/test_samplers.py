"""Batch samplers."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from edgeadapt.data.samplers import sample_weighted_batches


@given(st.lists(st.integers(0, 9), min_size=1, max_size=12).filter(any))
def test_weighted_batches_draw_samples_in_proportion_to_weights(weights):
    weights = torch.tensor(weights, dtype=torch.float32)
    batches = sample_weighted_batches(weights, 200, 9, torch.Generator().manual_seed(0))
    frequencies = batches.flatten().bincount(minlength=len(weights)) / batches.numel()
    torch.testing.assert_close(frequencies, weights / weights.sum(), atol=0.02, rtol=0)
    assert not frequencies[weights == 0].any()
