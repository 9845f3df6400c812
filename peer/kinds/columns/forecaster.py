"""The one way from series to forecasts, for scoring, `predict`, backtests and ticks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from peer.base.archive import archived
from peer.base.types import Floats, Times
from peer.base.zones import DAY
from peer.kinds.columns.align import Signal
from peer.kinds.columns.inputs import Inputs, Published
from peer.models.linear import Indices
from peer.models.model import Model

# A feature that lies this many times its training range outside that range is as good as missing.
_STRAY_RANGES = 3
# A listing's means reach so far back, and forward if it is known ahead, in hours or else in steps.
# A mean of several days is so smooth that trees take it for the date, and recall the past by it.
_PAST_MEANS, _LATER_MEANS = (3, 12, 24), (3, 12)
_PAST_STEPS, _LATER_STEPS = (3, 7), (1, 3)
_ROWS_AT_ONCE = 2**14  # a long series' whole matrix would take hundreds of megabytes


def lags_read(inputs: Inputs, own: Signal, listed: Published) -> tuple[int, ...]:
    """A listing's lags, and then the ends of its means, which show what noisy cells cannot."""
    lags = inputs.lags_of(listed, own)
    if not (lags and inputs.finds):
        return lags
    per_hour = DAY / 24 / own.step
    past, later = (
        [round(hours * per_hour) for hours in lengths] if per_hour >= 1 else steps
        for lengths, steps in ((_PAST_MEANS, _PAST_STEPS), (_LATER_MEANS, _LATER_STEPS))
    )
    ends = {lags[0] + length - 1 for length in past}
    if listed.delay < 0 and (soonest := inputs.soonest(listed, own)) < lags[0] <= 0:
        ends |= {max(lags[0] - length, soonest) for length in later}
    return *lags, *sorted(ends)


@archived("Supply")
@dataclass(frozen=True)
class BoughtLags:
    """How one listing is read."""

    lags: tuple[int, ...]
    columns: int
    means: int = 0  # so many of the last `lags` each stand for the mean from the first lag to it

    @classmethod
    def of(cls, inputs: Inputs, own: Signal, signal: Signal) -> "BoughtLags":
        lags = lags_read(inputs, own, signal)
        return cls(lags, signal.values.shape[1], len(lags) - len(inputs.lags_of(signal, own)))

    def read(self, inputs: Inputs, own: Signal, signal: Signal, times: Times) -> Floats:
        values = inputs.bought(own, signal, self.lags[: len(self.lags) - self.means], times)
        if not self.means:
            return values
        means = inputs.means(own, signal, self.lags[:1] + self.lags[-self.means :], times)
        # Otherwise a seller that is out would be read for days, by its means alone.
        means[np.isnan(values).all(axis=1)] = np.nan
        return np.hstack([values, means])


class Forecasts(NamedTuple):
    """Outputs [time, output] are the point forecast, and then any quantiles."""

    alone: Floats
    market: Floats
    used: NDArray[np.bool_]  # [time, supply]: whether any value of it was read


@archived("Reader")
@dataclass(frozen=True)
class Regressors:
    """Builds one horizon's matrix: the learner's inputs, then each supply's."""

    inputs: Inputs
    supplies: Mapping[str, BoughtLags]

    def read(self, own: Signal, bought: Mapping[str, Signal], times: Times) -> Floats:
        """Bought values are in their own units. A supply that is not in `bought` is missing."""
        parts = [self.inputs.own(own, times)]
        for name, supply in self.supplies.items():
            if name in bought:
                parts.append(supply.read(self.inputs, own, bought[name], times))
            else:
                parts.append(np.full((len(times), len(supply.lags) * supply.columns), np.nan))
        return np.hstack(parts)

    def memory(self, step: int) -> int:
        """The longest lag of anything that it reads."""
        lags = (self.inputs.furthest + lag for each in self.supplies.values() for lag in each.lags)
        return max([self.inputs.memory(step), *lags])

    def owners(self, width: int) -> Indices:
        """The place of each input's supply, or -1 for the learner's own."""
        widths = [len(supply.lags) * supply.columns for supply in self.supplies.values()]
        return np.repeat(np.arange(-1, len(widths)), [width - sum(widths), *widths])


@archived("Forecaster")
@dataclass(frozen=True)
class Forecaster:
    """One horizon's two models. Where no bought value is there, the learner's own speaks."""

    reader: Regressors
    alone: Model
    market: Model | None  # none if bought data did not help
    limits: Floats  # [2, feature input]: the least and greatest values that are believed
    weight: float = 1  # of its losses, so that each of several targets counts alike

    @property
    def listings(self) -> tuple[str, ...]:
        """The names of those that it reads."""
        return tuple(self.reader.supplies) if self.market else ()

    def forecast(self, own: Signal, bought: Mapping[str, Signal], times: Times) -> Forecasts:
        parts = np.array_split(times, 1 + len(times) // _ROWS_AT_ONCE)
        made = (self.predict(self.reader.read(own, bought, some)) for some in parts)
        return Forecasts(*map(np.vstack, zip(*made, strict=True)))

    def predict(self, x: Floats) -> Forecasts:
        """From rows that the reader built. Set a supply's inputs to NaN to do without it."""
        x = self.believed(x)
        alone = self.alone.predict(x[:, : np.sum(self.reader.owners(x.shape[1]) < 0)])
        return Forecasts(alone, *self.improved(x, alone))

    def improved(self, x: Floats, alone: Floats) -> tuple[Floats, NDArray[np.bool_]]:
        """The market's outputs for `believed` rows, and the supplies that each one used."""
        used = np.zeros((len(x), len(self.reader.supplies)), np.bool_)
        market = alone.copy()
        if (model := self.market) and self.reader.supplies:
            owners = self.reader.owners(x.shape[1])
            starts = np.searchsorted(owners, np.arange(used.shape[1]))
            used = np.logical_or.reduceat(~np.isnan(x), starts, axis=1)
            if (rows := used.any(axis=1)).any():
                market[rows] = model.predict(x[rows])
        return market, used

    def believed(self, x: Floats) -> Floats:
        """The rows with NaN for each stray feature. If there is none, they are not copied."""
        places = self.reader.inputs.feature_places
        if (stray := (x[:, places] < self.limits[0]) | (x[:, places] > self.limits[1])).any():
            x = x.copy()
            x[:, places][stray] = np.nan
        return x


def limits_of(inputs: Inputs, x: Floats) -> Floats:
    features = x[:, inputs.feature_places]
    low, high = np.fmin.reduce(features), np.fmax.reduce(features)
    return np.array([low - _STRAY_RANGES * (high - low), high + _STRAY_RANGES * (high - low)])
