"""Image decoding, compared with OpenCV and with known pixel values."""

import contextlib
import io
import itertools
import struct
import zlib

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageFile

from edgeadapt_runtime import ImageError
from edgeadapt_runtime.image.decoding import read_image
from edgeadapt_runtime.image.discovery import iter_images
from edgeadapt_runtime.image.preprocessing import Preprocessing
from runtime_fixtures import SHARED_DIRECTORY, encode_image, needs_shared

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8)
FORMATS_DIRECTORY = SHARED_DIRECTORY / "data" / "formats"
FUZZED_FORMATS = ["PNG", "JPEG", "TIFF", "BMP", "GIF", "WEBP"]


def test_read_image_applies_exif_orientation_to_bytes_and_pillow_images():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    content = encode_image(Image.fromarray(np.rot90(PIXELS)), exif=exif)
    assert np.array_equal(read_image(content), PIXELS)
    assert np.array_equal(read_image(Image.open(io.BytesIO(content))), PIXELS)


@pytest.mark.parametrize("image_format", ["PNG", "TIFF", "PPM"])
def test_read_image_scales_16_bit_values(image_format):
    image = Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257)
    assert np.array_equal(read_image(encode_image(image, image_format))[..., 1], PIXELS[..., 0])


def test_read_image_composites_alpha_on_white():
    image = Image.fromarray(np.uint8([[[0, 0, 0, 0], [0, 0, 0, 128], [9, 8, 7, 255]]]))
    assert read_image(encode_image(image)).tolist() == [[[255] * 3, [127] * 3, [9, 8, 7]]]


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "WEBP", "BMP"])
@pytest.mark.parametrize("fraction", [0, 0.1, 0.8])
def test_read_image_rejects_truncated_file(image_format, fraction):
    content = encode_image(Image.fromarray(PIXELS.repeat(4, 0)), image_format)
    with pytest.raises(ImageError, match="Cannot read"):
        read_image(content[: int(fraction * len(content))])


@needs_shared
def test_read_image_decodes_real_files_identically_from_path_and_bytes():
    for name in ("pillow", "phone", "exif"):
        for path in iter_images(FORMATS_DIRECTORY / name):
            assert np.array_equal(read_image(path), read_image(path.read_bytes())), path
    exif_paths = iter_images(FORMATS_DIRECTORY / "exif")
    upright, *others = (read_image(path).astype(int) for path in exif_paths)
    assert all(np.abs(upright - other).mean() < 10 for other in others)


@pytest.mark.parametrize("image_format", ["PNG", "JPEG"])
def test_read_image_rejects_partial_file_despite_load_truncated_images(image_format, monkeypatch):
    """After a power failure, a file can have its full length, with zeros in its second half."""
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    content = encode_image(Image.fromarray(PIXELS.repeat(9, 0).repeat(9, 1)), image_format)
    first_half = content[: len(content) // 2]
    for length in (len(first_half), len(content), 9 * len(content)):
        with pytest.raises(ImageError, match="Cannot read"):
            read_image(first_half.ljust(length, b"\0"))
    assert ImageFile.LOAD_TRUNCATED_IMAGES
    assert np.array_equal(read_image(content + bytes(999)), read_image(content))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [11_000, 60_000])
def test_read_image_rejects_oversized_image_from_header(side):
    with pytest.raises(ImageError, match="limit of 120 megapixels"):
        read_image(b"P6 %d %d 255 " % (side, side))


@pytest.mark.parametrize("image_format", FUZZED_FORMATS)
def test_decoding_accepts_unmodified_file(image_format):
    """The control for the fuzz test, which a decoder that rejects everything would pass."""
    content = bytearray(encode_image(Image.fromarray(PIXELS), image_format))
    image = Preprocessing(8, 8).apply(content)
    assert image.shape == (8, 8, 3)
    assert image.mean() == pytest.approx(PIXELS.mean(), abs=5)


@settings(max_examples=300)
@given(st.sampled_from(FUZZED_FORMATS), st.data())
def test_decoding_mutated_file_returns_pixels_or_raises_image_error(image_format, data):
    content = bytearray(encode_image(Image.fromarray(PIXELS), image_format))
    for offset in data.draw(st.lists(st.integers(0, 200), min_size=1, max_size=3)):
        content[offset] = data.draw(st.integers(0, 255))
    with contextlib.suppress(ImageError):
        assert Preprocessing(8, 8).apply(content).shape == (8, 8, 3)


@needs_shared
def test_read_image_matches_opencv_on_pngsuite():
    for path in (FORMATS_DIRECTORY / "pngsuite").glob("*.png"):
        raw = cv2.imread(str(path), cv2.IMREAD_UNCHANGED)
        values = np.atleast_3d(raw / np.iinfo(raw.dtype).max)
        color = values[..., :3][..., ::-1]
        alpha = values[..., 3:] if raw.shape[2:] == (4,) else 1
        if raw.ndim == 2 and b"tRNS" in path.read_bytes():  # OpenCV ignores it for grayscale.
            alpha = color != color[0, 0]
        assert np.abs(read_image(path) - 255 * (color * alpha + 1 - alpha)).max() <= 2, path.name


def encode_exif(*entries):
    """Return EXIF data with orientation 6, and further (tag, type, count, value) entries."""
    entries = sorted([(0x0112, 3, 1, b"\6"), (0x0128, 3, 1, b"\2"), *entries])
    directory = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(entries)) + directory + bytes(4)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
def test_read_image_applies_orientation_despite_mistyped_exif_tag(image_format):
    image = Image.fromarray(PIXELS)
    expected = np.rot90(read_image(encode_image(image, image_format)), -1)
    # Make, XResolution and the offset of the GPS directory, as each type that fits in an entry.
    for tag, tag_type in itertools.product((0x010F, 0x011A, 0x8825), (1, 2, 3, 7, 8, 9, 11)):
        content = encode_image(image, image_format, exif=encode_exif((tag, tag_type, 1, b"6")))
        assert np.array_equal(read_image(content), expected), (tag, tag_type)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("option", ["exif", "icc_profile"])
def test_read_image_ignores_unparsable_metadata(image_format, option):
    image = Image.fromarray(PIXELS)
    content = encode_image(image, image_format, **{option: b"Exif\0\0" + b"garbage!" * 30})
    assert np.array_equal(read_image(content), read_image(encode_image(image, image_format)))


@pytest.mark.parametrize(
    ("chunk_type", "data", "checksum_error"),
    [
        (b"tEXt", b"a\0b", 1),
        (b"pHYs", b"\1", 0),
        (b"iCCP", b"a\0\7b", 0),
        (b"zTXt", b"a\0\0" + zlib.compress(bytes(2**21)), 0),
    ],
    ids=["checksum", "short", "profile", "oversized"],
)
def test_read_image_ignores_malformed_optional_png_chunk(chunk_type, data, checksum_error):
    content = encode_image(Image.fromarray(np.rot90(PIXELS)), exif=encode_exif())
    checksum = zlib.crc32(chunk_type + data) ^ checksum_error
    chunk = struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", checksum)
    assert np.array_equal(read_image(content[:33] + chunk + content[33:]), PIXELS)
