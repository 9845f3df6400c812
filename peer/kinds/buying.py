"""What the learner's side of the market needs from a kind of listing."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from peer import ladder
from peer.base.errors import InputError
from peer.home.holdings import Delivery, Holding
from peer.kinds.evidence import Usefulness
from peer.models.loss import Backtest
from peer.models.training import Training
from peer.protocol.scopes import Spans
from peer.v1 import keyed_pb2
from peer.v1 import market_pb2 as pb
from peer.valuation.checks import Check

# Sends one query to the listing being measured. The caller fills in all but its kind.
Ask = Callable[[pb.Query], pb.MeasurementResponse]


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """What one listing's answers showed. Each kind extends it with what it needs later."""

    checks: list[Check] = field(default_factory=list)  # a failed one accuses the seller
    score: float = 0  # listings are ranked by this, highest first
    score_error: float = 0  # its standard error
    measures: dict[str, float] = field(default_factory=dict)  # further figures to show, by name
    verdict: Usefulness = "useful"
    note: str = ""  # why it is not called useful


@dataclass(frozen=True)
class Sample:
    """An instalment that would help to tell whether a listing is useful."""

    spans: Spans
    # At a rung: the share of the loss that the listing may remove, times the chance that it does.
    gain: Callable[[float], float]
    top_rung: float = ladder.LADDER[-1]  # above it, the sample would be the purchase itself


@dataclass(frozen=True)
class Appraisal:
    """The shortlisted listings taken together, each known by its index."""

    similarity: NDArray[np.float64]  # square, from -1 to 1
    copy_of: dict[int, int]  # a listing that resells an earlier one's draw, to that one
    # The share of the own loss that these listings remove, each wholly held at its rung.
    gain: Callable[[Mapping[int, float]], float]


class Labels(Protocol):
    """A task's training labels, from which nothing has been drawn yet."""

    name: str

    def fingerprints(self) -> NDArray[np.uint64]:
        """Hashes of the persons' ids, rising."""

    def summary(self, rung: float) -> dict[str, str]:
        """Headed lines for their owner: what would leave, and what a seller could recover."""

    def draw(self, rung: float) -> keyed_pb2.LabelTable: ...


M = TypeVar("M", bound=Measurement)


class Task(ABC, Generic[M]):
    """The learner's data and model, built from its settings and a secret seed.

    Given the same seed and answers it asks the same queries, so that an interrupted purchase can
    be taken up from its stored messages. Sellers' messages are untrusted: one that breaks the
    protocol raises ProtocolError.
    """

    @abstractmethod
    def summary(self) -> dict[str, str]:
        """Headed lines in which the learner can see how its own file was read."""

    @abstractmethod
    def mismatch(self, listing: pb.Listing) -> str | None:
        """Why this listing cannot serve the task, with the remedy, or None if it can."""

    @abstractmethod
    def wanted(self, listing: pb.Listing) -> Spans:
        """The keys of the listing's records that the task can use."""

    @abstractmethod
    def measure(self, listing: pb.Listing, ask: Ask) -> M:
        """Query and audit one listing. Several threads call this at once."""

    @abstractmethod
    def review(self, measured: M | None, held: Holding) -> M | None:
        """Judge a listing again, by what is held of it. Its seller may not have been measured."""

    @abstractmethod
    def next_sample(self, measured: M, held: Holding | None) -> Sample | None:
        """What to buy next of a listing of which the task cannot tell, if anything would help."""

    @abstractmethod
    def appraise(self, measurements: Sequence[M]) -> Appraisal:
        """Compare listings of any verdict, given best first."""

    def shown_gain(self, reviewed: M, held: Holding, epsilon: float) -> float:
        """The share of the loss that the whole listing removes at a rung, by what a sample shows.

        Most kinds measure a listing against the learner's errors, and so a review has found it.
        """
        return self.appraise([reviewed]).gain({0: epsilon})

    @abstractmethod
    def inspect(self, measured: M, delivery: Delivery) -> list[Check]:
        """Check a delivery, which may be a sample, against what was shown."""

    @abstractmethod
    def train(self, holdings: Mapping[str, Holding]) -> Training:
        """Fit and score the model. With no holdings it is the learner's own."""

    def labels(self) -> Labels:
        raise InputError("only a table with an `id` can commission a score")

    def backtest(self, holdings: Mapping[str, Holding], origins: int) -> Backtest:
        """Forecast the held-out times from so many origins, each knowing only earlier targets."""
        raise InputError("a backtest needs a time series; for rows, `peer fit` scores the model")
