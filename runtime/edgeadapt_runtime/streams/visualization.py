"""Draw predictions on frames and encode them as a video."""

from __future__ import annotations

from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from edgeadapt_runtime.errors import EdgeAdaptError, format_option
from edgeadapt_runtime.image.regions import Box, Regions
from edgeadapt_runtime.results import FrameResult
from edgeadapt_runtime.streams.captions import render_caption
from edgeadapt_runtime.streams.frame_conversion import BT601_MATRIX
from edgeadapt_runtime.utils.imports import import_av
from edgeadapt_runtime.utils.text import escape_control_characters
from edgeadapt_runtime.utils.types import Uint8Array

# MP4 output is fragmented, so that the file remains playable if the process is killed.
_CONTAINER_OPTIONS = {".mp4": {"movflags": "frag_keyframe+empty_moov"}, ".mkv": {}}
_OUTLINE_WIDTH = 2
_TIME_BASE = Fraction(1, 1000)
# The colorblind-safe Okabe-Ito palette, in BGR order.
_CLASS_COLORS = [(0, 159, 230), (233, 180, 86), (115, 158, 0), (66, 228, 240), (167, 121, 204)]


class AnnotatedVideoWriter:
    """A context manager that writes frames, with their predictions drawn on them, as H.264.

    Each frame keeps its own timestamp, so dropped frames do not speed up playback.

    Args:
        path: The `.mp4` or `.mkv` file to create when the first frame is written.
        regions: The stream's regions, which are drawn as boxes.

    Raises:
        EdgeAdaptError: `path` exists or has another suffix.
    """

    def __init__(self, path: Path, regions: Regions | None) -> None:
        option = format_option("annotate")
        if path.suffix.lower() not in _CONTAINER_OPTIONS:
            suffixes = " or ".join(_CONTAINER_OPTIONS)
            raise EdgeAdaptError(f"{option} must end in {suffixes}, got {path}.")
        if path.exists():
            raise EdgeAdaptError(f"{option} {path} exists. Move it, or choose another name.")
        self._path = path
        self._regions = regions
        self._container: Any = None
        self._start_time = 0.0
        self._last_pts = -1

    def __enter__(self) -> AnnotatedVideoWriter:
        return self

    def __exit__(self, *exception_info: object) -> None:
        if self._container is not None:
            with self._container as container:
                container.mux(container.streams.video[0].encode(None))

    def write(self, frame_result: FrameResult) -> None:
        """Append one stream item, whose `frame` must be uint8 BGR of shape (H, W, 3)."""
        av = import_av()
        pixels = _draw_predictions(frame_result, self._regions)
        # Players expect 4:2:0 chroma subsampling, which requires an even height and width.
        pixels = pixels[: pixels.shape[0] // 2 * 2, : pixels.shape[1] // 2 * 2]
        if self._container is None:
            self._open_container(*pixels.shape[:2])
            self._start_time = frame_result.time
        pts = round((frame_result.time - self._start_time) / _TIME_BASE)
        self._last_pts = max(self._last_pts + 1, pts)
        frame = av.VideoFrame.from_ndarray(pixels, format="bgr24")
        frame.pts = self._last_pts
        frame.time_base = _TIME_BASE
        self._container.mux(self._container.streams.video[0].encode(frame))

    def _open_container(self, height: int, width: int) -> None:
        av = import_av()
        self._path.touch(exist_ok=False)
        options = _CONTAINER_OPTIONS[self._path.suffix.lower()]
        self._container = av.open(str(self._path.absolute()), "w", container_options=options)
        stream = self._container.add_stream("libx264", options={"preset": "veryfast", "bf": "0"})
        codec = stream.codec_context
        codec.height = height
        codec.width = width
        codec.pix_fmt = "yuv420p"
        # PyAV converts with this matrix. Without a tag, players decode an HD video as BT.709.
        codec.colorspace = BT601_MATRIX
        codec.time_base = _TIME_BASE


def _draw_predictions(frame_result: FrameResult, regions: Regions | None) -> Uint8Array:
    """Return a copy of the frame with a caption per result and an outline per region."""
    pixels = np.array(frame_result.frame)
    font_scale = max(0.4, len(pixels) / (1800 if regions else 900))
    boxes = regions.get_boxes(*pixels.shape[:2]) if regions else [None]
    for (name, result), box in zip(frame_result.results.items(), boxes, strict=True):
        color = _CLASS_COLORS[result.labels.index(result.label) % len(_CLASS_COLORS)]
        left = 0
        top = 0
        if box:
            left = box.x
            top = box.y
            _draw_outline(pixels, box, color)
        suffix = " unfamiliar" if result.unfamiliar else ""
        caption = f"{name or ''} {result.label} {result.score:.2f}{suffix}"
        opacity = render_caption(escape_control_characters(caption.strip()), font_scale)
        opacity = np.pad(opacity, ((1, 1), (3, 3)))
        area = pixels[top : top + opacity.shape[0], left : left + opacity.shape[1]]
        area[:] = (1 - opacity[: area.shape[0], : area.shape[1], None] / 255) * color
    return pixels


def _draw_outline(pixels: Uint8Array, box: Box, color: tuple[int, int, int]) -> None:
    area = pixels[box.y : box.y + box.height, box.x : box.x + box.width]
    for edge in (slice(_OUTLINE_WIDTH), slice(-_OUTLINE_WIDTH, None)):
        area[edge] = color
        area[:, edge] = color
