"""A backtest's forecasts beside what happened."""

from matplotlib.figure import Figure

from peer.models.loss import Backtest
from peer.report import drawing
from peer.report.drawing import BLUE, INK, MUTED, SKY, chart
from peer.report.live_charts import against_time

_POINTS = 168


@chart
def latest(backtest: Backtest) -> tuple[Figure, str]:
    table = backtest.forecasts
    for key in table.keys() & {"horizon", "target"}:  # the nearest, and the first by name
        table = {name: column[table[key] == min(table[key])] for name, column in table.items()}
    table = {name: column[-_POINTS:] for name, column in table.items()}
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
    against_time(axes)
    drawing.legend(figure)
    return (
        figure,
        f"The last {len(times):,} forecasts, alone and with the market, and the outcomes.",
    )
