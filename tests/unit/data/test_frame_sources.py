"""Video subsampling, and reading a directory as a frame source."""

import pytest

from edgeadapt.data.frame_sources import open_frame_source, sample_video_frames
from runtime_fixtures import generate_images, run_python
from support.datasets import write_images
from video_fixtures import encode_video, read_frame_number, write_video


@pytest.mark.parametrize(("frame_count", "expected_stride"), [(7, 1), (8, 2), (14, 2), (50, 8)])
def test_sample_video_frames_doubles_stride(frame_count, expected_stride, tmp_path):
    video = write_video(tmp_path / "day.mp4", generate_images(0, frame_count))

    def get_bytes(pixels, color):
        return pixels.tobytes()

    all_frames = sample_video_frames(video, get_bytes, frame_count).frames
    sample = sample_video_frames(video, get_bytes, 4)
    assert len(set(all_frames)) == frame_count
    assert sample.frames == all_frames[::expected_stride]
    assert (sample.found_count, sample.error) == (frame_count, None)


@pytest.mark.parametrize(
    ("container_format", "codec", "options"),
    [
        ("mp4", "libx264", {}),
        ("mp4", "libx264", {"x264-params": "open-gop=1"}),
        ("mp4", "libx264", {"x264-params": "intra-refresh=1"}),
        ("mpegts", "libx264", {}),
        ("matroska", "libx265", {}),
        ("avi", "mpeg4", {}),
        ("avi", "mjpeg", {}),
    ],
)
@pytest.mark.parametrize("start", [0.45, 5.55])
def test_recording_yields_frames_from_start(container_format, codec, options, start, tmp_path):
    video = tmp_path / "day.video"
    video.write_bytes(encode_video(container_format, range(80), codec, **options))
    with open_frame_source(str(video), 2, 1, start=start) as source:
        frames = [(frame.timestamp, read_frame_number(frame.read_rgb())) for frame in source.frames]
    numbers = range(round(10 * start + 0.5), round(10 * start + 20.5))
    assert frames == [(pytest.approx(number / 10), number) for number in numbers]


def test_directory_source_sorts_numerically_without_importing_pyav(tmp_path):
    write_images(tmp_path, generate_images(0, 2))
    (tmp_path / "0000.png").rename(tmp_path / "frame10.png")
    (tmp_path / "0001.png").rename(tmp_path / "frame9.png")
    code = """
import sys
from edgeadapt.data.frame_sources import open_frame_source
with open_frame_source(sys.argv[1], None, 1) as source:
    print([(frame.name, frame.read_rgb().ndim) for frame in source.frames], "av" in sys.modules)
"""
    assert run_python(code, tmp_path).stdout.strip() == "[('frame9', 3), ('frame10', 3)] False"
