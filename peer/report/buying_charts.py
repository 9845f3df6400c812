"""The charts of a survey, a purchase or a backtest."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from peer.base.text import counted
from peer.models.loss import Backtest
from peer.report import drawing
from peer.report.buying import BuyingSummary, Outcome, SellerOutcome
from peer.report.drawing import BLUE, GREY, INK, MOST_ROWS, MUTED, ORANGE, RED, SKY, chart, label
from peer.report.wording import epsilon, listed, money, number, percent

_HOLLOW: dict[str, Any] = {"marker": "o", "mfc": "white", "color": MUTED}
_MARKS: dict[Outcome, dict[str, Any]] = {
    Outcome.BOUGHT: {"marker": "o", "color": BLUE, "zorder": 4},
    Outcome.HELD: {"marker": "D", "color": BLUE},
    Outcome.PLANNED: {"marker": "o", "color": BLUE, "zorder": 4},
    Outcome.SHORTLISTED: {"marker": "o", "color": BLUE},
    Outcome.PASSED_OVER: _HOLLOW,
    Outcome.LEFT_OUT: _HOLLOW | {"marker": "s"},
    Outcome.FAILED: {"marker": "X", "color": RED, "mec": "white", "mew": 0.5, "ms": 9, "zorder": 3},
    Outcome.UNAVAILABLE: _HOLLOW | {"marker": "v"},
}
_DEAL: dict[str, Any] = {"marker": "D", "ms": 8, "color": ORANGE, "mec": INK, "ls": "", "zorder": 5}
_SHADES = LinearSegmentedColormap.from_list(
    "alike", ["#eaf5fc", SKY, BLUE, "#06385a"]
).with_extremes(bad="#f1f2f4")
_PAIRS_NAMED = 3
_FORECASTS_DRAWN = 168
_LEAST_VOLUME_SPAN = 6  # on a shorter axis, noise would look like a difference
# Prices that span more than this ratio go on a logarithmic axis.
_WIDE_RANGE = 12


def _foremost(outcomes: list[SellerOutcome]) -> list[SellerOutcome]:
    """The sellers that a chart has room to name: those bought, then the best ranked."""
    return sorted(outcomes, key=lambda each: not each.chosen)[:MOST_ROWS]


@chart
def loss(summary: BuyingSummary) -> tuple[Figure, str]:
    assert summary.result.loss
    values = [summary.result.loss.alone, summary.result.loss.market]
    alone, market = map(summary.spelt, values)
    figure = drawing.bars(
        ["Alone", "With the market"], {"Loss": (values, [GREY, BLUE])}, [alone, market]
    )
    figure.set_figheight(1.3)
    return figure, f"The loss is {alone} alone, and {market} with the market."


@chart
def pay(summary: BuyingSummary) -> tuple[Figure, str]:
    sellers, shown = summary.paid, summary.paid[:MOST_ROWS]
    figure = drawing.bars(
        [label(seller.name) for seller in shown],
        {
            "Price": ([seller.paid - seller.bonus for seller in shown], BLUE),
            "Bonus": ([seller.bonus for seller in shown], SKY),
        },
        [money(seller.paid) for seller in shown],
    )
    bonus, total = sum(s.bonus for s in sellers), sum(s.paid for s in sellers)
    rest = f" The {MOST_ROWS} best paid are drawn." * (len(sellers) > MOST_ROWS)
    return figure, f"Prices come to {money(total - bonus)}, and bonuses to {money(bonus)}.{rest}"


@chart
def relevance(summary: BuyingSummary) -> tuple[Figure, str]:
    figure = drawing.blank(3.9)
    axes = figure.subplots()
    points = {s.seller.name: s.point for s in summary.outcomes if s.point}
    placed = [each for each in summary.outcomes if each.point]
    for status, mark in _MARKS.items():
        if group := [points[s.seller.name] for s in placed if s.outcome is status]:
            axes.plot(*zip(*group, strict=True), ls="", label=status, clip_on=False, **mark)
    axes.margins(0.16)
    axes.grid()
    axes.locator_params(nbins=5, steps=[1, 2, 5, 10])
    drawing.as_percent(axes.xaxis)
    if summary.has_volumes:
        axes.set_xlabel("Relevance: share of its rows that are like yours")
        axes.set(ylabel="Diversity: log volume of its rows", xlim=(0, 1.1))
        low, high = axes.get_ylim()
        spare = max(0, _LEAST_VOLUME_SPAN - (high - low)) / 2
        axes.set_ylim(low - spare, high + spare)
    else:
        axes.set_xlabel("Relevance: loss that it removes alone")
        axes.set_ylabel("Diversity: what no other seller holds")
        drawing.as_percent(axes.yaxis)
        axes.set(xlim=(0, 1.2 * max(0.01, *(x for x, _ in points.values()))))
        axes.set(ylim=(0, 1.15 * max(0.1, *(y for _, y in points.values()))))
    drawing.legend(figure)
    named = [(s.seller.name, *points[s.seller.name]) for s in _foremost(placed)]
    drawing.name_points(figure, named, list(points.values()))
    sound = [s.seller.name for s in placed if s.outcome is not Outcome.FAILED]
    if len(sound) < 2:
        return figure, "Too few sellers passed for any to be compared."
    most = [max(sound, key=lambda name: points[name][axis]) for axis in (0, 1)]
    if most[0] == most[1]:
        return figure, f"The most relevant and the most diverse is {most[0]}."
    return figure, f"The most relevant is {most[0]}, and the most diverse is {most[1]}."


@chart
def similarity(summary: BuyingSummary) -> tuple[Figure, str]:
    names, whole = summary.result.similarity.names, np.array(summary.result.similarity.matrix)
    compared = [each for each in summary.outcomes if each.seller.name in names]
    shown = sorted((s.seller for s in _foremost(compared)), key=lambda seller: seller.rank or 0)
    places = [names.index(seller.name) for seller in shown]
    matrix = np.ma.masked_array(whole[np.ix_(places, places)], np.eye(len(places), dtype=bool))
    figure = drawing.blank(min(3.9, 1.4 + 0.6 * len(shown)))
    axes = figure.subplots()
    axes.pcolormesh(abs(matrix), cmap=_SHADES, vmin=0, vmax=1, edgecolors="white", linewidth=1)
    for row, column in zip(*np.nonzero(~matrix.mask), strict=True):
        value = matrix[row, column]
        axes.text(
            column + 0.5,
            row + 0.5,
            _hundredths(value),
            ha="center",
            va="center",
            size=10.5 if len(shown) < 10 else 9,
            color="white" if abs(value) > 0.56 else INK,
            in_layout=False,
        )
    ticks = np.arange(len(shown)) + 0.5
    axes.set_xticks(ticks, [str(seller.rank) for seller in shown])
    axes.set_yticks(ticks, [f"{label(s.name)} · {s.rank}" for s in shown], color=INK)
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.invert_yaxis()
    axes.spines[:].set_visible(False)
    pairs = sorted(combinations(range(len(names)), 2), key=lambda pair: -abs(whole[pair]))
    alike = [
        f"{names[i]} and {names[j]} ({_hundredths(whole[i, j])}%)" for i, j in pairs[:_PAIRS_NAMED]
    ]
    rest = f" {len(shown)} of {len(names)} sellers are drawn." * (len(shown) < len(names))
    return figure, f"Most alike: {'; '.join(alike)}.{rest}"


@chart
def negotiation(summary: BuyingSummary) -> tuple[Figure, str]:
    rounds, final = summary.result.negotiation, summary.final_round
    figure = drawing.blank(4.3)
    panels = figure.subplots(3, sharex=True, height_ratios=[3, 2, 2])
    numbers = range(1, len(rounds) + 1)
    prices, accepted = [r.price for r in rounds], [len(r.accepted) for r in rounds]
    series: dict[str, Sequence[float]] = {
        "Price for each seller": prices,
        "Privacy loss ε": [played.epsilon for played in rounds],
        "Sellers that accepted": accepted,
    }
    for axes, (title, values) in zip(panels, series.items(), strict=True):
        axes.plot(numbers, values, marker="o", ms=4, color=BLUE, clip_on=False)
        if final:
            name = "The deal" if axes is panels[0] else None
            axes.plot(final, values[final - 1], label=name, clip_on=False, **_DEAL)
        axes.set(title=title, ylim=(0, 1.12 * max(values) or 1))
        axes.yaxis.set_major_locator(MaxNLocator(3, integer=True, min_n_ticks=1))
        axes.grid(axis="y")
    _money_axis(panels[0], prices)
    panels[2].set(xlabel="Round", xlim=(0.5, len(rounds) + 0.5))
    panels[2].xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    opening = f"The first of {counted(len(rounds), 'offer')} was {money(prices[0])} at ε = "
    opening += epsilon(rounds[0].epsilon)
    if not final:
        return figure, f"{opening}. None led to a purchase."
    drawing.legend(figure)
    deal = rounds[final - 1]
    return figure, (
        f"{opening}. The deal is round {final}'s: {money(deal.price)} at ε = "
        f"{epsilon(deal.epsilon)}, accepted by {listed(deal.accepted)}."
    )


@chart
def gain_and_cost(summary: BuyingSummary) -> tuple[Figure, str]:
    result, plan = summary.result, summary.result.plan
    assert plan
    figure = drawing.blank(4.3)
    above, below = figure.subplots(2, sharex=True)
    rungs, gains = zip(*plan.gain_by_epsilon, strict=True)
    planned = result.negotiation[plan.round - 1].epsilon
    above.plot(rungs, gains, color=BLUE)
    above.plot(planned, plan.predicted_gain, label="The plan", **_DEAL)
    scored = result.live.history_loss if result.live else result.loss
    achieved = scored.gain if scored else 0
    if scored and result.epsilon:
        above.plot(result.epsilon, achieved, "*", ms=12, color=INK, label="Achieved", zorder=6)
    above.set(title="Loss that they are expected to remove")
    above.set_ylim(min(0, 1.2 * achieved), 1.15 * max(*gains, achieved, 0.001))
    drawing.as_percent(above.yaxis)
    costs = [played.price * len(plan.sellers) for played in result.negotiation]
    for name, taken, mark in (
        ("All accepted", True, {"marker": "o", "color": BLUE}),
        ("Some declined", False, {"marker": "x", "color": MUTED}),
    ):
        if offers := [
            (played.epsilon, cost)
            for played, cost in zip(result.negotiation, costs, strict=True)
            if (set(plan.sellers) <= set(played.accepted)) == taken
        ]:
            below.plot(*zip(*offers, strict=True), ls="", ms=5, label=name, clip_on=False, **mark)
    below.plot(planned, plan.cost, clip_on=False, **_DEAL)
    below.set(title="Their prices together, in each offer", xlim=(0, rungs[-1] + 0.3))
    below.set_xlabel("Privacy loss ε (higher means less noise)")
    for axes in (above, below):
        axes.grid(axis="y")
        axes.locator_params(axis="y", nbins=4, steps=[1, 2, 5, 10])
    _money_axis(below, costs)
    drawing.legend(figure, 2)
    return figure, (
        f"The plan was to buy from {listed(plan.sellers)}. They were expected to remove "
        f"{percent(plan.predicted_gain)} of the loss at ε = {epsilon(planned)}, for "
        f"{money(plan.cost)} in prices. From the lowest ε to the highest, that share goes from "
        f"{percent(gains[0])} to {percent(gains[-1])}."
    )


@chart
def latest_forecasts(backtest: Backtest) -> tuple[Figure, str]:
    table = backtest.forecasts
    for key in table.keys() & {"horizon", "target"}:  # the nearest, and the first by name
        table = {name: column[table[key] == min(table[key])] for name, column in table.items()}
    table = {name: column[-_FORECASTS_DRAWN:] for name, column in table.items()}
    figure = drawing.blank(2.8)
    axes, times = figure.subplots(), table["time"]
    if len(levels := [name for name in table if name.startswith("q")]) > 1:
        low, high = levels[0], levels[-1]
        axes.fill_between(times, table[low], table[high], color=SKY, lw=0, label=f"{low} to {high}")
    axes.plot(times, table["alone"], "--", color=MUTED, lw=1, label="Alone")
    axes.plot(times, table["forecast"], color=BLUE, lw=1.2, label="With the market")
    axes.plot(times, table["actual"], ".", ms=3, color=INK, label="Actual")
    if "target" in table:
        axes.set_ylabel(table["target"][0], parse_math=False)
    drawing.against_time(axes)
    drawing.legend(figure)
    return (
        figure,
        f"The last {len(times):,} forecasts, alone and with the market, and the outcomes.",
    )


def _hundredths(value: float) -> str:
    """Rounded towards zero, so that 100 is kept for copies."""
    return number(int(100 * value))


def _money_axis(axes: Axes, amounts: list[float]) -> None:
    if min(amounts) > 0 and max(amounts) > _WIDE_RANGE * min(amounts):
        axes.set_ylim(min(amounts) / 1.5, max(amounts) * 1.5)
        axes.set(yscale="log", title=f"{axes.get_title('left')} (log scale)")
        # Powers of ten alone could leave one tick, and so no scale.
        multiples = (1, 3) if max(amounts) < 100 * min(amounts) else (1,)
        ticks = LogLocator(subs=multiples, numticks=5)
        axes.yaxis.set(major_locator=ticks, minor_locator=NullLocator())
    else:
        axes.set_ylim(0, 1.12 * max(amounts) or 1)
        axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(lambda amount, _: number(amount))
