"""Build int8 and fp16 variants, keeping more layers in fp32 until the accuracy gate passes."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from edgeadapt_exporters.bundle.model_file import write_model_file
from edgeadapt_exporters.bundle.samples import BundleSamples
from edgeadapt_exporters.quantization.fp16 import convert_to_fp16, simulate_fp16
from edgeadapt_exporters.quantization.int8_cpu import quantize_int8_cpu
from edgeadapt_exporters.quantization.int8_tensorrt import quantize_int8_tensorrt
from edgeadapt_exporters.validation.accuracy_cost import AccuracyCost, compute_accuracy_cost
from edgeadapt_exporters.validation.accuracy_gate import (
    FP16_LIMITS,
    INT8_LIMITS,
    GateLimits,
    GateResult,
    build_gate_record,
    evaluate_gate,
)
from edgeadapt_exporters.validation.augmentation import generate_augmented_images
from edgeadapt_exporters.validation.reference_statistics import measure_reference_statistics
from edgeadapt_runtime.backends.onnxruntime_cpu import OnnxRuntimeCpuEngine
from edgeadapt_runtime.bundle.manifest import Variant
from edgeadapt_runtime.bundle.schema import MODEL_FILES
from edgeadapt_runtime.bundle.self_check import SelfCheck, upscale_mosaics
from edgeadapt_runtime.utils.progress import show_spinner, track_progress
from edgeadapt_runtime.utils.types import Float32Array, Uint8Array

_BATCH_SIZE = 8
_CALIBRATION_SEED = 1
_CALIBRATION_AUGMENTED_COUNT = 32
_MAX_CALIBRATION_FRAMES = 32
_GATE_SEED = 2
_GATE_IMAGES_PER_CLASS = 12
_MIN_GATE_IMAGES = 384
_MAX_GATE_IMAGES = 2048
# Scoring stops after this many images if the mean total variation is this many times its limit.
_EARLY_STOP_IMAGE_COUNT = 64
_EARLY_STOP_FACTOR = 2


@dataclass(frozen=True)
class VariantRecipe:
    """How to build and evaluate one lower-precision variant.

    Attributes:
        convert: Maps the fp32 model's path, calibration images and the number of leading
            convolutions to keep in fp32 to the converted model.
        create_session: Returns a CPU session that reproduces the target hardware's arithmetic.
        limits: The limits of the accuracy gate.
        fp32_fractions: Leading fractions of the convolutions to keep in fp32, tried in increasing
            order. Early layers have the widest spread between channels and lose the most accuracy.
    """

    convert: Callable[[Path, Uint8Array, int], onnx.ModelProto]
    create_session: Callable[[onnx.ModelProto], OnnxRuntimeCpuEngine]
    limits: GateLimits
    fp32_fractions: tuple[float, ...]


def _create_int8_cpu_session(model: onnx.ModelProto) -> OnnxRuntimeCpuEngine:
    return OnnxRuntimeCpuEngine(model.SerializeToString())


def _create_fp16_session(model: onnx.ModelProto) -> OnnxRuntimeCpuEngine:
    return OnnxRuntimeCpuEngine(simulate_fp16(model).SerializeToString())


def _create_int8_tensorrt_session(model: onnx.ModelProto) -> OnnxRuntimeCpuEngine:
    # Run Q/DQ in float arithmetic, as ONNX defines it. Fused x86 kernels overflow on 8-bit weights.
    session_config = {"session.disable_quant_qdq": "1"}
    return OnnxRuntimeCpuEngine(model.SerializeToString(), session_config=session_config)


VARIANT_RECIPES = {
    "int8": VariantRecipe(
        convert=quantize_int8_cpu,
        create_session=_create_int8_cpu_session,
        limits=INT8_LIMITS,
        fp32_fractions=(0, 0.1, 0.25, 0.5),
    ),
    "fp16": VariantRecipe(
        convert=convert_to_fp16,
        create_session=_create_fp16_session,
        limits=FP16_LIMITS,
        fp32_fractions=(0, 0.25, 0.5),
    ),
    "int8-trt": VariantRecipe(
        convert=quantize_int8_tensorrt,
        create_session=_create_int8_tensorrt_session,
        limits=INT8_LIMITS,
        fp32_fractions=(0, 0.001, 0.25, 0.5, 0.75),
    ),
}


@dataclass(frozen=True)
class GateAttempt:
    """One candidate of the mixed-precision search, and its results in the accuracy gate.

    Attributes:
        variant: "int8", "fp16" or "int8-trt".
        fp32_layer_count: Number of leading convolutions kept in fp32.
        layer_count: Number of convolutions in the model.
        augmented_gate: The result on augmented support images.
        unlabeled_gate: The result on unlabeled frames. None if the bundle has no frames or the
            candidate failed on the augmented images.
    """

    variant: str
    fp32_layer_count: int
    layer_count: int
    augmented_gate: GateResult
    unlabeled_gate: GateResult | None

    @property
    def deciding_gate(self) -> GateResult:
        """The result that failed, or `augmented_gate` if none did."""
        if self.unlabeled_gate is not None and not self.unlabeled_gate.passed:
            return self.unlabeled_gate
        return self.augmented_gate


class VariantBuilder:
    """Builds the lower-precision variants of one model, sharing the fp32 reference scores.

    Args:
        fp32_variant: The bundle's fp32 model.
        samples: The bundle's stored images.

    Attributes:
        fp32_session: A CPU session of the fp32 model.
        attempts: Every candidate evaluated so far, in order.
    """

    def __init__(self, fp32_variant: Variant, samples: BundleSamples) -> None:
        self._fp32_path = fp32_variant.path
        self._metadata = fp32_variant.verify()
        self._samples = samples
        self.fp32_session = OnnxRuntimeCpuEngine(fp32_variant.path)
        self.attempts: list[GateAttempt] = []
        frames = samples.unlabeled_images
        if frames is None:
            frames = samples.support_images[:0]
        # The gate must not evaluate on frames that were used for calibration.
        calibration_count = min(_MAX_CALIBRATION_FRAMES, len(frames) // 4)
        self._calibration_frames = frames[:calibration_count]
        self._gate_frames = frames[calibration_count:]

    @functools.cached_property
    def layer_count(self) -> int:
        """The number of convolutions in the model."""
        return sum(node.op_type == "Conv" for node in onnx.load(self._fp32_path).graph.node)

    def build(self, name: str, output_directory: Path) -> Variant | None:
        """Write the candidate with the fewest fp32 layers that passes the accuracy gate.

        Args:
            name: A key of `VARIANT_RECIPES`.
            output_directory: Where to write the model file. The manifest is not updated.

        Returns:
            The variant, or None if no candidate passes.
        """
        recipe = VARIANT_RECIPES[name]
        counts = {math.ceil(fraction * self.layer_count) for fraction in recipe.fp32_fractions}
        for fp32_layer_count in sorted(count for count in counts if count < self.layer_count):
            with show_spinner(f"Converting the model to {name}"):
                model = recipe.convert(self._fp32_path, self._calibration_images, fp32_layer_count)
                session = recipe.create_session(model)
            check = self._run_gate(name, session, fp32_layer_count)
            if check is not None:
                return self._write_variant(name, model, session, output_directory, check)
        return None

    def build_for_timing(self, name: str, output_directory: Path, fp32_layer_count: int) -> Variant:
        """Write a variant with minimal calibration and no accuracy gate, only to measure latency.

        Args:
            name: A key of `VARIANT_RECIPES`.
            output_directory: Where to write the model file. The manifest is not updated.
            fp32_layer_count: Number of leading convolutions to keep in fp32.

        Returns:
            A variant that is as fast as the gated one, and must not be served.
        """
        recipe = VARIANT_RECIPES[name]
        model = recipe.convert(self._fp32_path, self._samples.augmented_images, fp32_layer_count)
        return self._write_variant(name, model, recipe.create_session(model), output_directory, {})

    def _run_gate(
        self, name: str, session: OnnxRuntimeCpuEngine, fp32_layer_count: int
    ) -> dict[str, Any] | None:
        """Evaluate a candidate and record the attempt. Return its manifest record if it passes."""
        limits = VARIANT_RECIPES[name].limits
        basis = "augmented images"
        scores = self._score_with_early_stop(session, limits, f"Checking {name}")
        reference_scores = self._fp32_augmented_scores[: len(scores)]
        augmented_gate = evaluate_gate(reference_scores, scores, limits)
        unlabeled_gate = None
        if augmented_gate.passed and len(self._gate_frames):
            basis = "unlabelled frames"
            reference_scores = self._fp32_frame_scores
            scores = _score_images(session, self._gate_frames)
            frame_limits = limits.relax_for_sample_size(len(scores))
            unlabeled_gate = evaluate_gate(reference_scores, scores, frame_limits)
        attempt = GateAttempt(
            name, fp32_layer_count, self.layer_count, augmented_gate, unlabeled_gate
        )
        self.attempts.append(attempt)
        if not attempt.deciding_gate.passed:
            return None
        cost = self._compute_validation_cost(session)
        if cost is None:
            cost = compute_accuracy_cost(basis, reference_scores, scores)
        return build_gate_record(augmented_gate, fp32_layer_count, cost)

    def _write_variant(
        self,
        name: str,
        model: onnx.ModelProto,
        session: OnnxRuntimeCpuEngine,
        output_directory: Path,
        check: dict[str, Any],
    ) -> Variant:
        """Write `model` with self-check scores and reference statistics measured on `session`."""
        mosaics = self._metadata.self_check.mosaics
        preprocessing = self._metadata.preprocessing
        images = upscale_mosaics(mosaics, preprocessing.height, preprocessing.width)
        self_check = SelfCheck(mosaics, session.infer_scores(images))
        statistics = self._metadata.reference_statistics
        if statistics is not None:  # Bundle format 1 has none.
            statistics = measure_reference_statistics(
                session, self._samples, statistics.embedding_offset
            )
        metadata = replace(
            self._metadata, variant=name, self_check=self_check, reference_statistics=statistics
        )
        path = output_directory / MODEL_FILES[name]
        return Variant(name, path, write_model_file(model, metadata, path), check)

    def _compute_validation_cost(self, session: OnnxRuntimeCpuEngine) -> AccuracyCost | None:
        images = self._samples.validation_images
        if images is None:
            return None
        return compute_accuracy_cost(
            "validation images",
            self._fp32_validation_scores,
            _score_images(session, images),
            self._samples.validation_targets,
        )

    @functools.cached_property
    def _calibration_images(self) -> Uint8Array:
        samples = self._samples
        augmented_images = itertools.islice(
            generate_augmented_images(
                samples.support_images, samples.support_targets, _CALIBRATION_SEED
            ),
            _CALIBRATION_AUGMENTED_COUNT,
        )
        return np.stack([*samples.support_images, *self._calibration_frames, *augmented_images])

    @functools.cached_property
    def _fp32_augmented_scores(self) -> Float32Array:
        batches = self._iter_augmented_scores(self.fp32_session, "Scoring augmented images in fp32")
        return np.concatenate(list(batches))

    @functools.cached_property
    def _fp32_frame_scores(self) -> Float32Array:
        return _score_images(self.fp32_session, self._gate_frames)

    @functools.cached_property
    def _fp32_validation_scores(self) -> Float32Array:
        assert self._samples.validation_images is not None
        return _score_images(self.fp32_session, self._samples.validation_images)

    def _score_with_early_stop(
        self, session: OnnxRuntimeCpuEngine, limits: GateLimits, description: str
    ) -> Float32Array:
        """Score the augmented images, or only the first ones if the candidate clearly fails."""
        reference_scores = self._fp32_augmented_scores[:_EARLY_STOP_IMAGE_COUNT]
        batches = []
        for batch_scores in self._iter_augmented_scores(session, description):
            batches.append(batch_scores)
            if len(batches) * _BATCH_SIZE == _EARLY_STOP_IMAGE_COUNT:
                result = evaluate_gate(reference_scores, np.concatenate(batches), limits)
                if result.mean_total_variation > _EARLY_STOP_FACTOR * limits.mean_total_variation:
                    break
        return np.concatenate(batches)

    def _iter_augmented_scores(
        self, session: OnnxRuntimeCpuEngine, description: str
    ) -> Iterator[Float32Array]:
        """Yield scores batch by batch. The seed is fixed, so every call sees the same images."""
        targets = self._samples.support_targets
        image_count = _GATE_IMAGES_PER_CLASS * len(np.unique(targets))
        image_count = min(max(_MIN_GATE_IMAGES, image_count), _MAX_GATE_IMAGES)
        images = generate_augmented_images(self._samples.support_images, targets, _GATE_SEED)
        for _ in track_progress(range(image_count // _BATCH_SIZE), description):
            yield session.infer_scores(np.stack(list(itertools.islice(images, _BATCH_SIZE))))


def _score_images(session: OnnxRuntimeCpuEngine, images: Uint8Array) -> Float32Array:
    starts = track_progress(range(0, len(images), _BATCH_SIZE), "Scoring camera images")
    return np.concatenate(
        [session.infer_scores(images[start : start + _BATCH_SIZE]) for start in starts]
    )
