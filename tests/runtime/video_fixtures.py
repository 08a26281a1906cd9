"""Video files, and a real RTSP server on localhost: MediaMTX, with PyAV as the publisher."""

import contextlib
import io
import itertools
import json
import shutil
import socket
import subprocess
import threading
import time
from fractions import Fraction

import av
import cv2
import numpy as np

from runtime_fixtures import CLASSES, generate_images

USERNAME = "viewer"
PASSWORD = "s3cret!word"
MEDIAMTX = shutil.which("mediamtx")

# One 128x128 RGB frame for each of CLASSES.
RED_FRAME = generate_images(0, 1)[0].repeat(4, 0).repeat(4, 1)
GREEN_FRAME = generate_images(1, 1)[0].repeat(4, 0).repeat(4, 1)
BLUE_FRAME = generate_images(2, 1)[0].repeat(4, 0).repeat(4, 1)
VIDEO_FRAMES = [RED_FRAME] * 30 + [BLUE_FRAME] + [RED_FRAME] * 4 + [GREEN_FRAME] * 30
VIDEO_LABELS = [CLASSES[int(frame.mean((0, 1)).argmax())] for frame in VIDEO_FRAMES]
_TEXTURE = cv2.resize(np.random.default_rng(0).integers(0, 256, (16, 80, 3), np.uint8), (320, 64))


def write_video(path, images, frame_rate=10, rotation=0, mirrored=False, **options):
    """Encode RGB `images` as H.264 and return `path`. `options` are FFmpeg muxer options."""
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream("libx264", frame_rate, options={"crf": "12", "g": "10"})
        stream.codec_context.height, stream.codec_context.width = images[0].shape[:2]
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))
        container.mux(stream.encode(None))
    return path


def generate_moving_frame(number):
    """Return frame `number` of a pan over a texture: uint8 RGB, shape (64, 128, 3)."""
    return embed_frame_number(_TEXTURE[:, 2 * number : 2 * number + 128], number)


def encode_video(container_format, ticks, codec="libx264", first_number=0, muxer=None, **options):
    """Return a video with a numbered frame at each tick of 0.1 s, and a key frame every 10 frames.

    `muxer` has FFmpeg's muxer options, and `options` are those of the encoder.
    """
    file = io.BytesIO()
    x265_options = {"x265-params": "log-level=0:scenecut=0:pools=none", "preset": "ultrafast"}
    options = {"g": "10", "qmax": "20"} | (x265_options if codec == "libx265" else {}) | options
    if codec == "libx264":
        options = {"sc_threshold": "0", "b_strategy": "0"} | options
    with av.open(file, "w", container_format, container_options=muxer or {}) as container:
        pixel_format = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        stream = container.add_stream(
            codec, 10, options, width=128, height=64, pix_fmt=pixel_format
        )
        for number, tick in enumerate(ticks, first_number):
            frame = av.VideoFrame.from_ndarray(generate_moving_frame(number), format="rgb24")
            frame.pts = tick
            frame.time_base = Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()


def embed_frame_number(image, number):
    """Return a copy with a 16-bit `number` along the top edge, as compression-proof 8x8 blocks."""
    image = image.copy()
    bits = (number >> np.arange(16)) & 1
    image[:8, :128] = (255 * bits).repeat(8)[:, None]
    return image


def read_frame_number(image):
    """Return the number that `embed_frame_number` wrote."""
    return int((image[4, 4:128:8, 1] > 127) @ (1 << np.arange(16)))


def find_free_port():
    with socket.socket() as port_probe:
        port_probe.bind(("127.0.0.1", 0))
        return port_probe.getsockname()[1]


class RtspCamera:
    """Streams `image` at `url`, with the frame number embedded in each frame.

    `send_times` maps each frame number to the monotonic time at which the frame was encoded.
    """

    def __init__(self, directory, image, frame_rate=20, **server_options):
        self.port = find_free_port()
        self.url = f"rtsp://{USERNAME}:{PASSWORD}@127.0.0.1:{self.port}/yard"
        self.image = image
        self.frame_rate = frame_rate
        self.send_times = {}
        self.paused = False
        self._closed = threading.Event()
        permissions = [{"action": "publish"}, {"action": "read"}]
        config = dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False) | {
            "rtspAddress": f"127.0.0.1:{self.port}",
            "rtspTransports": ["tcp"],
            "authInternalUsers": [{"user": USERNAME, "pass": PASSWORD, "permissions": permissions}],
            "paths": {"yard": {}},
        }
        self._config_path = directory / "mediamtx.yml"
        self._config_path.write_text(json.dumps(config | server_options))
        self._publisher = threading.Thread(target=self._run_publisher, daemon=True)

    def __enter__(self):
        self.start_server()
        self._publisher.start()
        deadline = time.monotonic() + 20
        while len(self.send_times) < 3 and time.monotonic() < deadline:
            time.sleep(0.02)
        return self

    def __exit__(self, *exception_info):
        self._closed.set()
        self.kill_server()
        self._publisher.join()

    def start_server(self):
        self._server = subprocess.Popen([MEDIAMTX, self._config_path], stdout=subprocess.DEVNULL)

    def kill_server(self):
        self._server.kill()
        self._server.wait()

    def _run_publisher(self):
        while not self._closed.wait(0.05):
            with (
                contextlib.suppress(av.FFmpegError),
                av.open(self.url, "w", "rtsp", options={"rtsp_transport": "tcp"}) as container,
            ):
                self._publish_frames(container)

    def _publish_frames(self, container):
        options = {"preset": "ultrafast", "tune": "zerolatency", "g": str(self.frame_rate // 2)}
        stream = container.add_stream("libx264", self.frame_rate, options=options)
        stream.codec_context.height, stream.codec_context.width = self.image.shape[:2]
        container.start_encoding()
        start_time = time.monotonic()
        for pts in itertools.count():
            if self._closed.wait(start_time + pts / self.frame_rate - time.monotonic()):
                return
            if not self.paused:
                number = len(self.send_times)
                image = embed_frame_number(self.image, number)
                frame = av.VideoFrame.from_ndarray(image, format="rgb24")
                frame.pts = pts
                packets = stream.encode(frame)
                self.send_times[number] = time.monotonic()
                container.mux(packets)


def create_certificate(directory, name, alternative_name):
    """Write a self-signed certificate and its key, and return the certificate's path."""
    path = directory / f"{name}.pem"
    command = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
        "-nodes",
    ]
    command += ["-subj", f"/CN={name}", "-addext", f"subjectAltName={alternative_name}"]
    command += ["-out", path, "-keyout", path.with_suffix(".key")]
    subprocess.run(command, check=True, capture_output=True)
    return path
