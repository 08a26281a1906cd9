"""The result of `fit`, and its stored form."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgeadapt.data.unlabeled import UnlabeledSummary
from edgeadapt.evaluation.error_analysis import ErrorAnalysis
from edgeadapt.evaluation.verdict import Verdict
from edgeadapt.models.normalization import Normalization
from edgeadapt.recipes.lccs import AdaptationSummary
from edgeadapt.workflows.latency_search import LatencyResult
from edgeadapt_runtime.image.preprocessing import Preprocessing


@dataclass(frozen=True)
class FitResult:
    """The result of `fit`.

    Attributes:
        bundle: Directory of the bundle.
        report: Path of the HTML report.
        previous: The directory of the bundle to roll back to, or None if `out` had no bundle.
        model: The source model's name.
        model_note: A warning from loading the source model, or None.
        backbone: Whether the source model had no classes of its own.
        student: The name of the shipped architecture, or None if it is the source model's.
        student_note: Advice on the `student` option, such as what it would gain; otherwise None.
        method: The adaptation method.
        labels: Class names in output order.
        shots: Number of support images per class.
        data_notes: Which splits of the labelled data were used, and what was left out.
        new_classes: Classes that the source model lacks.
        classes_without_shots: Classes kept from the source model that have no support image.
        replayed: Number of support images taken from the source bundle, to preserve its classes.
        shots_in_validation: Number of validation images excluded because they are also shots.
        excluded_validation_images: The paths of those images.
        cross_class_duplicates: Pairs of near-identical support images in different classes.
        unlabelled: Counts of the unlabelled frames, and the teacher; None without `unlabelled`.
        preprocessing: The bundle's input size, resize mode and crop.
        size_note: Why the input is smaller than the model's own, if `fit` chose that; else None.
        normalization: The bundle's channel order, mean and standard deviation.
        assumed: Input options that neither the caller nor the model's config specified.
        input_note: Names the assumed options' values if the shots selected them; otherwise None.
        adaptation: What the recipe did.
        verdict: Balanced accuracy before and after. None for `method="lccs"` without `validation`.
        error_analysis: Per-class metrics, confusions and likely label errors.
        latency: The measured latency; None without `latency`.
        device: Description of the device that ran the adaptation.
        largest_difference: Largest absolute difference between ONNX and PyTorch probabilities.
        adapt_seconds: Duration of the adaptation, without loading and the final export.
        seconds: Total duration.
    """

    bundle: Path
    report: Path
    previous: Path | None
    model: str
    model_note: str | None
    backbone: bool
    student: str | None
    student_note: str | None
    method: str
    labels: list[str]
    shots: dict[str, int]
    data_notes: list[str]
    new_classes: list[str]
    classes_without_shots: list[str]
    replayed: int
    shots_in_validation: int
    excluded_validation_images: list[Path]
    cross_class_duplicates: list[tuple[Path, Path]]
    unlabelled: UnlabeledSummary | None
    preprocessing: Preprocessing
    size_note: str | None
    normalization: Normalization
    assumed: list[str]
    input_note: str | None
    adaptation: AdaptationSummary
    verdict: Verdict | None
    error_analysis: ErrorAnalysis
    latency: LatencyResult | None
    device: str
    largest_difference: float
    adapt_seconds: float
    seconds: float

    def to_json(self) -> dict[str, Any]:
        """Return the contents of `report.json`, which must equal the output of `fit --json`."""
        return {
            "bundle": os.fspath(self.bundle),
            "report": os.fspath(self.report),
            "previous": os.fspath(self.previous) if self.previous else None,
            "model": self.model,
            "model_note": self.model_note,
            "backbone": self.backbone,
            "student": self.student,
            "student_note": self.student_note,
            "method": self.method,
            "labels": self.labels,
            "shots": self.shots,
            "data_notes": self.data_notes,
            "new_classes": self.new_classes,
            "classes_without_shots": self.classes_without_shots,
            "replayed": self.replayed,
            "shots_in_validation": self.shots_in_validation,
            "excluded_validation_images": list(map(os.fspath, self.excluded_validation_images)),
            "cross_class_duplicates": [
                list(map(os.fspath, pair)) for pair in self.cross_class_duplicates
            ],
            "unlabelled": self.unlabelled.to_json() if self.unlabelled else None,
            "preprocessing": self.preprocessing.to_json(),
            "size_note": self.size_note,
            "normalization": self.normalization.to_json(),
            "assumed": self.assumed,
            "input_note": self.input_note,
            "adaptation": self.adaptation.to_json(),
            "verdict": self.verdict.to_json() if self.verdict else None,
            "error_analysis": self.error_analysis.to_result_json(),
            "latency": self.latency.to_json() if self.latency else None,
            "device": self.device,
            "largest_difference": self.largest_difference,
            "adapt_seconds": self.adapt_seconds,
            "seconds": self.seconds,
        }
