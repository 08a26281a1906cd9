"""The `latency` option: find the largest input resolution that meets a budget on this machine."""

import bisect
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from edgeadapt.data.dataset import ImageDataset
from edgeadapt.data.fit_data import FitData
from edgeadapt.data.input_sizes import SIDE_STEP, scale_preprocessing
from edgeadapt.data.loader import resize_images
from edgeadapt.evaluation.latency_candidates import LatencyCandidate
from edgeadapt.models.classifier import ImageClassifier
from edgeadapt.models.heads import get_class_count
from edgeadapt.recipes.candidates import AdaptationTask, Student
from edgeadapt.recipes.pipeline import PipelineResult
from edgeadapt_exporters.bundle.samples import BundleSamples
from edgeadapt_exporters.initial_export import write_initial_bundle
from edgeadapt_exporters.utils.temporary_directory import create_temporary_directory
from edgeadapt_exporters.validation.accuracy_cost import AccuracyCost, get_accuracy_cost
from edgeadapt_exporters.validation.accuracy_gate import get_fp32_layer_count
from edgeadapt_exporters.variant_builder import VariantBuilder
from edgeadapt_runtime.backends.selection import get_ranking_factor
from edgeadapt_runtime.bundle.manifest import read_variants, write_manifest
from edgeadapt_runtime.errors import EdgeAdaptError, format_option
from edgeadapt_runtime.image.preprocessing import Preprocessing
from edgeadapt_runtime.tools.frame_latency import FrameLatency, measure_frame_latencies

_MIN_SIDE = 32
_TIMING_IMAGE_COUNT = 4
# The search aims at this fraction of the budget: timings vary, and missing the budget after
# training costs a step in size and a second export.
_BUDGET_FRACTION = 0.97
# A latency up to this multiple of the budget is measured again, as it may be caused by other load.
_RETRY_BUDGET_FACTOR = 1.25
_MAX_MEASUREMENTS = 3


class LatencyBudgetError(EdgeAdaptError):
    """A network exceeds the latency budget at every input size."""


@dataclass(frozen=True)
class LatencyResult:
    """The latency of a fitted bundle in the runtime, on this machine.

    Attributes:
        budget_ms: The requested budget, in milliseconds.
        ms: Median time from a frame to its label, in milliseconds.
        backend: The fastest backend.
        precision: The precision of the fastest variant.
        frame_width: Width of the timed frame, in pixels.
        frame_height: Height of the timed frame, in pixels.
        cost: The accuracy cost of int8 if that variant is the fastest; otherwise None.
    """

    budget_ms: float
    ms: float
    backend: str
    precision: str
    frame_width: int
    frame_height: int
    cost: AccuracyCost | None

    def to_json(self) -> dict[str, Any]:
        """Return `latency` of `report.json`. The manifest stores a cost under other keys."""
        cost = None
        if self.cost:
            cost = {
                "basis": self.cost.basis,
                "image_count": self.cost.image_count,
                "flip_rate": self.cost.flip_rate,
                "fp32_balanced_accuracy": self.cost.fp32_balanced_accuracy,
                "variant_balanced_accuracy": self.cost.variant_balanced_accuracy,
                "summary": self.cost.summary,
            }
        return {
            "budget_ms": self.budget_ms,
            "ms": self.ms,
            "backend": self.backend,
            "precision": self.precision,
            "frame_width": self.frame_width,
            "frame_height": self.frame_height,
            "cost": cost,
        }


