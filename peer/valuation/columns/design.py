"""The inputs of the regression: the learner's own columns and bought ones, at their lags."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from peer.base.types import Floats, Times
from peer.valuation.columns.align import Signal
from peer.valuation.columns.lags import Lags


@dataclass(frozen=True)
class Design:
    """Builds inputs for any times, so that fitting, forecasting and auditing share one rule."""

    own: Signal  # the target, the learner's features, and last any existing forecast
    lags: Lags
    centre: Floats  # of each of `own`'s columns
    scale: Floats

    @property
    def own_width(self) -> int:
        return len(self.lags.target) + len(self.centre)

    def width(self, bought: Signal) -> int:
        return int(len(self.lags.in_time(bought.delay, self.own.step)) * bought.values.shape[1])

    def own_inputs(self, times: Times) -> Floats:
        """A constant, the lagged target and the other columns. A gap holds the last known value."""
        lagged = self._target.latest(self.own.moments_before(times, self.lags.target))[..., 0]
        features = self._features.latest(self._feature_moments(times))
        inputs = [np.ones(len(times)), lagged, features, self._existing.latest(times)]
        return np.asarray(np.nan_to_num(np.column_stack(inputs)))

    def target(self, times: Times) -> Floats:
        """The standardised target, or NaN where it is not known."""
        return self._target.latest(times, within=1)[:, 0]

    def moments(self, times: Times, delay: int) -> Times:
        """When bought columns that are published with this delay are read [time, lag]."""
        return self.own.moments_before(times, self.lags.in_time(delay, self.own.step))

    def inputs(self, times: Times, bought: Sequence[Signal]) -> Floats:
        """Own inputs, then each bought signal's, lag by lag. Bought signals must be centred."""
        moments = {delay: self.moments(times, delay) for delay in {s.delay for s in bought}}
        parts = [
            signal.read(moments[signal.delay], self.own.step).reshape(-1, self.width(signal))
            for signal in bought
        ]
        return np.asarray(np.nan_to_num(np.hstack([self.own_inputs(times), *parts]), copy=False))

    def allows(self, times: Times) -> NDArray[np.bool_]:
        """Whether the learner's data reaches far enough, both ways, for its own inputs."""
        allowed = np.ones(len(times), np.bool_)
        if self.lags.target:
            known = self.known_times
            ends = self.own.moments_before(times, [max(self.lags.target), min(self.lags.target)])
            allowed &= (ends[:, 0] >= known[0]) & (ends[:, 1] <= known[-1])
        if self._features.values.shape[1]:
            moments = self._feature_moments(times)
            allowed &= (moments >= self.own.times[0]) & (moments <= self.own.times[-1])
        if self.lags.has_baseline:  # a forecast for another time cannot stand in for a missing one
            allowed &= ~np.isnan(self._existing.latest(times, within=1)[:, 0])
        return allowed

    def _feature_moments(self, times: Times) -> Times:
        return self.own.moments_before(times, [self.lags.features])[:, 0]

    @cached_property
    def known_times(self) -> Times:
        """The times at which the target is known."""
        return self.own.times[~np.isnan(self.own.values[:, 0])]

    @cached_property
    def _target(self) -> Signal:
        return self._standardised(slice(0, 1))

    @cached_property
    def _features(self) -> Signal:
        return self._standardised(slice(1, len(self.centre) - self.lags.has_baseline))

    @cached_property
    def _existing(self) -> Signal:
        return self._standardised(slice(len(self.centre) - self.lags.has_baseline, None))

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
