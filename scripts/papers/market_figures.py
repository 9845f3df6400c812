"""Draws the market paper's figures as small PNG files."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from peer.report.drawing import BLUE, GREEN, ORANGE, PINK, RED
from scripts.papers.common import save
from scripts.papers.market_model import Floats

_COLOURS = (BLUE, RED, GREEN, ORANGE, PINK)
_DASHES = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)))


def lines(
    path: Path,
    panels: Mapping[str, Mapping[str, ArrayLike]],
    steps: ArrayLike,
    labels: tuple[str, str],
    *,
    errors: Mapping[str, Mapping[str, ArrayLike]] | None = None,
    levels: Sequence[float] = (),
) -> None:
    """A panel for each title, with the same lines in each, and faint lines at `levels`."""
    figure, grid = _grid(1, len(panels))
    for axes, (title, series) in zip(grid, panels.items(), strict=True):
        for colour, dashes, name in zip(cycle(_COLOURS), cycle(_DASHES), series):
            error = errors[title][name] if errors else None
            axes.errorbar(steps, series[name], error, label=name, color=colour, ls=dashes)
        for level in levels:
            axes.axhline(level, color="0.75", lw=0.8, zorder=0)
        axes.set(title=title, xlabel=labels[0])
    grid[0].set_ylabel(labels[1])
    figure.legend(*grid[0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
    save(figure, path)


def heatmaps(
    path: Path,
    grids: Mapping[str, tuple[Sequence[str], Floats]],
    sellers: Sequence[str],
    correlations: Sequence[float],
) -> None:
    """A row of maps for each kind of noise. Its shares are [noise, correlation, seller]."""
    figure, grid = _grid(len(grids), len(sellers))
    for row, (kind, (noises, shares)) in zip(grid, grids.items(), strict=True):
        for axes, seller, cells in zip(row, sellers, np.moveaxis(shares, 2, 0), strict=True):
            axes.imshow(cells, cmap="Blues", vmin=0, vmax=1, aspect="auto")
            for (down, across), share in np.ndenumerate(cells):
                colour = "white" if share > 0.55 else "black"
                text = f"{round(100 * share)}%"
                axes.text(across, down, text, ha="center", va="center", color=colour)
            axes.set_xticks(range(len(correlations)), [f"{rho:g}" for rho in correlations])
            axes.set_yticks(range(len(noises)), noises)
            axes.set_title(f"{seller}'s share")
        row[0].set_ylabel(kind)
    figure.supxlabel("Correlation of a3 and a4", size="medium")
    save(figure, path)


def bars(path: Path, panels: Mapping[str, Mapping[str, Mapping[str, tuple[float, float]]]]) -> None:
    """Panels of groups of bars, each with its mean and standard error."""
    figure, grid = _grid(1, len(panels), sharey=False)
    for axes, (title, groups) in zip(grid, panels.items(), strict=True):
        names = list(next(iter(groups.values())))
        for at, (name, colour) in enumerate(zip(names, _COLOURS, strict=False)):
            means, errors = zip(*(group[name] for group in groups.values()), strict=True)
            places = np.arange(len(groups)) * (len(names) + 1) + at
            axes.bar(places, means, yerr=errors, label=name, color=colour)
        axes.set_xticks(places - (len(names) - 1) / 2, list(groups))
        axes.set_title(title)
    figure.legend(*grid[0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
    save(figure, path)


def _grid(down: int, across: int, *, sharey: bool = True) -> tuple[Figure, Sequence[Axes]]:
    figure = Figure(figsize=(11, 0.6 + 2.5 * down), layout="constrained")
    return figure, figure.subplots(down, across, sharey="row" if sharey else False)
