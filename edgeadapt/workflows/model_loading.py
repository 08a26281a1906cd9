"""Load the source model reproducibly, for `fit` and `compare`."""

import contextlib
from collections.abc import Iterator

import torch

from edgeadapt.config import CompareConfig, FitOptions
from edgeadapt.data.class_names import read_class_names
from edgeadapt.models.loading.factory import SourceModel, load_source_model
from edgeadapt_runtime.utils.progress import show_spinner


@contextlib.contextmanager
def use_seed(seed: int) -> Iterator[None]:
    """Disable gradients and seed torch's global generator; restore both on exit.

    Module constructors draw their initial weights from the global generator.
    """
    with torch.random.fork_rng([]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        yield


def load_configured_model(options: FitOptions | CompareConfig) -> SourceModel:
    """Load `options.model` with its weights, classes and input options. Call within `use_seed`.

    Pass the result to `check_source_model` before running it.
    """
    class_names = None if options.classes is None else read_class_names(options.classes)
    with show_spinner("Loading the model"):
        return load_source_model(
            options.model, options.weights, class_names, options, require_scaling=False
        ).with_box_margin(options.box_margin)
