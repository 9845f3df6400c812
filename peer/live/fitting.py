"""The adaptive market's models: a purchase's, fitted now and then, and a correction at every tick.

The correction is a recursive regression of a model's errors on its inputs. It follows drift, and
learns a seller of which little was held when the model was fitted.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from peer import ladder
from peer.base.archive import archived
from peer.base.errors import InputError
from peer.base.types import Floats
from peer.base.zones import DAY
from peer.data.series import Series
from peer.home.settings import LearnerSettings, LiveSettings
from peer.kinds.columns import online
from peer.kinds.columns.align import Signal
from peer.kinds.columns.forecaster import Forecaster
from peer.kinds.columns.inputs import Inputs
from peer.kinds.columns.model import Bought
from peer.kinds.columns.problem import Problem, read_own, signal_of
from peer.kinds.columns.task import ColumnTask
from peer.kinds.columns.training import ColumnTraining
from peer.live.state import LiveListing, OwnSeries, Progress, Recent
from peer.live.store import Store
from peer.models.linear import Indices, Ridge, centre_and_scale
from peer.models.objectives import Objective

# A change to one of these gives the learner's rows another meaning.
COLUMN_KEYS = ("data", "target", "features", "baseline")
_LATER_KEYS = ("gate", "bounds")  # a stored task that has none of these is still the same task
_MODEL_KEYS = ("own_lags", "lags", "horizons", "known_ahead", "model", "metric", "quantiles")
_MOST_ROWS = 2**15
_MOST_REPLAYED = 2_000
# Models are fitted again once a series has grown by this share, and by so many rows.
_GROWTH, _FEWEST_NEW_ROWS = 0.1, 50
# No bought input is taken to be better explained than this, of its variance.
_LEAST_NOISE = 0.05
_STAND_IN_PENALTY = 1e-4
_WIDER = 1.5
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


def task_of(settings: LearnerSettings) -> dict[str, Any]:
    task = settings.model_dump(mode="json", include={*COLUMN_KEYS, *_MODEL_KEYS})
    task |= settings.model_dump(mode="json", include={*_LATER_KEYS}, exclude_none=True)
    return task | {"lags": settings.lags or [min(settings.own_lags, default=0)]}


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


@dataclass(frozen=True)
class Refit:
    models: Models
    grams: list[list[Floats]]  # for each horizon

    def apply(self, progress: Progress) -> None:
        for horizon, found in zip(progress.horizons, self.grams, strict=True):
            horizon.grams = found
            for pending in horizon.pending:
                pending.inputs, pending.fitted = [], []


class Fitter:
    """The task, with its own models, is kept until the learner's series has grown."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._kept: tuple[LearnerSettings, int, ColumnTask] | None = None

    def history(self, settings: LearnerSettings, own: OwnSeries | None) -> Series:
        """The learner's file, and the rows that came after its last target."""
        settings = settings.model_copy(update={"repeats": settings.repeats or "update"})
        if own is None:
            return read_own(settings)
        series = read_own(settings, own.categories, own.step, own.spacing)
        known = series.times[own.known(series.values)]
        last = int(known[-1] if len(known) else series.times[0] - 1)
        rows = Recent(series.times, series.values).updated(
            *self._store.own_rows(last, len(own.names))
        )
        return replace(series, times=rows.times, values=rows.values)

    def task(self, settings: LearnerSettings, live: LiveSettings, series: Series) -> ColumnTask:
        if settings.gate and series.step == DAY:
            raise InputError(
                "the live market forecasts at a row's own time, so a daily series has no tick at "
                "its `gate`; buy a model, and name it as `purchase` under [live]"
            )
        settings = with_interval(settings, live)
        rows = rows_of(signal_of(series), {})[OWN]
        if not self._kept or self._kept[0] != settings or has_grown(self._kept[1], rows):
            self._kept = settings, rows, ColumnTask(settings, series)
        return self._kept[2]

    def fit(
        self,
        settings: LearnerSettings,
        live: LiveSettings,
        series: Series,
        bought: Mapping[str, Bought],
        listings: Mapping[str, LiveListing],
    ) -> Refit:
        problem = self.task(settings, live, series).problem
        found = fit(problem, settings, live, bought, listings)
        first = self._store.ticks("", -(2**63))[:1]
        own, began = signal_of(series), first[0].time if first else int(series.times[-1])
        return Refit(found, [grams(h, own, bought, began, live.forgetting) for h in found.horizons])
