"""One tick's arithmetic: forecast from what has arrived, and learn once the target is known.

It has no clock, thread or file. A forecast reads only what was put in before it was asked for.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from itertools import groupby

import numpy as np

from peer.base import clock
from peer.base.types import Floats
from peer.game.shapley import ticks
from peer.home.settings import LiveSettings
from peer.learner.results import TracePoint
from peer.live.forecast import window
from peer.live.forecast.state import Model, Now, Pending, Plan, Tally
from peer.v1 import live_pb2 as pb
from peer.valuation.columns import online
from peer.valuation.columns.online import Indices

# How many steps a forecast waits for its target.
PATIENCE = 168


def places(plan: Plan, horizon: int) -> dict[str, Indices]:
    """Where each supply's inputs stand in `plan.moments`."""
    found, start = {}, plan.own.horizons[horizon].target + 1
    for key, supply in plan.supplies.items():
        found[key] = start + np.arange(len(supply.lags[horizon]) * len(supply.columns))
        start += len(found[key])
    return found


def places_of(plan: Plan, horizon: int, keys: Iterable[str]) -> Indices:
    """The places of the own inputs, the target and these supplies."""
    known = places(plan, horizon)
    own = np.arange(plan.own.horizons[horizon].target + 1)
    return np.concatenate([own, *(known[key] for key in keys)])


