"""Measure video files, regions and live streams, against hand-written loops (Linux).

file:     the time per frame of a 1080p H.264 file, and the error of resizing its planes.
regions:  the time for 50 regions of one frame.
watching: the overhead of drift and out-of-distribution monitoring.
idle:     the CPU time per frame at 5 frames per second, against an unthrottled loop.
rtsp:     the end-to-end latency and the reconnection time. Needs MediaMTX.
memory:   the growth of resident memory over 200,000 frames.
"""

import argparse
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
import onnx
import psutil

from edgeadapt_runtime import Classifier, DriftMonitor, Regions, Smoother
from edgeadapt_runtime.backends.onnxruntime_cpu import OnnxRuntimeCpuEngine
from edgeadapt_runtime.bundle.schema import INPUT_NAME, MODEL_FILES, SCORES_OUTPUT_NAME
from edgeadapt_runtime.utils.imports import import_openvino
from measurement import EDGEADAPT_EXECUTABLE, measure_median_latencies
from shared_data import DATA_DIRECTORY

sys.path.append(str(Path(__file__).parents[1] / "tests" / "runtime"))
from video_fixtures import MEDIAMTX, RtspCamera, read_frame_number

PART_NAMES = ("file", "regions", "watching", "idle", "rtsp", "memory")
FRAME_WIDTH = 1920
FRAME_HEIGHT = 1080
VIDEO_FRAME_COUNT = 240
VIDEO_ROUND_COUNT = 3


def write_full_hd_video(output_path: Path) -> Path:
    """Write a fixed camera's clip, upscaled and with sensor noise, at a typical 4 Mbit/s."""
    noise_shape = (FRAME_HEIGHT + VIDEO_FRAME_COUNT, FRAME_WIDTH, 3)
    noise = np.random.default_rng(0).integers(0, 6, noise_shape, np.uint8)
    capture = cv2.VideoCapture(str(DATA_DIRECTORY / "formats" / "video" / "bottle-detection.mp4"))
    with av.open(str(output_path), "w") as container:
        stream = container.add_stream("libx264", 30, options={"preset": "veryfast", "b": "4M"})
        stream.codec_context.width = FRAME_WIDTH
        stream.codec_context.height = FRAME_HEIGHT
        for index in range(VIDEO_FRAME_COUNT):
            image = cv2.resize(capture.read()[1], (FRAME_WIDTH, FRAME_HEIGHT))
            image = cv2.add(image, noise[index : index + FRAME_HEIGHT])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="bgr24")))
        container.mux(stream.encode(None))
    return output_path


def remove_statistics_output(model_path: Path) -> bytes:
    """Return the serialized model with only its `scores` output."""
    extractor = onnx.utils.Extractor(onnx.shape_inference.infer_shapes(onnx.load(model_path)))
    return extractor.extract_model([INPUT_NAME], [SCORES_OUTPUT_NAME]).SerializeToString()


def create_baseline_session(bundle: Path) -> Any:
    """Load the fp32 model, without its `statistics` output, with ONNX Runtime's defaults."""
    import onnxruntime  # After edgeadapt_runtime, which disables its telemetry.

    return onnxruntime.InferenceSession(remove_statistics_output(bundle / MODEL_FILES["fp32"]))


def print_latency_ratios(title: str, latencies_ms: dict[str, float]) -> None:
    """Print each latency with its ratio to the first."""
    reference_ms = next(iter(latencies_ms.values()))
    print(title)
    for name, latency_ms in latencies_ms.items():
        print(f"  {name}: {latency_ms:.2f} ms, {latency_ms / reference_ms:.2f}x")


