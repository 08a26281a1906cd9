"""Resizing, cropping and padding, compared with Pillow and with analytic patterns."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from edgeadapt_runtime.image.box_cropping import BoxCropper
from edgeadapt_runtime.image.decoding import read_image
from edgeadapt_runtime.image.preprocessing import Preprocessing
from edgeadapt_runtime.image.resize import RESIZE_MODES
from runtime_fixtures import encode_image

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8)


@pytest.mark.parametrize(
    "shape", [(1080, 1920), (720, 1280), (480, 640), (1081, 1921), (2160, 3840), (100, 3000)]
)
def test_resize_does_not_alias_fine_stripes(shape):
    """An exact box filter leaves up to 22% of the amplitude; linear interpolation leaves most."""
    for axis in (0, 1):
        downscale_factor = shape[axis] / 224
        for period in np.arange(2, downscale_factor, 0.25):
            wave = 127.5 + 127.5 * np.cos(2 * np.pi * np.arange(shape[axis]) / period)
            frame = np.broadcast_to(np.expand_dims(wave, 1 - axis), shape).astype(np.uint8)
            resized = Preprocessing(224, 224).apply(frame, "rgb")[2:-2, 2:-2]
            assert resized.std() / wave.std() < 0.3, (axis, period)


@given(st.integers(8, 900), st.integers(8, 900), st.integers(16, 128), st.integers(16, 128))
def test_resize_matches_pillow_on_smooth_images(frame_height, frame_width, height, width):
    frame_size = (frame_width, frame_height)
    image = Image.fromarray(PIXELS[:3, :3]).resize(frame_size, Image.Resampling.BICUBIC)
    expected = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR), int)
    assert np.abs(Preprocessing(height, width).apply(image) - expected).mean() < 3


@given(st.integers(1, 300), st.integers(1, 300), st.sampled_from(RESIZE_MODES))
def test_apply_returns_input_size_for_any_frame_size(frame_height, frame_width, resize_mode):
    frame = np.full((frame_height, frame_width, 3), (1, 2, 3), np.uint8)
    image = Preprocessing(24, 40, resize_mode, 0.9, fill=(3, 2, 1)).apply(frame, "bgr")
    assert np.array_equal(image, np.full((24, 40, 3), (3, 2, 1)))


@pytest.mark.parametrize("resize_mode", RESIZE_MODES)
def test_reduced_scale_jpeg_decoding_matches_full_decoding(resize_mode):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    content = encode_image(Image.fromarray(PIXELS).resize((4001, 3003)), "JPEG", exif=exif)
    preprocessing = Preprocessing(224, 160, resize_mode)
    expected = preprocessing.apply(read_image(content), "rgb")
    assert np.abs(preprocessing.apply(content).astype(int) - expected).mean() < 3


@pytest.mark.parametrize("shape", [(1081, 1921), (1083, 1923), (1080, 1923), (1083, 1920)])
def test_resize_of_odd_frame_averages_whole_blocks(shape):
    """An odd side must not change the sampling grid, which OpenCV's Arm kernels would do."""
    frame = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    height, width = (2 * round(side / 2) for side in shape)
    even_frame = np.pad(frame, ((0, 1), (0, 1), (0, 0)), mode="edge")[:height, :width]
    resized, expected = (
        Preprocessing(224, 224).apply(image, "rgb") for image in (frame, even_frame)
    )
    np.testing.assert_allclose(resized.astype(int), expected, atol=1)


@given(
    st.lists(st.tuples(*[st.integers(1, 150)] * 4), min_size=1, max_size=4),
    st.sampled_from(RESIZE_MODES),
    st.sampled_from([0.875, 1.0, 1.2]),
    st.sampled_from([("rgb", 0), ("rgb", slice(3)), ("bgr", slice(3)), ("bgr", slice(4))]),
)
def test_crop_boxes_equals_preprocessing_of_each_box(boxes, resize_mode, crop_pct, color_format):
    channel_order, channels = color_format
    frame = np.random.default_rng(0).integers(0, 256, (300, 300, 4), np.uint8)[..., channels]
    preprocessing = Preprocessing(24, 32, resize_mode, crop_pct, fill=(3, 2, 1))
    expected = [
        preprocessing.apply(frame[y : y + height, x : x + width], channel_order)
        for x, y, width, height in boxes
    ]
    actual = BoxCropper(preprocessing).crop_boxes(frame, channel_order, boxes)
    assert np.array_equal(actual, expected)
