"""A seller's charts: what it released, what it is owed, and what a learner would recover."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from peer.base import money
from peer.base.text import counted
from peer.base.types import Floats, Times
from peer.kinds.selling import Exposed, Recovery
from peer.report import drawing, wording
from peer.report.drawing import BLUE, GREY, INK, MOST_ROWS, RED, SKY, chart, label
from peer.report.selling import Release, SellingSummary

_CLOSE_ROWS, _MOST_POINTS = 168, 180


@chart
def exposure(account: SellingSummary) -> tuple[Figure, str]:
    highest: dict[tuple[str, bool], Release] = {}
    for release in sorted(account.releases, key=lambda r: (-r.epsilon, not r.sold)):
        highest.setdefault((release.peer_id, release.sold), release)
    shown = list(highest.values())[:MOST_ROWS]
    parts = {
        name: ([release.epsilon * (release.sold == sold) for release in shown], colour)
        for name, sold, colour in (("Sale", True, BLUE), ("Free preview", False, GREY))
    }
    figure = drawing.bars(
        [label(release.peer) for release in shown],
        parts,
        [f"ε = {wording.epsilon(release.epsilon)}" for release in shown],
    )
    rest = f" The top {MOST_ROWS} are drawn." * (len(highest) > MOST_ROWS)
    return (
        figure,
        f"The highest is ε = {wording.epsilon(shown[0].epsilon)}, to {shown[0].peer}.{rest}",
    )


@chart
def debts(account: SellingSummary) -> tuple[Figure, str]:
    shown = account.debts[:MOST_ROWS]
    parts = {
        name: ([money.to_major(getattr(debt, part)) for debt in shown], colour)
        for name, part, colour in (
            ("Price", "prices", BLUE),
            ("Bonus", "bonuses", SKY),
            ("Not yet final", "unsettled", GREY),
            ("Disputed", "disputed", RED),
        )
        if account.total(part) or part == "prices"
    }
    ends = [
        wording.money(money.to_major(debt.owed))
        + f" (+{wording.money(money.to_major(debt.disputed))})" * bool(debt.disputed)
        for debt in shown
    ]
    figure = drawing.bars([label(debt.peer) for debt in shown], parts, ends)
    learners = counted(len(account.debts), "learner")
    words = f"{wording.money(account.total('owed'))} is owed by {learners}."
    if disputed := account.total("disputed"):
        words += f" A further {wording.money(disputed)}, in brackets, is disputed."
    return figure, words + f" The top {MOST_ROWS} are drawn." * (len(account.debts) > MOST_ROWS)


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
    drawing.against_time(axes)
