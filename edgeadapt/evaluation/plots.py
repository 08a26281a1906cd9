"""Plot the estimation shift of BatchNorm statistics against layer depth."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

_PANEL_TITLES = {
    "esm_mean": "ESM of the mean",
    "esm_std": "ESM of the std",
    "relative": "relative shift",
}


def plot_estimation_shift(
    series: Mapping[str, Sequence[Mapping[str, Any]]],
    image_count: int,
    threshold: float,
    path: Path,
) -> None:
    """Write a plot with one panel per measure and one line per model.

    Layers are aligned by name, so a model with RBN blocks can be drawn over one without.

    Args:
        series: For each legend label, one row per layer with the keys `name`, `esm_mean`,
            `esm_std` and `relative`. ESM is the estimation shift magnitude.
        image_count: Number of images measured, for the title.
        threshold: The relative shift at which to draw a reference line.
        path: Output file. Its suffix selects the format.
    """
    layer_names = dict.fromkeys(row["name"] for rows in series.values() for row in rows)
    depths = {name: depth for depth, name in enumerate(layer_names, 1)}
    figure = Figure(figsize=(8, 6), layout="constrained")
    panels = figure.subplots(len(_PANEL_TITLES), sharex=True)
    for panel, (key, title) in zip(panels, _PANEL_TITLES.items(), strict=True):
        for label, rows in series.items():
            row_depths = [depths[row["name"]] for row in rows]
            panel.plot(row_depths, [row[key] for row in rows], ".-", label=label)
        panel.set(ylabel=title, ylim=(0, None))
        panel.grid(alpha=0.3)
    panels[0].set_title(f"Estimation shift on {image_count} images")
    panels[-1].axhline(threshold, color="gray", linestyle=":")
    panels[-1].set_xlabel("BatchNorm layer, from input to output")
    panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    if len(series) > 1:
        panels[0].legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
