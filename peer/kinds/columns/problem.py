"""A learner's forecasting problem: its file, what each horizon reads, and which rows only score."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from threading import Lock
from typing import Any

import numpy as np
import pyarrow as pa

from peer.base import progress
from peer.base.errors import InputError
from peer.base.types import Times, union
from peer.data.series import Series, read_series
from peer.data.source import Column
from peer.home.settings import LearnerSettings
from peer.kinds.columns.align import Signal
from peer.kinds.columns.fitting import OwnModel
from peer.kinds.columns.inputs import Feature, Inputs, cycles_of, seasons_of
from peer.models.objectives import Objective

log = logging.getLogger("peer")

_FEWEST_TRAINING_ROWS = 20
_MOST_CATEGORIES = 32
_BRIDGED_STEPS = 3
# A longer or wider table is thinned to fit in memory.
_MOST_ROWS, _MOST_CELLS = 2**19, 2**25
_MOST_ROWS_FOR_TREES = 100_000  # they learn from no more, and read many inputs for each


def read_own(
    settings: LearnerSettings,
    categories: Mapping[str, tuple[str, ...]] | None = None,
    step: int = 0,
    spacing: str = "",
) -> Series:
    """The targets, the features and any existing forecasts. The rest is from an earlier reading."""
    if not settings.targets:
        raise InputError("name the `target` column to predict")
    return read_series(
        settings,
        own_columns(settings),
        text=settings.features,
        categories=categories,
        step=step,
        spacing=spacing,
    )


def own_columns(settings: LearnerSettings) -> list[Column]:
    return [*settings.targets, *settings.features, *dict.fromkeys(settings.baselines)]


def signal_of(series: Series) -> Signal:
    return Signal(series.times, series.values, series.step, 0, series.spacing)


class Problem:
    def __init__(self, settings: LearnerSettings, series: Series | None = None) -> None:
        """The learner's file is read, unless its `series` is given."""
        self.settings, self.series = settings, series or read_own(settings)
        pa.default_memory_pool().release_unused()  # or it keeps twice the size of what was read
        self.own = own = signal_of(self.series)
        self.objective = Objective.of(settings.metric, quantiles=tuple(settings.quantiles))
        plan = self._plan()
        if (longest := plan[-1].reach) * own.step > int(own.times[-1] - own.times[0]):
            raise InputError(
                f"a lag of {longest:,} steps is longer than {settings.data}; "
                "lower `own_lags`, `lags` or `horizons`"
            )
        # All horizons of a target are trained and scored on the same rows.
        self._usable: dict[int, Times] = {}
        for inputs in plan:
            known = own.times[~np.isnan(own.values[:, inputs.target])]
            times = self._usable.get(inputs.target, known)
            self._usable[inputs.target] = times[inputs.allows(own, times)] if len(times) else times
        self.training, self.held_out = self._split(self._thinned(union(*self._usable.values())))
        for inputs in plan:
            self._check_rows(inputs)
        seasons = seasons_of(self.training, own.step) if plan[0].finds else ()
        self.plan = [self._with_seasons(inputs, seasons) for inputs in plan]
        self._fitting = Lock()

    @property
    def alone(self) -> list[OwnModel]:
        """One for each of the `plan`: by horizon, then by target. They are fitted when needed."""
        with self._fitting:
            return self._alone

    @cached_property
    def _alone(self) -> list[OwnModel]:
        family, bounds, models = self.settings.model, self.settings.bounds, []
        with progress.bar("Fitting your own model", len(self.plan)) as advance:
            for inputs in self.plan:
                times = self.usable(inputs, self.training)
                models.append(OwnModel.fit(family, self.objective, inputs, self.own, times, bounds))
                advance(1)
        return models

    def usable(self, inputs: Inputs, times: Times) -> Times:
        """Those of the times that have this target, and its inputs."""
        known = self._usable[inputs.target]  # they rise, and np.isin would hash millions
        return times[known.searchsorted(times) < known.searchsorted(times, "right")]

    def _plan(self) -> list[Inputs]:
        settings = self.settings
        count, names = len(settings.targets), self.series.names
        first = count + len(settings.features)
        if len({name.casefold() for name in names[:count]}) < count:
            raise InputError("`target` names one column twice; remove one")
        horizons: list[int | None] = [*settings.horizons] or [None]
        known = {self._place(column) for column in settings.known_ahead}
        own_lags, lags = tuple(settings.own_lags), tuple(sorted(set(settings.lags)))
        finds = settings.model != "linear"  # which is the plain regression on what was named
        gate = settings.daily_gate
        settings.check_gate(self.own.calendar)
        if finds and (gate or settings.horizons):
            own_lags = tuple(sorted({1, *own_lags}))
        return [
            Inputs(
                target=target,
                label=names[target] if count > 1 else "",
                horizon=horizon,
                gate=gate,
                furthest=-(-gate.leads[1] // self.own.step) if gate else 0,
                own_lags=own_lags,
                lags=lags,
                features=tuple(
                    self._feature(column, {0, *lags})
                    if column in known
                    else replace(self._feature(column, {horizon or 0}), at_gate=bool(gate))
                    for column in range(count, first)
                ),
                **self._existing(target, horizon),
                zone=settings.timezone,
                finds=finds,
            )
            for horizon in sorted(set(horizons), key=lambda horizon: horizon or 0)
            for target in range(count)
        ]

    def _with_seasons(self, inputs: Inputs, seasons: tuple[str, ...]) -> Inputs:
        cycles = cycles_of(seasons, self.own.step, inputs.ahead)
        reads = bool(self.objective.quantiles and inputs.own_lags) and "week" in cycles
        return replace(inputs, seasons=seasons, cycles=cycles, reads_volatility=reads)

    def _existing(self, target: int, horizon: int | None) -> dict[str, Any]:
        """The columns of an existing forecast. Of its quantiles, the middle one is the point."""
        settings = self.settings
        columns = own_columns(settings)
        each = len(settings.baselines) // len(settings.targets)
        first = len(settings.targets) + len(settings.features)
        own = [columns.index(name, first) for name in settings.baselines[target * each :][:each]]
        if each < 2:
            return {"baseline": own[0] if own else None}
        if horizon and each == len(settings.horizons):
            return {"baseline": own[settings.horizons.index(horizon)]}
        levels, band = zip(*sorted(zip(settings.quantiles, own, strict=False)), strict=True)
        middle = int(np.argmin(np.abs(np.array(levels) - 0.5)))
        return {"baseline": band[middle], "band": band, "band_levels": levels}

    def _place(self, column: Column) -> int:
        """Where a feature stands in the series."""
        names = [name.casefold() for name in self.series.names]
        first = len(self.settings.targets)
        if isinstance(column, str) and column.casefold() in names[first:]:
            return names.index(column.casefold(), first)
        if column not in self.settings.features:
            raise InputError(f"`known_ahead` names {column!r}, which is not in `features`; add it")
        return first + self.settings.features.index(column)

    def _feature(self, column: int, lags: set[int]) -> Feature:
        """A value bridges a short gap, or the usual one of a column that is seldom filled."""
        values = self.own.values[:, column]
        filled = ~np.isnan(values)
        gaps = np.diff(self.own.times[filled])
        life = max(_BRIDGED_STEPS * self.own.step, int(np.median(gaps)) if len(gaps) else 0)
        flagged = None
        if self.series.names[column] in self.series.categories:
            counts = np.bincount(values[filled].astype(np.intp))
            flagged = tuple(np.argsort(-counts, kind="stable")[:_MOST_CATEGORIES].tolist())
        return Feature(column, tuple(sorted(lags)), life, flagged)

    def _thinned(self, times: Times) -> Times:
        width = 1 + len(self.settings.own_lags) + 4 * len(self.settings.lags)
        most = _MOST_ROWS if self.settings.model == "linear" else _MOST_ROWS_FOR_TREES
        if len(times) <= (most := min(most, _MOST_CELLS // width)):
            return times
        return np.sort(np.random.default_rng(0).choice(times, most, replace=False))

    def _split(self, times: Times) -> tuple[Times, Times]:
        holdout = self.settings.holdout
        if isinstance(holdout, datetime):
            split = int(np.searchsorted(times, self.settings.instant(holdout)))
        else:
            split = int(len(times) * (1 - holdout))
        return times[:split], times[split:]

    def _check_rows(self, inputs: Inputs) -> None:
        settings, name = self.settings, self.series.names[inputs.target]
        trained, scored = (len(self.usable(inputs, t)) for t in (self.training, self.held_out))
        if trained < _FEWEST_TRAINING_ROWS or not scored:
            of = f" of {name!r}" * bool(inputs.label)
            raise InputError(
                f"{settings.data} leaves {trained} rows{of} to train on and {scored} "
                f"to score, but {_FEWEST_TRAINING_ROWS} and 1 are needed; add rows that have a "
                "target, lower `own_lags`, or change `holdout`"
            )
        if settings.bounds and inputs.horizon == min(settings.horizons, default=None):
            values, (low, high) = self.own.values[:, inputs.target], settings.bounds
            if outside := np.count_nonzero((values < low) | (values > high)):
                log.warning("%d values of %r lie outside `bounds`; no forecast will", outside, name)
