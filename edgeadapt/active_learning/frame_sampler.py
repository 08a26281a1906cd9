"""Sample a frame source into a workspace's unlabeled pool and validation queue.

The pool is a sample of frames that is spread evenly over time, without most near-duplicates. Each
frame is written as soon as it is sampled and is never deleted, so an interrupted run keeps it.
"""

import itertools
import random
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from edgeadapt.active_learning.screen_time import ScreenTimeTracker
from edgeadapt.active_learning.time_split import split_time
from edgeadapt.data.duplicates import DuplicateFrameFilter, compute_frame_thumbnail
from edgeadapt.data.frame_sources import FrameSource, TimestampedFrame
from edgeadapt_runtime.errors import ImageError, StreamError
from edgeadapt_runtime.image.decoding import read_image
from edgeadapt_runtime.image.jpeg import encode_jpeg
from edgeadapt_runtime.image.loader import iter_decoded_batches
from edgeadapt_runtime.image.regions import Regions
from edgeadapt_runtime.utils.progress import track_progress
from edgeadapt_runtime.utils.types import Uint8Array
from edgeadapt_runtime.workspace import (
    REFERENCE_FRAME_FILE,
    SUPPORT_SPLIT,
    UNLABELED_DIRECTORY,
    VALIDATION_SPLIT,
    Interval,
    SourceHistory,
    Workspace,
)

# The default number of images that one run adds to the pool. Self-training does not benefit from
# more, and the teacher embeds this many in about a minute.
POOL_SIZE = 600

# None denotes the full frame.
type RegionName = str | None


@dataclass(frozen=True)
class SamplingHyperparameters:
    """Hyperparameters of `sample_frames`.

    Attributes:
        min_interval: The initial sampling interval in seconds, for a source of unknown length.
        interval_growth: For such a source, the interval as a fraction of the elapsed time. It adds
            100 frames each time that the elapsed time doubles.
        duplicate_interval_factor: Scales the interval after a duplicate. A duplicate does not
            count toward the pool size, but each check costs time.
    """

    min_interval: float = 0.5
    interval_growth: float = 1 / 144
    duplicate_interval_factor: float = 0.25


HYPERPARAMETERS = SamplingHyperparameters()


@dataclass
class SamplingSummary:
    """The result of `sample_frames`. Each region of a frame counts as one image.

    Attributes:
        kept_count: Images written to the pool.
        duplicate_count: Images dropped as near-duplicates.
        validation_count: Images written to the validation queue.
        interrupted: Whether a keyboard interrupt ended the run.
        read_errors: A message for each frame that could not be read.
    """

    kept_count: int = 0
    duplicate_count: int = 0
    validation_count: int = 0
    interrupted: bool = False
    read_errors: list[str] = field(default_factory=list)


def sample_frames(
    source: FrameSource,
    workspace: Workspace,
    regions: Regions | None,
    *,
    pool_size: int,
    validation_count: int,
    seed: int,
) -> SamplingSummary:
    """Read `source`, and write a sample of it to `workspace`.

    A keyboard interrupt or a damaged video ends the run early, without an exception.

    Args:
        source: The frames to sample.
        workspace: Receives the images. Frames that duplicate its images stay out of the pool.
        regions: The regions to crop, or None to keep full frames.
        pool_size: The approximate number of images to add to the pool.
        validation_count: The number of images to hold out.
        seed: Seeds the sampling times.

    Returns:
        The image counts and the read errors.

    Raises:
        EdgeAdaptError: `validation_count` is not 0, and `source` is already in the pool.
        StreamError: `source` fails before it delivers a frame.
        ImageError: The first frame does not have the size that `regions` were drawn on.
    """
    sampler = _FrameSampler(source, workspace, regions, pool_size, validation_count, seed)
    summary = sampler.summary
    try:
        for frame in track_progress(source.frames, "Collecting (Ctrl-C to finish)"):
            sampler.process_frame(frame)
    except KeyboardInterrupt:
        summary.interrupted = True
    except (StreamError, ImageError) as error:  # ImageError: the frame size has changed.
        if not summary.kept_count + summary.duplicate_count:
            raise
        summary.read_errors.append(str(error))
    sampler.record_screen_times()
    return summary


