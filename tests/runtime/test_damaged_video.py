"""A damaged video yields only frames that are identical to the intact file's, then raises."""

import io

import av
import numpy as np
import pytest

from edgeadapt_runtime import StreamError
from video_fixtures import encode_video, read_frame_number

FRAME_COUNT = 40
TS_PACKET_SIZE = 188


def list_packets(content):
    with av.open(io.BytesIO(content)) as container:
        return [packet for packet in container.demux(video=0) if packet.size]


def read_damaged_video(classifier, path, content, damaged_content):
    """Check each frame's pixels and time, and return the stream's items and its error message."""
    path.write_bytes(content)
    expected_items = list(classifier.stream(path))
    path.write_bytes(damaged_content)
    items = []
    with pytest.raises(StreamError) as caught:
        items.extend(classifier.stream(path))
    for item in items:
        expected = expected_items[round(item.time * 10)]
        assert np.array_equal(item.frame, expected.frame), item.time
    return items, str(caught.value)


def list_numbers(items):
    return [read_frame_number(item.frame) for item in items]


@pytest.mark.parametrize("codec", ["libx264", "libx265", "mpeg2video"])
@pytest.mark.parametrize("position", ["key frame", "predicted frame", "whole frames"])
def test_stream_resumes_after_lost_transport_packets(codec, position, classifier, tmp_path):
    content = encode_video("mpegts", range(FRAME_COUNT), codec, flags="+cgop", sc_threshold="1e9")
    packets = list_packets(content)
    key_index = [index for index, packet in enumerate(packets) if packet.is_keyframe][1]
    start = packets[key_index].pos + TS_PACKET_SIZE
    if position == "predicted frame":
        start = packets[key_index + 1].pos
    end = start + TS_PACKET_SIZE
    if position == "whole frames":
        start = packets[key_index + 3].pos
        end = packets[key_index + 5].pos
    path = tmp_path / "clip.ts"
    items, message = read_damaged_video(classifier, path, content, content[:start] + content[end:])
    assert {*range(7), *range(20, FRAME_COUNT)} <= set(list_numbers(items))
    assert f"damaged: {sum(item.dropped for item in items)} of" in message


@pytest.mark.parametrize("container_format", ["mp4", "matroska"])
@pytest.mark.parametrize("packet_index", [0, 11, 19])
def test_stream_resumes_at_key_frame_after_invalid_packet(
    container_format, packet_index, classifier, tmp_path
):
    content = encode_video(container_format, range(FRAME_COUNT))
    start = content.index(bytes(list_packets(content)[packet_index]))
    damaged_content = content[:start] + b"\x7f" * 4 + content[start + 4 :]  # A NAL unit's length.
    items, message = read_damaged_video(classifier, tmp_path / "clip", content, damaged_content)
    key_index = packet_index // 10 * 10
    expected_numbers = {*range(key_index), *range(key_index + 10, FRAME_COUNT)}
    assert expected_numbers <= set(list_numbers(items))
    assert [item.index for item in items] == list_numbers(items)
    assert f"{FRAME_COUNT - len(items)} of {FRAME_COUNT} frames were skipped" in message


@pytest.mark.parametrize("codec", ["libx264", "mpeg2video"])
def test_stream_yields_only_intact_frames_wherever_packets_are_lost(codec, classifier, tmp_path):
    """MPEG-2 has open GOPs, whose first B-frames are predicted from the previous GOP."""
    content = encode_video("mpegts", range(30), codec, bf="2")
    positions = [packet.pos for packet in list_packets(content)]
    for start, end in zip(positions[6:14], positions[8:], strict=False):
        damaged_content = content[:start] + content[end:]
        read_damaged_video(classifier, tmp_path / "clip.ts", content, damaged_content)


def test_stream_reports_frame_that_hevc_decoder_drops_without_error(classifier, tmp_path):
    content = encode_video("mp4", range(30), "libx265")
    packet = bytes(list_packets(content)[12])
    damaged_content = content.replace(packet, packet[:6].ljust(len(packet), b"\xff"))
    items, _ = read_damaged_video(classifier, tmp_path / "clip.mp4", content, damaged_content)
    assert list_numbers(items)[-10:] == list(range(20, 30))


def test_stream_skips_only_the_invalid_frame_of_motion_jpeg(classifier, tmp_path):
    content = encode_video("avi", range(10), "mjpeg")
    packet = bytes(list_packets(content)[4])
    damaged_content = content.replace(packet, bytes(len(packet)))
    items, _ = read_damaged_video(classifier, tmp_path / "clip.avi", content, damaged_content)
    assert list_numbers(items) == [0, 1, 2, 3, 5, 6, 7, 8, 9]


def test_stream_reports_unparsable_range_of_matroska_file(classifier, tmp_path):
    content = encode_video("matroska", range(FRAME_COUNT), muxer={"cluster_time_limit": "900"})
    start = list_packets(content)[11].pos - 3  # The ID and the size of its block.
    damaged_content = content[:start] + bytes(3) + content[start + 3 :]
    items, _ = read_damaged_video(classifier, tmp_path / "clip.mkv", content, damaged_content)
    assert list_numbers(items)[-20:] == list(range(20, FRAME_COUNT))


@pytest.mark.parametrize("position", ["in header", "after header", "between frames", "in frame"])
def test_stream_raises_after_last_frame_of_truncated_fragmented_mp4(position, classifier, tmp_path):
    content = encode_video(
        "mp4", range(FRAME_COUNT), muxer={"movflags": "frag_keyframe+empty_moov"}
    )
    packets = list_packets(content)
    size = {
        "in header": content.rindex(b"moof") + 20,
        "after header": content.rindex(b"mdat") - 4,
        "between frames": packets[35].pos,
        "in frame": packets[35].pos + 20,
    }[position]
    items, message = read_damaged_video(classifier, tmp_path / "clip.mp4", content, content[:size])
    assert list_numbers(items)[:30] == list(range(30))
    assert "Cannot read" in message


@pytest.mark.parametrize("codec", ["libx264", "libx265", "mpeg2video"])
def test_stream_accepts_recording_that_starts_between_key_frames(codec, classifier, tmp_path):
    content = encode_video("mpegts", range(30), codec)
    path = tmp_path / "clip.ts"
    path.write_bytes(content[list_packets(content)[4].pos :])
    assert list_numbers(classifier.stream(path))[-20:] == list(range(10, 30))
