"""The limit on the decoded images that a command keeps in memory. It does not import torch."""

from collections.abc import Sequence

from edgeadapt.data.labels.label_set import LabelSet
from edgeadapt_runtime.errors import EdgeAdaptError, format_option

MAX_DATASET_PIXELS = 1_000_000_000


def check_requested_size(
    size: int | Sequence[int] | None, label_set: LabelSet, max_images: int | None = None
) -> None:
    """Apply the pixel limit of `load_dataset` before a model is loaded, which runs it at `size`.

    Args:
        size: The `size` option: a side, (width, height), or None for the model's own size.
        label_set: The samples of each class.
        max_images: As for `load_dataset`.
    """
    if size is not None:
        width, height = (size, size) if isinstance(size, int) else size
        image_count = len(label_set.samples)
        check_pixel_limit(min(image_count, max_images or image_count), width, height)


def check_pixel_limit(image_count: int, width: int, height: int) -> None:
    """Raise `EdgeAdaptError` if this many images of this size exceed `MAX_DATASET_PIXELS`."""
    if image_count * height * width > MAX_DATASET_PIXELS:
        raise EdgeAdaptError(
            f"{image_count} images at {width}x{height} exceed the limit of {MAX_DATASET_PIXELS:,} "
            f"pixels in memory. Use fewer images, or a smaller {format_option('size')}."
        )
