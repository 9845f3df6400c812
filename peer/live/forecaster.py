"""The adaptive market's arithmetic: forecast from what has arrived, and learn from each outcome.

It has no clock, thread or file. Inputs are read, and forecasts made, as a purchase's are.
"""

from collections.abc import Sequence

import numpy as np

from peer.base import clock
from peer.base.types import Floats, Times
from peer.game.shapley import every_forecast, from_worths
from peer.home.settings import LiveSettings
from peer.kinds.columns import online
from peer.kinds.columns.inputs import Inputs
from peer.learner.results import TracePoint
from peer.live.fitting import Fitted, Models, read_ahead
from peer.live.scoring import Pending, Tally
from peer.live.state import PATIENCE, Horizon, Progress, Recent, Setup
from peer.models.linear import Indices
from peer.models.objectives import Objective
from peer.models.shapley import Members, coalitions
from peer.v1 import live_pb2 as pb

# Of more sellers than fit, one order is tried, and its reverse. The errors average out over ticks.
_COALITIONS = 16
# How fast widths follow the misses. A task's quantiles are scored, so they must not jitter.
_INTERVAL_RATE, _QUANTILE_RATE = 0.05, 0.02


class AdaptiveForecaster:
    def __init__(
        self, setup: Setup, progress: Progress, models: Models, settings: LiveSettings
    ) -> None:
        self.setup, self.progress, self.models, self.settings = setup, progress, models, settings
        self._own = setup.own
        self._objective = Objective(setup.own.metric, quantiles=models.quantiles)
        self._rng = np.random.default_rng()
        plan = [fitted.forecaster.reader.inputs for fitted in models.horizons]
        self.aheads = [inputs.ahead for inputs in plan]
        self.reads_ahead = any(map(read_ahead, plan))
        self._memory = 2 + max(
            fitted.forecaster.reader.memory(setup.own.step) - ahead
            for fitted, ahead in zip(models.horizons, self.aheads, strict=True)
        )
        self._plan = plan
        levels = models.horizons[0].forecaster.alone.objective.quantiles
        self._scored = [0, *(1 + levels.index(level) for level in models.quantiles)]
        self._ends = [0, *(1 + levels.index(level) for level in models.interval)]

    @property
    def oldest(self) -> int:
        """No forecast from now on reads an earlier moment."""
        return self._own.shift(self.progress.time, -self._memory)

    def observe(self, times: Times, values: Floats) -> None:
        """Take in the learner's own rows, and learn from any forecast that they settle."""
        self.progress.own = self.progress.own.updated(times, values)
        known = self._own.known(values)
        for time, row in zip(times[known].tolist(), values[known].tolist(), strict=True):
            timely = []
            for fitted, horizon in zip(self.models.horizons, self.progress.horizons, strict=True):
                for pending in [p for p in horizon.pending if self._is_at(p.time, time)]:
                    if np.isnan(target := row[pending.target]):
                        continue
                    horizon.pending = [p for p in horizon.pending if p is not pending]
                    if pending.is_timely:
                        timely.append((pending, target))
                        self._recalibrate(fitted, horizon, pending, target)
                    self._learn(fitted, horizon, pending, target)
            self.progress.score(self._objective, timely, overlap=self.aheads[-1])

    def receive(self, key: str, times: Times, values: Floats) -> None:
        if len(times):
            had = self.progress.bought.get(key) or Recent.none(values.shape[1])
            self.progress.bought[key] = had.updated(times, values)

    def forecast(self, time: int, *, is_timely: bool = True) -> list[pb.Forecast]:
        """Open the tick at this time."""
        progress, own = self.progress, self._own
        before, progress.time = progress.time, time
        oldest, forgotten = self.oldest, own.shift(time, -PATIENCE)
        progress.own = progress.own.since(oldest)
        signal, bought = own.signal(progress.own), {}
        for key, recent in progress.bought.items():
            sold = self.setup.listings[key]
            progress.bought[key] = recent.since(
                oldest - sold.description.step - max(sold.description.delay, 0)
            )
            bought[key] = sold.signal(progress.bought[key])
        made = []
        for fitted, horizon, inputs in zip(
            self.models.horizons, progress.horizons, self._plan, strict=True
        ):
            horizon.pending = [p for p in horizon.pending if p.time >= forgotten]
            if not len(times := self._issued(inputs, before, time)):
                continue
            x = fitted.believed(fitted.forecaster.reader.read(signal, bought, times))
            for at, row in zip(times.tolist(), x, strict=True):
                pending = self._pending(fitted, horizon, at, row)
                pending.is_timely = is_timely
                pending.target, pending.weight = inputs.target, fitted.forecaster.weight
                horizon.pending.append(pending)
                made.append(self.setup.told(pending, self.models.quantiles))
        return made

    def _issued(self, inputs: Inputs, before: int, tick: int) -> Times:
        """The times that a tick forecasts. The first that reaches a gate has the next day."""
        if not inputs.gate:
            return np.array([self._own.shift(tick, inputs.ahead)])
        times = self._own.calendar.shift(np.array([tick]), np.arange(1, inputs.steps_past + 1))
        done, due = inputs.gate.through(np.array([before, tick]))
        return np.compress((times <= due) & (times > (done if before < tick else tick)), times)

    def mark_trace(self) -> None:
        """Note the losses since the last mark, and the nearest horizon's slopes."""
        progress = self.progress
        if progress.traced.scored:
            loss = progress.traced.loss(self._own.metric)
            time, slopes = clock.iso(progress.time), self._slopes()
            progress.trace.append(
                TracePoint(time=time, alone=loss.alone, market=loss.market, coefficients=slopes)
            )
            progress.traced = Tally()

    def _is_at(self, one: int, other: int) -> bool:
        return 2 * abs(one - other) < self._own.step

    def _pending(self, fitted: Fitted, horizon: Horizon, time: int, x: Floats) -> Pending:
        keys = list(fitted.forecaster.reader.supplies)
        read = [keys[at] for at in np.unique(fitted.owners[~np.isnan(x)]).tolist() if at >= 0]
        players = self.setup.players(read)
        seat = {key: at for at, player in enumerate(players) for key in player}
        seats = np.array([*(seat.get(key, -1) for key in keys), -1])[fitted.owners]
        corrected = CorrectedModel(fitted, horizon.grams, x, seats)

        members, weights = coalitions(len(players), _COALITIONS, self._rng)
        is_sampled = self._objective.is_quadratic and len(members) < 2 ** len(players)
        every = corrected.every_point(len(players)) if is_sampled else None
        # Where every coalition's forecast follows by elimination, the models run on only two.
        if every is not None:
            members, weights = members[[0, -1]], weights[[0, -1]]
        outputs, widths = corrected.outputs(members), np.array(horizon.stretches)
        ends = corrected.stretched(outputs[-1:, self._ends], widths[2:])[0]
        outputs = corrected.stretched(outputs[:, self._scored], widths[members.any(axis=1) * 1])
        pending = Pending.of(time, players, outputs, weights, self._objective)
        pending.interval = [float(ends.min()), float(ends.max())]
        pending.inputs = fitted.standardised(x).tolist()
        pending.fitted = fitted.means(x[None])[:, 0].tolist()
        if every is not None:
            shifts = np.append(0, every[1:] - outputs[0, 0])
            pending.shares = [from_worths(each).values.tolist() for each in (shifts, shifts**2)]
        return pending

    def _learn(self, fitted: Fitted, horizon: Horizon, pending: Pending, target: float) -> None:
        if pending.fitted:
            rows = fitted.lessons(np.array([pending.inputs]), target - np.c_[pending.fitted])
            horizon.grams = [
                online.learn(gram, row[0], self.settings.forgetting)
                for gram, row in zip(horizon.grams, rows, strict=True)
            ]

    def _recalibrate(
        self, fitted: Fitted, horizon: Horizon, pending: Pending, target: float
    ) -> None:
        # Forecasts that are made before any of them is scored tend to miss together.
        overlap = max(fitted.forecaster.reader.inputs.ahead, 1)
        aims = [(2, pending.covers(target), self.settings.coverage, _INTERVAL_RATE)]
        if len(levels := self.models.quantiles) > 1:
            for side, (_, low, *_, high) in enumerate(pending.outputs):
                aims.append((side, low <= target <= high, levels[-1] - levels[0], _QUANTILE_RATE))
        for side, held, coverage, rate in aims:
            horizon.stretches[side] = online.recalibrated(
                horizon.stretches[side],
                missed=not held,
                coverage=coverage,
                rate=rate / overlap**0.5,
            )

    def _slopes(self) -> dict[str, float]:
        """Across a usual range of each input, with the others at their means."""
        fitted, names = self.models.horizons[0], self._own.names
        inputs, labels = fitted.forecaster.reader.inputs, list[str | None]()
        labels += [f"{names[0]} lag {lag}" for lag in inputs.target_lags]
        for feature in inputs.features:
            if feature.categories is None:
                labels += [f"{names[feature.column]} lag {lag}" for lag in feature.lags]
            else:
                labels += [None] * len(feature.lags) * len(feature.categories)
        if inputs.baseline is not None:
            labels.append(f"{names[inputs.baseline]} lag 0")
        usual = fitted.centre.copy()
        for place, (key, supply) in enumerate(fitted.forecaster.reader.supplies.items()):
            if key in self.progress.contracts:
                sold = self.setup.listings[key]
                columns = sold.description.names
                reads = ["lag"] * (len(supply.lags) - supply.means) + ["mean to lag"] * supply.means
                lags = zip(reads, supply.lags, strict=True)
                labels += [f"{sold.name}.{c} {read} {lag}" for read, lag in lags for c in columns]
            else:
                labels += [None] * len(supply.lags) * supply.columns
                usual[fitted.owners == place] = np.nan
        slopes = CorrectedModel(
            fitted, self.progress.horizons[0].grams, usual, fitted.owners
        ).slopes()
        return {label: slope for label, slope in zip(labels, slopes.tolist(), strict=True) if label}


