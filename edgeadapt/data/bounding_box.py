"""Map a label file's bounding box to the pixels of the upright image."""

import math
from pathlib import Path
from typing import NamedTuple

from edgeadapt_runtime.errors import ImageError
from edgeadapt_runtime.image.boxes import clip_box
from edgeadapt_runtime.image.metadata import get_exif_transpose
from edgeadapt_runtime.image.regions import Box

NORMALIZED_SIZE = (1, 1)
# The relative difference of aspect ratios up to which an image counts as a resized copy.
_ASPECT_RATIO_TOLERANCE = 0.01
# After swapping the axes, whether each of Pillow's `Transpose` operations mirrors x and y.
_MIRRORED_AXES = {
    "TRANSPOSE": (False, False),
    "ROTATE_270": (True, False),
    "ROTATE_90": (False, True),
    "TRANSVERSE": (True, True),
}


class BoundingBox(NamedTuple):
    """A box as a label file states it. `right` and `bottom` are exclusive.

    Attributes:
        image_size: The (width, height) that the coordinates refer to: `NORMALIZED_SIZE` if they are
            fractions of the image's, or None if the file does not state it.
    """

    left: float
    top: float
    right: float
    bottom: float
    image_size: tuple[float, float] | None

    def enclose_rotation(self, degrees: float) -> "BoundingBox":
        """Return the axis-aligned extent of this box, rotated about its center by `degrees`."""
        if not degrees:
            return self
        cosine, sine = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
        width, height = self.right - self.left, self.bottom - self.top
        x_offset = (width * cosine + height * sine - width) / 2
        y_offset = (width * sine + height * cosine - height) / 2
        return self._replace(
            left=self.left - x_offset,
            top=self.top - y_offset,
            right=self.right + x_offset,
            bottom=self.bottom + y_offset,
        )


def locate_box(box: BoundingBox, path: Path, height: int, width: int, margin: float) -> Box:
    """Return the pixels of a box as `Classifier.predict_boxes` crops it, but at least one.

    Args:
        box: The box. It is scaled if the image was resized after labelling, and rotated if it was
            drawn without regard to the EXIF orientation.
        path: The image file.
        height: The height of the upright image.
        width: Its width.
        margin: The fraction of the box's size by which each side is extended.

    Raises:
        ImageError: The box is for an image of another shape, or lies outside the image.
    """
    stated_width, stated_height = box.image_size or (width, height)
    aspect_ratio_error = abs(stated_width / stated_height * height / width - 1)
    if (stated_width, stated_height) == (height, width) != (width, height):
        box = _rotate_upright(box, path, height, width)
        stated_width, stated_height = width, height
    elif box.image_size != NORMALIZED_SIZE and aspect_ratio_error > _ASPECT_RATIO_TOLERANCE:
        raise _create_size_error(box, height, width)
    if box.left >= stated_width or box.top >= stated_height:
        raise ImageError(f"the box lies outside the {width}x{height} image. Correct or remove it.")
    scales = (width / stated_width, height / stated_height) * 2
    # Normalized coordinates are inexact, which must not decide the direction of rounding.
    corners = [round(value * scale, 2) for value, scale in zip(box[:4], scales, strict=True)]
    clipped = clip_box(corners, "xyxy", height, width, margin)
    if isinstance(clipped, Box):
        return clipped
    x = min(max(int(corners[0]), 0), width - 1)
    return Box(x, min(max(int(corners[1]), 0), height - 1), 1, 1)


def _rotate_upright(box: BoundingBox, path: Path, height: int, width: int) -> BoundingBox:
    """Apply the EXIF orientation to a box whose `image_size` is that of the stored pixels."""
    from PIL import Image

    with Image.open(path) as image:
        transpose = get_exif_transpose(image)
    # A box that does not fit its own stated size was not drawn on the stored pixels.
    fits_stored_size = box.right <= height + 1 and box.bottom <= width + 1
    if transpose is None or transpose.name not in _MIRRORED_AXES or not fits_stored_size:
        raise _create_size_error(box, height, width)
    mirrors_x, mirrors_y = _MIRRORED_AXES[transpose.name]
    left, right = (width - box.bottom, width - box.top) if mirrors_x else (box.top, box.bottom)
    top, bottom = (height - box.right, height - box.left) if mirrors_y else (box.left, box.right)
    return BoundingBox(left, top, right, bottom, (width, height))


def _create_size_error(box: BoundingBox, height: int, width: int) -> ImageError:
    stated_size = "x".join(f"{side:g}" for side in box.image_size or ())
    return ImageError(
        f"the labels are for a {stated_size} image, but it is {width}x{height} when upright. Use "
        "the image that was labelled, or correct its size in the labels."
    )
