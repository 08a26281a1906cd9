"""Export ONNX classifiers with Keras and Ultralytics, as fixtures for the ONNX import tests.

Neither library is a dependency, so run this in a separate environment:

    pip install tensorflow-cpu tf2onnx ultralytics onnxslim onnxruntime
    python scripts/export_onnx_samples.py DIRECTORY

Then run tests/integration/models/test_onnx_import.py with EDGEADAPT_ONNX_SAMPLES=DIRECTORY.
"""

import os
import sys
from pathlib import Path

CLASSES = ["red lamp", "green lamp", "blue lamp"]


def export_keras_models() -> None:
    """Write three untrained channels-last models to the working directory."""
    import keras
    import numpy as np

    keras.utils.set_random_seed(0)
    images = np.random.default_rng(0).random((32, 64, 64, 3)) * 255
    hidden_layers = [
        keras.layers.Rescaling(1 / 255),
        keras.layers.Conv2D(8, 3, 2, "same", activation="relu"),
        keras.layers.MaxPooling2D(4),
        keras.layers.Flatten(),
        keras.layers.Dense(16, "relu"),
    ]
    arguments = {"input_shape": (64, 64, 3), "weights": None, "classes": 3}
    models = {
        "keras-mobilenetv3": keras.applications.MobileNetV3Small(**arguments),
        "keras-mobilenetv2": keras.applications.MobileNetV2(alpha=0.35, **arguments),
        "keras-sigmoid": keras.Sequential(
            [keras.Input((64, 64, 3)), *hidden_layers, keras.layers.Dense(1, "sigmoid")]
        ),
    }
    for name, model in models.items():
        for layer in model.layers:
            layer.momentum = 0.0
        # One training-mode pass sets the BatchNorm statistics. Without it, the activations of an
        # untrained model vanish.
        model(images / 127.5 - 1 if name.endswith("v2") else images, training=True)
        model.export(f"{name}.onnx", format="onnx")


def export_ultralytics_models() -> None:
    """Write two untrained YOLO classifiers, with class names, to the working directory."""
    import torch
    from ultralytics import YOLO
    from ultralytics.nn.tasks import ClassificationModel

    torch.manual_seed(0)
    for name in ("yolov8n-cls", "yolo11n-cls"):
        yolo = YOLO(f"{name}.yaml")
        yolo.model = ClassificationModel(f"{name}.yaml", nc=3)
        yolo.model.names = dict(enumerate(CLASSES))
        yolo.model.task = "classify"
        yolo.model.args = {"imgsz": 64, "data": ""}
        torch.optim.swa_utils.update_bn([torch.rand(32, 3, 64, 64)], yolo.model)
        yolo.export(format="onnx", imgsz=64)


if __name__ == "__main__":
    os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}
    output_directory = Path(sys.argv[1])
    output_directory.mkdir(parents=True, exist_ok=True)
    os.chdir(output_directory)
    export_ultralytics_models()
    export_keras_models()
