"""Telling a tick that is on time from one of a backlog.

A learner's rows may always come two days after their times, and a replay's come years after. So a
tick is judged by its lag behind the clock, beside the lag that this market usually has.
"""

from dataclasses import dataclass

from peer.base import limits

_SLACK = 60 * limits.MICROS_PER_SECOND
_REPLAY_LAG = 31 * 86_400 * limits.MICROS_PER_SECOND


@dataclass
class Pace:
    """Lags, in microseconds."""

    usual: int  # of the last timely tick
    last: int

    def is_replay(self, lag: int, step: int) -> bool:
        return min(lag, self.usual) > _REPLAY_LAG + 3 * step

    def keeps_up(self, lag: int, step: int, lead: int) -> bool:
        """Whether a tick comes before the target that it forecasts, `lead` on, usually would.

        Ticks that neither catch up nor fall behind show that the usual lag has changed.
        """
        is_steady = 2 * abs(lag - self.last) < step
        return is_steady or lag - self.usual < max(lead, _SLACK) or self.is_replay(lag, step)

    def note(self, lag: int, *, is_timely: bool) -> None:
        self.last = lag
        if is_timely:
            self.usual = lag
