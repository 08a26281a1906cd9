"""Batch prediction over command-line inputs: image files, directories, videos, cameras and URLs."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edgeadapt_runtime.errors import EdgeAdaptError, ImageError, StreamError
from edgeadapt_runtime.image.discovery import expand_image_paths
from edgeadapt_runtime.image.loader import iter_decoded_batches
from edgeadapt_runtime.image.regions import Regions
from edgeadapt_runtime.inference.classifier import Classifier
from edgeadapt_runtime.results import FrameResult, Result
from edgeadapt_runtime.streams.sources import get_display_name, is_camera_or_url, is_stream_source
from edgeadapt_runtime.utils.merging import merge_generators
from edgeadapt_runtime.utils.progress import track_progress


@dataclass(frozen=True)
class InputPrediction:
    """The predictions for one image file or one frame of a stream.

    Attributes:
        input: The file's path, or the stream's name without credentials.
        results: The results by region name. Without regions, the only key is None.
        frame: The stream item, or None for an image file.
    """

    input: str
    results: dict[str | None, Result]
    frame: FrameResult | None = None


@dataclass(frozen=True)
class InputFailure:
    """An input that could not be read, and the error that it raised."""

    input: str
    error: EdgeAdaptError


def predict_files(classifier: Classifier, paths: Iterable[Path]) -> Iterator[Result | ImageError]:
    """Classify image files, decoding them in parallel and in constant memory.

    Yields:
        One item per path, in order: its result, or its error if the file is invalid.
    """
    for batch in iter_decoded_batches(paths, classifier.preprocess):
        images = [item for item in batch if not isinstance(item, ImageError)]
        results = iter(classifier.predict_preprocessed(np.stack(images)) if images else [])
        for item in batch:
            yield item if isinstance(item, ImageError) else next(results)


def predict_inputs(
    classifier: Classifier,
    inputs: Sequence[str],
    regions: Regions | None = None,
    limit: int | None = None,
    **stream_options: Any,
) -> Iterator[InputPrediction | InputFailure]:
    """Classify a mix of image files, directories and streams.

    Args:
        classifier: The classifier to use.
        inputs: Image files, directories, video files, cameras and URLs.
        regions: Regions to classify in each image and frame.
        limit: The maximum number of frames for each stream.
        **stream_options: Keyword arguments for `Classifier.stream`.

    Yields:
        One prediction per image or frame: first those of the files, in order, and then those of
        the cameras and URLs, which may never end and so are read concurrently. An invalid input
        yields a failure, and the remaining inputs are still processed.
    """
    # List the directories first, so that an empty one raises before any inference.
    sources: list[str | list[Path]] = []
    for is_stream, group in itertools.groupby(inputs, is_stream_source):
        names = list(group)
        sources += names if is_stream else [expand_image_paths(map(Path, names))]
    live_streams = []
    name_counts: Counter[str] = Counter()
    for source in sources:
        if not isinstance(source, str):
            outcomes = _predict_images(classifier, source, regions)
            yield from track_progress(outcomes, "Classifying", len(source))
            continue
        # Two URLs can differ only in a redacted value, such as a channel number.
        name = get_display_name(source)
        name_counts[name] += 1
        if name_counts[name] > 1:
            name += f" #{name_counts[name]}"
        stream = _predict_stream(classifier, source, name, regions, limit, stream_options)
        if is_camera_or_url(source):
            live_streams.append(stream)
        else:
            yield from track_progress(stream, "Classifying", limit)
    if live_streams:
        merged = merge_generators(live_streams) if len(live_streams) > 1 else live_streams[0]
        yield from track_progress(merged, "Classifying", limit and limit * len(live_streams))


def _predict_images(
    classifier: Classifier, paths: list[Path], regions: Regions | None
) -> Iterator[InputPrediction | InputFailure]:
    if regions is None:
        for path, outcome in zip(paths, predict_files(classifier, paths), strict=True):
            if isinstance(outcome, ImageError):
                yield InputFailure(get_display_name(path), outcome)
            else:
                yield InputPrediction(str(path), {None: outcome})
        return
    for path in paths:
        try:
            results = classifier.predict_regions(path, regions)
            yield InputPrediction(str(path), {name: results[name] for name in results})
        except ImageError as error:
            yield InputFailure(get_display_name(path), error)


def _predict_stream(
    classifier: Classifier,
    source: str,
    name: str,
    regions: Regions | None,
    limit: int | None,
    stream_options: dict[str, Any],
) -> Generator[InputPrediction | InputFailure, None, None]:
    try:
        with classifier.stream(source, regions=regions, **stream_options) as stream:
            for frame in itertools.islice(stream, limit):
                yield InputPrediction(name, frame.results, frame)
    except (StreamError, ImageError) as error:
        yield InputFailure(name, error)
