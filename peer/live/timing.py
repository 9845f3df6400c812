"""When things are on time: a listing's rows by the learner's calendar, and ticks by the clock."""

from bisect import bisect_right
from dataclasses import dataclass

import numpy as np

from peer.base import limits
from peer.base.calendar import Calendar
from peer.base.zones import DAY
from peer.kinds.columns.wire import Description

# A logger may stamp a row this share of a step after its round time.
_JITTER = 0.05
_MINUTE = 60 * limits.MICROS_PER_SECOND
_REPLAY_LAG = 31 * DAY


def meeting(moment: int, own: Calendar, other: Calendar) -> int:
    """The latest stamp of another series that stands for one of the learner's moments."""
    if own.dates and other.dates:
        moment = int(other.from_wall(own.wall(np.array([moment])))[0])
    return moment + _slack(own, other)


def _slack(own: Calendar, other: Calendar) -> int:
    return int(_JITTER * min(own.step, other.step))


class Timetable:
    """A tick reads a listing up to `behind` of the learner's steps before it."""

    def __init__(self, own: Calendar, listed: Description, behind: int) -> None:
        self._own, self._behind, self._anchor = own, behind, listed.last_time
        self._calendar = Calendar.parse(listed.step, listed.spacing)
        self._gate = listed.gate
        self.slack = _slack(own, self._calendar)

    def due(self, tick: int) -> int:
        """The newest time that a tick reads."""
        moment = int(self._own.shift(np.array([tick]), -self._behind)[0])
        due = meeting(moment, self._own, self._calendar)
        if gate := self._gate:  # the last row of the last day that is out
            return min(due, int(gate.through(self._own.instants(np.array([tick])))[0]))
        return due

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


@dataclass
class Pace:
    """Tells a tick that is on time from one of a backlog, by lags behind the clock.

    A learner's rows may always come two days after their times, and a replay's come years after.
    So a tick's lag is set beside the lag that this market usually has.
    """

    usual: int  # of the last timely tick, in microseconds
    last: int

    def is_replay(self, lag: int, step: int) -> bool:
        return min(lag, self.usual) > _REPLAY_LAG + 3 * step

    def keeps_up(self, lag: int, step: int, lead: int) -> bool:
        """Whether a tick comes before the target that it forecasts, `lead` on, usually would.

        Ticks that neither catch up nor fall behind show that the usual lag has changed.
        """
        is_steady = 2 * abs(lag - self.last) < step
        return is_steady or lag - self.usual < max(lead, _MINUTE) or self.is_replay(lag, step)

    def note(self, lag: int, *, is_timely: bool) -> None:
        self.last = lag
        if is_timely:
            self.usual = lag
