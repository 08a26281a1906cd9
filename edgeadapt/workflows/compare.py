"""`compare`: run several adaptation methods on the same support sets and the same test set."""

import copy
import random
import statistics
import time
from collections import defaultdict
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from edgeadapt.config import MAX_VALIDATION_IMAGES, AdaptationConfig, CompareConfig
from edgeadapt.data.class_mapping import ClassMapping, match_classes
from edgeadapt.data.dataset import ImageDataset
from edgeadapt.data.fit_data import FitData
from edgeadapt.data.labels.label_set import LabelSet
from edgeadapt.data.labels.reading import read_label_set
from edgeadapt.data.pixel_limit import check_requested_size
from edgeadapt.engine.device import use_device
from edgeadapt.engine.device_selection import select_device
from edgeadapt.models.classifier import ImageClassifier
from edgeadapt.option_schema import accept_options
from edgeadapt.recipes.baselines.registry import BASELINES, adapt_with_baseline, get_skip_reason
from edgeadapt.recipes.baselines.tta import DEFAULT_STREAM, PROTOCOL_STREAMS, StreamConfig
from edgeadapt.recipes.candidates import Student
from edgeadapt.recipes.pipeline import create_task, run_adaptation_pipeline
from edgeadapt.workflows.model_loading import load_configured_model, use_seed
from edgeadapt.workflows.source_checks import check_source_model
from edgeadapt_runtime.errors import EdgeAdaptError, format_option

# A frozen model's predictions do not depend on the batch, and small batches stay in the CPU cache.
_FROZEN_MODEL_STREAM = StreamConfig(batch=8)


@dataclass(frozen=True)
class MethodScore:
    """One method's results over all draws.

    Attributes:
        method: The method's name.
        accuracy: Mean test accuracy, from 0 to 1.
        accuracy_std: Standard deviation of the accuracy between draws; None for a single draw.
        draws: The accuracy of each draw.
        gap_to_best: The best method's accuracy minus this one's.
        gap_standard_error: Standard error of that gap, over both images and draws.
        seconds: Mean duration of the adaptation.
        inference_seconds: Mean duration of inference on all the test images used, in PyTorch.
    """

    method: str
    accuracy: float
    accuracy_std: float | None
    draws: list[float]
    gap_to_best: float
    gap_standard_error: float
    seconds: float
    inference_seconds: float


@dataclass(frozen=True)
class StreamScore:
    """One method's results on one test stream, in the first draw.

    Attributes:
        method: The method's name.
        batch: The stream's batch size.
        by_class: Whether the images are sorted by class instead of shuffled.
        imbalance: How many times rarer the last class is than the first; 1 keeps every image.
        count: Number of images in the stream.
        accuracy: Accuracy on the stream, from 0 to 1.
        changed: Number of images whose prediction differs from that in the main run.
    """

    method: str
    batch: int
    by_class: bool
    imbalance: int
    count: int
    accuracy: float
    changed: int


@dataclass(frozen=True)
class CompareResult:
    """The result of `compare`.

    Attributes:
        model: The source model's name.
        input_note: Names the model's input options if the shots selected them; otherwise None.
        source_may_be_misfed: Whether the model's input normalization is an assumption that the
            shots do not confirm.
        shots: Number of support images in each draw.
        draws: Number of draws.
        same_shots_each_draw: Whether the draws differ only in their seed.
        count: Number of test images used.
        shots_in_data: Number of test images excluded because they are also support images.
        data_notes: Which splits of the labelled data were used, and what was left out.
        methods: The results of each method.
        streams: The results of each method on each stream; empty without `streams`.
        skipped: The reason for each method that cannot run on this model.
    """

    model: str
    input_note: str | None
    source_may_be_misfed: bool
    shots: int
    draws: int
    same_shots_each_draw: bool
    count: int
    shots_in_data: int
    data_notes: list[str]
    methods: list[MethodScore]
    streams: list[StreamScore]
    skipped: dict[str, str]


