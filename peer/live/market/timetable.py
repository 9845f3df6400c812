"""When a listing's rows are due, on its calendar and the learner's."""

from bisect import bisect_right

import numpy as np

from peer.base.calendar import Calendar
from peer.live.forecast.state import LiveListing, OwnSeries

# A logger may stamp a row this share of a step after its round time.
_JITTER = 0.05


def meeting(moment: int, own: Calendar, other: Calendar) -> int:
    """The latest stamp of another series that stands for one of the learner's moments."""
    if own.dates and other.dates:
        moment = int(other.from_wall(own.wall(np.array([moment])))[0])
    return moment + _slack(own, other)


def _slack(own: Calendar, other: Calendar) -> int:
    return int(_JITTER * min(own.step, other.step))


class Timetable:
    def __init__(self, own: OwnSeries, sold: LiveListing) -> None:
        listed = sold.description
        self._own, self._behind, self._anchor = own, sold.behind, listed.last_time
        self._calendar = Calendar.parse(listed.step, listed.spacing)
        self.slack = _slack(own.calendar, self._calendar)

    def due(self, tick: int) -> int:
        """The newest time that a tick reads."""
        return meeting(self._own.shift(tick, -self._behind), self._own.calendar, self._calendar)

    def slot(self, time: int) -> int:
        """The number of the seller's step that is nearest to a time."""
        return self.last_slot(time + self._calendar.step // 2)

    def last_slot(self, time: int) -> int:
        """The number of the seller's last step that is no later than a time."""
        calendar, anchor = self._calendar, np.array([self._anchor])
        steps = (time - self._anchor) // calendar.step
        if not calendar.spelt():
            return steps
        slots = range(-abs(steps) * 9 // 8 - 2, abs(steps) * 9 // 8 + 3)
        return slots[bisect_right(slots, time, key=lambda n: calendar.shift(anchor, n)[0]) - 1]
