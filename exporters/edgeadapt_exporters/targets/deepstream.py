"""Write a bundle's fp32 model as a classifier for DeepStream's nvinfer plugin."""

from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from edgeadapt_exporters.graph.editing import add_node, finalize_model, get_constant_array
from edgeadapt_exporters.targets.config_files import (
    check_server_directory,
    encode_label_file,
    write_server_directory,
)
from edgeadapt_runtime.bundle.manifest import Variant
from edgeadapt_runtime.bundle.metadata import ModelMetadata
from edgeadapt_runtime.errors import EdgeAdaptError, format_option
from edgeadapt_runtime.image.preprocessing import Preprocessing

_CONFIG_FILE = "config_infer.txt"


def check_deepstream_target(fp32_variant: Variant, output_directory: Path) -> None:
    """Raise the `EdgeAdaptError` that `write_deepstream_model` would, without writing anything."""
    metadata = fp32_variant.verify()
    _check_preprocessing(metadata.preprocessing)
    _encode_labels(metadata)
    check_server_directory(output_directory, _CONFIG_FILE)


def write_deepstream_model(fp32_variant: Variant, output_directory: Path) -> Path:
    """Write the model, the label file and the nvinfer configuration.

    Args:
        fp32_variant: The bundle's fp32 model.
        output_directory: An absent, empty or previously generated directory.

    Returns:
        The path of the configuration file.

    Raises:
        EdgeAdaptError: nvinfer cannot represent the model's preprocessing or class names, or
            `output_directory` contains other files.
    """
    metadata = fp32_variant.verify()
    preprocessing = metadata.preprocessing
    _check_preprocessing(preprocessing)
    model = ir.load(fp32_variant.path)
    model.metadata_props.clear()
    # nvinfer would interpret every output as a set of class scores.
    while len(model.graph.outputs) > 1:
        model.graph.outputs.pop()
    mean = _convert_input_to_planar_float(model.graph, preprocessing.height, preprocessing.width)
    # The name includes the checksum because nvinfer reuses any engine built for the same name.
    model_file = f"model-{fp32_variant.checksum[:12]}.onnx"
    files = {
        model_file: finalize_model(model).SerializeToString(),
        "labels.txt": _encode_labels(metadata),
    }
    write_server_directory(output_directory, _CONFIG_FILE, _format_config(model_file, mean), files)
    return output_directory / _CONFIG_FILE


def _check_preprocessing(preprocessing: Preprocessing) -> None:
    if preprocessing.crop or preprocessing.resize != "squash" or preprocessing.crop_pct != 1:
        raise EdgeAdaptError(
            "nvinfer cannot crop or pad a frame as this model requires. For DeepStream, fit with "
            f"{format_option('resize', 'squash')} and without {format_option('crop')}, and crop "
            "earlier in the pipeline."
        )
    if preprocessing.box_margin:
        raise EdgeAdaptError(
            "nvinfer crops a detector's boxes without a margin. For DeepStream, fit with "
            f"{format_option('box_margin', 0)}."
        )


def _encode_labels(metadata: ModelMetadata) -> bytes:
    return encode_label_file(metadata.labels, ";", "DeepStream")


def _convert_input_to_planar_float(graph: ir.Graph, height: int, width: int) -> list[float]:
    """Replace the uint8 NHWC input and its `Cast, Sub` with a mean-subtracted float NCHW input.

    Returns:
        The per-channel mean, which nvinfer must now subtract.
    """
    image = graph.inputs[0]
    cast = image.consumers()[0]
    subtract = cast.outputs[0].consumers()[0]
    offsets = get_constant_array(subtract.inputs[1])
    assert offsets is not None
    image.type = ir.TensorType(ir.DataType.FLOAT)
    image.shape = ir.Shape(["batch", 3, height, width])
    channels_last = add_node(graph, "Transpose", [image], perm=[0, 2, 3, 1])
    subtract.outputs[0].replace_all_uses_with(channels_last)
    return offsets[0].tolist()


def _format_config(model_file: str, mean: Sequence[float]) -> str:
    offsets = ";".join(f"{value:.9g}" for value in mean)
    return f"""\
[property]
onnx-file={model_file}
model-engine-file={model_file}_b1_gpu0_fp32.engine
labelfile-path=labels.txt
gie-unique-id=1
batch-size=1
# An fp32 classifier on full frames. Set process-mode=2 to classify a detector's boxes.
network-type=1
network-mode=0
process-mode=1
classifier-threshold=0
# With process-mode=2 behind a tracker, classify each object again on every frame. By default, an
# object keeps its first label until its box grows by 20%. N skips N frames between inferences.
secondary-reinfer-interval=0
# RGB input minus the mean. The model divides by the standard deviation itself.
model-color-format=0
net-scale-factor=1
offsets={offsets}
# Downscale the full frame on the GPU by averaging. The default filter is nearest-neighbor.
maintain-aspect-ratio=0
scaling-compute-hw=1
scaling-filter=3
"""
