"""`diagnose`: compare each BatchNorm layer's running statistics with those of a set of images."""

import math
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch

from edgeadapt.config import DiagnoseConfig
from edgeadapt.data.loader import load_batches
from edgeadapt.engine.device import use_device
from edgeadapt.engine.device_selection import select_device
from edgeadapt.methods.estimation_shift import LayerShift, measure_estimation_shift
from edgeadapt.models.batchnorm import get_batchnorm_layers
from edgeadapt.models.loading.factory import SourceModel, load_source_model
from edgeadapt.option_schema import accept_options
from edgeadapt_runtime.errors import EdgeAdaptError, format_option
from edgeadapt_runtime.image.discovery import list_images
from edgeadapt_runtime.utils.progress import show_spinner, track_progress

# The mean relative shift from which the statistics count as mismatched. docs/papers.md has the
# values that models show on their source domains and on others.
SHIFT_THRESHOLD = 0.12
_MIN_IMAGE_COUNT = 30


@dataclass(frozen=True)
class DiagnoseResult:
    """The result of `diagnose`.

    Attributes:
        model: The model's name.
        count: Number of images measured.
        layers: The estimation shift of each BatchNorm layer, in execution order.
        early: Mean relative shift of the first half of the layers.
        deep: Mean relative shift of the second half.
        advice: An interpretation, with the recommended next step.
        plot: Path of the plot, or None if none was written.
    """

    model: str
    count: int
    layers: list[LayerShift]
    early: float
    deep: float
    advice: str
    plot: Path | None


@accept_options(DiagnoseConfig)
def diagnose(config: DiagnoseConfig) -> DiagnoseResult:
    """Measure how far a model's BatchNorm statistics are from those of the images in `data`.

    Returns:
        A `DiagnoseResult` with the estimation shift of each layer, and advice.

    Raises:
        EdgeAdaptError: The model has no BatchNorm layer, or it or an image cannot be read.
    """
    device = select_device(config.device)
    paths = list_images(Path(config.data))
    with torch.no_grad():
        with show_spinner("Loading the model"):
            source_model = load_source_model(
                config.model, config.weights, None, config, require_class_names=False
            )
        layers = _measure_layers(source_model, paths, device)
    half_count = math.ceil(len(layers) / 2)
    early_shift = fmean(layer.relative for layer in layers[:half_count])
    deep_shift = fmean(layer.relative for layer in layers[-half_count:])
    plot_path = None if config.plot is None else Path(config.plot)
    if plot_path:
        from edgeadapt.evaluation.plots import plot_estimation_shift

        rows = [layer.to_json() for layer in layers]
        plot_estimation_shift({"": rows}, len(paths), SHIFT_THRESHOLD, plot_path)
    is_bundle = source_model.bundle_directory is not None
    return DiagnoseResult(
        model=source_model.name,
        count=len(paths),
        layers=layers,
        early=early_shift,
        deep=deep_shift,
        advice=_format_advice(early_shift, deep_shift, len(paths), is_bundle),
        plot=plot_path,
    )


def _measure_layers(
    source_model: SourceModel, paths: list[Path], device: torch.device
) -> list[LayerShift]:
    model = source_model.network
    preprocessing = source_model.inputs.preprocessing
    if not get_batchnorm_layers(model):
        raise EdgeAdaptError(
            f"{source_model.name} has no BatchNorm layer, so it stores no statistics to compare. "
            "To see whether it suits these images, run fit and read its verdict."
        )
    with use_device(model, device, next(load_batches([paths[:1]], preprocessing))) as context:
        batch_size = context.micro_batch_size
        starts = range(0, len(paths), batch_size)
        path_batches = (paths[start : start + batch_size] for start in starts)
        batches = track_progress(
            load_batches(path_batches, preprocessing), "Measuring", len(starts)
        )
        return measure_estimation_shift(model, batches, context)


def _format_advice(early_shift: float, deep_shift: float, image_count: int, is_bundle: bool) -> str:
    if image_count < _MIN_IMAGE_COUNT:
        return (
            f"{image_count} images are too few to distinguish a shift from sampling noise. "
            f"Give {_MIN_IMAGE_COUNT} or more, from all the classes."
        )
    if max(early_shift, deep_shift) < SHIFT_THRESHOLD:
        return (
            "The stored statistics match these images. If the model still misclassifies them, "
            "check the class names and the framing first, then run fit on some shots."
        )
    if is_bundle:
        return (
            "The statistics differ, but that is expected in a bundle: fit optimizes them for "
            "accuracy, not to match the images. To see whether the camera has changed, run drift; "
            "to see whether accuracy has dropped, run eval."
        )
    if early_shift >= SHIFT_THRESHOLD:
        input_options = ", ".join(map(format_option, ("size", "color", "mean", "std")))
        return (
            "The shift starts in the early layers, which respond to lighting, color and texture. "
            f"Check that the input options ({input_options}) match the model's training. If they "
            "do, label five images per class and run fit. If you have the source data, train with "
            f"{format_option('mixstyle', True)} or {format_option('target')} can also help."
        )
    return (
        "The early layers match and the deep ones do not, so the content differs more than the "
        "appearance. If these images are mostly of one class, that alone explains it. Otherwise, "
        f"label five per class and run fit with {format_option('unlabelled')}."
    )
