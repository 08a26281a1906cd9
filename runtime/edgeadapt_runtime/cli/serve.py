"""The `serve` command, which both command lines have."""

from __future__ import annotations

import contextlib
import logging
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from edgeadapt_runtime.cli.console import print_line, print_result
from edgeadapt_runtime.cli.options import PATH_TYPE, json_option
from edgeadapt_runtime.errors import redact_url_credentials
from edgeadapt_runtime.utils.logging import logger
from edgeadapt_runtime.utils.text import escape_control_characters

if TYPE_CHECKING:
    from edgeadapt_runtime.server.lifecycle import ServerInfo


@click.command()
@click.argument("path", metavar="CONFIG.toml|BUNDLE", type=PATH_TYPE)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    help="The HTTP port, or 0 for any free one. Default: http.port, or 8080.",
)
@json_option
def serve(path: Path, port: int | None, as_json: bool) -> None:
    """Serve cameras over HTTP, MQTT and Prometheus.

    Runs the cameras of a configuration file until Ctrl-C or SIGTERM. With a bundle instead, it
    classifies the images that are posted to /predict.

    \b
    Examples:
      edgeadapt serve server.toml
      edgeadapt serve ./deploy --port 8080
    """
    with contextlib.suppress(KeyboardInterrupt), _log_to_stderr():
        from edgeadapt_runtime.server.lifecycle import run_server

        with run_server(path, port) as info:
            try:
                print_result(info, as_json, _print_server_info)
                while True:
                    time.sleep(1)
            except KeyboardInterrupt:
                # A second signal must not interrupt the delivery of the remaining events.
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                signal.signal(signal.SIGINT, signal.SIG_IGN)


def _print_server_info(info: ServerInfo) -> None:
    print_line(f"Serving {', '.join(info.cameras)} at {info.url}")


class _LogFormatter(logging.Formatter):
    """Removes credentials, and keeps a name from starting a new line or controlling a terminal."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return escape_control_characters(super().formatMessage(record))

    def format(self, record: logging.LogRecord) -> str:
        return redact_url_credentials(super().format(record))


@contextlib.contextmanager
def _log_to_stderr() -> Iterator[None]:
    handler = logging.StreamHandler()
    handler.setFormatter(_LogFormatter("%(asctime)s %(levelname)s %(message)s"))
    previous_level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
