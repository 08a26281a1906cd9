"""Scores from a bundle, and from PyTorch to compare them with."""

import numpy as np
import torch

from edgeadapt_runtime import Classifier
from support.datasets import generate_labeled_images


def predict_scores(bundle, images, **options):
    """Return the runtime's probabilities for RGB `images`, shape (N, class_count)."""
    results = Classifier(bundle, color="rgb", **options).predict_batch(images)
    return np.stack([result.scores for result in results])


@torch.no_grad()
def predict_torch_scores(model, inputs):
    return model(inputs).softmax(1).numpy()


def compute_recalls(bundle, class_count=3):
    """Return each class's recall on held-out synthetic images."""
    images, targets = generate_labeled_images(20, seed=1, class_count=class_count)
    correct = predict_scores(bundle, images).argmax(1) == targets.numpy()
    return correct.reshape(class_count, -1).mean(1)
