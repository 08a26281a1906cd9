"""The Prometheus metrics. Most are read from the server's state at each scrape."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    Metric,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.registry import Collector

from edgeadapt_runtime.server.camera import Camera
from edgeadapt_runtime.server.delivery.dispatcher import EventDispatcher
from edgeadapt_runtime.server.frame_saver import FrameSaver

_LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5)
# Each name follows "edgeadapt_". A name that ends in "_total" is a counter, and any other a gauge.
_DESCRIPTIONS = {
    "camera_up": "Whether the camera's frames are being classified.",
    "frames_total": "Frames classified.",
    "dropped_frames_total": "Frames that were corrupt, or replaced before they were classified.",
    "reconnections_total": "Times that the source disconnected.",
    "predictions_total": "Results, by predicted label.",
    "label": "1 for the confirmed label of each region.",
    "available": "Whether the region has a confirmed label, and is not covered or disconnected.",
    "events_total": "Label changes.",
    "drift_score": "Drift of the last 200 results. Above 1 means drifted.",
    "bundle_reloads_total": "Times that the camera's model was replaced.",
    "bundle_current": "Whether the bundle on disk is the one in use.",
    "batches_total": "Batches that the camera's model ran, for all of its cameras.",
    "saved_images_total": "Images saved to the workspace.",
    "saving_blocked": "Whether the quota or a disk error prevented the latest save.",
    "destination_up": "Whether the destination accepts events.",
    "pending_events": "Events that the destination has not acknowledged.",
    "delivered_events_total": "Events that the destination acknowledged.",
    "discarded_events_total": "Events discarded because the queue was full.",
}
# A metric's name, its value and its labels.
_Sample = tuple[str, float, dict[str, str]]


class ServerMetrics(Collector):
    """The metrics of one server.

    Attributes:
        latency: The histogram of frame latencies, by camera name.
        responses: The counter of responses to prediction requests, by camera name and status.
    """

    def __init__(
        self,
        cameras: Mapping[str, Camera],
        savers: Mapping[str, FrameSaver],
        dispatcher: EventDispatcher,
    ) -> None:
        disable_created_metrics()
        self._cameras = cameras
        self._savers = savers
        self._dispatcher = dispatcher
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self.latency = Histogram(
            "edgeadapt_frame_latency_seconds",
            "Time from the arrival of a frame to its results.",
            ["camera"],
            registry=self._registry,
            buckets=_LATENCY_BUCKETS,
        )
        self.responses = Counter(
            "edgeadapt_http_responses_total",
            "Responses to prediction requests.",
            ["camera", "status"],
            registry=self._registry,
        )

    def render_text(self) -> bytes:
        """Return every metric in Prometheus's text format."""
        return generate_latest(self._registry)

    def collect(self) -> Iterable[Metric]:
        """Return the metrics of `_DESCRIPTIONS` that have a sample."""
        metrics = {
            name: Metric(
                f"edgeadapt_{name.removesuffix('_total')}",
                description,
                "counter" if name.endswith("_total") else "gauge",
            )
            for name, description in _DESCRIPTIONS.items()
        }
        for name, value, labels in self._iter_samples():
            # A region's name can contain a surrogate, which UTF-8 cannot encode.
            labels = {key: text.encode(errors="replace").decode() for key, text in labels.items()}
            metrics[name].add_sample(f"edgeadapt_{name}", labels, float(value))
        return [metric for metric in metrics.values() if metric.samples]

    def _iter_samples(self) -> Iterator[_Sample]:
        for camera in self._cameras.values():
            yield from _iter_camera_samples(camera)
        for name, saver in self._savers.items():
            yield "saved_images_total", saver.saved_count, {"camera": name}
            yield "saving_blocked", saver.error is not None, {"camera": name}
        errors = self._dispatcher.get_errors()
        for queue in self._dispatcher.queues:
            labels = {"destination": queue.name}
            yield "destination_up", errors[queue.name] is None, labels
            yield "pending_events", queue.pending_count, labels
            yield "delivered_events_total", queue.delivered_count, labels
            yield "discarded_events_total", queue.discarded_count, labels


def _iter_camera_samples(camera: Camera) -> Iterator[_Sample]:
    snapshot = camera.get_snapshot()
    counters = snapshot.counters
    model = camera.model
    labels = {"camera": camera.name}
    yield "camera_up", snapshot.state == "streaming", labels
    yield "frames_total", counters.frames, labels
    yield "dropped_frames_total", counters.dropped, labels
    yield "reconnections_total", counters.reconnections, labels
    yield "events_total", counters.events, labels
    yield "bundle_reloads_total", model.reload_count, labels
    yield "bundle_current", model.reload_error is None, labels
    yield "batches_total", model.batch_count, labels
    for label in dict.fromkeys([*model.classifier.labels, *counters.predictions]):
        yield "predictions_total", counters.predictions[label], labels | {"label": label}
    for region in camera.config.region_names:
        event = snapshot.events.get(region)
        region_labels = labels | ({"region": region} if region else {})
        yield "available", bool(event and event["available"]), region_labels
        if event and event["available"]:
            yield "label", 1, region_labels | {"label": event["label"]}
    if drift := camera.check_drift():
        yield "drift_score", drift.score, labels
