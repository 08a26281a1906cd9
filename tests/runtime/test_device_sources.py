"""USB cameras, GStreamer pipelines, snapshot URLs, and several live sources in one command."""

import base64
import contextlib
import http.server
import io
import itertools
import json
import shutil
import sys
import threading
import time
import traceback
from types import SimpleNamespace

import av
import numpy as np
import psutil
import pytest
from click.testing import CliRunner
from PIL import Image

from edgeadapt_runtime import Regions, StreamError
from edgeadapt_runtime.cli.commands import predict
from runtime_fixtures import CLASSES, FORMAT_1_BUNDLE
from video_fixtures import BLUE_FRAME, GREEN_FRAME, PASSWORD, RED_FRAME, USERNAME, encode_video

needs_gstreamer = pytest.mark.skipif(not shutil.which("gst-launch-1.0"), reason="needs GStreamer")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="V4L2 is specific to Linux")
AUTHORIZATION = "Basic " + base64.b64encode(f"{USERNAME}:{PASSWORD}".encode()).decode()


def encode_image(pixels, image_format="JPEG"):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, image_format)
    return file.getvalue()


@contextlib.contextmanager
def serve_http(handler_class):
    """Yield the loopback port of a running server."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler_class) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


@pytest.fixture
def http_camera():
    """An HTTP server with a login. It serves `contents[path]`, or its result if it is callable."""
    contents = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            is_authorized = self.headers["Authorization"] == AUTHORIZATION
            content = contents[self.path] if is_authorized else b""
            content = content() if callable(content) else content
            self.send_response(200 if is_authorized else 401)
            self.send_header("WWW-Authenticate", 'Basic realm="camera"')
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *arguments):
            pass

    with serve_http(Handler) as port:
        url = f"http://{USERNAME}:{PASSWORD}@127.0.0.1:{port}"
        yield SimpleNamespace(url=url, contents=contents)


@pytest.fixture
def v4l2_requests(monkeypatch):
    """Replace /dev/video0 with a red camera that has 64x48 uncompressed and 128x72 in MJPEG."""
    requests = []
    open_container = av.open

    def open_device(path, format, options):
        requests.append(options)
        if path != "/dev/video0":
            raise av.error.FileNotFoundError(2, "No such file or directory")
        size = "128x72" if options.get("input_format") == "mjpeg" else "64x48"
        return open_container(f"color=red:size={size},realtime", format="lavfi")

    monkeypatch.setattr(av, "open", open_device)
    return requests


@needs_linux
def test_camera_opens_at_size_in_its_name(classifier, v4l2_requests):
    for name, shape in (("camera:0@128x72", (72, 128, 3)), ("/dev/video0@64x48", (48, 64, 3))):
        with classifier.stream(name) as stream:
            item = next(stream)
        assert (item.label, item.frame.shape) == (CLASSES[0], shape)
    with pytest.raises(StreamError, match="does not have that size"):
        classifier.stream("camera:0@1000x1000")
    with pytest.raises(StreamError, match="must be WIDTHxHEIGHT"):
        classifier.stream("camera:0@1080p")


@needs_linux
def test_camera_requests_size_of_regions(classifier, v4l2_requests):
    with classifier.stream(0, regions=Regions(1920, 1080, {"a": (0, 0, 900, 900)})) as stream:
        assert next(stream).regions["a"].label == CLASSES[0]
    assert v4l2_requests == [{"video_size": "1920x1080", "input_format": "mjpeg"}]


@needs_linux
def test_missing_camera_names_cause(classifier, tmp_path):
    with pytest.raises(
        StreamError, match=r"No such file or directory\. Check that it is connected"
    ):
        classifier.stream(f"/dev/v4l/../..{tmp_path}/absent")


@needs_gstreamer
@pytest.mark.parametrize(
    "template",
    [
        "gstreamer:{} ! 'video/x-raw, width=1280, height=720, format=NV12, colorimetry=bt601'",
        "{} ! video/x-raw, width=(int)1280, height=(int)720, format=(string)BGR ! appsink drop=1",
        "{} ! video/x-raw,width=1280,height=720,format=I420,colorimetry=bt709",
    ],
)
def test_gstreamer_pipeline_keeps_colors_and_ends_with_stream(classifier, template):
    source = "videotestsrc is-live=true pattern=solid-color foreground-color=0xffc83c1e"
    with classifier.stream(template.format(source), fps=10, timeout=30) as stream:
        item = next(itertools.islice(stream, 1, None))
        (process,) = (child for child in psutil.Process().children() if "gst" in child.name())
    assert (item.label, item.frame.shape) == (CLASSES[0], (720, 1280, 3))
    assert np.abs(item.frame[9, 9] - np.array([0x1E, 0x3C, 0xC8])).max() <= 4
    assert not psutil.wait_procs([process], 30)[1]


@needs_gstreamer
def test_gstreamer_pipeline_restarts_when_it_ends(classifier):
    with classifier.stream("gstreamer:videotestsrc num-buffers=3", timeout=30) as stream:
        assert next(item for item in stream if item.resumed).index >= 3


@needs_gstreamer
@pytest.mark.parametrize(
    ("pipeline", "expected_reason"),
    [
        ("absentsrc ! videoconvert", 'no element "absentsrc"'),
        (f"videotestsrc num-buffers=rtsp://{USERNAME}:{PASSWORD}@camera", "could not set"),
        (f'videotestsrc user-pw="{PASSWORD}"', "no property"),
        ("videotestsrc pattern='red", "No closing quotation"),
    ],
)
def test_gstreamer_error_names_cause_without_password(classifier, capfd, pipeline, expected_reason):
    with pytest.raises(StreamError, match=expected_reason) as error:
        classifier.stream(f"gstreamer:{pipeline}", timeout=30)
    assert PASSWORD not in "".join([*traceback.format_exception(error.value), *capfd.readouterr()])


@pytest.mark.parametrize(
    ("path", "image_format"), [("/snap.jpg", "JPEG"), ("/cgi?channel=1", "JPEG"), ("/a.png", "PNG")]
)
def test_snapshot_url_is_polled_and_matches_predict(classifier, http_camera, path, image_format):
    http_camera.contents[path] = encode_image(RED_FRAME, image_format)
    with classifier.stream(http_camera.url + path, fps=50) as stream:
        assert np.array_equal(
            next(stream).scores, classifier.predict(http_camera.contents[path]).scores
        )
        http_camera.contents[path] = encode_image(BLUE_FRAME, image_format)
        assert next(item for item in stream if item.label != CLASSES[0]).label == CLASSES[2]
        assert stream.stats().reconnections == 0


def test_truncated_snapshot_is_retried_without_result(classifier, http_camera, caplog):
    http_camera.contents["/snap"] = encode_image(RED_FRAME)

    def repair_camera(status):
        http_camera.contents["/snap"] = encode_image(BLUE_FRAME)

    with classifier.stream(http_camera.url + "/snap", fps=50, on_status=repair_camera) as stream:
        next(stream)
        http_camera.contents["/snap"] = encode_image(GREEN_FRAME)[:-300]
        item = next(item for item in stream if item.label != CLASSES[0])
    assert (item.label, item.resumed) == (CLASSES[2], True)
    assert "Cannot read an image" in caplog.text
    assert PASSWORD not in caplog.text


@pytest.mark.parametrize("is_multipart", [True, False])
def test_fps_limits_mjpeg_stream_by_arrival_time(classifier, is_multipart):
    image = encode_image(np.tile(RED_FRAME, (2, 2, 1)))
    header = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(image)}\r\n\r\n"

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
            with contextlib.suppress(OSError):
                while True:
                    self.wfile.write(header.encode() + image + b"\r\n" if is_multipart else image)
                    time.sleep(0.005)

    with (
        serve_http(Handler) as port,
        classifier.stream(f"http://127.0.0.1:{port}/video", fps=4, every_frame=True) as stream,
    ):
        items = list(itertools.islice(stream, 5))
    # At FFmpeg's assumed 25 frames per second, these would span 0.13 s.
    assert items[-1].time - items[0].time > 0.5
    assert {(item.label, item.dropped, item.resumed) for item in items} == {(CLASSES[0], 0, False)}


def test_source_that_never_gives_frame_is_error(classifier, http_camera):
    # The packets between two key frames cannot be decoded.
    content = encode_video("h264", range(9), bf="0")
    http_camera.contents["/live.h264"] = content.replace(b"\0\0\1\x65", b"\0\0\1\x0c")
    with pytest.raises(StreamError, match="never gave a frame"):
        next(classifier.stream(http_camera.url + "/live.h264"))


def test_predict_reads_live_sources_concurrently(http_camera, unused_address):
    # Neither camera answers until the other has been requested.
    requested = {1: threading.Event(), 2: threading.Event()}

    def serve_channel(channel, pixels):
        requested[channel].set()
        return encode_image(pixels) if requested[3 - channel].wait(30) else b""

    http_camera.contents["/?channel=1"] = lambda: serve_channel(1, RED_FRAME)
    http_camera.contents["/?channel=2"] = lambda: serve_channel(2, BLUE_FRAME)
    urls = [f"rtsp://{unused_address}", *(http_camera.url + path for path in http_camera.contents)]
    options = ["--backend=cpu", "--limit=4", "--fps=50", "--events=0", "--json"]
    result = CliRunner().invoke(predict, [str(FORMAT_1_BUNDLE), *urls, *options])
    records = [json.loads(line) for line in result.output.splitlines() if line.startswith("{")]
    labels = {record["input"]: record.get("label") for record in records}
    assert [labels[name] for name in sorted(labels)] == [CLASSES[0], CLASSES[2], None]
    assert (len(records), result.exit_code) == (3, 1)
