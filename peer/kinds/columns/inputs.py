"""Which values one forecast reads. Fitting, scoring, `predict` and ticks all read so.

Lags are in the learner's steps back from the predicted time. At a gate, they count back from the
newest time that is known. The target's own past holds its last value over a gap. Any other input
that is not there is NaN, and the model does without it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from peer.base import zones
from peer.base.archive import archived
from peer.base.calendar import Calendar, Gate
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
# For each season, the target is read at the same time of so many of the latest.
_REPEATS = {"day": 7, "week": 4, "year": 2}
_MOST_STEPS_IN_CYCLE = 2_016  # for each step ahead: beyond that, the newest values say it all
_FOUND_EACH_CYCLE = 5
_VOLATILITY_DAYS, _READS_A_DAY = 28, 3
_MOST_AVERAGED = 24  # values, evenly spaced, that stand for a longer stretch
_ROWS_AT_ONCE = 2**12  # a mean reads many values for each


class Published(Protocol):
    """When a listing's rows come out."""

    @property
    def step(self) -> int: ...
    @property
    def delay(self) -> int: ...
    @property
    def gate(self) -> Gate | None: ...


@archived("Feature")
@dataclass(frozen=True)
class Feature:
    """One of the learner's other columns."""

    column: int
    lags: tuple[int, ...]
    life: int | None  # microseconds for which a value stands, if not for ever
    categories: tuple[int, ...] | None = None  # of text: those that have a flag each
    at_gate: bool = False  # its lags count back from there


