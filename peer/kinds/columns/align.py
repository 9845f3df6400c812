"""Reading a series at another's times. No value stamped after the moment asked for is used."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from peer.base.archive import archived
from peer.base.calendar import Calendar, Gate
from peer.base.limits import MICROS_PER_SECOND
from peer.base.types import Floats, Times

Places = NDArray[np.intp]

_MINUTE = 60 * MICROS_PER_SECOND
# A logger's stamp may be off its round time by this long, and by this share of its step.
_MOST_JITTER, _JITTER_SHARE = 10 * MICROS_PER_SECOND, 0.05
_MEAN_BITS = 32


@archived("Signal")
@dataclass(frozen=True)
class Signal:
    """Values [row, column] at sorted times, with NaN for an empty cell."""

    times: Times
    values: Floats
    step: int
    delay: int = 0  # from a row's time to its publication; negative if it is known ahead
    spacing: str = ""  # the rest of its calendar
    gate: Gate | None = None  # if so, that publishes its rows, and `delay` is only a bound

    @cached_property
    def calendar(self) -> Calendar:
        return Calendar.parse(self.step, self.spacing)

    def column(self, place: int) -> "Signal":
        return self._columns[place]

    def published_by(self, moments: Times) -> Times:
        """The latest time that is out at each of these instants."""
        return self.gate.through(moments) if self.gate else moments - self.delay

    def moments_before(self, times: Times, lags: Sequence[int]) -> Times:
        """The moments [time, lag] that lie so many of this signal's steps back.

        Each snaps to a row within half a step, since a clock may wander.
        """
        moments = self.calendar.shift(times, -np.array(lags, np.int64)[:, None])
        if len(self.times) and not self._is_on_grid(times):
            after = np.searchsorted(self.times, moments).clip(max=len(self.times) - 1)
            earlier, later = self.times[(after - 1).clip(min=0)], self.times[after]
            nearest = np.where(moments - earlier <= later - moments, earlier, later)
            snaps = (2 * np.abs(nearest - moments) < self.step) & (nearest <= times)
            moments = np.where(snaps, nearest, moments)
        return moments.T

    def latest(self, moments: Times, within: int | None = None) -> Floats:
        """Each column's last value [..., column], if it is less than `within` old."""
        found = np.full((*moments.shape, self.values.shape[1]), np.nan)
        if not len(self.times):
            return found
        newest = self._count_up_to(self.times, moments) - 1
        for column, values in enumerate(self.values.T):
            last = newest
            if np.isnan(values[last]).any():
                last = np.minimum(self._last_filled[last, column], last)
            fresh = last >= 0
            if within is not None:
                fresh &= moments - self.times[last] < within
            found[..., column] = np.where(fresh, values[last], np.nan)
        return found

    def span(
        self, moments: Times, reader: "Signal", made: Times | None = None
    ) -> tuple[Places, Places]:
        """The first and past-the-last row that a reader sees at each of its moments [time, ...].

        That is every row of the step just ended, if this signal is at least twice as fine, and
        otherwise the latest row while it is under a step old. A forecast that is `made` at some
        moment [time] sees only what has been published by then.
        """
        by_date = reader.calendar.dates and self.calendar.dates
        jitters = reader._jitters or self._jitters
        stamps, _ = self._stamps(0, by_date, jitters)

        def comparable(times: Times) -> Times:
            return _comparable(reader.calendar, times, by_date, jitters)

        at = comparable(moments)
        stop = self._count_up_to(stamps, at)
        if made is not None:
            if self.gate:
                out = self._count_up_to(self._stamps(0, False, False)[0], self.gate.through(made))
            else:
                steps, rest = divmod(self.delay, self.step)
                published, later = self._stamps(steps, by_date, jitters)
                out = self._count_up_to(published, comparable(made) - later - rest)
            stop = np.minimum(stop, out.reshape(-1, *[1] * (moments.ndim - 1)))
        if 2 * self.step <= reader.step:
            start = self._count_up_to(stamps, comparable(reader.calendar.shift(moments, -1)))
            return np.minimum(start, stop), stop
        if not len(stamps):
            return stop, stop
        due, later = self._stamps(1, by_date, jitters)
        replaced = due[stop - 1] + later
        if reader.step > self.step:
            replaced = np.maximum(replaced, stamps[stop - 1] + reader.step)
        return stop - ((at < replaced) & (stop > 0)), stop

    def read(self, moments: Times, reader: "Signal", made: Times | None = None) -> Floats:
        """The mean [..., column] of each `span`, or NaN."""
        start, stop = self.span(moments, reader, made)
        if 2 * self.step <= reader.step or not len(self.times):
            return self.mean(start, stop)
        return np.where((stop > start)[..., None], self.values[stop - 1], np.nan)

    def mean(self, start: Places, stop: Places) -> Floats:
        """Of each column's values in these rows [..., column], or NaN if it has none."""
        sums, counts = self._running
        seen = counts[stop] - counts[start]
        digits, exponent = np.frexp((sums[stop] - sums[start]) / np.where(seen > 0, seen, np.nan))
        # The last digits depend on the rows before, and would tip a tree's split at a tie.
        return np.asarray(np.ldexp(np.rint(digits * 2**_MEAN_BITS), exponent - _MEAN_BITS))

    def _count_up_to(self, stamps: Times, moments: Times) -> Places:
        """Searching is several times as fast down one lag, whose moments rise, as across them."""
        if stamps is self.times and self._has_no_gap:
            return np.asarray(((moments - stamps[0]) // self.step + 1).clip(0, len(stamps)))
        return np.asarray(np.searchsorted(stamps, moments.T, "right")).T

    @cached_property
    def _has_no_gap(self) -> bool:
        return len(self.times) > 0 and bool((np.diff(self.times) == self.step).all())

    def _is_on_grid(self, times: Times) -> bool:
        return self._is_regular and not ((times - self.times[0]) % self.step).any()

    @cached_property
    def _is_regular(self) -> bool:
        """Whether all rows are whole steps of one length apart."""
        return not self.spacing and not ((self.times - self.times[:1]) % self.step).any()

    @cached_property
    def _jitters(self) -> bool:
        """Whether the stamps wander about round times. A steady offset is a true one."""
        return not self._is_regular and bool(np.ptp(_jitter(self.times, self.step)))

    def _stamps(self, steps: int, by_date: bool, jitters: bool) -> tuple[Times, int]:
        """The moment so many steps after each row, as times and a length to add to them all."""
        moved, later = (steps, 0) if self.spacing else (0, steps * self.step)
        if not self.spacing and not jitters:
            return self.times, later
        if (key := (moved, by_date, jitters)) not in self._known_stamps:
            shifted = self.calendar.shift(self.times, moved)
            self._known_stamps[key] = _comparable(self.calendar, shifted, by_date, jitters)
        return self._known_stamps[key], later

    @cached_property
    def _known_stamps(self) -> dict[tuple[int, bool, bool], Times]:
        return {}

    @cached_property
    def _columns(self) -> list["Signal"]:
        return [replace(self, values=column[:, None]) for column in self.values.T]

    @cached_property
    def _last_filled(self) -> NDArray[np.int32]:
        """For each cell, the latest row up to its own that has a value, or -1."""
        rows = np.where(np.isnan(self.values), -1, np.arange(len(self.times), dtype="i4")[:, None])
        return np.maximum.accumulate(rows, axis=0, out=rows)

    @cached_property
    def _running(self) -> tuple[Floats, NDArray[np.int32]]:
        """Each column's sum and count of values before each row, and after the last."""
        sums = np.vstack([np.full(self.values.shape[1], np.nan), self.values])
        empty = np.isnan(sums)
        sums[empty] = 0
        return np.cumsum(sums, axis=0, out=sums), np.cumsum(~empty, axis=0, dtype=np.int32)


def _comparable(calendar: Calendar, times: Times, by_date: bool, jitters: bool) -> Times:
    """Dates, or else true instants, less any jitter."""
    if by_date:
        return calendar.wall(times)
    times = calendar.instants(times)
    return times - _jitter(times, calendar.step) if jitters else times


def _jitter(times: Times, step: int) -> Times:
    """How far each stamp is from a round time, if that is only a few seconds, and otherwise 0."""
    unit = math.gcd(step, _MINUTE)
    off = (times + unit // 2) % unit - unit // 2
    near = np.abs(off) <= min(_MOST_JITTER, _JITTER_SHARE * step)
    return np.asarray(off * (near & (unit >= MICROS_PER_SECOND)))
