"""The adaptive market's models: a purchase's, fitted now and then, and a correction at every tick.

The correction is a recursive regression of a model's errors on its inputs. It follows drift, and
learns a seller of which little was held when the model was fitted.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from peer import ladder
from peer.base import clock
from peer.base.archive import archived
from peer.base.types import Floats, Times
from peer.home.settings import LearnerSettings, LiveSettings
from peer.kinds.columns import online
from peer.kinds.columns.align import Signal
from peer.kinds.columns.forecaster import Forecaster
from peer.kinds.columns.held import Bought
from peer.kinds.columns.inputs import Inputs
from peer.kinds.columns.problem import Problem
from peer.kinds.columns.training import ColumnTraining
from peer.learner.results import TracePoint
from peer.live.forecasting import LiveForecaster, Realised
from peer.live.state import LiveListing, Progress, Recent, Setup, Tally
from peer.models.linear import Indices, Ridge, centre_and_scale, patterns
from peer.models.objectives import Objective
from peer.v1 import live_pb2 as pb

_MOST_ROWS = 2**15
_MOST_REPLAYED = 2_000
# Models are fitted again once a series has grown by this share, and by so many rows.
_GROWTH, _FEWEST_NEW_ROWS = 0.1, 50
# No bought input is taken to be better explained than this, of its variance.
_LEAST_NOISE = 0.05
_STAND_IN_PENALTY = 1e-4
_WIDER = 1.5
# How fast widths follow the misses. A task's quantiles are scored, so they must not jitter.
_INTERVAL_RATE, _QUANTILE_RATE = 0.05, 0.02
OWN = ""  # among the keys of listings, the learner's own series


@archived("Fitted")
@dataclass(frozen=True)
class Fitted:
    """One horizon's models, and the units in which its corrections read their inputs."""

    forecaster: Forecaster
    centre: Floats
    scale: Floats
    unit: float  # of the target
    stand_in: Ridge | None  # forecasts in place of a baseline that is missing

    @cached_property
    def owners(self) -> Indices:
        return self.forecaster.reader.owners(len(self.centre))

    @cached_property
    def named(self) -> int:
        """How many own inputs there are before the calendar's."""
        inputs = self.forecaster.reader.inputs
        return int(inputs.feature_places.stop) + (inputs.baseline is not None)

    @cached_property
    def corrected(self) -> Indices:
        """The inputs that a correction reads: all but the calendar's."""
        return np.flatnonzero((np.arange(len(self.owners)) < self.named) | (self.owners >= 0))

    def believed(self, x: Floats) -> Floats:
        x = self.forecaster.believed(x)
        if self.stand_in and (gaps := np.isnan(x[:, self.named - 1])).any():
            x[gaps, self.named - 1] = self.stand_in.predict(x[gaps][:, self.owners < 0])
        return x

    def standardised(self, x: Floats) -> Floats:
        return ((x - self.centre) / self.scale)[..., self.corrected]

    def means(self, x: Floats) -> Floats:
        """The own and the market's expected targets [2, row], whose errors are corrected."""
        alone = self.forecaster.alone.point(x[:, self.owners < 0])
        helped, market = ~np.isnan(x[:, self.owners >= 0]).all(axis=1), alone.copy()
        if self.forecaster.market and helped.any():
            market[helped] = self.forecaster.market.point(x[helped])
        return np.clip([alone, market], self.forecaster.alone.floor, self.forecaster.alone.ceiling)

    def corrections(self, grams: Sequence[Floats], x: Floats) -> Floats:
        """What to add to each row's forecast, by the inputs that it has."""
        target, found = self.named + 1, np.empty(len(x))
        alone, market = (online.penalised(gram, target) for gram in grams)
        # Laid out as the market's Gram matrix is, with no target.
        rows = np.insert(self.standardised(x), [0, self.named], [1, np.nan], axis=1)
        for some, is_there in patterns(~np.isnan(rows)):
            used = np.flatnonzero(is_there)
            weights = online.fit(market if used[-1] > target else alone, target, used)[0]
            found[some] = rows[some][:, used] @ weights
        return self.unit * found

    def moved(self, before: Floats, after: Floats) -> Floats:
        """What was at the target's bounds stays there, so quantiles keep their order."""
        low, high = self.forecaster.alone.floor, self.forecaster.alone.ceiling
        return np.where((before <= low) | (before >= high), before, after.clip(low, high))

    def lessons(self, inputs: Floats, errors: Floats) -> tuple[Floats, Floats]:
        """The rows that the two corrections learn, from standardised inputs and errors [2, row]."""
        own = np.column_stack([np.ones(len(inputs)), inputs[:, : self.named]])
        alone, market = errors / self.unit
        return np.column_stack([own, alone]), np.column_stack(
            [own, market, inputs[:, self.named :]]
        )