@archived("Inputs")
@dataclass(frozen=True, kw_only=True)
class Inputs:
    """The learner's signal holds the targets, the features, and last any existing forecasts."""

    target: int = 0  # its column
    label: str = ""  # its name, if there are several
    horizon: int | None
    gate: Gate | None = None
    furthest: int = 0  # at a gate: the most steps from there to a predicted time
    own_lags: tuple[int, ...]  # these two as the settings give them
    lags: tuple[int, ...]
    features: tuple[Feature, ...] = ()
    baseline: int | None = None  # the column of this horizon's existing forecast
    band: tuple[int, ...] = ()  # the columns of its quantiles, at these rising levels:
    band_levels: tuple[float, ...] = ()
    seasons: tuple[str, ...] = ()
    zone: str = "UTC"
    finds: bool = False  # whether it reads more than the lags that are named
    cycles: tuple[str, ...] = ()  # the seasons at whose distance the target is read
    reads_volatility: bool = False  # by which its quantiles widen

    @property
    def ahead(self) -> int:
        """How many steps before its time the forecast is made, at most."""
        return self.furthest or self.horizon or min(self.target_lags + self._bought_lags)

    @property
    def target_lags(self) -> tuple[int, ...]:
        return self._counted(self.own_lags)

    @property
    def reach(self) -> int:
        """The longest of the named lags, from the predicted time."""
        of_features = (lag for feature in self.features for lag in feature.lags)
        lags = (*self.target_lags, *self._bought_lags, *of_features)
        return max(self.ahead, self.furthest + max(lags))

    @property
    def steps_past(self) -> int:
        """How far past the target's last value a forecast may lie."""
        return 2 * self.furthest or min(self.target_lags, default=self.ahead)

    def memory(self, step: int) -> int:
        """The longest lag of any of the learner's own values."""
        spans = [_REPEATS[cycle] * _SEASONS[cycle][0] for cycle in self.cycles]
        return self.reach + (3 + max(spans, default=0) // step) * self.finds

    def issued(self, own: Signal, times: Times) -> Times:
        """When each time's forecast is made."""
        if self.gate:
            return self.gate.before(own.calendar.instants(times))
        return own.moments_before(times, [self.ahead])[:, 0]

    def newest(self, own: Signal, times: Times) -> Times:
        """The latest moment at which each forecast may read the target."""
        if self.gate:  # a row that is dated by its day is not known until that has ended
            return self.issued(own, times) - DAY * own.calendar.dates
        return own.moments_before(times, self.target_lags[:1] or [self.ahead])[:, 0]

    def lags_of(self, listed: Published, own: Signal) -> tuple[int, ...]:
        """A listing's lags that are out in time. A negative one is past the predicted time."""
        soonest = self.soonest(listed, own)
        if listed.delay >= 0 and self.gate:
            return tuple(sorted({0, *self._bought_lags}))
        if listed.delay >= 0:
            lags = {lag for lag in self._bought_lags if lag >= soonest}
            return tuple(sorted(lags | {soonest} if self.finds and self.horizon else lags))
        newest = 0 if self._slides(listed) else max(soonest, 0)
        lags = {newest, *(lag + newest * bool(self.horizon) for lag in self.lags)}
        calendar = own.calendar
        # A total that is dated by its first day is of the step that follows.
        is_total = calendar.dates and not calendar.month_ends and 2 * listed.step <= own.step
        return tuple(sorted(lags | {-1} if is_total and soonest < 0 else lags))

    def soonest(self, listed: Published, own: Signal) -> int:
        """The least lag at which a listing may be out in time."""
        ahead = self.gate.leads[0] // own.step if self.gate else self.ahead
        delay = -listed.gate.leads[1] if listed.gate else listed.delay
        return ahead + math.ceil(delay / own.step - _MONTH_SLACK * bool(own.calendar.months))

    def behind(self, listed: Published, own: Signal, lags: Sequence[int]) -> int:
        """The steps from an issue back to the newest moment that these lags read."""
        if not self.gate or listed.gate:
            return min(lags) - self.ahead
        return max(min(lags) - self.ahead, listed.delay // own.step)

    def own(self, own: Signal, times: Times) -> Floats:
        """[time, input]: lags, features, any existing forecast, the calendar, and what is found."""
        parts = np.array_split(times, 1 + len(times) // _ROWS_AT_ONCE)
        return np.vstack([self._own(own, some) for some in parts])

    def _own(self, own: Signal, times: Times) -> Floats:
        newest = self.newest(own, times)

        def moments(lags: Sequence[int], at_gate: bool) -> Times:
            return _before(own, newest, lags) if at_gate else own.moments_before(times, lags)

        parts = [own.column(self.target).latest(moments(self.target_lags, bool(self.gate)))[..., 0]]
        for feature in self.features:
            read = moments(feature.lags, feature.at_gate)
            values = own.column(feature.column).latest(read, feature.life)
            if feature.categories is not None:
                values = np.where(np.isnan(values), np.nan, values == feature.categories)
            parts.append(values.reshape(len(times), values.shape[1] * values.shape[2]))
        if self.baseline is not None:
            parts.append(self.existing(own, times))
        if self.reads_volatility:
            parts.append(self._volatility(own, newest))
        parts.append(seasonal_inputs(times, self.seasons, own.calendar, self.zone))
        if self.finds and self.own_lags:
            parts += self._found(own, times, newest)
        return np.column_stack(parts)

    def _volatility(self, own: Signal, newest: Times) -> Floats:
        """The target's mean change from one day to the next, over the last four weeks."""
        reads = min(max(DAY // own.step, 1), _READS_A_DAY)
        moments = newest[:, None] - np.arange(_VOLATILITY_DAYS * reads) * DAY // reads
        values = own.column(self.target).latest(moments, 2 * own.step)[..., 0]
        return _mean_of(np.abs(values[:, reads:] - values[:, :-reads]))

    def _found(self, own: Signal, times: Times, newest: Times) -> list[Floats]:
        """What the naive forecasts read: the newest values, and the same time of earlier seasons.

        With each season come the level over the latest, and the newest value's like in the last.
        """
        target, slack = own.column(self.target), own.step // 4

        def read(moments: Times, within: int | None = None) -> Floats:
            return target.latest(np.minimum(moments + slack, newest[:, None]), within)[..., 0]

        parts = [read(_before(own, newest, [1, 2]))]
        for cycle in self.cycles:
            length = _SEASONS[cycle][0]
            back = np.maximum((times - newest) // length, 1)[:, None]
            back += self._earlier(own, times, cycle, back) > newest[:, None] + slack
            moments = self._earlier(own, times, cycle, back + np.arange(_REPEATS[cycle]))
            # Over a gap, as when a meter is late, an earlier season says more than the last value.
            same = read(moments, 2 * own.step)
            known = np.column_stack([same, read(newest[:, None])])
            same[:, 0] = known[np.arange(len(known)), np.isnan(known).argmin(axis=1)]
            count = min(length // own.step, _MOST_AVERAGED)
            latest = read(newest[:, None] - np.arange(count) * length // count)
            before = read(self._earlier(own, newest, cycle, np.array([1])))
            parts += [same[:, :2], _mean_of(same), _mean_of(latest), before]
        return parts

    def _earlier(self, own: Signal, times: Times, cycle: str, counts: Times) -> Times:
        """[time, count]: the same time on the local clock, so many cycles before."""
        if months := own.calendar.months:
            return own.calendar.shift(times[:, None], -counts * 12 // months)
        spans = counts * (52 * 7 * DAY if cycle == "year" else _SEASONS[cycle][0])
        if own.step % DAY == 0:
            return times[:, None] - spans
        return zones.from_wall(zones.to_wall(times, self.zone)[:, None] - spans, self.zone)[0]

    @property
    def feature_places(self) -> slice:
        """Where the features stand in `own`. Any existing forecast comes next."""
        widths = (
            len(each.lags) * (1 if each.categories is None else len(each.categories))
            for each in self.features
        )
        return slice(len(self.target_lags), len(self.target_lags) + sum(widths))

    @property
    def volatility_place(self) -> int | None:
        existing = (self.baseline is not None) + len(self.band)
        return self.feature_places.stop + existing if self.reads_volatility else None

    def naive_places(self, width: int) -> list[int]:
        """Where the naive forecasts stand in `own`, which has so many inputs. They have no gaps."""
        if not (self.finds and self.own_lags):
            return []
        return [0, *range(width - _FOUND_EACH_CYCLE * len(self.cycles), width, _FOUND_EACH_CYCLE)]

    def existing(self, own: Signal, times: Times) -> Floats:
        """[time, 1 + quantile]. A forecast for another time cannot stand in for a missing one."""
        assert self.baseline is not None
        moments = own.moments_before(times, [0])[:, 0]
        columns = map(own.column, (self.baseline, *self.band))
        return np.hstack([each.latest(moments, own.step // 2 + 1) for each in columns])

    def actual(self, own: Signal, times: Times) -> Floats:
        """The target, or NaN where it is not known."""
        return own.column(self.target).latest(times, within=1)[:, 0]

    def moments(self, own: Signal, signal: Signal, lags: Sequence[int], times: Times) -> Times:
        """[time, lag]: where a listing is read."""
        if self._slides(signal):
            out = signal.published_by(self._made(own, signal, times))
            moments = np.minimum(_before(own, np.minimum(times, out), lags), out[:, None])
        else:
            moments = own.moments_before(times, lags)
        # A date's own step runs from its midnight to just short of the next one's.
        is_finer = own.calendar.dates and 2 * signal.step <= own.step
        return np.asarray(moments - is_finer * (np.array(lags) < 0) * (signal.step // 2))

    def bought(self, own: Signal, signal: Signal, lags: Sequence[int], times: Times) -> Floats:
        """[time, input], lag by lag and then column by column."""
        moments = self.moments(own, signal, lags, times)
        values = signal.read(moments, own, self._made(own, signal, times))
        return values.reshape(len(times), len(lags) * signal.values.shape[1])

    def means(self, own: Signal, signal: Signal, lags: Sequence[int], times: Times) -> Floats:
        """As `bought`, but of all rows from the first lag to each of the others."""
        moments = self.moments(own, signal, lags, times)
        start, stop = signal.span(moments, own, self._made(own, signal, times))
        start, stop = np.minimum(start[:, :1], start[:, 1:]), np.maximum(stop[:, :1], stop[:, 1:])
        return signal.mean(start, stop).reshape(len(times), start.shape[1] * signal.values.shape[1])

    def allows(self, own: Signal, times: Times) -> NDArray[np.bool_]:
        """Whether the learner's data reaches far enough, both ways, for its own inputs."""
        empty = np.isnan(own.values[:, self.target])
        known = own.times[[empty.argmin(), -1 - empty[::-1].argmin()]]
        allowed = np.ones(len(times), np.bool_)
        reads = [(each.lags, own.times) for each in self.features if not each.at_gate]
        if self.gate:  # the target may end short of a gate, as long as it reaches that day
            oldest = _before(own, self.newest(own, times), self.target_lags[-1:] or [0])[:, 0]
            allowed &= (oldest >= known[0]) & (self.issued(own, times) <= self.next_gate(own))
        else:
            reads.append((self.target_lags, known))
        for lags, rows in reads:
            if lags:
                ends = own.moments_before(times, [max(lags), min(lags)])
                allowed &= (ends[:, 0] >= rows[0]) & (ends[:, 1] <= rows[-1])
        if self.baseline is not None:
            allowed &= ~np.isnan(self.existing(own, times)).any(axis=1)
        return allowed

    def next_gate(self, own: Signal) -> int:
        """That of the day on which the target's next value is due."""
        assert self.gate is not None
        due = own.calendar.shift(np.array([self.last_known(own)]), 1)
        return int(self.gate.on_day_of(own.calendar.instants(due))[0])

    def last_known(self, own: Signal) -> int:
        return int(own.times[~np.isnan(own.values[:, self.target])][-1])

    def through(self, own: Signal, moment: int) -> int:
        """The forecasts up to this time have been issued by a moment."""
        if self.gate:
            return int(self.gate.through(np.array([moment]))[0])
        return int(own.calendar.shift(np.array([moment]), self.ahead)[0]) + (own.step - 1) // 2

    def _slides(self, listed: Published) -> bool:
        """Whether its newest value is at another lag for each time. Lags then count from that."""
        return bool(self.gate or listed.gate)

    def _made(self, own: Signal, signal: Signal, times: Times) -> Times:
        made = self.issued(own, times)
        return own.calendar.instants(made) if signal.gate and not self.gate else made

    @property
    def _bought_lags(self) -> tuple[int, ...]:
        return self._counted(self.lags or (min(self.own_lags, default=0),))

    def _counted(self, lags: Sequence[int]) -> tuple[int, ...]:
        """With a horizon or a gate, lag 1 is the newest value at the issue, and so is lag 0."""
        if not (self.horizon or self.gate):
            return tuple(sorted(set(lags)))
        return tuple(sorted({max(lag, 1) - 1 + (self.horizon or 0) for lag in lags}))


def _before(own: Signal, moments: Times, lags: Sequence[int]) -> Times:
    """[moment, lag]"""
    return own.calendar.shift(moments, -np.array(lags, np.int64)[:, None]).T


def _mean_of(values: Floats) -> Floats:
    """Over the second axis. It is missing unless most of its values are there."""
    seen = np.sum(~np.isnan(values), axis=1)
    return np.asarray(
        np.nansum(values, axis=1) / np.where(2 * seen > values.shape[1], seen, np.nan)
    )


def cycles_of(seasons: Sequence[str], step: int, ahead: int) -> tuple[str, ...]:
    """A year back is too far for a series that has a week."""
    return tuple(
        name
        for name in seasons
        if _SEASONS[name][0] <= _MOST_STEPS_IN_CYCLE * step * max(ahead, 1)
        and not (name == "year" and "week" in seasons)
    )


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
