"""Measure `collect` and the labelling page.

errors: the balanced test error after `fit` on the frames that `collect` selects, against random.
rare:   how often a class that is 2% of the frames is selected.
hour:   the time and memory that an hour of 1080p video takes.
page:   the labelling page's load time and its latency per label, with 2,000 frames.
"""

import argparse
import contextlib
import itertools
import json
import random
import shutil
import subprocess
import tempfile
import time
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import torch

from accuracy import run_edgeadapt
from adaptation_tasks import AdaptationTask
from edgeadapt.active_learning.embeddings import EmbeddingModels, PoolEmbeddings
from edgeadapt.active_learning.selection import select_frames
from edgeadapt.config import DEFAULT_TEACHER, InputOptions
from edgeadapt.engine.inference import ModelOutputs
from edgeadapt_runtime.image.discovery import iter_images
from measurement import EDGEADAPT_EXECUTABLE, format_mean_and_standard_error, measure_command
from shared_data import CAMERA_MODELS, DATA_DIRECTORY, MODELS_DIRECTORY, write_image_folder

LABELING_BUDGET = 35
SOURCE_MODELS = {name: MODELS_DIRECTORY / model for name, model in CAMERA_MODELS.items() if model}
# This many images of a camera are embedded once. Each draw takes a fraction of them as its pool.
EMBEDDED_COUNT = 400
POOL_FRACTION = 0.75
# A rare class is 2% of the pool.
COMMON_IMAGES_PER_RARE_IMAGE = 49
FRAME_WIDTH = 1920
FRAME_HEIGHT = 1080
FRAME_RATE = 30
KEY_FRAME_INTERVAL = 60
VIDEO_SECONDS = 3600
PAGE_IMAGE_COUNT = 2000
KEY_PRESS_COUNT = 50


def embed_camera(camera: str) -> PoolEmbeddings:
    """Embed a sample of the camera's `train` images, as `collect --model` does."""
    paths = sorted(iter_images(DATA_DIRECTORY / "cameras" / camera / "train"))
    paths = random.Random(0).sample(paths, min(EMBEDDED_COUNT, len(paths)))
    with contextlib.ExitStack() as exit_stack, torch.no_grad():
        model = str(SOURCE_MODELS[camera])
        models = EmbeddingModels(
            model, None, None, InputOptions(), DEFAULT_TEACHER, None, exit_stack
        )
        if models.teacher_skip_reason:
            raise RuntimeError(f"The teacher is unavailable: {models.teacher_skip_reason}")
        return models.embed_images(sorted(paths), [])


def select_paths(embeddings: PoolEmbeddings, indices: list[int]) -> list[Path]:
    """Return the selection from a pool of `indices`, which it sees without their file names."""
    assert embeddings.teacher is not None and embeddings.model is not None
    assert embeddings.model.scores is not None
    pool = PoolEmbeddings(
        paths=[Path(f"{index:05}") for index in range(len(indices))],
        thumbnails=embeddings.thumbnails[indices],
        teacher=ModelOutputs(embeddings.teacher.features[indices]),
        model=ModelOutputs(
            embeddings.model.features[indices], scores=embeddings.model.scores[indices]
        ),
    )
    selected_indices, _ = select_frames(pool, 0, LABELING_BUDGET, torch.ones(len(indices)))
    return [embeddings.paths[indices[index]] for index in selected_indices]


def measure_test_error(support_paths: list[Path], camera: str, seed: int) -> float:
    """Fit on `support_paths`, labelled by their directories. Return the balanced error in %."""
    class_paths: dict[str, list[Path]] = {}
    for path in support_paths:
        class_paths.setdefault(path.parent.name, []).append(path)
    with tempfile.TemporaryDirectory() as work_directory:
        support_directory = write_image_folder(class_paths, Path(work_directory, "shots"))
        test_directory = DATA_DIRECTORY / "cameras" / camera / "test"
        task = AdaptationTask(SOURCE_MODELS[camera], support_directory, {}, test_directory)
        return 100 * (1 - run_edgeadapt(task, "auto", seed, Path(work_directory))["balanced"])


