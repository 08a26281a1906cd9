"""Describe a model's preprocessing to programs that run it without the runtime."""

from typing import Any

from edgeadapt_runtime.bundle.metadata import ModelMetadata
from edgeadapt_runtime.bundle.schema import INPUT_NAME, SCORES_OUTPUT_NAME
from edgeadapt_runtime.image.preprocessing import Preprocessing

_SCALE_RULES = {
    "squash": "",
    "center": " Set both to the larger one.",
    "pad": " Set both to the smaller one.",
}


def describe_preprocessing(metadata: ModelMetadata) -> dict[str, Any]:
    """Return the content of `preprocessing.json`: the parameters, and the steps that use them."""
    preprocessing = metadata.preprocessing
    return {
        "input": INPUT_NAME,
        "output": SCORES_OUTPUT_NAME,
        "height": preprocessing.height,
        "width": preprocessing.width,
        "color_profiles": preprocessing.decoding.color_profiles,
        "min_bit_depth": preprocessing.decoding.min_bit_depth,
        "crop": preprocessing.crop.to_json() if preprocessing.crop else None,
        "box_margin": preprocessing.box_margin,
        "jpeg_min_side": preprocessing.get_min_decode_side(),
        "resize": preprocessing.resize,
        "crop_pct": preprocessing.crop_pct,
        "downscaling": "average",
        "upscaling": preprocessing.interpolation,
        "fill": list(preprocessing.fill),
        "steps": _list_steps(preprocessing),
    }


def _list_steps(preprocessing: Preprocessing) -> list[str]:
    """Return `Preprocessing.apply` in words, without the steps that have no effect."""
    profile_rule = "Convert from" if preprocessing.decoding.color_profiles else "Ignore"
    frame_rule = (
        "For a whole frame, check that it is frame_width x frame_height and cut out crop."
        if preprocessing.crop
        else "Decode a whole JPEG frame at the smallest of the scales 1, 1/2, 1/4 and 1/8 that "
        "leaves both sides at least jpeg_min_side."
    )
    steps = [
        f"Decode to 8-bit sRGB. {profile_rule} any color profile, apply the EXIF orientation, and "
        "composite transparency on white.",
        f"{frame_rule} Cut out a region as it is. Extend each side of a detector's box by "
        "box_margin times the box's size, round it, clip it to the frame and cut it out.",
    ]
    keeps_whole_image = preprocessing.resize == "squash" and preprocessing.crop_pct == 1
    if not keeps_whole_image:
        steps.append(
            "The scale of each axis is input side / image side / crop_pct."
            f"{_SCALE_RULES[preprocessing.resize]} Keep the central min(image side, round(input "
            "side / scale)) pixels. The target side is min(input side, round(image side * scale))."
        )
    target = "width x height, ignoring the aspect ratio" if keeps_whole_image else "the target size"
    steps.append(
        f"Resize to {target}. Downscale by averaging pixels: halve the image repeatedly with 2 x 2 "
        "means, with one bilinear step to 2 or 4 times the target size. A single bilinear or "
        "bicubic step aliases. Only upscaling, and downscaling by at most 1.125, are "
        f"{preprocessing.interpolation}. edgeadapt's docs/other-languages.md has the exact order."
    )
    if preprocessing.resize == "pad" or preprocessing.crop_pct > 1:
        steps.append("Center the result on a width x height image of the RGB color fill.")
    steps.append(
        "Pass uint8 RGB of shape (batch, height, width, 3). Do not normalize it: the graph does. "
        "The output has one probability per line of labels.txt."
    )
    return steps
