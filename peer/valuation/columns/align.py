"""Reading a series at another's times. No value stamped after the moment asked for is used."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from peer.base.types import Floats, Times

# A model bridges this many missing steps with the last value, and longer gaps with the mean.
_BRIDGED_STEPS = 2


@dataclass(frozen=True)
class Signal:
    """Values [row, column] at sorted times, with NaN for an empty cell."""

    times: Times
    values: Floats
    step: int
    delay: int = 0  # from a row's time to its publication

    def moments_before(self, times: Times, lags: Sequence[int]) -> Times:
        """The moments [time, lag] that lie so many of this signal's steps back.

        Each snaps to a row within half a step, since months and local days vary in length.
        """
        moments = times[:, None] - np.array(lags, np.int64) * self.step
        after = np.searchsorted(self.times, moments).clip(max=len(self.times) - 1)
        earlier, later = self.times[(after - 1).clip(min=0)], self.times[after]
        nearest = np.where(moments - earlier <= later - moments, earlier, later)
        snaps = (2 * np.abs(nearest - moments) < self.step) & (nearest <= times[:, None])
        return np.where(snaps, nearest, moments)

    def latest(self, moments: Times, within: int | None = None) -> Floats:
        """Each column's last value [..., column], if it is less than `within` old."""
        found = np.full((*moments.shape, self.values.shape[1]), np.nan)
        for column, (times, values) in enumerate(self._present):
            if len(times):
                last = np.searchsorted(times, moments, "right") - 1
                fresh = last >= 0
                if within is not None:
                    fresh &= moments - times[last] < within
                found[..., column] = np.where(fresh, values[last], np.nan)
        return found

    def span(self, moments: Times, step: int) -> tuple[Times, Times]:
        """The first and past-the-last row that a reader with this step sees at each moment."""
        stop = np.searchsorted(self.times, moments, "right")
        start = np.searchsorted(self.times, moments - max(step, self.step), "right")
        return (start if self._is_finer(step) else np.maximum(start, stop - 1)), stop

    def read(self, moments: Times, step: int) -> Floats:
        """Values [..., column] for a reader with this step: a finer signal's mean over it."""
        if not self._is_finer(step):
            return self.latest(moments, max(step, self.step))
        start, stop = self.span(moments, step)
        sums, counts = self._running
        seen = counts[stop] - counts[start]
        return np.asarray((sums[stop] - sums[start]) / np.where(seen > 0, seen, np.nan))

    def bridged(self, moments: Times, step: int) -> Floats:
        """As `read`, with short gaps filled by the value before them."""
        values = self.read(moments, step)
        gaps = np.isnan(values).any(axis=-1)
        earlier = self.latest(moments[gaps], (1 + _BRIDGED_STEPS) * max(step, self.step))
        values[gaps] = np.where(np.isnan(values[gaps]), earlier, values[gaps])
        return values

    def _is_finer(self, step: int) -> bool:
        return 2 * self.step <= step

    @cached_property
    def _present(self) -> list[tuple[Times, Floats]]:
        return [
            (self.times[~np.isnan(column)], column[~np.isnan(column)]) for column in self.values.T
        ]

    @cached_property
    def _running(self) -> tuple[Floats, Times]:
        padded = np.pad(self.values, ((1, 0), (0, 0)), constant_values=np.nan)
        return np.nancumsum(padded, axis=0), np.cumsum(~np.isnan(padded), axis=0)
