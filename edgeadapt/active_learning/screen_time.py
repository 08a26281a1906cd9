"""Track how long each view is on screen, and keep a few duplicates of one that lasts."""

from collections import defaultdict
from dataclasses import dataclass

# The first duplicate of a view is kept once the view has been on screen for this fraction of the
# run, and another whenever that time doubles. A view that lasts 12% of the run gets five images.
_FIRST_DUPLICATE_FRACTION = 0.015
# A view's first repetition is dropped even in a short run, since it may be a copied file.
_MIN_SIGHTING_COUNT = 3


@dataclass
class _View:
    """The images that are near-duplicates of one image.

    Attributes:
        sighting_count: The number of those images that this run has sampled.
        seconds: The time that they stand for.
        kept_seconds: The value of `seconds` when a duplicate was last kept.
        unassigned_seconds: The part of `seconds` that no file stands for yet.
        file_name: The last file that this run wrote for the view.
    """

    sighting_count: int = 0
    seconds: float = 0
    kept_seconds: float = 0
    unassigned_seconds: float = 0
    file_name: str | None = None


class ScreenTimeTracker:
    """Assigns the time of dropped near-duplicates to the files that stand for them."""

    def __init__(self) -> None:
        self._views: dict[int, _View] = defaultdict(_View)
        self._seconds_by_file: dict[str, float] = {}

    def add_sighting(self, view_id: int, seconds: float) -> None:
        """Record a sampled image that stands for `seconds` of the run."""
        view = self._views[view_id]
        view.sighting_count += 1
        view.seconds += seconds
        view.unassigned_seconds += seconds

    def needs_duplicate(self, view_id: int, run_seconds: float) -> bool:
        """Return whether the view has lasted long enough for another file.

        Args:
            view_id: A view that has a file already.
            run_seconds: The duration of the run, summed over its regions.
        """
        view = self._views[view_id]
        threshold = max(_FIRST_DUPLICATE_FRACTION * run_seconds, 2 * view.kept_seconds)
        return view.sighting_count >= _MIN_SIGHTING_COUNT and view.seconds >= threshold

    def add_file(self, view_id: int, file_name: str) -> None:
        """Record that the view's last sighting was written as `file_name`."""
        view = self._views[view_id]
        if view.sighting_count > 1:
            view.kept_seconds = view.seconds
        self._seconds_by_file[file_name] = view.unassigned_seconds
        view.unassigned_seconds = 0
        view.file_name = file_name

    def compute_weights(self) -> dict[str, float]:
        """Return the screen time of each file, scaled to a mean of 1."""
        seconds_by_file = dict(self._seconds_by_file)
        for view in self._views.values():
            if view.file_name is not None:
                seconds_by_file[view.file_name] += view.unassigned_seconds
        total_seconds = sum(seconds_by_file.values())
        if not total_seconds:
            return {}
        scale = len(seconds_by_file) / total_seconds
        return {name: round(scale * seconds, 3) for name, seconds in seconds_by_file.items()}
