"""Preprocessing from a decoder's planes, against `fit`'s preprocessing of the converted frame."""

import pickle

import av
import numpy as np
import pytest
from PIL import Image

from edgeadapt_runtime import ImageError, Regions
from edgeadapt_runtime.image.preprocessing import Crop, Preprocessing
from edgeadapt_runtime.image.regions import Box
from edgeadapt_runtime.streams.frame_conversion import FrameConverter, Orientation
from edgeadapt_runtime.streams.video_image import VideoImage
from video_fixtures import VIDEO_FRAMES, VIDEO_LABELS, encode_video, write_video

# The tolerance that docs/streams.md states, in 8-bit levels.
MAX_MEAN_ERROR = 3
HEIGHT = 360
WIDTH = 640


def create_image(rng, pixel_format="yuv420p", **tags):
    """Return a randomly oriented frame with smooth colors and fine luma detail."""
    colors = Image.fromarray(rng.integers(30, 226, (9, 16, 3), np.uint8))
    pixels = np.asarray(colors.resize((WIDTH, HEIGHT), Image.Resampling.BILINEAR))
    pixels = (pixels + rng.integers(-30, 30, (HEIGHT, WIDTH, 1))).astype(np.uint8)
    frame = av.VideoFrame.from_ndarray(pixels, format="rgb24").reformat(format=pixel_format)
    for name, value in tags.items():
        setattr(frame, name, value)
    return VideoImage(frame, Orientation(*rng.integers(0, 2, 3).astype(bool)), FrameConverter())


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuvj420p", "yuv422p", "yuv444p"])
def test_preprocess_matches_converted_frame_within_tolerance(pixel_format):
    rng = np.random.default_rng(0)
    for _ in range(30):
        tags = {"colorspace": rng.choice([1, 2, 6, 8, 9]), "color_range": rng.choice([1, 2])}
        image = create_image(rng, pixel_format, **{key: int(code) for key, code in tags.items()})
        x, y = rng.integers(0, 100, 2).tolist()
        crop = Crop(x, y, *rng.integers(180, 260, 2).tolist(), image.width, image.height)
        preprocessing = Preprocessing(
            *rng.integers(24, 64, 2).tolist(),
            resize=rng.choice(["squash", "center", "pad"]),
            crop_pct=rng.choice([0.875, 1, 1.1]),
            fill=(200, 100, 0),
            crop=crop if rng.integers(2) else None,
        )
        actual = image.preprocess(preprocessing)
        assert image._pixels is None
        expected = preprocessing.apply(image.to_bgr(), "bgr")
        assert np.abs(actual - expected.astype(int)).mean() < MAX_MEAN_ERROR


@pytest.mark.parametrize(
    ("pixel_format", "tags"),
    [("yuv420p10le", {}), ("yuv420p", {"color_trc": 18}), ("yuv420p", {"color_primaries": 12})],
)
def test_preprocess_is_exact_for_deep_and_hdr_video(pixel_format, tags):
    image = create_image(np.random.default_rng(0), pixel_format, **tags)
    preprocessing = Preprocessing(32, 32)
    assert np.array_equal(
        image.preprocess(preprocessing), preprocessing.apply(image.to_bgr(), "bgr")
    )


@pytest.mark.parametrize("input_size", [24, 200])
def test_crop_scales_to_substream(input_size):
    image = create_image(np.random.default_rng(0))
    crop = Crop(30, 60, 600, 450, 3 * image.width, 3 * image.height)
    preprocessing = Preprocessing(input_size, input_size, "center", crop=crop)
    pixels = image.to_bgr()
    expected = Preprocessing(input_size, input_size, "center").apply(pixels[20:170, 10:210], "bgr")
    assert np.array_equal(preprocessing.apply(pixels, "bgr"), expected)
    assert np.abs(image.preprocess(preprocessing) - expected.astype(int)).mean() < MAX_MEAN_ERROR


def test_crop_rejects_image_that_is_already_cropped():
    preprocessing = Preprocessing(32, 32, crop=Crop(10, 10, 160, 90, 640, 360))
    with pytest.raises(ImageError, match="Use uncropped frames"):
        preprocessing.apply(np.zeros((90, 160, 3), np.uint8), "rgb")


def test_preprocess_rejects_crop_of_other_aspect_ratio():
    with pytest.raises(ImageError, match="crop was set on 400x400"):
        create_image(np.random.default_rng(0)).preprocess(
            Preprocessing(32, 32, crop=Crop(0, 0, 300, 300, 400, 400))
        )


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuvj422p", "yuv444p", "yuv420p10le"])
def test_convert_boxes_matches_converted_frame(pixel_format):
    rng = np.random.default_rng(0)
    for _ in range(20):
        image = create_image(rng, pixel_format, colorspace=1)
        corners = rng.integers(0, 300, (2, 2)).tolist()
        boxes = [Box(x, y, *rng.integers(1, 61, 2).tolist()) for x, y in corners]
        pixels, moved_boxes = image.convert_boxes(boxes)
        for (x, y, width, height), moved in zip(boxes, moved_boxes, strict=True):
            actual = pixels[moved.y : moved.y + height, moved.x : moved.x + width]
            assert np.array_equal(actual, image.to_bgr()[y : y + height, x : x + width])


def test_stream_scores_match_predict_on_its_frames(classifier, tmp_path):
    path = write_video(tmp_path / "rotated.mp4", VIDEO_FRAMES, rotation=90)
    items = list(classifier.stream(path))
    assert [item.label for item in items] == VIDEO_LABELS
    for item in items[::7]:
        assert item.scores == pytest.approx(
            classifier.predict(item.frame[..., ::-1]).scores, abs=0.02
        )
    assert np.array_equal(pickle.loads(pickle.dumps(items[1])).frame, items[1].frame)


def test_stream_yields_every_frame_before_regions_stop_fitting(classifier, tmp_path):
    path = tmp_path / "joined.ts"
    square_part = write_video(tmp_path / "square.ts", VIDEO_FRAMES[:5]).read_bytes()
    path.write_bytes(encode_video("mpegts", range(5)) + square_part)
    items = []
    with pytest.raises(ImageError, match="128x128"):
        items.extend(classifier.stream(path, regions=Regions(128, 64, {"a": (0, 0, 9, 9)})))
    assert [item.index for item in items] == list(range(5))


def test_close_discards_rest_of_batch(classifier, video_path):
    with classifier.stream(video_path) as stream:
        next(stream)
    assert list(stream) == []