def compare_with_random_sampling(cameras: list[str], seeds: list[int]) -> None:
    """Print the test error with the selection of `collect`, and with a random one of its pool."""
    collect_errors = []
    random_errors = []
    for camera in cameras:
        embeddings = embed_camera(camera)
        image_count = len(embeddings.paths)
        for seed in seeds:
            rng = random.Random(f"{camera}{seed}")
            indices = rng.sample(range(image_count), round(POOL_FRACTION * image_count))
            random_paths = [embeddings.paths[index] for index in indices[:LABELING_BUDGET]]
            collect_errors.append(
                measure_test_error(select_paths(embeddings, indices), camera, seed)
            )
            random_errors.append(measure_test_error(random_paths, camera, seed))
            print(
                f"{camera} {seed}: collect {collect_errors[-1]:.1f}%, "
                f"random {random_errors[-1]:.1f}%",
                flush=True,
            )
    gains = np.subtract(random_errors, collect_errors).tolist()
    print(
        f"{sum(collect_errors) / sum(random_errors):.2f}x the errors, "
        f"{format_mean_and_standard_error(gains)} points fewer"
    )


def sample_imbalanced_indices(labels: list[str], rare_label: str, rng: random.Random) -> list[int]:
    """Return shuffled indices into `labels`, of which 2% have `rare_label`."""
    common_indices = [index for index, label in enumerate(labels) if label != rare_label]
    rare_indices = [index for index, label in enumerate(labels) if label == rare_label]
    rare_count = min(len(rare_indices), round(len(common_indices) / COMMON_IMAGES_PER_RARE_IMAGE))
    rare_indices = rng.sample(rare_indices, rare_count)
    common_count = min(len(common_indices), COMMON_IMAGES_PER_RARE_IMAGE * rare_count)
    indices = rng.sample(common_indices, common_count) + rare_indices
    rng.shuffle(indices)
    return indices


def measure_rare_class_recall(cameras: list[str], seeds: list[int]) -> None:
    """Select from each camera's images with each class in turn subsampled."""
    outcomes = []
    random_outcomes = []
    for camera in cameras:
        embeddings = embed_camera(camera)
        labels = [path.parent.name for path in embeddings.paths]
        for seed, rare_label in itertools.product(seeds, sorted(set(labels))):
            rng = random.Random(f"{camera}{rare_label}{seed}")
            indices = sample_imbalanced_indices(labels, rare_label, rng)
            selected_paths = select_paths(embeddings, indices)
            outcomes.append(rare_label in {path.parent.name for path in selected_paths})
            random_outcomes.append(rare_label in {labels[i] for i in indices[:LABELING_BUDGET]})
    print(
        f"the rare class was selected in {sum(outcomes)} of {len(outcomes)} trials, and in "
        f"{sum(random_outcomes)} at random"
    )


def encode_panning_clip(image_path: Path, frame_count: int) -> list[bytes]:
    """Return the H.264 packets of an image that moves right by one pixel per frame."""
    encoder = av.CodecContext.create("libx264", "w")
    encoder.width = FRAME_WIDTH
    encoder.height = FRAME_HEIGHT
    encoder.pix_fmt = "yuv420p"
    encoder.time_base = Fraction(1, FRAME_RATE)
    encoder.options = {
        "preset": "ultrafast",
        "tune": "zerolatency",
        "g": str(KEY_FRAME_INTERVAL),
        "qp": "30",
    }
    image = cv2.resize(np.asarray(cv2.imread(str(image_path))), (FRAME_WIDTH, FRAME_HEIGHT))
    frames = (
        av.VideoFrame.from_ndarray(np.roll(image, offset, 1), "bgr24")
        for offset in range(frame_count)
    )
    return [bytes(packet) for frame in frames for packet in encoder.encode(frame)]


