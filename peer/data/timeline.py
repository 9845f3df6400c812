"""From a table's time columns to the time of each row, in UTC, and the calendar that they keep."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from peer.base import zones
from peer.base.calendar import EVERY_DAY, Calendar
from peer.base.errors import InputError
from peer.base.types import Times
from peer.base.zones import DAY
from peer.data.arrow import matches, to_numpy
from peer.data.layout import quote
from peer.data.source import Source
from peer.data.table import ColumnCells
from peer.data.times import Stamps, as_text, parse_times

_MINUTE = DAY // 1_440
_HOUR = DAY // 24
_ROUND_UNITS = (DAY, _HOUR, _MINUTE, _MINUTE // 60, 1_000)
_LEAST_DAYS_FOR_A_WEEK = 15  # two weekends, since one may be an outage


@dataclass(frozen=True)
class Timeline:
    times: Times  # in the file's order
    cells: ColumnCells  # as they were written
    clock: Calendar  # the zone of the times and whether they are dates, with no step
    note: str
    intervals: bool
    local: bool  # the times went through the rules of daylight saving
    rows: NDArray[np.intp] | slice  # those of the table that have a time


def read_timeline(
    parts: Sequence[ColumnCells],
    source: Source,
    *,
    step: int = 0,
    blank: NDArray[np.bool_],
    groups: Times | None = None,
) -> Timeline:
    """`blank` rows hold no value. `step` is 0 unless it is known."""
    cells, stamps = _stamps(parts, source)
    zone = _zone(cells, source)
    rows: NDArray[np.intp] | slice = slice(None)
    clock = Calendar(step)
    if (wall := _whole_days(stamps, zone, step)) is not None:
        # Daily rows stay 24 hours apart, so that a lag of one step always finds the day before.
        clock = Calendar(step, dates=not (stamps.zoned.any() or wall[0] % DAY), zone=zone)
        times = clock.from_wall(wall)
    else:
        # An export may keep an empty row for the hour that the clocks skipped.
        unreal = blank & ~stamps.zoned
        unreal[unreal] = np.greater(*zones.from_wall(stamps.micros[unreal], zone))
        if unreal.any() and not unreal.all():
            rows = np.flatnonzero(~unreal)
            cells = cells.take(rows)
            stamps = replace(stamps, micros=stamps.micros[rows], zoned=stamps.zoned[rows])
        times = _to_utc(stamps, cells, source, None if groups is None else groups[rows])
    how = "the zone is stated in the file" if stamps.zoned.all() else f"taken as {zone}"
    if source.period_minutes:
        how = f"periods of {source.period_minutes} minutes from midnight in {zone}"
    elif zones.fixed_offset(clock.zone) is None:
        how = f"days in {zone}, without daylight saving"
    note = f"{quote(cells.written(0))} read as {stamps.spelling}; {how}"
    local = wall is None and not stamps.zoned.all()
    return Timeline(times, cells, clock, note, stamps.intervals, local, rows)


def read_latest_instants(cells: ColumnCells, source: Source) -> Times:
    """For each cell, the latest instant that it can mean."""
    plain = source.model_copy(update={"period_minutes": None})
    try:
        stamps = _stamps([cells], plain)[1]
    except InputError:
        if source.time_format is None:
            raise
        stamps = _stamps([cells], plain.model_copy(update={"time_format": None}))[1]
    latest = np.maximum(*zones.from_wall(stamps.micros, source.timezone))
    return np.where(stamps.zoned, stamps.micros, latest)


def _zone(cells: ColumnCells, source: Source) -> str:
    """The setting, or else the place that stored times name."""
    stored = getattr(cells.values.type, "tz", None)
    if stored and source.timezone == "UTC":
        with suppress(InputError):
            zones.named(stored)
            return str(stored)
    return source.timezone


def _stamps(parts: Sequence[ColumnCells], source: Source) -> tuple[ColumnCells, Stamps]:
    dated = parts[:-1] if source.period_minutes else parts
    if not dated:
        raise InputError("`period_minutes` needs a date and a period; name both columns in `time`")
    cells, stamps = parse_times(dated, source.time_format)
    if stamps.zone_names is not None:
        stamps = _with_named_offsets(stamps, cells, source.timezone)
    if source.period_minutes:
        stamps = _with_periods(stamps, cells, parts[-1], source.period_minutes, source.timezone)
    return cells, stamps


def _with_named_offsets(stamps: Stamps, cells: ColumnCells, zone: str) -> Stamps:
    """Abbreviations are shared between places, so only `timezone` says what one means."""
    assert stamps.zone_names is not None
    names, which = replace(cells, values=stamps.zone_names).distinct()
    years = zones.years(stamps.micros)
    fixed = zones.fixed_offset(zone) if len({*names} - {""}) == 1 else None
    for at, name in enumerate(names):
        for year in np.unique(years[which == at]).tolist() if name else ():
            rows = (which == at) & (years == year)
            offset = 0 if name in ("UTC", "GMT") else fixed or zones.abbreviated(name, year, zone)
            if offset is None:
                raise cells.error(
                    int(rows.argmax()),
                    f"has a zone's abbreviation that is not one of {zone}; set `timezone` to the "
                    'place, such as "America/New_York", or to its offset',
                )
            stamps.micros[rows] -= offset
            stamps.zoned[rows] = True
    return stamps


def _with_periods(
    days: Stamps, dates: ColumnCells, periods: ColumnCells, minutes: int, zone: str
) -> Stamps:
    """Periods count the time that passes, so a day on which the clocks change has more or fewer."""
    dates.refuse(days.micros % DAY != 0, "has a time of day; remove `period_minutes`")
    text = as_text(periods)
    periods.refuse(
        ~matches(text, r"^0*[1-9]\d{0,3}$"), "is not a period's number from 1; correct it"
    )
    midnight, following = (zones.from_wall(days.micros + ahead, zone)[0] for ahead in (0, DAY))
    starts = midnight + (to_numpy(text.cast("int64")) - 1) * minutes * _MINUTE
    problem = f"is past the end of its day in {zone}; check `period_minutes` and `timezone`"
    periods.refuse(starts >= following, problem)
    return Stamps(starts, np.ones(len(starts), bool), days.spelling)


def _whole_days(stamps: Stamps, zone: str, step: int) -> Times | None:
    """The wall times, if they are whole days apart. `step` is 0 unless it is known."""
    if step % DAY:
        return None
    first = _wall(stamps.micros[:2], stamps.zoned[:2], zone)
    if (np.diff(first) % DAY).any():
        return None
    wall = _wall(stamps.micros, stamps.zoned, zone)
    return wall if (step or np.ptp(wall)) and not ((wall - wall[0]) % DAY).any() else None


def _to_utc(
    stamps: Stamps, cells: ColumnCells, source: Source, groups: Times | None = None
) -> Times:
    """The instants. Where rows fall into `groups`, each group has an order of its own."""
    if (offset := zones.fixed_offset(source.timezone)) is not None:
        return stamps.micros - offset * ~stamps.zoned if offset else stamps.micros
    earlier, later = (
        np.where(stamps.zoned, stamps.micros, instants)
        for instants in zones.from_wall(stamps.micros, source.timezone)
    )
    cells.refuse(
        earlier > later,
        f"does not exist in {source.timezone}, as the clocks went forward; if the file ignores "
        'daylight saving, set `timezone` to its fixed offset, such as "+01:00"',
    )
    if not (twice := earlier != later).any():
        return earlier
    wall = _wall(stamps.micros, stamps.zoned, source.timezone)
    if groups is None:
        return _choose(earlier, later, wall, cells, source)
    for group in np.unique(groups[twice]):
        rows = np.flatnonzero(groups == group)
        earlier[rows] = _choose(earlier[rows], later[rows], wall[rows], cells.take(rows), source)
    return earlier


def _wall(micros: Times, zoned: NDArray[np.bool_], zone: str) -> Times:
    return np.where(zoned, zones.to_wall(micros, zone), micros) if zoned.any() else micros


def _choose(earlier: Times, later: Times, wall: Times, cells: ColumnCells, source: Source) -> Times:
    """Settle the hour that comes twice: by the rows' order where it shows, or else by setting."""
    twice = np.flatnonzero(earlier != later)
    order = np.flatnonzero(earlier == later)
    steps = np.diff(wall[order])
    rising, falling = (steps >= 0).all(), len(steps) and (steps < 0).all()
    times = earlier.copy()
    days = wall[twice] // DAY
    for day in np.unique(days):
        rows = twice[days == day][:: -1 if falling else 1]
        turns = np.flatnonzero(np.diff(wall[rows]) <= 0) + 1
        if (rising or falling) and len(turns) == 1:
            second_pass = rows[turns[0] :]
        elif source.ambiguous_times:
            second_pass = rows if source.ambiguous_times == "later" else rows[:0]
        elif rising and not len(turns) and _ends_in_first_pass(rows, earlier):
            continue
        else:
            raise cells.error(
                rows[0],
                f"comes twice in {source.timezone}, as the clocks went back; "
                'set `ambiguous_times` to "earlier" or "later"',
            )
        times[second_pass] = later[second_pass]
    return times


def _ends_in_first_pass(rows: NDArray[np.intp], earlier: Times) -> bool:
    """Whether a file runs into the repeated hour at its usual step and ends there, for now."""
    steps = np.diff(earlier[max(rows[0] - 2, 0) :])
    return bool(rows[0] >= 2 and rows[-1] == len(earlier) - 1 and (steps == steps[0]).all())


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
