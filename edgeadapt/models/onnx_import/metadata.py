"""Read an ONNX classifier's preprocessing and class names from the file."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from edgeadapt.data.class_names import CLASS_NAME_KEYS, convert_to_class_names, parse_literal
from edgeadapt.models.input_config import IMAGENET_MEAN, IMAGENET_STD, PretrainedConfig
from edgeadapt.models.normalization import Normalization
from edgeadapt.models.onnx_import.input_spec import OnnxInputSpec
from edgeadapt_runtime.bundle.metadata import ModelMetadata
from edgeadapt_runtime.bundle.schema import INFO_KEY
from edgeadapt_runtime.errors import EdgeAdaptError

_ZERO_MEAN = (0.0, 0.0, 0.0)
# With a zero mean, these give pixel values from 0 to 1, and from 0 to 255.
_UNIT_RANGE_STD = (1.0, 1.0, 1.0)
_BYTE_RANGE_STD = (1 / 255, 1 / 255, 1 / 255)
# The values of ONNX's own image metadata, in lower case. A pixel range maps to (mean, std).
_PIXEL_FORMAT_COLORS = {"rgb8": "rgb", "bgr8": "bgr"}
_NOMINAL_PIXEL_RANGES = {
    "nominalrange_0_255": (_ZERO_MEAN, _BYTE_RANGE_STD),
    "nominalrange_16_235": ((-16 / 219,) * 3, (1 / 219,) * 3),
    "normalized_0_1": (_ZERO_MEAN, _UNIT_RANGE_STD),
    "normalized_1_1": ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
}
# Geti and OpenVINO's Model API prefix their metadata keys with this.
_GETI_KEY_PREFIX = "model_info "
_GETI_RESIZE_MODES = {"crop": "center", "fit_to_window": "pad", "fit_to_window_letterbox": "pad"}
_PREPROCESSING_OPERATORS = ("Mul", "Div", "Sub", "Add", "Transpose", "Cast", "Identity")
# A graph that first divides or shifts its input by more than this expects values from 0 to 255.
_MIN_BYTE_RANGE_CONSTANT = 40


def read_config_and_labels(
    model: onnx.ModelProto, input_spec: OnnxInputSpec, path: Path
) -> tuple[PretrainedConfig, list[str]]:
    """Return the input settings that the file determines, and its class names, if it has any.

    Raises:
        EdgeAdaptError: If the metadata describes a multi-label or hierarchical model.
    """
    properties = {entry.key: entry.value for entry in model.metadata_props}
    if INFO_KEY in properties:  # Exported by edgeadapt, so the graph normalizes its own input.
        metadata = ModelMetadata.from_json(properties[INFO_KEY], path)
        normalization = Normalization("rgb", _ZERO_MEAN, _BYTE_RANGE_STD)
        config = PretrainedConfig.from_inputs(metadata.preprocessing, normalization)
        return config, list(metadata.labels)
    model_info = {
        key.removeprefix(_GETI_KEY_PREFIX): value
        for key, value in properties.items()
        if key.startswith(_GETI_KEY_PREFIX)
    }
    for kind in ("multilabel", "hierarchical"):
        if model_info.get(kind, "").lower() == "true":
            raise EdgeAdaptError(
                f"{path} is a {kind} model, but a bundle predicts one class per image. Export a "
                "single-label classifier instead."
            )
    size: Any = (input_spec.height, input_spec.width)
    if not all(size):
        size = parse_literal(properties.get("imgsz", ""))
    config = PretrainedConfig(has_default_scaling=not input_spec.channels_last)
    if isinstance(size, tuple | list) and len(size) == 2 and all(size):
        config = replace(config, input_size=(input_spec.channel_count, *size))

    if model_info.get("mean_values") or model_info.get("scale_values"):
        config = _apply_geti_metadata(config, model_info)
    elif properties.get("author") == "Ultralytics":
        # Its predictor takes the center square, but stretches the frame to a non-square size.
        is_square = config.input_size is None or config.input_size[1] == config.input_size[2]
        resize = "center" if is_square else "squash"
        config = replace(config, color="rgb", mean=_ZERO_MEAN, std=_UNIT_RANGE_STD, resize=resize)
    elif properties.keys() >= {"stride", "names"}:  # YOLOv5 writes these two keys and no author.
        config = replace(config, color="rgb", mean=IMAGENET_MEAN, std=IMAGENET_STD, resize="center")
    else:
        config = _apply_image_metadata(config, properties)
    if config.mean is None and _expects_byte_range(model, input_spec):
        config = replace(config, mean=_ZERO_MEAN, std=_BYTE_RANGE_STD)
    if input_spec.channel_count == 1:
        config = replace(config, color="gray")
    if config.color is None:
        config = replace(config, assumed_options=("color",))
    return config, _read_class_names(properties, model_info)


def _apply_geti_metadata(
    config: PretrainedConfig, model_info: Mapping[str, str]
) -> PretrainedConfig:
    """Add Model API's preprocessing, which is (pixel - mean_values) / scale_values."""
    mean = [float(value) for value in model_info.get("mean_values", "").split()] or [0.0]
    std = [float(value) for value in model_info.get("scale_values", "").split()] or [1.0]
    max_pixel_value = 1 if model_info.get("intensity_mode") == "scale_to_unit" else 255
    # Geti trains classifiers on RGB. For other producers, the flag is relative to an unknown order.
    is_rgb = model_info.get("reverse_input_channels", "").lower() in ("true", "yes") or bool(
        model_info.keys() & {"otx_version", "getitune_version"}
    )
    return replace(
        config,
        color="rgb" if is_rgb else None,
        mean=[value / max_pixel_value for value in mean],
        std=[value / max_pixel_value for value in std],
        resize=_GETI_RESIZE_MODES.get(model_info.get("resize_type", ""), "squash"),
    )


