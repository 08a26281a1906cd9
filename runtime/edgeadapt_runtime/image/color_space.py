"""Convert HDR and wide-gamut RGB to sRGB. Color spaces are identified by ITU-T H.273 codes."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from edgeadapt_runtime.image.kernels import import_kernels
from edgeadapt_runtime.utils.types import Uint8Array

_PQ_TRANSFER = 16
_HLG_TRANSFER = 18
_BT709_PRIMARIES = 1
_BT2020_PRIMARIES = 9
_UNSPECIFIED = 2
# From linear RGB to linear sRGB, by the code of the primaries. The SD gamuts are close to sRGB's.
_GAMUT_MATRICES = {
    _BT709_PRIMARIES: np.eye(3),
    _BT2020_PRIMARIES: np.array(
        [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
    ),
    # Display P3.
    12: np.array([[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]]),
}
_BT2020_LUMINANCE_WEIGHTS = np.array([[0.2627, 0.6780, 0.0593]])
# ITU-R BT.2408's luminance of diffuse white in HDR, and the peak of its reference HLG display.
_REFERENCE_WHITE_NITS = 203
_HLG_PEAK_NITS = 1000
_HLG_SYSTEM_GAMMA = 1.2
# HDR light above this fraction of diffuse white is compressed, so that highlights keep detail.
_TONE_MAPPING_KNEE = 0.8
# The 16-bit index of the encoding table has this many steps up to diffuse white.
_STEPS_PER_WHITE = 16384


def needs_srgb_conversion(primaries: int, transfer: int) -> bool:
    """Return whether pixels with these codes would have wrong colors if they were read as sRGB."""
    is_wide_gamut = primaries != _BT709_PRIMARIES and primaries in _GAMUT_MATRICES
    return is_wide_gamut or transfer in (_PQ_TRANSFER, _HLG_TRANSFER)


def convert_to_srgb(pixels: Any, primaries: int, transfer: int) -> Uint8Array:
    """Convert RGB pixels to sRGB. HDR's diffuse white maps to just below sRGB's white.

    Args:
        pixels: Full-range uint8 or uint16 RGB, shape (H, W, 3).
        primaries: The code of the color primaries. Unspecified primaries are taken as BT.2020's.
        transfer: The code of the transfer function. Any but PQ and HLG is taken as sRGB's.

    Returns:
        uint8 RGB, shape (H, W, 3).
    """
    kernels = import_kernels()
    light = _build_decoding_table(transfer, np.iinfo(pixels.dtype).max).take(pixels)
    if transfer == _HLG_TRANSFER:
        luminance = kernels.transform_colors(light, _BT2020_LUMINANCE_WEIGHTS)
        gain = _HLG_PEAK_NITS / _REFERENCE_WHITE_NITS * luminance ** (_HLG_SYSTEM_GAMMA - 1)
        light *= kernels.convert_gray_to_rgb(gain)
    if primaries == _UNSPECIFIED:
        primaries = _BT2020_PRIMARIES
    matrix = _GAMUT_MATRICES.get(primaries, _GAMUT_MATRICES[_BT709_PRIMARIES])
    light = kernels.transform_colors(light, _STEPS_PER_WHITE * matrix)
    indices = light.clip(0, 65535, out=light).astype(np.uint16)
    return _build_encoding_table(transfer in (_PQ_TRANSFER, _HLG_TRANSFER)).take(indices)


@functools.cache
def _build_decoding_table(transfer: int, max_value: int) -> Any:
    """Return the linear light of each value: scene light for HLG, or else 1 at diffuse white."""
    signal = np.linspace(0, 1, max_value + 1)
    if transfer == _PQ_TRANSFER:  # The constants of PQ and HLG are those of ITU-R BT.2100.
        power = signal ** (1 / 78.84375)
        ratio = np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)
        light = 10_000 / _REFERENCE_WHITE_NITS * ratio ** (1 / 0.1593017578125)
    elif transfer == _HLG_TRANSFER:
        upper_segment = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(signal <= 0.5, signal**2 / 3, upper_segment)
    else:
        light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return light.astype(np.float32)


@functools.cache
def _build_encoding_table(compresses_highlights: bool) -> Uint8Array:
    """Return the sRGB value of each step of linear light."""
    light = (np.arange(65536) + 0.5) / _STEPS_PER_WHITE
    if compresses_highlights:
        headroom = 1 - _TONE_MAPPING_KNEE
        excess = np.maximum(light - _TONE_MAPPING_KNEE, 0)
        light += headroom * excess / (headroom + excess) - excess
    signal = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return np.rint(255 * signal.clip(0, 1)).astype(np.uint8)
