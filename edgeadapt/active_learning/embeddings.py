"""Embed the collected frames with the teacher and with the user's model."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from edgeadapt.config import InputOptions
from edgeadapt.data.class_names import read_class_names
from edgeadapt.engine.device import use_device
from edgeadapt.engine.device_selection import select_device
from edgeadapt.engine.inference import ModelOutputs, extract_features
from edgeadapt.models.classifier import ImageClassifier
from edgeadapt.models.loading.factory import load_source_model
from edgeadapt.models.loading.model_spec import ModelKind, parse_model_spec
from edgeadapt.models.loading.teacher import try_load_teacher
from edgeadapt_runtime import Classifier, ImageError, Result
from edgeadapt_runtime.image.decoding import read_image
from edgeadapt_runtime.image.loader import BATCH_SIZE, iter_decoded_batches
from edgeadapt_runtime.image.preprocessing import Preprocessing
from edgeadapt_runtime.utils.progress import track_progress
from edgeadapt_runtime.utils.types import Array, StrPath, Uint8Array

_THUMBNAIL_PREPROCESSING = Preprocessing(64, 64)


@dataclass(frozen=True)
class PoolEmbeddings:
    """The embeddings of N frames.

    Attributes:
        paths: The files that could be decoded.
        thumbnails: uint8, shape (N, 64, 64, 3).
        teacher: The teacher's features, or None without a teacher.
        model: The outputs of the user's model, or None without one. `scores` is None for a
            backbone, and `unfamiliar` is set only for a bundle.
    """

    paths: list[Path]
    thumbnails: Tensor
    teacher: ModelOutputs | None
    model: ModelOutputs | None


@dataclass(frozen=True)
class _Embedder:
    """A model's preprocessing, and the function that runs it on a uint8 (N, H, W, 3) batch."""

    preprocessing: Preprocessing
    embed_batch: Callable[[Uint8Array], ModelOutputs]


