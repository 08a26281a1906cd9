"""Decoding of video files, through `Classifier.stream`."""

import av
import cv2
import numpy as np
import pytest

from edgeadapt_runtime import EdgeAdaptError, Regions, StreamError
from runtime_fixtures import CLASSES, generate_images
from video_fixtures import (
    BLUE_FRAME,
    GREEN_FRAME,
    RED_FRAME,
    VIDEO_FRAMES,
    VIDEO_LABELS,
    write_video,
)

needs_display_rotation = pytest.mark.skipif(
    not hasattr(av.VideoStream, "set_display_rotation"),
    reason="this PyAV cannot write a display matrix",
)


def test_stream_yields_every_frame_of_file_matching_opencv(classifier, video_path):
    items = list(classifier.stream(video_path))
    assert [(item.index, item.dropped, item.label) for item in items] == [
        (index, 0, label) for index, label in enumerate(VIDEO_LABELS)
    ]
    assert [item.time for item in items] == pytest.approx(np.arange(len(VIDEO_FRAMES)) / 10)
    capture = cv2.VideoCapture(str(video_path))
    for item in items:
        assert np.abs(capture.read()[1] - item.frame.astype(int)).max() <= 3
        expected_scores = classifier.predict(item.frame[..., ::-1]).scores
        assert item.scores == pytest.approx(expected_scores, abs=0.01)


@pytest.mark.parametrize("suffix", [".mkv", ".ts", ".h264", ".avi", ".flv"])
def test_stream_timestamps_start_at_zero_and_follow_frame_rate(suffix, classifier, tmp_path):
    items = list(classifier.stream(write_video(tmp_path / f"clip{suffix}", VIDEO_FRAMES[25:40])))
    assert [item.label for item in items] == VIDEO_LABELS[25:40]
    assert [item.time for item in items] == pytest.approx(np.arange(15) / 10)


@needs_display_rotation
@pytest.mark.parametrize("rotation", [90, 180, -90])
def test_stream_applies_display_rotation(rotation, classifier, tmp_path):
    image = np.hstack([RED_FRAME, BLUE_FRAME])
    path = write_video(tmp_path / "phone.mp4", [image] * 2, rotation=rotation)
    capture = cv2.VideoCapture(str(path))
    capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
    assert np.abs(capture.read()[1] - next(classifier.stream(path)).frame.astype(int)).mean() < 2


@needs_display_rotation
def test_stream_applies_display_mirroring(classifier, tmp_path):
    image = np.vstack([np.hstack([RED_FRAME, BLUE_FRAME]), np.hstack([GREEN_FRAME, GREEN_FRAME])])
    path = write_video(tmp_path / "mirrored.mp4", [image], mirrored=True)
    frame = next(classifier.stream(path)).frame
    assert np.abs(frame - image[:, ::-1, ::-1].astype(int)).mean() < 5


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi", ".flv"])
@pytest.mark.parametrize("fraction", [0.5, 0.7])
def test_stream_raises_after_last_frame_of_truncated_file(fraction, suffix, classifier, tmp_path):
    # An MP4 can be opened after truncation only if its index precedes its frames.
    muxer_options = {"movflags": "faststart"} if suffix == ".mp4" else {}
    path = write_video(tmp_path / f"truncated{suffix}", generate_images(0, 60), **muxer_options)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    items = []
    with pytest.raises(StreamError, match=r"truncated\.\w+ past frame"):
        items.extend(classifier.stream(path))
    assert 5 < len(items) < 60


def test_stream_ignores_metadata_that_is_not_utf8(classifier, video_path, tmp_path):
    tagged_path = tmp_path / f"tagged{video_path.suffix}"
    assert b"Lavf" in video_path.read_bytes()
    tagged_path.write_bytes(video_path.read_bytes().replace(b"Lavf", "café".encode("latin-1")))
    expected = [item.scores for item in classifier.stream(video_path)]
    actual = [item.scores for item in classifier.stream(tagged_path)]
    np.testing.assert_array_equal(actual, expected)


def test_stream_accepts_audio_longer_than_video(classifier, tmp_path):
    path = tmp_path / "with-audio.mkv"
    with av.open(str(path), "w") as container:
        video_stream = container.add_stream("mjpeg", 10)
        audio_stream = container.add_stream("pcm_s16le", 8000)
        video_stream.codec_context.width = 128
        video_stream.codec_context.height = 128
        video_stream.codec_context.pix_fmt = "yuvj420p"
        container.mux(video_stream.encode(av.VideoFrame.from_ndarray(RED_FRAME, format="rgb24")))
        for second in range(4):
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 16000), np.int16), layout="stereo")
            silence.sample_rate = 8000
            silence.pts = 8000 * second
            container.mux(audio_stream.encode(silence))
    assert [item.label for item in classifier.stream(path)] == CLASSES[:1]


def test_stream_rejects_invalid_source_before_iteration(classifier, tmp_path, unused_address):
    text_path = tmp_path / "notes.mp4"
    text_path.write_text("not a video")
    unsupported_url = f"ftp://{unused_address}"
    for source in (text_path, tmp_path / "absent.mp4", tmp_path, RED_FRAME, None, unsupported_url):
        with pytest.raises(StreamError):
            classifier.stream(source)


def test_frame_result_with_regions_has_no_single_label(classifier, video_path):
    item = next(classifier.stream(video_path, regions=Regions(128, 128, {"a": (0, 0, 99, 99)})))
    assert item.regions["a"].label == CLASSES[0]
    with pytest.raises(EdgeAdaptError, match="regions"):
        _ = item.label
