"""Split a source's time between the unlabeled pool and blocks that are held out for validation.

Validation frames come from the middle of a held-out block. Its margins keep their near-duplicates
out of the pool. In a directory, time is the index of the file.
"""

import itertools
import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from edgeadapt.data.frame_sources import FrameSource
from edgeadapt_runtime.errors import EdgeAdaptError, format_option
from edgeadapt_runtime.workspace import Interval, SourceHistory


@dataclass(frozen=True)
class SplitHyperparameters:
    """Hyperparameters of `split_time`.

    Attributes:
        block_count: The number of held-out blocks. Ten independent blocks miss a state that is on
            screen for a quarter of the time in 6% of runs.
        max_segment_count: Each subdirectory gets a block of its own if there are at most this many.
        min_held_out_fraction: The fraction of the time that is held out, margins included.
        max_held_out_fraction: The same, for a source with few frames.
        margin_fraction: The fraction of a block that each of its two margins takes.
        min_unread_fraction: New blocks need this fraction of the run to be unread by earlier runs.
        slack_fraction: The end of a block's middle in which no validation frame is scheduled, so
            that a late frame still arrives in it.
    """

    block_count: int = 10
    max_segment_count: int = 100
    min_held_out_fraction: float = 0.24
    max_held_out_fraction: float = 0.4
    margin_fraction: float = 0.25
    min_unread_fraction: float = 0.1
    slack_fraction: float = 0.1


HYPERPARAMETERS = SplitHyperparameters()


@dataclass(frozen=True)
class TimeSplit:
    """The use of each moment of one run.

    Attributes:
        held_out: The blocks that stay out of the pool, including those of earlier runs.
        validation_windows: The parts of those blocks that this run takes validation frames from.
        validation_times: In ascending order, the times from which a validation frame is due.
    """

    held_out: list[Interval]
    validation_windows: list[Interval]
    validation_times: list[float]

    def is_held_out(self, timestamp: float) -> bool:
        """Return whether a frame at `timestamp` must stay out of the pool."""
        return any(start <= timestamp < end for start, end in self.held_out)

    def is_validation_time(self, timestamp: float) -> bool:
        """Return whether a frame at `timestamp` may be a validation frame."""
        return any(start <= timestamp < end for start, end in self.validation_windows)

    def compute_pool_duration(self, run: Interval) -> float:
        """Return the part of `run` that is not held out, in seconds."""
        return _sum_durations(_subtract_intervals(run, self.held_out))


def split_time(
    source: FrameSource,
    history: SourceHistory,
    validation_count: int,
    region_count: int,
    rng: random.Random,
) -> TimeSplit:
    """Hold out blocks of `source`, and schedule validation frames in them.

    The split does not depend on the image content, so that the validation set is unbiased. New
    blocks lie only in time that no earlier run has read. Without any, earlier blocks are used.

    Args:
        source: Its end must be known if `validation_count` is not 0.
        history: What earlier runs into the workspace did with `source`.
        validation_count: The number of validation images to schedule.
        region_count: The number of images that one frame can give.
        rng: Draws the positions of the blocks, and the times in them.

    Raises:
        EdgeAdaptError: Earlier runs have read this part of `source`, and held none of it out.
    """
    if not validation_count:
        return TimeSplit(history.held_out, [], [])
    assert source.end_timestamp is not None
    run = Interval(source.start_timestamp, source.end_timestamp)
    unread = _subtract_intervals(run, history.read)
    new_blocks = []
    if _sum_durations(unread) >= HYPERPARAMETERS.min_unread_fraction * (run.end - run.start):
        new_blocks = _place_blocks(unread, source, validation_count, region_count, rng)
    middles = (_remove_margins(block) for block in new_blocks or history.held_out)
    windows = [Interval(max(start, run.start), min(end, run.end)) for start, end in middles]
    windows = sorted(window for window in windows if window.start < window.end)
    if not windows:
        raise EdgeAdaptError(
            "This part of the source is already in the pool, so it cannot be held out. "
            f"For {format_option('validation')}, use other footage or a new {format_option('out')}."
        )
    times = _draw_times(windows, validation_count, source.frame_interval, region_count, rng)
    return TimeSplit([*history.held_out, *new_blocks], windows, times)


def _place_blocks(
    unread: list[Interval],
    source: FrameSource,
    validation_count: int,
    region_count: int,
    rng: random.Random,
) -> list[Interval]:
    """Divide `unread` into strata, and return a block at a random position in each."""
    segments = unread
    if len(source.segment_starts) < min(validation_count, HYPERPARAMETERS.max_segment_count):
        boundaries = [Interval(start, start) for start in source.segment_starts]
        segments = [part for item in unread for part in _subtract_intervals(item, boundaries)]
    block_count = min(validation_count, HYPERPARAMETERS.block_count)
    stratum_duration = _sum_durations(segments) / block_count
    strata = []
    for start, end in segments:
        count = max(1, round((end - start) / stratum_duration))
        edges = (start + (end - start) * index / count for index in range(count + 1))
        strata += list(itertools.pairwise(edges))
    frames_per_block = math.ceil(validation_count / len(strata) / region_count)
    middle_fraction = 1 - 2 * HYPERPARAMETERS.margin_fraction
    required_width = frames_per_block * source.frame_interval / middle_fraction
    blocks = []
    for start, end in strata:
        width = max(required_width, HYPERPARAMETERS.min_held_out_fraction * (end - start))
        width = min(width, HYPERPARAMETERS.max_held_out_fraction * (end - start))
        block_start = rng.uniform(start, end - width)
        blocks.append(Interval(block_start, block_start + width))
    return blocks


def _draw_times(
    windows: list[Interval],
    count: int,
    frame_interval: float,
    region_count: int,
    rng: random.Random,
) -> list[float]:
    """Share `count` times equally among the `windows` that have frames left, stratified in each."""
    capacities = [
        region_count * math.floor((end - start) / frame_interval + 1e-6)
        if frame_interval
        else count
        for start, end in windows
    ]
    counts = [0] * len(windows)
    indices = rng.sample(range(len(windows)), len(windows))
    for _ in range(count):
        counts[min(indices, key=lambda i: (counts[i] >= capacities[i], counts[i]))] += 1
    times = []
    for (start, end), window_count in zip(windows, counts, strict=True):
        # A time is served by the next frame, which comes up to `frame_interval` later.
        first = start - frame_interval
        last = end - max(frame_interval, HYPERPARAMETERS.slack_fraction * (end - start))
        fractions = ((index + rng.random()) / window_count for index in range(window_count))
        times += [first + fraction * (last - first) for fraction in fractions]
    return sorted(times)


def _remove_margins(block: Interval) -> Interval:
    margin = HYPERPARAMETERS.margin_fraction * (block.end - block.start)
    return Interval(block.start + margin, block.end - margin)


def _subtract_intervals(whole: Interval, removed: Iterable[Interval]) -> list[Interval]:
    """Return the parts of `whole` outside `removed`, in order. An empty interval splits a part."""
    parts = []
    position = whole.start
    for start, end in [*sorted(removed), (whole.end, whole.end)]:
        if position < min(start, whole.end):
            parts.append(Interval(position, min(start, whole.end)))
        position = max(position, end)
    return parts


def _sum_durations(intervals: Sequence[Interval]) -> float:
    return sum(end - start for start, end in intervals)
