"""Run a WSGI application on the loopback interface, in a background thread."""

import contextlib
from collections.abc import Iterator
from wsgiref.types import WSGIApplication

from edgeadapt_runtime.utils.wsgi import create_listener, serve_app

LOOPBACK_ADDRESS = "127.0.0.1"
MAX_REQUEST_BYTES = 8 << 20


@contextlib.contextmanager
def serve_on_loopback(app: WSGIApplication, port: int) -> Iterator[str]:
    """Serve `app` until the block exits.

    Args:
        app: The application.
        port: The TCP port, or 0 for any free port.

    Yields:
        The base URL, with a trailing slash.

    Raises:
        EdgeAdaptError: The port cannot be bound.
    """
    with (
        create_listener(LOOPBACK_ADDRESS, port) as listener,
        serve_app(app, listener, MAX_REQUEST_BYTES) as url,
    ):
        yield url