class _PoolSchedule:
    """The next sampling time of each region. The regions are staggered to cover the time evenly.

    `interval` is the mean time between two images of any region, or None to let it grow with the
    elapsed time. Timestamps count only the time that is not held out, from 0.
    """

    def __init__(
        self, region_names: list[RegionName], interval: float | None, rng: random.Random
    ) -> None:
        self._interval = interval
        self._region_count = len(region_names)
        self._rng = rng
        self._due_times = {name: rng.random() * self._get_period(0) for name in region_names}
        self._last_times = dict.fromkeys(region_names, 0.0)

    def measure_elapsed_time(self, region_name: RegionName, timestamp: float) -> float:
        """Return the time since the region's last image, which its next image stands for."""
        return timestamp - self._last_times[region_name]

    def get_due_regions(self, timestamp: float) -> list[RegionName]:
        return [name for name, due_time in self._due_times.items() if due_time <= timestamp]

    def reschedule_region(self, region_name: RegionName, timestamp: float, factor: float) -> None:
        # The jitter prevents aliasing with periodic motion, such as a conveyor belt's.
        delay = factor * self._get_period(timestamp) * self._rng.uniform(0.5, 1.5)
        start_time = max(self._due_times[region_name], timestamp - delay / 2)
        self._due_times[region_name] = start_time + delay
        self._last_times[region_name] = timestamp

    def _get_period(self, timestamp: float) -> float:
        """Return the mean time between two images of the same region."""
        interval = self._interval
        if interval is None:
            interval = max(
                HYPERPARAMETERS.min_interval, HYPERPARAMETERS.interval_growth * timestamp
            )
        return self._region_count * interval


class _ValidationSchedule:
    """A random region for each of `times`. The regions take turns."""

    def __init__(
        self, region_names: list[RegionName], times: list[float], rng: random.Random
    ) -> None:
        shuffled_names = rng.sample(region_names, len(region_names))
        self._queue = deque(zip(times, itertools.cycle(shuffled_names)))

    def pop_due_regions(self, timestamp: float) -> list[RegionName]:
        """Remove and return the due regions. A repeated region waits for the next frame."""
        due_regions: list[RegionName] = []
        while self._queue:
            due_time, region_name = self._queue[0]
            if due_time > timestamp or region_name in due_regions:
                break
            due_regions.append(region_name)
            self._queue.popleft()
        return due_regions


