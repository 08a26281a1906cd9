"""Hand-written CPU deployments of a source model: ONNX Runtime fp32, and OpenVINO int8 by NNCF."""

import itertools
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import timm

from edgeadapt_runtime.backends.base import resolve_thread_count
from edgeadapt_runtime.image.discovery import iter_images
from onnx_baseline import (
    BASELINE_INPUT_NAME,
    INTERPOLATIONS,
    InferenceFunction,
    export_baseline_model,
    predict_class,
    preprocess_frame,
    read_bgr_image,
)
from timm_reference import load_timm_model

# OpenVINO and NNCF send usage telemetry if they can import this module.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

_MAX_CALIBRATION_IMAGES = 35


def create_cpu_baselines(
    model: Path | str, calibration_directory: Path, frame: np.ndarray, work_directory: Path
) -> dict[str, Callable[[], object]]:
    """Create a frame-to-label function for each engine and interpolation.

    Args:
        model: A model directory in timm's format, or the name of a pretrained timm model.
        calibration_directory: The images on which NNCF calibrates.
        frame: The uint8 BGR frame that every function classifies, shape (H, W, 3).
        work_directory: Receives the exported model.

    Returns:
        The functions, by "ENGINE, OpenCV INTERPOLATION".
    """
    engines = create_baseline_engines(model, calibration_directory, work_directory)
    return {
        f"{engine_name}, OpenCV {name}": partial(predict_class, infer, frame, interpolation)
        for engine_name, infer in engines.items()
        for name, interpolation in INTERPOLATIONS.items()
    }


def create_baseline_engines(
    model: Path | str, calibration_directory: Path, work_directory: Path
) -> dict[str, InferenceFunction]:
    """Load the source network in each engine, on `$EDGEADAPT_THREADS` threads if that is set.

    The arguments are those of `create_cpu_baselines`. Model files that an earlier call left in
    `work_directory` are reused.
    """
    import onnxruntime
    import openvino

    fp32_path = work_directory / f"{Path(model).name}.baseline.onnx"
    int8_path = fp32_path.with_suffix(".xml")
    if not int8_path.exists():
        _write_baseline_models(model, calibration_directory, fp32_path, int8_path)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = resolve_thread_count()
    session = onnxruntime.InferenceSession(fp32_path, options)
    properties = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": resolve_thread_count()}
    request = openvino.Core().compile_model(int8_path, "CPU", properties).create_infer_request()

    def infer_with_onnxruntime(inputs: np.ndarray) -> np.ndarray:
        return session.run(None, {BASELINE_INPUT_NAME: inputs})[0]

    def infer_with_openvino(inputs: np.ndarray) -> np.ndarray:
        return request.infer([inputs], share_inputs=True, share_outputs=True)[0]

    return {"ONNX Runtime fp32": infer_with_onnxruntime, "OpenVINO NNCF int8": infer_with_openvino}


def _write_baseline_models(
    model: Path | str, calibration_directory: Path, fp32_path: Path, int8_path: Path
) -> None:
    import nncf
    import openvino

    if isinstance(model, Path):
        network = load_timm_model(model)
    else:
        network = timm.create_model(model, pretrained=True)
    onnx.save(export_baseline_model(network), fp32_path)
    paths = itertools.islice(iter_images(calibration_directory), _MAX_CALIBRATION_IMAGES)
    dataset = nncf.Dataset([preprocess_frame(read_bgr_image(path)) for path in paths])
    quantized_model = nncf.quantize(openvino.Core().read_model(fp32_path), dataset)
    openvino.save_model(quantized_model, int8_path, compress_to_fp16=False)
