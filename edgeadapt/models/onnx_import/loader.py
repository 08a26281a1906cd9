"""Load an ONNX classifier in the most adaptable form whose outputs match the original file's."""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from edgeadapt.config import InputOptions
from edgeadapt.data.class_names import convert_to_class_names
from edgeadapt.models.classifier import ImageClassifier
from edgeadapt.models.head_extraction import attach_source_head
from edgeadapt.models.input_config import PretrainedConfig, ResolvedInputs, resolve_inputs
from edgeadapt.models.normalization import InputNormalization
from edgeadapt.models.onnx_import.graph_split import (
    GraphSplit,
    copy_with_outputs,
    extract_trunk,
    find_graph_split,
    wrap_in_scan,
)
from edgeadapt.models.onnx_import.input_spec import OnnxInputSpec, read_input_spec
from edgeadapt.models.onnx_import.legacy_operators import remove_zipmap
from edgeadapt.models.onnx_import.metadata import read_config_and_labels
from edgeadapt.models.onnx_import.modules import (
    ImportedClassifier,
    OnnxRuntimeModule,
    convert_to_torch,
    replace_names,
)
from edgeadapt.models.onnx_import.opset_conversion import (
    canonicalize_model,
    simplify_for_conversion,
)
from edgeadapt_exporters.graph.torch_export import export_to_onnx
from edgeadapt_exporters.validation.reference_scores import compute_reference_scores
from edgeadapt_runtime.backends.onnxruntime_cpu import OnnxRuntimeCpuEngine, create_session
from edgeadapt_runtime.errors import EdgeAdaptError, MissingDependencyError, format_option
from edgeadapt_runtime.image.resize import resize_image
from edgeadapt_runtime.utils.text import summarize_error
from edgeadapt_runtime.utils.types import Array, Uint8Array

# Limits on the absolute error, relative to the largest expected value.
_FLOAT32_TOLERANCE = 1e-3
_LOW_PRECISION_TOLERANCE = 0.05
_TEST_IMAGE_COUNT = 3


@dataclass(frozen=True)
class ImportedModel:
    """A loaded ONNX classifier.

    Attributes:
        body: Maps normalized NCHW images to logits.
        config: The input settings that the file determines.
        labels: The class names in the file's metadata. Empty if it has none.
        has_sigmoids: Whether the file applies a separate sigmoid to each of several logits.
        conversion_error: Why the trunk is frozen in ONNX Runtime, or None if it is trainable.
    """

    body: nn.Module
    config: PretrainedConfig
    labels: list[str]
    has_sigmoids: bool
    conversion_error: str | None


def load_onnx_model(path: Path, options: InputOptions) -> ImportedModel:
    """Import an ONNX classifier, and verify it against ONNX Runtime on test images.

    The graph is split into a trunk and a linear head. The trunk is converted to PyTorch if the
    result matches, is differentiable and can be exported. Otherwise it runs in ONNX Runtime.

    Args:
        path: The ONNX file.
        options: The caller's input options.

    Raises:
        MissingDependencyError: If onnx2torch is not installed.
        EdgeAdaptError: If the file is corrupt, is not an image classifier, or conflicts with
            `options`.
    """
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The converter warns about what is verified anyway.
            return _import_model(path, options)
    except EdgeAdaptError:
        raise
    except Exception as error:  # Protobuf, ONNX and ONNX Runtime share no narrower base.
        raise _create_import_error(path, error) from error


def _create_import_error(path: Path, error: Exception) -> EdgeAdaptError:
    """Return an error that suspects the file only if ONNX Runtime cannot load it either."""
    try:
        session = create_session(path, ["CPUExecutionProvider"], None)
    except Exception:  # ONNX Runtime's exceptions share no narrower base.
        return EdgeAdaptError(
            f"Cannot use the ONNX file {path}: {summarize_error(error)}. Check that it is complete "
            "and runs in ONNX Runtime, and if you can, export it again at opset 17."
        )
    size_hint = ""
    if any(not isinstance(size, int) for item in session.get_inputs() for size in item.shape[1:]):
        size_hint = f"check {format_option('size')}, or "
    return EdgeAdaptError(
        f"{path} loads in ONNX Runtime, but cannot be imported: {summarize_error(error)}. "
        f"To adapt it, {size_hint}export it at opset 17 with standard operators only."
    )


