"""A learner's forecasting problem: its file, what each horizon reads, and which rows only score."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from threading import Lock

import numpy as np

from peer.base.errors import InputError
from peer.base.types import Times
from peer.data.series import Series, read_series
from peer.data.source import Column
from peer.home.settings import LearnerSettings
from peer.kinds.columns.align import Signal
from peer.kinds.columns.fitting import OwnModel
from peer.kinds.columns.inputs import Feature, Inputs, seasons_of
from peer.models.objectives import Objective

_FEWEST_TRAINING_ROWS = 20
_MOST_CATEGORIES = 32
_BRIDGED_STEPS = 3
# A longer or wider table is thinned to fit in memory.
_MOST_ROWS, _MOST_CELLS = 2**19, 2**25


def read_own(
    settings: LearnerSettings,
    categories: Mapping[str, tuple[str, ...]] | None = None,
    step: int = 0,
    spacing: str = "",
) -> Series:
    """The target, the features and any existing forecasts. The rest is from an earlier reading."""
    if settings.target is None:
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
    assert settings.target is not None
    return [settings.target, *settings.features, *dict.fromkeys(settings.baselines)]


def signal_of(series: Series) -> Signal:
    return Signal(series.times, series.values, series.step, 0, series.spacing)


class Problem:
    def __init__(self, settings: LearnerSettings, series: Series | None = None) -> None:
        """The learner's file is read, unless its `series` is given."""
        self.settings, self.series = settings, series or read_own(settings)
        self.own = own = signal_of(self.series)
        self.objective = Objective.of(settings.metric, quantiles=tuple(settings.quantiles))
        plan = self._plan()
        if (longest := plan[-1].reach) * own.step > int(own.times[-1] - own.times[0]):
            raise InputError(
                f"a lag of {longest:,} steps is longer than {settings.data}; "
                "lower `own_lags`, `lags` or `horizons`"
            )
        times = own.times[~np.isnan(own.values[:, 0])]
        for inputs in plan:  # every horizon is trained and scored on the same rows
            if len(times):
                times = times[inputs.allows(own, times)]
        self.training, self.held_out = self._split(self._thinned(times))
        # "linear" is the plain regression on the inputs that were named.
        seasons = () if settings.model == "linear" else seasons_of(self.training, own.step)
        self.plan = [replace(inputs, seasons=seasons) for inputs in plan]
        self._fitting = Lock()

    @property
    def alone(self) -> list[OwnModel]:
        """The own model of each horizon, nearest first. It is fitted when first needed."""
        with self._fitting:
            return self._alone

    @cached_property
    def _alone(self) -> list[OwnModel]:
        family = self.settings.model
        return [OwnModel.fit(family, self.objective, i, self.own, self.training) for i in self.plan]

    def _plan(self) -> list[Inputs]:
        settings = self.settings
        distinct = list(dict.fromkeys(settings.baselines))
        first = len(self.series.names) - len(distinct)
        horizons: list[int | None] = [*settings.horizons] or [None]
        columns = [first + distinct.index(name) for name in settings.baselines]
        existing = dict(zip(horizons, columns * len(horizons), strict=False))
        known = {self._place(column) for column in settings.known_ahead}
        own_lags, lags = tuple(settings.own_lags), tuple(sorted(set(settings.lags)))
        return [
            Inputs(
                horizon=horizon,
                own_lags=own_lags,
                lags=lags,
                features=tuple(
                    self._feature(column, {0, *lags} if column in known else {horizon or 0})
                    for column in range(1, first)
                ),
                baseline=existing.get(horizon),
                zone=settings.timezone,
            )
            for horizon in sorted(set(horizons), key=lambda horizon: horizon or 0)
        ]

    def _place(self, column: Column) -> int:
        """Where a feature stands in the series."""
        names = [name.casefold() for name in self.series.names]
        if isinstance(column, str) and column.casefold() in names[1:]:
            return names.index(column.casefold())
        if column not in self.settings.features:
            raise InputError(f"`known_ahead` names {column!r}, which is not in `features`; add it")
        return 1 + self.settings.features.index(column)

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
        if len(times) <= (most := min(_MOST_ROWS, _MOST_CELLS // width)):
            return times
        return np.sort(np.random.default_rng(0).choice(times, most, replace=False))

    def _split(self, times: Times) -> tuple[Times, Times]:
        holdout = self.settings.holdout
        if isinstance(holdout, datetime):
            split = int(np.searchsorted(times, self.settings.instant(holdout)))
        else:
            split = int(len(times) * (1 - holdout))
        if split < _FEWEST_TRAINING_ROWS or split == len(times):
            raise InputError(
                f"{self.settings.data} leaves {split} rows to train on and {len(times) - split} "
                f"to score, but {_FEWEST_TRAINING_ROWS} and 1 are needed; add rows that have a "
                "target, lower `own_lags`, or change `holdout`"
            )
        return times[:split], times[split:]
