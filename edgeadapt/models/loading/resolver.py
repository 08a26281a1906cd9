"""Resolve each form of the `model` and `weights` options to a PyTorch module and its metadata."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import nn

from edgeadapt.config import InputOptions, ModelArgument
from edgeadapt.models.auxiliary import AuxiliaryNetwork
from edgeadapt.models.feature_tap import FeatureTap
from edgeadapt.models.input_config import NORMALIZATION_OPTIONS, PretrainedConfig, resolve_inputs
from edgeadapt.models.loading import transformers_models
from edgeadapt.models.loading.architectures import (
    Architecture,
    build_from_python_file,
    get_timm_config,
)
from edgeadapt.models.loading.checkpoints import Checkpoint, read_checkpoint
from edgeadapt.models.loading.hub import download_config, download_model_files
from edgeadapt.models.loading.model_spec import ModelKind, parse_model_spec
from edgeadapt.models.loading.serialization import (
    TRAINING_RECORD_FILE,
    find_directory_weights,
    is_transformers_config,
    read_bundle_network,
    read_config_fields,
    read_directory_config,
)
from edgeadapt.models.loading.weights import load_weights
from edgeadapt.models.state_dict import get_stored_state
from edgeadapt_exporters.bundle.layout import is_bundle
from edgeadapt_exporters.graph.onnx_subgraph import OnnxSubgraphModule
from edgeadapt_runtime.errors import EdgeAdaptError, format_option
from edgeadapt_runtime.utils.text import summarize_error

# The output counts of ImageNet-1k, ImageNet-12k, and the 21k and 22k variants.
IMAGENET_CLASS_COUNTS = {1000, 1001, 11221, 11821, 21841, 21843}
_GOLDFISH_SYNSET = "n01443537"
_ALL_INPUT_OPTIONS = ("size", *NORMALIZATION_OPTIONS)
_INPUT_TRANSFORM_NOTE = (
    "The network runs with transform_input=True, as torchvision's pretrained weights do. If yours "
    'was trained from scratch, use a model directory with "model_args": {"transform_input": false}.'
)


@dataclass(frozen=True)
class ResolvedModel:
    """A module with its weights loaded, and what its source says about it.

    Attributes:
        body: The module. It is never the caller's own object.
        architecture: How to rebuild it, if it comes from a library.
        config: Its input settings.
        labels: Its class names, if they are known.
        head: A bundle's adapted head, which replaces the final layer of `body`.
        feature_tap: The intermediate layer that this head also reads, if any.
        auxiliary: The second backbone that it also reads, if any.
        is_backbone: Whether it is a generic pretrained network, whose classes are to be replaced.
        had_sigmoids: Whether several final sigmoids were removed from `body` on import.
        is_softmax_trained: Whether `fit` or `train` trained it, ignoring any final activation.
        bundle_directory: The bundle that the weights come from, if any.
        note: A message about the loading that the user should see.
    """

    body: nn.Module
    architecture: Architecture | None = None
    config: PretrainedConfig = field(default_factory=PretrainedConfig)
    labels: Sequence[str] | None = None
    head: nn.Module | None = None
    feature_tap: FeatureTap | None = None
    auxiliary: AuxiliaryNetwork | None = None
    is_backbone: bool = False
    had_sigmoids: bool = False
    is_softmax_trained: bool = False
    bundle_directory: Path | None = None
    note: str | None = None


def resolve_model(
    model: ModelArgument,
    weights: Path | None,
    options: InputOptions,
    *,
    keep_imagenet_classes: bool = False,
) -> ResolvedModel:
    """Build the module that `model` specifies, and load its weights.

    Args:
        model: An `nn.Module`, which is copied, or any form that `parse_model_spec` accepts.
        weights: Replaces the model's own weights. A checkpoint file or, for a model defined by
            code or an ONNX file, a bundle or a directory written by `train`.
        options: The caller's input options, which are needed to run an ONNX file.
        keep_imagenet_classes: Whether a model with ImageNet's class names is a classifier of
            those, instead of a backbone.

    Raises:
        EdgeAdaptError: If the model cannot be built, or the weights do not match it.
    """
    resolved = _resolve_by_kind(model, weights, options)
    if keep_imagenet_classes or resolved.is_softmax_trained:
        return resolved
    if not _are_imagenet_labels(resolved.labels or []):
        return resolved
    return replace(
        resolved, config=resolved.config.without_center_crop(), labels=None, is_backbone=True
    )


def _are_imagenet_labels(labels: Sequence[str]) -> bool:
    """Look for ImageNet-1k's second class, which is the third if a background class is first."""
    return len(labels) in IMAGENET_CLASS_COUNTS and any(
        "goldfish" in label.lower() or label == _GOLDFISH_SYNSET for label in labels[1:3]
    )


