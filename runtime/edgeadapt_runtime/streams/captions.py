"""Draw text in any script. Pillow's own font has little beyond ASCII."""

from __future__ import annotations

import functools
import itertools
import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from edgeadapt_runtime.utils.logging import logger
from edgeadapt_runtime.utils.types import Uint8Array

_FONT_DIRECTORIES = (
    "~/.local/share/fonts",
    "~/.fonts",
    "/usr/local/share/fonts",
    "/usr/share/fonts",
    "~/Library/Fonts",
    "/Library/Fonts",
    "/System/Library/Fonts",
    "$WINDIR/Fonts",
)
_FONT_SUFFIXES = (".otf", ".ttc", ".ttf")
# A noncharacter, which every font draws with its glyph for missing characters.
_MISSING_CHARACTER = "\U0010ffff"
# The line height in pixels at a font scale of 1, and the part of it above the baseline.
_LINE_HEIGHT = 38
_ASCENT_FRACTION = 0.75


def render_caption(text: str, font_scale: float) -> Uint8Array:
    """Return the opacity of one line of text: uint8, shape (H, W).

    Characters outside ASCII are drawn with an installed font, or else as escape sequences.
    """
    height = round(_LINE_HEIGHT * font_scale)
    return np.hstack(
        [_render_run("".join(run), height) for _, run in itertools.groupby(text, str.isascii)]
    )


def _render_run(text: str, height: int) -> Uint8Array:
    if text.isascii():
        return _render_text(text, height, _load_default_font(height))
    return _render_with_system_font(text, height)


def _render_text(text: str, height: int, font: Any) -> Uint8Array:
    image = Image.new("L", (max(1, round(font.getlength(text))), height))
    ImageDraw.Draw(image).text((0, _get_ascent(height)), text, 255, font, anchor="ls")
    return np.asarray(image)


def _get_ascent(height: int) -> int:
    return round(_ASCENT_FRACTION * height)


@functools.cache
def _load_default_font(height: int) -> Any:
    return ImageFont.load_default(_get_ascent(height))


@functools.cache
def _render_with_system_font(text: str, height: int) -> Uint8Array:
    for path in _list_font_files():
        try:
            font = ImageFont.truetype(path, _get_ascent(height))
            if _has_glyphs(font, text):
                return _render_text(text, height, font)
        except OSError:  # The file is corrupt, or is a bitmap font without this size.
            continue
    if len(text) > 1:  # Different fonts may have its characters.
        return np.hstack([_render_with_system_font(character, height) for character in text])
    escape_sequence = text.encode("unicode_escape").decode()
    logger.warning(
        "No installed font has %s, so it is drawn as %s. Install one, such as fonts-noto-cjk.",
        text,
        escape_sequence,
    )
    return _render_run(escape_sequence, height)


def _has_glyphs(font: Any, text: str) -> bool:
    missing_glyph = bytes(font.getmask(_MISSING_CHARACTER))
    return all(bytes(font.getmask(character)) != missing_glyph for character in text)


@functools.cache
def _list_font_files() -> list[Path]:
    """Return the installed fonts. Short names are first, because they have no style suffix."""
    directories = (Path(os.path.expandvars(os.path.expanduser(name))) for name in _FONT_DIRECTORIES)  # noqa: PTH111
    paths = (path for directory in directories for path in directory.rglob("*"))
    font_paths = (path for path in paths if path.suffix.lower() in _FONT_SUFFIXES)
    return sorted(font_paths, key=lambda path: (len(path.name), path))