def measure_video_file(bundle: Path, classifier: Classifier, video_path: Path) -> None:
    """Print the time per frame of `stream`, of the `predict` command and of an OpenCV loop."""
    session = create_baseline_session(bundle)
    input_size = (classifier.preprocessing.width, classifier.preprocessing.height)

    variant_model = remove_statistics_output(classifier._model.candidate.variant.path)
    core = import_openvino().Core()
    model = core.read_model(variant_model)
    model.reshape([1, input_size[1], input_size[0], 3])
    request = core.compile_model(model, "CPU").create_infer_request()

    def run_opencv_loop(infer: Callable[[dict[str, np.ndarray]], object] | None) -> None:
        capture = cv2.VideoCapture(str(video_path))
        while (frame := capture.read()[1]) is not None:
            if infer:
                image = cv2.cvtColor(cv2.resize(frame, input_size), cv2.COLOR_BGR2RGB)
                infer({INPUT_NAME: image[None]})

    command = [EDGEADAPT_EXECUTABLE, "predict", str(bundle), str(video_path)]
    functions: dict[str, Callable[[], object]] = {
        "stream": lambda: sum(1 for _ in classifier.stream(video_path)),
        "predict, including start-up": lambda: subprocess.check_output(command),
        "OpenCV and ONNX Runtime float32": lambda: run_opencv_loop(partial(session.run, None)),
        "OpenCV and OpenVINO, same variant": lambda: run_opencv_loop(request.infer),
        "OpenCV decoding only": lambda: run_opencv_loop(None),
    }
    latencies_ms: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(VIDEO_ROUND_COUNT):
        for name, function in functions.items():
            start_time = time.perf_counter()
            function()
            latencies_ms[name].append(1000 * (time.perf_counter() - start_time) / VIDEO_FRAME_COUNT)
    medians_ms = {name: statistics.median(values) for name, values in latencies_ms.items()}
    print_latency_ratios("1080p file, per frame", medians_ms)


def measure_plane_resizing_error(classifier: Classifier, video_path: Path) -> None:
    """Print how `stream`, which resizes YUV planes, differs from `predict` on converted frames."""
    score_errors = []
    changed_label_count = 0
    for item in classifier.stream(video_path):
        expected = classifier.predict(item.frame)
        score_errors.append(np.abs(item.scores - expected.scores).max())
        changed_label_count += item.label != expected.label
    print(
        f"against predict: {changed_label_count} of {len(score_errors)} labels differ; scores "
        f"differ by {np.mean(score_errors):.3f} on average and {max(score_errors):.3f} at most"
    )