def _resolve_by_kind(
    model: ModelArgument, weights: Path | None, options: InputOptions
) -> ResolvedModel:
    if isinstance(model, nn.Module):
        return _resolve_module(_copy_module(model), weights)
    spec = parse_model_spec(model)
    match spec.kind:
        case ModelKind.PYTHON_FILE:
            assert spec.function_name is not None
            return _resolve_module(build_from_python_file(spec.path, spec.function_name), weights)
        case ModelKind.BUNDLE:
            if weights is not None:
                raise EdgeAdaptError(
                    f"The bundle {spec.path} has its own weights. Omit {format_option('weights')}."
                )
            return _resolve_bundle(spec.path)
        case ModelKind.DIRECTORY:
            return _resolve_any_directory(spec.path, weights, spec.text)
        case ModelKind.REPOSITORY:
            return _resolve_repository(spec.name, weights)
        case ModelKind.ONNX:
            return _resolve_onnx(spec.path, weights, options)
        case ModelKind.OTHER_FILE if spec.path.suffix == ".py":
            example = format_option("model", f"{spec.path}:FUNCTION")
            raise EdgeAdaptError(f"Specify the function that builds the network: {example}.")
        case ModelKind.OTHER_FILE:
            raise EdgeAdaptError(
                f"{spec.path} is a file. Name the architecture with {format_option('model')}, and "
                f"pass this file as {format_option('weights')}."
            )
        case _:
            return _resolve_library_model(Architecture(spec.library, spec.name), weights)


def _resolve_module(body: nn.Module, weights: Path | None) -> ResolvedModel:
    if weights is not None and is_bundle(weights):
        return _resolve_bundle(weights, body)
    if weights is not None and weights.is_dir():
        return _resolve_directory(weights, None, body)
    checkpoint = read_checkpoint(weights) if weights else None
    note = load_weights(body, checkpoint, weights) if checkpoint else None
    timm_config = get_timm_config(body)
    config = PretrainedConfig.from_timm(timm_config)
    labels = timm_config.get("label_names")
    if not labels:
        config = replace(config.without_center_crop(), assumed_options=_ALL_INPUT_OPTIONS)
    if checkpoint and checkpoint.labels:
        labels = checkpoint.labels
    return ResolvedModel(body, config=config, labels=labels, note=note)


def _resolve_onnx(path: Path, weights: Path | None, options: InputOptions) -> ResolvedModel:
    if not path.is_file():
        raise EdgeAdaptError(
            f"The ONNX file {path} does not exist. Check the path in {format_option('model')}."
        )
    if weights is not None and not weights.is_dir():
        raise EdgeAdaptError(
            f"The ONNX file {path} has its own weights. Omit {format_option('weights')}."
        )
    from edgeadapt.models.onnx_import.loader import load_onnx_model

    if weights is not None and is_bundle(weights):
        stored = resolve_inputs(read_bundle_network(weights).config, options).normalization
        options = InputOptions.select_from(
            options, color=stored.color, mean=stored.mean, std=stored.std
        )
    imported = load_onnx_model(path, options)
    if weights is not None:
        resolved = _resolve_module(imported.body, weights)
    else:
        resolved = ResolvedModel(imported.body, config=imported.config, labels=imported.labels)
    note = None
    if imported.conversion_error:
        note = (
            "Only the head can be trained, because the graph cannot be converted to PyTorch: "
            f"{imported.conversion_error}"
        )
    return replace(resolved, had_sigmoids=imported.has_sigmoids, note=note)


