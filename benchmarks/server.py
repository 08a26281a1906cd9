"""Measure `serve` (Linux).

cameras:  CPU time and memory for 16 RTSP cameras, against one script per camera. Needs MediaMTX.
http:     the latency of one client, against `Classifier.predict` on the same bytes.
soak:     failures, wrong labels and memory with 32 clients.
shutdown: the time from SIGTERM to exit, with a silent camera and a stopped webhook.
"""

import argparse
import contextlib
import http.client
import itertools
import json
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import av
import cv2
import numpy as np
import psutil

from edgeadapt_runtime import Classifier
from edgeadapt_runtime.bundle.schema import MODEL_FILES
from measurement import measure_median_latencies
from shared_data import DATA_DIRECTORY
from streams import remove_statistics_output

sys.path.append(str(Path(__file__).parents[1] / "tests" / "runtime"))
from server_fixtures import ServerProcess, WebhookReceiver, wait_until
from video_fixtures import MEDIAMTX, find_free_port

PART_NAMES = ("cameras", "http", "soak", "shutdown")
CAMERA_COUNT = 16
CAMERA_SIZE = (640, 360)
FRAME_RATE = 10
CLIENT_COUNT = 32
CLIP_PATH = DATA_DIRECTORY / "formats" / "video" / "bottle-detection.mp4"
# It uses one thread for each library, and converts only the frames that it classifies.
BASELINE_SCRIPT = """
import itertools, sys
sys.modules["openvino.tools.ovc"] = None  # It sends telemetry.
import cv2, openvino
cv2.setNumThreads(1)
properties = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
model = openvino.Core().compile_model(sys.argv[1], "CPU", properties)
request = model.create_infer_request()
_, height, width, _ = model.input().partial_shape.get_max_shape()
capture = cv2.VideoCapture(sys.argv[2], cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
for index in itertools.count():
    assert capture.grab()
    if index % 10 == 0:
        image = cv2.cvtColor(cv2.resize(capture.retrieve()[1], (width, height)), cv2.COLOR_BGR2RGB)
        print(request.infer([image[None]])[0].argmax(), flush=True)
"""


def write_camera_clip(path: Path) -> Path:
    """Write 10 s of a fixed camera with sensor noise, at 512 kbit/s with a key frame a second."""
    rng = np.random.default_rng(0)
    capture = cv2.VideoCapture(str(CLIP_PATH))
    options = {"preset": "veryfast", "b": "512k", "bf": "0", "g": "10", "sc_threshold": "0"}
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", FRAME_RATE, options=options)
        stream.codec_context.width, stream.codec_context.height = CAMERA_SIZE
        for _ in range(10 * FRAME_RATE):
            image = cv2.resize([capture.read()[1] for _ in range(3)][-1], CAMERA_SIZE)
            image = cv2.add(image, rng.integers(0, 6, image.shape, np.uint8))
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="bgr24")))
        container.mux(stream.encode(None))
    return path


def publish_clip(clip_path: Path, url: str, delay: float, stop_requested: threading.Event) -> None:
    """Send the clip's packets to `url` in a loop, starting after `delay` seconds."""
    with (
        av.open(str(clip_path)) as clip,
        av.open(url, "w", "rtsp", options={"rtsp_transport": "tcp"}) as output,
    ):
        stream = output.add_stream_from_template(clip.streams.video[0])
        packets = [(bytes(item), item.is_keyframe) for item in clip.demux() if item.size]
        start_time = time.monotonic() + delay
        for index, (content, is_keyframe) in enumerate(itertools.cycle(packets)):
            if stop_requested.wait(start_time + index / FRAME_RATE - time.monotonic()):
                return
            packet = av.Packet(content)
            packet.stream = stream
            packet.time_base = Fraction(1, FRAME_RATE)
            packet.pts = index
            packet.dts = index
            packet.is_keyframe = is_keyframe
            output.mux(packet)


