"""Decode image files into batches of tensors, and resize decoded batches."""

import contextlib
import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from edgeadapt.data.samples import Sample, iter_valid_images
from edgeadapt_runtime.errors import ImageError
from edgeadapt_runtime.image.loader import create_decoding_pool
from edgeadapt_runtime.image.preprocessing import Preprocessing
from edgeadapt_runtime.image.resize import resize_image
from edgeadapt_runtime.utils.types import Uint8Array


def load_batches(
    batches: Iterable[Sequence[Sample | Path]], preprocessing: Preprocessing
) -> Generator[Tensor]:
    """Yield a uint8 (B, H, W, 3) tensor for each batch, prefetching the next batch."""

    def preprocess(item: Sample | Path) -> Uint8Array:
        return (item if isinstance(item, Sample) else Sample(item)).preprocess(preprocessing)

    with create_decoding_pool() as pool:
        submitted = (pool.map(preprocess, batch) for batch in batches)
        # `pairwise` submits each batch one step early. The empty batch lets it yield the last one.
        for images, _ in itertools.pairwise(itertools.chain(submitted, [iter(())])):
            yield torch.from_numpy(np.stack(list(images)))


def check_images_decodable(samples: Sequence[Sample], preprocessing: Preprocessing) -> None:
    """Decode every sample, and discard the result.

    Raises:
        ImageError: One error that lists the failed files, so that the user can fix all at once.
    """
    for _ in iter_valid_images(samples, preprocessing, "Checking images"):
        pass


@contextlib.contextmanager
def report_all_decode_errors(
    samples: Sequence[Sample], preprocessing: Preprocessing
) -> Iterator[None]:
    """Replace an `ImageError` from the block with one that lists all unreadable `samples`."""
    try:
        yield
    except ImageError:
        check_images_decodable(samples, preprocessing)
        raise


def get_decode_preprocessing(preprocessing: Preprocessing, *others: Preprocessing) -> Preprocessing:
    """Scale `preprocessing` up to the largest area among the arguments.

    The crop and aspect ratio are kept, so that images can be decoded once and then resized for
    each network that reads them.
    """
    area = max(item.height * item.width for item in (preprocessing, *others))
    scale = (area / preprocessing.height / preprocessing.width) ** 0.5
    height = round(scale * preprocessing.height)
    width = round(scale * preprocessing.width)
    return replace(preprocessing, height=height, width=width)


def resize_images(images: Tensor, preprocessing: Preprocessing) -> Tensor:
    """Resize images that are already cropped and padded.

    Args:
        images: uint8 CPU tensor, shape (N, H, W, 3).
        preprocessing: Only its size and interpolation are used.

    Returns:
        The resized images, or `images` itself if the size already matches.
    """
    height = preprocessing.height
    width = preprocessing.width
    if images.shape[1:3] == (height, width):
        return images
    resized_images = images.new_empty(len(images), height, width, 3)
    for destination, image in zip(resized_images.numpy(), images.numpy(), strict=True):
        destination[:] = resize_image(image, height, width, preprocessing.interpolation)
    return resized_images
