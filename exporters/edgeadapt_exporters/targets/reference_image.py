"""Generate a frame whose scores reveal a mistake in another program's preprocessing.

It derives from the self-check's synthetic inputs, and so from no image of the user's. Those lie on
decision boundaries, where the scores are most sensitive to the input.
"""

from pathlib import Path

import numpy as np

from edgeadapt_runtime.backends.onnxruntime_cpu import OnnxRuntimeCpuEngine
from edgeadapt_runtime.bundle.metadata import ModelMetadata
from edgeadapt_runtime.bundle.self_check import upscale_mosaics
from edgeadapt_runtime.image.preprocessing import Preprocessing
from edgeadapt_runtime.utils.types import Float32Array, Uint8Array

# The frame's height and width relative to the input's. They differ, so that the resize mode
# matters, and are not integers, so that a resize that does not average pixels aliases.
_FRAME_SCALES = (3.4, 4.6)
_MAX_FRAME_SIDE = 4096
_CHECKERBOARD_AMPLITUDE = 96


def generate_reference_image(
    model_path: Path, metadata: ModelMetadata
) -> tuple[Uint8Array, Float32Array]:
    """Return a uint8 RGB frame of shape (H, W, 3), and the model's scores for it.

    Of one candidate per self-check input, it is the one whose scores change most if red and blue
    are swapped.
    """
    preprocessing = metadata.preprocessing
    frames = [_draw_frame(mosaic, preprocessing) for mosaic in metadata.self_check.mosaics]
    images = np.stack([preprocessing.apply(frame, "rgb") for frame in frames])
    engine = OnnxRuntimeCpuEngine(model_path)
    scores = engine.infer_scores(images)
    swapped_scores = engine.infer_scores(np.ascontiguousarray(images[..., ::-1]))
    index = np.abs(scores - swapped_scores).max(axis=1).argmax()
    return frames[index], scores[index]


def _draw_frame(mosaic: Uint8Array, preprocessing: Preprocessing) -> Uint8Array:
    """Draw `mosaic` on the part of a frame that reaches the model, under a 1-pixel checkerboard."""
    frame_height, frame_width = _get_frame_size(preprocessing)
    left, top, width, height = preprocessing.get_visible_box(frame_height, frame_width)
    frame = np.zeros((frame_height, frame_width, 3), np.uint8)
    visible_pixels = frame[top : top + height, left : left + width]
    # The amplitude never clips, so averaging the checkerboard restores the mosaic.
    amplitude = np.minimum(np.minimum(mosaic, 255 - mosaic), _CHECKERBOARD_AMPLITUDE)
    dark, light = upscale_mosaics(np.stack([mosaic - amplitude, mosaic + amplitude]), height, width)
    visible_pixels[:] = dark
    visible_pixels[::2, ::2] = light[::2, ::2]
    visible_pixels[1::2, 1::2] = light[1::2, 1::2]
    return frame


def _get_frame_size(preprocessing: Preprocessing) -> tuple[int, int]:
    if crop := preprocessing.crop:
        return crop.frame_height, crop.frame_width
    height, width = (
        min(2 * round(side * scale / 2), _MAX_FRAME_SIDE)
        for side, scale in zip(
            (preprocessing.height, preprocessing.width), _FRAME_SCALES, strict=True
        )
    )
    return height, width