def _resolve_library_model(named: Architecture, weights: Path | None) -> ResolvedModel:
    architecture = named.with_pretrained_arguments()
    if weights is None:
        body = architecture.build(pretrained=True)
        _add_missing_final_layer(body)
        config = architecture.get_pretrained_config(body).without_center_crop()
        return ResolvedModel(body, architecture, config, is_backbone=True)
    transform_note = _INPUT_TRANSFORM_NOTE if architecture != named else None
    checkpoint = read_checkpoint(weights)
    architecture, body = architecture.build_for_checkpoint(checkpoint)
    note = _join_notes(load_weights(body, checkpoint, weights), transform_note)
    config = architecture.get_pretrained_config(body).without_center_crop()
    config = replace(config, assumed_options=_ALL_INPUT_OPTIONS)
    _add_missing_final_layer(body)
    return ResolvedModel(body, architecture, config, checkpoint.labels, note=note)


def _resolve_repository(name: str, weights: Path | None) -> ResolvedModel:
    directory = download_config(name)
    fields = read_config_fields(directory)
    is_transformers = is_transformers_config(fields)
    if is_transformers:  # Reject an unusable model before the long download.
        transformers_models.select_classifier_class(fields, name)
    download_model_files(name, directory, needs_processor=is_transformers)
    return _resolve_any_directory(directory, weights, name)


def _resolve_any_directory(directory: Path, weights: Path | None, name: str) -> ResolvedModel:
    """Load a directory in either layout. `name` is for error messages."""
    fields = read_config_fields(directory)
    if not is_transformers_config(fields):
        return _resolve_directory(directory, weights)
    try:
        return _resolve_transformers_directory(directory, fields, weights, name)
    except EdgeAdaptError:
        raise
    except Exception as error:  # Each model's config and constructor raise their own types.
        raise EdgeAdaptError(
            f"Cannot load {name} with transformers: {summarize_error(error)}. Check that its "
            "config, image processor and weights belong together."
        ) from error


def _resolve_transformers_directory(
    directory: Path, fields: Mapping[str, Any], weights: Path | None, name: str
) -> ResolvedModel:
    class_name = transformers_models.select_classifier_class(fields, name)
    arguments = transformers_models.create_arguments(fields)
    architecture = Architecture("transformers", class_name, arguments)
    config = transformers_models.read_input_config(directory, fields)
    labels = transformers_models.read_labels(fields)
    has_head = True
    note = None
    if weights is None:
        state = read_checkpoint(find_directory_weights(directory)).state_dicts[""]
        body, has_head = transformers_models.load_classifier(class_name, arguments, state)
    else:
        checkpoint = read_checkpoint(weights)
        fitted_architecture, body = architecture.build_for_checkpoint(checkpoint)
        labels = checkpoint.labels or (labels if fitted_architecture == architecture else [])
        architecture = fitted_architecture
        state = checkpoint.state_dicts.get("", {})
        if transformers_models.has_legacy_keys(state, body):
            arguments = architecture.arguments
            body, has_head = transformers_models.load_classifier(class_name, arguments, state)
        else:
            note = load_weights(body, checkpoint, weights)
    class_count = architecture.arguments["num_classes"]
    if not has_head or (not labels and class_count in IMAGENET_CLASS_COUNTS):
        config = config.without_center_crop()
        return ResolvedModel(body, architecture, config, is_backbone=True, note=note)
    is_multi_label = fields.get("problem_type") == "multi_label_classification" and class_count > 1
    return ResolvedModel(body, architecture, config, labels, had_sigmoids=is_multi_label, note=note)


