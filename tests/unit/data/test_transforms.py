"""Data augmentation."""

import torch

from edgeadapt.data.transforms import random_affine_color_jitter


def test_affine_color_jitter_preserves_hue_and_does_not_flip():
    image = torch.zeros(1, 40, 40, 3, dtype=torch.uint8)
    image[:, :, :20, 0] = 200
    image[:, :, 20:, 1] = 200
    generator = torch.Generator().manual_seed(0)
    augmented = random_affine_color_jitter(image.expand(300, -1, -1, -1), (40, 40), generator)
    assert (augmented[:, 20, 4].argmax(1) == 0).all()
    assert (augmented[:, 20, -4].argmax(1) == 1).all()
    assert augmented.std(0).mean() > 10
