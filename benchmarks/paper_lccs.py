"""The LCCS baseline: its authors' procedure in plain float32 PyTorch, with no edgeadapt code.

For each of 11 mixing coefficients, the support set's BatchNorm statistics are estimated by a moving
average over 10 epochs. The coefficients with the lowest loss are then trained for 10 epochs with
Adam at 1e-3, while the average still updates. The head is a nearest-centroid classifier.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.transforms import v2

EPOCH_COUNT = 10
BATCH_SIZE = 32
MOMENTUM = 0.1
LEARNING_RATE = 1e-3


class LccsBatchNorm(nn.Module):
    """BatchNorm with a linear combination of the source's and the support set's statistics.

    Attributes:
        eta: The coefficients of the source mean and of the support mean.
        rho: The coefficients of the two standard deviations.
    """

    def __init__(self, source: nn.BatchNorm2d) -> None:
        super().__init__()
        self.source: Any = source
        self.eta = nn.Parameter(torch.zeros(2))
        self.rho = nn.Parameter(torch.zeros(2))
        self.reset_state(0.0)

    @torch.no_grad()
    def reset_state(self, support_weight: float) -> None:
        """Set the coefficients, and restart the moving average from the source statistics."""
        for coefficients in (self.eta, self.rho):
            coefficients.copy_(torch.tensor([1 - support_weight, support_weight]))
        self.support_mean = self.source.running_mean.clone()
        self.support_variance = self.source.running_var.clone()

    def forward(self, inputs: Tensor) -> Tensor:
        """Normalize `inputs`, shape (N, C, H, W). In training mode, update the moving average."""
        source = self.source
        if self.training:
            torch.batch_norm_update_stats(
                inputs.detach(), self.support_mean, self.support_variance, MOMENTUM
            )
        mean = self.eta @ torch.stack([source.running_mean, self.support_mean])
        variances = torch.stack([source.running_var, self.support_variance])
        scale = source.weight / (self.rho @ (variances + source.eps).sqrt())
        # Use PyTorch's fused kernel, so that elementwise operations do not slow the baseline down.
        zeros = torch.zeros_like(mean)
        ones = torch.ones_like(mean)
        return F.batch_norm(inputs, zeros, ones, scale, source.bias - mean * scale, eps=1e-12)


class _GridSearchResult(NamedTuple):
    """Ordered by loss, then by weight. `statistics` has each layer's support mean and variance."""

    loss: float
    support_weight: float
    statistics: list[tuple[Tensor, Tensor]]


def adapt_with_lccs(model: Any, images: Tensor, targets: Tensor) -> Callable[[Tensor], Tensor]:
    """Adapt a timm ResNet in place.

    Args:
        model: The source model, on the device of `images`.
        images: Normalized float32 support images, shape (N, 3, H, H).
        targets: Class indices, shape (N,).

    Returns:
        A function from normalized images to their predicted class indices.
    """
    model.eval().requires_grad_(False)
    layers: list[LccsBatchNorm] = []
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.BatchNorm2d):
            layers.append(LccsBatchNorm(module).to(images.device))
            model.set_submodule(name, layers[-1])
    image_size = images.shape[-1]
    translate = v2.Compose([v2.Resize(round(1.125 * image_size)), v2.RandomCrop(image_size)])
    augment = v2.Compose([v2.RandomHorizontalFlip(), v2.RandomApply([translate])])

    def iter_training_batches() -> Iterator[tuple[Tensor, Tensor]]:
        model.train()
        for _ in range(EPOCH_COUNT):
            for indices in torch.randperm(len(images)).split(BATCH_SIZE):
                yield torch.stack([augment(image) for image in images[indices]]), targets[indices]
        model.eval()

    @torch.no_grad()
    def evaluate_support_weight(support_weight: float) -> _GridSearchResult:
        for layer in layers:
            layer.reset_state(support_weight)
        for batch, _ in iter_training_batches():
            model(batch)
        logits = torch.cat([model(batch) for batch in images.split(BATCH_SIZE)])
        statistics = [(layer.support_mean, layer.support_variance) for layer in layers]
        loss = float(F.cross_entropy(logits, targets))
        return _GridSearchResult(loss, support_weight, statistics)

    best_result = min(evaluate_support_weight(step / 10) for step in range(11))
    for layer, (mean, variance) in zip(layers, best_result.statistics, strict=True):
        layer.reset_state(best_result.support_weight)
        layer.support_mean = mean
        layer.support_variance = variance
    parameters = [parameter for layer in layers for parameter in (layer.eta, layer.rho)]
    optimizer = torch.optim.Adam(parameters, LEARNING_RATE)
    for batch, batch_targets in iter_training_batches():
        optimizer.zero_grad()
        F.cross_entropy(model(batch), batch_targets).backward()
        optimizer.step()

    @torch.no_grad()
    def extract_features(inputs: Tensor) -> Tensor:
        feature_maps = (model.forward_features(batch) for batch in inputs.split(BATCH_SIZE))
        return torch.cat([model.forward_head(batch, pre_logits=True) for batch in feature_maps])

    support_features = extract_features(images)
    class_means = [support_features[targets == target].mean(0) for target in targets.unique()]
    centroids = F.normalize(torch.stack(class_means))
    return lambda inputs: (extract_features(inputs) @ centroids.T).argmax(1)
