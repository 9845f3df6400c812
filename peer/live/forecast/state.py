"""All that a live market remembers, but for its fitted models. None of it grows with the ticks.

`Setup` changes when a period does, and `Now` at every tick. Values are in their own units.
"""

import base64
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any, Self

import numpy as np
from pydantic import PlainSerializer, PlainValidator

from peer.base.calendar import Calendar
from peer.base.types import Floats, Times
from peer.kinds.columns import wire
from peer.kinds.columns.align import Signal
from peer.kinds.columns.codes import Codebook
from peer.learner.results import TracePoint
from peer.live.forecast.pace import Pace
from peer.live.forecast.tally import Tally
from peer.v1 import market_pb2 as pb

# A logger's jitter is told from the stamps of a few rows.
_FEWEST_ROWS = 8


def _spell(array: Floats) -> tuple[tuple[int, ...], str]:
    return array.shape, base64.b64encode(array.astype("<f8").tobytes()).decode()


def read_array(spelt: Any) -> Floats:
    return np.frombuffer(base64.b64decode(spelt[1]), "<f8").reshape(spelt[0])


Array = Annotated[Floats, PlainValidator(read_array), PlainSerializer(_spell)]
Stamps = Annotated[
    Times,
    PlainValidator(lambda times: np.array(times, np.int64)),
    PlainSerializer(lambda times: times.tolist()),
]


@dataclass(frozen=True)
class Recent:
    """The rows of a series that a forecast may still read, by rising time."""

    times: Stamps
    values: Array

    @classmethod
    def none(cls, columns: int) -> Self:
        return cls(np.zeros(0, np.int64), np.zeros((0, columns)))

    def updated(self, times: Times, values: Floats) -> Self:
        """With these sorted rows. An empty cell is no news, and any other replaces its like."""
        if not len(self.times) or not len(times) or times[0] > self.times[-1]:
            return type(self)(np.append(self.times, times), np.vstack([self.values, values]))
        merged = np.union1d(self.times, times)
        table = np.full((len(merged), values.shape[1]), np.nan)
        table[merged.searchsorted(self.times)] = self.values
        places = merged.searchsorted(times)
        table[places] = np.where(np.isnan(values), table[places], values)
        return type(self)(merged, table)

    def since(self, oldest: int) -> Self:
        """Of the earlier rows, only those that hold a column's last value."""
        start = min(int(self.times.searchsorted(oldest)), len(self.times) - _FEWEST_ROWS)
        if start <= 0:
            return self
        kept = np.arange(len(self.times)) >= start
        kept[start - 1 - np.isnan(self.values[:start][::-1]).argmin(axis=0)] = True
        return type(self)(self.times[kept], self.values[kept])


@dataclass(frozen=True)
class OwnSeries:
    """How the learner's rows are read and scored."""

    task: dict[str, Any]  # the settings that the models are for
    names: list[str]
    step: int
    spacing: str = ""
    categories: dict[str, tuple[str, ...]] = field(default_factory=dict)
    metric: str = "mse"
    extremes: list[list[float]] = field(default_factory=list)  # the history's least, then greatest

    @cached_property
    def calendar(self) -> Calendar:
        return Calendar.parse(self.step, self.spacing)

    def shift(self, time: int, steps: int) -> int:
        return int(self.calendar.shift(np.array([time]), steps)[0])


@dataclass(frozen=True)
class LiveListing:
    """A listing that has been on a shortlist, whether or not it is under contract."""

    name: str
    seller: str
    listed: bytes  # the Listing, as last seen
    shares: Array  # of its levels, as its held rows show them
    behind: int  # the learner's steps from a tick back to the newest moment that it reads
    listed_in: int = 0  # the last period that had it on the shortlist
    strikes: int = 0
    rests_through: int = 0  # the last period that it sits out

    @cached_property
    def listing(self) -> pb.Listing:
        return pb.Listing.FromString(self.listed)

    @cached_property
    def description(self) -> wire.Description:
        return wire.unpack_description(self.listing)

    def signal(self, rows: Recent) -> Signal:
        listed = self.description
        return Signal(rows.times, rows.values, listed.step, listed.delay, listed.spacing)

    def book(self, rung: float) -> Codebook:
        return replace(self.description.codebooks()[rung], shares=self.shares)


@dataclass(frozen=True)
class Period:
    id: str
    number: int
    after: int  # its ticks are later than this
    through: int
    began_at: int  # by the clock
    value: float
    budget: float


@dataclass(frozen=True)
class Struck:
    """What the last negotiation ended on."""

    period: Period
    offers: dict[str, bytes]  # each PriceOffer that was signed, by the key of its listing


@dataclass
class Setup:
    own: OwnSeries
    listings: dict[str, LiveListing] = field(default_factory=dict)
    period: Period | None = None
    periods: int = 0
    rounds: int | None = None  # None until this period is negotiated
    struck: Struck | None = None


@dataclass
class Tab:
    """What one live contract has earned so far."""

    deal: str
    cursor: int  # the last row that came
    late_through: int  # the rows up to here are past their deadline
    ticks: int = 0
    late: int = 0
    shapley: float = 0  # the loss that it removed
    shapley_variance: float = 0


@dataclass
class Pending:
    """A forecast whose target is not known yet. Each pair is the own model's, then the market's."""

    time: int
    outputs: list[list[float]]  # a pair: the point forecast, then the task's quantiles
    interval: list[float]
    players: list[list[str]]  # each seller's listings
    # As `coalitions.removed` takes them:
    shares: list[list[float]]
    outcomes: list[list[float]] = field(default_factory=list)
    # What the corrections learn from, unless the models have been refitted since:
    inputs: list[float] = field(default_factory=list)
    fitted: list[float] = field(default_factory=list)  # a pair of uncorrected forecasts
    is_timely: bool = True  # else it only trains the models


@dataclass
class Horizon:
    """What one horizon has learnt since its models were fitted."""

    grams: list[Array] = field(default_factory=list)  # of the own correction, then the market's
    # The widths of the own quantiles, the market's and the interval, over the fitted ones.
    stretches: list[float] = field(default_factory=lambda: [1.0, 1.0, 1.0])
    pending: list[Pending] = field(default_factory=list)


@dataclass
class Now:
    time: int  # of the newest tick
    pace: Pace
    own: Recent
    horizons: list[Horizon]
    bought: dict[str, Recent] = field(default_factory=dict)
    contracts: dict[str, Tab] = field(default_factory=dict)
    ticks: int = 0  # the timely ones. This and the rest are of the period under way
    tally: Tally = field(default_factory=Tally)
    traced: Tally = field(default_factory=Tally)  # since the last point of the trace
    trace: list[TracePoint] = field(default_factory=list)