class LatencyBudget:
    """The `latency` option for several students, with one `LatencySearch` each.

    Args:
        budget_ms: The budget per frame in milliseconds, or None to accept every student as it is.
        frame_size: Width and height of the frame to time.
        data: Provides the images for tracing and calibrating the timed graphs.
    """

    def __init__(self, budget_ms: float | None, frame_size: Sequence[int], data: FitData) -> None:
        self._budget_ms = budget_ms
        self._frame_size = frame_size
        self._data = data
        self._searches: dict[str | None, LatencySearch] = {}

    def select_students(self, students: Sequence[Student]) -> list[Student]:
        """Return the students that can meet the budget, each at its largest size that does.

        Raises:
            EdgeAdaptError: None can. The message is about the first.
        """
        if self._budget_ms is None:
            return list(students)
        selected = []
        errors = []
        for student in students:
            size = student.preprocessing
            if student.name not in self._searches:
                support_set = self._data.get_support_set(size)
                # The teacher's features of the frames are valid at one size only.
                is_resizable = not student.teacher_feature_count
                self._searches[student.name] = LatencySearch(
                    self._budget_ms,
                    self._frame_size,
                    student.network,
                    support_set,
                    size,
                    is_resizable,
                )
            try:
                resolution = self._searches[student.name].select_resolution()
            except LatencyBudgetError as error:
                errors.append(error)
            else:
                smaller_sizes = tuple(
                    item for item in student.smaller_sizes if item.height < resolution.height
                )
                selected.append(
                    replace(student, preprocessing=resolution, smaller_sizes=smaller_sizes)
                )
        if not selected:
            raise errors[0]
        return selected

    def check_bundle(self, student: Student, bundle_directory: Path) -> LatencyResult | None:
        """Return the latency of a student's bundle; None if it is too slow or has no budget."""
        search = self._searches.get(student.name)
        return search.check_bundle(bundle_directory, student.preprocessing) if search else None

    def list_candidates(
        self, adapted: PipelineResult, task: AdaptationTask, source_name: str
    ) -> list[LatencyCandidate]:
        """Return every network and size that was timed, with its accuracy on held-out shots."""
        accuracies = {}
        if task.config.method == "auto" and len(task.held_out_indices):
            accuracies = {
                (item.student.name, item.student.preprocessing): task.compute_accuracy(item.logits)
                for item in (*adapted.recipe_result.evaluated, adapted.recipe_result.best)
            }
        selected = (adapted.student.name, adapted.student.preprocessing)
        return [
            LatencyCandidate(
                name=name or source_name,
                size=(size.width, size.height),
                milliseconds=latency_ms,
                accuracy=accuracies.get((name, size)),
                is_selected=(name, size) == selected,
            )
            for name, search in self._searches.items()
            for size, latency_ms in search.latencies_ms.items()
        ]


