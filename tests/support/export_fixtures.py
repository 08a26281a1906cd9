"""Helpers shared by the export tests."""

import cv2
import numpy as np

from support.datasets import generate_labeled_images
from support.models import run_fit_without_adaptation

# Larger than the model's input, so that a client has to resize them.
CAMERA_FRAMES = generate_labeled_images(2, size=64)[0]


def get_int8_conv_weights(model):
    """Return the quantized convolution weights among an ONNX model's initializers."""
    return [
        tensor
        for tensor in model.graph.initializer
        if tensor.data_type == tensor.INT8 and len(tensor.dims) == 4
    ]


def fit_with_asymmetric_input(tmp_path, model, color):
    """Return a bundle whose input exposes swapped channels and a swapped width and height."""
    options = {"color": color, "mean": (0.2, 0.5, 0.7), "size": (32, 16)}
    return run_fit_without_adaptation(tmp_path, model, **options).bundle


def resize_camera_frames(width, height):
    """Resize `CAMERA_FRAMES` as a client would, without the product's code."""
    return np.stack(
        [
            cv2.resize(frame, (width, height), interpolation=cv2.INTER_AREA)
            for frame in CAMERA_FRAMES
        ]
    )
