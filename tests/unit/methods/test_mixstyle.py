"""MixStyle against its definition."""

import torch
from torch.nn import functional as F

from edgeadapt.methods.mixstyle import mix_styles


def test_mixstyle_interpolates_statistics_and_preserves_content():
    maps = torch.randn(2, 4, 8, 8) * torch.rand(2, 4, 1, 1).add(0.5) + torch.randn(2, 4, 1, 1)
    weights = []
    for _ in range(40):
        mixed = mix_styles(maps)
        torch.testing.assert_close(F.instance_norm(mixed), F.instance_norm(maps), atol=1e-3, rtol=0)
        for compute_statistic in (torch.mean, torch.std):
            before = compute_statistic(maps, (2, 3))
            after = compute_statistic(mixed, (2, 3))
            weights.append((after[0] - before[0]) / (before[1] - before[0]))
        # One weight applies to both statistics of all channels.
        torch.testing.assert_close(weights[-1], weights[-2][0].expand(4), atol=1e-2, rtol=0)
    assert -0.01 < torch.stack(weights).min() < 0.1 < 0.9 < torch.stack(weights).max() < 1.01
