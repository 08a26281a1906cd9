"""Locate a network's final linear layer by running it, and copy that layer as the source head."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from edgeadapt.models.classifier import ImageClassifier
from edgeadapt.models.heads import LinearHead
from edgeadapt.models.introspection import (
    check_batch_independence,
    check_running_statistics,
    observe_outputs,
)
from edgeadapt_runtime.errors import EdgeAdaptError, format_option
from edgeadapt_runtime.utils.text import format_list, summarize_error

_TEST_BATCH_SIZE = 2


class _LinearCall(NamedTuple):
    """A linear layer, or an equivalent 1x1 convolution, and its output on the test images."""

    layer: nn.Module
    logits: Tensor


class SourceOutputs(NamedTuple):
    """What a network outputs.

    Attributes:
        class_count: The number of classes.
        has_sigmoids: Whether it applies a separate sigmoid to each of several logits.
    """

    class_count: int
    has_sigmoids: bool


def attach_source_head(
    network: ImageClassifier, height: int, width: int, class_count: int = 0
) -> SourceOutputs:
    """Set `network.final_layer_name` and `network.head`, so that the model returns its logits.

    A softmax, log-softmax or sigmoid after the final layer is dropped, and a single logit becomes
    two classes.

    Args:
        network: A model on the CPU. It is run on random images.
        height: The height of those images.
        width: The width of those images.
        class_count: The expected number of classes, or 0 if unknown. It helps to identify the
            class scores among several outputs.

    Raises:
        EdgeAdaptError: If the model fails, is batch-dependent, or has no identifiable logits.
    """
    check_running_statistics(network.body)
    generator = torch.Generator().manual_seed(0)
    shape = (_TEST_BATCH_SIZE, height, width, 3)
    images = torch.randint(0, 256, shape, dtype=torch.uint8, generator=generator)
    linear_calls: dict[str, _LinearCall] = {}

    def record_linear_call(name: str, layer: nn.Module, output: Tensor) -> None:
        if _is_fully_connected(layer, output):
            linear_calls[name] = _LinearCall(layer, output.flatten(1).clone())

    try:
        with observe_outputs(network.body, record_linear_call):
            outputs = _collect_score_candidates(network.forward_body(images))
    except Exception as error:  # The user's code may raise anything.
        raise EdgeAdaptError(
            f"The model fails on a {network.normalization.color} image of {width}x{height}: "
            f"{summarize_error(error)}. Check {format_option('size')} and {format_option('color')}."
        ) from error
    key = _select_scores_key(outputs, class_count, linear_calls)
    scores = outputs[key]
    if not scores.isfinite().all():
        raise EdgeAdaptError("The model outputs NaN or infinity. Check its weights.")

    def compute_scores(batch: Tensor) -> Tensor:
        return _collect_score_candidates(network.forward_body(batch))[key]

    check_batch_independence(network, images, scores, compute_scores)
    network.head = _expand_binary_head(_extract_head(network, images, scores, linear_calls))
    has_sigmoids = scores.shape[1] > 1 and any(
        logits.shape == scores.shape and scores.allclose(logits.sigmoid())
        for _, logits in linear_calls.values()
    )
    return SourceOutputs(max(scores.shape[1], 2), has_sigmoids)


def _extract_head(
    network: ImageClassifier,
    images: Tensor,
    scores: Tensor,
    linear_calls: Mapping[str, _LinearCall],
) -> LinearHead:
    """Set `network.final_layer_name` to the layer that produces `scores`, and return its copy.

    If there is no such layer, `scores` must be logits, and the head is the identity matrix.
    """
    output_count = scores.shape[1]
    for name, (layer, logits) in reversed(list(linear_calls.items())):
        if logits.shape != scores.shape:
            continue
        activations = [logits, logits.sigmoid()]
        if output_count > 1:
            activations += [logits.softmax(1), logits.log_softmax(1)]
        if any(map(scores.allclose, activations)):
            weight: Any = layer.weight
            bias: Any = torch.zeros(output_count) if layer.bias is None else layer.bias
            head = LinearHead(weight.flatten(1), bias)
            network.final_layer_name = name
            # A subclass may compute more than a linear map, as a cosine classifier does.
            if head(network.forward_features(images)).allclose(logits, rtol=1e-3, atol=1e-3):
                return head
    network.final_layer_name = None
    is_single_tensor = isinstance(network.forward_body(images), Tensor)
    if not is_single_tensor or (scores.min() >= 0 and scores.max() <= 1):
        raise EdgeAdaptError(
            "Cannot find the model's logits: it returns probabilities or several outputs, and "
            "they do not come from a final linear layer. Wrap it so that it returns logits."
        )
    return LinearHead(torch.eye(output_count), torch.zeros(output_count))


def _expand_binary_head(head: LinearHead) -> LinearHead:
    """Turn a single logit z into (-z/2, z/2), whose softmax is (1 - sigmoid(z), sigmoid(z))."""
    if len(head.weight) > 1:
        return head
    weight = torch.cat([-head.weight, head.weight]) / 2
    bias = torch.cat([-head.bias, head.bias]) / 2
    return LinearHead(weight, bias)


def _is_fully_connected(layer: nn.Module, output: Tensor) -> bool:
    if isinstance(layer, nn.Conv2d):
        return layer.kernel_size == (1, 1) and layer.groups == 1 and output.shape[2:] == (1, 1)
    return isinstance(layer, nn.Linear) and output.ndim == 2


def _collect_score_candidates(outputs: Any) -> dict[str, Tensor]:
    """Return the outputs that have one float vector per test image, by name or position.

    `outputs` may be a tensor, a sequence, a mapping, a named tuple or a dataclass.
    """
    if hasattr(outputs, "_asdict"):
        outputs = outputs._asdict()
    elif dataclasses.is_dataclass(outputs):
        outputs = vars(outputs)
    if not isinstance(outputs, Mapping):
        outputs = dict(enumerate(outputs if isinstance(outputs, tuple | list) else [outputs]))
    return {
        str(key): output.reshape(_TEST_BATCH_SIZE, -1)
        for key, output in outputs.items()
        if isinstance(output, Tensor)
        and output.is_floating_point()
        and output.shape[:1] == (_TEST_BATCH_SIZE,)
        and output.shape[2:].numel() == 1
    }


def _select_scores_key(
    outputs: Mapping[str, Tensor], class_count: int, linear_calls: Mapping[str, _LinearCall]
) -> str:
    """Identify the class scores by their name, then their width, then their producing layer."""
    if not outputs:
        raise EdgeAdaptError(
            "The model does not return one score for each class. "
            "Wrap it so that it returns a tensor of batch x classes."
        )
    keys = list(outputs)
    for predicate in (
        lambda key: key == "logits",
        lambda key: max(outputs[key].shape[1], 2) == class_count,
        lambda key: any(outputs[key].equal(call.logits) for call in linear_calls.values()),
    ):
        keys = list(filter(predicate, keys)) or keys
    if len(keys) > 1:
        raise EdgeAdaptError(
            f"The model's outputs {format_list(keys)} could each be its class scores. "
            "Wrap it so that it returns only the logits to adapt."
        )
    return keys[0]