class LatencySearch:
    """A search over input resolutions for the largest one within a latency budget.

    Latency does not depend on the weights, so resolutions are timed before any training, assuming
    that int8 will pass its accuracy gate. If it does not, `check_bundle` records how many layers
    had to stay in fp32, and the next `select_resolution` allows for them.

    Args:
        budget_ms: The latency budget per frame, in milliseconds.
        frame_size: Width and height of the frame to time.
        model: The network to time.
        support_set: Images for tracing and calibrating the timed graphs.
        max_preprocessing: The preprocessing at the largest resolution to consider.
        is_resizable: Whether to consider smaller ones.

    Attributes:
        latencies_ms: The latest measurement of each resolution that was timed.
    """

    def __init__(
        self,
        budget_ms: float,
        frame_size: Sequence[int],
        model: ImageClassifier,
        support_set: ImageDataset,
        max_preprocessing: Preprocessing,
        is_resizable: bool = True,
    ) -> None:
        self._budget_ms = budget_ms
        self._frame_size = frame_size
        self._model = model
        self._timing_set = support_set[:_TIMING_IMAGE_COUNT]
        # None once int8 has failed its gate altogether.
        self._fp32_layer_count: int | None = 0
        self.latencies_ms: dict[Preprocessing, float] = {}
        self._budget_error: LatencyBudgetError | None = None
        self._candidates = [
            candidate
            for candidate in _list_candidate_resolutions(max_preprocessing)
            if candidate == max_preprocessing
            or (is_resizable and model.supports_input_size(candidate.height, candidate.width))
        ]

    def select_resolution(self) -> Preprocessing:
        """Return the preprocessing of the largest remaining resolution within the budget.

        Raises:
            LatencyBudgetError: The smallest resolution exceeds the budget.
        """
        if self._budget_error:
            raise self._budget_error

        @functools.cache
        def measure_ms(resolution: Preprocessing) -> float:
            self.latencies_ms[resolution] = self._measure_resolution(resolution)
            return self.latencies_ms[resolution]

        target_ms = _BUDGET_FRACTION * self._budget_ms
        if measure_ms(self._candidates[-1]) > target_ms:
            feasible_count = bisect.bisect_right(self._candidates, target_ms, key=measure_ms)
            if not feasible_count and measure_ms(self._candidates[0]) > self._budget_ms:
                raise self._create_budget_error(measure_ms(self._candidates[0]))
            del self._candidates[max(feasible_count, 1) :]
        return self._candidates[-1]

    def check_bundle(
        self, bundle_directory: Path, resolution: Preprocessing
    ) -> LatencyResult | None:
        """Add an int8 variant to a fitted bundle if it passes its gate, and time the bundle.

        Returns:
            The latency, or None if it exceeds the budget. `select_resolution` then skips this size.
        """
        variants = read_variants(bundle_directory)
        builder = VariantBuilder(variants["fp32"], BundleSamples.read(bundle_directory))
        int8_variant = builder.build("int8", bundle_directory)
        del builder  # Its session must not hold memory or threads during the timing.
        if int8_variant:
            variants = {**variants, "int8": int8_variant}
        write_manifest(bundle_directory, variants)
        fastest = self._measure_served_variant(bundle_directory, resolution)
        self.latencies_ms[resolution] = fastest.latency_ms
        if fastest.latency_ms <= self._budget_ms:
            frame_width, frame_height = self._frame_size
            is_int8 = fastest.variant == "int8"
            return LatencyResult(
                budget_ms=self._budget_ms,
                ms=fastest.latency_ms,
                backend=fastest.backend,
                precision=fastest.precision,
                frame_width=frame_width,
                frame_height=frame_height,
                cost=get_accuracy_cost(int8_variant) if int8_variant and is_int8 else None,
            )
        smaller = [item for item in self._candidates if item.height < resolution.height]
        if not smaller:
            self._budget_error = self._create_budget_error(fastest.latency_ms)
            return None
        self._fp32_layer_count = get_fp32_layer_count(int8_variant) if int8_variant else None
        self._candidates = smaller
        return None

    def _measure_resolution(self, preprocessing: Preprocessing) -> float:
        """Return the latency in milliseconds of the unadapted model, exported at this size."""
        model = self._model.copy_for_width(preprocessing.width)
        labels = [str(index) for index in range(get_class_count(model.head))]
        images = resize_images(self._timing_set.images, preprocessing).numpy()
        targets = self._timing_set.targets.numpy()
        with create_temporary_directory() as directory:
            write_initial_bundle(
                directory, model, labels, preprocessing, images, targets, timing_only=True
            )
            variants = read_variants(directory)
            builder = VariantBuilder(variants["fp32"], BundleSamples.read(directory))
            fp32_layer_count = self._fp32_layer_count
            if fp32_layer_count is not None and fp32_layer_count < builder.layer_count:
                variants["int8"] = builder.build_for_timing("int8", directory, fp32_layer_count)
                write_manifest(directory, variants)
            return self._measure_served_variant(directory, preprocessing).latency_ms

    def _measure_served_variant(self, bundle_directory: Path, size: Preprocessing) -> FrameLatency:
        """Return the latency of the backend and variant that the runtime would select."""

        def rank(latency: FrameLatency) -> float:
            image_bytes = 3 * size.height * size.width
            return get_ranking_factor(latency.backend, image_bytes) * latency.latency_ms

        latencies: list[FrameLatency] = []
        for _ in range(_MAX_MEASUREMENTS):
            latencies += measure_frame_latencies(bundle_directory, self._frame_size)
            fastest = min(latencies, key=rank)
            target_ms = _BUDGET_FRACTION * self._budget_ms
            if not target_ms < fastest.latency_ms < _RETRY_BUDGET_FACTOR * self._budget_ms:
                break
        return fastest

    def _create_budget_error(self, best_ms: float) -> LatencyBudgetError:
        smallest = self._candidates[0]
        frame_width, frame_height = self._frame_size
        return LatencyBudgetError(
            f"{format_option('latency', self._budget_ms)} cannot be met on this machine. The best "
            f"possible is {best_ms:.2f} ms for a {frame_width}x{frame_height} frame, with an input "
            f"of {smallest.width}x{smallest.height}. Raise the budget, or use a smaller "
            f"{format_option('model')}, {format_option('frame')} or {format_option('crop')}."
        )


def _list_candidate_resolutions(largest: Preprocessing) -> list[Preprocessing]:
    """Return resolutions of about the same aspect ratio in ascending order, ending at `largest`."""
    short_side = min(largest.height, largest.width)
    sides = range(_MIN_SIDE, short_side, SIDE_STEP)
    return [*(scale_preprocessing(largest, side / short_side) for side in sides), largest]