@accept_options(CompareConfig)
def compare(config: CompareConfig) -> CompareResult:
    """Adapt a model with each of several methods, and measure them on the same test set.

    Returns:
        A `CompareResult` with each method's accuracy, its gap to the best, and its timings.

    Raises:
        EdgeAdaptError: An option, the model or an image is invalid, or no method can run.
    """
    device = select_device(config.device)
    support = read_label_set(config.support, "support")
    test_labels = read_label_set(config.data, "data")
    if config.shots and config.shots > max(map(len, support.classes.values())):
        raise EdgeAdaptError(
            f"No class in {support.name} has {config.shots} images. Lower {format_option('shots')}."
        )
    seeds = range(config.seed, config.seed + config.draws)
    draws = [_sample_shots(support, config.shots, seed) for seed in seeds]
    used_shots = support.select({sample for draw in draws for sample in draw.samples})
    check_requested_size(config.size, used_shots)
    check_requested_size(config.size, test_labels, MAX_VALIDATION_IMAGES)
    with use_seed(config.seed):
        source_model = load_configured_model(config).with_bit_depth_of(used_shots.image_files)
        class_mapping = match_classes(support, source_model.labels)
        methods, skipped = _select_methods(config, source_model.network, class_mapping)
        # The test set excludes every image that any draw uses as a shot.
        all_data = FitData(
            support=used_shots,
            class_mapping=class_mapping,
            native_preprocessing=source_model.inputs.preprocessing,
            seed=config.seed,
            replay_set=None,
            validation=test_labels,
        )
        source_model = check_source_model(source_model, all_data, config, device)
        preprocessing = all_data.native_preprocessing
        test_set = all_data.get_validation_set(preprocessing)
        assert test_set is not None
        streams = PROTOCOL_STREAMS if config.streams is True else config.streams or ()
        evaluator = _MethodEvaluator(test_set, device, list(streams))
        for seed, draw in zip(seeds, draws, strict=True):
            fit_data = replace(all_data, support=draw, seed=seed, validation=None)
            fit_data.get_support_set(preprocessing)  # Decoded here, outside the timed section.
            for method in methods:
                start_time = time.perf_counter()
                model = _adapt_model(method, source_model.network, fit_data, device)
                evaluator.add_draw(method, model, seed, time.perf_counter() - start_time)
    return CompareResult(
        model=source_model.name,
        input_note=source_model.inputs.describe_inferred_options(),
        source_may_be_misfed=all_data.source_may_be_misfed,
        shots=len(draws[0].samples),
        draws=config.draws,
        same_shots_each_draw=used_shots == draws[0],
        count=len(test_set),
        shots_in_data=len(all_data.leaked_validation_paths),
        data_notes=[*support.notes, *test_labels.notes],
        methods=evaluator.compute_method_scores(),
        streams=evaluator.stream_scores,
        skipped=skipped,
    )


def _select_methods(
    config: CompareConfig, model: ImageClassifier, class_mapping: ClassMapping
) -> tuple[list[str], dict[str, str]]:
    """Return the requested methods that can run on `model`, and the reason for each other one."""
    reasons = {
        name: get_skip_reason(name, model, class_mapping) for name in config.resolve_methods()
    }
    skipped = {name: reason for name, reason in reasons.items() if reason}
    methods = [name for name in reasons if name not in skipped]
    if not methods:
        raise EdgeAdaptError(
            f"None of {format_option('methods')} can run: {next(iter(skipped.values()))}."
        )
    return methods, skipped


def _sample_shots(support: LabelSet, shot_count: int | None, seed: int) -> LabelSet:
    """Return up to `shot_count` random samples per class, or all of them if it is None."""
    rng = random.Random(seed)
    return support.select(
        {
            sample
            for members in support.classes.values()
            for sample in rng.sample(members, min(shot_count or len(members), len(members)))
        }
    )


def _adapt_model(
    method: str, source_model: ImageClassifier, fit_data: FitData, device: torch.device
) -> ImageClassifier:
    preprocessing = fit_data.native_preprocessing
    if method == "auto":
        config = AdaptationConfig(seed=fit_data.seed)
        source = Student(source_model, preprocessing)
        task = create_task(source_model, fit_data, config, device)
        return run_adaptation_pipeline(source, [source], task).model
    support_set = fit_data.get_support_set(preprocessing)
    return adapt_with_baseline(
        method, source_model, support_set, fit_data.class_mapping, device, fit_data.seed
    )


