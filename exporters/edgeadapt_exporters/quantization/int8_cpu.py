"""Static int8 quantization for CPUs, in Q/DQ format: uint8 activations and 7-bit weights."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnxruntime import quantization

from edgeadapt_exporters.graph.editing import finalize_model, get_nodes_from_conv
from edgeadapt_exporters.quantization.calibration import (
    QuantizationParameters,
    compute_channel_means,
)
from edgeadapt_exporters.quantization.channel_equalization import equalize_channels
from edgeadapt_exporters.quantization.fold_input_mean import fold_input_mean
from edgeadapt_exporters.quantization.layer_selection import (
    QUANTIZED_OP_TYPES,
    remove_activation_input_quantizers,
    select_nodes,
)
from edgeadapt_exporters.quantization.weight_rounding import correct_bias, round_kernels
from edgeadapt_exporters.utils.temporary_directory import create_temporary_directory
from edgeadapt_runtime.bundle.schema import INPUT_NAME
from edgeadapt_runtime.utils.types import Array, Uint8Array

_MAX_WEIGHT_LEVEL = 64
_MAX_BIAS_LEVEL = 2**31 - 1


class _CalibrationReader(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, images: Uint8Array) -> None:
        self._feeds = ({INPUT_NAME: image[np.newaxis]} for image in images)

    def get_next(self) -> dict[str, Uint8Array] | None:
        return next(self._feeds, None)


def quantize_int8_cpu(
    model_path: Path, calibration_images: Uint8Array, fp32_layer_count: int
) -> onnx.ModelProto:
    """Quantize a model's feature maps and convolution weights for ONNX Runtime and OpenVINO.

    Args:
        model_path: The fp32 ONNX model.
        calibration_images: uint8 images, shape (N, H, W, 3).
        fp32_layer_count: Number of leading convolutions to keep in fp32.

    Returns:
        The quantized model. Its head stays in fp32, as do the layers that `select_nodes` omits.
    """
    fp32_model = ir.from_proto(onnx.load(model_path))
    equalize_channels(fp32_model, calibration_images)
    int8_nodes = set(select_nodes(get_nodes_from_conv(fp32_model.graph, fp32_layer_count)))
    first_convolution = get_nodes_from_conv(fp32_model.graph, 0)[0]
    pixels = fold_input_mean(fp32_model.graph) if first_convolution in int8_nodes else None
    quantized_model = _insert_qdq_nodes(fp32_model, calibration_images, int8_nodes, pixels)
    _refine_convolutions(quantized_model, fp32_model, calibration_images)
    remove_activation_input_quantizers(quantized_model.graph)
    return finalize_model(quantized_model)


def _insert_qdq_nodes(
    model: ir.Model,
    calibration_images: Uint8Array,
    int8_nodes: set[ir.Node],
    pixels: ir.Value | None,
) -> ir.Model:
    """Run ONNX Runtime's calibrator and quantizer. `pixels` is quantized with a scale of 1.

    These are the two steps of `quantize_static`. They are called directly because that function
    leaves temporary copies of the model on disk if the process is killed.
    """
    with create_temporary_directory() as directory, _suppress_root_logger():
        model_path = directory / "float.onnx"
        onnx.save(finalize_model(model), model_path)
        lossless = {"scale": np.array(1, np.float32), "zero_point": np.array(0, np.uint8)}
        overrides = {} if pixels is None else {pixels.name: [lossless]}
        ranges = _calibrate_ranges(model_path, calibration_images)
        quantizer = quantization.QDQQuantizer(
            quantization.quant_utils.load_model_with_shape_infer(model_path),
            per_channel=True,
            # Without VNNI, pairs of products are summed in 16 bits, which 8-bit weights overflow.
            reduce_range=True,
            weight_qType=quantization.QuantType.QInt8,
            # Signed activations are four times slower in ONNX Runtime on x86.
            activation_qType=quantization.QuantType.QUInt8,
            tensors_range=ranges,
            nodes_to_quantize=[],
            nodes_to_exclude=[node.name for node in model.graph if node not in int8_nodes],
            op_types_to_quantize=QUANTIZED_OP_TYPES,
            extra_options={"TensorQuantOverrides": overrides},
        )
        quantized: onnx.ModelProto = quantizer.quantize_model()
        quantizer.model.topological_sort()
    return ir.from_proto(quantized)


def _calibrate_ranges(model_path: Path, calibration_images: Uint8Array) -> object:
    augmented_model_path = str(model_path.with_name("augmented.onnx"))
    calibrator = quantization.create_calibrator(
        model_path, QUANTIZED_OP_TYPES, augmented_model_path
    )
    calibrator.collect_data(_CalibrationReader(calibration_images))
    return calibrator.compute_data()


def _refine_convolutions(
    quantized_model: ir.Model, fp32_model: ir.Model, calibration_images: Uint8Array
) -> None:
    """Round each convolution's weights again with error feedback, and correct its bias."""
    fp32_nodes = {node.name: node for node in fp32_model.graph}
    layers = []
    for node in quantized_model.graph:
        if node.op_type != "Conv" or len(node.inputs) != 3:
            continue
        dequantizers = [
            producer
            for value in node.inputs
            if value and (producer := value.producer()) and producer.op_type == "DequantizeLinear"
        ]
        fp32_inputs = [value for value in fp32_nodes[node.name].inputs if value is not None]
        if len(dequantizers) == 3 and all(value.is_initializer() for value in fp32_inputs[1:]):
            layers.append((dequantizers, fp32_inputs))
    input_parameters = {
        fp32_inputs[0]: _get_activation_parameters(dequantizers[0])
        for dequantizers, fp32_inputs in layers
    }
    input_means = compute_channel_means(fp32_model, input_parameters, calibration_images)
    for dequantizers, fp32_inputs in layers:
        _refine_convolution(dequantizers, fp32_inputs, input_means[fp32_inputs[0]])


