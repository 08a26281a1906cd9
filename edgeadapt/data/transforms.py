"""Data augmentation. Parameters are sampled on the CPU and applied on the images' device."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms.v2 import functional as vision_functional

_CROP_ZOOM = 1.125
_CROP_PROBABILITY = 0.5

# Each parameter is uniform in [-limit, limit], in the order of the fields of `_AffineParameters`
# followed by those of `_ColorParameters`.
_AFFINE_LIMITS = (0.35, 0.3, 0.1, 0.2, 0.15, 0.15)
_COLOR_LIMITS = (0.8, 0.5, 0.15, 0.5)
# One image in this many has its parameters scaled down, by a uniform factor in [0, 1).
_WEAK_AUGMENTATION_PERIOD = 3
# When the size changes, images are resized to this multiple of the output size before the warp.
_OVERSAMPLING = 1.15


class _AffineParameters(NamedTuple):
    """Each has shape (N,). Rotation is in radians, and translation in half image sides."""

    rotation: Tensor
    log_scale: Tensor
    log_stretch: Tensor
    shear: Tensor
    translation_x: Tensor
    translation_y: Tensor


class _ColorParameters(NamedTuple):
    """Each has shape (N, 1, 1, 1). Brightness is an offset on pixel values from 0 to 1."""

    log_saturation: Tensor
    log_contrast: Tensor
    brightness: Tensor
    log_gamma: Tensor


def random_crop_resize(images: Tensor, generator: torch.Generator) -> Tensor:
    """Apply the LCCS paper's random translation: zoom in by an eighth at a random position.

    Each image is transformed with probability 0.5. The paper's horizontal flip is omitted, because
    it can change the class: a left arrow becomes a right arrow.

    Args:
        images: uint8 images, shape (N, H, W, 3).
        generator: CPU generator for the parameters.

    Returns:
        Images of the same shape and dtype.
    """
    height, width = images.shape[1:3]
    crop_height = round(height / _CROP_ZOOM)
    crop_width = round(width / _CROP_ZOOM)
    draws = torch.rand(len(images), 3, generator=generator).tolist()
    augmented_images = []
    for image, (apply_draw, top_draw, left_draw) in zip(images, draws, strict=True):
        if apply_draw < _CROP_PROBABILITY:
            top = int(top_draw * (height - crop_height + 1))
            left = int(left_draw * (width - crop_width + 1))
            image = vision_functional.resized_crop(
                image.permute(2, 0, 1), top, left, crop_height, crop_width, [height, width]
            ).permute(1, 2, 0)
        augmented_images.append(image)
    return torch.stack(augmented_images)


def random_affine_color_jitter(
    images: Tensor, output_size: tuple[int, int], generator: torch.Generator
) -> Tensor:
    """Apply a random affine transform and color jitter to each image.

    There is no flip, hue shift or random erasing, since those can change the class. Some images
    are augmented only weakly, so that training also sees the content at the borders.

    Args:
        images: uint8 images, shape (N, H, W, 3).
        output_size: (height, width) of the result.
        generator: CPU generator for the parameters.

    Returns:
        float32 images with values from 0 to 255, shape (N, *output_size, 3).
    """
    pixels = images.permute(0, 3, 1, 2)
    if output_size != pixels.shape[2:]:
        oversampled_size = [round(side * _OVERSAMPLING) for side in output_size]
        pixels = vision_functional.resize(pixels, oversampled_size)
    affine, color = _sample_parameters(len(images), generator, images.device)
    pixels = _apply_affine(pixels / 255, output_size, affine)
    pixels = _apply_color_jitter(pixels, color)
    return (255 * pixels).permute(0, 2, 3, 1)


def _sample_parameters(
    image_count: int, generator: torch.Generator, device: torch.device
) -> tuple[_AffineParameters, _ColorParameters]:
    limits = torch.tensor(_AFFINE_LIMITS + _COLOR_LIMITS)
    strength_draws = torch.rand(image_count, 1, generator=generator)
    strengths = (strength_draws * _WEAK_AUGMENTATION_PERIOD).clamp(max=1)
    draws = 2 * torch.rand(image_count, len(limits), generator=generator) - 1
    parameters = (draws * strengths * limits).to(device).T
    affine = _AffineParameters(*parameters[: len(_AFFINE_LIMITS)])
    color = _ColorParameters(*parameters[len(_AFFINE_LIMITS) :, :, None, None, None])
    return affine, color


def _apply_affine(
    pixels: Tensor, output_size: tuple[int, int], parameters: _AffineParameters
) -> Tensor:
    """Warp float (N, 3, H, W) images to `output_size`."""
    scale_x = (parameters.log_scale + parameters.log_stretch).exp()
    scale_y = (parameters.log_scale - parameters.log_stretch).exp()
    cosine = parameters.rotation.cos()
    sine = parameters.rotation.sin()
    aspect_ratio = output_size[0] / output_size[1]
    first_row = [
        scale_x * cosine,
        aspect_ratio * (parameters.shear - scale_y * sine),
        parameters.translation_x,
    ]
    second_row = [scale_x * sine / aspect_ratio, scale_y * cosine, parameters.translation_y]
    matrices = torch.stack([*first_row, *second_row], 1).view(-1, 2, 3)
    grid = F.affine_grid(matrices, [len(pixels), 3, *output_size], align_corners=False)
    # Reflection padding would show a mirrored copy of the object.
    return F.grid_sample(pixels, grid, padding_mode="border", align_corners=False)


def _apply_color_jitter(pixels: Tensor, parameters: _ColorParameters) -> Tensor:
    """Adjust (N, 3, H, W) images with values from 0 to 1."""
    pixels = pixels.mean(1, keepdim=True).lerp(pixels, parameters.log_saturation.exp())
    pixels = pixels.mean((1, 2, 3), keepdim=True).lerp(pixels, parameters.log_contrast.exp())
    pixels = pixels + parameters.brightness
    return pixels.clamp(1e-4, 1) ** parameters.log_gamma.exp()
