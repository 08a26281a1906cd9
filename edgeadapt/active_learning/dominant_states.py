"""Find the states of a scene that vary little, and are on screen for much of the time.

Distances are cosine distances between descriptors.
"""

import torch
from torch import Tensor

# Under 15%, because a sample of the time only estimates a state's share.
_MIN_TIME_FRACTION = 0.11
# A state that varies more than this gets its share of a selection without a quota.
_MAX_RADIUS = 0.5
# Two centers are one state unless they are this many radii apart, and at least this distance.
_MIN_SEPARATION_RATIO = 3.0
_MIN_SEPARATION = 0.1


def find_dominant_states(descriptors: Tensor, screen_times: Tensor, min_size: int) -> Tensor:
    """Find the smallest separate balls that each contain a large fraction of the screen time.

    Args:
        descriptors: Unit vectors, shape (N, D).
        screen_times: The time that each frame stands for, shape (N,).
        min_size: The least number of frames in a ball, if there are that many near its center.

    Returns:
        A boolean mask of the frames of each of the S states, shape (S, N), most compact first.
    """
    distances = 1 - descriptors @ descriptors.T
    sorted_distances, neighbors = distances.sort(1)
    is_too_small = screen_times[neighbors].cumsum(1) < _MIN_TIME_FRACTION * screen_times.sum()
    last_indices = is_too_small.sum(1, keepdim=True)
    radii = sorted_distances.gather(1, last_indices)[:, 0]
    min_separations = (_MIN_SEPARATION_RATIO * radii).clamp(min=_MIN_SEPARATION)
    # A few frames can stand for a long time, so a ball may have to grow to `min_size`.
    size_radii = sorted_distances[:, : max(min_size, 1)][:, -1].clamp(max=_MAX_RADIUS)
    is_candidate = radii <= _MAX_RADIUS
    centers = []
    while is_candidate.any():
        center = int(radii.masked_fill(~is_candidate, torch.inf).argmin())
        centers.append(center)
        is_candidate &= distances[center] > min_separations
    return distances[centers] <= radii.maximum(size_radii)[centers, None]
