"""`fps` and `realtime`, and the state that a supervisor reads from a `FrameReader`."""

import itertools
import json
import socket
import threading
import time

import numpy as np
import pytest

from edgeadapt_runtime import EdgeAdaptError, StreamError
from edgeadapt_runtime.streams.packet_decoder import PacketDecoder
from edgeadapt_runtime.streams.reader import FrameReader, ReceivedFrame, StreamOptions
from video_fixtures import RED_FRAME, encode_video, read_frame_number

ENCODINGS = {
    "no B-frames": ("mp4", "libx264", {"bf": "0"}),
    "B-frames": ("mp4", "libx264", {}),
    "open GOP": ("matroska", "libx264", {"x264-params": "open-gop=1"}),
    "intra refresh": ("mpegts", "libx264", {"x264-params": "intra-refresh=1", "bf": "0"}),
    "one key frame": ("mp4", "libx264", {"g": "1000"}),
    "HEVC": ("mpegts", "libx265", {}),
    "MPEG-4": ("matroska", "mpeg4", {"bf": "2"}),
    "MJPEG": ("matroska", "mjpeg", {}),
    "AVI": ("avi", "libx264", {}),
    "raw": ("h264", "libx264", {}),
}


@pytest.fixture
def decoded_packets(monkeypatch):
    """The packets that reach a decoder."""
    packets = []
    decode_data = PacketDecoder._decode_data

    def record_packet(self, data):
        if data is not None:
            packets.append(data)
        return decode_data(self, data)

    monkeypatch.setattr(PacketDecoder, "_decode_data", record_packet)
    return packets


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_fps_yields_intact_frames_at_requested_rate(classifier, tmp_path, encoding):
    container_format, codec, options = ENCODINGS[encoding]
    path = tmp_path / "video"
    path.write_bytes(encode_video(container_format, range(90), codec, **options))
    all_items = list(classifier.stream(path))
    for fps in (0.4, 1, 1.5, 5, 100):
        items = list(classifier.stream(path, fps=fps))
        assert len(items) == pytest.approx(min(fps, 10) * all_items[-1].time + 0.5, abs=1.1)
        for position, item in enumerate(items):
            expected = all_items[read_frame_number(item.frame)]
            assert np.array_equal(item.frame, expected.frame)
            assert (item.index, item.time, item.dropped) == (expected.index, expected.time, 0)
            if fps < 10 and encoding != "intra refresh":
                assert item.time == pytest.approx(position / fps, abs=0.5 / fps + 0.01)


def test_fps_keeps_rate_when_key_frames_become_rare(classifier, tmp_path):
    path = tmp_path / "video.ts"
    first_part = encode_video("mpegts", range(30), bf="0")
    path.write_bytes(first_part + encode_video("mpegts", range(60), first_number=30, g="1000"))
    numbers = [read_frame_number(item.frame) for item in classifier.stream(path, fps=1)]
    assert numbers == pytest.approx(range(0, 90, 10), abs=5)


@pytest.mark.parametrize("seed", range(4))
def test_fps_never_yields_frame_predicted_from_lost_data(classifier, tmp_path, seed):
    path = tmp_path / "video.ts"
    content = encode_video("mpegts", range(90), bf=str(seed % 2 * 2))
    path.write_bytes(content)
    expected_frames = [item.frame for item in classifier.stream(path)]
    start = 188 * np.random.default_rng(seed).integers(20, len(content) // 188 - 20)
    path.write_bytes(content[:start] + content[start + 5 * 188 :])
    items = []
    with pytest.raises(StreamError, match="damaged"):
        items.extend(classifier.stream(path, fps=2))
    assert len(items) >= 14
    for item in items:
        assert np.array_equal(item.frame, expected_frames[read_frame_number(item.frame)])


def test_fps_decodes_only_key_frames_of_rtsp_stream(classifier, rtsp_camera, decoded_packets):
    with classifier.stream(rtsp_camera.url, fps=2, every_frame=True) as stream:
        next(stream)
        decoded_packets.clear()
        items = list(itertools.islice(stream, 4))
    assert np.diff([read_frame_number(item.frame) for item in items]).tolist() == [10] * 3
    assert np.diff([item.index for item in items]).tolist() == [10] * 3
    assert all(packet.is_keyframe for packet in decoded_packets)


def test_fps_limits_iterable_by_arrival_time(classifier):
    assert [item.index for item in classifier.stream([RED_FRAME] * 20, fps=0.01)] == [0]


@pytest.mark.parametrize("fps", [0, -1, float("nan"), float("inf")])
def test_stream_rejects_invalid_fps(classifier, fps):
    with pytest.raises(EdgeAdaptError, match="fps must be"):
        classifier.stream([], fps=fps)


def test_realtime_plays_file_once_no_faster_than_its_timestamps(tmp_path):
    path = tmp_path / "video.mp4"
    path.write_bytes(encode_video("mp4", range(10)))
    start_time = time.monotonic()
    reader = FrameReader(path, StreamOptions(realtime=True, every_frame=True))
    frames = list(reader)
    assert [frame.index for frame in frames] == list(range(10))
    assert all(frame.received_at - start_time >= frame.index / 10 for frame in frames)
    assert (reader.get_health().state, reader.is_exhausted) == ("finished", True)


def test_reader_reports_health_without_consumer(rtsp_camera):
    is_ready = threading.Event()
    reader = FrameReader(rtsp_camera.url, StreamOptions(wait_for_source=True), is_ready.set)
    wait_until(lambda: reader.get_health().dropped_count > 2)
    assert (reader.get_health().state, is_ready.is_set()) == ("streaming", True)
    rtsp_camera.kill_server()
    wait_until(lambda: reader.get_health().state == "disconnected")
    (frame,) = (item for item in iter(reader.poll, None) if isinstance(item, ReceivedFrame))
    health = reader.get_health()
    assert frame.dropped_count == health.dropped_count == health.frame_count - 1
    reader.close()
    assert reader.get_health().state == "closed"


def test_close_ends_iteration_while_connection_blocks():
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"rtsp://127.0.0.1:{server.getsockname()[1]}/silent"
        reader = FrameReader(url, StreamOptions(wait_for_source=True, timeout=600))
        with server.accept()[0]:
            assert reader.get_health().state == "connecting"
            threading.Timer(0.05, reader.close, [0]).start()
            assert list(reader) == []


def test_result_to_dict_is_json_with_scores_by_class(classifier):
    result = classifier.predict(RED_FRAME)
    document = json.loads(json.dumps(result.to_dict()))
    assert list(document["scores"]) == classifier.labels
    assert document["scores"][document["label"]] == document["score"] == result.score
    (outside,) = classifier.predict_boxes(RED_FRAME, [(500, 500, 9, 9)], layout="xywh")
    assert outside.to_dict()["error"] == outside.error
