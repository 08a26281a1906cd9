"""Start a private Ray instance, or join an existing cluster."""

import contextlib
import importlib
import logging
import os
import secrets
import signal
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from edgeadapt_runtime.errors import EdgeAdaptError, MissingDependencyError
from edgeadapt_runtime.utils.text import summarize_error

_DRIVER_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray's failure handler would report an ordinary SIGTERM as a crash.
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",
}
_PRIVATE_CLUSTER_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Binds to loopback, on Linux too.
    "RAY_AUTH_MODE": "token",
    # One token per process, because Ray caches the first token that it reads.
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_USAGE_STATS_ENABLED": "0",
}


@dataclass(frozen=True)
class RayConnection:
    """An initialized Ray.

    Attributes:
        ray: The `ray` module.
        is_private: Whether Ray was started for this connection, on this machine only. Its workers
            can then read the caller's files.
    """

    ray: Any
    is_private: bool


@contextlib.contextmanager
def connect_to_ray(address: str | None) -> Iterator[RayConnection]:
    """Initialize Ray for the duration of the block.

    If the caller has already initialized Ray, that instance is used and left running.

    Args:
        address: The cluster to join, or None to start a private instance.

    Yields:
        The connection.

    Raises:
        EdgeAdaptError: Ray is not installed, or cannot be started or joined.
    """
    was_initialized = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    is_private = address is None and not was_initialized
    with contextlib.ExitStack() as exit_stack:
        exit_stack.enter_context(_override_environment(_DRIVER_ENVIRONMENT))
        try:
            if is_private:
                exit_stack.enter_context(restrict_ray_to_loopback())
            import ray
        except ImportError as error:
            raise MissingDependencyError(
                "fleet requires Ray. In a clone of edgeadapt, run: pip install '.[fleet]'"
            ) from error
        if not was_initialized:
            exit_stack.callback(ray.shutdown)
            _initialize_ray(ray, address)
        yield RayConnection(ray, is_private)


@contextlib.contextmanager
def restrict_ray_to_loopback() -> Iterator[None]:
    """Make a Ray started in the block bind to loopback, require a token and contact no host.

    This is the only use of Ray's private names, and the reason for the cap on its version.
    """
    with _override_environment(_PRIVATE_CLUSTER_ENVIRONMENT):
        ray_constants = importlib.import_module("ray._private.ray_constants")
        node_class = importlib.import_module("ray._private.node").Node
        with (
            # Ray reads this from the environment on import, which may have happened earlier.
            _override_attribute(ray_constants, "ENABLE_RAY_CLUSTER", False),
            # The API server queries cloud metadata services even with the dashboard and usage
            # statistics disabled, and no option prevents it from starting.
            _override_attribute(node_class, "start_api_server", lambda *args, **kwargs: None),
        ):
            yield


def _initialize_ray(ray: Any, address: str | None) -> None:
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address or "local", logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:  # Ray's errors have no narrower common base class.
        action = f"join Ray at {address}" if address else "start Ray"
        causes = "the address, the token and the versions" if address else "this machine's load"
        message = f"Cannot {action}: {summarize_error(error)}. Check {causes}."
        raise EdgeAdaptError(message) from error
    finally:
        # Ray's handler would stay installed after `fleet` returns, and it exits with status 1,
        # which means that a camera failed.
        if signal.getsignal(signal.SIGTERM) != sigterm_handler:
            signal.signal(signal.SIGTERM, sigterm_handler)


@contextlib.contextmanager
def _override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set `variables`, and on exit restore the whole environment, which Ray also modifies."""
    original_environment = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - original_environment.keys():
            del os.environ[name]
        os.environ.update(original_environment)


@contextlib.contextmanager
def _override_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Replace an attribute. If it does not exist, raise, so that a Ray update cannot skip this."""
    original_value = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original_value)
