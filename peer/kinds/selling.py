"""What the seller's side of the market needs from a kind of listing.

A kind provides a `Draft`, which reads true data and noises it once, and a `Stock`, which serves
the stored result and never sees true data.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from peer.base.types import Keys, Places
from peer.home.holdings import Holding
from peer.kinds.exposure import Exposure
from peer.protocol.scopes import Spans
from peer.v1 import market_pb2 as pb

# What one act of publishing stores: named plain arrays. Those that a stock reads are private. A
# listing is a sequence of such blocks, oldest first. A stored block never changes.
Block = Mapping[str, NDArray[Any]]
Blocks = Sequence[Block]


class Draft(ABC):
    """A data file that has been read and checked. Nothing has been drawn from it yet.

    A kind builds one from the listing's settings, the rung to draw at, and its earlier blocks.
    """

    skipped_records = 0  # new here, but from before `not_before`

    is_agreed = False  # whether the total that its listing's first draw stated covers this one

    @property
    @abstractmethod
    def new_records(self) -> int:
        """How many records `draw` would noise. Zero when earlier blocks cover them all."""

    @property
    def is_early(self) -> bool:
        """Whether it has a monthly edition, and this calendar month's is drawn."""
        return False

    @property
    def new_times(self) -> Keys:
        """Those records' times, rising. Only a series has any."""
        return np.empty(0, np.int64)

    @abstractmethod
    def summary(self) -> dict[str, str]:
        """Headed lines for the owner: how the file was read, what is public, what ε means."""

    @abstractmethod
    def fingerprints(self) -> NDArray[np.uint64]:
        """Hashes of the new records that survive a renamed file or column, or shifted times."""

    @abstractmethod
    def draw(self) -> Block:
        """Noise the new records, at the top rung and every rung below it."""

    @property
    def columns(self) -> Sequence[str]:
        """The names of those that it sells."""
        return ()

    def withhold(self, times: Spans) -> None:  # noqa: B027
        """Make no use of new records with these keys, if any can have them."""

    def fingerprints_apart(self) -> NDArray[np.uint64]:
        """Those of the new records with no others between them, to compare with its own draws."""
        return np.unique(self.fingerprints(), return_counts=True)[0]

    def repeats(self, blocks: Blocks) -> bool:
        """Whether a listing's blocks hold some of the new records, in a way that no hash shows."""
        return False

    def follows(self, holding: Holding) -> bool:
        """Whether a column is one of this holding's as decoded, under any name or unit."""
        return False

    def exposure(self) -> Exposure | None:
        """What smoothing would recover, measured on a trial draw that is never stored."""
        return None


class Stock(Protocol):
    """A published listing, built from its blocks and preview rung. Many threads share one."""

    def describe(self) -> pb.Listing:
        """The listing's `rows`, `for_sale` and kind. The caller fills in the rest."""

    def measure(self, query: pb.Query) -> pb.MeasurementResponse:
        """Answer at the preview rung. A bad query raises RefusalError or ProtocolError."""

    @property
    def keys(self) -> Keys:
        """The records' keys, as published. Records that are sold only together share one."""

    def chunks(self, epsilon: float, places: Places) -> Iterator[pb.Chunk]:
        """The records at these places among `keys`, at a rung. The same at every call, for ever.

        The caller fills in all but the kind.
        """
