"""The MQTT topics, and the discovery messages that describe them to Home Assistant."""

from __future__ import annotations

import hashlib
import json
import re
import socket
from collections.abc import Sequence
from urllib.parse import quote

from edgeadapt_runtime import __version__
from edgeadapt_runtime.server.config import MqttConfig

ONLINE = "online"
OFFLINE = "offline"


class Topics:
    """The topic names of one server.

    Attributes:
        status: The topic whose retained message is `ONLINE` or `OFFLINE`.
        node_id: Identifies this server to the broker and in its discovery topics.
        discovery_filter: Matches the discovery topics of this server.
    """

    def __init__(self, config: MqttConfig) -> None:
        self._prefix = config.topic_prefix
        self.status = f"{self._prefix}/status"
        # With the host name, two servers that have the same prefix do not remove each other's
        # sensors or connections.
        self.node_id = _create_id(self._prefix, socket.gethostname())
        self._discovery_prefix = f"{config.discovery_prefix}/sensor/{self.node_id}"
        self.discovery_filter = f"{self._discovery_prefix}/+/config"

    def format_event_topic(self, camera: str) -> str:
        """Return the topic of a camera's events."""
        return self._format_topic(camera, "event")

    def format_state_topic(self, camera: str, region: str | None) -> str:
        """Return the topic whose retained message is the latest event of a camera or region."""
        return self._format_topic(camera, region, "state")

    def create_discovery_message(
        self, camera: str, region: str | None, labels: Sequence[str]
    ) -> tuple[str, str]:
        """Return the topic and the payload that define the sensor of a camera or region."""
        state_topic = self.format_state_topic(camera, region)
        unique_id = _create_id(self._prefix, camera, region)
        # The templates are constants, because Home Assistant would evaluate a name inside one.
        sensor = {
            "name": region,  # With null, the sensor has the name of its device.
            "unique_id": unique_id,
            "device_class": "enum",
            "options": list(labels),
            "state_topic": state_topic,
            "value_template": "{{ value_json.label if value_json.available else None }}",
            "json_attributes_topic": state_topic,
            "availability_mode": "all",
            "availability": [
                {"topic": self.status},
                {
                    "topic": state_topic,
                    "value_template": "{{ 'online' if value_json.available else 'offline' }}",
                },
            ],
            "device": {"identifiers": [_create_id(self._prefix, camera)], "name": camera},
            "origin": {"name": "edgeadapt", "sw_version": __version__},
        }
        return f"{self._discovery_prefix}/{unique_id}/config", json.dumps(sensor)

    def _format_topic(self, *names: str | None) -> str:
        """Join `names` to the prefix, with separators, wildcards and controls percent-encoded."""
        levels = (
            "".join(
                character
                if character.isprintable() and character not in "/+#%"
                else quote(character, safe="", errors="surrogatepass")
                for character in name
            )
            for name in names
            if name is not None
        )
        return "/".join([self._prefix, *levels])


def _create_id(*names: str | None) -> str:
    """Return an id of the characters that Home Assistant allows, which is unique to `names`."""
    text = re.sub(r"[^A-Za-z0-9]+", "_", "_".join(filter(None, names)))[:64]
    return f"{text}_{hashlib.sha256(json.dumps(names).encode()).hexdigest()[:8]}"
