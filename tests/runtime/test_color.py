"""Color spaces and bit depths, compared with pixels that are encoded from the standards."""

import io
import struct

import av
import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

from edgeadapt_runtime import Classifier
from edgeadapt_runtime.image.decoding import read_image
from runtime_fixtures import FORMAT_1_BUNDLE, FORMAT_2_BUNDLE, encode_image

# sRGB colors below the highlights that tone mapping compresses.
COLORS = np.random.default_rng(0).integers(30, 226, (2, 4, 3), np.uint8)
PIXELS = COLORS.repeat(16, 0).repeat(16, 1)
# The chromaticities of red, green and blue, by ITU-T H.273 code.
CHROMATICITIES = {
    1: [(0.64, 0.33), (0.30, 0.60), (0.15, 0.06)],
    9: [(0.708, 0.292), (0.170, 0.797), (0.131, 0.046)],
    12: [(0.680, 0.320), (0.265, 0.690), (0.150, 0.060)],
}
# The weights of red and blue in luma.
BT601 = (0.299, 0.114)
BT709 = (0.2126, 0.0722)
BT2020 = (0.2627, 0.0593)


def compute_xyz_matrix(primaries):
    columns = np.transpose([(x, y, 1 - x - y) for x, y in CHROMATICITIES[primaries]])
    return columns * np.linalg.solve(columns, np.array([0.3127, 0.3290, 0.3583]) / 0.3290)


def encode_signal(primaries, transfer):
    """Return `PIXELS` in another color space, from 0 to 1. In HDR, white is at 203 nits."""
    light = ((PIXELS / 255 + 0.055) / 1.055) ** 2.4
    light = light @ np.linalg.solve(compute_xyz_matrix(primaries), compute_xyz_matrix(1)).T
    if transfer == 16:
        power = (light * 203 / 10_000) ** (2610 / 16384)
        return ((3424 + 2413 * 32 * power) / (4096 + 2392 * 32 * power)) ** (2523 / 32)
    if transfer == 18:
        light *= 203 / 1000
        light *= (light @ compute_xyz_matrix(9)[1])[..., None] ** (-0.2 / 1.2)
        upper_segment = 0.17883277 * np.log(np.maximum(12 * light, 1) - 0.28466892) + 0.55991073
        return np.where(light <= 1 / 12, np.sqrt(3 * light), upper_segment)
    return 1.055 * light ** (1 / 2.4) - 0.055


def convert_to_ycbcr(signal, luma_weights):
    red_weight, blue_weight = luma_weights
    luma = signal @ (red_weight, 1 - red_weight - blue_weight, blue_weight)
    blue_difference = (signal[..., 2] - luma) / (2 - 2 * blue_weight)
    return luma, blue_difference, (signal[..., 0] - luma) / (2 - 2 * red_weight)


def decode_through_video(classifier, directory, planes, size=(64, 32), bit_depth=8, **tags):
    """Store luma and chroma `planes` losslessly with `tags`, and return the decoded `COLORS`."""
    pixel_format = "yuv444p" if bit_depth == 8 else "yuv444p10le"
    frame = av.VideoFrame(*size, pixel_format)
    levels = (16 + 219 * planes[0], 128 + 224 * planes[1], 128 + 224 * planes[2])
    for plane, values in zip(frame.planes, levels, strict=True):
        values = np.rint(values * 2 ** (bit_depth - 8)).astype("u1" if bit_depth == 8 else "<u2")
        plane.update(cv2.resize(values, size, interpolation=cv2.INTER_NEAREST))
    path = directory / "clip.mkv"
    with av.open(str(path), "w") as container:
        stream = container.add_stream(
            "ffv1", 10, width=size[0], height=size[1], pix_fmt=pixel_format
        )
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
            setattr(frame, name, value)
        container.mux(stream.encode(frame) + stream.encode(None))
    (item,) = classifier.stream(path)
    return item.frame[size[1] // 4 :: size[1] // 2, size[0] // 8 :: size[0] // 4, ::-1].astype(int)


@pytest.mark.parametrize(
    ("size", "luma_weights", "tags"),
    [
        ((704, 576), BT601, {}),
        ((1280, 720), BT709, {}),
        ((704, 1280), BT709, {}),
        ((1280, 720), BT601, {"colorspace": 6}),
        ((64, 32), BT709, {"colorspace": 1}),
        ((64, 32), BT601, {"colorspace": 11}),
        ((64, 32), BT601, {"color_trc": 9}),
        ((64, 32), BT601, {"color_primaries": 22}),
    ],
)
def test_stream_selects_yuv_matrix(size, luma_weights, tags, classifier, tmp_path):
    planes = convert_to_ycbcr(PIXELS / 255, luma_weights)
    actual = decode_through_video(classifier, tmp_path, planes, size, **tags)
    assert np.abs(actual - COLORS).max() <= 2


def test_stream_decodes_ycgco(classifier, tmp_path):
    weights = [(0.25, 0.5, 0.25), (-0.25, 0.5, -0.25), (0.5, 0, -0.5)]
    planes = [PIXELS / 255 @ row for row in weights]
    assert (
        np.abs(decode_through_video(classifier, tmp_path, planes, colorspace=8) - COLORS).max() <= 3
    )


@pytest.mark.parametrize(("primaries", "transfer"), [(9, 16), (9, 18), (9, 1), (12, 13)])
def test_stream_converts_hdr_and_wide_gamut_to_srgb(primaries, transfer, classifier, tmp_path):
    planes = convert_to_ycbcr(encode_signal(primaries, transfer), BT2020)
    tags = {"colorspace": 9, "color_primaries": primaries, "color_trc": transfer}
    actual = decode_through_video(classifier, tmp_path, planes, bit_depth=10, **tags)
    assert np.abs(actual - COLORS).max() <= 4


def build_display_p3_profile():
    """Return an ICC profile with Display P3's primaries, adapted to D50, and sRGB's curve."""

    def pack_numbers(*values):
        return struct.pack(f">{len(values)}i", *(round(65536 * value) for value in values))

    white = pack_numbers(0.9642, 1, 0.8249)
    curve_parameters = pack_numbers(2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045)
    tags = {
        b"wtpt": b"XYZ \0\0\0\0" + white,
        b"rXYZ": b"XYZ \0\0\0\0" + pack_numbers(0.5151, 0.2412, -0.0011),
        b"gXYZ": b"XYZ \0\0\0\0" + pack_numbers(0.2920, 0.6922, 0.0419),
        b"bXYZ": b"XYZ \0\0\0\0" + pack_numbers(0.1571, 0.0666, 0.7841),
    } | dict.fromkeys((b"rTRC", b"gTRC", b"bTRC"), b"para\0\0\0\0\0\3\0\0" + curve_parameters)
    offset = 132 + 12 * len(tags)
    table = struct.pack(">I", len(tags))
    for signature, data in tags.items():
        table += struct.pack(">4sII", signature, offset, len(data))
        offset += len(data)
    header = struct.pack(">I4xI12s12x4s28x", offset, 0x04000000, b"mntrRGB XYZ ", b"acsp") + white
    return header.ljust(128, b"\0") + table + b"".join(tags.values())


P3_PIXELS = np.rint(255 * encode_signal(12, 13)).astype(np.uint8)
P3_OPTIONS = {"icc_profile": build_display_p3_profile()}


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "TIFF", "WEBP"])
def test_read_image_converts_icc_profile_to_srgb(image_format):
    options = {"JPEG": {"quality": 100, "subsampling": 0}, "WEBP": {"lossless": True}}
    image = Image.fromarray(P3_PIXELS)
    content = encode_image(image, image_format, **P3_OPTIONS, **options.get(image_format, {}))
    assert np.abs(P3_PIXELS - PIXELS.astype(int)).max() > 20
    for source in (content, Image.open(io.BytesIO(content))):
        assert np.abs(read_image(source) - PIXELS.astype(int)).max() <= 4