def write_long_video(output_path: Path) -> None:
    """Write an hour of video without encoding each frame, and with no duplicate frames.

    Every 2 s has a new key frame, followed by the same inter-coded packets of a pan.
    """
    image_paths = list(iter_images(DATA_DIRECTORY / "pacs"))
    inter_frame_packets = encode_panning_clip(image_paths[0], KEY_FRAME_INTERVAL)[1:]
    key_frame_count = VIDEO_SECONDS * FRAME_RATE // KEY_FRAME_INTERVAL
    payloads = (
        payload
        for path in image_paths[:key_frame_count]
        for payload in (*encode_panning_clip(path, 1), *inter_frame_packets)
    )
    with av.open(str(output_path), "w") as container:
        stream = container.add_mux_stream(
            "h264", FRAME_RATE, width=FRAME_WIDTH, height=FRAME_HEIGHT
        )
        for index, payload in enumerate(payloads):
            packet = av.Packet(payload)
            packet.pts = index
            packet.dts = index
            packet.time_base = Fraction(1, FRAME_RATE)
            packet.stream = stream
            packet.is_keyframe = index % KEY_FRAME_INTERVAL == 0
            container.mux(packet)


def measure_long_video(work_directory: Path) -> None:
    """Print the speed and peak memory of the `collect` command on an hour of 1080p video."""
    video_path = work_directory / "hour.mp4"
    workspace = work_directory / "out"
    write_long_video(video_path)
    usage = measure_command(EDGEADAPT_EXECUTABLE, "collect", video_path, "--out", workspace)
    frame_count = len(list(workspace.glob("*/*")))
    print(
        f"an hour of 1080p: {VIDEO_SECONDS / usage.seconds:.0f}x real time, "
        f"{usage.peak_megabytes:.0f} MB, {frame_count} frames kept"
    )


def measure_labeling_page(workspace: Path) -> None:
    """Print the page's load time, and the time from a key press until the label is on disk."""
    from playwright.sync_api import sync_playwright

    pending_directory = workspace / "to-label"
    pending_directory.mkdir()
    class_directory = workspace / "shots" / "a"
    class_directory.mkdir(parents=True)
    for index, path in enumerate(list(iter_images(DATA_DIRECTORY / "pacs"))[:PAGE_IMAGE_COUNT]):
        shutil.copyfile(path, pending_directory / f"{index}{path.suffix}")
    command = [EDGEADAPT_EXECUTABLE, "label", str(workspace), "--json"]
    with contextlib.ExitStack() as exit_stack:
        server = exit_stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        exit_stack.callback(server.terminate)
        playwright = exit_stack.enter_context(sync_playwright())
        assert server.stdout is not None
        url = json.loads(server.stdout.readline())["url"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        for visit in ("first", "second"):
            start_time = time.perf_counter()
            page.goto(url, wait_until="commit")
            page.wait_for_function("() => document.querySelector('figure img')?.naturalWidth")
            seconds = time.perf_counter() - start_time
            print(f"{visit} visit to {PAGE_IMAGE_COUNT:,} frames: interactive in {seconds:.2f} s")
            time.sleep(5)
        start_time = time.perf_counter()
        for count in range(1, KEY_PRESS_COUNT + 1):
            page.evaluate("() => document.querySelector('.selected img').decode()")
            page.keyboard.press("1")
            page.wait_for_function(f"() => document.querySelector('.count').innerText == {count}")
        label_count = len(list(class_directory.iterdir()))
        latency_ms = 1000 * (time.perf_counter() - start_time) / KEY_PRESS_COUNT
        print(f"{label_count} labels, each on disk in {latency_ms:.0f} ms")


def main() -> None:
    """Run the requested part."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=("errors", "rare", "hour", "page"))
    parser.add_argument("--tasks", nargs="+", choices=SOURCE_MODELS, default=[*SOURCE_MODELS])
    parser.add_argument("--draws", nargs="+", type=int, default=[0], help="Random seeds.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work_directory:
        match arguments.part:
            case "errors":
                compare_with_random_sampling(arguments.tasks, arguments.draws)
            case "rare":
                measure_rare_class_recall(arguments.tasks, arguments.draws)
            case "hour":
                measure_long_video(Path(work_directory))
            case "page":
                measure_labeling_page(Path(work_directory))


if __name__ == "__main__":
    main()
