"""Search for the synthetic images on which the runtime checks a backend before it serves.

An input with a saturated score, or with the same scores as another input, would let a faulty
backend pass. An evolutionary search finds color mosaics whose scores are unsaturated and distinct.
"""

from collections.abc import Callable

import numpy as np

from edgeadapt_runtime.bundle.self_check import MOSAIC_SIZE, upscale_mosaics
from edgeadapt_runtime.utils.types import Float32Array, Uint8Array

MAX_SEARCH_ROUNDS = 24
_MOSAIC_COUNT = 3
_INITIAL_POPULATION = 24
_OFFSPRING_PER_ROUND = 8
_PARENT_CANDIDATE_COUNT = 4
_RANDOM_PARTNER_PROBABILITY = 0.3
_MAX_TOP_SCORE = 0.9
_MIN_SCORE_DISTANCE = 0.2


def find_self_check_mosaics(
    predict: Callable[[Uint8Array], Float32Array], height: int, width: int, max_rounds: int
) -> Uint8Array:
    """Evolve random mosaics until three have unsaturated and distinct scores.

    Args:
        predict: Maps uint8 images (N, height, width, 3) to probabilities (N, class_count).
        height: Input height of the model.
        width: Input width of the model.
        max_rounds: Number of generations after which the best mosaics so far are returned.

    Returns:
        uint8 mosaics, shape (3, MOSAIC_SIZE, MOSAIC_SIZE, 3).
    """
    rng = np.random.default_rng(0)
    mosaics = np.stack([_generate_mosaic(rng) for _ in range(_INITIAL_POPULATION)])
    scores = predict(upscale_mosaics(mosaics, height, width))
    indices, is_sufficient = _select_mosaics(scores)
    for _ in range(max_rounds):
        if is_sufficient:
            break
        offspring = np.stack(
            [_generate_offspring(mosaics, scores, rng) for _ in range(_OFFSPRING_PER_ROUND)]
        )
        mosaics = np.concatenate([mosaics, offspring])
        scores = np.concatenate([scores, predict(upscale_mosaics(offspring, height, width))])
        indices, is_sufficient = _select_mosaics(scores)
    return mosaics[indices]


def _generate_mosaic(rng: np.random.Generator) -> Uint8Array:
    """Return a random base color plus gray or colored noise on a grid of random resolution."""
    grid_size = int(rng.choice([2, 4, 8, MOSAIC_SIZE]))
    noise = rng.normal(0, rng.uniform(10, 110), (grid_size, grid_size, rng.choice([1, 3])))
    color = rng.uniform(0, 255) + rng.normal(0, 50, 3)
    grid = (color + noise).clip(0, 255).astype(np.uint8)
    return grid.repeat(MOSAIC_SIZE // grid_size, 0).repeat(MOSAIC_SIZE // grid_size, 1)


def _generate_offspring(
    mosaics: Uint8Array, scores: Float32Array, rng: np.random.Generator
) -> Uint8Array:
    """Blend a low-confidence mosaic with one of another predicted class, or with a new one."""
    parent = rng.choice(_rank_by_uncertainty(scores)[:_PARENT_CANDIDATE_COUNT])
    other_class_indices = np.flatnonzero(scores.argmax(1) != scores[parent].argmax())
    if not len(other_class_indices) or rng.random() < _RANDOM_PARTNER_PROBABILITY:
        partner = _generate_mosaic(rng)
    else:
        partner = mosaics[rng.choice(other_class_indices)]
    weight = rng.uniform(0.05, 0.7)
    return ((1 - weight) * mosaics[parent] + weight * partner).round().astype(np.uint8)


def _rank_by_uncertainty(scores: Float32Array) -> list[int]:
    # Sort by the second-highest score, which still differs when the highest has rounded to 1.
    return (-np.sort(scores, axis=1)[:, -2]).argsort(kind="stable").tolist()


def _select_mosaics(scores: Float32Array) -> tuple[list[int], bool]:
    """Select mosaics by farthest-point sampling on their scores.

    Returns:
        Their indices, and whether their scores are unsaturated and distinct.
    """
    ranking = _rank_by_uncertainty(scores)
    candidates = [index for index in ranking if scores[index].max() <= _MAX_TOP_SCORE]
    is_unsaturated = len(candidates) >= _MOSAIC_COUNT
    if not is_unsaturated:
        candidates = ranking[:_MOSAIC_COUNT]
    distances = np.stack(
        [np.abs(scores[candidates] - scores[index]).max(1) for index in candidates]
    )
    selected = [int(distances.max(1).argmax())]
    min_distance = 0.0
    while len(selected) < _MOSAIC_COUNT:
        nearest_distances = distances[selected].min(0)
        nearest_distances[selected] = -1
        selected.append(int(nearest_distances.argmax()))
        min_distance = nearest_distances.max()
    is_sufficient = is_unsaturated and min_distance >= _MIN_SCORE_DISTANCE
    return [candidates[index] for index in selected], is_sufficient