class _FrameSampler:
    """The state of one `sample_frames` call."""

    def __init__(
        self,
        source: FrameSource,
        workspace: Workspace,
        regions: Regions | None,
        pool_size: int,
        validation_count: int,
        seed: int,
    ) -> None:
        self.summary = SamplingSummary()
        self._source = source
        self._workspace = workspace
        self._regions = regions
        # The seed includes the pool size, so that a repeated run samples other frames.
        rng = random.Random(f"{seed} {len(workspace.list_images(UNLABELED_DIRECTORY))}")
        self._duplicate_filter = _create_duplicate_filter(workspace)
        self._screen_times = ScreenTimeTracker()
        self._has_recorded_source = False
        self._validation_names = {path.name for path in workspace.list_images(*VALIDATION_SPLIT)}
        pool_paths = workspace.list_images(UNLABELED_DIRECTORY, *SUPPORT_SPLIT)
        self._pool_names = {path.name for path in pool_paths}
        region_names: list[RegionName] = [*regions.boxes] if regions else [None]
        self._region_count = len(region_names)
        history = workspace.read_state().sources.get(source.source_id or "", SourceHistory())
        self._split = split_time(source, history, validation_count, len(region_names), rng)
        self._run = Interval(source.start_timestamp, source.end_timestamp or 0)
        self._pool_duration = self._split.compute_pool_duration(self._run)
        interval: float | None
        if source.frame_count is not None and source.frame_count * len(region_names) <= pool_size:
            interval = 0  # Every frame fits in the pool.
        elif source.end_timestamp is None:
            interval = None
        else:
            interval = self._pool_duration / pool_size
        self._pool_schedule = _PoolSchedule(region_names, interval, rng)
        self._validation_schedule = _ValidationSchedule(
            region_names, self._split.validation_times, rng
        )

    def process_frame(self, frame: TimestampedFrame) -> None:
        """Write the regions of `frame` that are due."""
        if not self._split.is_held_out(frame.timestamp):
            self._sample_for_pool(frame)
        elif self._split.is_validation_time(frame.timestamp):
            self._sample_for_validation(frame)

    def record_screen_times(self) -> None:
        """Store how long the view of each new pool image was on screen."""
        if weights := self._screen_times.compute_weights():
            with self._workspace.edit_state() as state:
                state.screen_times |= weights

    def _sample_for_pool(self, frame: TimestampedFrame) -> None:
        pool_time = self._split.compute_pool_duration(Interval(self._run.start, frame.timestamp))
        run_seconds = self._region_count * max(self._pool_duration, pool_time)
        due_regions = self._pool_schedule.get_due_regions(pool_time)
        for region_name, pixels in self._crop_regions(frame, due_regions):
            view_id, is_new = self._duplicate_filter.identify_view(compute_frame_thumbnail(pixels))
            seconds = self._pool_schedule.measure_elapsed_time(region_name, pool_time)
            self._screen_times.add_sighting(view_id, seconds)
            if is_new or (
                self._screen_times.needs_duplicate(view_id, run_seconds)
                # A duplicate with a known name is the same frame, from an earlier run.
                and _format_file_name(frame, region_name) not in self._pool_names
            ):
                path = self._write_image(frame, region_name, pixels, UNLABELED_DIRECTORY)
                self._screen_times.add_file(view_id, path.name)
                self.summary.kept_count += 1
            else:
                self.summary.duplicate_count += 1
            interval_factor = 1.0 if is_new else HYPERPARAMETERS.duplicate_interval_factor
            self._pool_schedule.reschedule_region(region_name, pool_time, interval_factor)

    def _sample_for_validation(self, frame: TimestampedFrame) -> None:
        due_regions = self._validation_schedule.pop_due_regions(frame.timestamp)
        for region_name, pixels in self._crop_regions(frame, due_regions):
            if _format_file_name(frame, region_name) in self._validation_names:
                continue
            self._write_image(frame, region_name, pixels, VALIDATION_SPLIT.pending)
            self.summary.validation_count += 1

    def _record_source(self) -> None:
        """Store the regions and the time split, which later runs must follow.

        This is called just before the first image is written, so that a run that fails without
        writing one does not constrain later runs.
        """
        self._has_recorded_source = True
        with self._workspace.edit_state() as state:
            state.regions = self._regions.to_json() if self._regions else None
            if source_id := self._source.source_id:
                history = state.sources.setdefault(source_id, SourceHistory())
                history.read = sorted({*history.read, self._run})
                history.held_out = sorted({*history.held_out, *self._split.held_out})

    def _crop_regions(
        self, frame: TimestampedFrame, region_names: list[RegionName]
    ) -> Iterator[tuple[RegionName, Uint8Array]]:
        """Yield the RGB pixels of each region. The frame is read only if there is a region."""
        if not region_names:
            return
        try:
            pixels = frame.read_rgb()
        except ImageError as error:
            self.summary.read_errors.append(str(error))
            return
        boxes = {}
        if self._regions:
            frame_boxes = self._regions.get_boxes(*pixels.shape[:2])
            boxes = dict(zip(self._regions.boxes, frame_boxes, strict=True))
        # The region editor needs one full frame.
        reference_path = self._workspace.root / REFERENCE_FRAME_FILE
        if not reference_path.exists():
            self._workspace.write_file(
                encode_jpeg(pixels, quality=95, subsample_chroma=False), reference_path
            )
        for name in region_names:
            if name is None:
                yield name, pixels
            else:
                x, y, width, height = boxes[name]
                yield name, pixels[y : y + height, x : x + width]

    def _write_image(
        self,
        frame: TimestampedFrame,
        region_name: RegionName,
        pixels: Uint8Array,
        directory_name: str,
    ) -> Path:
        """Copy an uncropped image file as it is, and encode anything else as JPEG."""
        if not self._has_recorded_source:
            self._record_source()
        if frame.path and region_name is None:
            content = frame.path.read_bytes()
        else:
            content = encode_jpeg(pixels, quality=95, subsample_chroma=False)
        destination = self._workspace.root / directory_name / _format_file_name(frame, region_name)
        return self._workspace.write_file(content, destination)


def _create_duplicate_filter(workspace: Workspace) -> DuplicateFrameFilter:
    """Return a filter that contains every image in `workspace`."""
    duplicate_filter = DuplicateFrameFilter()
    paths = workspace.list_images(UNLABELED_DIRECTORY, *SUPPORT_SPLIT, *VALIDATION_SPLIT)
    for batch in iter_decoded_batches(
        paths, lambda path: compute_frame_thumbnail(read_image(path))
    ):
        for thumbnail in batch:
            if not isinstance(thumbnail, ImageError):
                duplicate_filter.identify_view(thumbnail)
    return duplicate_filter


def _format_file_name(frame: TimestampedFrame, region_name: RegionName) -> str:
    """Return a file name of bounded length that is not hidden and has no path separator."""
    if frame.path and region_name is None:
        return frame.path.name
    suffix = "" if region_name is None else "_" + re.sub(r"[^\w-]", "_", region_name)[:30]
    return f"{frame.name[-60:].lstrip('.')}{suffix}.jpg"