def _import_model(path: Path, options: InputOptions) -> ImportedModel:
    original = onnx.load(path, format="protobuf")
    zipmap_labels = convert_to_class_names(remove_zipmap(original))
    model = canonicalize_model(original)
    input_spec = read_input_spec(model, options, path)
    config, labels = read_config_and_labels(model, input_spec, path)
    labels = zipmap_labels or labels
    inputs = _resolve_onnx_inputs(config, options, input_spec, path)
    images, graph_inputs = _create_test_inputs(inputs, input_spec)

    output_index, scores = _compute_scores(model, input_spec, graph_inputs, path)
    original_input = next(item for item in original.graph.input if item.name == input_spec.name)
    original_spec = replace(input_spec, element_type=original_input.type.tensor_type.elem_type)
    _, original_scores = _compute_scores(original, original_spec, graph_inputs, path)
    # A float16 original has rounding errors, and may overflow on noise images.
    original_scores = original_scores.where(original_scores.isfinite(), scores)
    _check_close(scores.numpy(), original_scores.numpy(), _LOW_PRECISION_TOLERANCE)

    output_name = model.graph.output[output_index].name
    split, features, head = _extract_head(
        model, input_spec, output_name, graph_inputs, scores, path
    )
    features_name = split.features_name
    has_sigmoids = split.has_sigmoid and head.out_features > 1
    try:
        graph = extract_trunk(model, input_spec, features_name, dynamic_batch=True)
        graph, trunk = _convert_trunk(graph)
        _check_trunk(trunk, graph_inputs, features)
        body = ImportedClassifier(trunk, head, input_spec.channels_last, graph)
        with torch.enable_grad():
            trunk(graph_inputs.clone().requires_grad_()).sum().backward()
        body.zero_grad()
        network = ImageClassifier(body, inputs.normalization, inputs.preprocessing.width)
        _check_export(network, images)
        return ImportedModel(body, config, labels, has_sigmoids, None)
    except MissingDependencyError:
        raise
    except Exception as error:  # Whatever the cause, the graph can still run unconverted.
        graph = extract_trunk(model, input_spec, features_name, dynamic_batch=False)
        graph = wrap_in_scan(graph, input_spec, features.shape[1])
        trunk = OnnxRuntimeModule(graph)
        _check_trunk(trunk, graph_inputs, features)
        body = ImportedClassifier(trunk, head, input_spec.channels_last, graph)
        return ImportedModel(body, config, labels, has_sigmoids, summarize_error(error))


def _convert_trunk(graph: onnx.ModelProto) -> tuple[onnx.ModelProto, nn.Module]:
    """Return the graph that was converted, and its module."""
    try:
        renamed = replace_names(graph)
        return renamed, convert_to_torch(renamed)
    except MissingDependencyError:
        raise
    except Exception:  # Only then, because the node order determines a bundle's weight keys.
        renamed = replace_names(simplify_for_conversion(graph))
        return renamed, convert_to_torch(renamed)


def _resolve_onnx_inputs(
    config: PretrainedConfig, options: InputOptions, input_spec: OnnxInputSpec, path: Path
) -> ResolvedInputs:
    """Resolve the input settings, and check that the graph accepts their size."""
    inputs = resolve_inputs(config, options)
    height = inputs.preprocessing.height
    width = inputs.preprocessing.width
    if input_spec.height not in (None, height) or input_spec.width not in (None, width):
        raise EdgeAdaptError(
            f"{path} accepts only {input_spec.width}x{input_spec.height} images, not "
            f"{width}x{height}. Omit {format_option('size')}."
        )
    return inputs


def _create_test_inputs(
    inputs: ResolvedInputs, input_spec: OnnxInputSpec
) -> tuple[Uint8Array, Tensor]:
    """Return smooth random uint8 images, and the same normalized and in the graph's layout."""
    height = inputs.preprocessing.height
    width = inputs.preprocessing.width
    rng = np.random.default_rng(0)
    noise = rng.integers(256, size=(_TEST_IMAGE_COUNT, 8, 8, 3), dtype=np.uint8)
    images = np.stack([resize_image(image, height, width) for image in noise])
    pixels = InputNormalization(inputs.normalization, width)(torch.tensor(images)).contiguous()
    return images, pixels.permute(0, 2, 3, 1) if input_spec.channels_last else pixels


def _check_trunk(trunk: nn.Module, graph_inputs: Tensor, expected_features: Tensor) -> None:
    for batch_size in (1, len(graph_inputs)):
        features = trunk(graph_inputs[:batch_size]).detach()
        _check_close(features.numpy(), expected_features[:batch_size].numpy())


def _check_export(network: ImageClassifier, images: Uint8Array) -> None:
    """Verify the export now, so that a failure does not waste minutes of training."""
    class_count = attach_source_head(network, *images.shape[1:3]).class_count
    exported = export_to_onnx(network, images[:2], class_count)
    engine = OnnxRuntimeCpuEngine(exported.SerializeToString())
    _check_close(engine.infer_scores(images), compute_reference_scores(network, images))