class _MethodEvaluator:
    """Runs adapted models on the test set, and aggregates the results by method."""

    def __init__(
        self, test_set: ImageDataset, device: torch.device, streams: list[StreamConfig]
    ) -> None:
        self._test_set = test_set
        self._device = device
        self._streams = streams
        self._predictions: dict[str, list[Tensor]] = defaultdict(list)
        self._adaptation_seconds: dict[str, list[float]] = defaultdict(list)
        self._inference_seconds: dict[str, list[float]] = defaultdict(list)
        self.stream_scores: list[StreamScore] = []

    def add_draw(
        self, method: str, model: ImageClassifier, seed: int, adaptation_seconds: float
    ) -> None:
        """Evaluate one draw's model. A method's first draw also runs on every stream."""
        draw_predictions = self._predictions[method]
        if method == "source" and draw_predictions:  # The source model is the same in every draw.
            draw_predictions.append(draw_predictions[0])
            return
        start_time = time.perf_counter()
        stream = DEFAULT_STREAM if BASELINES[method].is_batch_dependent else _FROZEN_MODEL_STREAM
        indices, stream_predictions = self._predict_stream(method, model, stream, seed)
        predictions = stream_predictions[indices.argsort()]
        self._inference_seconds[method].append(time.perf_counter() - start_time)
        self._adaptation_seconds[method].append(adaptation_seconds)
        if not draw_predictions:
            self._add_stream_scores(method, model, seed, predictions)
        draw_predictions.append(predictions)

    def compute_method_scores(self) -> list[MethodScore]:
        """Return each method's accuracy, paired gap to the best method, and mean timings."""
        # Each value has shape (draw_count, image_count).
        correctness = {
            method: (torch.stack(predictions) == self._test_set.targets).double()
            for method, predictions in self._predictions.items()
        }
        best_correctness = max(correctness.values(), key=lambda values: float(values.mean()))
        scores = []
        for method, is_correct in correctness.items():
            accuracies = is_correct.mean(1).tolist()
            gaps = best_correctness - is_correct
            # The variance of the mean gap has one term for the images and one for the draws.
            marginals = (gaps.mean(0), gaps.mean(1))
            variance = sum(float(means.var()) / len(means) for means in marginals if len(means) > 1)
            scores.append(
                MethodScore(
                    method=method,
                    accuracy=float(is_correct.mean()),
                    accuracy_std=statistics.stdev(accuracies) if len(accuracies) > 1 else None,
                    draws=accuracies,
                    gap_to_best=float(gaps.mean()),
                    gap_standard_error=variance**0.5,
                    seconds=statistics.fmean(self._adaptation_seconds[method]),
                    inference_seconds=statistics.fmean(self._inference_seconds[method]),
                )
            )
        return scores

    def _add_stream_scores(
        self, method: str, model: ImageClassifier, seed: int, reference_predictions: Tensor
    ) -> None:
        for stream in self._streams:
            indices, predictions = self._predict_stream(method, model, stream, seed)
            self.stream_scores.append(
                StreamScore(
                    method=method,
                    batch=stream.batch,
                    by_class=stream.by_class,
                    imbalance=stream.imbalance,
                    count=len(indices),
                    accuracy=float(
                        (predictions == self._test_set.targets[indices]).double().mean()
                    ),
                    changed=int((predictions != reference_predictions[indices]).sum()),
                )
            )

    def _predict_stream(
        self, method: str, model: ImageClassifier, stream: StreamConfig, seed: int
    ) -> tuple[Tensor, Tensor]:
        """Return the test indices in stream order, and the prediction for each."""
        model = copy.deepcopy(model)  # Test-time adaptation modifies the model.
        images = self._test_set.images
        batches = stream.sample_batches(self._test_set.targets, seed)
        with use_device(model, self._device, images) as context:
            return torch.cat(batches), BASELINES[method].predict(model, images, batches, context)