@archived("Models")
@dataclass(frozen=True)
class Models:
    horizons: tuple[Fitted, ...]
    quantiles: tuple[float, ...]  # the task's
    interval: tuple[float, float]  # the levels of its ends
    rows: Mapping[str, int]  # how many each series had

    def are_stale(self, rows: Mapping[str, int], listings: Mapping[str, LiveListing]) -> bool:
        """Whether a series has grown, or a column varies far more, as a flag does once set."""
        first = self.horizons[0]
        for place, key in enumerate(first.forecaster.reader.supplies):
            if key in listings:
                deviation = listings[key].book(ladder.LADDER[0]).deviation
                if (
                    deviation > _WIDER * first.scale[first.owners == place][: len(deviation)]
                ).any():
                    return True
        return any(key not in self.rows or has_grown(self.rows[key], n) for key, n in rows.items())


def has_grown(before: int, now: int) -> bool:
    return now - before > max(_GROWTH * before, _FEWEST_NEW_ROWS)


def objective_of(settings: LearnerSettings) -> Objective:
    return Objective.of(settings.metric, quantiles=tuple(settings.quantiles))


def with_interval(settings: LearnerSettings, live: LiveSettings) -> LearnerSettings:
    """The task, with the interval's ends among its quantiles."""
    objective = objective_of(settings)
    quantiles = [*settings.quantiles, *_ends(live)]  # in the order that any `baseline` has
    return settings.model_copy(update={"metric": objective.metric, "quantiles": quantiles})


def read_ahead(inputs: Inputs) -> list[int]:
    """The learner's columns that a forecast reads for times after its tick."""
    columns = [
        each.column
        for each in inputs.features
        if min(each.lags) < inputs.ahead and not each.at_gate
    ]
    return columns + ([inputs.baseline, *inputs.band] if inputs.baseline and inputs.ahead else [])


def rows_of(own: Signal, bought: Mapping[str, Bought]) -> dict[str, int]:
    known = int(np.count_nonzero(~np.isnan(own.values[:, 0])))
    return {OWN: known} | {key: len(each.signal.times) for key, each in bought.items()}


def fit(
    problem: Problem,
    settings: LearnerSettings,
    live: LiveSettings,
    bought: Mapping[str, Bought],
    listings: Mapping[str, LiveListing],
) -> Models:
    """`problem` is that of the settings `with_interval`."""
    times = np.r_[problem.training, problem.held_out][-_MOST_ROWS:]
    signals = {key: each.signal for key, each in bought.items()}
    horizons = []
    for forecaster in ColumnTraining(problem, bought).shipped:
        inputs = forecaster.reader.inputs
        usable = problem.usable(inputs, times)
        x, y = (
            forecaster.reader.read(problem.own, signals, usable),
            inputs.actual(problem.own, usable),
        )
        owners, stand_in = forecaster.reader.owners(x.shape[1]), None
        if inputs.baseline is not None:
            penalty = np.full(np.count_nonzero(owners < 0), _STAND_IN_PENALTY)
            stand_in = Ridge.fit(x[:, owners < 0], y, penalty)
        unit = float(centre_and_scale(y[:, None])[1][0])
        # A listing's levels tell its units even if none of its rows is known.
        units = [np.array(centre_and_scale(x[:, owners < 0]))]
        for key, supply in forecaster.reader.supplies.items():
            book = listings[key].book(ladder.LADDER[0])
            units.append(np.tile([book.mean, book.deviation], len(supply.lags)))
        centre, scale = np.hstack(units)
        horizons.append(Fitted(forecaster, centre, scale, unit, stand_in))
    quantiles = objective_of(settings).quantiles
    return Models(tuple(horizons), quantiles, _ends(live), rows_of(problem.own, bought))


def grams(
    fitted: Fitted, own: Signal, bought: Mapping[str, Bought], began: int, forgetting: float
) -> list[Floats]:
    """The corrections' moments. The history counts alike, and rows after `began` count as ticks."""
    reader = fitted.forecaster.reader
    times = own.times[~np.isnan(own.values[:, reader.inputs.target])][-_MOST_ROWS:]
    times = times[reader.inputs.allows(own, times)]
    x = fitted.believed(reader.read(own, {key: b.signal for key, b in bought.items()}, times))
    ticks = min(int(np.count_nonzero(times > began)), _MOST_REPLAYED)
    weight, found = len(times) / max(1, len(times) * (1 - forgetting)), []
    errors = reader.inputs.actual(own, times) - fitted.means(x)
    for rows in fitted.lessons(fitted.standardised(x), errors):
        known, sold = np.hsplit(rows, [fitted.named + 2])
        noise = np.full(sold.shape[1], _LEAST_NOISE)
        gram = weight * online.estimate(online.tamed(np.nan_to_num(known)), sold, noise)
        for row in rows[len(rows) - ticks :]:
            gram = online.learn(gram, row, forgetting)
        found.append(gram)
    return found


def _ends(live: LiveSettings) -> tuple[float, float]:
    return round((1 - live.coverage) / 2, 9), round((1 + live.coverage) / 2, 9)


