"""What the learner's side of the market needs from a kind of listing."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from peer.learner.results import Metric
from peer.v1 import market_pb2 as pb
from peer.valuation.checks import Check

# Sends one query to the listing being measured. The caller fills in all but its kind.
Ask = Callable[[pb.Query], pb.MeasurementResponse]


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """What one listing's answers showed. Each kind extends it with what it needs later."""

    checks: list[Check]  # a failed one accuses the seller of misreporting
    score: float  # listings are ranked by this, highest first
    score_error: float  # its standard error
    measures: dict[str, float]  # further figures to show, by name
    useless: str | None = None  # why a listing that told no lie is still not shortlisted


@dataclass(frozen=True)
class Appraisal:
    """The shortlisted listings taken together, each known by its index."""

    similarity: NDArray[np.float64]  # square, from -1 to 1
    copy_of: dict[int, int]  # a listing that resells an earlier one's draw, to that one
    gain: Callable[[tuple[int, ...], float], float]  # (sorted set, rung) to share of loss removed


class Training(Protocol):
    """A model fitted to the learner's own data and the deliveries that passed."""

    @property
    def loss_alone(self) -> float: ...

    @property
    def loss_market(self) -> float: ...

    @property
    def metric(self) -> Metric: ...

    def shapley(self, players: Sequence[Sequence[str]]) -> tuple[list[float], list[float]]:
        """Each player's share of `loss_alone` removed, and its standard error.

        A player is the names of one seller's deliveries.
        """

    def save(self, folder: Path) -> None:
        """Store, in a versioned format, all that predicting and exporting need."""


M = TypeVar("M", bound=Measurement)
D = TypeVar("D")


class Task(Protocol[M, D]):
    """The learner's data and model, built from its settings and a secret seed.

    Given the same seed and answers it asks the same queries, so that an interrupted purchase can
    be taken up from its stored messages. Sellers' messages are untrusted: one that breaks the
    protocol raises ProtocolError.
    """

    def mismatch(self, listing: pb.Listing) -> str | None:
        """Why this listing cannot serve the task, with the remedy, or None if it can."""

    def measure(self, listing: pb.Listing, ask: Ask) -> M:
        """Query and audit one listing. Several threads call this at once."""

    def appraise(self, measurements: Sequence[M]) -> Appraisal:
        """Compare the shortlisted listings, given best first."""

    def inspect(
        self, measurement: M, epsilon: float, chunks: Sequence[pb.Chunk]
    ) -> tuple[D, list[Check]]:
        """Decode a delivery, and check it against what was shown."""

    def train(self, deliveries: Mapping[str, D]) -> Training:
        """Fit and score the model. With no deliveries it is the learner's own."""
