"""Send an event as an HTTP POST request."""

from __future__ import annotations

import base64
import contextlib
import functools
import http.client
import json
from urllib.parse import unquote_to_bytes, urlunsplit

from edgeadapt_runtime.server.config import WebhookConfig
from edgeadapt_runtime.server.delivery.event_queue import (
    DeliveryError,
    EventRejectedError,
    describe_connection_error,
)
from edgeadapt_runtime.server.event_record import EventRecord
from edgeadapt_runtime.streams.tls import create_tls_context

_TIMEOUT_SECONDS = 10.0
# Bad Request, Conflict, Content Too Large and Unprocessable Content can depend on the event.
_REJECTION_STATUSES = (400, 409, 413, 422)


class Webhook:
    """A webhook client. It follows no redirect, which would turn the POST into an empty GET."""

    def __init__(self, config: WebhookConfig) -> None:
        url = config.url
        self._address = url.netloc.rpartition("@")[2]
        self._target = urlunsplit(("", "", url.path or "/", url.query, ""))
        self._create_connection = (
            functools.partial(
                http.client.HTTPSConnection,
                context=create_tls_context(config.ca_file),
            )
            if url.scheme == "https"
            else functools.partial(http.client.HTTPConnection)
        )
        self._headers = {"Content-Type": "application/json"}
        if config.token:
            self._headers["Authorization"] = f"Bearer {config.token}"
        elif url.username:
            login = unquote_to_bytes(f"{url.username}:{url.password or ''}")
            self._headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"

    def send_event(self, event: EventRecord) -> None:
        """Post `event` as JSON, or raise `DeliveryError` unless the status is 2xx."""
        headers = self._headers | {"Idempotency-Key": event["id"]}
        # The messages omit the URL, because the path of most webhooks is their secret.
        try:
            connection = self._create_connection(self._address, timeout=_TIMEOUT_SECONDS)
            with contextlib.closing(connection):
                connection.request("POST", self._target, json.dumps(event).encode(), headers)
                status = connection.getresponse().status
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            cause = describe_connection_error(error)
            raise DeliveryError(f"The request to the webhook failed: {cause}.") from None
        if not 200 <= status < 300:
            error_class = EventRejectedError if status in _REJECTION_STATUSES else DeliveryError
            raise error_class(f"The webhook returned HTTP status {status}.")
