"""Track a `Classifier`'s running calls, so that closing it does not interrupt them."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

from edgeadapt_runtime.errors import EdgeAdaptError
from edgeadapt_runtime.utils.fork import register_for_fork


class CallTracker:
    """Admits calls until it is closed, and releases a resource after the last one returns."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._thread_ids: list[int] = []  # One item per running call.
        self._is_closed = False
        self._pending_release: Callable[[], None] | None = None
        register_for_fork(self)

    @contextlib.contextmanager
    def track_call(self) -> Iterator[None]:
        """Count the block as a running call, or raise `EdgeAdaptError` after `close`."""
        thread_id = threading.get_ident()
        with self._condition:
            self._thread_ids.append(thread_id)
        try:
            if self._is_closed:
                raise EdgeAdaptError("This Classifier is closed. Create a new one.")
            yield
        finally:
            with self._condition:
                self._thread_ids.remove(thread_id)
                self._release_if_idle()

    def close(self, release: Callable[[], None]) -> None:
        """Reject new calls, wait for the running ones, and call `release` once.

        A thread that is itself inside a call, as in a signal handler, would wait forever. It
        returns immediately, and the last call to finish calls `release`.
        """
        with self._condition:
            if not self._is_closed:
                self._is_closed = True
                self._pending_release = release
            self._release_if_idle()
            if threading.get_ident() not in self._thread_ids:
                self._condition.wait_for(lambda: self._pending_release is None)

    def reset_after_fork(self) -> None:
        """See `ForkAware.reset_after_fork`."""
        self._condition = threading.Condition()
        self._thread_ids = [item for item in self._thread_ids if item == threading.get_ident()]

    def _release_if_idle(self) -> None:
        if self._pending_release is not None and not self._thread_ids:
            release = self._pending_release
            self._pending_release = None
            self._condition.notify_all()  # The waiters resume only after the lock is released.
            release()