def measure_regions(bundle: Path, classifier: Classifier, frame: np.ndarray) -> None:
    """Print the latency of `predict_regions`, and of inference alone on the same 50 crops."""
    boxes = {str(index): (index % 10 * 190, index // 10 * 200, 150, 150) for index in range(50)}
    regions = Regions(FRAME_WIDTH, FRAME_HEIGHT, boxes)
    crops = [
        frame[top : top + height, left : left + width]
        for left, top, width, height in boxes.values()
    ]
    batch = np.stack([classifier.preprocess(crop) for crop in crops])
    session = create_baseline_session(bundle)
    functions = {
        "predict_regions": lambda: classifier.predict_regions(frame, regions),
        "inference only, same backend": lambda: classifier._model.engine.infer(batch),
        "inference only, ONNX Runtime float32": lambda: session.run(None, {INPUT_NAME: batch}),
    }
    latencies_ms = measure_median_latencies(functions, round_count=4, runs_per_round=3)
    print_latency_ratios("50 regions", latencies_ms)


def measure_statistics_overhead(classifier: Classifier, frame: np.ndarray) -> None:
    """Print the inference latency of the selected variant without and with `statistics`."""
    model_path = classifier._model.candidate.variant.path
    batch = classifier.preprocess(frame)[None]
    models = {"without": remove_statistics_output(model_path), "with": model_path.read_bytes()}
    functions: dict[str, Callable[[], object]] = {}
    if classifier.backend == "openvino":
        core = import_openvino().Core()
        for name, model_bytes in models.items():
            model = core.read_model(model_bytes)
            model.reshape(list(batch.shape))
            request = core.compile_model(model, "CPU").create_infer_request()
            functions[name] = partial(request.infer, batch)
    else:
        for name, model_bytes in models.items():
            functions[name] = partial(OnnxRuntimeCpuEngine(model_bytes).infer, batch)
    print_latency_ratios("the statistics output", measure_median_latencies(functions))


def measure_monitoring_overhead(classifier: Classifier, frame: np.ndarray) -> None:
    """Print the latency of `predict` alone, with a `DriftMonitor`, and with `unfamiliar`."""
    monitor = DriftMonitor(50)
    call_counter = itertools.count(1)

    def predict_with_monitor() -> None:
        monitor.add(classifier.predict(frame))
        if next(call_counter) % 200 == 0:
            monitor.check()

    functions: dict[str, Callable[[], object]] = {
        "predict": lambda: classifier.predict(frame),
        "with a DriftMonitor": predict_with_monitor,
        "with unfamiliar": lambda: classifier.predict(frame).unfamiliar,
        "one drift check": monitor.check,
    }
    print_latency_ratios("monitoring", measure_median_latencies(functions, round_count=4))


def measure_cpu_time(classifier: Classifier, frame: np.ndarray) -> None:
    """Print the CPU time per frame, unthrottled and at 5 frames per second."""

    def iter_throttled_frames() -> Iterator[np.ndarray]:
        for _ in range(30):
            time.sleep(0.2)
            yield frame

    start_time = time.process_time()
    for _ in range(100):
        classifier.predict(frame)
    unthrottled_ms = 1000 * (time.process_time() - start_time) / 100
    start_time = time.process_time()
    frame_count = sum(1 for _ in classifier.stream(iter_throttled_frames(), live=True))
    throttled_ms = 1000 * (time.process_time() - start_time) / frame_count
    print_latency_ratios("CPU time", {"unthrottled": unthrottled_ms, "at 5 fps": throttled_ms})


def measure_rtsp_stream(classifier: Classifier, frame: np.ndarray, work_directory: Path) -> None:
    """Print the latency with a slow consumer, and the time to recover from a server restart."""
    if not MEDIAMTX:
        print("Skipping rtsp: mediamtx is not on the PATH.")
        return
    with (
        RtspCamera(work_directory, frame[:720, :1280], frame_rate=20) as camera,
        classifier.stream(camera.url) as stream,
    ):
        latencies_ms = []
        for result in itertools.islice(stream, 30):
            send_time = camera.send_times[read_frame_number(result.frame)]
            latencies_ms.append(1000 * (time.monotonic() - send_time))
            time.sleep(0.23)
        latencies_ms = latencies_ms[5:]  # The first results are warm-up.
        print(
            f"latency at 20 fps with a slow consumer: {statistics.median(latencies_ms):.0f} ms "
            f"median, {max(latencies_ms):.0f} ms maximum"
        )
        recovery_seconds = []
        for outage_seconds in (0.5, 4, 5):
            camera.kill_server()
            time.sleep(outage_seconds)
            camera.start_server()
            restart_time = time.monotonic()
            next(
                result
                for result in stream
                if camera.send_times[read_frame_number(result.frame)] > restart_time
            )
            recovery_seconds.append(round(time.monotonic() - restart_time, 1))
        print(f"seconds from the server's restart to a result: {recovery_seconds}")


def measure_memory_growth(classifier: Classifier, frame_count: int) -> None:
    """Print the growth of resident memory from frame 2,000 on, with monitoring and smoothing."""
    image = np.random.default_rng(0).integers(0, 256, (120, 160, 3), np.uint8)
    monitor = DriftMonitor()
    smoother = Smoother()
    initial_bytes = 0
    for result in classifier.stream(itertools.repeat(image, frame_count), live=False):
        monitor.add(result)
        smoother.update(result)
        if result.index % 1000 == 999:
            _ = result.unfamiliar
            monitor.check()
            classifier.stats()
        if result.index == 2000:
            initial_bytes = psutil.Process().memory_info().rss
    growth_bytes = psutil.Process().memory_info().rss - initial_bytes
    print(f"{frame_count} frames: {growth_bytes / 1e6:+.1f} MB")


def main() -> None:
    """Run the requested parts, in the order of `PART_NAMES`."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("bundle", type=Path, help="An exported bundle.")
    parser.add_argument("--parts", nargs="+", choices=PART_NAMES, default=PART_NAMES)
    arguments = parser.parse_args()
    classifier = Classifier(arguments.bundle, color="bgr")
    print(classifier.backend, classifier.precision)
    with tempfile.TemporaryDirectory() as work_directory:
        video_path = write_full_hd_video(Path(work_directory, "clip.mp4"))
        frame = cv2.VideoCapture(str(video_path)).read()[1]
        if "file" in arguments.parts:
            measure_video_file(arguments.bundle, classifier, video_path)
            measure_plane_resizing_error(classifier, video_path)
        if "regions" in arguments.parts:
            measure_regions(arguments.bundle, classifier, frame)
        if "watching" in arguments.parts:
            measure_statistics_overhead(classifier, frame)
            measure_monitoring_overhead(classifier, frame)
        if "idle" in arguments.parts:
            measure_cpu_time(classifier, frame)
        if "rtsp" in arguments.parts:
            measure_rtsp_stream(classifier, frame, Path(work_directory))
        if "memory" in arguments.parts:
            measure_memory_growth(classifier, 200_000)


if __name__ == "__main__":
    main()