@contextlib.contextmanager
def run_cameras(directory: Path) -> Iterator[list[str]]:
    """Yield the URLs of `CAMERA_COUNT` streams, whose key frames are not simultaneous."""
    clip_path = write_camera_clip(directory / "clip.mp4")
    address = f"127.0.0.1:{find_free_port()}"
    config = dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False)
    config |= {"rtspAddress": address, "rtspTransports": ["tcp"], "paths": {"all_others": {}}}
    config_path = directory / "mediamtx.yml"
    config_path.write_text(json.dumps(config))
    urls = [f"rtsp://{address}/{index}" for index in range(CAMERA_COUNT)]
    stop_requested = threading.Event()
    with contextlib.ExitStack() as stack:
        stack.callback(subprocess.Popen([MEDIAMTX, config_path], stdout=subprocess.DEVNULL).kill)
        time.sleep(3)
        pool = stack.enter_context(ThreadPoolExecutor(CAMERA_COUNT))
        stack.callback(stop_requested.set)
        for index, url in enumerate(urls):
            pool.submit(publish_clip, clip_path, url, index / CAMERA_COUNT, stop_requested)
        time.sleep(2)
        yield urls


def measure_processes(process_ids: Sequence[int], seconds: float) -> tuple[float, float]:
    """Return the total CPU seconds during `seconds`, and the total PSS in MB at their end."""
    processes = [psutil.Process(process_id) for process_id in process_ids]
    start_cpu_seconds = sum(sum(process.cpu_times()[:2]) for process in processes)
    time.sleep(seconds)
    cpu_seconds = sum(sum(process.cpu_times()[:2]) for process in processes) - start_cpu_seconds
    return cpu_seconds, sum(process.memory_full_info().pss for process in processes) / 1e6


def write_config(directory: Path, bundle: Path, sources: Sequence[str], tables: str = "") -> Path:
    """Write a configuration with one camera per source, and otherwise the default settings."""
    cameras = (
        f"[cameras.{index}]\nsource = {json.dumps(source)}\nbundle = {json.dumps(str(bundle))}\n"
        for index, source in enumerate(sources)
    )
    path = directory / "server.toml"
    path.write_text(tables + "".join(cameras))
    return path


def measure_cameras(bundle: Path, directory: Path, seconds: float) -> None:
    """Print the CPU time, the memory and the number of results of the server and the scripts."""
    model_path = directory / "baseline.onnx"
    model_path.write_bytes(remove_statistics_output(bundle / MODEL_FILES["int8"]))
    with run_cameras(directory) as urls:
        with ServerProcess(write_config(directory, bundle, urls)) as server:

            def list_frame_counts() -> list[int]:
                cameras = server.send_request("/cameras").parse_json().values()
                return [camera["frames"] for camera in cameras]

            wait_until(lambda: min(list_frame_counts()) >= 5)
            start_count = sum(list_frame_counts())
            server_usage = measure_processes([server.process.pid], seconds)
            server_count = sum(list_frame_counts()) - start_count
        with contextlib.ExitStack() as stack:
            output_paths = [directory / f"{index}.txt" for index in range(CAMERA_COUNT)]
            process_ids = []
            for url, path in zip(urls, output_paths, strict=True):
                command = [sys.executable, "-c", BASELINE_SCRIPT, model_path, url]
                process = subprocess.Popen(command, stdout=stack.enter_context(path.open("w")))
                stack.callback(process.kill)
                process_ids.append(process.pid)

            def list_line_counts() -> list[int]:
                return [path.read_text().count("\n") for path in output_paths]

            wait_until(lambda: min(list_line_counts()) >= 5, timeout=300)
            start_count = sum(list_line_counts())
            baseline_usage = measure_processes(process_ids, seconds)
            baseline_count = sum(list_line_counts()) - start_count
    for name, (cpu_seconds, megabytes), result_count in (
        ("serve", server_usage, server_count),
        ("scripts", baseline_usage, baseline_count),
    ):
        print(f"{name}: {cpu_seconds:.2f} CPU s, {megabytes:.0f} MB, {result_count} results")
    cpu_ratio, memory_ratio = np.divide(server_usage, baseline_usage)
    print(f"ratios: {cpu_ratio:.2f} of the CPU time, {memory_ratio:.2f} of the memory")


def post_image(connection: http.client.HTTPConnection, content: bytes) -> str:
    """Return the label that the server predicts."""
    connection.request("POST", "/predict", content)
    return json.loads(connection.getresponse().read())["label"]


