"""A bounded queue of events for one destination, with retries and a copy on disk."""

from __future__ import annotations

import json
import ssl
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from edgeadapt_runtime.errors import EdgeAdaptError, format_os_error
from edgeadapt_runtime.server.event_record import EventRecord
from edgeadapt_runtime.utils.atomic_files import write_file_atomically
from edgeadapt_runtime.utils.logging import logger

_INITIAL_RETRY_SECONDS = 0.25
_MAX_RETRY_SECONDS = 4.0


class DeliveryError(Exception):
    """The destination did not acknowledge an event. The message contains no credentials."""


class EventRejectedError(DeliveryError):
    """The destination refused an event, possibly because of its content."""


def describe_connection_error(error: BaseException | None) -> str:
    """Return the cause of a failed connection, without its URL or credentials."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return (
            f"its TLS certificate failed verification: {error.verify_message.rstrip('.')}. Check "
            "that it names the host of url, and that ca_file holds it or its authority's"
        )
    if isinstance(error, TimeoutError):
        return "it timed out"
    return getattr(error, "strerror", None) or type(error).__name__


class EventQueue:
    """Sends events in order on its own thread, and retries each until it is acknowledged.

    An event that the destination always rejects would block the queue. It is discarded only once
    the destination has accepted a later event, so one that rejects every event loses none.

    The events are in memory, so a full disk loses none. `save` copies them to `path`, from which
    the next process loads them.

    Args:
        name: The destination, for messages and metrics.
        send_event: Returns once the destination has acknowledged, or raises `DeliveryError`.
        path: The file for undelivered events.
        capacity: The number of undelivered events beyond which the oldest is discarded.

    Attributes:
        delivered_count: The number of events acknowledged.
        discarded_count: The number of events discarded because of `capacity` or a rejection.
        error: Why the latest attempt failed, or None if it succeeded.

    Raises:
        EdgeAdaptError: `path` is damaged.
    """

    def __init__(
        self, name: str, send_event: Callable[[EventRecord], None], path: Path, capacity: int
    ) -> None:
        self.name = name
        self.delivered_count = 0
        self.discarded_count = 0
        self.error: str | None = None
        self._send_event = send_event
        self._path = path
        self._saved_events = _read_events(path)
        self._events = deque(self._saved_events, maxlen=capacity)
        self._rejected_ids: set[str] = set()
        # The rejected events that a later event has overtaken. Their next rejection is final.
        self._overtaken_ids: set[str] = set()
        self._has_save_failed = False
        self._save_lock = threading.Lock()
        self._has_reported_overflow = False
        self._is_flushing = False
        self._is_closed = False
        self._condition = threading.Condition()
        self.thread = threading.Thread(target=self._run, name=f"edgeadapt {name}", daemon=True)

    @property
    def pending_count(self) -> int:
        """The number of undelivered events."""
        return len(self._events)

    def add_event(self, event: EventRecord) -> None:
        """Queue `event`. This does not block."""
        with self._condition:
            if len(self._events) == self._events.maxlen:
                self.discarded_count += 1
                if not self._has_reported_overflow:
                    logger.warning("The %s queue is full. Discarding its oldest events.", self.name)
                self._has_reported_overflow = True
            self._events.append(event)
            self._condition.notify_all()

    def save(self) -> None:
        """Make the file equal to the queue. An error is logged, and the next call retries."""
        with self._save_lock:
            with self._condition:
                events = list(self._events)
            if events == self._saved_events:
                return
            try:
                if events:
                    self._path.parent.mkdir(parents=True, exist_ok=True)
                    write_file_atomically(self._path, json.dumps(events).encode())
                else:
                    self._path.unlink(missing_ok=True)
            except OSError as error:
                if not self._has_save_failed:
                    message = format_os_error(error)
                    logger.warning("The %s queue is only in memory: %s", self.name, message)
                self._has_save_failed = True
                return
            self._has_save_failed = False
            self._saved_events = events

    def start_flush(self) -> None:
        """Retry at the shortest interval from now on, because the server is stopping."""
        with self._condition:
            self._is_flushing = True
            self._condition.notify_all()

    def close(self, deadline: float) -> None:
        """Wait for delivery until the `time.monotonic()` of `deadline`, and save the remainder."""
        with self._condition:
            self._condition.wait_for(lambda: not self._events, deadline - time.monotonic())
            self._is_closed = True
            self._condition.notify_all()
        self.save()
        if self._events:
            outcome = "are lost" if self._has_save_failed else "will be sent after the next start"
            logger.warning("%d %s events %s.", len(self._events), self.name, outcome)

    def _run(self) -> None:
        retry_seconds = _INITIAL_RETRY_SECONDS
        while event := self._wait_for_event():
            try:
                self._deliver_oldest_event(event)
            except DeliveryError as error:
                if str(error) != self.error:
                    logger.warning("Queueing the %s events: %s", self.name, error)
                self.error = str(error)
                time.sleep(_INITIAL_RETRY_SECONDS)
                with self._condition:
                    timeout = retry_seconds - _INITIAL_RETRY_SECONDS
                    self._condition.wait_for(lambda: self._is_flushing, timeout)
                retry_seconds = min(2 * retry_seconds, _MAX_RETRY_SECONDS)
            else:
                retry_seconds = _INITIAL_RETRY_SECONDS

    def _deliver_oldest_event(self, event: EventRecord) -> None:
        """Remove `event` or a later one from the queue, or raise `DeliveryError`."""
        try:
            self._deliver_event(event)
        except EventRejectedError as error:
            if event["id"] in self._overtaken_ids:
                logger.warning("Discarding the event %s. %s", json.dumps(event), error)
                with self._condition:
                    self.discarded_count += 1
                    self._remove_event(event)
                return
            with self._condition:
                self._rejected_ids.intersection_update(item["id"] for item in self._events)
                later_events = (
                    item for item in self._events if item["id"] not in self._rejected_ids
                )
                later_event = next(later_events, None)
            if later_event is None:
                raise
            self._deliver_event(later_event)
            self._overtaken_ids = self._rejected_ids.copy()

    def _deliver_event(self, event: EventRecord) -> None:
        try:
            self._send_event(event)
        except EventRejectedError:
            self._rejected_ids.add(event["id"])
            raise
        if self.error:
            logger.info("Delivering the %s events again.", self.name)
        with self._condition:
            self.error = None
            self.delivered_count += 1
            self._remove_event(event)

    def _wait_for_event(self) -> EventRecord | None:
        with self._condition:
            self._condition.wait_for(lambda: self._events or self._is_closed)
            return None if self._is_closed else self._events[0]

    def _remove_event(self, event: EventRecord) -> None:
        """Remove an event that has been counted. The caller holds `_condition`."""
        try:
            self._events.remove(event)
        except ValueError:  # An overflow removed and counted it while it was being sent.
            self.discarded_count -= 1
        if not self._events:
            self._has_reported_overflow = False
            self._condition.notify_all()


def _read_events(path: Path) -> list[EventRecord]:
    try:
        events = json.loads(path.read_bytes())
        if not all(isinstance(event[key], str) for event in events for key in ("id", "camera")):
            raise ValueError
    except FileNotFoundError:
        return []
    except (ValueError, TypeError, KeyError):
        raise EdgeAdaptError(f"{path} is damaged. Delete it to discard its events.") from None
    return list(events)