class AdaptiveForecaster(LiveForecaster):
    """It forecasts from what has arrived, and learns from each outcome. It has no clock."""

    most_coalitions = 16

    def __init__(
        self, setup: Setup, progress: Progress, models: Models, settings: LiveSettings
    ) -> None:
        horizons = [fitted.forecaster for fitted in models.horizons]
        metric = Objective(setup.own.metric, quantiles=models.quantiles)
        super().__init__(setup, progress, horizons, metric)
        self.models, self.settings = models, settings
        self.reads_ahead = any(map(read_ahead, self.plan))
        self._memory = 2 + max(
            each.reader.memory(setup.own.step) - each.reader.inputs.ahead for each in horizons
        )
        levels = horizons[0].alone.objective.quantiles
        self._scored = [0, *(1 + levels.index(level) for level in models.quantiles)]
        self._ends = [1 + levels.index(level) for level in models.interval]

    def oldest(self, sold: LiveListing | None = None) -> int:
        """No forecast from now on reads an earlier row of a listing, or else of the learner's."""
        moment = self._own.shift(self.progress.time, -self._memory)
        return moment - (sold.description.step + max(sold.description.delay, 0) if sold else 0)

    def observe(self, times: Times, values: Floats) -> None:
        """Take in the learner's own rows, and learn from any forecast that they settle."""
        self.progress.own = self.progress.own.updated(times, values)
        outcomes = self._take_outcomes()
        for outcome in outcomes:
            self._learn(outcome)
            if outcome.forecast.is_timely:
                self._recalibrate(outcome)
        self._score(outcomes)

    def receive(self, key: str, times: Times, values: Floats) -> None:
        if len(times):
            had = self.progress.bought.get(key) or Recent.none(values.shape[1])
            self.progress.bought[key] = had.updated(times, values)

    def forecast(self, time: int, *, is_timely: bool = True) -> list[pb.Forecast]:
        """Open the tick at this time."""
        progress, bought, made = self.progress, {}, []
        before, progress.time = progress.time, time
        progress.own = progress.own.since(self.oldest())
        for key, recent in progress.bought.items():
            sold = self.setup.listings[key]
            progress.bought[key] = recent.since(self.oldest(sold))
            bought[key] = sold.signal(progress.bought[key])
        own, keys = self._own.signal(progress.own), {key: key for key in bought}
        for place, fitted in enumerate(self.models.horizons):
            if len(times := self._issued(self.plan[place], before, time)):
                x = fitted.believed(fitted.forecaster.reader.read(own, bought, times))
                lessons = zip(fitted.standardised(x), fitted.means(x).T, strict=True)
                recorded = self._record(place, keys, times, x)
                for pending, (inputs, means) in zip(recorded, lessons, strict=True):
                    pending.inputs, pending.fitted = inputs.tolist(), means.tolist()
                    pending.is_timely = is_timely
                    made.append(self._told(pending))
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

    def _predict(self, horizon: int, x: Floats) -> Floats:
        fitted, learnt = self.models.horizons[horizon], self.progress.horizons[horizon]
        plain = fitted.forecaster.predict(x).market
        outputs = fitted.moved(plain, plain + fitted.corrections(learnt.grams, x)[:, None])
        point = outputs[:, :1]
        is_alone = np.isnan(x[:, fitted.owners >= 0]).all(axis=1, keepdims=True)

        def stretched(places: list[int], by: Floats | float) -> Floats:
            return fitted.moved(outputs[:, places], point + by * (outputs[:, places] - point))

        alone, market, interval = learnt.stretches
        scored = stretched(self._scored, np.where(is_alone, alone, market))
        return np.hstack([scored, np.sort(stretched(self._ends, interval))])

    def _learn(self, outcome: Realised) -> None:
        place, pending, target = outcome
        if pending.fitted:
            fitted, horizon = self.models.horizons[place], self.progress.horizons[place]
            rows = fitted.lessons(np.array([pending.inputs]), target - np.c_[pending.fitted])
            horizon.grams = [
                online.learn(gram, row[0], self.settings.forgetting)
                for gram, row in zip(horizon.grams, rows, strict=True)
            ]

    def _recalibrate(self, outcome: Realised) -> None:
        place, pending, target = outcome
        # Forecasts that are made before any of them is scored tend to miss together.
        overlap, stretches = max(self.aheads[place], 1), self.progress.horizons[place].stretches
        aims = [(2, pending.covers(target), self.settings.coverage, _INTERVAL_RATE)]
        if len(levels := self.models.quantiles) > 1:
            for side, (_, low, *_, high) in enumerate(pending.outputs):
                aims.append((side, low <= target <= high, levels[-1] - levels[0], _QUANTILE_RATE))
        for side, held, coverage, rate in aims:
            stretches[side] = online.recalibrated(
                stretches[side], missed=not held, coverage=coverage, rate=rate / overlap**0.5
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
        moves, grams = np.diag(fitted.scale)[fitted.corrected], self.progress.horizons[0].grams
        above, below = (
            fitted.means(x)[1] + fitted.corrections(grams, x)
            for x in (usual + moves, usual - moves)
        )
        slopes = (above - below) / 2 / fitted.scale[fitted.corrected]
        return {label: slope for label, slope in zip(labels, slopes.tolist(), strict=True) if label}