def measure_http(bundle: Path) -> None:
    """Print the median latency of a request and of a direct call, for JPEGs of three sizes."""
    classifier = Classifier(bundle)
    frame = cv2.VideoCapture(str(CLIP_PATH)).read()[1]
    with ServerProcess(bundle) as server:
        connection = http.client.HTTPConnection(urlsplit(server.url).netloc)
        for size in ((224, 224), CAMERA_SIZE, (1920, 1080)):
            content = cv2.imencode(".jpg", cv2.resize(frame, size))[1].tobytes()
            functions = {
                "predict": partial(classifier.predict, content),
                "HTTP": partial(post_image, connection, content),
            }
            direct_ms, http_ms = measure_median_latencies(functions, round_count=5).values()
            print(f"{size}: predict {direct_ms:.2f} ms, HTTP {http_ms - direct_ms:+.2f} ms")


def measure_soak(bundle: Path, seconds: float, interval: float) -> None:
    """Send a request from every client at each multiple of `interval`, and print the outcomes."""
    paths = sorted((DATA_DIRECTORY / "parking" / "b" / "test").rglob("*.jpg"))
    classifier = Classifier(bundle)
    cases = [(path.read_bytes(), classifier.predict(path).label) for path in paths]
    with ServerProcess(bundle) as server, ThreadPoolExecutor(CLIENT_COUNT) as pool:
        start_time = time.monotonic()

        def run_client(client_index: int) -> Counter[str]:
            outcomes: Counter[str] = Counter()
            connection = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=60)
            while (elapsed := time.monotonic() - start_time) < seconds:
                time.sleep(-elapsed % interval)
                content, label = cases[
                    (client_index + CLIENT_COUNT * outcomes.total()) % len(cases)
                ]
                try:
                    outcomes["same" if post_image(connection, content) == label else "differs"] += 1
                except (OSError, KeyError, ValueError, http.client.HTTPException):
                    outcomes["failed"] += 1
                    connection.close()
            return outcomes

        client_outcomes = pool.map(run_client, range(CLIENT_COUNT))
        process = psutil.Process(server.process.pid)
        megabytes = []
        for _ in range(10):
            time.sleep(seconds / 10)
            megabytes.append(f"{process.memory_info().rss / 1e6:.1f}")
        print(f"{dict(sum(client_outcomes, Counter()))}; resident MB: {', '.join(megabytes)}")


def measure_shutdown(bundle: Path, directory: Path) -> None:
    """Print the exit status and the time to exit, with and without a reachable webhook."""
    for is_reachable in (True, False):
        with WebhookReceiver() as webhook, socket.create_server(("127.0.0.1", 0)) as listener:
            sources = [f"rtsp://127.0.0.1:{listener.getsockname()[1]}/silent", str(CLIP_PATH)]
            path = write_config(directory, bundle, sources, f'[webhook]\nurl = "{webhook.url}"\n')
            if not is_reachable:
                webhook.stop()
            with ServerProcess(path) as server:
                wait_until(partial(server.get_metric, "events_total", camera="1"))
                start_time = time.monotonic()
                status = server.terminate()
                seconds = time.monotonic() - start_time
            print(f"webhook reachable: {is_reachable}; status {status} after {seconds:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("bundle", type=Path, help="A bundle with an int8 variant.")
    parser.add_argument("--parts", nargs="+", choices=PART_NAMES, default=PART_NAMES)
    parser.add_argument("--camera-seconds", type=float, default=30)
    parser.add_argument("--soak-seconds", type=float, default=300)
    parser.add_argument("--soak-interval", type=float, default=1)
    arguments = parser.parse_args()
    bundle = arguments.bundle.absolute()
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        parts = {
            "cameras": partial(measure_cameras, bundle, directory, arguments.camera_seconds),
            "http": partial(measure_http, bundle),
            "soak": partial(measure_soak, bundle, arguments.soak_seconds, arguments.soak_interval),
            "shutdown": partial(measure_shutdown, bundle, directory),
        }
        for name in arguments.parts:
            parts[name]()


if __name__ == "__main__":
    main()
