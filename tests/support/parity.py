"""Compare a bundle's scores with those of the PyTorch model that it was made from."""

import numpy as np
import torch

from support.datasets import generate_labeled_images, normalize_images
from support.reference import predict_scores, predict_torch_scores

IMAGES = generate_labeled_images(2)[0]


def assert_bundle_matches_model(bundle, model, inputs=None, atol=1e-5):
    """Assert equal probabilities on `IMAGES`.

    `inputs` are the same images as `model` takes them. By default, they are ImageNet-normalized.
    """
    expected = predict_torch_scores(model, normalize_images(IMAGES) if inputs is None else inputs)
    np.testing.assert_allclose(predict_scores(bundle, IMAGES), expected, atol=atol)


def compute_source_scores(source_model, frames):
    """Return the probabilities of a loaded `SourceModel` on RGB frames, without an export."""
    images = np.stack([source_model.inputs.preprocessing.apply(frame, "rgb") for frame in frames])
    return predict_torch_scores(source_model.network, torch.from_numpy(images))
