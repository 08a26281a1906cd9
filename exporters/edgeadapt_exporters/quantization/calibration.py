"""Collect activation statistics by running an fp32 graph on calibration images."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from edgeadapt_runtime.backends.onnxruntime_cpu import OnnxRuntimeCpuEngine
from edgeadapt_runtime.utils.types import Array, Uint8Array


@dataclass(frozen=True)
class QuantizationParameters:
    """A quantized tensor represents `scale` times an integer from `min_level` to `max_level`.

    The levels are relative to the zero point.
    """

    scale: float
    min_level: float
    max_level: float


def compute_activation_absmax(
    model: ir.Model, values: Iterable[ir.Value], images: Uint8Array
) -> dict[ir.Value, float]:
    """Return the maximum absolute value of each float32 feature map among `values`.

    Vectors are omitted. They belong to the head, which stays in fp32 because it takes negligible
    time and determines the margins between classes.

    Args:
        model: The fp32 model.
        values: Values in its graph. Those that no node computes are omitted.
        images: uint8 calibration images, shape (N, H, W, 3).
    """
    absmax: dict[ir.Value, float] = {}
    for value, activation in _iter_activations(model, values, images):
        if activation.dtype == np.float32 and activation.ndim > 2:
            absmax[value] = max(
                absmax.get(value, 0.0), float(activation.max()), -float(activation.min())
            )
    return absmax


def compute_channel_absmax(
    model: ir.Model, values: Iterable[ir.Value], images: Uint8Array
) -> dict[ir.Value, Array]:
    """Return the maximum absolute value of each channel, shape (channels,), for each of `values`.

    Args:
        model: The fp32 model.
        values: Channels-first values in its graph.
        images: uint8 calibration images, shape (N, H, W, 3).
    """
    absmax: dict[ir.Value, Array] = {}
    for value, activation in _iter_activations(model, values, images):
        maxima = np.abs(activation.reshape(activation.shape[1], -1)).max(1)
        absmax[value] = np.maximum(absmax.get(value, maxima), maxima)
    return absmax


def compute_channel_means(
    model: ir.Model, parameters: Mapping[ir.Value, QuantizationParameters], images: Uint8Array
) -> dict[ir.Value, Array]:
    """Measure the per-channel means of activations before and after quantization.

    Args:
        model: The fp32 model.
        parameters: The quantization parameters of each channels-first value to measure.
        images: uint8 calibration images, shape (N, H, W, 3).

    Returns:
        For each value, shape (2, channels): the fp32 means, then the quantized means.
    """
    means: dict[ir.Value, Any] = dict.fromkeys(parameters, 0)
    for value, activation in _iter_activations(model, parameters, images):
        quantization = parameters[value]
        channels = activation.reshape(activation.shape[1], -1)
        levels = (channels / quantization.scale).round()
        levels = levels.clip(quantization.min_level, quantization.max_level)
        image_means = np.stack([channels.mean(1), quantization.scale * levels.mean(1)])
        means[value] += image_means / len(images)
    return means


def _iter_activations(
    model: ir.Model, values: Iterable[ir.Value], images: Uint8Array
) -> Iterator[tuple[ir.Value, Array]]:
    """Yield each computed value with its activation, for one image at a time."""
    computed_values = [value for value in dict.fromkeys(values) if value.producer() is not None]
    if not computed_values:
        return
    session = OnnxRuntimeCpuEngine(_serialize_with_outputs(model, computed_values))
    names = [str(value.name) for value in computed_values]
    for image in images:
        activations = session.infer_outputs(names, image[np.newaxis])
        yield from zip(computed_values, activations, strict=True)


def _serialize_with_outputs(model: ir.Model, values: Iterable[ir.Value]) -> bytes:
    """Serialize `model` with `values` as additional graph outputs, and leave it unchanged."""
    outputs = model.graph.outputs
    original_count = len(outputs)
    outputs.extend([value for value in values if not value.is_graph_output()])
    try:
        return ir.to_proto(model).SerializeToString()
    finally:
        while len(outputs) > original_count:
            outputs.pop()
