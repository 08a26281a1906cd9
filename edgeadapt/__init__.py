"""Adapt an image classifier to a new camera from a few labelled frames.

Each function is a command of the same name (`evaluate` is `eval`), and its keyword arguments are
that command's options. For example:

    result = edgeadapt.fit("shots", "my-model", unlabelled="frames")
    print(result.verdict.summary)
    edgeadapt.export(result.bundle, deploy="deploy")

Use `help(edgeadapt.fit)` for a function's arguments. To serve a bundle, use
`edgeadapt_runtime.Classifier`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from edgeadapt_runtime import EdgeAdaptError, __version__

if TYPE_CHECKING:
    from edgeadapt.config import LabeledImages
    from edgeadapt.workflows.collect import collect
    from edgeadapt.workflows.compare import compare
    from edgeadapt.workflows.diagnose import diagnose
    from edgeadapt.workflows.evaluate import evaluate
    from edgeadapt.workflows.fit import fit
    from edgeadapt.workflows.fleet.orchestrator import fleet
    from edgeadapt.workflows.label import label
    from edgeadapt.workflows.train import train
    from edgeadapt_exporters.pipeline import export
    from edgeadapt_runtime.tools.benchmark import bench

__all__ = [
    "EdgeAdaptError",
    "LabeledImages",
    "__version__",
    "bench",
    "collect",
    "compare",
    "diagnose",
    "evaluate",
    "export",
    "fit",
    "fleet",
    "label",
    "train",
]

# Each module is imported on first use, so that commands that need no torch do not import it.
_MODULES = {
    "LabeledImages": "edgeadapt.config",
    "bench": "edgeadapt_runtime.tools.benchmark",
    "collect": "edgeadapt.workflows.collect",
    "compare": "edgeadapt.workflows.compare",
    "diagnose": "edgeadapt.workflows.diagnose",
    "evaluate": "edgeadapt.workflows.evaluate",
    "export": "edgeadapt_exporters.pipeline",
    "fit": "edgeadapt.workflows.fit",
    "fleet": "edgeadapt.workflows.fleet.orchestrator",
    "label": "edgeadapt.workflows.label",
    "train": "edgeadapt.workflows.train",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
