"""A scenario's live market: the history is bought, and the last rows are replayed one by one."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import TypeVar

import numpy as np

from peer import kinds
from peer.api import Peer
from peer.base import progress
from peer.base.errors import InputError
from peer.base.types import Floats, Times
from peer.data.export import write_table
from peer.data.series import Series, read_series
from peer.data.source import Source
from peer.kinds.columns.model import plan_lags, read_own
from peer.learner.results import Result
from peer.testbed.processes import SellerProcess, note_port
from peer.testbed.scenario import LEARNER_NAME, Scenario, ScenarioSeller

_HISTORY_FOLDER = ".history"
# In a longer replay, sellers get a few ticks' rows at a time. The learner reads none of them early.
_MOST_FEEDS = 500

Settings = TypeVar("Settings", bound=Source)


@dataclass(frozen=True)
class Rows:
    times: Times
    values: Floats

    def between(self, after: int, through: int) -> tuple[Times, Floats]:
        rows = slice(*np.searchsorted(self.times, [after, through], "right"))
        return self.times[rows], self.values[rows]


class Replay:
    """`scenario` is the one given, with each file cut short before the first tick."""

    def __init__(self, scenario: Scenario, folder: Path) -> None:
        assert scenario.live is not None
        task, ticks = scenario.learner, scenario.live.ticks
        own, names = read_own(task)
        if ticks >= len(own.times):
            raise InputError(f"{task.data} has only {len(own.times):,} rows; lower `ticks`")
        self._folder = folder
        self._own, self._step = Rows(own.times, own.values), own.step
        self._ticks: list[int] = own.times[-ticks - 1 :].tolist()  # from the history's last
        is_known_ahead = task.baseline is not None or (task.features and not task.horizons)
        self._ahead = plan_lags(task)[-1].ahead * own.step if is_known_ahead else 0
        self._feeds: dict[str, tuple[ScenarioSeller, Rows, int]] = {}
        learner = self._cut(task, LEARNER_NAME, self._own, names, self._ticks[0])
        rest = list(names[1 + len(task.features) :])
        columns = {"target": names[0], "features": list(names[1 : 1 + len(task.features)])}
        learner = learner.model_copy(update=columns | {"baseline": rest[0] if rest else None})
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
                for name, (seller, rows, delay) in self._feeds.items():
                    last = half if seller.behaviour == "leave" else len(steps)
                    if number == last:
                        sellers[name].end()
                    if number < last and not number % lead:
                        through = self._ticks[min(number + lead, last)]
                        sellers[name].feed(*rows.between(before - delay, through - delay))
                times, values = self._observations(before, tick)
                daemon.observe(times.astype("M8[us]"), values)
                advance(1)
        learner.settle(give_up=True)
        return learner.result()

    def _observations(self, before: int, tick: int) -> tuple[Times, Floats]:
        """The tick's row, and the inputs that are known ahead for the times that it forecasts."""
        times, values = self._own.between(before, tick + self._ahead)
        values = values.copy()
        values[1:, 0] = math.nan
        sent = np.r_[True, ~np.isnan(values[1:]).all(axis=1)]
        return times[sent], values[sent]

    def _hold_back(self, seller: ScenarioSeller) -> ScenarioSeller:
        series = read_series(seller, seller.columns)
        delay = seller.delay * series.step
        last = self._ticks[0] - delay
        rows = _with_gaps_marked(series, last, self._ticks[-1])
        if seller.behaviour in ("noise", "switch"):
            np.random.default_rng().shuffle(
                rows.values[np.searchsorted(rows.times, last, "right") :]
            )
        self._feeds[seller.name] = seller, rows, delay
        cut = self._cut(seller, seller.name, rows, series.names, last)
        return cut.model_copy(update={"columns": list(series.names), "live": True})

    def _cut(
        self, settings: Settings, name: str, rows: Rows, names: Sequence[str], last: int
    ) -> Settings:
        """Write the history alone, so that no peer can read what is still to come."""
        path = self._folder / _HISTORY_FOLDER / f"{name}.parquet"
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        times, values = rows.between(-(2**63), last)
        if not len(times):
            raise InputError(f"{settings.data} has no row before the first tick; lower `ticks`")
        clock = "time" + "_" * max(map(len, names))  # so as to be no column's name
        write_table(
            {clock: times.astype("M8[us]"), **dict(zip(names, values.T, strict=True))}, path
        )
        plain = Source(data=path, time=clock)
        return settings.model_copy(update=dict(plain))


def _with_gaps_marked(series: Series, after: int, through: int) -> Rows:
    """An empty row for each missing step, as a real feed sends so that nobody waits for it."""
    known = series.times[series.times <= after]
    start = int(known[-1]) if len(known) else after
    grid = np.arange(after + series.step - (after - start) % series.step, through + 1, series.step)
    near = [np.searchsorted(series.times, grid + side * (series.step // 2)) for side in (-1, 1)]
    missing = grid[near[0] == near[1]]
    at = np.searchsorted(series.times, missing)
    return Rows(np.insert(series.times, at, missing), np.insert(series.values, at, np.nan, axis=0))
