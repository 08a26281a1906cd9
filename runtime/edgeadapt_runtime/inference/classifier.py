"""`Classifier`, the inference API that applications use."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from edgeadapt_runtime.bundle.schema import (
    DEFAULT_BUNDLE,
    MANIFEST_FILE,
    create_damaged_bundle_error,
)
from edgeadapt_runtime.errors import (
    EdgeAdaptError,
    ImageError,
    InvalidOptionError,
    check_choice,
)
from edgeadapt_runtime.image.boxes import clip_boxes
from edgeadapt_runtime.image.color import is_single_frame_array, load_pixels
from edgeadapt_runtime.image.preprocessing import Frame, Preprocessing
from edgeadapt_runtime.image.regions import Regions, resolve_regions
from edgeadapt_runtime.inference.call_tracker import CallTracker
from edgeadapt_runtime.inference.frame_inference import (
    get_expected_frame_size,
    infer_frames,
    preprocess_frame,
)
from edgeadapt_runtime.inference.loaded_model import LoadedModel
from edgeadapt_runtime.inference.model_loader import ModelLoader, read_checksums
from edgeadapt_runtime.results import Result
from edgeadapt_runtime.utils.fork import ForkSafeLock
from edgeadapt_runtime.utils.hardware import release_free_memory
from edgeadapt_runtime.utils.imports import import_opencv
from edgeadapt_runtime.utils.latency import LatencyPercentiles, LatencyRecorder
from edgeadapt_runtime.utils.types import COLOR_FORMATS, Uint8Array

if TYPE_CHECKING:
    from edgeadapt_runtime.streams.reader import StreamStatus
    from edgeadapt_runtime.streams.result_stream import ResultStream
    from edgeadapt_runtime.streams.sources import Source
    from edgeadapt_runtime.streams.video_image import VideoImage


@dataclass(frozen=True)
class ClassifierStats:
    """The counters that `Classifier.stats` returns.

    Attributes:
        pictures: The number of images classified. Each region or box counts as one.
        reloads: The number of `reload` calls that replaced the model.
        failed_reloads: The number of `reload` calls that raised.
        latency_ms: The `p50`, `p95` and `p99` latency of the last 1,000 prediction calls, in
            milliseconds. None before the first call.
    """

    pictures: int
    reloads: int
    failed_reloads: int
    latency_ms: LatencyPercentiles | None


class Classifier:
    """Classifies images and video frames with a bundle.

    The constructor verifies the bundle's checksum, selects a backend and runs the self-check.
    An instance is thread-safe, and it is a context manager that calls `close` on exit. With a
    CPU backend, it also works in the child of `os.fork()`.

    Args:
        bundle: A bundle directory, or its `model.onnx` alone.
        color: The color format of the arrays that will be passed: "bgr" (OpenCV), "rgb", "bgra",
            "rgba", "gray" or "nv12" (BT.601). A fourth channel is ignored. Arrays require it;
            files, encoded bytes, Pillow images, videos and cameras do not.
        backend: "cpu", "openvino", "gpu" or "tensorrt", which is used or raises an error; or "auto"
            for the fastest backend that passes the self-check on this machine. The first start
            with "auto" times each backend and caches the timings.
        precision: "fp32", "fp16" or "int8"; or "auto" for the fastest variant in the bundle.
        threads: The number of CPU threads for inference. The default is `$EDGEADAPT_THREADS`, or
            else one per physical core.
        allow_build: Whether loading may build a TensorRT engine, which can take minutes.

    Attributes:
        color: The `color` argument.

    Raises:
        BundleError: The bundle is missing, damaged or of a newer format, or it has no variant of
            the requested precision.
        BackendError: No requested backend can run the model on this machine.
        EdgeAdaptError: An argument is invalid.

    Example:
        ```python
        with Classifier("deploy", color="bgr") as classifier:
            result = classifier.predict(cv2.imread("frame.jpg"))
            print(result.label, result.score)
        ```
    """

    def __init__(
        self,
        bundle: str | os.PathLike[str] = DEFAULT_BUNDLE,
        *,
        color: str | None = None,
        backend: str = "auto",
        precision: str = "auto",
        threads: int | None = None,
        allow_build: bool = True,
    ) -> None:
        if color is not None:
            check_choice("color", color, COLOR_FORMATS)
        if threads is not None and threads < 1:
            raise InvalidOptionError("threads", threads, "must be at least 1")
        self.color = color
        self._loader = ModelLoader(backend, precision, threads, allow_build)
        self._latency_recorder = LatencyRecorder()
        self._reload_lock = ForkSafeLock()
        self._reload_count = 0
        self._failed_reload_count = 0
        self._call_tracker = CallTracker()
        # Import OpenCV concurrently, while the engine loads in native code.
        import_thread = threading.Thread(target=_preload_opencv)
        import_thread.start()
        self._activate_model(self._loader.load_model(bundle), Path(bundle))
        import_thread.join()

    def __enter__(self) -> Classifier:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    @property
    def labels(self) -> list[str]:
        """The class names, in the order of `Result.scores`."""
        return list(self._model.metadata.labels)

    @property
    def preprocessing(self) -> Preprocessing:
        """The model's input `height` and `width`, and how frames are cropped and resized to it."""
        return self._model.metadata.preprocessing

    @property
    def backend(self) -> str:
        """The backend in use: "cpu", "openvino", "gpu" or "tensorrt"."""
        return self._model.candidate.backend.name

    @property
    def precision(self) -> str:
        """The precision in use: "fp32", "fp16" or "int8"."""
        return self._model.candidate.precision

    def close(self) -> None:
        """Wait for the calls that other threads are running, and release the model's memory.

        Later predictions and reloads raise `EdgeAdaptError`. Closing again has no effect.
        """
        # The model is read when the last call has returned, because that may be a reload.
        self._call_tracker.close(lambda: self._model.engine.close())

    def predict(self, frame: Frame) -> Result:
        """Classify one image.

        Args:
            frame: A path, encoded bytes, a Pillow image, or a uint8 array in the `color` format.
                An array has the shape (height, width, 3) or (height, width, 4); (height, width)
                for "gray"; or (height * 3 / 2, width) for "nv12". It is resized to the model's
                input size.

        Returns:
            The predicted label, with the probability of every class.

        Raises:
            ImageError: The frame cannot be decoded, has an invalid dtype or shape, or is an array
                while `color` is None; or the bundle's crop was set on another aspect ratio.
        """
        return self._run_inference(lambda model: infer_frames(model, [frame], self.color, None))[0]

    def predict_batch(self, frames: Iterable[Frame]) -> list[Result]:
        """Classify several images in batches. No image affects the result of another.

        Args:
            frames: Any iterable of the inputs that `predict` accepts, which may differ in size and
                type, or a uint8 array of shape (N, height, width, channels). An iterator may reuse
                its buffer.

        Returns:
            One result per image, in order.

        Raises:
            ImageError: An image is invalid, as for `predict`, or `frames` is a single image.
        """
        if is_single_frame_array(frames) or isinstance(frames, str | bytes | os.PathLike):
            raise ImageError("predict_batch takes a list of frames. For one frame, use predict.")
        return self._run_inference(
            lambda model: model.infer_in_batches(
                preprocess_frame(model.metadata.preprocessing, frame, self.color)
                for frame in frames
            )
        )

    def predict_regions(self, frame: Frame, regions: Regions) -> dict[str, Result]:
        """Classify each named region of one frame, in batches.

        Args:
            frame: Any input that `predict` accepts, with the aspect ratio that `regions` specifies.
            regions: The regions. They replace the crop that the bundle was fitted with, if any.

        Returns:
            The results by region name, in the order of `regions.boxes`.

        Raises:
            ImageError: The frame is invalid, or its aspect ratio differs from that of `regions`.
        """
        (results,) = self._predict_frames([frame], self.color, resolve_regions(regions))
        return {str(name): result for name, result in results.items()}

    def predict_boxes(self, frame: Frame, boxes: Any, *, layout: str | None = None) -> list[Result]:
        """Classify the bounding boxes that an object detector found in one frame.

        Args:
            frame: Any input that `predict` accepts.
            boxes: Ultralytics' `Results`, `Boxes` or `OBB` for this frame; supervision's
                `Detections`; or four pixel coordinates per box, such as an array or a tensor of
                shape (N, 4). They are extended by the bundle's `box_margin`, rounded and clipped to
                the frame, and they replace the bundle's crop, if any.
            layout: The meaning of plain coordinates, named as in torchvision: "xyxy" (left, top,
                right, bottom), "xywh" (left, top, width, height) or "cxcywh" (center x, center y,
                width, height). Ultralytics' `xywh` array is "cxcywh". A result object needs none.

        Returns:
            One result per box, in order. A box that contains no pixel of the frame gets a result
            with `error` set and an empty `label`.

        Raises:
            ImageError: The frame is invalid; or `boxes` is malformed, normalized, detected in a
                frame of another size, or plain coordinates without `layout`.
        """

        def infer(model: LoadedModel) -> list[Result]:
            decoding = model.metadata.preprocessing.decoding
            pixels, channel_order = load_pixels(frame, self.color, decoding)
            margin = model.metadata.preprocessing.box_margin
            clipped_boxes = clip_boxes(boxes, layout, pixels.shape[0], pixels.shape[1], margin)
            return model.infer_boxes(pixels, channel_order, clipped_boxes)

        return self._run_inference(infer)

    def stream(
        self,
        source: Source,
        *,
        regions: Regions | str | os.PathLike[str] | None = None,
        fps: float | None = None,
        realtime: bool = False,
        live: bool | None = None,
        every_frame: bool = False,
        backlog: int = 64,
        timeout: float = 5.0,
        wait_for_source: bool = False,
        on_status: Callable[[StreamStatus], object] | None = None,
        ca_file: str | os.PathLike[str] | None = None,
    ) -> ResultStream:
        """Classify the frames of a video file, a camera, a network stream or an iterable.

        A file or an iterable yields every frame. A live source yields its newest frame and drops
        older ones, so results do not lag. A camera or a live URL that disconnects is retried
        indefinitely, with a delay that doubles from 0.25 s to 2 s.

        Args:
            source: The path of a video file; a camera as `0`, "camera:0" or "/dev/video0", with
                an optional size as in "camera:0@1920x1080"; "gstreamer:" and a pipeline; a URL with
                the scheme rtsp(s), rtmp(s), http(s), udp or tcp, which is polled if it serves one
                image; or an iterable of the inputs that `predict` accepts.
            regions: Regions to classify in each frame, or the path of a regions file. By default
                the whole frame is classified.
            fps: The maximum mean number of results per second of video. Only the frames that this
                rate needs are decoded. By default there is no limit.
            realtime: Play a video file once at its own speed, as a live source.
            live: Whether to treat a file or an iterable as live, so that a background thread reads
                it without waiting for the consumer. Cameras and URLs without a duration are always
                live.
            every_frame: Queue the frames of a live source instead of dropping them.
            backlog: The capacity of that queue. If it overflows, iteration yields the queued
                frames and then raises `StreamOverflow`.
            timeout: The number of seconds without a frame after which the source has stalled. A
                URL is then reopened.
            wait_for_source: Retry the first connection to a camera or URL instead of raising.
            on_status: Called on the iterating thread with a status whose `state` is "stalled",
                "disconnected" or "resumed", and whose `message` describes it. Raise an exception
                in it to stop iterating. Each status is also logged as a warning on the `edgeadapt`
                logger.
            ca_file: A PEM file to trust for an https, rtsps or rtmps URL, instead of the system's
                certificates: a camera's self-signed certificate, or that of its authority.

        Returns:
            An iterator of `FrameResult`. It has `stats()` and `close()`, and is a context manager.

        Raises:
            StreamError: The source cannot be opened. Iteration also raises it if a live source
                never gives a frame, and after the last frame of a truncated file, or of one whose
                corrupt frames were skipped.
            EdgeAdaptError: `regions`, `fps`, `backlog`, `timeout` or `ca_file` is invalid.

        Example:
            ```python
            with classifier.stream("rtsp://camera/live") as stream:
                for frame in stream:
                    print(frame.index, frame.label, frame.score)
            ```
        """
        from edgeadapt_runtime.streams.reader import StreamOptions
        from edgeadapt_runtime.streams.result_stream import ResultStream

        resolved_regions = resolve_regions(regions)
        options = StreamOptions(
            preferred_frame_size=get_expected_frame_size(self.preprocessing, resolved_regions),
            fps=fps,
            realtime=realtime,
            live=live,
            every_frame=every_frame,
            backlog=backlog,
            timeout=timeout,
            wait_for_source=wait_for_source,
            on_status=on_status,
            ca_file=ca_file,
        )
        return ResultStream(
            source,
            lambda frames, color: self._predict_frames(
                frames, color or self.color, resolved_regions
            ),
            options,
        )

    def reload(
        self, bundle: str | os.PathLike[str] | None = None, *, allow_new_labels: bool = False
    ) -> bool:
        """Replace the model without interrupting predictions.

        Other threads keep using the old model while the new one is verified, loaded and
        self-checked, so both are in memory during that time. If this raises, the old model remains
        in use. The call is fast when nothing has changed, so it can run on a timer.

        Args:
            bundle: The bundle to load. By default the current path is read again, which picks up a
                bundle that was copied over it or a symbolic link that was changed.
            allow_new_labels: Accept a model with different labels, or with a different label
                order. Then interpret `Result.scores` with `Result.labels`.

        Returns:
            True if the model was replaced, and False if the bundle's content is unchanged.

        Raises:
            BundleError: The bundle is missing, damaged or partially copied, or its labels differ
                and `allow_new_labels` is False.
            BackendError: No requested backend can run the new model.
        """
        with self._call_tracker.track_call(), self._reload_lock:
            old_model = self._model
            path = self._bundle_path if bundle is None else Path(bundle)
            try:
                if bundle is None and self._had_manifest and not (path / MANIFEST_FILE).exists():
                    raise create_damaged_bundle_error(path / MANIFEST_FILE, "is missing")
                if read_checksums(path) == old_model.checksums:
                    self._activate_model(old_model, path)
                    return False
                required_labels = None if allow_new_labels else old_model.metadata.labels
                new_model = self._loader.load_replacement(path, required_labels)
            except (EdgeAdaptError, OSError):
                self._failed_reload_count += 1
                raise
            # The old engine is not closed: it is freed when the last call that uses it returns.
            self._activate_model(new_model, path)
            self._reload_count += 1
        del old_model
        release_free_memory()
        return True

    def stats(self) -> ClassifierStats:
        """Return the counters since construction, and the recent latency.

        Returns:
            A snapshot with `pictures`, `reloads`, `failed_reloads` and `latency_ms`.
        """
        return ClassifierStats(
            pictures=self._latency_recorder.count,
            reloads=self._reload_count,
            failed_reloads=self._failed_reload_count,
            latency_ms=self._latency_recorder.get_percentiles(),
        )

    def preprocess(self, frame: Frame) -> Uint8Array:
        """Decode, crop and resize an image, as `predict` does before inference.

        Args:
            frame: Any input that `predict` accepts.

        Returns:
            The model's input: uint8 RGB, shape (preprocessing.height, preprocessing.width, 3).

        Raises:
            ImageError: The frame is invalid, as for `predict`.
        """
        return preprocess_frame(self.preprocessing, frame, self.color)

    def predict_preprocessed(self, images: Uint8Array) -> list[Result]:
        """Classify images that `preprocess` returned, for example on other threads.

        Args:
            images: uint8 RGB, shape (N, preprocessing.height, preprocessing.width, 3).

        Returns:
            One result per image, in order.

        Raises:
            ImageError: `images` has another dtype or shape.
        """

        def infer(model: LoadedModel) -> list[Result]:
            if images.dtype != np.uint8 or images.shape[1:] != model.image_shape:
                raise ImageError(
                    f"images must be a stack of uint8 images of shape {model.image_shape}, "
                    f"got {images.dtype} of shape {images.shape}."
                )
            return model.infer(images)

        return self._run_inference(infer)

    def _predict_frames(
        self, frames: Sequence[Frame | VideoImage], color: str | None, regions: Regions | None
    ) -> list[dict[str | None, Result]]:
        """Return each frame's results by region name, or its only result under the key None."""
        names = [None] if regions is None else list(regions.boxes)
        results = iter(
            self._run_inference(lambda model: infer_frames(model, frames, color, regions))
        )
        return [{name: next(results) for name in names} for _ in frames]

    def _run_inference(self, infer: Callable[[LoadedModel], list[Result]]) -> list[Result]:
        """Call `infer` with the current model and record its latency."""
        start_time = time.perf_counter()
        with self._call_tracker.track_call():
            results = infer(self._model)
        self._latency_recorder.record(time.perf_counter() - start_time, len(results))
        return results

    def _activate_model(self, model: LoadedModel, path: Path) -> None:
        self._model = model
        # Symbolic links are not resolved, so that changing a link's target is an update.
        self._bundle_path = path.absolute()
        self._had_manifest = (path / MANIFEST_FILE).is_file()


def _preload_opencv() -> None:
    # If OpenCV is missing, the first prediction raises the error again.
    with contextlib.suppress(EdgeAdaptError):
        import_opencv()
