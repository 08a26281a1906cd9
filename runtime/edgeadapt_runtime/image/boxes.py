"""Convert an object detector's bounding boxes to pixel rectangles inside a frame."""

from __future__ import annotations

from math import isfinite
from typing import Any

from edgeadapt_runtime.errors import ImageError, check_choice
from edgeadapt_runtime.image.regions import Box

# The names and meanings are those of torchvision.ops.box_convert.
_LAYOUTS = ("xyxy", "xywh", "cxcywh")
# A detector that does not clip its normalized coordinates can exceed 1.
_MAX_NORMALIZED_COORDINATE = 1.5


def clip_boxes(
    boxes: Any, layout: str | None, frame_height: int, frame_width: int, margin: float = 0.0
) -> list[Box | ImageError]:
    """Round a detector's bounding boxes to integer pixels and clip them to the frame.

    Args:
        boxes: As for `Classifier.predict_boxes`.
        layout: As for `Classifier.predict_boxes`.
        frame_height: Height of the frame in pixels.
        frame_width: Width of the frame in pixels.
        margin: The fraction of a box's width or height by which each side is first extended.

    Returns:
        For each box, a non-empty rectangle, or an error if it contains no pixel of the frame.

    Raises:
        ImageError: `boxes` is malformed, normalized or for another frame size, or `layout` is
            needed and missing.
    """
    if layout is not None:
        check_choice("layout", layout, _LAYOUTS)
    detections = _find_detections(boxes)
    if detections is not None:
        _check_detection_size(detections, frame_height, frame_width)
        rows = _parse_rows(detections.xyxy)
        layout = "xyxy"
    else:
        rows = _parse_rows(boxes)
        if not rows:  # A detector's empty list has no layout.
            return []
        if layout is None:
            raise ImageError(
                'Boxes that are plain numbers need a layout: "xyxy" (two corners), "xywh" (top '
                'left corner and size) or "cxcywh" (center and size, which Ultralytics calls xywh).'
            )
        _check_pixel_coordinates(rows)
    return [clip_box(row, layout, frame_height, frame_width, margin) for row in rows]


def _find_detections(boxes: Any) -> Any:
    """Return the object with the `xyxy` array in a detector's result, or None for plain numbers.

    supervision's `Detections` and Ultralytics' `Boxes` and `OBB` have that attribute. An
    Ultralytics model returns a list with one `Results` per image, which has `boxes` or `obb`.
    """
    if isinstance(boxes, list | tuple) and len(boxes) == 1:
        boxes = boxes[0]
    candidates = (boxes, getattr(boxes, "boxes", None), getattr(boxes, "obb", None))
    return next((candidate for candidate in candidates if hasattr(candidate, "xyxy")), None)


def _check_detection_size(detections: Any, frame_height: int, frame_width: int) -> None:
    height, width = getattr(detections, "orig_shape", (frame_height, frame_width))[:2]
    if (height, width) != (frame_height, frame_width):
        raise ImageError(
            f"The boxes were detected in a {width}x{height} image, but the frame is "
            f"{frame_width}x{frame_height}. Pass the same frame, or pass scaled coordinates."
        )


def _parse_rows(boxes: Any) -> list[list[float]]:
    # `tolist` copies a tensor from its GPU once, instead of once per coordinate.
    items = boxes.tolist() if hasattr(boxes, "tolist") else boxes
    advice = "Pass four numbers per box, or a detector's result for one image."
    try:
        rows = [[float(value) for value in item] for item in items]
    except (TypeError, ValueError, OverflowError) as error:
        raise ImageError(f"Cannot read boxes of type {type(boxes).__name__}. {advice}") from error
    for row in rows:
        if len(row) != 4:
            raise ImageError(f"The box {row} has {len(row)} numbers. {advice}")
    return rows


def _check_pixel_coordinates(rows: list[list[float]]) -> None:
    values = [value for row in rows for value in row if isfinite(value)]
    if values and max(values) > 0 and max(map(abs, values)) < _MAX_NORMALIZED_COORDINATE:
        raise ImageError(
            f"The boxes have normalized coordinates, such as {rows[0]}. Specify boxes in pixels."
        )


def clip_box(
    row: list[float], layout: str, frame_height: int, frame_width: int, margin: float
) -> Box | ImageError:
    """Like `clip_boxes`, for the four pixel coordinates of one box."""
    left, top, right, bottom = row
    if layout == "cxcywh":
        left -= row[2] / 2
        top -= row[3] / 2
    if layout != "xyxy":
        right = left + row[2]
        bottom = top + row[3]
    left, right = left - margin * (right - left), right + margin * (right - left)
    top, bottom = top - margin * (bottom - top), bottom + margin * (bottom - top)
    if all(map(isfinite, (left, top, right, bottom))):
        x = max(round(left), 0)
        y = max(round(top), 0)
        width = min(round(right), frame_width) - x
        height = min(round(bottom), frame_height) - y
        if min(width, height) >= 1:
            return Box(x, y, width, height)
    return ImageError(
        f"The {layout} box {row} contains no pixels of the {frame_width}x{frame_height} frame."
    )
