"""The prediction types that the runtime returns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from edgeadapt_runtime.bundle.metadata import MonitorReference
from edgeadapt_runtime.errors import EdgeAdaptError
from edgeadapt_runtime.monitoring.appearance import Appearance
from edgeadapt_runtime.utils.types import Float32Array, Uint8Array


@dataclass(frozen=True, eq=False)
class Result:
    """The prediction for one image, region or box.

    Attributes:
        label: The most probable class.
        score: The probability of `label`, from 0 to 1.
        scores: The probability of every class, in the order of `labels`. float32, shape
            (class_count,).
        labels: The class names of the model that made this prediction. They can differ from
            `Classifier.labels` after `reload(allow_new_labels=True)`.
        statistics: The image's embedding, a float32 vector that `unfamiliar` uses. A model that was
            fitted in format 2 puts layer means before it, and format 1 has None.
        appearance: A 12 kB thumbnail of the preprocessed image, which `unfamiliar` and
            `DriftMonitor` measure.
        reference_statistics: The model's reference for both, measured during `fit`. None for a
            format 1 bundle.
        error: Why a box of `predict_boxes` could not be classified, or None. With an error, `label`
            is empty and every score is 0.
    """

    label: str
    score: float
    scores: Float32Array
    labels: tuple[str, ...] = field(default=(), repr=False)
    statistics: Float32Array | None = field(default=None, repr=False)
    appearance: Appearance | None = field(default=None, repr=False)
    reference_statistics: MonitorReference | None = field(default=None, repr=False)
    error: str | None = None

    @property
    def contrast(self) -> float:
        """The largest per-channel standard deviation of the thumbnail, in gray levels."""
        return self.appearance.contrast if self.appearance else 0.0

    @property
    def unfamiliar(self) -> bool | None:
        """Whether the image is blank, partly covered, or unlike the images that `fit` used.

        Up to about 5% of ordinary frames are flagged, so act on several consecutive frames, not on
        one. The value is computed on access. It is None for a format 1 bundle.
        """
        if self.reference_statistics is None or self.statistics is None or self.appearance is None:
            return None
        return self.reference_statistics.is_out_of_distribution(self.statistics, self.appearance)

    def to_dict(self) -> dict[str, Any]:
        """Return the prediction as plain Python values, for `json.dumps`.

        Returns:
            `label`, `score` and `unfamiliar`, as `predict --json` prints them; `scores`, the
            probabilities by class name; and `error`, if there is one.
        """
        return {
            "label": self.label,
            "score": self.score,
            "unfamiliar": self.unfamiliar,
            "scores": dict(zip(self.labels, self.scores.tolist(), strict=False)),
            **({"error": self.error} if self.error else {}),
        }


class DeferredImage(ABC):
    """An image whose pixels are converted on first use."""

    @abstractmethod
    def to_bgr(self) -> Uint8Array:
        """Return uint8 of shape (height, width, 3)."""


@dataclass(frozen=True, eq=False)
class FrameResult:
    """One frame of `Classifier.stream`, with its predictions.

    Without regions, read `label`, `score`, `scores` and `unfamiliar`. With regions, those
    properties raise `EdgeAdaptError`; read `regions` instead.

    Attributes:
        index: The zero-based frame number, which counts dropped frames and those that `fps` omits.
        time: Seconds from the start of a video file. For a live source or an iterable, the Unix
            time at which the frame was received.
        frame: uint8 BGR pixels, shape (height, width, 3), converted on first access. For an
            iterable source, the item that the iterable yielded.
        dropped: The number of frames dropped, or skipped as corrupt, since the previous result.
            Frames that `fps` omits are not counted.
        resumed: Whether this is the first frame after a reconnection.
        results: The predictions by region name. Without regions, the only key is None.
    """

    index: int
    time: float
    frame: Uint8Array = field(repr=False)
    dropped: int
    resumed: bool
    results: dict[str | None, Result]

    @property
    def regions(self) -> dict[str, Result]:
        """The predictions by region name. Empty if the stream has no regions."""
        return {name: result for name, result in self.results.items() if name is not None}

    @property
    def result(self) -> Result:
        """The prediction for the whole frame."""
        if None not in self.results:
            raise EdgeAdaptError("This frame has one result per region. Read them from .regions.")
        return self.results[None]

    @property
    def label(self) -> str:
        """The most probable class of the whole frame."""
        return self.result.label

    @property
    def score(self) -> float:
        """The probability of `label`, from 0 to 1."""
        return self.result.score

    @property
    def scores(self) -> Float32Array:
        """The probability of every class: float32, shape (class_count,)."""
        return self.result.scores

    @property
    def unfamiliar(self) -> bool | None:
        """Whether the whole frame is out of distribution; see `Result.unfamiliar`."""
        return self.result.unfamiliar


def _get_frame(item: FrameResult) -> Uint8Array:
    image = vars(item)["frame"]
    return image.to_bgr() if isinstance(image, DeferredImage) else image


def _set_frame(item: FrameResult, image: Uint8Array | DeferredImage) -> None:
    vars(item)["frame"] = image


# Assigned here, because `dataclass` would take a property in the class for the field's default.
FrameResult.frame = property(_get_frame, _set_frame)  # type: ignore[assignment]
