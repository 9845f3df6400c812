"""A scenario's live market: the history is bought, and the last rows are replayed one by one."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from peer import kinds
from peer.api import Peer
from peer.base import progress
from peer.base.calendar import Gate
from peer.base.errors import InputError
from peer.base.types import Floats, Times
from peer.data.export import write_table
from peer.data.series import Series, read_series
from peer.data.source import Source
from peer.kinds.columns.problem import Problem, own_columns, read_own
from peer.learner.results import Result
from peer.live.learning import read_ahead
from peer.live.state import meeting
from peer.testbed.processes import SellerProcess, note_port
from peer.testbed.scenario import LEARNER_NAME, Scenario, ScenarioSeller

_HISTORY_FOLDER = ".history"
# In a longer replay, sellers get a few ticks' rows at a time. The learner reads none of them early.
_MOST_FEEDS = 500

Settings = TypeVar("Settings", bound=Source)


class Replay:
    """`scenario` is the one given, with each file cut short before the first tick."""

    def __init__(self, scenario: Scenario, folder: Path) -> None:
        assert scenario.live is not None
        task, ticks = scenario.learner, scenario.live.ticks
        own = read_own(task)
        if ticks >= len(own.times):
            raise InputError(f"{task.data} has only {len(own.times):,} rows; lower `ticks`")
        self._folder, self._own = folder, own
        self._ticks: list[int] = own.times[-ticks - 1 :].tolist()  # from the history's last
        plan = Problem(task, own).plan
        self._ahead, self._early = plan[-1].ahead, sorted({c for i in plan for c in read_ahead(i)})
        self._feeds: dict[str, tuple[ScenarioSeller, Series, int | Gate]] = {}
        names = dict(zip(own_columns(task), own.names, strict=False))
        count = len(task.targets)
        features = own.names[count : count + len(task.features)]
        existing = dict(
            zip(dict.fromkeys(task.baselines), own.names[count + len(features) :], strict=True)
        )
        baselines = [existing[column] for column in task.baselines]
        columns = {
            "target": list(own.names[:count]) if count > 1 else own.names[0],
            "features": list(features),
            "known_ahead": [names.get(column, column) for column in task.known_ahead],
            "baseline": baselines if len(baselines) > 1 else next(iter(baselines), None),
        }
        learner = self._cut(task, LEARNER_NAME, own, self._ticks[0]).model_copy(update=columns)
        sellers = [
            self._hold_back(seller) if kinds.named(seller.kind_name).has_times else seller
            for seller in scenario.seller
        ]
        self.scenario = scenario.model_copy(update={"learner": learner, "seller": sellers})

    def run(self, learner: Peer, sellers: Mapping[str, SellerProcess]) -> Result:
        steps = list(pairwise(self._ticks))
        half, lead = len(steps) // 2, math.ceil(len(steps) / _MOST_FEEDS)
        with ExitStack() as stack:
            note_port(learner.home, stack.enter_context(learner.serve()))
            daemon = stack.enter_context(learner.daemon())
            advance = stack.enter_context(progress.bar("Replaying", len(steps)))
            for number, (before, tick) in enumerate(steps):
                for name, (seller, series, delay) in self._feeds.items():
                    last = half if seller.behaviour == "leave" else len(steps)
                    if number == last:
                        sellers[name].end()
                    if number < last and not number % lead:
                        through = self._ticks[min(number + lead, last)]
                        ends = (self._published(series, delay, at) for at in (before, through))
                        sellers[name].feed(*_between(series, *ends))
                times, values = self._observations(tick)
                daemon.observe(times.astype("M8[us]"), values)
                advance(1)
        learner.settle(give_up=True)
        return learner.result()

    def _observations(self, tick: int) -> tuple[Times, NDArray[Any]]:
        """The tick's row, and what has become known ahead of the times that it forecasts."""
        own = self._own
        furthest = own.calendar.shift(np.array([tick]), self._ahead)[0] + own.step // 2
        times, whole = _between(own, tick - 1, int(furthest))
        values = np.full_like(whole, np.nan)
        values[0], values[1:, self._early] = whole[0], whole[1:, self._early]
        sent = np.r_[True, ~np.isnan(values[1:]).all(axis=1)]
        return times[sent], np.column_stack(list(_spelt(own, values[sent]).values()))

    def _published(self, series: Series, delay: int | Gate, tick: int) -> int:
        """The newest time that a seller has published by a tick."""
        moment = meeting(tick, self._own.calendar, series.calendar)
        if isinstance(delay, Gate):
            return int(delay.through(np.array([moment]))[0])
        return int(series.calendar.shift(np.array([moment]), -delay)[0])

    def _hold_back(self, seller: ScenarioSeller) -> ScenarioSeller:
        ahead = seller.daily_gate or seller.ahead
        series = read_series(seller, seller.columns, issued=seller.issued, ahead=ahead)
        delay = seller.daily_gate or seller.delay - seller.ahead
        last, through = (self._published(series, delay, self._ticks[end]) for end in (0, -1))
        series = _with_gaps_marked(series, last, through)
        if seller.behaviour in ("noise", "switch"):
            np.random.default_rng().shuffle(
                series.values[np.searchsorted(series.times, last, "right") :]
            )
        self._feeds[seller.name] = seller, series, delay
        cut = self._cut(seller, seller.name, series, last)
        return cut.model_copy(update={"columns": list(series.names), "live": True, "issued": None})

    def _cut(self, settings: Settings, name: str, series: Series, last: int) -> Settings:
        """Write the history alone, so that no peer can read what is still to come."""
        path = self._folder / _HISTORY_FOLDER / f"{name}.parquet"
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        times, values = _between(series, -(2**63), last)
        if not len(times):
            raise InputError(f"{settings.data} has no row before the first tick; lower `ticks`")
        calendar = series.calendar
        stamps = (calendar.wall if calendar.dates else calendar.instants)(times).astype("M8[us]")
        clock = "time" + "_" * max(map(len, series.names))  # so as to be no column's name
        when = stamps.astype("M8[D]").astype(str).tolist() if calendar.dates else stamps
        write_table({clock: when, **_spelt(series, values)}, path)
        plain = Source(data=path, time=clock, timezone=settings.timezone)
        return settings.model_copy(update=dict(plain))


def _between(series: Series, after: int, through: int) -> tuple[Times, Floats]:
    rows = slice(*np.searchsorted(series.times, [after, through], "right"))
    return series.times[rows], series.values[rows]


def _spelt(series: Series, values: Floats) -> dict[str, NDArray[Any]]:
    """Each column, with text in place of the numbers of its categories."""
    columns = dict(zip(series.names, values.T, strict=True))
    for name, texts in series.categories.items():
        places = np.nan_to_num(columns[name], nan=-1).astype(np.intp)
        columns[name] = np.array([*texts, None], object)[places]
    return columns


def _with_gaps_marked(series: Series, after: int, through: int) -> Series:
    """An empty row for each missing step, as a real feed sends so that nobody waits for it."""
    start = np.r_[after, series.times[series.times <= after]][-1:]
    steps = np.arange(1, (through - int(start[0])) // series.step + 2)
    grid = series.calendar.shift(start, steps)
    grid = grid[(grid > after) & (grid <= through)]
    near = [np.searchsorted(series.times, grid + side * (series.step // 2)) for side in (-1, 1)]
    missing = grid[near[0] == near[1]]
    at = np.searchsorted(series.times, missing)
    times, values = np.insert(series.times, at, missing), np.insert(series.values, at, np.nan, 0)
    return replace(series, times=times, values=values)
