"""Import optional libraries on first use, and report the install command if they are missing."""

import functools
import importlib
import sys
from typing import Any

from edgeadapt_runtime.errors import MissingDependencyError
from edgeadapt_runtime.utils.text import summarize_error

_OPENVINO_CONVERTER = "openvino.tools.ovc"


def import_extra(module_name: str, extra: str) -> Any:
    """Import a module that the runtime's `extra` installs, or raise MissingDependencyError."""
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise MissingDependencyError(
            f"Cannot import {module_name} ({summarize_error(error)}). Install the runtime with "
            f"its [{extra}] extra: pip install './runtime[{extra}]' in a clone of edgeadapt."
        ) from error


def import_optional(module_name: str, requirement: str, purpose: str) -> Any:
    """Import a module that only some operations need.

    Args:
        module_name: The name to import.
        requirement: The distribution to install with pip.
        purpose: The operation that needs it, capitalized, such as "Reading or writing video".

    Raises:
        MissingDependencyError: The module cannot be imported.
    """
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise MissingDependencyError(
            f"{purpose} requires the {requirement} package, which cannot be imported "
            f"({summarize_error(error)}). Install it: pip install {requirement}"
        ) from error


def import_av() -> Any:
    """Import PyAV, or raise MissingDependencyError."""
    return import_optional("av", "av", "Reading or writing video")


@functools.cache
def import_opencv() -> Any:
    """Import OpenCV, or raise MissingDependencyError."""
    return import_optional("cv2", "opencv-python-headless", "This operation")


def import_openvino() -> Any:
    """Import OpenVINO without its model converter, which sends telemetry on import."""
    if "openvino" in sys.modules:
        return import_extra("openvino", "openvino")
    sys.modules[_OPENVINO_CONVERTER] = None  # type: ignore[assignment]
    try:
        openvino = import_extra("openvino", "openvino")
    finally:
        del sys.modules[_OPENVINO_CONVERTER]

    def convert_model(*args: Any, **kwargs: Any) -> Any:
        return importlib.import_module(_OPENVINO_CONVERTER).convert_model(*args, **kwargs)

    # An application that converts its own models still can.
    openvino.convert_model = convert_model
    return openvino