class Forecaster:
    def __init__(self, plan: Plan, now: Now, settings: LiveSettings) -> None:
        self.plan, self.now, self.settings = plan, now, settings
        self._own = own = plan.own
        self._rng = np.random.default_rng()
        lags = [
            lag - h.ahead for h in own.horizons for lag in (*h.lags.bought, *(b for _, b in h.own))
        ]
        self.memory = (max(lags) + 1) * own.step
        self.reads_ahead = min(lags) < 0

    def observe(self, time: int, values: Sequence[float]) -> None:
        """Take in the learner's own values, and learn from any forecast that they settle."""
        own = self._own
        row = [(v - c) / s for v, c, s in zip(values, own.centre, own.scale, strict=True)]
        window.put_row(self.now.own, time, row)
        if math.isnan(row[0]):
            return
        for place, model in enumerate(self.now.models):
            for pending in [p for p in model.pending if 2 * abs(p.time - time) < own.step]:
                model.pending.remove(pending)
                if pending.is_timely:
                    self._score(model, pending, row[0])
                self._learn(place, pending, row[0])

    def receive(self, key: str, time: int, scores: Sequence[float]) -> None:
        window.put_row(self.now.bought.setdefault(key, window.tracks(len(scores))), time, scores)

    def forecast(
        self, time: int, answered: Collection[str], *, is_timely: bool = True
    ) -> list[pb.Forecast]:
        """Open the tick at this time, with the supplies whose newest values came in time."""
        now, step = self.now, self._own.step
        now.time = time
        for track in now.own:
            track.trim(time - self.memory)
        for key, columns in now.bought.items():
            for track in columns:
                track.trim(time - self.memory - self.plan.supplies[key].step)
        for model in now.models:
            while model.pending and model.pending[0].time < time - PATIENCE * step:
                del model.pending[0]
        made = [self._forecast(place, answered) for place in range(len(now.models))]
        for model in now.models:
            model.pending[-1].is_timely = is_timely
        return made

    def whole_moments(self) -> list[Floats]:
        """What has been learnt, carried over to the supplies that are not under contract."""
        return [
            online.complete(moments, places_of(self.plan, place, self.now.contracts), model.gram)
            for place, (moments, model) in enumerate(
                zip(self.plan.moments, self.now.models, strict=True)
            )
        ]

    def focus(self) -> None:
        """Narrow the models to the supplies under contract, so that no other costs a tick work."""
        plan, now = self.plan, self.now
        for place, model in enumerate(now.models):
            active = places_of(plan, place, now.contracts)
            model.gram = plan.moments[place][np.ix_(active, active)]
        now.bought = {key: tracks for key, tracks in now.bought.items() if key in plan.supplies}

    def mark_trace(self) -> None:
        """Note the losses since the last mark, and the nearest horizon's coefficients."""
        now, own = self.now, self._own
        if not now.traced.scored:
            return
        horizon, gram = own.horizons[0], now.models[0].gram
        inputs = [(f"{own.names[c]} lag {lag}", own.scale[c]) for c, lag in horizon.own]
        for supply in map(self.plan.supplies.__getitem__, now.contracts):
            scales = supply.books()[supply.rung].deviation.tolist()
            inputs += [
                (f"{supply.name}.{column} lag {lag}", scale)
                for lag in supply.lags[0]
                for column, scale in zip(supply.columns, scales, strict=True)
            ]
        system = online.penalised(gram, horizon.target)
        used = np.delete(np.arange(len(gram)), horizon.target)
        weights = online.fit(system, horizon.target, used)[0][1:] * own.scale[0]
        unit = own.scale[0] ** 2 / now.traced.scored
        point = TracePoint(
            time=clock.iso(now.time),
            alone=now.traced.alone * unit,
            market=now.traced.market * unit,
            coefficients={n: w / s for (n, s), w in zip(inputs, weights.tolist(), strict=True)},
        )
        now.trace.append(point)
        now.traced = Tally()

    def _forecast(self, place: int, answered: Collection[str]) -> pb.Forecast:
        own, model, supplies = self._own, self.now.models[place], self.plan.supplies
        horizon = own.horizons[place]
        time = self.now.time + horizon.ahead * own.step
        own_inputs, bought = self._inputs(place, time, answered)
        row = self._row(place, own_inputs, math.nan, bought)
        used = np.flatnonzero(~np.isnan(row))
        counts = {key: sum(not math.isnan(v) for v in values) for key, values in bought.items()}
        present = [key for key, count in counts.items() if count]
        # The players are sellers, whose listings stand side by side among the contracts.
        players = [list(keys) for _, keys in groupby(present, lambda key: supplies[key].seller)]
        widths = [sum(counts[key] for key in keys) for keys in players]

        system = online.penalised(model.gram, horizon.target)
        weights, variance = online.fit(system, horizon.target, used)
        order = np.append(used, horizon.target)
        alone, shares = ticks.forecast_shares(
            system[order[:, None], order], row[used], widths, self._rng
        )
        market, radius = float(row[used] @ weights), model.reach * math.sqrt(variance)
        pending = Pending(time, own_inputs, bought, alone, market, radius, players, shares.tolist())
        model.pending.append(pending)
        value, low, high, alone = (
            own.centre[0] + own.scale[0] * standard
            for standard in (market, market - radius, market + radius, alone)
        )
        names = [supplies[key].name for key in present]
        return pb.Forecast(time=time, value=value, low=low, high=high, alone=alone, sellers=names)

    def _inputs(
        self, place: int, time: int, answered: Collection[str]
    ) -> tuple[list[float], dict[str, list[float]]]:
        """A gap in the learner's past holds its last value. Any other is NaN, and is left out."""
        now, step = self.now, self._own.step
        horizon = self._own.horizons[place]
        moments = {
            lag: now.own[0].snapped(time - lag * step, step) if lag else time
            for lag in {*horizon.lags.bought, *(lag for _, lag in horizon.own)}
        }
        own = [
            now.own[column].latest(moments[lag], step if lag < horizon.ahead else math.inf)
            for column, lag in horizon.own
        ]
        bought = {}
        for key in now.contracts:
            if key in answered and key in now.bought:
                supply = self.plan.supplies[key]
                bought[key] = [
                    track.read(moments[lag], supply.step, step)
                    for lag in supply.lags[place]
                    for track in now.bought[key]
                ]
        return own, bought

    def _row(
        self, place: int, own: list[float], target: float, bought: dict[str, list[float]]
    ) -> Floats:
        row = [1, *own, target]
        for key in self.now.contracts:
            supply = self.plan.supplies[key]
            row += bought.get(key) or [math.nan] * (len(supply.lags[place]) * len(supply.columns))
        return np.array(row)

    def _learn(self, place: int, pending: Pending, target: float) -> None:
        model, row = self.now.models[place], self._row(place, pending.own, target, pending.bought)
        model.gram = online.learn(model.gram, row, self.settings.forgetting)

    def _score(self, model: Model, pending: Pending, target: float) -> None:
        missed = abs(target - pending.market) > pending.radius
        model.reach = online.recalibrated(
            model.reach, missed=missed, coverage=self.settings.coverage
        )
        for tally in (self.now.tally, self.now.traced):
            tally.scored += 1
            tally.covered += not missed
            tally.alone += (target - pending.alone) ** 2
            tally.market += (target - pending.market) ** 2
        removed = ticks.error_removed(np.array(pending.shares), target - pending.alone)
        for keys, value in zip(pending.players, removed.tolist(), strict=True):
            for key in keys:
                if contract := self.now.contracts.get(key):
                    contract.shapley += value / len(keys)
                    contract.shapley_squares += (value / len(keys)) ** 2
