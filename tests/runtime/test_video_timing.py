"""`frame.time`, compared with the times at which the frames were encoded."""

import numpy as np
import pytest

from video_fixtures import encode_video, read_frame_number

TICKS_WITH_GAPS = [0, 1, 2, 3, 4, 9, 10, 11, 12, 20, 21, 22, 23, 24]


def assert_ticks(classifier, path, content, expected_ticks):
    path.write_bytes(content)
    items = list(classifier.stream(path))
    assert [read_frame_number(item.frame) for item in items] == list(range(len(expected_ticks)))
    assert [item.time for item in items] == pytest.approx(np.divide(expected_ticks, 10), abs=1e-3)


@pytest.mark.parametrize("b_frame_count", ["0", "3"])
@pytest.mark.parametrize("codec", ["libx264", "mpeg2video"])
@pytest.mark.parametrize("max_quantizer", ["10", "31"])
def test_time_is_extrapolated_in_program_stream(
    codec, b_frame_count, max_quantizer, classifier, tmp_path
):
    """Frames that share a pack have one timestamp."""
    content = encode_video("vob", range(36000, 36040), codec, bf=b_frame_count, qmax=max_quantizer)
    assert_ticks(classifier, tmp_path / "clip.mpg", content, range(40))


@pytest.mark.parametrize(
    ("container_format", "codec", "b_frame_count"),
    [
        ("avi", "mjpeg", "0"),
        ("avi", "mpeg4", "2"),
        ("avi", "libx264", "0"),
        ("avi", "libx264", "3"),
        ("mp4", "libx264", "3"),
        ("matroska", "libx264", "3"),
        ("mpegts", "libx264", "3"),
    ],
)
def test_time_includes_dropped_frames(container_format, codec, b_frame_count, classifier, tmp_path):
    content = encode_video(container_format, TICKS_WITH_GAPS, codec, bf=b_frame_count)
    assert_ticks(classifier, tmp_path / "clip", content, TICKS_WITH_GAPS)


@pytest.mark.parametrize(
    ("first_tick", "second_tick", "expected_tick"),
    [(0, 0, 13), (9000, 0, 13), (0, 13, 13), (0, 100, 100)],
)
@pytest.mark.parametrize("codec", ["libx264", "mpeg2video"])
def test_time_continues_across_concatenated_segments(
    codec, first_tick, second_tick, expected_tick, classifier, tmp_path
):
    first = encode_video("mpegts", range(first_tick + 10, first_tick + 23), codec)
    second = encode_video("mpegts", range(second_tick + 10, second_tick + 22), codec, 13)
    expected_ticks = [*range(13), *range(expected_tick, expected_tick + 12)]
    assert_ticks(classifier, tmp_path / "joined.ts", first + second, expected_ticks)
