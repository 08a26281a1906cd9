"""The parts that the hand-written deployments share: ONNX export and float preprocessing."""

import warnings
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnx_ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch import nn

from edgeadapt_runtime.image.discovery import iter_images

BASELINE_INPUT_NAME = "input"
BASELINE_OUTPUT_NAME = "logits"
BASELINE_INPUT_SHAPE = (1, 3, 224, 224)
# Linear interpolation is faster, but it skips pixels when downscaling. edgeadapt antialiases.
INTERPOLATIONS = {"linear (aliases)": cv2.INTER_LINEAR, "area": cv2.INTER_AREA}

_IMAGENET_MEAN = 255 * np.array([0.485, 0.456, 0.406], np.float32).reshape(3, 1, 1)
_IMAGENET_INVERSE_STD = 1 / (255 * np.array([0.229, 0.224, 0.225], np.float32)).reshape(3, 1, 1)

# Maps a float32 input of shape BASELINE_INPUT_SHAPE to logits of shape (1, class_count).
InferenceFunction = Callable[[np.ndarray], np.ndarray]


def export_baseline_model(model: nn.Module) -> onnx.ModelProto:
    """Export a classifier for fast inference: a static batch size of 1, and BatchNorm folded.

    Raises:
        RuntimeError: The exporter left BatchNorm layers, which would slow the baseline down.
    """
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            model.eval(),
            (torch.zeros(BASELINE_INPUT_SHAPE),),
            input_names=[BASELINE_INPUT_NAME],
            output_names=[BASELINE_OUTPUT_NAME],
            optimize=True,
            verbose=False,
        )
    assert program is not None
    _restore_global_pooling(program.model.graph)
    RemoveUnusedNodesPass()(program.model)
    onnx_model = program.model_proto
    batchnorm_count = sum(node.op_type == "BatchNormalization" for node in onnx_model.graph.node)
    if batchnorm_count:
        raise RuntimeError(f"The exporter left {batchnorm_count} BatchNorm layers unfolded.")
    return onnx_model


def _restore_global_pooling(graph: onnx_ir.Graph) -> None:
    """Express the head's pooling as GlobalAveragePool and Flatten.

    The exporter emits ReduceMean and Reshape. ONNX Runtime has no ReduceMean kernel for its blocked
    layout (NCHWc), so it would reorder the whole feature map first.
    """
    pooling_node = [node for node in graph if node.op_type == "ReduceMean"][-1]
    reshape_node = [node for node in graph if node.op_type == "Reshape"][-1]
    pooled_shape = pooling_node.outputs[0].shape
    if pooled_shape is None or pooled_shape[2:] != (1, 1):
        raise RuntimeError(f"The last ReduceMean has shape {pooled_shape}, expected (1, C, 1, 1).")
    for node, op_type in ((pooling_node, "GlobalAveragePool"), (reshape_node, "Flatten")):
        node.op_type = op_type
        node.attributes.clear()
        node.resize_inputs(1)


def read_bgr_image(path: Path) -> np.ndarray:
    """Decode an image file with OpenCV, as uint8 BGR of shape (H, W, 3)."""
    image = cv2.imread(str(path))
    if image is None:
        raise ValueError(f"OpenCV cannot read {path}.")
    return image


def load_full_hd_frame(directory: Path) -> np.ndarray:
    """Return the first image under `directory` as a uint8 BGR frame of shape (1080, 1920, 3)."""
    return cv2.resize(read_bgr_image(next(iter_images(directory))), (1920, 1080))


def preprocess_frame(frame: np.ndarray, interpolation: int = cv2.INTER_LINEAR) -> np.ndarray:
    """Convert a uint8 BGR frame to normalized float32 RGB of shape BASELINE_INPUT_SHAPE."""
    image = cv2.resize(frame, BASELINE_INPUT_SHAPE[2:], interpolation=interpolation)
    channels = np.ascontiguousarray(image.transpose(2, 0, 1)[::-1], np.float32)
    channels -= _IMAGENET_MEAN
    channels *= _IMAGENET_INVERSE_STD
    return channels[None]


def predict_class(infer: InferenceFunction, frame: np.ndarray, interpolation: int) -> int:
    """Preprocess a uint8 BGR frame on the host, and return the index of its predicted class."""
    return int(infer(preprocess_frame(frame, interpolation)).argmax())
