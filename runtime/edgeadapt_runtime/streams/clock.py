"""Convert a video's timestamps, which can be missing or restart, to a monotonic time."""

from __future__ import annotations

import math


class VideoClock:
    """The time of each frame, in seconds since the first.

    The time follows the timestamps, including their gaps. It is extrapolated for a frame without a
    timestamp, and across a restart of the timestamps, as between concatenated recordings.
    """

    def __init__(self) -> None:
        self._time = 0.0
        self._next_time = 0.0
        self._max_timestamp = math.inf
        # The time minus the timestamp. None before the first timestamp.
        self._offset: float | None = None

    def skip(self, duration: float) -> None:
        """Account for a frame of `duration` seconds that is not served."""
        self._next_time += duration

    def advance(self, timestamp: float | None, duration: float, is_key_frame: bool) -> float:
        """Return the time of the next frame, which is never less than an earlier result.

        Args:
            timestamp: The frame's timestamp in seconds, or None if it has none.
            duration: The frame's duration in seconds.
            is_key_frame: A recording starts with a key frame. An earlier timestamp on any other
                frame means that the frames are reordered, not that the timestamps restarted.
        """
        time = self._next_time
        if timestamp is not None:
            if self._offset is None or (is_key_frame and timestamp < self._max_timestamp):
                self._offset = time - timestamp
                self._max_timestamp = timestamp
            self._max_timestamp = max(self._max_timestamp, timestamp)
            time = timestamp + self._offset
        # Rounding removes the floating-point error of a large offset.
        self._time = max(self._time, round(time, 6))
        self._next_time = max(time, self._time) + duration
        return self._time
