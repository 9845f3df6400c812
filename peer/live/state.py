"""All that a market remembers, but for its models and rows. None of it grows with the ticks.

`Setup` changes when a period does, and `Progress` at every tick. Values are in their own units.
The names of the fields are the stored format.
"""

import base64
import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import PlainSerializer, PlainValidator

from peer.base import limits
from peer.base.calendar import Calendar
from peer.base.types import Floats, Times
from peer.base.zones import DAY
from peer.data.series import Series
from peer.home.obstacles import FeedAge
from peer.kinds.columns import wire
from peer.kinds.columns.align import Signal
from peer.kinds.columns.codes import Codebook
from peer.learner.results import TracePoint
from peer.models import objectives
from peer.models.loss import Loss, Score
from peer.models.metrics import METRICS
from peer.models.objectives import Objective
from peer.protocol.scopes import LEAST_KEY
from peer.v1 import market_pb2 as pb

# How many steps a forecast waits for its outcome.
PATIENCE = 168
# A wait is usual if there were so many as long in so many days.
_USUAL_WAITS, _USUAL_DAYS = 3, 35
LONGEST_PERIOD = limits.MAX_PERIOD_DAYS * DAY
# A logger's jitter is told from the stamps of a few rows.
_FEWEST_ROWS = 8
# Fewer batches of forecasts may agree by chance, so their size stands for their spread.
_FEWEST_BATCHES = 10
_MOST_BLOCKS = 64
# A logger may stamp a row this share of a step after its round time.
_JITTER = 0.05
_MINUTE = 60 * limits.MICROS_PER_SECOND
_REPLAY_LAG = 31 * DAY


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
    targets: int = 1  # so many of the first columns
    extremes: list[list[float]] = field(default_factory=list)  # the history's least, then greatest
    longest_wait: int = 0  # for a target, of those that come every week

    @classmethod
    def of(cls, task: dict[str, Any], series: Series, metric: str, targets: int) -> Self:
        extremes = [each.reduce(series.values).tolist() for each in (np.fmin, np.fmax)]
        names, categories = list(series.names), dict(series.categories)
        own = cls(task, names, series.step, series.spacing, categories, metric, targets, extremes)
        known = series.times[own.known(series.values)]
        waits = np.sort(np.diff(known[known >= known[-1] - _USUAL_DAYS * DAY]))
        return replace(own, longest_wait=int(min(waits[-_USUAL_WAITS:], default=0)))

    @cached_property
    def calendar(self) -> Calendar:
        return Calendar.parse(self.step, self.spacing)

    def known(self, values: Floats) -> NDArray[np.bool_]:
        """Which rows have any target."""
        return np.asarray(~np.isnan(values[:, : self.targets]).all(axis=1))

    def last_known(self, rows: Recent) -> int:
        return int(rows.times[self.known(rows.values)][-1])

    def shift(self, time: int, steps: int) -> int:
        return int(self.calendar.shift(np.array([time]), steps)[0])

    def last_within(self, time: int, length: int) -> int:
        """The last step that is within a length of a time, or else the next one."""
        steps = max(length // self.step, 1)
        while steps > 1 and self.shift(time, steps) - time > length:
            steps -= 1
        return self.shift(time, steps)

    def period_end(self, after: int, ticks: int) -> int:
        """So many ticks after a time, or as many as one period may have."""
        length = self.shift(after, min(ticks, LONGEST_PERIOD // self.step + 1)) - after
        return min(after + length, self.last_within(after, LONGEST_PERIOD))

    def signal(self, rows: Recent) -> Signal:
        return Signal(rows.times, rows.values, self.step, 0, self.spacing)


def meeting(moment: int, own: Calendar, other: Calendar) -> int:
    """The latest stamp of another series that stands for one of the learner's moments."""
    if own.dates and other.dates:
        moment = int(other.from_wall(own.wall(np.array([moment])))[0])
    return moment + _slack(own, other)


def _slack(own: Calendar, other: Calendar) -> int:
    return int(_JITTER * min(own.step, other.step))


class Timetable:
    """A tick reads a listing up to `behind` of the learner's steps before it."""

    def __init__(self, own: Calendar, listed: wire.Description, behind: int) -> None:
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

    def time_of(self, slot: int) -> int:
        return int(self._calendar.shift(np.array([self._anchor]), slot)[0])

    def last_slot(self, time: int) -> int:
        """The number of the seller's last step that is no later than a time."""
        calendar, anchor = self._calendar, np.array([self._anchor])
        steps = (time - self._anchor) // calendar.step
        if not calendar.spelt():
            return steps
        slots = range(-abs(steps) * 9 // 8 - 2, abs(steps) * 9 // 8 + 3)
        return slots[bisect_right(slots, time, key=lambda n: calendar.shift(anchor, n)[0]) - 1]


@dataclass(frozen=True)
class LiveListing:
    """A listing that a market reads, or has had on a shortlist."""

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

    def relisted(self, listing: pb.Listing) -> Self:
        return replace(self, listed=listing.SerializeToString())

    def timetable(self, own: OwnSeries) -> Timetable:
        return Timetable(own.calendar, self.description, self.behind)

    def signal(self, rows: Recent) -> Signal:
        return self.description.signal(rows.times, rows.values)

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

    @property
    def length(self) -> int:
        return self.through - self.after


@dataclass(frozen=True)
class Negotiated:
    """What the adaptive market's last negotiation ended on."""

    period: Period
    offers: dict[str, bytes]  # each PriceOffer that was signed, by the key of its listing


@dataclass(frozen=True)
class Rate:
    """The terms on which a subscription buys a listing."""

    deal: str  # of the model's purchase, from which they began
    epsilon: float
    price: float  # minor units, for one row and one unit of ε

    def cost(self, bought: float) -> int:
        """Of so many rows times ε."""
        return math.ceil(round(self.price * bought, 6))


@dataclass
class Setup:
    own: OwnSeries
    listings: dict[str, LiveListing] = field(default_factory=dict)
    period: Period | None = None
    periods: int = 0
    # Of the adaptive market:
    rounds: int | None = None  # None until this period is negotiated
    negotiated: Negotiated | None = None
    # Of a subscription:
    model: str = ""  # its name, or else its purchase's id
    purchase: str = ""
    rates: dict[str, Rate] = field(default_factory=dict)


@dataclass
class Usage:
    """What one listing has delivered and earned in the period."""

    deal: str = ""  # its contract, if it has one
    cursor: int = 0  # the last row that came under that
    late_through: int = LEAST_KEY  # the rows up to here are past their deadline
    ticks: int = 0  # the rows that are to be paid for
    late: int = 0
    shapley: float = 0  # the loss that it removed
    # Sums over the batches of scored forecasts, of the losses removed and of the own model's:
    shapley_variance: float = 0  # the first's squares
    products: float = 0
    own_squares: float = 0
    batches: int = 0
    earlier: list[str] = field(default_factory=list)  # contracts that ended before the period

    def share(self, alone: float) -> tuple[float, float]:
        """Its Shapley value as a share of the own model's loss, and that ratio's standard error."""
        if not alone:
            return 0, 0
        share, variance = self.shapley / alone, self.shapley_variance
        if self.batches >= _FEWEST_BATCHES:
            spread = variance - 2 * share * self.products + share**2 * self.own_squares
            variance = max(spread, 0) * self.batches / (self.batches - 1)
        return share, math.sqrt(variance) / alone

    def begin(self, deal: str, after: int) -> None:
        """Go on to another contract."""
        self.earlier += [self.deal] if self.deal else []
        self.deal, self.cursor, self.late_through, self.ticks = deal, after, after, 0


@dataclass
class Pending:
    """A forecast that waits for its outcome. Each pair is the own model's, then the market's.

    Each seller's Shapley value in it is fixed when it is made. If a coalition's forecast is d above
    the learner's own, and the outcome is e above that, the coalition removed 2ed - d² of the
    squared error. So that metric keeps only the values of d and of d². Any other keeps the
    coalitions' forecasts.
    """

    time: int
    outputs: list[list[float]]  # a pair: the point forecast, then the task's quantiles
    interval: list[float]  # NaN if it has none
    players: list[list[str]]  # each seller's listings, by key
    shares: list[list[float]]  # the values of d and of d², or else the weights of `outcomes`
    outcomes: list[list[float]] = field(default_factory=list)
    # What the corrections learn from, unless the models have been refitted since:
    inputs: list[float] = field(default_factory=list)
    fitted: list[float] = field(default_factory=list)  # a pair of uncorrected forecasts
    is_timely: bool = True  # else it is not scored
    target: int = 0
    weight: float = 1  # of its losses, so that each of several targets counts alike

    @classmethod
    def of(
        cls, time: int, players: list[list[str]], made: Floats, weights: Floats, metric: Objective
    ) -> Self:
        """From each coalition's outputs and interval, from the empty one to the whole."""
        outputs, interval = made[:, :-2], made[-1, -2:].tolist()
        pair = outputs[[0, -1]].tolist()
        if not metric.is_quadratic:
            return cls(time, pair, interval, players, weights.tolist(), outputs.tolist())
        shifts = outputs[:, 0] - outputs[0, 0]
        shares = np.array([shifts, shifts**2]) @ weights
        return cls(time, pair, interval, players, shares.tolist())

    def covers(self, target: float) -> bool:
        return self.interval[0] <= target <= self.interval[1]

    def scores(self, objective: Objective, target: float) -> dict[str, list[float]]:
        y = np.array([target])
        alone, market = (objective.scores(y, np.array([each])) for each in self.outputs)
        weights = {key: self.weight if key == objective.metric else 1 for key in alone}
        return {key: [w * alone[key], w * market[key]] for key, w in weights.items()}

    def removed(self, objective: Objective, target: float) -> dict[str, float]:
        """The loss that each listing took off. Those of one seller share its value equally."""
        shares = np.array(self.shares)
        if self.outcomes:
            targets = np.full(len(self.outcomes), target)
            values = -objective.losses(targets, np.array(self.outcomes)) @ shares
        else:
            values = 2 * (target - self.outputs[0][0]) * shares[0] - shares[1]
        pairs = zip(self.players, (self.weight * values).tolist(), strict=True)
        return {key: value / len(keys) for keys, value in pairs for key in keys}


@dataclass
class Tally:
    scored: int = 0
    covered: int = 0
    alone: float = 0
    market: float = 0
    scores: dict[str, list[float]] = field(default_factory=dict)  # each alone, and with the market
    # The two losses of each run of so many forecasts, since neighbours are not independent.
    blocks: list[list[float]] = field(default_factory=list)
    block_size: int = 1

    def add(self, metric: str, scores: Mapping[str, list[float]], *, covered: bool) -> None:
        if not self.blocks or not self.scored % self.block_size:
            if len(self.blocks) == _MOST_BLOCKS:
                self.blocks = np.add(self.blocks[::2], self.blocks[1::2]).tolist()
                self.block_size *= 2
            self.blocks.append([0, 0])
        for key, pair in scores.items():
            self.scores[key] = _summed(self.scores.get(key, [0, 0]), pair)
        self.blocks[-1] = _summed(self.blocks[-1], scores[metric])
        self.alone, self.market = _summed([self.alone, self.market], scores[metric])
        self.scored += 1
        self.covered += covered

    def loss(self, metric: str) -> Loss:
        count = max(self.scored, 1)
        alone, market = np.reshape(self.blocks, (-1, 2)).T
        return Loss(
            alone=self.alone / count,
            market=self.market / count,
            metric=METRICS[metric].label,
            gain_error=objectives.gain(alone, market, ordered=True)[1],
            scores={
                key: Score(alone=pair[0] / count, market=pair[1] / count)
                for key, pair in self.scores.items()
            },
            rows=self.scored,
        )


def _summed(one: list[float], other: list[float]) -> list[float]:
    return [a + b for a, b in zip(one, other, strict=True)]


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


@dataclass
class Horizon:
    """One horizon's waiting forecasts, and what it has learnt since its models were fitted."""

    grams: list[Array] = field(default_factory=list)  # of the own correction, then the market's
    # The widths of the own quantiles, the market's and the interval, over the fitted ones.
    stretches: list[float] = field(default_factory=lambda: [1.0, 1.0, 1.0])
    pending: list[Pending] = field(default_factory=list)


@dataclass
class Progress:
    time: int  # of the newest tick
    pace: Pace
    own: Recent
    horizons: list[Horizon]
    bought: dict[str, Recent] = field(default_factory=dict)
    updated_at: int = 0  # of a subscription: the clock at its newest tick
    gaps: dict[str, str] = field(default_factory=dict)  # the listings that it lacked, and why
    # The rest is of the period under way.
    contracts: dict[str, Usage] = field(default_factory=dict)
    ticks: int = 0  # the steps that had timely forecasts
    tally: Tally = field(default_factory=Tally)
    traced: Tally = field(default_factory=Tally)  # since the last point of the trace
    trace: list[TracePoint] = field(default_factory=list)

    def age(self, setup: Setup) -> FeedAge:
        """Of the learner's own rows, which may come once a day, and not at weekends."""
        last = max(self.updated_at or self.time, setup.period.began_at if setup.period else 0)
        name = f"model {setup.model}" if setup.model else "the live market"
        return FeedAge(name, last, max(setup.own.longest_wait, setup.own.step, DAY))

    def score(
        self, objective: Objective, outcomes: Sequence[tuple[Pending, float]], overlap: float
    ) -> None:
        """Count forecasts whose outcomes came together. So many such batches tend to err alike."""
        removed, before = defaultdict[str, float](float), self.tally.alone
        for pending, target in outcomes:
            scores = pending.scores(objective, target)
            for tally in (self.tally, self.traced):
                tally.add(objective.metric, scores, covered=pending.covers(target))
            for key, value in pending.removed(objective, target).items():
                removed[key] += value
        alone, weight = self.tally.alone - before, max(overlap, 1)
        for key, usage in self.contracts.items() if outcomes else ():
            usage.shapley += removed[key]
            usage.shapley_variance += weight * removed[key] ** 2
            usage.products += weight * removed[key] * alone
            usage.own_squares += weight * alone**2
            usage.batches += 1


State = tuple[Setup, Progress]
