"""The read-only status page: each camera's latest frame, regions and labels."""

from __future__ import annotations

import time
from typing import Any

import flask

from edgeadapt_runtime.image.color import convert_to_rgb, load_pixels
from edgeadapt_runtime.image.decoding import DEFAULT_DECODING
from edgeadapt_runtime.image.jpeg import encode_jpeg
from edgeadapt_runtime.results import FrameResult
from edgeadapt_runtime.server.camera import Camera
from edgeadapt_runtime.server.service import Service

_PREVIEW_MAX_SIDE = 960
_PREVIEW_QUALITY = 80
# The number of `.color-N` classes in the style sheet.
_COLOR_COUNT = 6


def render_status_page(service: Service) -> str:
    """Return the page's HTML."""
    errors = service.dispatcher.get_errors()
    page = flask.render_template(
        "status.html",
        cameras=[_describe_camera(camera, service) for camera in service.cameras.values()],
        destinations=[
            {"name": queue.name, "pending_count": queue.pending_count, "error": errors[queue.name]}
            for queue in service.dispatcher.queues
        ],
    )
    return page.encode(errors="replace").decode()  # A name can contain a surrogate.


def encode_preview(frame: FrameResult) -> bytes:
    """Return the frame as a reduced JPEG. An uploaded image is never served as it was sent."""
    pixels = convert_to_rgb(*load_pixels(frame.frame, "bgr", DEFAULT_DECODING, _PREVIEW_MAX_SIDE))
    return encode_jpeg(pixels, _PREVIEW_QUALITY, max_side=_PREVIEW_MAX_SIDE)


def _describe_camera(camera: Camera, service: Service) -> dict[str, Any]:
    snapshot = camera.get_snapshot()
    frame = snapshot.frame
    regions = camera.config.regions
    label_indices = {label: index for index, label in enumerate(camera.model.classifier.labels)}
    rows = []
    for name in camera.config.region_names:
        event = snapshot.events.get(name)
        index = label_indices.get(event["label"]) if event and event["available"] else None
        rows.append(
            {
                "name": name,
                "event": event,
                "result": frame.results[name] if frame else None,
                "box": regions.boxes[name] if regions and name else None,
                "color": "none" if index is None else index % _COLOR_COUNT,
            }
        )
    drift = camera.check_drift()
    saver = service.savers.get(camera.name)
    warnings = [
        snapshot.message,
        drift and drift.drifted and f"Drift: {drift.cause}, with a score of {drift.score:.1f}.",
        camera.model.reload_error,
        saver and saver.error,
    ]
    return {
        "name": camera.name,
        "state": snapshot.state,
        "frame_count": snapshot.counters.frames,
        "frame_age": max(time.time() - frame.time, 0) if frame else None,
        "regions": regions,
        "rows": rows,
        "warnings": list(filter(None, warnings)),
    }
