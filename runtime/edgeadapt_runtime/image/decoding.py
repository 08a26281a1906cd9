"""Decode images to 8-bit sRGB, with EXIF orientation applied and alpha composited on white."""

from __future__ import annotations

import contextlib
import io
import os
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from edgeadapt_runtime.errors import EdgeAdaptError, ImageError, MissingDependencyError
from edgeadapt_runtime.image.bit_depth import BIT_DEPTHS, measure_bit_depth, reduce_to_8_bits
from edgeadapt_runtime.image.color_profile import apply_color_profile
from edgeadapt_runtime.image.metadata import can_strip_metadata, get_exif_transpose, strip_metadata
from edgeadapt_runtime.utils.imports import import_optional
from edgeadapt_runtime.utils.text import summarize_error
from edgeadapt_runtime.utils.types import Uint8Array

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

_EncodedSource: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview"
ImageSource: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | Image"

MAX_PIXELS = 120_000_000
# An allowlist, because some of Pillow's other decoders (EPS) start external programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000")
# The major brands, in a file's `ftyp` box, that pillow-heif decodes.
_HEIF_BRANDS = b"heic heix heim heis hevc hevx hevm hevs mif1 msf1".split()
_JPEG_APP0_MARKER = 0xE0
_JPEG_END_OF_IMAGE = b"\xff\xd9"
_TRUNCATION_FLAG_LOCK = threading.Lock()


@dataclass(frozen=True)
class ImageDecoding:
    """The rules that map an image file's values to 8-bit RGB. A bundle stores those of its fit.

    Attributes:
        color_profiles: Whether an image is converted from its color profile to sRGB.
        min_bit_depth: The bit depth of a 16-bit file whose values fit in it: 10, 12, 14 or 16.
    """

    color_profiles: bool = True
    min_bit_depth: int = BIT_DEPTHS[0]

    def __post_init__(self) -> None:
        if self.min_bit_depth not in BIT_DEPTHS:
            raise EdgeAdaptError(
                f"min_bit_depth must be one of {BIT_DEPTHS}, got {self.min_bit_depth!r}."
            )

    def to_json(self) -> dict[str, Any]:
        """Return the `preprocessing.decoding` object of the model metadata."""
        return {"color_profiles": self.color_profiles, "min_bit_depth": self.min_bit_depth}

    @classmethod
    def from_json(cls, document: dict[str, Any] | None) -> ImageDecoding:
        """Parse the output of `to_json`. Bundle formats 1 and 2 have none."""
        if document is None:
            return LEGACY_DECODING
        return cls(document["color_profiles"], document["min_bit_depth"])

    def with_bit_depth_of(self, paths: Iterable[Path]) -> ImageDecoding:
        """Return these rules with the bit depth of the camera that took `paths`.

        One dark image understates it, so it is the largest of all. Unreadable files are ignored.
        `LEGACY_DECODING` is returned unchanged.
        """
        if self == LEGACY_DECODING:
            return self
        depths = filter(None, map(_measure_file_bit_depth, paths))
        return replace(self, min_bit_depth=max(depths, default=self.min_bit_depth))


DEFAULT_DECODING = ImageDecoding()
# The rules with which bundles of formats 1 and 2 were fitted.
LEGACY_DECODING = ImageDecoding(color_profiles=False, min_bit_depth=16)


def read_image(
    source: ImageSource, min_side: int | None = None, decoding: ImageDecoding = DEFAULT_DECODING
) -> Uint8Array:
    """Decode an image as a viewer displays it.

    Args:
        source: A path, encoded bytes or a Pillow image.
        min_side: If given, a JPEG is decoded at the smallest DCT scale (1/2, 1/4 or 1/8) that
            leaves both sides at least this many pixels long, which is faster.
        decoding: The rules for color profiles and bit depths.

    Returns:
        uint8 RGB, shape (H, W, 3).

    Raises:
        ImageError: `source` is missing, corrupt, truncated, of an unsupported type, or larger than
            `MAX_PIXELS`.
        MissingDependencyError: `source` is a HEIF image, and pillow-heif is not installed.
    """
    from PIL import Image, UnidentifiedImageError

    if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview | Image.Image):
        raise ImageError(
            f"Cannot classify a {type(source).__name__}. "
            "Pass a uint8 array, a Pillow image, a path or encoded bytes."
        )
    try:
        if isinstance(source, Image.Image):
            return _convert_to_rgb_array(source, decoding)
        with _reject_truncated_images():
            return _decode_despite_metadata(source, min_side, decoding)
    except MissingDependencyError:
        raise
    except FileNotFoundError:
        raise ImageError(f"{describe_image(source)} does not exist. Check the path.") from None
    except Image.DecompressionBombError:
        raise ImageError(
            f"{describe_image(source)} exceeds the limit of {MAX_PIXELS // 10**6} megapixels. "
            "Downscale it."
        ) from None
    except Exception as error:  # Decoders raise many exception types on corrupt data.
        is_unidentified = isinstance(error, UnidentifiedImageError)
        cause = "it is empty or not an image" if is_unidentified else summarize_error(error)
        raise ImageError(
            f"Cannot read {describe_image(source)}: {cause}. Replace or remove it."
        ) from error


