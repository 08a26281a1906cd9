"""Inspect a network with forward hooks: find its stages, and check that it is batch-independent."""

import contextlib
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from edgeadapt.models.batchnorm import get_batchnorm_layers
from edgeadapt.models.classifier import ImageClassifier
from edgeadapt.models.feature_tap import FeatureTap
from edgeadapt_runtime.errors import EdgeAdaptError

# Between a quarter and an eighth, because unpadded layers trim their maps.
_MIN_EARLY_SIDE_RATIO = 0.18
_MAX_TAP_GRID_SIDE = 7
_MAX_TAP_FEATURES = 8192
_MAX_TAP_HEAD_WEIGHTS = 1 << 19

# Receives a module's qualified name, the module, and its output.
OutputCallback = Callable[[str, nn.Module, Tensor], None]


@contextlib.contextmanager
def observe_outputs(body: nn.Module, callback: OutputCallback) -> Iterator[None]:
    """Call `callback` whenever `body` or one of its submodules returns a tensor."""
    with contextlib.ExitStack() as hooks:
        for name, layer in body.named_modules():

            def forward_hook(layer: nn.Module, _: object, output: object, name: str = name) -> None:
                if isinstance(output, Tensor):
                    callback(name, layer, output)

            hooks.enter_context(layer.register_forward_hook(forward_hook))
        yield


def find_stage_output_modules(network: ImageClassifier, image: Tensor) -> list[nn.Module]:
    """Find the module that ends each stage, where a stage is one feature map resolution.

    Args:
        network: The model to run.
        image: One image on the model's device, shape (H, W, 3).

    Returns:
        For each resolution, from highest to lowest, the last outermost module that outputs it.
    """
    modules_by_height: dict[int, nn.Module] = {}
    depths_by_height: dict[int, int] = {}

    def record_output(name: str, layer: nn.Module, output: Tensor) -> None:
        height = output.shape[2] if output.ndim == 4 else 0
        depth = name.count(".")
        if height > 1 and depth <= depths_by_height.get(height, depth):
            modules_by_height[height] = layer
            depths_by_height[height] = depth

    with observe_outputs(network.body, record_output):
        network.forward_body(image[None])
    return [modules_by_height[height] for height in sorted(modules_by_height, reverse=True)]


def find_feature_tap(
    network: ImageClassifier, image: Tensor, class_count: int
) -> FeatureTap | None:
    """Return a tap on the second-last stage, or None if the network has no suitable one.

    Args:
        network: The model to run.
        image: One uint8 image, shape (H, W, 3).
        class_count: Bounds the tap's size, together with a limit on the head's weights.
    """
    image = image.to(network.device)
    stages = find_stage_output_modules(network, image)
    if len(stages) < 2:
        return None
    calls: list[tuple[str, torch.Size]] = []

    def record_call(name: str, layer: nn.Module, output: Tensor) -> None:
        if layer is stages[-2]:
            calls.append((name, output.shape))

    with observe_outputs(network.body, record_call):
        network.forward_body(image[None])
    name, (_, channel_count, height, width) = calls[-1]
    feature_count = min(_MAX_TAP_FEATURES, _MAX_TAP_HEAD_WEIGHTS // class_count)
    grid_side = min(math.isqrt(feature_count // channel_count), _MAX_TAP_GRID_SIDE, height, width)
    return FeatureTap(name, grid_side) if len(calls) == 1 and grid_side > 1 else None


def is_tap_within_map(network: ImageClassifier, height: int, width: int) -> bool:
    """Return whether the tapped map, if any, is no smaller than its grid at this input size."""
    tap = network.feature_tap
    if tap is None:
        return True
    sides: list[int] = []
    layer = network.body.get_submodule(tap.layer_name)
    with layer.register_forward_hook(lambda _, __, output: sides.extend(output.shape[2:])):
        network.forward_body(torch.zeros(1, height, width, 3, device=network.device))
    return min(sides) >= tap.grid_side


def list_early_parameters(network: ImageClassifier, image: Tensor) -> list[Tensor]:
    """Return the parameters that run before the feature maps fall below a quarter of the input.

    Args:
        network: The model to run. If its maps never get that small, the result is empty.
        image: One image on the model's device, shape (H, W, 3).
    """
    layers: list[nn.Module] = []
    coarse_indices: list[int] = []

    def record_layer(name: str, layer: nn.Module, output: Tensor) -> None:
        if output.ndim == 4 and 1 < output.shape[2] < _MIN_EARLY_SIDE_RATIO * len(image):
            coarse_indices.append(len(layers))
        layers.append(layer)

    with observe_outputs(network.body, record_layer):
        network.forward_body(image[None])
    early_layers = layers[: min(coarse_indices, default=0)]
    return [parameter for layer in early_layers for parameter in layer.parameters(recurse=False)]


def check_running_statistics(body: nn.Module) -> None:
    """Raise `EdgeAdaptError` if a BatchNorm layer has no running statistics."""
    for name, layer in get_batchnorm_layers(body).items():
        if layer.running_mean is None:
            raise _create_batch_dependence_error(name, layer)


def check_batch_independence(
    network: ImageClassifier,
    images: Tensor,
    scores: Tensor,
    compute_scores: Callable[[Tensor], Tensor],
) -> None:
    """Check that an image's output is deterministic and independent of the rest of its batch.

    Args:
        network: The model.
        images: Two uint8 images, shape (2, H, W, 3).
        scores: The result of `compute_scores(images)`.
        compute_scores: Runs `network` on a batch, and returns one row per image.

    Raises:
        EdgeAdaptError: If changing the second image changes the first one's scores. The message
            names the first layer whose output changes.
    """
    altered_images = torch.stack([images[0], images[1] // 4])
    if _are_close(scores[0], compute_scores(altered_images)[0]):
        return
    original_outputs = _record_first_sample_outputs(network, images)
    altered_outputs = _record_first_sample_outputs(network, altered_images)
    for (name, layer, original), (_, _, altered) in zip(
        original_outputs, altered_outputs, strict=False
    ):
        if not _are_close(original, altered):
            raise _create_batch_dependence_error(name, layer)
    raise _create_batch_dependence_error("", network.body)


def _record_first_sample_outputs(
    network: ImageClassifier, images: Tensor
) -> list[tuple[str, nn.Module, Tensor]]:
    """Return each module's name, the module and its output for `images[0]`, in execution order."""
    records: list[tuple[str, nn.Module, Tensor]] = []

    def record_output(name: str, layer: nn.Module, output: Tensor) -> None:
        if output.ndim and len(output) == len(images):
            records.append((name, layer, output[0].clone()))

    with observe_outputs(network.body, record_output):
        network.forward_body(images)
    return records


def _are_close(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and first.allclose(second, rtol=1e-5, atol=1e-6)


def _create_batch_dependence_error(name: str, layer: nn.Module) -> EdgeAdaptError:
    return EdgeAdaptError(
        f"Layer {name or 'forward'!r} ({type(layer).__name__}) uses batch statistics or is random "
        "at test time, so a prediction would not depend on its image alone. Give it running "
        "statistics (track_running_stats=True) and train again, or replace it."
    )
