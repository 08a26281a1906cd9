"""Run a WSGI application with Waitress, on background threads."""

from __future__ import annotations

import contextlib
import logging
import socket
import threading
from collections.abc import Iterator
from typing import Any

from edgeadapt_runtime.errors import EdgeAdaptError, format_option
from edgeadapt_runtime.utils.imports import import_extra

SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_THREAD_COUNT = 8
_MAX_CONNECTIONS = 256
_RECEIVE_BUFFER_BYTES = 256 << 10
# A larger request body is buffered in a temporary file.
_MAX_MEMORY_BODY_BYTES = 4 << 20
_SHUTDOWN_TIMEOUT_SECONDS = 0.7


def create_listener(host: str, port: int) -> socket.socket:
    """Return a listening TCP socket, or raise `EdgeAdaptError`. Port 0 selects a free port."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise EdgeAdaptError(
            f"Cannot listen on {format_option('port', port)} of {host}: {cause}. "
            "Check the address, or use another port."
        ) from error


@contextlib.contextmanager
def serve_app(app: Any, listener: socket.socket, max_request_bytes: int) -> Iterator[str]:
    """Serve `app` until the block exits, and then close `listener`.

    Args:
        app: The WSGI application.
        listener: The result of `create_listener`.
        max_request_bytes: A larger body is refused with status 413, before it is read.

    Yields:
        The base URL, with a trailing slash.
    """
    waitress = import_extra("waitress", "server")
    # It warns whenever a request waits for a thread, which is normal with many clients.
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    host, port = listener.getsockname()[:2]
    server = waitress.create_server(
        app,
        sockets=[listener],
        threads=_THREAD_COUNT,
        connection_limit=_MAX_CONNECTIONS,
        max_request_body_size=max_request_bytes + 1,
        inbuf_overflow=_MAX_MEMORY_BODY_BYTES,
        recv_bytes=_RECEIVE_BUFFER_BYTES,
        asyncore_use_poll=True,
    )
    server_thread = threading.Thread(target=server.run, daemon=True)
    server_thread.start()
    try:
        yield f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"
    finally:
        server.task_dispatcher.shutdown(timeout=_SHUTDOWN_TIMEOUT_SECONDS)
        # The sockets must be closed on the server's thread, which is polling them.
        server.trigger.pull_trigger(lambda: waitress.wasyncore.close_all(server._map))
        server_thread.join()
