"""Read and write the two stored forms of a PyTorch model.

- A bundle's `private/network.safetensors`, from which a later fit can start. Its tensor keys have
  the prefixes `body.`, `head.` and `auxiliary.`; see `edgeadapt.models.state_dict`.
- A model directory in timm's layout, which `train` writes.
"""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

from edgeadapt.config import InputOptions
from edgeadapt.data.class_names import convert_to_class_names
from edgeadapt.models.auxiliary import AuxiliaryNetwork
from edgeadapt.models.classifier import ImageClassifier
from edgeadapt.models.feature_tap import FeatureTap
from edgeadapt.models.head_extraction import attach_source_head
from edgeadapt.models.heads import create_head_from_state
from edgeadapt.models.input_config import PretrainedConfig, resolve_inputs
from edgeadapt.models.loading.architectures import Architecture
from edgeadapt.models.loading.model_spec import CONFIG_FILE, WEIGHT_FILES
from edgeadapt.models.loading.weights import resize_output_layer
from edgeadapt.models.normalization import Normalization
from edgeadapt.models.state_dict import (
    StateDict,
    clone_state_dict,
    extract_by_prefix,
    load_stored_state,
)
from edgeadapt_exporters.bundle.layout import WEIGHTS_FILE, WEIGHTS_METADATA_KEY, get_private_file
from edgeadapt_runtime.bundle.manifest import read_variants
from edgeadapt_runtime.bundle.schema import create_damaged_bundle_error
from edgeadapt_runtime.errors import EdgeAdaptError
from edgeadapt_runtime.image.preprocessing import Preprocessing
from edgeadapt_runtime.utils.text import summarize_error

TRAINING_RECORD_FILE = "training.json"
_LABEL_KEYS = ("label_names", "labels")  # Older timm releases wrote the second.


@dataclass(frozen=True)
class SavedNetwork:
    """The PyTorch model stored in a bundle.

    Attributes:
        architecture: How to rebuild the body, or None if it came from the user's code or ONNX file.
        body_state: The body's weights.
        head: The adapted head.
        feature_tap: The intermediate layer that the head also reads, or None.
        auxiliary: The second backbone that the head also reads, or None.
        labels: The class names.
        config: The bundle's input settings.
    """

    architecture: Architecture | None
    body_state: StateDict
    head: nn.Module
    feature_tap: FeatureTap | None
    auxiliary: AuxiliaryNetwork | None
    labels: list[str]
    config: PretrainedConfig


@dataclass(frozen=True)
class DirectoryConfig:
    """The contents of a model directory's `config.json`.

    Attributes:
        architecture: How to build the network, or None if it came from the user's code or ONNX
            file.
        labels: The class names. Empty if the file has none.
        timm_config: The file's `pretrained_cfg`, which may be partial.
    """

    architecture: Architecture | None
    labels: list[str]
    timm_config: Mapping[str, Any]


def write_bundle_network(
    bundle_directory: Path, network: ImageClassifier, architecture: Architecture | None
) -> None:
    """Write the weights of `network`, which must be on the CPU, into a bundle."""
    metadata: dict[str, Any] = {
        "architecture": None if architecture is None else architecture.to_json(),
        "normalisation": network.normalization.to_json(),
    }
    if tap := network.feature_tap:
        metadata["feature_tap"] = {"layer": tap.layer_name, "grid": tap.grid_side}
    if auxiliary := network.auxiliary:
        metadata["auxiliary"] = {
            "architecture": auxiliary.architecture,
            "normalisation": auxiliary.network.normalization.to_json(),
            "size": auxiliary.size,
        }
    state = clone_state_dict(network)
    content = safetensors.torch.save(state, {WEIGHTS_METADATA_KEY: json.dumps(metadata)})
    (bundle_directory / WEIGHTS_FILE).write_bytes(content)


def read_bundle_network(bundle_directory: Path) -> SavedNetwork:
    """Read what `write_bundle_network` wrote, with the bundle's labels and preprocessing.

    Raises:
        BundleError: If the bundle is corrupt, or is a deployment copy without private files.
    """
    path = get_private_file(bundle_directory, WEIGHTS_FILE)
    model_metadata = read_variants(bundle_directory)["fp32"].verify()
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = json.loads(file.metadata()[WEIGHTS_METADATA_KEY])
        state = safetensors.torch.load_file(path)
        architecture_fields = metadata["architecture"]
        normalization = Normalization.from_json(metadata["normalisation"])
        tap = metadata.get("feature_tap")
        return SavedNetwork(
            architecture=architecture_fields and Architecture.from_json(architecture_fields),
            body_state=extract_by_prefix("body.", state),
            head=create_head_from_state(extract_by_prefix("head.", state)),
            feature_tap=tap and FeatureTap(tap["layer"], tap["grid"]),
            auxiliary=_build_auxiliary(metadata.get("auxiliary"), state),
            labels=list(model_metadata.labels),
            config=PretrainedConfig.from_inputs(model_metadata.preprocessing, normalization),
        )
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise create_damaged_bundle_error(path, "cannot be read") from error


