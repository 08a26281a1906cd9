"""Read an image's EXIF orientation, and remove metadata that prevents decoding its pixels."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL.Image import Image, Transpose

_JPEG_SIGNATURE = b"\xff\xd8"
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_JPEG_START_OF_SCAN = 0xDA
_JPEG_EXIF_MARKER = 0xE1
_JPEG_ICC_MARKER = 0xE2
# APP1 to APP13, and APP15. APP0 and APP14 specify how the color channels are encoded.
_JPEG_METADATA_MARKERS = {*range(0xE1, 0xEE), 0xEF}
_ORIENTATION_TAG = 0x0112
_TRANSPOSE_NAMES = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


def get_exif_transpose(image: Image) -> Transpose | None:
    """Return the operation that makes `image` upright, or None if it needs or states none.

    `ImageOps.exif_transpose` also writes the tags back, which fails if any has an unusual type.
    """
    from PIL.Image import Transpose

    try:
        return Transpose[_TRANSPOSE_NAMES[image.getexif()[_ORIENTATION_TAG]]]
    except Exception:  # Pillow raises many exception types on malformed EXIF data.
        return None


def can_strip_metadata(header: bytes) -> bool:
    """Return whether `header` is the start of a JPEG or PNG file."""
    return header.startswith((_JPEG_SIGNATURE, _PNG_SIGNATURE))


def strip_metadata(content: bytes, *, keeps_color_profile: bool) -> tuple[bytes, bytes]:
    """Return a JPEG or PNG file without its metadata, and its EXIF data, which may be empty.

    Content of any other format is returned unchanged.
    """
    kept_parts = []
    exif = b""
    for kind, start, end in _iter_parts(content):
        part = content[start:end]
        if kind == _JPEG_EXIF_MARKER and part[4:10] == b"Exif\0\0":
            exif = exif or part[4:]
        elif kind == b"eXIf":
            exif = part[8:-4]
        # A PNG chunk is optional if its type starts with a lowercase letter.
        is_optional_chunk = isinstance(kind, bytes) and kind[:1].islower() and kind != b"tRNS"
        is_metadata = is_optional_chunk or kind in _JPEG_METADATA_MARKERS
        if not is_metadata or (keeps_color_profile and kind in (_JPEG_ICC_MARKER, b"iCCP")):
            kept_parts.append(part)
    return b"".join(kept_parts), exif


def _iter_parts(content: bytes) -> Iterator[tuple[int | bytes | None, int, int]]:
    """Yield the JPEG marker or PNG chunk type and the range of each part, and None for the rest."""
    offset = 0
    if content.startswith(_JPEG_SIGNATURE):
        offset = len(_JPEG_SIGNATURE)
        yield None, 0, offset
        while offset + 4 <= len(content) and content[offset] == 0xFF:
            if (marker := content[offset + 1]) == _JPEG_START_OF_SCAN:
                break
            end = offset + 2 + int.from_bytes(content[offset + 2 : offset + 4], "big")
            yield marker, offset, end
            offset = end
    elif content.startswith(_PNG_SIGNATURE):
        offset = len(_PNG_SIGNATURE)
        yield None, 0, offset
        while (chunk_type := content[offset + 4 : offset + 8]).isalpha():
            end = offset + 12 + int.from_bytes(content[offset : offset + 4], "big")
            yield chunk_type, offset, end
            offset = end
    yield None, offset, len(content)