def test_read_image_converts_profile_before_compositing():
    alpha = np.full(PIXELS.shape[:2], 128, np.uint8)
    content = encode_image(Image.fromarray(np.dstack([P3_PIXELS, alpha])), **P3_OPTIONS)
    assert np.abs(read_image(content) - (PIXELS / 2 + 127)).max() <= 3


def test_read_image_converts_heif_color_description():
    pillow_heif = pytest.importorskip("pillow_heif")
    file = io.BytesIO()
    codes = {"color_primaries": 12, "transfer_characteristics": 13, "matrix_coefficients": 0}
    heif_image = pillow_heif.from_pillow(Image.fromarray(P3_PIXELS))
    heif_image.save(file, quality=-1, chroma=444, save_nclx_profile=True, **codes)
    assert np.abs(read_image(file.getvalue()) - PIXELS.astype(int)).max() <= 4


def encode_16_bit_image(pixels, bit_depth, suffix=".png"):
    values = np.rint(pixels / 255 * (2**bit_depth - 1)).astype(np.uint16)
    return cv2.imencode(suffix, values[..., ::-1] if values.ndim == 3 else values)[1].tobytes()


@pytest.mark.parametrize("bit_depth", [10, 12, 16])
@pytest.mark.parametrize("suffix", [".png", ".tiff", ".pnm"])
@pytest.mark.parametrize("pixels", [PIXELS, PIXELS[..., 0]], ids=["color", "gray"])
def test_read_image_infers_bit_depth_of_16_bit_file(pixels, suffix, bit_depth):
    actual = read_image(encode_16_bit_image(pixels, bit_depth, suffix))
    assert np.abs(actual - np.atleast_3d(pixels).astype(int)).max() <= 1


def test_read_image_keeps_stated_white_level_of_dark_image():
    assert read_image(b"P5 1 1 4095 " + struct.pack(">H", 160)).tolist() == [[[10] * 3]]


@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
def test_read_image_orients_12_bit_image_once(image_format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image = Image.fromarray(np.rot90(PIXELS[..., 0]).astype(np.uint16) * 16)
    content = encode_image(image, image_format, exif=exif)
    assert np.abs(read_image(content) - PIXELS[..., :1].astype(int)).max() <= 1


@pytest.mark.parametrize("bundle", [FORMAT_1_BUNDLE, FORMAT_2_BUNDLE])
def test_released_bundle_keeps_its_decoding_rules(bundle):
    high_bytes = np.rint(PIXELS / 255 * 4095).astype(int) >> 8
    cases = [
        (encode_image(Image.fromarray(P3_PIXELS), **P3_OPTIONS), P3_PIXELS),
        (encode_16_bit_image(PIXELS, 12), high_bytes.astype(np.uint8)),
    ]
    with Classifier(bundle, color="rgb", backend="cpu", precision="fp32") as classifier:
        for content, expected in cases:
            assert np.array_equal(classifier.preprocess(content), classifier.preprocess(expected))
            results = [
                classifier.predict_boxes(frame, [(0, 0, 40, 30)], layout="xyxy")[0]
                for frame in (content, expected)
            ]
            assert np.array_equal(results[0].scores, results[1].scores)
