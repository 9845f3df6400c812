"""Which records a deal covers, and how much of that is new. No I/O.

Each record has an integer key, such as its time. Both parties count with these same rules.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Self

from peer import ladder
from peer.base import limits
from peer.base.errors import ProtocolError
from peer.v1 import market_pb2 as pb

if TYPE_CHECKING:  # a ledger is read without NumPy
    import numpy as np
    from numpy.typing import NDArray

LEAST_KEY, GREATEST_KEY = -(2**63), 2**63 - 1
# The ε of a record that is not held, then of one held at each rung.
HELD_AT = (0.0, *ladder.LADDER)


@dataclass(frozen=True)
class Spans:
    """A set of keys: half-open ranges, as strictly rising edges. It is false when empty."""

    edges: tuple[int, ...] = ()

    @classmethod
    def of(cls, ranges: Iterable[tuple[int, int]]) -> Self:
        """From ranges in any order, which may overlap."""
        edges: list[int] = []
        for start, end in sorted((int(a), int(b)) for a, b in ranges if a < b):
            if edges and start <= edges[-1]:
                edges[-1] = max(edges[-1], end)
            else:
                edges += [start, end]
        return cls(tuple(edges))

    @classmethod
    def from_wire(cls, edges: Sequence[int]) -> Self:
        if (
            len(edges) % 2
            or len(edges) > 2 * limits.MAX_SPANS
            or any(a >= b for a, b in pairwise(edges))
        ):
            raise ProtocolError(f"a scope has up to {limits.MAX_SPANS} ranges, with rising edges")
        return cls(tuple(edges))

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return zip(self.edges[::2], self.edges[1::2], strict=True)

    def __bool__(self) -> bool:
        return bool(self.edges)

    def __contains__(self, key: int) -> bool:
        return bisect_right(self.edges, key) % 2 == 1

    def __or__(self, other: "Spans") -> "Spans":
        return Spans.of([*self, *other])

    def __and__(self, other: "Spans") -> "Spans":
        edges: list[int] = []
        for start, end in other:
            first, last = bisect_right(self.edges, start), bisect_left(self.edges, end)
            edges += [start] * (first % 2) + [*self.edges[first:last]] + [end] * (last % 2)
        return Spans(tuple(edges))

    def __sub__(self, other: "Spans") -> "Spans":
        pieces = pairwise(sorted({*self.edges, *other.edges}))
        return Spans.of((a, b) for a, b in pieces if a in self and a not in other)

    def hold(self, keys: "NDArray[np.int64]") -> "NDArray[np.bool_]":
        """Which of these keys are in the set."""
        import numpy as np

        return (np.array(self.edges, np.int64).searchsorted(keys, "right") & 1).astype(np.bool_)

    def fitted(self, most: int = limits.MAX_SPANS) -> "Spans":
        """With at most so many ranges, by closing the narrowest gaps."""
        gaps = sorted(zip(self.edges[1::2], self.edges[2::2], strict=False), key=_width)
        return self | Spans.of(gaps[: max(len(self.edges) // 2 - most, 0)])


NOTHING, EVERYTHING = Spans(), Spans((LEAST_KEY, GREATEST_KEY))


def _width(span: tuple[int, int]) -> int:
    return span[1] - span[0]


@dataclass(frozen=True)
class Scope:
    """Those of the first `published` records whose keys lie in `spans`."""

    published: int
    spans: Spans = EVERYTHING

    @classmethod
    def from_wire(cls, message: pb.Scope) -> Self:
        return cls(message.published, Spans.from_wire(message.edges))

    @classmethod
    def of(cls, offer: pb.PriceOffer) -> Self:
        """The most that an offer can deliver."""
        if offer.HasField("live"):
            period = Spans.of([(offer.live.after + 1, min(offer.live.through + 1, GREATEST_KEY))])
            return cls(GREATEST_KEY, period)
        return cls.from_wire(offer.scope) if offer.HasField("scope") else cls(offer.rows)

    @classmethod
    def paid_for(cls, offer: pb.PriceOffer, settlement: pb.Settlement) -> Self:
        """What a settled deal adds to the learner's holdings."""
        whole = cls.of(offer)
        if not offer.HasField("live"):
            return whole
        start, length = offer.live.after + 1, offer.live.through - offer.live.after
        first = Spans.of([(start, start + length * settlement.ticks // max(offer.rows, 1))])
        return cls(whole.published, whole.spans & (Spans.from_wire(settlement.counted) or first))

    def to_wire(self) -> pb.Scope:
        return pb.Scope(published=self.published, edges=self.spans.edges)


@dataclass(frozen=True)
class Count:
    """A scope's records, by the ε at which the learner holds them: one number for each HELD_AT."""

    rows: tuple[int, ...]

    @classmethod
    def unheld(cls, rows: int) -> Self:
        return cls((rows,) + (0,) * len(ladder.LADDER))

    @classmethod
    def of(cls, levels: "NDArray[np.uint8]", each: int = 1) -> Self:
        """From each key's place in HELD_AT, where a key stands for `each` records."""
        import numpy as np

        return cls(tuple(each * int(np.count_nonzero(levels == at)) for at in range(len(HELD_AT))))

    @property
    def total(self) -> int:
        return sum(self.rows)

    @property
    def held(self) -> float:
        """The sum, over the records, of the ε at which each is held."""
        return sum(rows * held for rows, held in zip(self.rows, HELD_AT, strict=True))

    def new(self, epsilon: float) -> float:
        """What is priced: the sum, over the records, of each one's rise in ε."""
        return sum(n * max(epsilon - at, 0) for n, at in zip(self.rows, HELD_AT, strict=True))

    def at_least(self, other: "Count") -> "Count":
        """These records, with as many held at each rung or above as either count says."""
        above = [
            min(self.total, max(sum(self.rows[at:]), sum(other.rows[at:])))
            for at in range(1, len(HELD_AT))
        ]
        return Count(tuple(a - b for a, b in pairwise([self.total, *above, 0])))


def most_in_sample(records: int) -> int:
    """Of a listing that sells its records apart. A short one's quarter is rounded up to blocks."""
    return max(3 * records // 10, records // 4 + 16)


def level(epsilon: float) -> int:
    """A rung's place in HELD_AT."""
    return len(ladder.rungs_up_to(epsilon))
