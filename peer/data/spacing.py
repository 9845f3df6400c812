"""Work out a series' calendar from the spacing of its times."""

from dataclasses import replace

import numpy as np

from peer.base.calendar import EVERY_DAY, Calendar
from peer.base.errors import InputError
from peer.base.types import Times
from peer.base.zones import DAY

_HOUR = DAY // 24
_ROUND_UNITS = (DAY, _HOUR, _HOUR // 60, _HOUR // 3_600, 1_000)
_LEAST_DAYS_FOR_A_WEEK = 15  # two weekends, since one may be an outage


def find_calendar(times: Times, clock: Calendar) -> Calendar:
    """Fill in the step of `clock`, which gives the zone of sorted, distinct times."""
    if len(times) < 2:
        raise InputError("it has only one time, so no step; give it at least two rows")
    step = _usual_step(np.diff(times))
    if step >= 28 * DAY - _HOUR and (monthly := _monthly(times, step, clock)):
        return monthly
    if step % DAY:
        return Calendar(step)
    weekdays = _weekdays(clock.wall(times) // DAY) if step == DAY else EVERY_DAY
    return replace(clock, step=step, weekdays=weekdays)


def _usual_step(gaps: Times) -> int:
    """The commonest gap, or the round length about which a logger's gaps scatter."""
    lengths, counts = np.unique(gaps, return_counts=True)
    if 4 * counts.max() >= len(gaps):
        step = int(lengths[counts.argmax()])
    else:
        step = int(np.quantile(gaps, 0.5, method="lower"))
    if 10 * counts.max() >= 9 * len(gaps):
        return step
    misses = np.abs(gaps - step)
    scatter = np.quantile(misses[misses <= step // 10], 0.9)
    rounded = (round(step / unit) * unit for unit in _ROUND_UNITS)
    return next((length for length in rounded if abs(length - step) <= scatter), step)


def _monthly(times: Times, step: int, clock: Calendar) -> Calendar | None:
    dates = (clock.wall(times) // DAY).astype("M8[D]")
    months = dates.astype("M8[M]")
    ends = bool(((dates + 1).astype("M8[M]") != months).mean() > 0.5)
    on_one_day = ends or np.ptp((dates - months).astype(np.int64)) == 0
    if not on_one_day and not (np.diff(times) % step).any():
        return None  # every four weeks, say
    count = round(step / Calendar.step_of(12) * 12)
    # A first or last business day, or a meter reading, strays by a few days.
    if abs(step - Calendar.step_of(count)) > 4 * DAY:
        return None
    return replace(clock, step=Calendar.step_of(count), months=count, month_ends=ends)


def _weekdays(days: Times) -> str:
    """The days of the week that have rows, but for a stray few."""
    counts = np.bincount((days + 3) % 7, minlength=7)  # 1970 began on a Thursday
    used = 10 * counts > counts.max()
    if len(days) < _LEAST_DAYS_FOR_A_WEEK * used.mean() or used.sum() < 4:
        return EVERY_DAY
    return "".join(map(str, used.astype(int)))