class EmbeddingModels:
    """The teacher and the user's model, loaded and ready to embed frames.

    Args:
        model: A model in any form that `fit` accepts as text, or None. A bundle runs as it is
            served, so `classes` and `input_options` do not apply to it.
        weights: The checkpoint of `model`. It must be None for a bundle.
        classes: The class names of `model`, as `read_class_names` accepts them.
        input_options: Overrides of the input configuration of `model`.
        teacher: The name or directory of the teacher, or "none".
        device: The device name, or None to select one.
        exit_stack: Keeps the models loaded on the device until it is closed.

    Attributes:
        labels: The class names of `model`. Empty for a backbone and without a model.
        teacher_skip_reason: Why the requested teacher is unavailable, if it is.
    """

    def __init__(
        self,
        model: str | None,
        weights: Path | None,
        classes: StrPath | Sequence[str] | None,
        input_options: InputOptions,
        teacher: str,
        device: str | None,
        exit_stack: contextlib.ExitStack,
    ) -> None:
        self._device = select_device(device)
        self._exit_stack = exit_stack
        self._model: _Embedder | None = None
        self._teacher: _Embedder | None = None
        self.labels: list[str] = []
        spec = None if model is None else parse_model_spec(model)
        # `load_source_model` rejects a bundle with `weights`.
        if spec is not None and spec.kind is ModelKind.BUNDLE and weights is None:
            classifier = exit_stack.enter_context(Classifier(spec.path))
            self.labels = classifier.labels
            self._model = _create_bundle_embedder(classifier)
        elif model is not None or weights is not None:
            class_names = None if classes is None else read_class_names(classes)
            source = load_source_model(model, weights, class_names, input_options)
            self.labels = source.labels
            self._model = self._create_network_embedder(
                source.network, source.native_preprocessing, with_scores=bool(source.labels)
            )
        loaded_teacher, self.teacher_skip_reason = try_load_teacher(teacher)
        if loaded_teacher is not None:
            self._teacher = self._create_network_embedder(
                loaded_teacher.network, loaded_teacher.preprocessing, with_scores=False
            )

    def embed_images(self, paths: list[Path], read_errors: list[str]) -> PoolEmbeddings:
        """Decode each image once, and run every model on it.

        Args:
            paths: The image files.
            read_errors: Receives a message for each file that cannot be decoded.

        Returns:
            The embeddings of the other files, in the order of `paths`.

        Raises:
            ImageError: No file can be decoded.
        """
        embedders = [embedder for embedder in (self._teacher, self._model) if embedder]
        preprocessings = [_THUMBNAIL_PREPROCESSING]
        preprocessings += [embedder.preprocessing for embedder in embedders]

        decoding = preprocessings[-1].decoding  # The model's, if there is one.

        def load_inputs(path: Path) -> tuple[Path, list[Uint8Array]]:
            pixels = read_image(path, decoding=decoding)
            return path, [preprocessing.apply(pixels, "rgb") for preprocessing in preprocessings]

        decoded_paths: list[Path] = []
        thumbnail_batches: list[Tensor] = []
        output_batches: list[list[ModelOutputs]] = [[] for _ in embedders]
        batches = iter_decoded_batches(paths, load_inputs)
        batch_count = math.ceil(len(paths) / BATCH_SIZE)
        for batch in track_progress(batches, "Embedding the frames", batch_count):
            read_errors += [str(item) for item in batch if isinstance(item, ImageError)]
            inputs_by_path = dict(item for item in batch if not isinstance(item, ImageError))
            if not inputs_by_path:
                continue
            thumbnails, *model_inputs = map(np.stack, zip(*inputs_by_path.values(), strict=True))
            decoded_paths += inputs_by_path
            thumbnail_batches.append(torch.from_numpy(thumbnails))
            for embedder, images, outputs in zip(
                embedders, model_inputs, output_batches, strict=True
            ):
                outputs.append(embedder.embed_batch(images))
        if not decoded_paths:
            first_error = read_errors[0] if read_errors else ""
            raise ImageError(f"No image could be decoded. {first_error}".strip())
        return PoolEmbeddings(
            paths=decoded_paths,
            thumbnails=torch.cat(thumbnail_batches),
            teacher=ModelOutputs.concatenate(output_batches[0]) if self._teacher else None,
            model=ModelOutputs.concatenate(output_batches[-1]) if self._model else None,
        )

    def _create_network_embedder(
        self, network: ImageClassifier, preprocessing: Preprocessing, *, with_scores: bool
    ) -> _Embedder:
        # No frame has been read yet, so `use_device` checks the precision on noise.
        shape = (2, preprocessing.height, preprocessing.width, 3)
        noise = torch.from_numpy(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))
        context = self._exit_stack.enter_context(use_device(network, self._device, noise))

        def embed_batch(images: Uint8Array) -> ModelOutputs:
            features = extract_features(network, torch.from_numpy(images), context, autocast=True)
            scores = network.head(features).softmax(1).cpu() if with_scores else None
            return ModelOutputs(features.cpu(), scores=scores)

        return _Embedder(preprocessing, embed_batch)


def _create_bundle_embedder(classifier: Classifier) -> _Embedder:
    def embed_batch(images: Uint8Array) -> ModelOutputs:
        results = classifier.predict_preprocessed(images)
        return ModelOutputs(
            torch.from_numpy(np.stack([_get_bundle_features(result) for result in results])),
            scores=torch.from_numpy(np.stack([result.scores for result in results])),
            unfamiliar=torch.tensor([bool(result.unfamiliar) for result in results]),
        )

    return _Embedder(classifier.preprocessing, embed_batch)


def _get_bundle_features(result: Result) -> Array:
    """Return the features that follow the layer means in the `statistics` output.

    A bundle of format 1 has no such output, so its scores are used instead.
    """
    if result.reference_statistics is None or result.statistics is None:
        return result.scores
    return result.reference_statistics.extract_embeddings(result.statistics)
