"""Write `findings.json`, the data of a fit's HTML report, and render the report.

Users share the report, so it contains no absolute path, and no image unless they ask for images.
"""

import base64
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgeadapt.data.labels.label_set import LabelSet
from edgeadapt.data.samples import Sample
from edgeadapt.evaluation.error_analysis import ErrorAnalysis
from edgeadapt.evaluation.latency_candidates import LatencyCandidate
from edgeadapt.evaluation.verdict import Verdict
from edgeadapt_exporters.bundle.layout import FINDINGS_FILE
from edgeadapt_exporters.reporting.report import write_report
from edgeadapt_runtime.image.jpeg import encode_jpeg
from edgeadapt_runtime.image.preprocessing import Preprocessing

_FRAME_THUMBNAIL_SIDE = 640
_SHOT_THUMBNAIL_SIDE = 160


@dataclass(frozen=True)
class ReportData:
    """The facts about a fit that its report shows.

    Attributes:
        model: The source model's name or path. Only the last path component is stored.
        student: The shipped architecture if it is another one, likewise.
        is_backbone: Whether the source model had no classes of its own.
        is_adapted: False if the bundle holds the source model unchanged.
        method: The adaptation method.
        labels: Class names in output order.
        shot_counts: Number of support images per class.
        replayed_count: Number of support images taken from the source bundle.
        new_classes: Classes that the source model lacks.
        unlabeled_count: Number of unlabelled frames that were trained on.
        verdict: The verdict, if there is one.
        error_analysis: Per-class metrics and likely label errors.
        preprocessing: The bundle's preprocessing.
        timed_frame_size: Width and height of the frame on which latency is reported.
        support: The support set. Its example shows the framing.
        latency_candidates: The models that the `latency` search considered.
        latency_budget: The value of `latency` in milliseconds, or None if it was not set.
    """

    model: str
    student: str | None
    is_backbone: bool
    is_adapted: bool
    method: str
    labels: list[str]
    shot_counts: dict[str, int]
    replayed_count: int
    new_classes: list[str]
    unlabeled_count: int
    verdict: Verdict | None
    error_analysis: ErrorAnalysis
    preprocessing: Preprocessing
    timed_frame_size: Sequence[int]
    support: LabelSet
    latency_candidates: Sequence[LatencyCandidate] = ()
    latency_budget: float | None = None

    def to_json(self, embed_images: bool) -> dict[str, Any]:
        """Return the contents of `findings.json`. `export` reads these keys from old bundles."""
        frame_height, frame_width = self.support.example.read_pixels().shape[:2]
        frame_thumbnail = None
        issue_thumbnails = {}
        if embed_images:
            frame_thumbnail = _encode_thumbnail(self.support.example, _FRAME_THUMBNAIL_SIDE)
            samples = {item.get_name(self.support.root): item for item in self.support.samples}
            for issue in self.error_analysis.label_issues:
                sample = samples[issue.file]
                issue_thumbnails[issue.file] = _encode_thumbnail(sample, _SHOT_THUMBNAIL_SIDE)
        return {
            "model": Path(self.model).name or Path(self.model).resolve().name,
            "student": self.student and Path(self.student).name,
            "backbone": self.is_backbone,
            "adapted": self.is_adapted,
            "method": self.method,
            "labels": self.labels,
            "shots": self.shot_counts,
            "replayed": self.replayed_count,
            "new_classes": [] if self.is_backbone else self.new_classes,
            "frames": self.unlabeled_count,
            "verdict": self.verdict.to_json() if self.verdict else None,
            "review": self.error_analysis.to_json(),
            "input": [self.preprocessing.width, self.preprocessing.height],
            "frame": [frame_width, frame_height],
            "seen": self.preprocessing.get_visible_box(frame_height, frame_width),
            "timed_frame": list(self.timed_frame_size),
            "frame_picture": frame_thumbnail,
            "pictures": issue_thumbnails,
            "latency_candidates": [candidate.to_json() for candidate in self.latency_candidates],
            "latency_budget": self.latency_budget,
        }


def write_fit_report(
    bundle_directory: Path, data: ReportData, *, embed_images: bool, backend: str
) -> None:
    """Write `findings.json` and `report.html` into a bundle.

    Args:
        bundle_directory: A bundle that already contains its model.
        data: The facts to report.
        embed_images: Include thumbnails of an example frame and of the label issues.
        backend: The backend to time for the report, or "auto" for all of them.
    """
    findings = json.dumps(data.to_json(embed_images))
    (bundle_directory / FINDINGS_FILE).write_text(findings, encoding="utf-8")
    write_report(bundle_directory, backend=backend)


def _encode_thumbnail(sample: Sample, max_side: int) -> str:
    """Return a JPEG data URL. Re-encoding the pixels drops the EXIF location and timestamp."""
    content = encode_jpeg(sample.read_pixels(), quality=85, max_side=max_side)
    return f"data:image/jpeg;base64,{base64.b64encode(content).decode()}"
