"""The page of `peer publish --report`: a seller's true columns beside a learner's guess at them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure

from peer.base.types import Floats, Times
from peer.kinds.exposure import Exposed, Recovery
from peer.report import drawing, page
from peer.report.drawing import INK, RED, chart
from peer.seller.publishing import Publication

_CLOSE_ROWS, _MOST_POINTS = 168, 180


def write(publications: Sequence[Publication], path: Path) -> None:
    page.write(path, "exposure.html", publications=publications, recovered=recovered)


@chart
def recovered(times: Times, column: Exposed, recovery: Recovery) -> tuple[Figure, str]:
    figure = drawing.blank(4.2)
    whole, close = figure.subplots(2)
    known = np.flatnonzero(~np.isnan(column.truth))
    lines = times[known], column.truth[known], recovery.guess[known]
    size = -(-len(known) // _MOST_POINTS)
    starts = np.arange(0, len(known), size)
    sizes = np.diff(starts, append=len(known))
    truth, guess = (np.add.reduceat(line, starts) / sizes for line in lines[1:])
    _plot(whole, lines[0][starts], truth, guess)
    whole.set_title("All rows" + f", as means of {size:,}" * (size > 1))
    drawing.legend(figure)
    middle = slice(len(known) // 2, len(known) // 2 + _CLOSE_ROWS)
    _plot(close, lines[0][middle], lines[1][middle], lines[2][middle])
    close.set_title("Row by row, from the middle")
    return figure, f"A learner recovers {recovery}."


def _plot(axes: Axes, times: Times, truth: Floats, guess: Floats) -> None:
    dates = times.astype("M8[us]")
    axes.plot(dates, truth, color=INK, linewidth=1, label="Your data")
    axes.plot(dates, guess, color=RED, linewidth=1.3, dashes=(3, 1), label="A learner's guess")
    locator = AutoDateLocator(minticks=3, maxticks=6)  # type: ignore[no-untyped-call]
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
