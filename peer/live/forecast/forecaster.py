"""One tick's arithmetic: forecast from what has arrived, and learn once the target is known.

It has no clock, thread or file. Inputs are read, and forecasts made, as a purchase's are.
"""

from itertools import groupby

import numpy as np

from peer.base import clock
from peer.base.types import Floats, Times
from peer.game.shapley.coalitions import from_worths
from peer.home.settings import LiveSettings
from peer.kinds.columns import online
from peer.kinds.columns.align import Signal
from peer.learner.results import TracePoint
from peer.live.forecast import coalitions
from peer.live.forecast.models import Fitted, Models, read_ahead
from peer.live.forecast.outlook import Outlook
from peer.live.forecast.state import Horizon, Now, Pending, Recent, Setup
from peer.live.forecast.tally import Tally
from peer.models.objectives import Objective
from peer.v1 import live_pb2 as pb

# How many steps a forecast waits for its target.
PATIENCE = 168
# How fast widths follow the misses. A task's quantiles are scored, so they must not jitter.
_INTERVAL_RATE, _QUANTILE_RATE = 0.05, 0.02


class LiveForecaster:
    def __init__(self, setup: Setup, now: Now, models: Models, settings: LiveSettings) -> None:
        self.setup, self.now, self.models, self.settings = setup, now, models, settings
        self._own = setup.own
        self._objective = Objective(setup.own.metric, quantiles=models.quantiles)
        self._rng = np.random.default_rng()
        plan = [fitted.forecaster.reader.inputs for fitted in models.horizons]
        self.aheads = [inputs.ahead for inputs in plan]
        self.reads_ahead = any(map(read_ahead, plan))
        self._memory = 2 + max(map(_steps_back, models.horizons))
        levels = models.horizons[0].forecaster.alone.objective.quantiles
        self._scored = [0, *(1 + levels.index(level) for level in models.quantiles)]
        self._ends = [0, *(1 + levels.index(level) for level in models.interval)]

    @property
    def oldest(self) -> int:
        """No forecast from now on reads an earlier moment."""
        return self._own.shift(self.now.time, -self._memory)

    def observe(self, times: Times, values: Floats) -> None:
        """Take in the learner's own rows, and learn from any forecast that they settle."""
        self.now.own = self.now.own.updated(times, values)
        known = ~np.isnan(values[:, 0])
        for time, target in zip(times[known].tolist(), values[known, 0].tolist(), strict=True):
            for fitted, horizon in zip(self.models.horizons, self.now.horizons, strict=True):
                for pending in [p for p in horizon.pending if self._is_at(p.time, time)]:
                    horizon.pending = [p for p in horizon.pending if p is not pending]
                    if pending.is_timely:
                        self._score(fitted, horizon, pending, target)
                    self._learn(fitted, horizon, pending, target)

    def receive(self, key: str, times: Times, values: Floats) -> None:
        if len(times):
            had = self.now.bought.get(key) or Recent.none(values.shape[1])
            self.now.bought[key] = had.updated(times, values)

    def forecast(self, time: int, *, is_timely: bool = True) -> list[pb.Forecast]:
        """Open the tick at this time."""
        now, own = self.now, self._own
        now.time = time
        oldest, forgotten = self.oldest, own.shift(time, -PATIENCE)
        now.own = now.own.since(oldest)
        signal, bought = Signal(now.own.times, now.own.values, own.step, 0, own.spacing), {}
        for key, recent in now.bought.items():
            sold = self.setup.listings[key]
            now.bought[key] = recent.since(oldest - sold.description.step)
            bought[key] = sold.signal(now.bought[key])
        made = []
        for fitted, horizon, ahead in zip(
            self.models.horizons, now.horizons, self.aheads, strict=True
        ):
            at = own.shift(time, ahead)
            x = fitted.believed(fitted.forecaster.reader.read(signal, bought, np.array([at])))
            pending = self._pending(fitted, horizon, at, x[0])
            pending.is_timely = is_timely
            horizon.pending = [*(p for p in horizon.pending if p.time >= forgotten), pending]
            made.append(self._told(pending))
        return made

    def mark_trace(self) -> None:
        """Note the losses since the last mark, and the nearest horizon's slopes."""
        now = self.now
        if now.traced.scored:
            loss = now.traced.loss(self._own.metric)
            time, slopes = clock.iso(now.time), self._slopes()
            now.trace.append(
                TracePoint(time=time, alone=loss.alone, market=loss.market, coefficients=slopes)
            )
            now.traced = Tally()

    def _is_at(self, one: int, other: int) -> bool:
        return 2 * abs(one - other) < self._own.step

    def _pending(self, fitted: Fitted, horizon: Horizon, time: int, x: Floats) -> Pending:
        keys, listings = list(fitted.forecaster.reader.supplies), self.setup.listings
        read = [keys[at] for at in np.unique(fitted.owners[~np.isnan(x)]).tolist() if at >= 0]
        players = [list(own) for _, own in groupby(sorted(read), lambda key: listings[key].seller)]
        seat = {key: at for at, player in enumerate(players) for key in player}
        seats = np.array([*(seat.get(key, -1) for key in keys), -1])[fitted.owners]
        outlook = Outlook(fitted, horizon.grams, x, seats)

        members, weights = coalitions.to_try(len(players), self._rng)
        is_sampled = self._objective.is_quadratic and len(members) < 2 ** len(players)
        every = outlook.every_point(len(players)) if is_sampled else None
        # Where every coalition's forecast follows by elimination, the models run on only two.
        members = members if every is None else members[[0, -1]]
        outputs = outlook.outputs(members)
        widths = np.array(horizon.stretches)
        ends = outlook.stretched(outputs[-1:, self._ends], widths[2:])[0]
        outputs = outlook.stretched(outputs[:, self._scored], widths[members.any(axis=1) * 1])
        pending = Pending(
            time=time,
            outputs=outputs[[0, -1]].tolist(),
            interval=[float(ends.min()), float(ends.max())],
            players=players,
            shares=weights.tolist(),
            inputs=fitted.standardised(x).tolist(),
            fitted=fitted.means(x[None])[:, 0].tolist(),
        )
        if not self._objective.is_quadratic:
            pending.outcomes = outputs.tolist()
            return pending
        shifts = np.append(0, (outputs[:, 0] if every is None else every)[1:] - outputs[0, 0])
        pending.shares = [
            (worths @ weights if every is None else from_worths(worths).values).tolist()
            for worths in (shifts, shifts**2)
        ]
        return pending

    def _told(self, pending: Pending) -> pb.Forecast:
        (alone, *_), (value, *quantiles) = pending.outputs
        return pb.Forecast(
            time=pending.time,
            value=value,
            low=pending.interval[0],
            high=pending.interval[1],
            alone=alone,
            sellers=[self.setup.listings[key].name for keys in pending.players for key in keys],
            quantiles=[
                pb.Quantile(level=level, value=found)
                for level, found in zip(self.models.quantiles, quantiles, strict=True)
            ],
        )

    def _learn(self, fitted: Fitted, horizon: Horizon, pending: Pending, target: float) -> None:
        if pending.fitted:
            rows = fitted.lessons(np.array([pending.inputs]), target - np.c_[pending.fitted])
            horizon.grams = [
                online.learn(gram, row[0], self.settings.forgetting)
                for gram, row in zip(horizon.grams, rows, strict=True)
            ]

    def _score(self, fitted: Fitted, horizon: Horizon, pending: Pending, target: float) -> None:
        objective, y = self._objective, np.array([target])
        alone, market = (objective.scores(y, np.array([each])) for each in pending.outputs)
        scores = {key: [alone[key], market[key]] for key in alone}
        covered = pending.interval[0] <= target <= pending.interval[1]
        for tally in (self.now.tally, self.now.traced):
            tally.add(objective.metric, scores, covered=covered)

        # Forecasts that are made before any of them is scored tend to miss together.
        overlap = max(fitted.forecaster.reader.inputs.ahead, 1)
        aims = [(2, covered, self.settings.coverage, _INTERVAL_RATE)]
        for side, held in enumerate(scores.get("coverage", ())):
            band = objective.quantiles[-1] - objective.quantiles[0]
            aims.append((side, bool(held), band, _QUANTILE_RATE))
        for side, held, coverage, rate in aims:
            horizon.stretches[side] = online.recalibrated(
                horizon.stretches[side],
                missed=not held,
                coverage=coverage,
                rate=rate / overlap**0.5,
            )

        removed = coalitions.removed(pending, objective, target).tolist()
        for keys, value in zip(pending.players, removed, strict=True):
            for tab in filter(None, map(self.now.contracts.get, keys)):
                tab.shapley += value / len(keys)
                tab.shapley_variance += (value / len(keys)) ** 2 * overlap * len(self.aheads)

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
            if key in self.now.contracts:
                sold = self.setup.listings[key]
                columns = sold.description.names
                reads = ["lag"] * (len(supply.lags) - supply.means) + ["mean to lag"] * supply.means
                lags = zip(reads, supply.lags, strict=True)
                labels += [f"{sold.name}.{c} {read} {lag}" for read, lag in lags for c in columns]
            else:
                labels += [None] * len(supply.lags) * supply.columns
                usual[fitted.owners == place] = np.nan
        slopes = Outlook(fitted, self.now.horizons[0].grams, usual, fitted.owners).slopes()
        return {label: slope for label, slope in zip(labels, slopes.tolist(), strict=True) if label}


def _steps_back(fitted: Fitted) -> int:
    """From a tick to the oldest moment that it reads."""
    reader = fitted.forecaster.reader
    lags = (lag for supply in reader.supplies.values() for lag in supply.lags)
    return max([reader.inputs.reach, *lags]) - reader.inputs.ahead
