"""Which values one horizon's forecast reads. Fitting, scoring, `predict` and ticks all read so.

Lags are in the learner's steps back from the predicted time. The target's own past holds its last
value over a gap. Any other input that is not there is NaN, and the model does without it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from peer.base import zones
from peer.base.archive import archived
from peer.base.calendar import Calendar
from peer.base.types import Floats, Times
from peer.base.zones import DAY
from peer.kinds.columns.align import Signal

# Months differ in length, so three of them may fall a little short of a quarter.
_MONTH_SLACK = 0.05
_YEAR = round(365.2425 * DAY)
# A season is used if the rows are at most half of it apart, and span it so many times. With less,
# the date would stand for the trend.
_SEASONS = {"day": (DAY, 3), "week": (7 * DAY, 3), "year": (_YEAR, 1.5)}
_MONDAY = 4 * DAY


@archived("Feature")
@dataclass(frozen=True)
class Feature:
    """One of the learner's other columns."""

    column: int
    lags: tuple[int, ...]
    life: int | None  # microseconds for which a value stands, if not for ever
    categories: tuple[int, ...] | None = None  # of text: those that have a flag each


@archived("Inputs")
@dataclass(frozen=True, kw_only=True)
class Inputs:
    """The learner's signal holds the target, its features, and last any existing forecasts."""

    horizon: int | None
    own_lags: tuple[int, ...]  # these two as the settings give them
    lags: tuple[int, ...]
    features: tuple[Feature, ...] = ()
    baseline: int | None = None  # the column of this horizon's existing forecast
    seasons: tuple[str, ...] = ()
    zone: str = "UTC"

    @property
    def ahead(self) -> int:
        """How many steps before its time the forecast is made."""
        return self.horizon or min(self.target_lags + self._bought_lags)

    @property
    def target_lags(self) -> tuple[int, ...]:
        return self._counted(self.own_lags)

    @property
    def reach(self) -> int:
        """The longest lag of anything."""
        of_features = (lag for feature in self.features for lag in feature.lags)
        return max(self.ahead, *self.target_lags, *self._bought_lags, *of_features)

    def lags_of(self, delay: int, own: Signal) -> tuple[int, ...]:
        """A listing's lags that are out in time. Its `delay` is negative if it is known ahead."""
        slack = _MONTH_SLACK * bool(own.calendar.months)
        newest = self.ahead + math.ceil(delay / own.step - slack)
        if delay >= 0:
            return tuple(lag for lag in self._bought_lags if lag >= newest)
        newest = max(newest, 0)
        return tuple(sorted({newest, *(lag + newest * bool(self.horizon) for lag in self.lags)}))

    def own(self, own: Signal, times: Times) -> Floats:
        """[time, input]: the lagged target, the features, any existing forecast, the calendar."""
        parts = [own.column(0).latest(own.moments_before(times, self.target_lags))[..., 0]]
        for feature in self.features:
            moments = own.moments_before(times, feature.lags)
            values = own.column(feature.column).latest(moments, feature.life)
            if feature.categories is not None:
                values = np.where(np.isnan(values), np.nan, values == feature.categories)
            parts.append(values.reshape(len(times), values.shape[1] * values.shape[2]))
        if self.baseline is not None:
            parts.append(self.existing(own, times)[:, None])
        return np.hstack([*parts, seasonal_inputs(times, self.seasons, own.calendar, self.zone)])

    @property
    def feature_places(self) -> slice:
        """Where the features stand in `own`. Any existing forecast comes next."""
        widths = (
            len(each.lags) * (1 if each.categories is None else len(each.categories))
            for each in self.features
        )
        return slice(len(self.target_lags), len(self.target_lags) + sum(widths))

    def existing(self, own: Signal, times: Times) -> Floats:
        """A forecast for another time cannot stand in for a missing one."""
        assert self.baseline is not None
        moments = own.moments_before(times, [0])[:, 0]
        return own.column(self.baseline).latest(moments, own.step // 2 + 1)[:, 0]

    def bought(self, own: Signal, signal: Signal, lags: Sequence[int], times: Times) -> Floats:
        """[time, input], lag by lag and then column by column."""
        made = own.moments_before(times, [self.ahead])[:, 0]
        values = signal.read(own.moments_before(times, lags), own, made)
        return values.reshape(len(times), len(lags) * signal.values.shape[1])

    def allows(self, own: Signal, times: Times) -> NDArray[np.bool_]:
        """Whether the learner's data reaches far enough, both ways, for its own inputs."""
        empty = np.isnan(own.values[:, 0])
        known = own.times[[empty.argmin(), -1 - empty[::-1].argmin()]]
        reads = [(self.target_lags, known), *((each.lags, own.times) for each in self.features)]
        allowed = np.ones(len(times), np.bool_)
        for lags, rows in reads:
            if lags:
                ends = own.moments_before(times, [max(lags), min(lags)])
                allowed &= (ends[:, 0] >= rows[0]) & (ends[:, 1] <= rows[-1])
        if self.baseline is not None:
            allowed &= ~np.isnan(self.existing(own, times))
        return allowed

    @property
    def _bought_lags(self) -> tuple[int, ...]:
        return self._counted(self.lags or (min(self.own_lags, default=0),))

    def _counted(self, lags: Sequence[int]) -> tuple[int, ...]:
        """With a horizon, lag 1 is the newest value when the forecast is made, and so is lag 0."""
        horizon = self.horizon
        return tuple(sorted({max(lag, 1) + horizon - 1 if horizon else lag for lag in lags}))


def seasons_of(times: Times, step: int) -> tuple[str, ...]:
    span = times[-1] - times[0]
    return tuple(
        name for name, (length, cycles) in _SEASONS.items() if 2 * step <= length <= span / cycles
    )


def seasonal_inputs(
    times: Times, seasons: tuple[str, ...], calendar: Calendar, zone: str
) -> Floats:
    """On the local clock: positions for trees to cut, and waves and flags for a linear model."""
    daily = calendar.step % DAY == 0 and bool(calendar.spelt())
    wall = calendar.wall(times) if daily else zones.to_wall(times, zone)
    parts: list[Floats] = [np.zeros((len(times), 0))]
    if "day" in seasons:
        parts += [wall % DAY / DAY, _waves(wall % DAY / DAY, 2)]
    if "week" in seasons:
        days = (wall - _MONDAY) % (7 * DAY) / DAY
        parts += [days] if "day" in seasons else [np.eye(7)[days.astype(np.intp)]]
    if "year" in seasons and calendar.months:
        parts.append(np.eye(12)[wall.astype("M8[us]").astype("M8[M]").astype(np.intp) % 12])
    elif "year" in seasons:
        parts.append(_waves(wall % _YEAR / _YEAR, 1))
    return np.column_stack(parts)


def _waves(turns: Floats, harmonics: int) -> Floats:
    angles = 2 * np.pi * turns[:, None] * np.arange(1, harmonics + 1)
    return np.hstack([np.sin(angles), np.cos(angles)])


def target_at(own: Signal, times: Times) -> Floats:
    """NaN where it is not known."""
    return own.column(0).latest(times, within=1)[:, 0]
