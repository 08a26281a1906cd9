"""The result types of `fleet`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from edgeadapt_runtime.errors import EdgeAdaptError, format_os_error


@dataclass(frozen=True)
class CameraResult:
    """The result for one camera.

    Attributes:
        name: The name of the camera's directory.
        status: "done" if this run adapted it, "unchanged" if an earlier run's bundle is still
            current, or "failed".
        warnings: Reasons to review the camera's report, such as low accuracy.
        error: The error message, if the camera failed.
        bundle: The bundle directory, unless the camera failed.
        outcome: The `outcome` of the verdict of `fit`, or None if there is no verdict.
        before: The balanced accuracy of the source model on held-out images, from 0 to 1.
        after: The balanced accuracy of the adapted model on the same images.
        low: The lower bound of the 90% confidence interval of `after`.
        high: The upper bound of that interval.
        shots: The number of support images.
        variants: The names of the exported variants.
        seconds: The time that `fit` and `export` took.
    """

    name: str
    status: Literal["done", "unchanged", "failed"]
    warnings: list[str] = field(default_factory=list)
    error: str | None = None
    bundle: Path | None = None
    outcome: str | None = None
    before: float | None = None
    after: float | None = None
    low: float | None = None
    high: float | None = None
    shots: int = 0
    variants: list[str] = field(default_factory=list)
    seconds: float = 0.0

    @classmethod
    def from_error(cls, name: str, error: EdgeAdaptError | OSError) -> CameraResult:
        """Return the result of camera `name` that failed with `error`."""
        message = format_os_error(error) if isinstance(error, OSError) else str(error)
        return cls(name, "failed", error=message)

    @property
    def is_degraded(self) -> bool:
        """Whether adaptation lowered the accuracy, even if `fit` then kept the source model."""
        return self.outcome in ("worse", "source kept")

    def to_record(self) -> dict[str, Any]:
        """Return the representation in a camera's record under `.fleet/`.

        The bundle path is not stored, so that the output directory can be moved.
        """
        return {
            "name": self.name,
            "status": self.status,
            "attention": self.warnings,
            "error": self.error,
            "bundle": None,
            "outcome": self.outcome,
            "before": self.before,
            "after": self.after,
            "low": self.low,
            "high": self.high,
            "shots": self.shots,
            "variants": self.variants,
            "seconds": self.seconds,
        }

    @classmethod
    def from_record(cls, record: Mapping[str, Any], bundle_directory: Path) -> CameraResult:
        """Parse the output of `to_record`, for the bundle at `bundle_directory`."""
        return cls(
            name=record["name"],
            status=record["status"],
            warnings=record["attention"],
            error=record["error"],
            bundle=bundle_directory,
            outcome=record["outcome"],
            before=record["before"],
            after=record["after"],
            low=record["low"],
            high=record["high"],
            shots=record["shots"],
            variants=record["variants"],
            seconds=record["seconds"],
        )


@dataclass(frozen=True)
class FleetResult:
    """The result of `fleet`.

    Attributes:
        cameras: One result per camera: first those that failed, then those that adaptation made
            worse, then those with other warnings. Each group is sorted by ascending accuracy.
        done: The number of cameras that this run adapted.
        unchanged: The number of cameras whose bundle was already current.
        failed: The number of cameras that failed.
        report: The path of `fleet.html`.
        seconds: The duration of the run.
    """

    cameras: list[CameraResult]
    done: int
    unchanged: int
    failed: int
    report: Path
    seconds: float
