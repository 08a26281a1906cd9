"""Load the teacher: a foundation model whose embeddings are used for pseudo-labeling."""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from timm.models import VisionTransformer

from edgeadapt.config import NO_TEACHER, InputOptions
from edgeadapt.models.batchnorm import unfreeze_batchnorm
from edgeadapt.models.classifier import ImageClassifier
from edgeadapt.models.head_extraction import attach_source_head
from edgeadapt.models.input_config import resolve_inputs
from edgeadapt.models.loading.architectures import Architecture
from edgeadapt.models.loading.hub import DownloadError
from edgeadapt.models.loading.resolver import resolve_model
from edgeadapt_runtime.errors import EdgeAdaptError, format_option
from edgeadapt_runtime.image.preprocessing import Preprocessing
from edgeadapt_runtime.utils.progress import show_spinner

# DINOv2's native size of 518 pixels is seven times as expensive.
MAX_TEACHER_SIDE = 224


@dataclass(frozen=True)
class Teacher:
    """A feature extractor.

    Attributes:
        network: The model, on the CPU. Only its features are meaningful.
        preprocessing: The input that it expects.
        architecture: How to rebuild it, if it comes from a library.
    """

    network: ImageClassifier
    preprocessing: Preprocessing
    architecture: Architecture | None = None

    def resize(self, requested: Preprocessing) -> Teacher:
        """Return a copy with the framing of `requested`, at the nearest size that it supports."""
        height, width = requested.height, requested.width
        network = self.network.copy_for_width(width)
        architecture = self.architecture
        if isinstance(network.body, VisionTransformer):
            patch_height, patch_width = network.body.patch_embed.patch_size
            height = patch_height * math.ceil(height / patch_height)
            width = patch_width * math.ceil(width / patch_width)
            architecture = _set_input_size(network.body, architecture, height, width)
        elif not network.supports_input_size(height, width):
            height, width = self.preprocessing.height, self.preprocessing.width
        network.input_normalization.set_width(width)
        return Teacher(network, replace(requested, height=height, width=width), architecture)


class TeacherLoadResult(NamedTuple):
    """A teacher, or the reason why it is unavailable. Both are None if none was requested."""

    teacher: Teacher | None
    skip_reason: str | None

    def copy(self) -> TeacherLoadResult:
        """Return a deep copy, which can be modified without affecting this result."""
        return copy.deepcopy(self)


def try_load_teacher(name: str) -> TeacherLoadResult:
    """Load a teacher. A failed download is not an error, since callers can proceed without one.

    Args:
        name: Any form of the `model` option, or "none".

    Raises:
        EdgeAdaptError: If `name` is invalid, or the model cannot be loaded for another reason.
    """
    if name.lower() == NO_TEACHER:
        return TeacherLoadResult(None, None)
    try:
        with show_spinner("Loading the teacher"):
            return TeacherLoadResult(load_backbone(name), None)
    except DownloadError as error:
        reason = f"{name} is not cached, and cannot be downloaded: {error.cause}"
        return TeacherLoadResult(None, reason)
    except EdgeAdaptError as error:
        raise EdgeAdaptError(f"{format_option('teacher')}: {error}") from error


def load_backbone(name: str) -> Teacher:
    """Load any form of the `model` option as a feature extractor.

    Raises:
        EdgeAdaptError: If the model cannot be loaded.
    """
    resolved = resolve_model(name, None, InputOptions())
    body: Any = resolved.body.cpu().float()
    unfreeze_batchnorm(body)
    architecture = resolved.architecture
    inputs = resolve_inputs(resolved.config, InputOptions())
    if inputs.preprocessing.height > MAX_TEACHER_SIDE and hasattr(body, "set_input_size"):
        architecture = _set_input_size(body, architecture, MAX_TEACHER_SIDE, MAX_TEACHER_SIDE)
        inputs = resolve_inputs(resolved.config, InputOptions(size=MAX_TEACHER_SIDE))
    preprocessing = inputs.preprocessing
    network = ImageClassifier(body, inputs.normalization, preprocessing.width)
    attach_source_head(network, preprocessing.height, preprocessing.width)
    return Teacher(network, preprocessing, architecture)


def _set_input_size(
    body: Any, architecture: Architecture | None, height: int, width: int
) -> Architecture | None:
    """Resample a timm transformer's position embedding in place, and return how to rebuild it."""
    body.set_input_size(img_size=(height, width))
    if architecture is None:
        return None
    return replace(architecture, arguments={**architecture.arguments, "img_size": [height, width]})
