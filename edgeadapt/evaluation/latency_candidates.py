"""A model that the `--latency` search considered, as the report plots it."""

from dataclasses import dataclass
from pathlib import PurePath
from typing import Any


@dataclass(frozen=True)
class LatencyCandidate:
    """One architecture at one input size.

    Attributes:
        name: The architecture's name or path. Only the last path component is stored.
        size: The input width and height.
        milliseconds: The latency of one frame.
        accuracy: The held-out balanced accuracy from 0 to 1, or None if it was never evaluated.
        is_selected: Whether the bundle holds this candidate.
    """

    name: str
    size: tuple[int, int]
    milliseconds: float
    accuracy: float | None
    is_selected: bool

    def to_json(self) -> dict[str, Any]:
        """Return the record that `findings.json` stores."""
        return {
            "name": PurePath(self.name).name,
            "size": list(self.size),
            "ms": self.milliseconds,
            "accuracy": self.accuracy,
            "selected": self.is_selected,
        }
