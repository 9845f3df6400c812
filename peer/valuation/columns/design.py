"""The inputs of the regression: the learner's own columns and bought ones, at their lags."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from peer.valuation.columns.align import Signal
from peer.valuation.columns.codes import Floats, Times


@dataclass(frozen=True)
class Design:
    """Builds inputs for any times, so that fitting, forecasting and auditing share one rule."""

    own: Signal  # the target, then the learner's features
    own_lags: Sequence[int]
    lags: Sequence[int]
    centre: Floats  # of each of `own`'s columns
    scale: Floats

    @property
    def own_width(self) -> int:
        return len(self.own_lags) + len(self.centre)

    def own_inputs(self, times: Times) -> Floats:
        """A constant, the lagged target and the features. A gap holds the last known value."""
        lagged = self._target.latest(self.own.moments_before(times, self.own_lags))[..., 0]
        features = self._features.latest(times)
        return np.asarray(np.nan_to_num(np.column_stack([np.ones(len(times)), lagged, features])))

    def target(self, times: Times) -> Floats:
        """The standardised target, or NaN where it is not known."""
        return self._target.latest(times, within=1)[:, 0]

    def moments(self, times: Times) -> Times:
        """When bought columns are read [time, lag]."""
        return self.own.moments_before(times, self.lags)

    def inputs(self, times: Times, bought: Sequence[Signal]) -> Floats:
        """Own inputs, then each bought signal's, lag by lag. Bought signals must be centred."""
        moments = self.moments(times)
        parts = [signal.bridged(moments, self.own.step) for signal in bought]
        flat = [part.reshape(-1, part.shape[1] * part.shape[2]) for part in parts]
        return np.asarray(np.nan_to_num(np.hstack([self.own_inputs(times), *flat]), copy=False))

    def allows(self, times: Times) -> NDArray[np.bool_]:
        """Whether the learner's data reaches far enough, both ways, for its own inputs."""
        allowed = np.ones(len(times), np.bool_)
        if self.own_lags:
            known = self.known_times
            ends = self.own.moments_before(times, [max(self.own_lags), min(self.own_lags)])
            allowed &= (ends[:, 0] >= known[0]) & (ends[:, 1] <= known[-1])
        if self.own.values.shape[1] > 1:
            allowed &= times <= self.own.times[-1]
        return allowed

    @cached_property
    def known_times(self) -> Times:
        """The times at which the target is known."""
        return self.own.times[~np.isnan(self.own.values[:, 0])]

    @cached_property
    def _target(self) -> Signal:
        return self._standardised(slice(0, 1))

    @cached_property
    def _features(self) -> Signal:
        return self._standardised(slice(1, None))

    def _standardised(self, columns: slice) -> Signal:
        values = (self.own.values[:, columns] - self.centre[columns]) / self.scale[columns]
        return Signal(self.own.times, values, self.own.step)


def centre_and_scale(signal: Signal, until: int) -> tuple[Floats, Floats]:
    """Each column's mean and standard deviation up to a time; 0 and 1 where there is none."""
    values = signal.values[: np.searchsorted(signal.times, until, "right")]
    counts = np.maximum((~np.isnan(values)).sum(axis=0), 1)
    centre = np.nansum(values, axis=0) / counts
    scale = np.sqrt(np.nansum((values - centre) ** 2, axis=0) / counts)
    return centre, np.where(scale > 1e-13 * np.abs(centre), scale, np.maximum(np.abs(centre), 1))
