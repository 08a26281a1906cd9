"""Run inference with an edgeadapt bundle, without PyTorch."""

import importlib
import os
from typing import TYPE_CHECKING, Any

# ONNX Runtime reads this variable on first import; without it, it sends telemetry to Microsoft.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

from edgeadapt_runtime.errors import (
    BackendError,
    BundleError,
    EdgeAdaptError,
    ImageError,
    StreamError,
    StreamOverflow,
)

if TYPE_CHECKING:
    from edgeadapt_runtime.drift import Drift, DriftMonitor
    from edgeadapt_runtime.image.regions import Regions
    from edgeadapt_runtime.inference.classifier import Classifier
    from edgeadapt_runtime.results import FrameResult, Result
    from edgeadapt_runtime.streams.events import Event, Smoother
    from edgeadapt_runtime.streams.tracks import TrackSmoother

__version__ = "0.5.0"
__all__ = [
    "BackendError",
    "BundleError",
    "Classifier",
    "Drift",
    "DriftMonitor",
    "EdgeAdaptError",
    "Event",
    "FrameResult",
    "ImageError",
    "Regions",
    "Result",
    "Smoother",
    "StreamError",
    "StreamOverflow",
    "TrackSmoother",
]

# Each module is imported on first use, so that `--help` and a usage error do not load NumPy.
_CLASS_MODULES = {
    "Drift": "edgeadapt_runtime.drift",
    "DriftMonitor": "edgeadapt_runtime.drift",
    "Regions": "edgeadapt_runtime.image.regions",
    "Classifier": "edgeadapt_runtime.inference.classifier",
    "FrameResult": "edgeadapt_runtime.results",
    "Result": "edgeadapt_runtime.results",
    "Event": "edgeadapt_runtime.streams.events",
    "Smoother": "edgeadapt_runtime.streams.events",
    "TrackSmoother": "edgeadapt_runtime.streams.tracks",
}


def __getattr__(name: str) -> Any:
    if name not in _CLASS_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_CLASS_MODULES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