def _build_auxiliary(fields: dict[str, Any] | None, state: StateDict) -> AuxiliaryNetwork | None:
    if fields is None:
        return None
    height, width = fields["size"]
    body = Architecture.from_json(fields["architecture"]).build()
    load_stored_state(body, extract_by_prefix("auxiliary.network.body.", state))
    network = ImageClassifier(body, Normalization.from_json(fields["normalisation"]), width)
    attach_source_head(network, height, width)
    network.head = nn.Identity()
    return AuxiliaryNetwork(network, (height, width), fields["architecture"])


def write_model_directory(
    directory: Path,
    network: ImageClassifier,
    architecture: Architecture | None,
    preprocessing: Preprocessing,
    labels: list[str],
) -> None:
    """Write `config.json` and `model.safetensors` in timm's layout.

    Args:
        directory: An existing directory.
        network: A model on the CPU with a linear head. The head is copied into the final layer of
            `network.body`, which modifies the body.
        architecture: How to rebuild the body, if that is known.
        preprocessing: The preprocessing that the model was trained with.
        labels: The class names.
    """
    assert network.final_layer_name is not None
    resize_output_layer(network.body, network.final_layer_name, len(labels))
    final_layer = network.body.get_submodule(network.final_layer_name)
    for name, head_parameter in network.head.named_parameters():
        parameter = final_layer.get_parameter(name)
        parameter.data.copy_(head_parameter.view_as(parameter))
    weights = safetensors.torch.save(clone_state_dict(network.body))
    (directory / WEIGHT_FILES[0]).write_bytes(weights)

    arguments = architecture.arguments if architecture else {}
    fields: dict[str, Any] = {
        "library": architecture.library if architecture else None,
        "architecture": architecture.name.partition(".")[0] if architecture else None,
        "model_args": {name: value for name, value in arguments.items() if name != "num_classes"},
        "num_classes": len(labels),
        "label_names": labels,
        "pretrained_cfg": (
            PretrainedConfig.from_inputs(preprocessing, network.normalization).to_timm()
        ),
    }
    if preprocessing.box_margin:  # timm rejects unknown keys in `pretrained_cfg`.
        fields["box_margin"] = preprocessing.box_margin
    text = json.dumps(fields, indent=2, default=os.fspath)
    (directory / CONFIG_FILE).write_text(text, encoding="utf-8")


def read_config_fields(directory: Path) -> dict[str, Any]:
    """Return the JSON object in a model directory's `config.json`.

    Raises:
        EdgeAdaptError: If the file is missing or invalid.
    """
    try:
        return dict(json.loads((directory / CONFIG_FILE).read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise _create_config_error(directory, error) from error


def is_transformers_config(fields: Mapping[str, Any]) -> bool:
    """Return whether a config is in transformers' layout. Its timm wrapper also writes timm's."""
    return "model_type" in fields and "architecture" not in fields


def read_directory_config(directory: Path) -> DirectoryConfig:
    """Read and validate the `config.json` that timm or `write_model_directory` wrote.

    Raises:
        EdgeAdaptError: If the file is missing or invalid.
    """
    fields = read_config_fields(directory)
    try:
        timm_config = dict(fields.get("pretrained_cfg", fields))
        timm_config["box_margin"] = fields.get("box_margin", 0.0)
        arguments = {"num_classes": fields["num_classes"]} if "num_classes" in fields else {}
        arguments |= fields.get("model_args") or {}
        library = fields.get("library", "timm")
        name = fields["architecture"]
        if library == "timm":
            _reconcile_input_size(timm_config, arguments)
        label_lists = (table.get(key) for table in (fields, timm_config) for key in _LABEL_KEYS)
        labels = convert_to_class_names(next(filter(None, label_lists), []))
        resolve_inputs(PretrainedConfig.from_timm(timm_config), InputOptions())  # Validates it.
    except (ValueError, KeyError, AttributeError, TypeError) as error:
        raise _create_config_error(directory, error) from error
    architecture = Architecture(library, name, arguments) if name else None
    return DirectoryConfig(architecture, labels, timm_config)


def _reconcile_input_size(timm_config: dict[str, Any], arguments: dict[str, Any]) -> None:
    """Make `input_size` and the constructor's arguments agree, in place.

    The arguments take priority, because timm has saved the pretrained model's `input_size` with
    fine-tuned models.
    """
    input_size = timm_config.get("input_size")
    if not input_size or len(input_size) != 3:
        return
    channel_count, *sides = input_size
    if channel_count == 1:
        arguments.setdefault("in_chans", 1)
    if timm_config.get("fixed_input_size"):
        arguments.setdefault("img_size", sides)
    size = arguments.get("img_size")
    if size and not arguments.get("dynamic_img_size"):
        sides = [size] * 2 if isinstance(size, int) else size
    timm_config["input_size"] = [arguments.get("in_chans", channel_count), *sides]


def _create_config_error(directory: Path, error: Exception) -> EdgeAdaptError:
    cause = f"it has no {error}" if isinstance(error, KeyError) else summarize_error(error)
    return EdgeAdaptError(
        f"Cannot use {directory / CONFIG_FILE}: {cause}. A model directory contains the "
        f"{CONFIG_FILE} and {WEIGHT_FILES[0]} of timm or transformers."
    )


def find_directory_weights(directory: Path) -> Path:
    """Return a model directory's weights file, or the expected path if it has none."""
    paths = [directory / name for name in WEIGHT_FILES]
    return next((path for path in paths if path.exists()), paths[0])