def _refine_convolution(
    dequantizers: Sequence[ir.Node], fp32_inputs: Sequence[ir.Value], input_means: Array
) -> None:
    """Overwrite one convolution's integer weights and bias, keeping the quantizer's scales.

    Args:
        dequantizers: The DequantizeLinear nodes of its input, weights and bias.
        fp32_inputs: The same three inputs in the fp32 model.
        input_means: Channel means before and after quantization, shape (2, in_channels).
    """
    _, weight_dequantizer, bias_dequantizer = dequantizers
    weight = _read_initializer(fp32_inputs[1])
    weight_scales = _read_initializer(weight_dequantizer.inputs[1])
    weight_scales = weight_scales.reshape(-1, *[1] * (weight.ndim - 1))
    weight_levels = round_kernels(weight / weight_scales, _MAX_WEIGHT_LEVEL)
    _write_initializer(weight_dequantizer.inputs[0], weight_levels)

    bias = _read_initializer(fp32_inputs[2])
    bias = correct_bias(bias, weight, weight_levels * weight_scales, input_means)
    bias_levels = (bias / _read_initializer(bias_dequantizer.inputs[1])).round()
    bias_levels = bias_levels.clip(-_MAX_BIAS_LEVEL, _MAX_BIAS_LEVEL)
    _write_initializer(bias_dequantizer.inputs[0], bias_levels.astype(np.int32))


def _get_activation_parameters(dequantizer: ir.Node) -> QuantizationParameters:
    scale = float(_read_initializer(dequantizer.inputs[1]))
    zero_point = float(_read_initializer(dequantizer.inputs[2]))
    return QuantizationParameters(scale, -zero_point, 255 - zero_point)


def _read_initializer(value: ir.Value | None) -> Array:
    assert value is not None and value.const_value is not None
    return value.const_value.numpy()


def _write_initializer(value: ir.Value | None, array: Array) -> None:
    assert value is not None
    value.const_value = ir.tensor(array, name=value.name)


@contextlib.contextmanager
def _suppress_root_logger() -> Iterator[None]:
    """Hide the quantizer's inapplicable warnings, and remove the root handler that it installs."""
    disabled_level = logging.root.manager.disable
    handlers = logging.root.handlers[:]
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(disabled_level)
        logging.root.handlers[:] = handlers
