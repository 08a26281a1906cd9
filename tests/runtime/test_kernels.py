"""The runtime without OpenCV, compared with OpenCV's results."""

import json

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeadapt_runtime import Classifier
from edgeadapt_runtime.image.kernels import numpy_kernels, opencv_kernels
from edgeadapt_runtime.monitoring.appearance import create_appearances
from runtime_fixtures import FORMAT_1_BUNDLE, run_python

NOISE = np.random.default_rng(0).integers(0, 256, (300, 300, 4), np.uint8)
SIDES = st.integers(1, 150)
CHANNELS = st.sampled_from([0, slice(3), slice(4)])
# OpenCV's kernels for other processors round differently.
EXACT_TOLERANCE = 0 if cv2.checkHardwareSupport(3) else 1  # 3 is CV_CPU_SSE2.
PREDICT_WITHOUT_OPENCV = """
import json, sys
sys.modules.update(cv2=None, av=None, pillow_heif=None)
import numpy as np
from edgeadapt_runtime import Classifier
classifier = Classifier(sys.argv[1], color="bgr", backend="cpu", precision="fp32")
frame = np.load(sys.argv[2])
results = [classifier.predict(frame)]
results += classifier.predict_boxes(frame, [(3, 5, 40, 23)], layout="xywh")
print(json.dumps([[*result.scores.tolist(), result.contrast] for result in results]))
"""


def assert_kernels_agree(name, *arguments, tolerance=EXACT_TOLERANCE):
    actual, expected = (
        getattr(kernels, name)(*arguments) for kernels in (numpy_kernels, opencv_kernels)
    )
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(actual.astype(float), expected, rtol=0, atol=tolerance)


@given(SIDES, SIDES, SIDES, SIDES, CHANNELS)
def test_resample_image_matches_opencv(old_height, old_width, height, width, channels):
    image = NOISE[:old_height, :old_width, channels]
    assert_kernels_agree("resample_image", image, height, width, "bilinear")
    assert_kernels_agree("resample_image", image, height, width, "bicubic", tolerance=1)
    smaller_size = (min(height, old_height), min(width, old_width))
    assert_kernels_agree("resample_image", image, *smaller_size, "area", tolerance=1)


@given(SIDES, SIDES, CHANNELS)
def test_average_blocks_matches_opencv(height, width, channels):
    assert_kernels_agree("average_blocks", NOISE[: 2 * height, : 2 * width, channels])


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("reorder_to_rgb", (NOISE[..., :3], "bgr")),
        ("reorder_to_rgb", (NOISE, "bgr")),
        ("reorder_to_rgb", (NOISE, "rgb")),
        ("convert_gray_to_rgb", (NOISE[..., 0],)),
        ("convert_rgb_to_gray", (NOISE[..., :3],)),
        ("convert_nv12_to_rgb", (NOISE[..., 0],)),
    ],
)
def test_color_conversion_matches_opencv(name, arguments):
    assert_kernels_agree(name, *arguments)


@pytest.mark.parametrize("row_count", [1, 3])
def test_transform_colors_matches_opencv(row_count):
    image = NOISE[..., :3].astype(np.float32)
    assert_kernels_agree("transform_colors", image, NOISE[0, :row_count, :3] / 255, tolerance=1e-3)


def test_classifier_gives_same_results_without_opencv(tmp_path):
    frame = NOISE[:151, :, :3]
    np.save(tmp_path / "frame.npy", frame)
    process = run_python(PREDICT_WITHOUT_OPENCV, FORMAT_1_BUNDLE, tmp_path / "frame.npy")
    assert process.returncode == 0, process.stderr
    classifier = Classifier(FORMAT_1_BUNDLE, color="bgr", backend="cpu", precision="fp32")
    results = classifier.predict_batch([frame, frame[5:28, 3:43]])
    expected = [[*result.scores, result.contrast] for result in results]
    np.testing.assert_allclose(json.loads(process.stdout), expected, atol=1e-5 + EXACT_TOLERANCE)


@pytest.mark.parametrize("side", [48, 64, 100])
def test_appearance_matches_opencv_filters_in_any_batch(side):
    images = np.stack([NOISE[index : index + side, :side, :3] for index in range(20)])
    for image, appearance in zip(images, create_appearances(images), strict=True):
        gray = cv2.cvtColor(cv2.resize(image, (64, 64)), cv2.COLOR_RGB2GRAY).astype(np.float32)
        medium, coarse = (cv2.resize(gray, (n, n), interpolation=cv2.INTER_AREA) for n in (32, 16))
        band = np.abs(cv2.Laplacian(coarse, -1)[1:-1, 1:-1])
        assert appearance.detail == pytest.approx(band.mean(), rel=1e-5)
        sides = [part.mean() for part in (band[:5], band[-5:], band[:, :5], band[:, -5:])]
        np.testing.assert_allclose(appearance.side_detail_ratios, sides / band.mean(), rtol=1e-5)
        x, y = (cv2.Sobel(medium, -1, *order, scale=1 / 8) for order in ((1, 0), (0, 1)))
        cells = np.stack([x, y, np.hypot(x, y)]).reshape(3, 8, 4, 8, 4).mean((2, 4))
        expected = cells[:2] / (cells[2] + 1)
        actual = appearance.edge_map[:2]
        np.testing.assert_allclose(
            actual / np.linalg.norm(actual), expected / np.linalg.norm(expected), atol=1e-5
        )
