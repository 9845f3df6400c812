"""A live market over time. A seller has the same colour in every chart."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from peer.base.text import counted
from peer.learner.results import LiveResult, TracePoint
from peer.live.totals import SubscriptionStatus
from peer.report import drawing
from peer.report.drawing import BLUE, GREEN, GREY, INK, MUTED, ORANGE, PINK, RED, SKY, chart, label
from peer.report.wording import listed, money, number, percent

_COLOURS = (BLUE, ORANGE, GREEN, PINK, SKY, RED)
_HATCHES = ("", "////", "", "....", "", "\\\\\\\\")
_MARKERS = "os^Dvx"
_DASHES = ("-", "--", ":", "-.")
_LOSS_POINTS, _COEFFICIENT_POINTS = 24, 120  # a loss needs many ticks to stand out from its noise
_MOST_DIVIDERS = 60


@chart
def losses(live: LiveResult) -> tuple[Figure, str]:
    assert live.loss
    figure = drawing.blank(4.1)
    above, below = figure.subplots(2, sharex=True)
    runs = _runs(live, _LOSS_POINTS)
    times = _times([run[len(run) // 2].time for run in runs])
    alone, market = np.array(
        [np.mean([(p.alone, p.market) for p in run], axis=0) for run in runs]
    ).T
    above.plot(times, alone, ".--", ms=3, color=MUTED, label="Alone", lw=1.2)
    above.plot(times, market, ".-", ms=3, color=BLUE, label="With the market", lw=1.2)
    above.set(title=live.loss.metric.capitalize(), ylim=0)
    scored = [period for period in live.periods if period.loss]
    below.bar(
        _times([period.start for period in scored]),
        [period.loss.gain for period in scored if period.loss],
        np.diff(_times([(period.start, period.end) for period in scored]))[:, 0],
        align="edge",
        color=BLUE,
        edgecolor="white",
        linewidth=len(scored) <= _MOST_DIVIDERS,
    )
    below.set(title="Loss removed in each period")
    drawing.as_percent(below.yaxis)
    drawing.against_time(above, below)
    drawing.legend(figure)
    better = sum(period.loss.gain > 0 for period in scored if period.loss)
    return figure, (
        f"The market did better in {better} of {counted(len(scored), 'period')}, and removed "
        f"{percent(live.loss.gain)} of the loss over all."
    )


@chart
def realised(found: SubscriptionStatus) -> tuple[Figure, str]:
    periods, names = [period for period in found.periods if period.loss], _best_paid(found)
    times = _times([period.start for period in periods])
    figure = drawing.blank(4.1)
    axes = figure.subplots()
    gains = [period.loss.gain for period in periods if period.loss]
    claimed = [found.claims[str(period.purchase)].gain for period in periods]
    axes.plot(times, gains, "o-", ms=4, color=INK, label="All together", lw=1.8)
    axes.plot(times, claimed, "_--", color=MUTED, label="Claimed", lw=1.2)
    for name, colour, marker in zip(names, _COLOURS, _MARKERS, strict=False):
        shares = [{s.name: s.shapley for s in p.sellers}.get(name, np.nan) for p in periods]
        axes.plot(times, shares, color=colour, marker=marker, ms=4, lw=1.2, label=label(name))
    axes.axhline(0, color=GREY, lw=0.8)
    drawing.as_percent(axes.yaxis)
    drawing.against_time(axes)
    drawing.legend(figure)
    return figure, (
        f"Bought data removed from {percent(min(gains))} to {percent(max(gains))} of a period's "
        f"loss, and {percent(gains[-1])} of the latest one's."
    )


@chart
def payments(live: LiveResult | SubscriptionStatus) -> tuple[Figure, str]:
    figure = drawing.blank(4.1)
    axes, periods, names = figure.subplots(), live.periods, _best_paid(live)
    edges, floor = np.arange(len(periods) + 1) + 0.5, np.zeros(len(periods))
    for name, colour, hatch in zip(names, _COLOURS, _HATCHES, strict=False):
        top = floor + [sum(s.paid for s in p.sellers if s.name == name) for p in periods]
        layer = axes.stairs(top, edges, baseline=floor, fill=True, label=label(name))
        layer.set(facecolor=colour, hatch=hatch, edgecolor="white", linewidth=0)
        floor = top
    spent, budgets = [period.spent for period in periods], [period.budget for period in periods]
    if len(names) > len(_COLOURS):
        axes.stairs(spent, edges, baseline=floor, fill=True, label="Others", color=GREY)
    if len(periods) <= _MOST_DIVIDERS:
        axes.vlines(edges, 0, max(spent), "white", lw=100 / (len(periods) + 4))
    height = max(spent)
    if max(budgets) <= 3 * height:  # a far higher line would flatten the rest
        height = max(budgets)
        axes.stairs(
            budgets, edges, baseline=None, label="Budget", color=INK, ls="--", lw=1.2, zorder=3
        )
    axes.set(xlabel="Period", xlim=edges[[0, -1]], ylim=(0, 1.08 * height or 1))
    axes.locator_params(axis="x", integer=True, min_n_ticks=1, nbins=8)
    axes.yaxis.set_major_formatter(lambda amount, _: number(amount))
    drawing.legend(figure)
    return figure, (
        f"A period cost from {money(min(spent))} to {money(max(spent))}. "
        f"In order of pay: {listed(names)}."
    )


@chart
def coefficients(live: LiveResult) -> tuple[Figure, str]:
    points = [run[-1] for run in _runs(live, _COEFFICIENT_POINTS)]
    times, sellers = _times([point.time for point in points]), _best_paid(live)
    inputs: dict[str, list[str]] = {}
    for name in dict.fromkeys(name for point in points for name in point.coefficients):
        owner = max((s for s in sellers if name.startswith(f"{s}.")), key=len, default="")
        inputs.setdefault(owner, []).append(name)

    def series(name: str) -> list[float]:
        return [point.coefficients.get(name, np.nan) for point in points]

    figure = drawing.blank(4.1)
    bought, own = figure.subplots(2, sharex=True, height_ratios=[3, 2])
    for seller, colour, marker in zip(sellers, _COLOURS, _MARKERS, strict=False):
        style = {"color": colour, "marker": marker, "ms": 4, "markevery": 0.2, "lw": 1.2}
        for at, (name, dashes) in enumerate(zip(inputs.get(seller, []), _DASHES, strict=False)):
            bought.plot(times, series(name), ls=dashes, label="" if at else label(seller), **style)
    for name, dashes in zip(inputs.get("", [])[: len(_DASHES)], cycle(_DASHES)):
        own.plot(times, series(name), ls=dashes, color=MUTED, label=label(name), lw=1.2)
    bought.set(title="Bought inputs, by column and lag")
    own.set(title="Your own inputs")
    drawing.against_time(bought, own)
    if inputs:
        drawing.legend(figure)
    last = points[-1].coefficients
    largest = [f"{n} ({number(last[n])})" for n in sorted(last, key=lambda n: -abs(last[n]))[:3]]
    words = f"At the end the largest are {listed(largest)}." if last else "The model has no inputs."
    if sum(len(axes.lines) for axes in (bought, own)) < sum(map(len, inputs.values())):
        words += " Only the first inputs of the best paid sellers are drawn."
    return figure, words


def _runs(live: LiveResult, most: int) -> list[list[TracePoint]]:
    """The trace in runs of neighbouring points, few enough to draw."""
    trace = [point for period in live.periods for point in period.trace]
    size = -(-len(trace) // most)
    return [trace[start : start + size] for start in range(0, len(trace), size)]


def _best_paid(live: LiveResult | SubscriptionStatus) -> list[str]:
    paid: dict[str, float] = {}
    for seller in (seller for period in live.periods for seller in period.sellers):
        paid[seller.name] = paid.get(seller.name, 0) + seller.paid
    return sorted(paid, key=paid.__getitem__, reverse=True)


def _times(spelt: Sequence[str] | Sequence[tuple[str, str]]) -> NDArray[np.datetime64]:
    return np.strings.rstrip(np.array(spelt), "Z").astype("datetime64[s]")
