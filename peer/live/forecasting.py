"""Forecasts as a market makes them: recorded with each seller's part in them, and scored later.

It has no thread or file. Inputs are read, and forecasts made, as a purchase's are.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import compress, groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from peer.base import clock, zones
from peer.base.text import counted
from peer.base.types import Floats, Table, Times, union
from peer.home.holdings import Holding
from peer.kinds.columns.align import Signal
from peer.kinds.columns.forecaster import Forecaster
from peer.kinds.columns.inputs import Inputs
from peer.kinds.columns.model import SeriesModel
from peer.live.state import PATIENCE, Pending, Progress, Setup
from peer.models.linear import patterns
from peer.models.objectives import Objective
from peer.models.shapley import coalitions
from peer.v1 import live_pb2 as pb

_WEEK = 7 * zones.DAY
_USUAL_WEEKS = 4
_CLOCK_CHANGE = np.array([-1, 0, 1]) * zones.DAY // 24
_SPARSE = 0.5  # a column with this share of empty cells, such as holidays' names, is not missed


class Realised(NamedTuple):
    """A forecast whose outcome has come."""

    horizon: int  # its place
    forecast: Pending
    target: float


class LiveForecaster(ABC):
    # Of more sellers than fit, a few orders are tried. The errors average out over a period.
    most_coalitions: int

    def __init__(
        self, setup: Setup, progress: Progress, horizons: Sequence[Forecaster], metric: Objective
    ) -> None:
        self.setup, self.progress, self._own = setup, progress, setup.own
        self.plan = [each.reader.inputs for each in horizons]
        self.aheads = [inputs.ahead for inputs in self.plan]  # steps from a tick to its forecasts
        self._forecasters, self._objective = horizons, metric
        self._rng = np.random.default_rng()

    @abstractmethod
    def _predict(self, horizon: int, x: Floats) -> Floats:
        """[row, output]: the point forecast, the task's quantiles, and the interval's two ends."""

    def _record(
        self, horizon: int, keys: Mapping[str, str], times: Times, x: Floats
    ) -> list[Pending]:
        """Forecast from these rows of inputs. `keys` has the listing of each supply that is read.

        A coalition's forecast is the model's with the other sellers' inputs hidden.
        """
        forecaster, made = self._forecasters[horizon], {}
        owners, supplies = forecaster.reader.owners(x.shape[1]), forecaster.reader.supplies
        inputs_of = {keys[name]: owners == at for at, name in enumerate(supplies) if name in keys}
        listings = sorted(inputs_of)
        lacks = [np.isnan(x[:, inputs_of[key]]).all(axis=1) for key in listings]
        for rows, is_read in patterns(~np.array(lacks, np.bool_).reshape(len(lacks), len(x)).T):
            players = [list(own) for _, own in groupby(compress(listings, is_read), self._seller)]
            members, weights = coalitions(len(players), self.most_coalitions, self._rng)
            shown = np.ones((len(members), x.shape[1]), np.bool_)
            for player, is_member in zip(players, members.T, strict=True):
                for key in player:
                    shown[:, inputs_of[key]] = is_member[:, None]
            masked = np.vstack([np.where(each, x[rows], np.nan) for each in shown])
            outputs = self._predict(horizon, masked)
            for place, time in enumerate(times[rows].tolist()):
                own = outputs[place :: len(rows)]
                pending = made[time] = Pending.of(time, players, own, weights, self._objective)
                pending.target, pending.weight = forecaster.reader.inputs.target, forecaster.weight
        waiting, fresh = self.progress.horizons[horizon], [made[time] for time in times.tolist()]
        waiting.pending = [each for each in waiting.pending if each.time not in made] + fresh
        return fresh

    def _seller(self, key: str) -> str:
        return self.setup.listings[key].seller

    def _told(self, pending: Pending) -> pb.Forecast:
        (alone, *_), (value, *found) = pending.outputs
        quantiles = zip(self._objective.quantiles, found, strict=True)
        return pb.Forecast(
            time=pending.time,
            target=self._own.names[pending.target] if self._own.targets > 1 else "",
            value=value,
            low=pending.interval[0],
            high=pending.interval[1],
            alone=alone,
            sellers=[self.setup.listings[key].name for keys in pending.players for key in keys],
            quantiles=[{"level": level, "value": value} for level, value in quantiles],
        )

    def _take_outcomes(self) -> list[Realised]:
        """The waiting forecasts whose outcomes are now among the learner's rows, by time."""
        progress, own, outcomes = self.progress, self._own, []
        signal, forgotten = own.signal(progress.own), own.shift(progress.time, -PATIENCE)
        for place, horizon in enumerate(progress.horizons):
            due = np.array([pending.time for pending in horizon.pending], np.int64)
            found = signal.column(self.plan[place].target).latest(due + own.step // 2, own.step)
            pairs = list(zip(horizon.pending, found[:, 0].tolist(), strict=True))
            outcomes += [Realised(place, p, y) for p, y in pairs if not np.isnan(y)]
            horizon.pending = [p for p, y in pairs if np.isnan(y) and p.time >= forgotten]
        return sorted(outcomes, key=lambda outcome: outcome.forecast.time)

    def _score(self, outcomes: Sequence[Realised]) -> int:
        """Count the timely ones in the period's losses. Return how many steps they are for."""
        timely = [(each.forecast, each.target) for each in outcomes if each.forecast.is_timely]
        if steps := len({pending.time for pending, _ in timely}):
            self.progress.score(self._objective, timely, overlap=self.aheads[-1] / steps)
        return steps


class StoredForecaster(LiveForecaster):
    """A stored model's, which learn nothing. `keys` has each of its listings' by name."""

    most_coalitions = 64

    def __init__(
        self,
        setup: Setup,
        progress: Progress,
        model: SeriesModel,
        keys: Mapping[str, str],
        file: Signal,
    ) -> None:
        super().__init__(setup, progress, model.shipped, model.shipped[0].alone.objective)
        self._model, self._keys = model, keys
        self._file = file  # all of the learner's rows, which show what is usual
        self._memory = 2 + max(each.reader.memory(model.own.step) for each in model.shipped)
        self.table: Table = {}  # the latest forecasts, in the columns of `predict`
        self.lacking: set[str] = set()  # the listings whose freshest value one of them lacks

    @property
    def last_known(self) -> int:
        return self._own.last_known(self.progress.own)

    @property
    def oldest(self) -> int:
        """No forecast from now on reads an earlier moment."""
        return self._own.shift(self.last_known, -self._memory)

    def score(self) -> None:
        """Between two periods, forecasts and their outcomes wait for the next."""
        if self.setup.period:
            self.progress.ticks += self._score(self._take_outcomes())
            self.progress.own = self.progress.own.since(self.oldest)

    def newest_tick(self, *, reaches_gate: bool) -> int:
        """The latest time at which the learner's rows allow a forecast to be made.

        With `reaches_gate` that may be a gate which the target falls short of, as daily rows do.
        """
        own, known, furthest = self._own, self.last_known, self.plan[-1]
        if furthest.gate:
            if not reaches_gate:
                return known
            signal = own.signal(self.progress.own)
            due = self._model.due(signal, max(inputs.next_gate(signal) for inputs in self.plan))
            issued = [i.issued(signal, times) for i, times in zip(self.plan, due, strict=True)]
            return int(np.concatenate(issued).max(initial=known))
        # Rows with no target yet are times to forecast, as far as the target's own lags reach.
        newest = own.shift(int(self.progress.own.times[-1]), -furthest.ahead)
        if lags := furthest.target_lags:
            newest = min(newest, own.shift(known, lags[0] - furthest.ahead))
        return max(known, newest)

    def forecast(self, tick: int, holdings: Mapping[str, Holding]) -> list[pb.Forecast]:
        """For every time that is due. Only the nearest horizon's is acted on, and so recorded."""
        self.score()
        self.progress.time, self.lacking = tick, set()
        own, model = self._own.signal(self.progress.own), self._model.reading(holdings)
        due, recorded = model.due(own, tick), defaultdict[int, list[Pending]](list)
        for place, (forecaster, times) in enumerate(zip(model.shipped, due, strict=True)):
            x = forecaster.reader.read(own, model.signals, times)
            self.lacking |= _stale(forecaster, x)
            nearer = recorded[forecaster.reader.inputs.target]
            is_new = ~np.isin(times, [pending.time for pending in nearer])
            keys = {name: self._keys[name] for name in forecaster.listings}
            nearer += self._record(place, keys, times[is_new], x[is_new])
        self.table = model.tabulate(own, due)
        made = [pending for each in recorded.values() for pending in each]
        for pending in made:
            pending.is_timely = self._is_timely(pending)
        return [self._told(pending) for pending in sorted(made, key=lambda each: each.time)]

    def shortfall(self) -> str | None:
        """How the learner's own rows fall short of the forecasts that are due, if they do."""
        signal = self._own.signal(self.progress.own)
        for inputs in self.plan:
            if found := self._short_of_gate(inputs, signal) or self._short_ahead(inputs, signal):
                return found
        return None

    def _short_of_gate(self, inputs: Inputs, signal: Signal) -> str | None:
        if not (gate := inputs.gate):
            return None
        own, last = self._own, inputs.last_known(signal)
        through = inputs.through(signal, self.progress.time)
        ends = f"your last value of {own.names[inputs.target]} is of {clock.iso(last)}"
        if not self._is_replay and inputs.through(signal, clock.now()) > through:
            return f"{ends}, and a later gate has passed; add the rows up to it"
        newest = int(inputs.newest(signal, np.array([through - own.step // 2]))[0])
        if (lags := inputs.target_lags) and own.shift(last, 1) <= own.shift(newest, -lags[0]):
            return (
                f"{ends}, short of the gate at {gate}; add the rows up to it or, if they "
                "never come in time, `peer fit` with an earlier `gate`"
            )
        return None

    def _short_ahead(self, inputs: Inputs, signal: Signal) -> str | None:
        last, is_daily = inputs.last_known(signal), inputs.gate and signal.calendar.dates
        through = inputs.through(
            signal, inputs.next_gate(signal) if is_daily else self.progress.time
        )
        coming = signal.calendar.shift(np.array([last]), np.arange(inputs.steps_past) + 1)
        # A time that the file skips, as on a holiday, is not asked for.
        coming = union(coming[coming > signal.times[-1]], signal.times[signal.times > last])
        file, coming = self._file, coming[coming <= through]
        coming = coming[_usually_known(file, inputs, coming)]
        lacks, is_known = ~inputs.allows(signal, coming), ~np.isnan(file.values[:, inputs.target])
        for feature in (each for each in inputs.features if 0 in each.lags and not each.at_gate):
            if np.isnan(file.values[is_known, feature.column]).mean() < _SPARSE:
                lacks |= np.isnan(signal.column(feature.column).latest(coming, feature.life)[:, 0])
        if not (times := coming[lacks].tolist()):
            return None
        return (
            f"your file has no inputs for {counted(len(times), 'time')} to forecast, from "
            f"{clock.iso(times[0])}; add their `known_ahead` features and any `baseline`"
        )

    @property
    def _is_replay(self) -> bool:
        return self.progress.pace.is_replay(clock.now() - self.progress.time, self._own.step)

    def _is_timely(self, pending: Pending) -> bool:
        """That a value was known ahead is only its seller's word, until the clock bears it out."""
        read = (self.setup.listings[key] for keys in pending.players for key in keys)
        is_claimed = any(sold.description.delay < 0 for sold in read)
        return not is_claimed or self._is_replay or pending.time > clock.now()

    def _predict(self, horizon: int, x: Floats) -> Floats:
        outputs = self._forecasters[horizon].predict(x).market
        has_interval = len(self._objective.quantiles) > 1
        ends = outputs[:, [1, -1]] if has_interval else np.full((len(x), 2), np.nan)
        return np.hstack([outputs, ends])


def _usually_known(file: Signal, inputs: Inputs, times: Times) -> NDArray[np.bool_]:
    """Whether these times of the week lately had a target. Nights or weekends may have none."""
    weeks_back = (times[:, None] - inputs.last_known(file)) // _WEEK + 1 + np.arange(_USUAL_WEEKS)
    earlier = times[:, None] - weeks_back * _WEEK
    moments = earlier[..., None] + _CLOCK_CHANGE + file.step // 2
    is_empty = np.isnan(file.column(inputs.target).latest(moments, file.step)).any(axis=(2, 3))
    is_covered = earlier >= file.times[0]
    return np.asarray(2 * (is_empty & is_covered).sum(axis=1) < is_covered.sum(axis=1).clip(1))


def _stale(forecaster: Forecaster, x: Floats) -> set[str]:
    """The listings whose freshest value some row lacks."""
    owners, found = forecaster.reader.owners(x.shape[1]), set()
    for place, (name, supply) in enumerate(forecaster.reader.supplies.items()):
        freshest = x[:, owners == place][:, : supply.columns]
        if name in forecaster.listings and np.isnan(freshest).all(axis=1).any():
            found.add(name)
    return found
