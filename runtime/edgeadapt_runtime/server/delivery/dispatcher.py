"""Pass each event to every configured destination."""

from __future__ import annotations

from collections.abc import Callable

from edgeadapt_runtime.server.config import ServerConfig
from edgeadapt_runtime.server.delivery.event_queue import EventQueue
from edgeadapt_runtime.server.delivery.mqtt import MqttPublisher
from edgeadapt_runtime.server.delivery.webhook import Webhook
from edgeadapt_runtime.server.event_record import EventRecord
from edgeadapt_runtime.utils.logging import logger

_MQTT_CLOSE_TIMEOUT_SECONDS = 0.3


class EventDispatcher:
    """Gives each destination its own queue, so that an outage of one does not delay the other.

    Attributes:
        mqtt: The broker's client, or None if there is no `[mqtt]` table.
        queues: One queue per destination.
    """

    def __init__(self, config: ServerConfig) -> None:
        self.mqtt = MqttPublisher(config.mqtt) if config.mqtt else None
        senders: dict[str, Callable[[EventRecord], None]] = {}
        if self.mqtt:
            senders["mqtt"] = self.mqtt.send_event
        if config.webhook:
            senders["webhook"] = Webhook(config.webhook).send_event
        self.queues = [
            EventQueue(name, send, config.queue.directory / f"{name}.json", config.queue.max_events)
            for name, send in senders.items()
        ]

    def start(self) -> None:
        """Connect, and send any events that the previous process saved."""
        if self.mqtt:
            self.mqtt.start()
        for queue in self.queues:
            queue.thread.start()

    def dispatch_event(self, event: EventRecord) -> None:
        """Log `event`, and queue it for every destination."""
        if self.mqtt:
            self.mqtt.publish_state(event)
        for queue in self.queues:
            queue.add_event(event)
        name = ", ".join(filter(None, (event["camera"], event["region"])))
        logger.info("%s: %s (%s)", name, event["label"], event["reason"] or f"{event['score']:.2f}")

    def save_queues(self) -> None:
        """Copy the undelivered events to disk."""
        for queue in self.queues:
            queue.save()

    def get_errors(self) -> dict[str, str | None]:
        """Return each destination's current error, or None, by its name."""
        errors = {queue.name: queue.error for queue in self.queues}
        if self.mqtt and self.mqtt.error:
            errors["mqtt"] = self.mqtt.error
        return errors

    def close(self, deadline: float) -> None:
        """Deliver until the `time.monotonic()` of `deadline`, and save the remaining events."""
        for queue in self.queues:
            queue.start_flush()
        for queue in self.queues:
            queue.close(deadline)
        if self.mqtt:
            self.mqtt.close(_MQTT_CLOSE_TIMEOUT_SECONDS)
