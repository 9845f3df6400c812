"""All that a live market remembers. None of it grows with the ticks so far.

`Plan` changes when a period does, and `Now` at every tick. Values are standardised.
"""

import base64
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

import numpy as np
from pydantic import PlainSerializer, PlainValidator

from peer.base.types import Floats
from peer.kinds.columns.wire import codebooks
from peer.learner.results import TracePoint
from peer.live.forecast.pace import Pace
from peer.live.forecast.window import Track
from peer.v1 import market_pb2 as pb
from peer.valuation.columns.codes import Codebook
from peer.valuation.columns.lags import Lags


def _spell(array: Floats) -> tuple[tuple[int, ...], str]:
    return array.shape, base64.b64encode(array.astype("<f8").tobytes()).decode()


def _read(spelt: Any) -> Floats:
    return np.frombuffer(base64.b64decode(spelt[1]), "<f8").reshape(spelt[0])


Array = Annotated[Floats, PlainValidator(_read), PlainSerializer(_spell)]


@dataclass(frozen=True)
class Horizon:
    """One model's inputs."""

    lags: Lags
    own: list[tuple[int, int]]  # for each own input but the constant, its column and its lag

    @classmethod
    def of(cls, lags: Lags, columns: int) -> Self:
        own = [(0, lag) for lag in lags.target]
        own += [(column, lags.features) for column in range(1, columns - lags.has_baseline)]
        return cls(lags, own + [(columns - 1, 0)] * lags.has_baseline)

    @property
    def ahead(self) -> int:
        return self.lags.ahead

    @property
    def target(self) -> int:
        """The target's place in the Gram matrix, after the constant and the own inputs."""
        return 1 + len(self.own)


@dataclass(frozen=True)
class Own:
    """The learner's side of the models."""

    task: str  # the settings that the models were built for
    seed: int  # of its dummies
    names: list[str]
    step: int
    centre: list[float]
    scale: list[float]
    horizons: list[Horizon]


@dataclass
class Supply:
    """A listing that the models have inputs for, whether or not it is under contract."""

    name: str
    seller: str
    listing: str
    columns: list[str]
    step: int
    phase: int  # the time of any one row
    lags: list[list[int]]  # for each horizon, those that are published in time
    behind: int  # from a tick back to the newest moment that it reads
    centres: Array
    shares: Array
    history_rows: int
    rung: float  # the one that the moments are for
    listed_in: int  # the last period that had it on the shortlist
    listed: bytes = b""  # the Listing, as last surveyed
    strikes: int = 0
    rests_through: int = 0  # the last period that it sits out

    @property
    def as_listed(self) -> pb.Listing:
        return pb.Listing.FromString(self.listed)

    def books(self) -> dict[float, Codebook]:
        return codebooks(self.centres, self.shares, self.history_rows)


@dataclass(frozen=True)
class Period:
    id: str
    number: int
    after: int  # its ticks are later than this
    through: int
    began_at: int  # by the clock
    value: float
    budget: float


@dataclass
class Plan:
    own: Own
    supplies: dict[str, Supply]
    moments: list[Array]  # for each horizon, with every supply, as they stood when last renewed
    period: Period | None = None
    periods: int = 0
    rounds: int | None = None  # None until this period is negotiated


@dataclass
class Contract:
    deal: str
    cursor: int  # the last row that came
    late_through: int  # the rows up to here are past their deadline
    ticks: int = 0
    late: int = 0
    shapley: float = 0
    shapley_squares: float = 0


@dataclass
class Pending:
    """A forecast whose target is not known yet."""

    time: int
    own: list[float]
    bought: dict[str, list[float]]
    alone: float
    market: float
    radius: float
    players: list[list[str]]
    shares: list[list[float]]
    is_timely: bool = True  # else it only trains the model


@dataclass
class Model:
    gram: Array  # with the supplies under contract
    reach: float  # the interval's half-width, in standard errors
    pending: list[Pending] = field(default_factory=list)


@dataclass
class Tally:
    """Sums over scored forecasts."""

    scored: int = 0
    covered: int = 0
    alone: float = 0
    market: float = 0


@dataclass
class Now:
    time: int  # of the newest tick
    own: list[Track]
    models: list[Model]
    bought: dict[str, list[Track]] = field(default_factory=dict)
    contracts: dict[str, Contract] = field(default_factory=dict)
    pace: Pace | None = None
    ticks: int = 0  # the timely ones. This and the rest are of the period under way
    tally: Tally = field(default_factory=Tally)
    traced: Tally = field(default_factory=Tally)  # since the last point of the trace
    trace: list[TracePoint] = field(default_factory=list)
