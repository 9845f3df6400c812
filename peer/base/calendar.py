"""What one step of a series is: a fixed length, a business day or some calendar months."""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from peer.base import zones
from peer.base.archive import archived
from peer.base.limits import MICROS_PER_SECOND
from peer.base.text import counted
from peer.base.types import Times
from peer.base.zones import DAY

EVERY_DAY = "1111111"
TIME_OF_DAY = re.compile(r"([01][0-9]|2[0-3]):[0-5][0-9]")
_DAYS_A_MONTH = 30.436875
_HOUR = DAY // 24
_UNITS = {
    "day": DAY,
    "hour": _HOUR,
    "minute": _HOUR // 60,
    "second": MICROS_PER_SECOND,
    "microsecond": 1,
}
_SPELT = re.compile(
    r"(?:months=(?P<months>[1-9]\d{0,3}) (?P<ends>ends )?|weekdays=(?P<weekdays>(?=0*1)[01]{7}) )?"
    r"(?P<dates>dates )?(?:zone=(?P<zone>[\w/+:-]{1,64}) )?",
    re.ASCII,
)


@dataclass(frozen=True)
class Calendar:
    """Rows whole local days apart are kept at the winter offset of `zone` all year.

    Such a time is never before the row's true instant, and at most daylight saving after it.
    """

    step: int  # microseconds; for months, their mean length in whole days
    months: int = 0  # in one step
    month_ends: bool = False  # the rows are stamped on each month's last day
    weekdays: str = EVERY_DAY  # from Monday, a 1 for each day that has rows
    dates: bool = False  # the rows have no time of day, and so meet other dates in any zone
    zone: str = "UTC"

    @staticmethod
    def step_of(months: int) -> int:
        return round(months * _DAYS_A_MONTH) * DAY

    def shift(self, times: Times, steps: ArrayLike) -> Times:
        """The times so many steps later, or earlier if negative. The two are broadcast."""
        steps = np.asarray(steps, np.int64)
        if not self.months and self.weekdays == EVERY_DAY:
            return np.asarray(times + steps * self.step)
        days, clock = np.divmod(self.wall(times), DAY)
        dates = days.astype("M8[D]")
        moved = self._by_months(dates, steps) if self.months else self._by_days(dates, steps)
        return np.where(steps == 0, times, self.from_wall(moved.astype(np.int64) * DAY + clock))

    def wall(self, times: Times) -> Times:
        """The times on the rows' own clock. A date is then the same number in every zone."""
        near = times + zones.winter_offsets(times, self.zone)
        return times + zones.winter_offsets(near, self.zone)

    def from_wall(self, wall: Times) -> Times:
        return wall - zones.winter_offsets(wall, self.zone)

    def instants(self, times: Times) -> Times:
        """When the rows were truly stamped: in summer, earlier than their times."""
        if zones.fixed_offset(self.zone) is not None:
            return times
        return np.minimum(zones.from_wall(self.wall(times), self.zone)[0], times)

    def spelt(self) -> str:
        """All but the step, as text to store or send. It is empty for a fixed step in UTC."""
        words = {
            f"months={self.months}": self.months,
            "ends": self.month_ends,
            f"weekdays={self.weekdays}": self.weekdays != EVERY_DAY,
            "dates": self.dates,
            f"zone={self.zone}": self.zone != "UTC",
        }
        return " ".join(word for word, applies in words.items() if applies)

    @classmethod
    def parse(cls, step: int, spelt: str) -> Self:
        """The inverse of `spelt`. Any other text raises ValueError."""
        match = _SPELT.fullmatch(spelt and f"{spelt} ")
        if not match:
            raise ValueError("it is not a calendar")
        months, weekdays = int(match["months"] or 0), match["weekdays"] or EVERY_DAY
        if (months and step != cls.step_of(months)) or (match["weekdays"] and step != DAY):
            raise ValueError("the calendar does not fit the step")
        if spelt and step % DAY:
            raise ValueError("only rows that are whole days apart have a calendar")
        zones.named(zone := match["zone"] or "UTC")
        return cls(step, months, bool(match["ends"]), weekdays, bool(match["dates"]), zone)

    def __str__(self) -> str:
        if self.months:
            named = {1: "1 month", 3: "1 quarter", 12: "1 year"}
            return named.get(self.months, f"{self.months} months")
        if self.weekdays == EVERY_DAY:
            return spell_length(self.step)
        names = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
        off = [name for name, bit in zip(names, self.weekdays, strict=True) if bit == "0"]
        return f"1 business day (no {', '.join(off)})"

    def _by_months(self, dates: np.ndarray, steps: Times) -> np.ndarray:
        month = dates.astype("M8[M]")
        moved = month + steps * self.months
        last = (moved + 1).astype("M8[D]") - 1
        same_day = np.minimum(moved.astype("M8[D]") + (dates - month.astype("M8[D]")), last)
        is_end = self.month_ends & ((dates + 1).astype("M8[M]") != month)
        return np.asarray(np.where(is_end, last, same_day))

    def _by_days(self, dates: np.ndarray, steps: Times) -> np.ndarray:
        # From a day off, one step reaches the nearest business day on that side.
        later = np.busday_offset(dates, steps, "backward", self.weekdays)
        earlier = np.busday_offset(dates, steps, "forward", self.weekdays)
        return np.asarray(np.where(steps > 0, later, earlier))


@archived("Gate")
@dataclass(frozen=True)
class Gate:
    """A time of day at which all of the next day is issued. Its times are true instants."""

    at: str  # such as "09:00"
    zone: str

    def __post_init__(self) -> None:
        if not TIME_OF_DAY.fullmatch(self.at):
            raise ValueError("it is no time of day")
        zones.named(self.zone)

    def before(self, times: Times) -> Times:
        """When each time is issued."""
        return self._on(self._days(times) - 1, self._offset)

    def on_day_of(self, times: Times) -> Times:
        return self._on(self._days(times), self._offset)

    def through(self, moments: Times) -> Times:
        """The last instant that has been issued by each moment."""
        days = self._days(moments) + (moments >= self.on_day_of(moments))
        return self._on(days + 1, 0) - 1

    @property
    def leads(self) -> tuple[int, int]:
        """Bounds on the time from an issue to what it covers, whenever the clocks change."""
        slack = _HOUR * (zones.fixed_offset(self.zone) is None)
        return max(DAY - self._offset - slack, 1), 2 * DAY - self._offset + slack - 1

    @property
    def _offset(self) -> int:
        return int(self.at[:2]) * _HOUR + int(self.at[3:]) * _UNITS["minute"]

    def _days(self, times: Times) -> Times:
        return zones.to_wall(times, self.zone) // DAY

    def _on(self, days: Times, offset: int) -> Times:
        return zones.from_wall(days * DAY + offset, self.zone)[0]

    def __str__(self) -> str:
        return f"{self.at} ({self.zone})"


def spell_length(micros: int) -> str:
    unit = next(unit for unit, size in _UNITS.items() if micros % size == 0)
    count = micros // _UNITS[unit]
    return counted(count, unit)
