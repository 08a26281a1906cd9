"""Switching BatchNorm layers to batch statistics."""

import pytest
from torch import nn

from edgeadapt.models.batchnorm import use_batch_statistics


@pytest.mark.parametrize("was_tracking", [False, True])
def test_use_batch_statistics_restores_layer_settings(was_tracking):
    layer = nn.BatchNorm2d(2, track_running_stats=was_tracking).eval()
    with use_batch_statistics(layer, track_running_stats=not was_tracking):
        assert (layer.training, layer.track_running_stats) == (True, not was_tracking)
    assert (layer.training, layer.track_running_stats) == (False, was_tracking)