def describe_image(source: object) -> str:
    """Return how an error message refers to `source`: its path, or else "the image"."""
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "the image"


def _decode_despite_metadata(
    source: _EncodedSource, min_side: int | None, decoding: ImageDecoding
) -> Uint8Array:
    """Decode a file. If that fails, retry without its metadata, which Pillow parses strictly."""
    try:
        return _decode_file(source, min_side, decoding)
    except (OSError, SyntaxError, ValueError):
        content = _read_content(source) if can_strip_metadata(_read_content(source, 8)) else b""
        for keeps_color_profile in (True, False):
            stripped, exif = strip_metadata(content, keeps_color_profile=keeps_color_profile)
            if len(stripped) < len(content):
                with contextlib.suppress(OSError, SyntaxError, ValueError):
                    return _decode_file(stripped, min_side, decoding, exif)
        raise


def _decode_file(
    source: _EncodedSource, min_side: int | None, decoding: ImageDecoding, exif: bytes = b""
) -> Uint8Array:
    with _open_image(source) as image:
        _check_pixel_count(image)
        if image.format in ("JPEG", "MPO") and _is_partially_written_jpeg(image.fp):
            raise ValueError("it was only partially written")
        if exif:
            image.info["exif"] = exif
        if min_side:
            image.draft(None, (min_side, min_side))
        return _convert_to_rgb_array(image, decoding)


def _measure_file_bit_depth(path: Path) -> int | None:
    try:
        with _open_image(path) as image:
            _check_pixel_count(image)
            return measure_bit_depth(image)
    except Exception:  # `read_image` reports the error when the file is decoded.
        return None


def _check_pixel_count(image: Image) -> None:
    from PIL.Image import DecompressionBombError

    if image.width * image.height > MAX_PIXELS:
        raise DecompressionBombError


def _read_content(source: _EncodedSource, max_size: int | None = None) -> bytes:
    """Return the leading bytes of `source`, or none unless it is in memory or a regular file."""
    if not isinstance(source, str | os.PathLike):
        return bytes(source[:max_size])
    if not Path(source).is_file():  # Opening a named pipe a second time would block.
        return b""
    with Path(source).open("rb") as file:
        return file.read(max_size)


def _is_partially_written_jpeg(file: Any) -> bool:
    """Return whether a JPEG ends in zeros and has no end marker, as after a power failure.

    The decoder would render the zeros as gray without reporting an error.
    """
    file.seek(max(0, file.seek(0, os.SEEK_END) - 16))
    if any(file.read()):
        return False
    file.seek(0)
    content = file.read()
    # Cameras also zero-pad complete images, so search for the end marker. Skip the application
    # segments first, because an EXIF thumbnail has an end marker of its own.
    offset = 2
    while content[offset + 1] >= _JPEG_APP0_MARKER:
        offset += 2 + int.from_bytes(content[offset + 2 : offset + 4], "big")
    return content.find(_JPEG_END_OF_IMAGE, offset) < 0


@contextlib.contextmanager
def _reject_truncated_images() -> Iterator[None]:
    """Disable Pillow's process-wide `LOAD_TRUNCATED_IMAGES`, which many training scripts set."""
    from PIL import ImageFile

    with _TRUNCATION_FLAG_LOCK:
        if ImageFile.LOAD_TRUNCATED_IMAGES:
            ImageFile.LOAD_TRUNCATED_IMAGES = False
            try:
                yield
            finally:
                ImageFile.LOAD_TRUNCATED_IMAGES = True
            return
    yield


def _open_image(source: _EncodedSource) -> ImageFile:
    """Open a path or encoded bytes. pillow-heif is imported only for a file with a HEIF header."""
    from PIL import Image, UnidentifiedImageError

    file = source if isinstance(source, str | os.PathLike) else io.BytesIO(source)
    try:
        return Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError:
        header = _read_content(source, 12)
        if header[4:8] != b"ftyp" or header[8:12] not in _HEIF_BRANDS:
            raise
    purpose = f"Reading {describe_image(source)}, which is in HEIF format,"
    pillow_heif = import_optional("pillow_heif", "pillow-heif", purpose)
    pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
    return Image.open(file, formats=("HEIF",))


def _convert_to_rgb_array(image: Image, decoding: ImageDecoding) -> Uint8Array:
    """Scale to 8 bits, convert to sRGB, apply the EXIF orientation and composite on white."""
    from PIL import Image

    result = reduce_to_8_bits(image, decoding.min_bit_depth)
    image.load()
    if decoding.color_profiles:
        result = apply_color_profile(result, image.info)
    if (transpose := get_exif_transpose(image)) is not None:
        result = result.transpose(transpose)
    if result.has_transparency_data:
        background = Image.new("RGBA", result.size, "white")
        result = Image.alpha_composite(background, result.convert("RGBA"))
    return np.asarray(result if result.mode == "RGB" else result.convert("RGB"))
