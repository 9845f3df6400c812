"""The last few values of a series, read one at a time by the rules of `Signal`."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass
class Track:
    """One column's values, by rising time. Empty cells are left out."""

    times: list[int]
    values: list[float]

    def put(self, time: int, value: float) -> None:
        """A second value for a time replaces the first."""
        if not math.isnan(value):
            start, stop = bisect_left(self.times, time), bisect_right(self.times, time)
            self.times[start:stop], self.values[start:stop] = [time], [value]

    def trim(self, oldest: int) -> None:
        """Forget what no moment from `oldest` on could read."""
        stale = max(bisect_right(self.times, oldest) - 1, 0)
        del self.times[:stale], self.values[:stale]

    def latest(self, moment: int, within: float = math.inf) -> float:
        last = bisect_right(self.times, moment) - 1
        return self.values[last] if last >= 0 and moment - self.times[last] < within else math.nan

    def read(self, moment: int, step: int, reader_step: int) -> float:
        """The value for a reader with another step: a finer series' mean over that step."""
        if 2 * step > reader_step:
            return self.latest(moment, max(step, reader_step))
        start = bisect_right(self.times, moment - reader_step)
        values = self.values[start : bisect_right(self.times, moment)]
        return sum(values) / len(values) if values else math.nan

    def snapped(self, moment: int, step: int) -> int:
        """The time of the nearest value within half a step, or else the moment itself."""
        after = bisect_left(self.times, moment)
        near = self.times[max(after - 1, 0) : after + 1]
        nearest = min(near, key=lambda time: abs(time - moment), default=moment)
        return nearest if 2 * abs(nearest - moment) < step else moment


def tracks(columns: int) -> list[Track]:
    return [Track([], []) for _ in range(columns)]


def put_row(columns: Sequence[Track], time: int, values: Sequence[float]) -> None:
    for track, value in zip(columns, values, strict=True):
        track.put(time, value)
