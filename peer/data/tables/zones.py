"""Move times from a local clock to UTC, through daylight saving."""

import re
from datetime import timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from peer.base.errors import InputError
from peer.base.limits import MICROS_PER_SECOND
from peer.data.source import Source
from peer.data.tables import arrow
from peer.data.tables.table import Cells
from peer.data.tables.times import DAY, Stamps

Micros = NDArray[np.int64]


def to_utc(stamps: Stamps, cells: Cells, source: Source, step: int) -> tuple[Micros, str]:
    """The times in UTC, and how their zone was found. `step` is 0 unless it is known."""
    zone = source.timezone
    stated = "the zone is stated in the file"
    if (offset := _fixed_offset(zone)) is not None:
        times = np.where(stamps.zoned, stamps.micros, stamps.micros - offset)
        return times, stated if stamps.zoned.all() else f"taken as {zone}"
    wall = np.where(stamps.zoned, _wall(stamps.micros, zone), stamps.micros)
    may_be_daily = step % DAY == 0 if step else len(wall) > 1 and wall.min() < wall.max()
    if may_be_daily and not ((wall - wall[:1]) % DAY).any():
        # Daily rows stay 24 hours apart, so that a lag of one step always finds the day before.
        return wall - _standard_offsets(wall, zone), f"days in {zone}, without daylight saving"
    if stamps.zoned.all():
        return stamps.micros, stated
    earlier, later = (
        np.where(stamps.zoned, stamps.micros, _utc(wall, zone, which))
        for which in ("earliest", "latest")
    )
    skipped = _wall(later, zone) != wall
    if skipped.any():
        raise cells.error(
            int(skipped.argmax()),
            f"does not exist in {zone}, as the clocks went forward; if the file ignores "
            'daylight saving, set `timezone` to its fixed offset, such as "+01:00"',
        )
    return _choose(earlier, later, wall, cells, source), f"taken as {zone}"


def named(zone: str) -> tzinfo:
    offset = _fixed_offset(zone)
    return ZoneInfo(zone) if offset is None else timezone(timedelta(microseconds=offset))


def _fixed_offset(name: str) -> int | None:
    """Microseconds ahead of UTC, or None for a place, whose offset may change."""
    if name.upper() in ("UTC", "Z"):
        return 0
    if offset := re.fullmatch(r"(?:UTC|GMT)?([-+])([01]?\d):?([0-5]\d)?", name):
        minutes = 60 * int(offset[2]) + int(offset[3] or 0)
        return int(f"{offset[1]}{minutes}") * 60 * MICROS_PER_SECOND
    try:
        _utc(np.zeros(1, np.int64), name or "?", "earliest")
    except pa.ArrowInvalid:
        raise InputError(
            f"{name!r} is not a time zone; set `timezone` to a name such as "
            '"Europe/Berlin" or an offset such as "+01:00"'
        ) from None
    return None


def _utc(wall: Micros, zone: str, which: str) -> Micros:
    times = arrow.numbers(wall).cast(pa.timestamp("us"))
    utc = pc.assume_timezone(times, zone, ambiguous=which, nonexistent="latest")
    return arrow.to_numpy(utc.cast(pa.int64()))


def _wall(utc: Micros, zone: str) -> Micros:
    times = arrow.numbers(utc).cast(pa.timestamp("us", zone))
    return arrow.to_numpy(pc.local_timestamp(times).cast(pa.int64()))


def _standard_offsets(wall: Micros, zone: str) -> Micros:
    """The winter offset of each time's year, in either hemisphere."""
    january = wall.astype("M8[us]").astype("M8[Y]").astype("M8[us]").astype(np.int64)
    july = january + 182 * DAY
    return np.asarray(np.minimum(_wall(january, zone) - january, _wall(july, zone) - july))


def _choose(earlier: Micros, later: Micros, wall: Micros, cells: Cells, source: Source) -> Micros:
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


def _ends_in_first_pass(rows: NDArray[np.intp], earlier: Micros) -> bool:
    """Whether a file runs into the repeated hour at its usual step and ends there, for now."""
    steps = np.diff(earlier[max(rows[0] - 2, 0) :])
    return bool(rows[0] >= 2 and rows[-1] == len(earlier) - 1 and (steps == steps[0]).all())