def _check_close(
    actual: Array, expected: Array, relative_tolerance: float = _FLOAT32_TOLERANCE
) -> None:
    if actual.shape != expected.shape:
        raise ValueError(
            f"the converted model's output has shape {actual.shape}, expected {expected.shape}"
        )
    max_error = np.abs(actual - expected).max()
    tolerance = relative_tolerance * np.abs(expected).max()
    if not max_error <= tolerance:  # Also true for NaN.
        raise ValueError(
            f"the converted model's output differs from the reference: max absolute error "
            f"{max_error:.3g} exceeds tolerance {tolerance:.3g}"
        )


def _run_per_image(
    model: onnx.ModelProto, input_spec: OnnxInputSpec, graph_inputs: Tensor
) -> list[list[Any]]:
    """Return all outputs for each image, which is repeated to fill a fixed batch size."""
    session = create_session(model.SerializeToString(), ["CPUExecutionProvider"], None)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(input_spec.element_type)
    images = (graph_inputs.round() if dtype.kind in "iu" else graph_inputs).numpy().astype(dtype)
    batch_size = input_spec.batch_size or 1
    return [
        session.run(None, {input_spec.name: np.stack([image] * batch_size)}) for image in images
    ]


def _stack_output(runs: list[list[Any]], output_index: int, input_spec: OnnxInputSpec) -> Tensor:
    """Gather one output of `_run_per_image` as a float32 tensor with one row per image."""
    rows = [outputs[output_index].reshape(input_spec.batch_size or 1, -1)[0] for outputs in runs]
    return torch.from_numpy(np.stack(rows)).float()


def _compute_scores(
    model: onnx.ModelProto, input_spec: OnnxInputSpec, graph_inputs: Tensor, path: Path
) -> tuple[int, Tensor]:
    """Return the index and the values of the first output that is one float vector per image."""
    runs = _run_per_image(model, input_spec, graph_inputs)
    for output_index, output in enumerate(runs[0]):
        is_float = isinstance(output, np.ndarray) and output.dtype.kind == "f"
        if is_float and sum(size > 1 for size in output.shape[1:]) <= 1:
            return output_index, _stack_output(runs, output_index, input_spec)
    raise EdgeAdaptError(f"{path} is not a classifier: no output has one score for each class.")


def _extract_head(
    model: onnx.ModelProto,
    input_spec: OnnxInputSpec,
    output_name: str,
    graph_inputs: Tensor,
    scores: Tensor,
    path: Path,
) -> tuple[GraphSplit, Tensor, nn.Linear]:
    """Find a linear layer that reproduces `scores`: the graph's final one, or else the identity.

    Returns:
        The split before the layer, the layer's input on `graph_inputs`, and the layer.
    """
    for split in (find_graph_split(model, input_spec, output_name), GraphSplit(output_name)):
        all_names = (split.features_name, split.weight_name, *split.bias_names)
        names = list(dict.fromkeys(filter(None, all_names)))
        runs = _run_per_image(copy_with_outputs(model, names), input_spec, graph_inputs)
        values = {
            name: torch.tensor(value).float() for name, value in zip(names, runs[0], strict=True)
        }
        features = _stack_output(runs, 0, input_spec)
        feature_count = features.shape[1]
        if split.weight_name:
            weight = values[split.weight_name].flatten(1)
        else:
            weight = torch.eye(feature_count)
        if split.is_weight_transposed:
            weight = weight.T
        if weight.shape != (scores.shape[1], feature_count):
            continue
        head = nn.Linear(feature_count, scores.shape[1]).requires_grad_(False)
        head.weight.copy_(weight)
        head.bias.zero_().add_(sum(values[name].flatten() for name in split.bias_names))
        if _logits_match_scores(head(features), scores, split):
            return split, features, head
    raise EdgeAdaptError(f"Cannot find the logits in {path}. Export it so that it returns them.")


def _logits_match_scores(logits: Tensor, scores: Tensor, split: GraphSplit) -> bool:
    """Return whether `scores` are `logits`, or their softmax, log-softmax or sigmoid."""
    candidates = [logits.softmax(1), logits.log_softmax(1), logits.sigmoid()]
    # Values in [0, 1] that do not come from a linear layer are probabilities, not logits.
    if split.weight_name or scores.min() < 0 or scores.max() > 1:
        candidates.append(logits)
    relative_tolerance = _LOW_PRECISION_TOLERANCE if split.is_quantized else _FLOAT32_TOLERANCE
    tolerance = relative_tolerance * max(1.0, float(scores.abs().max()))
    return any((candidate - scores).abs().max() <= tolerance for candidate in candidates)
