"""Draws the measurements paper's figures as small PNG files."""

import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from scripts.papers.common import save
from scripts.papers.measurements_curves import Curves
from scripts.papers.measurements_sets import Measured

NAMES = {
    "l2": "L2",
    "cosine": "Cosine",
    "overlap": "Eigenvalue overlap",
    "dispersion": "Dispersion",
    "volume": "Volume",
    "vendi": "Vendi",
    "coverage": "Coverage",
    "default": "Default ranking",
}
DIVERSITY = ("dispersion", "volume", "vendi")

_MARKERS = "os^Dv<>P"


def panels(
    path: Path, curves: Curves, steps: Sequence[float], axis: str, measures: Sequence[str] = ()
) -> None:
    """A panel for each measure, with a line for each entry of `curves`."""
    measures = measures or list(NAMES)
    down = math.ceil(len(measures) / 4)
    figure = Figure(figsize=(11, 0.8 + 2.2 * down), layout="constrained")
    for place, measure in enumerate(measures, 1):
        axes = figure.add_subplot(down, math.ceil(len(measures) / down), place)
        for at, (line, series) in enumerate(curves.items()):
            values = series[measure]
            axes.plot(steps[: len(values)], values, marker=_MARKERS[at % 8], ms=3, label=line)
        axes.set_title(NAMES[measure])
    figure.supxlabel(axis)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=6)
    save(figure, path)


def bars(path: Path, by_set: dict[str, Measured]) -> None:
    figure = Figure(figsize=(11, 1 + 0.3 * len(by_set)), layout="constrained")
    for axes, measure in zip(figure.subplots(1, 3, sharey=True), DIVERSITY, strict=True):
        values = [measured[measure] for measured in by_set.values()]
        low, span = min(values), (max(values) - min(values)) or 1
        drawn = axes.barh(list(by_set), [(value - low) / span for value in values])
        axes.bar_label(drawn, fmt="%.2f", padding=2)
        axes.set(title=NAMES[measure], xlim=(0, 1.15))
    figure.supxlabel("Diversity, scaled so that the least is 0 and the most is 1")
    save(figure, path)


def against_privacy(path: Path, by_privacy: dict[str, Measured]) -> None:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for marker, (measure, name) in zip(_MARKERS, NAMES.items(), strict=True):
        taus = [row[measure] for row in by_privacy.values()]
        colour, width = ("black", 2.5) if measure == "default" else (None, None)
        axes.plot(list(by_privacy), taus, marker=marker, ms=4, label=name, color=colour, lw=width)
    axes.set(xlabel="Preview ε", ylabel="Kendall τ with test scores")
    figure.legend(loc="outside right upper")
    save(figure, path)
