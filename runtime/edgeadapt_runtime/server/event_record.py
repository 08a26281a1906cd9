"""The JSON object of an event, as MQTT, the webhook and `GET /cameras` deliver it."""

import uuid
from typing import Any

from edgeadapt_runtime.streams.events import Event

EventRecord = dict[str, Any]


def create_event_record(camera_name: str, event: Event, unavailable_reason: str) -> EventRecord:
    """Return the record of `event`, with a new id that every redelivery keeps."""
    return {
        "id": str(uuid.uuid4()),
        "camera": camera_name,
        "region": event.region,
        "label": event.label,
        "previous": event.previous,
        "score": event.score,
        "time": event.time,
        "available": event.available,
        "reason": None if event.available else unavailable_reason,
    }
