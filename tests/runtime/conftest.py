"""These tests need only the runtime, so they also run on a device and on Python 3.10."""

import gc
import shutil
import socket

import pytest

import fake_gpu
from edgeadapt_runtime import Classifier
from edgeadapt_runtime.backends.tensorrt_builder import import_tensorrt
from runtime_fixtures import FORMAT_1_BUNDLE


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def bundle_copy(tmp_path):
    """A writable copy of `FORMAT_1_BUNDLE`."""
    return shutil.copytree(FORMAT_1_BUNDLE, tmp_path / "bundle")


@pytest.fixture
def classifier():
    return Classifier(FORMAT_1_BUNDLE, color="rgb", backend="cpu", precision="fp32")


@pytest.fixture
def video_path(tmp_path):
    """An MP4 of `VIDEO_FRAMES`, whose name FFmpeg could mistake for an image sequence pattern."""
    from video_fixtures import VIDEO_FRAMES, write_video  # Only the video tests need PyAV.

    return write_video(tmp_path / "day 100%d.mp4", VIDEO_FRAMES, movflags="faststart")


@pytest.fixture
def rtsp_camera(tmp_path):
    """An RTSP stream of green frames on localhost."""
    from video_fixtures import GREEN_FRAME, MEDIAMTX, RtspCamera

    if not MEDIAMTX:
        pytest.skip("needs mediamtx on the PATH (see docs/streams.md)")
    with RtspCamera(tmp_path, GREEN_FRAME) as camera:
        yield camera


@pytest.fixture
def unused_address():
    """A loopback "host:port" that is reserved for the test and accepts no connections."""
    with socket.socket() as reservation:
        reservation.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reservation.getsockname()[1]}"


@pytest.fixture
def gpu(request, monkeypatch):
    """A fake GPU. Indirect parametrization selects the TensorRT module's name."""
    gpu = fake_gpu.install_fake_gpu(monkeypatch, getattr(request, "param", "tensorrt"))
    yield gpu
    import_tensorrt.cache_clear()
    gc.collect()
    assert gpu.violations == []
