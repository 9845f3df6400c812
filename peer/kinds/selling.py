"""What the seller's side of the market needs from a kind of listing.

A kind provides a `Draft`, which reads true data and noises it once, and a `Stock`, which serves
the stored result and never sees true data.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from peer import ladder
from peer.base.types import Floats, Keys, Places, Times
from peer.home.holdings import Holding
from peer.protocol.scopes import Spans
from peer.v1 import market_pb2 as pb

# What one act of publishing stores: named plain arrays. Those that a stock reads are private. A
# listing is a sequence of such blocks, oldest first. A stored block never changes.
Block = Mapping[str, NDArray[Any]]
Blocks = Sequence[Block]

_RAW = 0.9  # of the values' variance: a release that gives this much back hides nothing
_WORTH_SAYING = 0.2


@dataclass(frozen=True)
class Recovery:
    rung: float
    guess: Floats  # at each time
    shares: dict[str, float]  # of the variance, by "values", "daily means" and "monthly means"
    worst: dict[str, float] = field(default_factory=dict)  # of those that trials differed on
    with_gaps: float | None = None  # the share of the values' variance, if each gap is a 0

    def __str__(self) -> str:
        luck = {what: f" ({share:.0%} in the worst trial)" for what, share in self.worst.items()}
        said = ", ".join(
            f"{share:.0%} of its {what}{luck.get(what, '')}" for what, share in self.shares.items()
        )
        if self.with_gaps is None:
            return said
        return f"{said}, and {self.with_gaps:.0%} of its values if its gaps stand for 0"


@dataclass(frozen=True)
class Exposed:
    name: str
    truth: Floats
    cap: Recovery
    preview: Recovery | None


@dataclass(frozen=True)
class Exposure:
    """What a learner would recover of a series. It holds true values, for the seller."""

    times: Times
    columns: list[Exposed]
    as_changes: Exposed | None  # the most exposed column, had its changes been sold

    def lines(self) -> dict[str, str]:
        lines = {
            "Exposure": "ε protects each row by itself, and a learner can smooth over many. Below "
            "is the share of the variance that one recovered from a trial draw, which is not kept"
        }
        for column in self.columns:
            free = f"; from the free preview, {column.preview}" if column.preview else ""
            lines[f"Recovered of {column.name}"] = f"at the cap, {column.cap}{free}"
        if gapped := [column.name for column in self.columns if column.cap.with_gaps is not None]:
            lines["Gaps"] = (
                f"Learners see, with no noise, at which times {', '.join(gapped)} has no value. If "
                'a gap stands for a value such as 0, write that value, or set marks = ["=0"]'
            )
        if raw := [column for column in self.columns if column.cap.shares["values"] >= _RAW]:
            lines["Warning"] = (
                f"At ε = {ladder.label(raw[0].cap.rung)}, a learner gets practically your raw data "
                f"of {', '.join(column.name for column in raw)}"
            )
        if other := self.as_changes:
            now = next(column for column in self.columns if column.name == other.name).cap.shares
            if max(now[what] - share for what, share in other.cap.shares.items()) > _WORTH_SAYING:
                lines["To hide more"] = (
                    f'set release = "changes". Of {other.name}, a learner then recovers {other.cap}'
                )
        return lines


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
