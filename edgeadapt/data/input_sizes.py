"""The input sizes that suit a camera's images, below the one that a model was trained for."""

import math
import statistics
from dataclasses import replace

from edgeadapt.data.fit_data import FitData
from edgeadapt_runtime.image.preprocessing import Preprocessing

SIDE_STEP = 16
# An intermediate size, for 41% of the arithmetic. Most training steps on a large input use it too.
REDUCED_SIDE_RATIO = 0.643
MIN_REDUCED_SIDE = 128
# A network that was trained on large images keeps too few positions below this side.
_MIN_SIDE = 64
# An input that is not this much smaller than the next saves too little to be worth a trial.
_MAX_SIDE_RATIO = 0.8
_SAMPLE_COUNT = 12


def measure_image_side(data: FitData) -> float:
    """Return the median side, before resizing, of the part of a shot that the model sees."""
    native = data.native_preprocessing
    samples = list(filter(None, data.get_support_set(native).samples))[:_SAMPLE_COUNT]
    boxes = [native.get_visible_box(*sample.read_pixels().shape[:2]) for sample in samples]
    return statistics.median(math.sqrt(width * height) for _, _, width, height in boxes)


def list_smaller_sizes(largest: Preprocessing, image_side: float) -> tuple[Preprocessing, ...]:
    """Return the inputs to try before `largest`, in ascending order.

    Args:
        largest: The model's own input.
        image_side: The result of `measure_image_side`. Enlarging an image adds no detail.
    """
    largest_side = compute_side(largest)
    fitted_side = max(_MIN_SIDE, SIDE_STEP * (image_side // SIDE_STEP))
    sides = [fitted_side]
    # An input smaller than the images costs accuracy that a few held-out frames do not reveal.
    if REDUCED_SIDE_RATIO * largest_side >= max(MIN_REDUCED_SIDE, fitted_side):
        sides.append(REDUCED_SIDE_RATIO * largest_side)
    kept: list[float] = []
    for side in sides:
        if max(kept, default=0) <= _MAX_SIDE_RATIO * side <= _MAX_SIDE_RATIO**2 * largest_side:
            kept.append(side)
    return tuple(scale_preprocessing(largest, side / largest_side) for side in kept)


def compute_side(preprocessing: Preprocessing) -> float:
    """Return the side of a square with the area of this input."""
    return math.sqrt(preprocessing.height * preprocessing.width)


def scale_preprocessing(preprocessing: Preprocessing, scale: float) -> Preprocessing:
    """Return the same framing with both sides scaled, and rounded to multiples of 8."""
    height, width = (
        8 * max(round(scale * side / 8), 1) for side in (preprocessing.height, preprocessing.width)
    )
    return replace(preprocessing, height=height, width=width)
