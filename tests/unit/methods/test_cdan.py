"""CDAN against the paper's formulas."""

import math

import torch
from torch.nn import functional as F

from edgeadapt.methods.cdan import DomainDiscriminator


def test_discriminator_loss_is_conditioned_entropy_weighted_and_reversed():
    discriminator = DomainDiscriminator(6, 3).eval()
    features = (F.normalize(torch.randn(5, 6)) * 6**0.5).requires_grad_()
    logits = torch.randn(5, 3, requires_grad=True)
    probabilities = logits.softmax(1)
    losses = discriminator(features, probabilities, source_count=2, progress=0.1)

    products = torch.einsum("nc,nf->ncf", probabilities.detach(), F.normalize(features) * 6**0.5)
    source_probability = discriminator.layers(products.flatten(1))[:, 0].sigmoid()
    weights = 1 + (probabilities * probabilities.log()).sum(1).exp().detach()
    weights = torch.cat([weights[:2] / weights[:2].mean(), weights[2:] / weights[2:].mean()])
    expected = -weights * torch.cat([source_probability[:2], 1 - source_probability[2:]]).log()
    torch.testing.assert_close(losses, expected)

    feature_gradient, logit_gradient = torch.autograd.grad(
        losses.sum(), [features, logits], allow_unused=True
    )
    (unreversed_gradient,) = torch.autograd.grad(expected.sum(), features)
    coefficient = 2 / (1 + math.exp(-1)) - 1
    torch.testing.assert_close(feature_gradient, -coefficient * unreversed_gradient)
    assert logit_gradient is None


def test_randomized_multilinear_map_preserves_inner_products():
    discriminator = DomainDiscriminator(600, 8)
    features = torch.rand(6, 600)
    probabilities = torch.rand(6, 8)
    mapped = discriminator.apply_multilinear_map(features, probabilities)
    expected = (features @ features.T) * (probabilities @ probabilities.T)
    assert mapped.shape == (6, 1024)
    torch.testing.assert_close(mapped @ mapped.T, expected, rtol=0.35, atol=0)
