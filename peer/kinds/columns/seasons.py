"""What the calendar tells for nothing: the time of day, the day of the week and of the year."""

import numpy as np

from peer.base import zones
from peer.base.calendar import Calendar
from peer.base.types import Floats, Times
from peer.base.zones import DAY

_YEAR = round(365.2425 * DAY)
# A season is used if the rows are at most half of it apart, and span it so many times. With less,
# the date would stand for the trend.
_SEASONS = {"day": (DAY, 3), "week": (7 * DAY, 3), "year": (_YEAR, 1.5)}
_MONDAY = 4 * DAY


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
