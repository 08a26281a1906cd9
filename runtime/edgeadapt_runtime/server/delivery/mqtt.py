"""The connection to the MQTT broker: events, retained state, discovery and the last will."""

from __future__ import annotations

import contextlib
import json
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.enums import CallbackAPIVersion

from edgeadapt_runtime.server.config import MqttConfig
from edgeadapt_runtime.server.delivery.event_queue import DeliveryError, describe_connection_error
from edgeadapt_runtime.server.delivery.topics import OFFLINE, ONLINE, Topics
from edgeadapt_runtime.server.event_record import EventRecord, create_event_record
from edgeadapt_runtime.streams.events import UNAVAILABLE, Event
from edgeadapt_runtime.streams.tls import create_tls_context
from edgeadapt_runtime.utils.logging import logger

_DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}
_KEEPALIVE_SECONDS = 15
_MAX_RECONNECT_SECONDS = 2
_CONNECT_TIMEOUT_SECONDS = 1.0
# Longer than the two keep-alive intervals after which a dead connection is closed.
_ACKNOWLEDGMENT_TIMEOUT_SECONDS = 3 * _KEEPALIVE_SECONDS


class MqttPublisher:
    """Publishes to a broker, and reconnects indefinitely. It is thread-safe.

    Events have QoS 1. Retained messages have QoS 0, and are all sent again on each connection: with
    QoS 1, the retransmission of an old one could overwrite a newer one.

    Attributes:
        error: Why there is no connection, or None if there is one.
    """

    def __init__(self, config: MqttConfig) -> None:
        self.error: str | None = "Not connected yet."
        self._config = config
        self._topics = Topics(config)
        self._retained_payloads: dict[str, str] = {}
        self._lock = threading.Lock()
        self._connected = threading.Event()
        self._was_refused = False
        client = Client(CallbackAPIVersion.VERSION2, client_id=self._topics.node_id)
        if config.url.username:
            password = config.url.password and unquote(config.url.password)
            client.username_pw_set(unquote(config.url.username), password)
        if config.url.scheme == "mqtts":
            client.tls_set_context(create_tls_context(config.ca_file))
        client.will_set(self._topics.status, OFFLINE, qos=1, retain=True)
        client.reconnect_delay_set(1, _MAX_RECONNECT_SECONDS)
        client.on_connect = self._handle_connection
        client.on_connect_fail = self._handle_connection_failure
        client.on_disconnect = self._handle_disconnection
        client.on_message = self._remove_obsolete_sensor
        self._client = client

    def start(self) -> None:
        """Connect in the background. Call `publish_sensors` for every camera first."""
        url = self._config.url
        port = url.port or _DEFAULT_PORTS[url.scheme]
        self._client.connect_async(str(url.hostname), port, _KEEPALIVE_SECONDS)
        self._client.loop_start()

    def close(self, timeout: float) -> None:
        """Publish the offline status, and wait up to `timeout` seconds for its acknowledgment."""
        self._client.on_disconnect = None
        self._client.on_connect = None
        # Without an acknowledgment, the broker publishes the last will when the process exits.
        # Without a connection, `disconnect` ends the connection attempts.
        if not self._connected.is_set() or self._publish_acknowledged(
            self._topics.status, OFFLINE, timeout, retain=True
        ):
            self._client.disconnect()

    def publish_sensors(
        self, camera: str, regions: Sequence[str | None], labels: Sequence[str]
    ) -> None:
        """Define a camera's Home Assistant sensors. A region without an event is unavailable."""
        for region in regions:
            state_topic = self._topics.format_state_topic(camera, region)
            if self._config.discovery:
                topic, payload = self._topics.create_discovery_message(camera, region, labels)
                self._publish_retained(topic, payload)
            with self._lock:
                # This replaces the state that an earlier process left on the broker.
                self._retained_payloads.setdefault(
                    state_topic, _format_initial_state(camera, region)
                )

    def publish_state(self, event: EventRecord) -> None:
        """Make `event` the retained state of its region. This does not block."""
        topic = self._topics.format_state_topic(event["camera"], event["region"])
        self._publish_retained(topic, json.dumps(event))

    def send_event(self, event: EventRecord) -> None:
        """Publish `event`, and raise `DeliveryError` unless the broker acknowledges it."""
        if not self._connected.wait(_CONNECT_TIMEOUT_SECONDS):
            raise DeliveryError("There is no connection to the broker.")
        topic = self._topics.format_event_topic(event["camera"])
        if not self._publish_acknowledged(
            topic, json.dumps(event), _ACKNOWLEDGMENT_TIMEOUT_SECONDS
        ):
            raise DeliveryError("The broker did not acknowledge an event.")

    def _publish_acknowledged(
        self, topic: str, payload: str, timeout: float, retain: bool = False
    ) -> bool:
        message = self._client.publish(topic, payload, qos=1, retain=retain)
        with contextlib.suppress(RuntimeError, ValueError):  # The connection has just closed.
            message.wait_for_publish(timeout)
            return message.is_published()
        return False

    def _publish_retained(self, topic: str, payload: str) -> None:
        with self._lock:
            self._retained_payloads[topic] = payload
            if self._connected.is_set():
                self._client.publish(topic, payload, retain=True)

    def _handle_connection(
        self, client: Client, user_data: Any, flags: Any, reason: Any, properties: Any
    ) -> None:
        self._was_refused = reason.is_failure
        if reason.is_failure:
            self._report_error(f"The MQTT broker refused the connection: {reason}.")
            return
        logger.info("Connected to the MQTT broker.")
        with self._lock:
            for topic, payload in self._retained_payloads.items():
                client.publish(topic, payload, retain=True)
            client.publish(self._topics.status, ONLINE, retain=True)
            self.error = None
            self._connected.set()
        client.subscribe(self._topics.discovery_filter)

    def _handle_connection_failure(self, client: Client, user_data: Any) -> None:
        # Paho calls this while it handles the exception, but does not pass it.
        cause = describe_connection_error(sys.exc_info()[1])
        self._report_error(f"Cannot connect to the MQTT broker: {cause}.")

    def _handle_disconnection(self, *arguments: Any) -> None:
        if self._connected.is_set():
            self._connected.clear()
            self._report_error("The connection to the MQTT broker was lost.")
        elif not self._was_refused:
            self._report_error(
                "The MQTT broker closed the connection without a response. Check the port of "
                "mqtt.url, and use the scheme mqtts if that port has TLS."
            )

    def _report_error(self, message: str) -> None:
        if message != self.error:
            logger.warning("%s", message)
        self.error = message

    def _remove_obsolete_sensor(self, client: Client, user_data: Any, message: MQTTMessage) -> None:
        """Delete the sensor of a camera or region that the configuration no longer has."""
        if message.payload and message.topic not in self._retained_payloads:
            client.publish(message.topic, "", retain=True)


def _format_initial_state(camera: str, region: str | None) -> str:
    event = Event(region, UNAVAILABLE, previous=None, index=0, time=time.time(), available=False)
    return json.dumps(create_event_record(camera, event, "starting"))