class CorrectedModel:
    """One horizon's model and its correction at one tick, for any coalition of the sellers.

    `x` is one believed row, and `seats` holds each input's player, or -1 if it has none.
    """

    def __init__(self, fitted: Fitted, grams: Sequence[Floats], x: Floats, seats: Indices) -> None:
        self._fitted, self._x, self._seats = fitted, x, seats
        self._target = fitted.named + 1
        self._systems = [online.penalised(gram, self._target) for gram in grams]
        # Laid out as the market's Gram matrix is, with no target.
        row, named = fitted.standardised(x), fitted.named
        self._row = np.concatenate([[1], row[:named], [np.nan], row[named:]])
        self._row_seats = np.append([-1, -1], seats[fitted.corrected])
        self._limits = fitted.forecaster.alone.floor, fitted.forecaster.alone.ceiling

    def outputs(self, members: Members) -> Floats:
        """[coalition, output]: the point forecast, then each fitted quantile."""
        forecaster = self._fitted.forecaster
        there = np.hstack([members, np.ones((len(members), 1), np.bool_)])
        alone = forecaster.alone.predict(self._x[None, self._fitted.owners < 0])
        rows = np.where(there[:, self._seats], self._x, np.nan)
        found = forecaster.improved(rows, alone.repeat(len(rows), axis=0))[0]
        seen = there[:, self._row_seats] & ~np.isnan(self._row)
        shifts = [self._row[used] @ self._weights(used) for used in map(np.flatnonzero, seen)]
        return self._bounded(found, found + np.array(shifts)[:, None])

    def stretched(self, outputs: Floats, by: Floats) -> Floats:
        """With each coalition's quantiles so many times as far from its point forecast."""
        return self._bounded(outputs, outputs[:, :1] + by[:, None] * (outputs - outputs[:, :1]))

    def every_point(self, players: int) -> Floats | None:
        """As `every_forecast` gives them, if the model is linear and they are few enough."""
        model = self._fitted.forecaster.market
        if not model or not model.ridge or model.forest or model.estimator:
            return None
        ridge, x = model.ridge, model.bounded(self._x)
        penalty = np.append(np.nan_to_num(ridge.penalty, posinf=0), 0)
        known = np.where(
            np.isfinite(ridge.penalty), (x - ridge.centre[:-1]) / ridge.scale[:-1], np.nan
        )
        system = ridge.moments + np.diag(penalty)
        plain = _every_forecast(system, known, self._seats, len(x), players)
        mended = _every_forecast(
            self._systems[1], self._row, self._row_seats, self._target, players
        )
        if plain is None or mended is None:
            return None
        fit = ridge.centre[-1] + ridge.scale[-1] * plain
        fit += 0 if model.anchor is None else x[model.anchor]
        fit = fit.clip(*self._limits)
        return self._bounded(fit, fit + self._fitted.unit * mended)

    def slopes(self) -> Floats:
        """Of the forecast, over one standard deviation either way of each corrected input."""
        fitted, used = self._fitted, np.flatnonzero(~np.isnan(self._row))
        moves = np.diag(fitted.scale)[fitted.corrected]
        rise = fitted.means(self._x + moves)[1] - fitted.means(self._x - moves)[1]
        weights = np.zeros(len(self._row))
        weights[used] = self._weights(used)
        slopes = rise / 2 + np.delete(weights, [0, self._target])
        return np.asarray(slopes / fitted.scale[fitted.corrected])

    def _weights(self, used: Indices) -> Floats:
        """Those of the correction that reads these inputs, in the target's unit."""
        system = self._systems[bool(used[-1] > self._target)]
        return self._fitted.unit * online.fit(system, self._target, used)[0]

    def _bounded(self, before: Floats, after: Floats) -> Floats:
        """What was at the target's bounds stays there, so quantiles keep their order."""
        low, high = self._limits
        return np.where((before <= low) | (before >= high), before, after.clip(low, high))


def _every_forecast(
    system: Floats, row: Floats, seats: Indices, target: int, players: int
) -> Floats | None:
    used = np.flatnonzero(~np.isnan(row))
    used = used[seats[used].argsort(kind="stable")]
    order, widths = np.append(used, target), np.bincount(seats[used] + 1, minlength=players + 1)
    return every_forecast(system[order[:, None], order], row[used], widths[1:].tolist())
