"""Iterables, cameras and RTSP streams: threading, frame dropping, stalls and reconnection."""

import gc
import itertools
import threading
import time
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from edgeadapt_runtime import StreamError, StreamOverflow
from edgeadapt_runtime.streams import sources
from runtime_fixtures import CLASSES
from video_fixtures import (
    BLUE_FRAME,
    GREEN_FRAME,
    PASSWORD,
    RED_FRAME,
    VIDEO_FRAMES,
    VIDEO_LABELS,
    read_frame_number,
)


def list_reader_threads():
    return [thread for thread in threading.enumerate() if thread.name == "edgeadapt reader"]


def generate_bursts(burst_requested, burst_finished, burst_size=10):
    """Yield a burst of frames, ending with a blue one, each time `burst_requested` is released."""
    while burst_requested.acquire(timeout=30):
        yield from [RED_FRAME] * (burst_size - 1) + [BLUE_FRAME]
        burst_finished.release()


def test_stream_consumes_iterable_synchronously(classifier):
    reading_threads = []

    def generate_frames(buffer):
        for buffer[:] in VIDEO_FRAMES:
            reading_threads.append(threading.current_thread())
            yield buffer

    for item in classifier.stream(generate_frames(RED_FRAME.copy())):
        assert (item.label, len(reading_threads)) == (VIDEO_LABELS[item.index], item.index + 1)
    assert reading_threads == [threading.current_thread()] * len(VIDEO_FRAMES)


def test_live_stream_yields_newest_frame_and_counts_dropped_frames(classifier):
    burst_requested = threading.Semaphore(1)
    burst_finished = threading.Semaphore(0)
    with classifier.stream(generate_bursts(burst_requested, burst_finished), live=True) as stream:
        first_item = next(stream)
        burst_finished.acquire()
        burst_requested.release()
        burst_finished.acquire()
        item = next(stream)
        assert (item.index, item.label, item.dropped) == (19, CLASSES[2], 18 - first_item.index)
        assert (stream.stats().frames, stream.stats().dropped) == (2, 18)
        burst_requested.release()


def test_every_frame_mode_drains_backlog_before_raising_overflow(classifier):
    first_frame_consumed = threading.Event()

    def generate_frames():
        yield RED_FRAME
        first_frame_consumed.wait(30)
        yield from [GREEN_FRAME] * 100

    stream = classifier.stream(generate_frames(), live=True, every_frame=True, backlog=5)
    indices = [next(stream).index]
    first_frame_consumed.set()
    for thread in list_reader_threads():
        thread.join(30)
    with pytest.raises(StreamOverflow, match="Frame 6 "):
        indices.extend(item.index for item in stream)
    assert indices == list(range(6))


def test_live_stream_reports_stall_and_propagates_iterator_error(classifier):
    status_received = threading.Event()
    states = []

    def generate_frames():
        status_received.wait(30)
        yield RED_FRAME
        raise KeyError("raised by the application")

    def on_status(status):
        states.append(status.state)
        status_received.set()

    stream = classifier.stream(generate_frames(), live=True, timeout=0.05, on_status=on_status)
    assert (next(stream).label, states) == (CLASSES[0], ["stalled", "resumed"])
    with pytest.raises(KeyError):
        next(stream)


def test_garbage_collected_stream_stops_reader_thread(classifier, video_path):
    for _ in classifier.stream(video_path):
        (reader_thread,) = list_reader_threads()
        break
    gc.collect()
    reader_thread.join(30)
    assert not reader_thread.is_alive()


def test_stream_reopens_disconnected_opencv_camera(classifier, monkeypatch):
    # The frames of each successive capture. The first frame is consumed by opening it.
    sessions = iter([[], [RED_FRAME] * 5, [], itertools.repeat(GREEN_FRAME)])
    released_captures = []

    class FakeVideoCapture:
        def __init__(self, device, api):
            self.frames = iter(next(sessions))
            self.first_frame = next(self.frames, None)

        def isOpened(self):
            return self.first_frame is not None

        def read(self):
            time.sleep(0.002)
            frame = next(self.frames, None)
            return frame is not None, frame

        def release(self):
            released_captures.append(self)

    monkeypatch.setattr(sources, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(cv2, "VideoCapture", FakeVideoCapture)
    with pytest.raises(StreamError, match="Cannot open camera:0"):
        classifier.stream(0)
    with classifier.stream("camera:0", every_frame=True, backlog=10_000) as stream:
        items = list(itertools.islice(stream, 6))
    # Camera frames are BGR regardless of the classifier's color, so the red frames appear blue.
    assert [item.label for item in items] == [CLASSES[2]] * 4 + [CLASSES[1]] * 2
    assert [item.resumed for item in items] == [False] * 4 + [True, False]
    assert len(released_captures) == 2


def test_rtsp_stream_recovers_from_stall_and_restart_without_logging_password(
    classifier, rtsp_camera, caplog, capfd
):
    states = []
    pending_restarts = []

    def on_status(status):
        states.append(status.state)
        rtsp_camera.paused = False
        if status.state == "disconnected" and pending_restarts:
            pending_restarts.pop()()

    with classifier.stream(rtsp_camera.url, timeout=1, on_status=on_status) as stream:
        assert next(stream).label == CLASSES[1]
        target_frame_count = len(rtsp_camera.send_times) + 20
        while len(rtsp_camera.send_times) < target_frame_count:
            time.sleep(0.05)
        item = next(stream)
        assert item.dropped > 0
        assert read_frame_number(item.frame) > target_frame_count - 20

        rtsp_camera.paused = True
        next(item for item in stream if "resumed" in states)
        assert (states[0], stream.stats().stalls) == ("stalled", 1)

        rtsp_camera.image = BLUE_FRAME
        states.clear()
        rtsp_camera.kill_server()
        pending_restarts.append(rtsp_camera.start_server)
        item = next(item for item in stream if item.resumed and not pending_restarts)
        assert item.label == CLASSES[2]
        assert states[-1] == "resumed"
    assert "127.0.0.1" in caplog.text
    assert PASSWORD not in caplog.text + "".join(capfd.readouterr()) + stream.name


def test_rtsp_stream_in_every_frame_mode_drops_no_frame(classifier, rtsp_camera):
    with classifier.stream(rtsp_camera.url, every_frame=True, backlog=1000) as stream:
        frame_numbers = [read_frame_number(item.frame) for item in itertools.islice(stream, 15)]
    assert np.diff(frame_numbers).tolist() == [1] * 14
