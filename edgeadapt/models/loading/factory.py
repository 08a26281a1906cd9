"""`load_source_model`: load any form of the `model` option as a `SourceModel`.

Nothing is cached. To reuse a model, load it once and pass `SourceModel.copy()` to each user.
"""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from edgeadapt.config import InputOptions, ModelArgument
from edgeadapt.models.batchnorm import unfreeze_batchnorm
from edgeadapt.models.classifier import ImageClassifier
from edgeadapt.models.head_extraction import attach_source_head
from edgeadapt.models.input_config import (
    NORMALIZATION_OPTIONS,
    PretrainedConfig,
    ResolvedInputs,
    compute_fill_color,
    create_unknown_scaling_error,
    resolve_inputs,
)
from edgeadapt.models.loading.architectures import Architecture
from edgeadapt.models.loading.resolver import IMAGENET_CLASS_COUNTS, resolve_model
from edgeadapt.models.normalization import Normalization
from edgeadapt_runtime.errors import EdgeAdaptError, format_option
from edgeadapt_runtime.image.preprocessing import Crop, Preprocessing
from edgeadapt_runtime.utils.types import StrPath

DEFAULT_BACKBONE = "tf_efficientnet_b0.ns_jft_in1k"


@dataclass(frozen=True)
class SourceModel:
    """A loaded model that is ready for adaptation.

    Attributes:
        name: The `model` option as given, or the class name of an `nn.Module`.
        network: The model, on the CPU, in float32 and eval mode.
        labels: The class names. Empty for a backbone, whose classes the support set replaces.
        has_sigmoid_outputs: Whether the original model scores each class with its own sigmoid.
        inputs: The input settings, including the caller's options.
        native_preprocessing: The same preprocessing at the size that the model was trained for,
            if that is known and supported, whatever `size` the caller requested.
        architecture: How to rebuild the network, if it comes from a library.
        bundle_directory: The bundle that the weights come from, if any.
        note: A message about the loading that the user should see.
    """

    name: str
    network: ImageClassifier
    labels: list[str]
    has_sigmoid_outputs: bool
    inputs: ResolvedInputs
    native_preprocessing: Preprocessing
    architecture: Architecture | None
    bundle_directory: Path | None
    note: str | None

    def copy(self) -> SourceModel:
        """Return a deep copy, which can be modified without affecting this model."""
        return copy.deepcopy(self)

    def with_crop(self, crop: Crop | None) -> SourceModel:
        """Return this model restricted to a region of the frame. The network is shared.

        Args:
            crop: The region. It defines the visible area, so it also disables the model's center
                crop margin. None keeps the model's own setting.
        """
        if crop is None:
            return self
        preprocessing = replace(self.inputs.preprocessing, crop=crop, crop_pct=1.0)
        return replace(
            self,
            inputs=replace(self.inputs, preprocessing=preprocessing),
            native_preprocessing=replace(self.native_preprocessing, crop=crop, crop_pct=1.0),
        )

    def with_inferred_normalization(self, normalization: Normalization) -> SourceModel:
        """Return this model with a normalization selected on the shots. The network is modified."""
        self.network.set_normalization(normalization)
        if normalization == self.inputs.normalization and self.inputs.has_default_scaling:
            return self
        fill = compute_fill_color(normalization)
        inputs = replace(
            self.inputs,
            preprocessing=replace(self.inputs.preprocessing, fill=fill),
            normalization=normalization,
            inferred_options=tuple(
                name for name in NORMALIZATION_OPTIONS if name in self.inputs.assumed_options
            ),
        )
        native_preprocessing = replace(self.native_preprocessing, fill=fill)
        return replace(self, inputs=inputs, native_preprocessing=native_preprocessing)

    def with_box_margin(self, margin: float | None) -> SourceModel:
        """Return this model with another margin around boxes, unless `margin` is None."""
        if margin is None:
            return self
        preprocessing = replace(self.inputs.preprocessing, box_margin=float(margin))
        return replace(
            self,
            inputs=replace(self.inputs, preprocessing=preprocessing),
            native_preprocessing=replace(self.native_preprocessing, box_margin=float(margin)),
        )

    def with_bit_depth_of(self, paths: Iterable[Path]) -> SourceModel:
        """Return this model set to the bit depth of a dataset's camera. The network is shared."""
        decoding = self.inputs.preprocessing.decoding.with_bit_depth_of(paths)
        preprocessing = replace(self.inputs.preprocessing, decoding=decoding)
        return replace(
            self,
            inputs=replace(self.inputs, preprocessing=preprocessing),
            native_preprocessing=replace(self.native_preprocessing, decoding=decoding),
        )


