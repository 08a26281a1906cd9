"""Regions that were drawn on a camera's main stream, applied to its substream."""

import numpy as np
import pytest

from edgeadapt_runtime import ImageError, Regions
from runtime_fixtures import CLASSES
from video_fixtures import BLUE_FRAME, RED_FRAME


def test_regions_scale_to_frame_of_same_aspect_ratio(classifier):
    regions = Regions(1280, 640, {"left": (0, 0, 640, 640), "right": (640, 0, 640, 640)})
    results = classifier.predict_regions(np.hstack([RED_FRAME, BLUE_FRAME]), regions)
    assert [result.label for result in results.values()] == [CLASSES[0], CLASSES[2]]
    assert results["right"].scores == pytest.approx(classifier.predict(BLUE_FRAME).scores, abs=1e-5)


def test_scaled_regions_keep_one_pixel_inside_frame():
    regions = Regions(2688, 1520, {"a": (420, 380, 840, 760), "corner": (2687, 1519, 1, 1)})
    assert regions.get_boxes(360, 640) == [(100, 90, 200, 180), (639, 359, 1, 1)]
    with pytest.raises(ImageError, match="same aspect ratio"):
        regions.get_boxes(480, 640)
