"""Time zones for whole arrays of times, by the rules in `zoneinfo`.

A wall time is what a local clock shows, in microseconds since it showed 1970.
"""

import re
from bisect import bisect_left
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from itertools import pairwise
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np

from peer.base.errors import InputError
from peer.base.limits import MICROS_PER_SECOND
from peer.base.types import Times

DAY = 86_400 * MICROS_PER_SECOND
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


def named(zone: str) -> tzinfo:
    """A place such as Europe/Berlin, or an offset such as +01:00."""
    if zone.upper() in ("UTC", "Z"):
        return UTC
    if offset := re.fullmatch(r"(?:UTC|GMT)?([-+])([01]?\d):?([0-5]\d)?", zone):
        minutes = 60 * int(offset[2]) + int(offset[3] or 0)
        return timezone(timedelta(minutes=int(f"{offset[1]}{minutes}")))
    try:
        return ZoneInfo(zone)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise InputError(
            f"{zone!r} is not a time zone; set `timezone` to a name such as "
            '"Europe/Berlin" or an offset such as "+01:00"'
        ) from None


def fixed_offset(zone: str) -> int | None:
    """Microseconds ahead of UTC, or None for a place, whose offset may change."""
    rules = named(zone)
    return rules.utcoffset(None) // _MICROSECOND if isinstance(rules, timezone) else None


def abbreviated(name: str, year: int, zone: str) -> int | None:
    """The offset that an abbreviation such as EST stood for in the zone, in that year."""
    months = [datetime(year, month, 15, tzinfo=named(zone)) for month in range(1, 13)]
    found = {time.utcoffset() or timedelta() for time in months if time.tzname() == name}
    return found.pop() // _MICROSECOND if len(found) == 1 else None


def to_wall(times: Times, zone: str) -> Times:
    changes, offsets = _rules(times, zone)
    return times + offsets[changes.searchsorted(times, "right")]


def from_wall(wall: Times, zone: str) -> tuple[Times, Times]:
    """The earlier and the later instant of each wall time.

    They differ in an hour that comes twice. In one that is skipped, the first is the greater.
    """
    changes, offsets = _rules(wall, zone)
    before, after = offsets[:-1], offsets[1:]
    old = offsets[(changes + np.maximum(before, after)).searchsorted(wall, "right")]
    new = offsets[(changes + np.minimum(before, after)).searchsorted(wall, "right")]
    return wall - old, wall - new


def winter_offsets(wall: Times, zone: str) -> Times:
    """The offset without daylight saving in each time's year, in either hemisphere."""
    january = np.asarray(wall).astype("M8[us]").astype("M8[Y]").astype("M8[us]").astype(np.int64)
    july = january + 182 * DAY
    return np.asarray(np.minimum(to_wall(january, zone) - january, to_wall(july, zone) - july))


def years(times: Times) -> Times:
    return times.astype("M8[us]").astype("M8[Y]").astype(np.int64) + 1970


def _rules(times: Times, zone: str) -> tuple[Times, Times]:
    """The instants near these times at which the offset changes, and the offsets around them."""
    if (fixed := fixed_offset(zone)) is not None or not np.size(times):
        return np.zeros(0, np.int64), np.array([fixed or 0])
    ends = years(np.array([np.min(times) - DAY, np.max(times) + DAY]))
    first, last = ends.clip(1800, 3000).tolist()  # no place had a zone before
    changes = [second for year in range(first, last + 1) for second in _changes(zone, year)]
    rules = named(zone)
    offsets = [_offset(rules, second) for second in (_new_year(first), *changes)]
    return np.array(changes, np.int64) * MICROS_PER_SECOND, np.array(offsets, np.int64)


@lru_cache(4_096)
def _changes(zone: str, year: int) -> list[int]:
    """The seconds of a year at which the offset changes. None has lasted under three days."""
    rules, start, stop = named(zone), _new_year(year), _new_year(year + 1)
    probes = [(at, _offset(rules, at)) for at in (*range(start, stop, 3 * 86_400), stop)]
    return [
        low + bisect_left(range(low, high), True, key=lambda at: _offset(rules, at) != old)
        for (low, old), (high, new) in pairwise(probes)
        if old != new
    ]


def _new_year(year: int) -> int:
    return int(datetime(year, 1, 1, tzinfo=UTC).timestamp())


def _offset(rules: tzinfo, second: int) -> int:
    offset = (_EPOCH + timedelta(seconds=second)).astimezone(rules).utcoffset()
    return (offset or timedelta()) // _MICROSECOND