def load_source_model(
    model: ModelArgument | None,
    weights: StrPath | None,
    class_names: list[str] | None,
    options: InputOptions,
    *,
    require_class_names: bool = True,
    require_scaling: bool = True,
) -> SourceModel:
    """Load a model, resolve its input settings, and locate its head.

    Constructors draw from torch's global generator, so seed it for a reproducible result.

    Args:
        model: A timm name, `torchvision:NAME`, a Hugging Face repository, a model directory,
            `FILE.py:FUNCTION`, an ONNX file, a bundle, or an `nn.Module`, which is copied. None
            loads `DEFAULT_BACKBONE`.
        weights: Weights to load instead of the model's own.
        class_names: One name per output, instead of the names stored with the model.
        options: Overrides of the model's input settings.
        require_class_names: Whether to reject a model that has no class names and is not a
            backbone. Pass False if the model's own predictions are never used.
        require_scaling: Whether to reject a model whose pixel range is unknown and has no default.
            Pass False if it will be inferred from the shots.

    Raises:
        EdgeAdaptError: If the model cannot be loaded or run, or its class names are missing or
            do not match its outputs.
    """
    if not isinstance(model, str | os.PathLike | nn.Module | None):
        raise EdgeAdaptError(
            f"{format_option('model')} must be a name, a path or an nn.Module instance, got a "
            f"value of type {type(model).__name__}."
        )
    if model is None and weights is not None:
        raise EdgeAdaptError(
            f"{format_option('weights')} needs {format_option('model')}, to specify which network "
            "the weights belong to."
        )
    model = DEFAULT_BACKBONE if model is None else model
    name = type(model).__name__ if isinstance(model, nn.Module) else os.fspath(model)
    weights_path = None if weights is None else Path(weights)
    resolved = resolve_model(model, weights_path, options, keep_imagenet_classes=bool(class_names))
    labels = class_names or list(resolved.labels or [])
    if resolved.head is not None and len(labels) != len(resolved.labels or []):
        raise _create_class_count_error(name, len(resolved.labels or []), len(labels))

    inputs = resolve_inputs(resolved.config, options)
    if require_scaling and not inputs.has_default_scaling:
        raise create_unknown_scaling_error(name)
    height = inputs.preprocessing.height
    width = inputs.preprocessing.width
    network = ImageClassifier(_prepare_body(resolved.body), inputs.normalization, width)
    output_count, has_sigmoids = attach_source_head(network, height, width, len(labels))
    is_backbone = resolved.is_backbone or output_count in IMAGENET_CLASS_COUNTS
    if resolved.head is not None:
        network.head = resolved.head
        network.feature_tap = resolved.feature_tap
        network.auxiliary = resolved.auxiliary
    elif labels and len(labels) != output_count:
        raise _create_class_count_error(name, output_count, len(labels))
    elif require_class_names and not labels and not is_backbone:
        raise EdgeAdaptError(
            f"The weights of {weights or name} have no class names. List all {output_count} with "
            f"{format_option('classes')}, in the order of the network's outputs. "
            "For a single logit, name the negative class first."
        )
    native_preprocessing = _find_native_preprocessing(network, resolved.config, options)
    return SourceModel(
        name=name,
        network=network,
        labels=labels,
        has_sigmoid_outputs=(has_sigmoids or resolved.had_sigmoids)
        and not resolved.is_softmax_trained,
        inputs=inputs,
        native_preprocessing=native_preprocessing or inputs.preprocessing,
        architecture=resolved.architecture,
        bundle_directory=resolved.bundle_directory,
        note=resolved.note,
    )


def _prepare_body(body: nn.Module) -> nn.Module:
    """Move `body` to the CPU in float32, and make its frozen BatchNorm layers adaptable."""
    # Checked by name, because PyTorch has deprecated the module that defines the class.
    if any(base.__name__ == "ScriptModule" for base in type(body).__mro__):
        raise EdgeAdaptError("A TorchScript module cannot be adapted. Pass the Python nn.Module.")
    body = body.cpu().float()
    unfreeze_batchnorm(body)
    return body


def _find_native_preprocessing(
    network: ImageClassifier, config: PretrainedConfig, options: InputOptions
) -> Preprocessing | None:
    """Return the preprocessing at the model's own size, if it states one and runs at it."""
    inputs = resolve_inputs(config, InputOptions.select_from(options, size=None))
    preprocessing = inputs.preprocessing
    if "size" in inputs.assumed_options:
        return None
    if not network.supports_input_size(preprocessing.height, preprocessing.width):
        return None
    return preprocessing


def _create_class_count_error(name: str, output_count: int, name_count: int) -> EdgeAdaptError:
    return EdgeAdaptError(
        f"{name} has {output_count} outputs but {name_count} class names. Give "
        f"{format_option('classes')} one name for each output, in order. An ImageNet backbone "
        "needs none: it uses the names of the class directories."
    )
