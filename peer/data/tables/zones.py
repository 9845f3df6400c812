"""Move times from a local clock to UTC, through daylight saving."""

from datetime import datetime, timedelta

import numpy as np
from numpy.typing import NDArray

from peer.base import zones
from peer.base.types import Times
from peer.base.zones import DAY, named
from peer.data.source import Source
from peer.data.tables.table import Cells
from peer.data.tables.times import Stamps

__all__ = ["named", "offsets_of_names", "skipped", "to_utc", "whole_days"]


def whole_days(stamps: Stamps, zone: str, step: int) -> Times | None:
    """The wall times, if they are whole days apart. `step` is 0 unless it is known."""
    if step % DAY:
        return None
    first = _wall(stamps.micros[:2], stamps.zoned[:2], zone)
    if (np.diff(first) % DAY).any():
        return None
    wall = _wall(stamps.micros, stamps.zoned, zone)
    return wall if (step or np.ptp(wall)) and not ((wall - wall[0]) % DAY).any() else None


def skipped(stamps: Stamps, zone: str) -> NDArray[np.bool_]:
    """Which times no clock showed, as it went forward."""
    earlier, later = zones.from_wall(stamps.micros, zone)
    return (earlier > later) & ~stamps.zoned


def to_utc(stamps: Stamps, cells: Cells, source: Source, groups: Times | None = None) -> Times:
    """The instants. Where rows fall into `groups`, each group has an order of its own."""
    if stamps.zoned.all():
        return stamps.micros
    if (offset := zones.fixed_offset(source.timezone)) is not None:
        return stamps.micros - offset * ~stamps.zoned if offset else stamps.micros
    earlier, later = (
        np.where(stamps.zoned, stamps.micros, instants)
        for instants in zones.from_wall(stamps.micros, source.timezone)
    )
    if (earlier > later).any():
        raise cells.error(
            int((earlier > later).argmax()),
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


def offsets_of_names(names: list[str], years: list[int], zone: str) -> list[int | None]:
    """What each abbreviation, such as EST, stood for in the zone in its year."""
    rules, offsets = named(zone), []
    for name, year in zip(names, years, strict=True):
        months = [datetime(year, month, 15, tzinfo=rules) for month in range(1, 13)]
        found = {time.utcoffset() or timedelta() for time in months if time.tzname() == name}
        offsets.append(found.pop() // timedelta(microseconds=1) if len(found) == 1 else None)
    return offsets


def _wall(micros: Times, zoned: NDArray[np.bool_], zone: str) -> Times:
    return np.where(zoned, zones.to_wall(micros, zone), micros) if zoned.any() else micros


def _choose(earlier: Times, later: Times, wall: Times, cells: Cells, source: Source) -> Times:
    """Settle the hour that comes twice: by the rows' order where it shows, or else by setting."""
    twice = np.flatnonzero(earlier != later)
    if not len(twice):
        return earlier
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