def _resolve_directory(
    directory: Path, weights: Path | None, body: nn.Module | None = None
) -> ResolvedModel:
    """Load a model directory in timm's layout, into `body` if one is given."""
    stored = read_directory_config(directory)
    is_trained = (directory / TRAINING_RECORD_FILE).is_file()
    architecture = stored.architecture if body is None else None
    transform_note = None
    if architecture is not None and not is_trained:  # `train` writes every argument that it used.
        architecture = architecture.with_pretrained_arguments()
        transform_note = _INPUT_TRANSFORM_NOTE if architecture != stored.architecture else None
    if architecture is not None:
        body = architecture.build()
    if body is None:
        raise _create_missing_definition_error(directory)
    weights = weights or find_directory_weights(directory)
    checkpoint = read_checkpoint(weights)
    note = _join_notes(load_weights(body, checkpoint, weights), transform_note)
    labels = checkpoint.labels or stored.labels
    class_count = getattr(body, "num_classes", None)
    is_backbone = not labels and class_count in (0, *IMAGENET_CLASS_COUNTS)
    # The architecture's defaults fill in what the file omits, except for their center crop.
    defaults = get_timm_config(body) | {"crop_mode": None, "crop_pct": None}
    config = PretrainedConfig.from_timm({**defaults, **stored.timm_config})
    if is_backbone:
        config = config.without_center_crop()
    elif not {"mean", "std"} & stored.timm_config.keys():
        assumed_options = tuple(
            name for name in NORMALIZATION_OPTIONS if name not in stored.timm_config
        )
        config = replace(config, assumed_options=assumed_options)
    _add_missing_final_layer(body)
    return ResolvedModel(
        body,
        architecture,
        config,
        labels,
        is_backbone=is_backbone,
        is_softmax_trained=is_trained,
        note=note,
    )


def _resolve_bundle(directory: Path, body: nn.Module | None = None) -> ResolvedModel:
    """Load a bundle's adapted weights, into `body` if one is given."""
    saved = read_bundle_network(directory)
    architecture = saved.architecture if body is None else None
    if architecture is not None:
        body = architecture.build()
        _add_missing_final_layer(body)
    if body is None:
        raise _create_missing_definition_error(directory)
    state = saved.body_state
    if isinstance(body, OnnxSubgraphModule) and all(key.startswith("head.") for key in state):
        state = get_stored_state(body) | state  # The fit froze the trunk, so the file's is current.
    load_weights(body, Checkpoint({"": state}), directory)
    return ResolvedModel(
        body,
        architecture,
        saved.config,
        saved.labels,
        saved.head,
        saved.feature_tap,
        saved.auxiliary,
        is_softmax_trained=True,
        bundle_directory=directory,
    )


def _join_notes(*notes: str | None) -> str | None:
    return " ".join(filter(None, notes)) or None


def _create_missing_definition_error(directory: Path) -> EdgeAdaptError:
    return EdgeAdaptError(
        f"{directory} was made from your own code or ONNX file, which it does not contain. Pass "
        f"that again, as {format_option('model', 'FILE.py:FUNCTION')} or "
        f"{format_option('model', 'FILE.onnx')}, with {format_option('weights', directory)}."
    )


def _add_missing_final_layer(body: Any) -> None:
    """Give a feature-only timm model a placeholder layer, whose input marks the features."""
    if getattr(body, "num_classes", None) == 0:
        body.reset_classifier(2)


def _copy_module(module: nn.Module) -> nn.Module:
    """Return a deep copy of `module` without its `torch.compile` or data-parallel wrapper."""
    module = getattr(module, "_orig_mod", module)
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        module = module.module
    try:
        return copy.deepcopy(module)
    except Exception as error:  # The user's code may raise anything.
        raise EdgeAdaptError(
            f"Cannot copy the module, which must not be modified: {summarize_error(error)}. "
            "Pass it as FILE.py:FUNCTION with its weights instead."
        ) from error
