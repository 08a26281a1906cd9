"""Consume several blocking iterators at once."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Generator, Iterator, Sequence
from typing import TypeVar

_Item = TypeVar("_Item")
_STOP_POLL_SECONDS = 0.1


def merge_generators(generators: Sequence[Generator[_Item, None, None]]) -> Iterator[_Item]:
    """Run each generator on its own daemon thread, and yield the items as they are produced.

    A generator waits for the consumer, so items do not accumulate. An exception is raised in the
    consumer. Once the consumer stops, each generator is closed after its next item.
    """
    # An item in a list, an exception, or None at the end of a generator.
    messages: queue.Queue[list[_Item] | BaseException | None] = queue.Queue(len(generators))
    is_stopped = threading.Event()

    def send_message(message: list[_Item] | BaseException | None) -> bool:
        while not is_stopped.is_set():
            with contextlib.suppress(queue.Full):
                messages.put(message, timeout=_STOP_POLL_SECONDS)
                return True
        return False

    def run_generator(generator: Generator[_Item, None, None]) -> None:
        try:
            with contextlib.closing(generator):
                all(send_message([item]) for item in generator)
        except BaseException as error:
            send_message(error)
        send_message(None)

    for generator in generators:
        threading.Thread(target=run_generator, args=(generator,), daemon=True).start()
    try:
        for _ in generators:
            while (message := messages.get()) is not None:
                if isinstance(message, BaseException):
                    raise message
                yield from message
    finally:
        is_stopped.set()
