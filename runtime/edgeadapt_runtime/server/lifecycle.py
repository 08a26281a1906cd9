"""Run the server for the duration of a `with` block."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from edgeadapt_runtime.server.config import load_config
from edgeadapt_runtime.utils.hardware import limit_heap_arenas
from edgeadapt_runtime.utils.imports import import_extra
from edgeadapt_runtime.utils.wsgi import create_listener, serve_app


@dataclass(frozen=True)
class ServerInfo:
    """What `serve` prints once it is listening: its base URL, and the names of its cameras."""

    url: str
    cameras: list[str]


@contextlib.contextmanager
def run_server(path: Path, port: int | None = None) -> Iterator[ServerInfo]:
    """Serve on background threads until the block exits.

    Args:
        path: A configuration file, or a bundle.
        port: Replaces `http.port`. 0 selects a free port.

    Raises:
        EdgeAdaptError: The configuration is invalid, or the port is in use. No camera was opened.
    """
    for module_name in ("flask", "waitress", "paho.mqtt", "prometheus_client"):
        import_extra(module_name, "server")
    from edgeadapt_runtime.server.routes import create_app
    from edgeadapt_runtime.server.service import Service

    limit_heap_arenas()
    config = load_config(path)
    http = config.http if port is None else replace(config.http, port=port)
    with contextlib.ExitStack() as stack:
        service = Service(config)
        listener = stack.enter_context(create_listener(http.host, http.port))
        stack.callback(service.stop)
        service.start()
        max_request_bytes = round(http.max_request_mb * 1e6)
        url = stack.enter_context(serve_app(create_app(service), listener, max_request_bytes))
        yield ServerInfo(url, list(service.cameras))
