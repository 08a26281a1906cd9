"""Keep locks consistent across `os.fork()`, which copies only the forking thread to the child."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Protocol


class ForkAware(Protocol):
    """An object with locks or threads that a child process must not use."""

    def reset_after_fork(self) -> None:
        """Replace the state that depends on the parent's other threads."""


_instances: weakref.WeakSet[ForkAware] = weakref.WeakSet()


def register_for_fork(instance: ForkAware) -> None:
    """Call `instance.reset_after_fork()` in every child that is forked while it is alive."""
    _instances.add(instance)


class ForkSafeLock:
    """A lock for `with` statements. It is unlocked in a child, where its holder does not exist."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        register_for_fork(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception_info: object) -> None:
        self._lock.release()

    def reset_after_fork(self) -> None:
        """See `ForkAware.reset_after_fork`."""
        self._lock = threading.Lock()


class ForkBarrier:
    """Delays a fork until no other thread is in native code, which may hold a library's locks."""

    def __init__(self) -> None:
        self.reset_after_fork()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._block_calls,
                after_in_parent=self._unblock_calls,
                after_in_child=self.reset_after_fork,
            )

    @contextlib.contextmanager
    def delay_fork(self) -> Iterator[None]:
        """Make forks in other threads wait for the block. Blocks may run concurrently."""
        thread_id = threading.get_ident()
        thread_ids = self._thread_ids
        with self._entry_lock, self._condition:
            thread_ids.append(thread_id)
        try:
            yield
        finally:
            with self._condition:
                thread_ids.remove(thread_id)
                self._condition.notify_all()

    def reset_after_fork(self) -> None:
        """See `ForkAware.reset_after_fork`."""
        self._entry_lock = threading.RLock()
        self._condition = threading.Condition()
        self._thread_ids: list[int] = []

    def _block_calls(self) -> None:
        self._entry_lock.acquire()
        with self._condition:
            self._condition.wait_for(lambda: set(self._thread_ids) <= {threading.get_ident()})

    def _unblock_calls(self) -> None:
        self._entry_lock.release()


def _reset_instances() -> None:
    for instance in list(_instances):
        instance.reset_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_instances)
