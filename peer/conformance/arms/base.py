"""What the rules need to know of one arm of `Listing.kind`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from peer import ladder
from peer.v1 import envelope_pb2 as wire
from peer.v1 import market_pb2 as pb

Shown = TypeVar("Shown")
Ask = Callable[[pb.Query], pb.MeasurementResponse]
BadQuery = tuple[wire.Reason, str, pb.Query]  # its refusal, its name in the report, and itself


class Arm(ABC, Generic[Shown]):
    """One listing, measured and delivered at its preview's ε. A fault raises ProtocolError."""

    # The first so many records are offered for, until one size sells at the price.
    # With none, the records are sold only together.
    prefixes: tuple[int, ...] = ()

    def __init__(self, listing: pb.Listing) -> None:
        """Each arm also checks that the listing's own fields are in range."""
        self._rung = ladder.as_rung(listing.preview_epsilon) or ladder.LADDER[0]

    @staticmethod
    def knows(listing: pb.Listing) -> bool:
        """False for a variant of the arm that this release cannot read."""
        return True

    @abstractmethod
    def bad_queries(self) -> list[BadQuery]: ...

    @abstractmethod
    def measure(self, ask: Ask) -> Shown:
        """Take a measurement, and check its form."""

    @abstractmethod
    def measures_alike(self, ask: Ask, shown: Shown) -> bool:
        """Whether a second measurement reads the same draw as the first."""

    @abstractmethod
    def check_complete(self, chunks: Sequence[pb.Chunk], count: int, shown: Shown) -> None:
        """The chunks must hold the first `count` records published."""

    @abstractmethod
    def compare(self, chunks: Sequence[pb.Chunk], shown: Shown) -> int:
        """The chunks must agree with the measurement. Return how many values were compared."""
