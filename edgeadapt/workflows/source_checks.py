"""Check the source model against the shots: its input normalization, outputs and class order."""

from dataclasses import replace

import torch
from torch import Tensor

from edgeadapt.config import CompareConfig, FitOptions
from edgeadapt.data.dataset import ImageDataset
from edgeadapt.data.fit_data import FitData
from edgeadapt.data.samplers import compute_class_ranks
from edgeadapt.engine.device import use_device
from edgeadapt.engine.inference import ModelOutputs, compute_logits, compute_outputs
from edgeadapt.methods.class_order import find_class_order
from edgeadapt.methods.input_selection import InputSelection, select_normalization
from edgeadapt.methods.multi_label import find_co_occurring_classes
from edgeadapt.models.input_config import create_unknown_scaling_error
from edgeadapt.models.loading.factory import SourceModel
from edgeadapt.models.normalization import Normalization
from edgeadapt_runtime.errors import EdgeAdaptError, format_option
from edgeadapt_runtime.utils.progress import show_spinner

_MAX_SHOTS_PER_CLASS = 20
# The selection runs the model up to ten times on each of these.
_MAX_SELECTION_IMAGES = 40


def check_source_model(
    source_model: SourceModel,
    data: FitData,
    options: FitOptions | CompareConfig,
    device: torch.device,
) -> SourceModel:
    """Select an unstated input normalization, then reject a model that the shots contradict.

    This modifies `source_model.network`, and sets `data.native_preprocessing` and
    `data.source_may_be_misfed`.

    Returns:
        The model with the selected normalization.

    Raises:
        EdgeAdaptError: The model is multi-label, the order of `options.classes` is wrong, or the
            pixel range has no default and the shots do not determine it.
    """
    checks_order = options.classes is not None and not options.trust_class_order
    if source_model.inputs.alternative_normalizations:
        selection = _select_inputs(source_model, _get_shots(data), checks_order, device)
        if not (selection.is_confirmed or source_model.inputs.has_default_scaling):
            raise create_unknown_scaling_error(source_model.name)
        source_model = source_model.with_inferred_normalization(selection.normalization)
        fill = source_model.inputs.preprocessing.fill
        data.native_preprocessing = replace(data.native_preprocessing, fill=fill)
        data.source_may_be_misfed = not selection.is_confirmed
    checks_outputs = source_model.has_sigmoid_outputs and bool(source_model.labels)
    if checks_order or checks_outputs:
        shots = _get_shots(data)
        with use_device(source_model.network, device, shots.images) as context:
            logits = compute_logits(source_model.network, shots.images, context)
        if checks_outputs:
            _check_single_label(source_model, logits)
        if checks_order:
            is_known = shots.targets < len(source_model.labels)
            _check_class_order(source_model, logits[is_known], shots.targets[is_known])
    return source_model


def _get_shots(data: FitData) -> ImageDataset:
    support_set = data.get_support_set(data.native_preprocessing)
    return support_set[compute_class_ranks(support_set.targets) < _MAX_SHOTS_PER_CLASS]


def _select_inputs(
    source_model: SourceModel, shots: ImageDataset, allow_reordering: bool, device: torch.device
) -> InputSelection:
    inputs = source_model.inputs
    network = source_model.network
    shots = shots[:_MAX_SELECTION_IMAGES]
    if len(shots.targets.unique()) < 2:  # Images of one class should have similar features.
        return InputSelection(inputs.normalization, is_confirmed=False)
    with (
        show_spinner("Checking the input normalization"),
        use_device(network, device, shots.images) as context,
    ):

        def run_model(normalization: Normalization) -> ModelOutputs:
            network.set_normalization(normalization)
            return compute_outputs(network, shots.images, context)

        return select_normalization(
            [inputs.normalization, *inputs.alternative_normalizations],
            run_model,
            shots.targets,
            len(source_model.labels),
            has_default=inputs.has_default_scaling,
            allow_reordering=allow_reordering,
        )


def _check_single_label(source_model: SourceModel, logits: Tensor) -> None:
    if classes := find_co_occurring_classes(logits):
        first, second = (source_model.labels[index] for index in classes)
        raise EdgeAdaptError(
            f"{source_model.name} is a multi-label model: its sigmoid outputs are true for both "
            f"{first!r} and {second!r} on the same shots, but a bundle predicts one class per "
            "image. Adapt a model with one output per label instead, or, if the classes are "
            "mutually exclusive, remove the final sigmoid."
        )


def _check_class_order(source_model: SourceModel, logits: Tensor, targets: Tensor) -> None:
    order = find_class_order(logits, targets)
    if order == sorted(order):
        return
    predictions = logits.argmax(1)
    given_count = int((predictions == targets).sum())
    reordered_count = int((torch.tensor(order)[predictions] == targets).sum())
    names = ",".join(source_model.labels[index] for index in order)
    input_options = [name for name in source_model.inputs.assumed_options if name != "size"]
    input_hint = ""
    if input_options:
        flags = ", ".join(map(format_option, input_options))
        input_hint = f" The model does not specify its input, so also check {flags}."
    raise EdgeAdaptError(
        f"The order of {format_option('classes')} looks wrong: it classifies {given_count} of "
        f"{len(targets)} support images correctly, and this order classifies {reordered_count}: "
        f"{names} - use it, or pass {format_option('trust_class_order', True)} if yours is "
        f"correct.{input_hint}"
    )