def _apply_image_metadata(
    config: PretrainedConfig, properties: Mapping[str, str]
) -> PretrainedConfig:
    """Add the channel order and the pixel range from ONNX's own `Image.*` keys."""
    values = {key.lower(): value.lower() for key, value in properties.items()}
    mean, std = _NOMINAL_PIXEL_RANGES.get(values.get("image.nominalpixelrange", ""), (None, None))
    color = _PIXEL_FORMAT_COLORS.get(values.get("image.bitmappixelformat", ""))
    return replace(config, color=color, mean=mean, std=std)


def _expects_byte_range(model: onnx.ModelProto, input_spec: OnnxInputSpec) -> bool:
    """Return whether the graph takes bytes, or starts by normalizing values from 0 to 255."""
    if input_spec.element_type == onnx.TensorProto.UINT8:
        return True
    initializers = {tensor.name: tensor for tensor in model.graph.initializer}
    value_name = input_spec.name
    for node in model.graph.node:
        if value_name not in node.input:
            continue
        if node.op_type not in _PREPROCESSING_OPERATORS:
            return False
        if constant_names := set(node.input) & initializers.keys():
            operand = onnx.numpy_helper.to_array(initializers[constant_names.pop()])
            magnitude = float(abs(operand).max())
            if node.op_type in ("Mul", "Div") and magnitude != 1:
                divisor = magnitude if node.op_type == "Div" else 1 / magnitude
                return divisor > _MIN_BYTE_RANGE_CONSTANT
            if magnitude > _MIN_BYTE_RANGE_CONSTANT:
                return True
        value_name = node.output[0]
    return False


def _read_class_names(properties: Mapping[str, str], model_info: Mapping[str, str]) -> list[str]:
    """Return the class names, or an empty list if there are none or an index is missing."""
    text = next((properties[key].strip() for key in CLASS_NAME_KEYS if key in properties), None)
    if not text:
        names = model_info.get("labels", "").split()
    elif not isinstance(names := parse_literal(text), dict | list | tuple):
        names = text.splitlines() if "\n" in text else text.split(",")
    try:
        return convert_to_class_names(names)
    except ValueError:
        return []
