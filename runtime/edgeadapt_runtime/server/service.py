"""Create the server's components from its configuration, and start and stop their threads."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from edgeadapt_runtime.errors import EdgeAdaptError
from edgeadapt_runtime.image.kernels import import_kernels
from edgeadapt_runtime.results import FrameResult
from edgeadapt_runtime.server.camera import Camera
from edgeadapt_runtime.server.camera_worker import CameraWorker
from edgeadapt_runtime.server.config import ServerConfig, describe_error
from edgeadapt_runtime.server.delivery.dispatcher import EventDispatcher
from edgeadapt_runtime.server.frame_saver import FrameSaver
from edgeadapt_runtime.server.metrics import ServerMetrics
from edgeadapt_runtime.server.shared_model import SharedModel
from edgeadapt_runtime.server.toml_schema import format_key
from edgeadapt_runtime.utils.hardware import release_free_memory
from edgeadapt_runtime.utils.logging import logger

_RELOAD_INTERVAL_SECONDS = 1.0
_QUEUE_SAVE_INTERVAL_SECONDS = 2.0
_TRIM_INTERVAL_SECONDS = 15.0
# Both are measured from the start of `stop`.
_THREAD_TIMEOUT_SECONDS = 0.7
_DELIVERY_TIMEOUT_SECONDS = 2.0


class Service:
    """Everything except HTTP. The constructor loads the models, and starts no thread.

    Attributes:
        cameras: The cameras by name.
        models: One model per distinct bundle path.
        savers: The frame savers of the cameras that have a workspace, by camera name.

    Raises:
        EdgeAdaptError: A bundle, a threshold or a workspace is invalid. The message names its key.
    """

    def __init__(self, config: ServerConfig) -> None:
        self.config = config
        self.dispatcher = EventDispatcher(config)
        self.cameras: dict[str, Camera] = {}
        self.models: dict[Path, SharedModel] = {}
        self.savers: dict[str, FrameSaver] = {}
        self.metrics = ServerMetrics(self.cameras, self.savers, self.dispatcher)
        self._workers: list[CameraWorker | FrameSaver] = []
        self._stop_requested = threading.Event()
        self._periodic_threads = [
            self._create_periodic_thread(self._reload_models, _RELOAD_INTERVAL_SECONDS),
            self._create_periodic_thread(self.dispatcher.save_queues, _QUEUE_SAVE_INTERVAL_SECONDS),
            self._create_periodic_thread(release_free_memory, _TRIM_INTERVAL_SECONDS),
        ]
        for name in config.cameras:
            self._add_camera(name)

    def start(self) -> None:
        """Start reading the cameras and delivering their events."""
        if any(camera.source for camera in self.config.cameras.values()):
            # The cameras already run in parallel, and OpenCV's pool busy-waits after each resize.
            import_kernels().disable_thread_pool()
        for model in self.models.values():
            self._publish_sensors(model)
        self.dispatcher.start()
        for thread in self._list_threads():
            thread.start()

    def stop(self) -> None:
        """Stop the cameras, then deliver or save their events, within about 2.5 seconds."""
        start_time = time.monotonic()
        self._stop_requested.set()
        for worker in self._workers:
            worker.request_stop()
        for thread in filter(threading.Thread.is_alive, self._list_threads()):
            thread.join(start_time + _THREAD_TIMEOUT_SECONDS - time.monotonic())
        self.dispatcher.close(start_time + _DELIVERY_TIMEOUT_SECONDS)

    def _add_camera(self, name: str) -> None:
        config = self.config.cameras[name]
        if config.bundle not in self.models:
            with _name_key_in_errors(name, "bundle"):
                image_rate = self._compute_image_rate(config.bundle)
                model = SharedModel(config.bundle, self.config.inference, image_rate)
            self.models[config.bundle] = model
        with _name_key_in_errors(name, "threshold"):
            model = self.models[config.bundle]
            camera = Camera(name, config, model, self.dispatcher.dispatch_event, self._handle_frame)
        self.cameras[name] = camera
        if config.source:
            self._workers.append(CameraWorker(camera, config.source))
        if config.workspace:
            with _name_key_in_errors(name, "workspace"):
                self.savers[name] = FrameSaver(name, config, config.workspace)
            self._workers.append(self.savers[name])

    def _compute_image_rate(self, bundle: Path) -> float | None:
        """Return the images per second that use `bundle`, or None if a camera has no source."""
        cameras = [camera for camera in self.config.cameras.values() if camera.bundle == bundle]
        if not all(camera.source for camera in cameras):
            return None
        return sum(camera.fps * len(camera.region_names) for camera in cameras)

    def _handle_frame(self, camera_name: str, frame: FrameResult, latency: float) -> None:
        self.metrics.latency.labels(camera_name).observe(latency)
        if saver := self.savers.get(camera_name):
            saver.submit_frame(frame)

    def _reload_models(self) -> None:
        for model in self.models.values():
            if not self._stop_requested.is_set() and model.reload_if_changed():
                self._publish_sensors(model)

    def _publish_sensors(self, model: SharedModel) -> None:
        for camera in self.cameras.values():
            if self.dispatcher.mqtt and camera.model is model:
                regions = camera.config.region_names
                self.dispatcher.mqtt.publish_sensors(camera.name, regions, model.classifier.labels)

    def _list_threads(self) -> list[threading.Thread]:
        return [worker.thread for worker in self._workers] + self._periodic_threads

    def _create_periodic_thread(
        self, function: Callable[[], None], interval: float
    ) -> threading.Thread:
        def run() -> None:
            while not self._stop_requested.wait(interval):
                try:
                    function()
                except Exception:
                    logger.exception("%s failed, and will run again.", function.__name__)

        return threading.Thread(target=run, name=f"edgeadapt {function.__name__}", daemon=True)


@contextlib.contextmanager
def _name_key_in_errors(camera_name: str, key: str) -> Iterator[None]:
    try:
        yield
    except (EdgeAdaptError, OSError) as error:
        name = format_key("cameras", camera_name, key)
        raise EdgeAdaptError(f"{name} is invalid: {describe_error(error)}") from error
