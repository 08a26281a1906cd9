"""Progress output on stderr. The command line enables it; library calls are silent."""

import contextlib
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

_LOG_INTERVAL_SECONDS = 10.0


class _ProgressLog:
    """Plain lines for a file or a pipe: one per new step, and item counts at intervals."""

    def __init__(self) -> None:
        self._descriptions: set[str] = set()
        self._last_line_time = time.monotonic()

    def report_step(self, description: str, detail: str = "") -> None:
        # Some steps repeat hundreds of times, so only the first occurrence is always printed.
        is_due = time.monotonic() - self._last_line_time >= _LOG_INTERVAL_SECONDS
        if is_due or description not in self._descriptions:
            self._descriptions.add(description)
            self._last_line_time = time.monotonic()
            print(f"{description}{detail}", file=sys.stderr, flush=True)

    def track_items(self, items: Iterable[T], description: str, total: int | None) -> Iterator[T]:
        if total is None and isinstance(items, Sized):
            total = len(items)
        self.report_step(description)
        for count, item in enumerate(items, 1):
            yield item
            self.report_step(description, f": {count} of {total}" if total else f": {count}")


_is_enabled = ContextVar("progress_enabled", default=False)
_log: ContextVar[_ProgressLog | None] = ContextVar("progress_log", default=None)


@contextlib.contextmanager
def enable_progress(enabled: bool = True) -> Iterator[None]:
    """Enable or disable bars and spinners within the context. They need stderr to be a terminal."""
    token = _is_enabled.set(enabled and sys.stderr.isatty())
    try:
        yield
    finally:
        _is_enabled.reset(token)


@contextlib.contextmanager
def enable_progress_log() -> Iterator[None]:
    """Within the context, print progress as plain lines where bars and spinners are disabled."""
    token = _log.set(_ProgressLog())
    try:
        yield
    finally:
        _log.reset(token)


def track_progress(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield `items` while showing a progress bar. `total` defaults to their length."""
    if not _is_enabled.get():
        log = _log.get()
        yield from log.track_items(items, description, total) if log else items
        return
    from rich.console import Console
    from rich.progress import Progress

    # Without redirect_stdout=False, results printed to stdout would be redrawn on stderr.
    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        yield from bar.track(items, total=total, description=description)


@contextlib.contextmanager
def show_spinner(description: str) -> Iterator[None]:
    """Show a spinner during a step of unknown duration."""
    if not _is_enabled.get():
        if log := _log.get():
            log.report_step(description)
        yield
        return
    from rich.console import Console

    with Console(stderr=True).status(description):
        yield
