"""The `drift` command: test a set of inputs for distribution shift since the model was adapted."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from edgeadapt_runtime.drift import MIN_FRAMES, Drift, DriftMonitor
from edgeadapt_runtime.errors import EdgeAdaptError, StreamError
from edgeadapt_runtime.image.regions import resolve_regions
from edgeadapt_runtime.inference.batch import InputFailure, predict_inputs
from edgeadapt_runtime.inference.classifier import Classifier
from edgeadapt_runtime.streams.reader import StreamStatus
from edgeadapt_runtime.streams.sources import is_camera_or_url

_DEFAULT_LIVE_FRAME_LIMIT = 200


def check_drift(
    bundle: Path,
    inputs: Sequence[str],
    regions: Path | None,
    limit: int | None,
    ca_file: Path | None = None,
    **classifier_options: Any,
) -> Drift:
    """Compute one drift score over all the frames of `inputs`.

    Args:
        bundle: A bundle directory or a model file.
        inputs: Images, directories of images, videos, URLs or cameras.
        regions: A JSON file of boxes to classify in place of whole frames.
        limit: Maximum number of frames per stream. Defaults to 200 for a camera or a URL.
        ca_file: The PEM certificates to trust for a URL, instead of the system's.
        **classifier_options: Keyword arguments of `Classifier`.

    Raises:
        EdgeAdaptError: An input cannot be read, or there are too few frames.
    """
    monitor = DriftMonitor(window=None)
    with Classifier(bundle, **classifier_options) as classifier:
        boxes = resolve_regions(regions)
        for is_live, group in itertools.groupby(inputs, is_camera_or_url):
            frame_limit = limit or (_DEFAULT_LIVE_FRAME_LIMIT if is_live else None)
            outcomes = predict_inputs(
                classifier,
                list(group),
                boxes,
                frame_limit,
                on_status=_raise_on_interruption,
                ca_file=ca_file,
            )
            for outcome in outcomes:
                if isinstance(outcome, InputFailure):
                    raise outcome.error
                monitor.add(*outcome.results.values())
    if (drift := monitor.check()) is None:
        raise EdgeAdaptError(
            f"Drift detection needs at least {MIN_FRAMES} frames. Pass more images or frames."
        )
    return drift


def _raise_on_interruption(status: StreamStatus) -> None:
    """Fail instead of reconnecting, so that a scheduled check ends even if the camera is down."""
    raise StreamError("The source stalled or disconnected before it delivered enough frames.")
