"""How the rules try each arm of `Listing.kind`. A listing of any other is skipped."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from peer import ladder
from peer.base import limits
from peer.conformance.probe import require
from peer.kinds.columns import wire as columns
from peer.kinds.columns.codes import FIRST_CODING, SCHEMES, Cells
from peer.kinds.columns.task import check_preview
from peer.kinds.keyed import audit
from peer.kinds.keyed import wire as keyed
from peer.kinds.keyed.wire import Edition, Records
from peer.kinds.rows import wire as rows
from peer.privacy.response import EMPTY
from peer.protocol.arrays import pack, unpack
from peer.protocol.offers import outline
from peer.protocol.scopes import Spans
from peer.v1 import columns_pb2, rows_pb2
from peer.v1 import envelope_pb2 as wire
from peer.v1 import market_pb2 as pb
from peer.valuation.checks import Verdict

_LEVEL_ROUNDING = 1e-3  # of a column's largest value, since keep may be rounded down
_DIRECTIONS = 8
_MOMENT_ROUNDING = 1e-4  # of the largest value: well past float32's, and far below any noise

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


class ColumnArm(Arm[Cells]):
    prefixes = (250_000, 4_096, 256)

    def __init__(self, listing: pb.Listing) -> None:
        super().__init__(listing)
        self._listed = columns.unpack_description(listing)
        self._book = self._listed.codebooks()[self._rung]
        if self._listed.scheme.name != FIRST_CODING:
            due = self._listed.decoded()
            listed = unpack(outline(listing).decoded, np.float64, due.shape, "decoded")
            room = _LEVEL_ROUNDING * np.abs(due).max(axis=(0, 2), keepdims=True)
            require((np.abs(listed - due) <= room).all(), "its decoded values are not its levels'")

    @staticmethod
    def knows(listing: pb.Listing) -> bool:
        return (outline(listing).coding or FIRST_CODING) in SCHEMES

    def bad_queries(self) -> list[BadQuery]:
        query = rows_pb2.RowQuery(directions=pack(np.ones((1, 1)), np.float32))
        return [(wire.REASON_MISMATCH, "a row query", pb.Query(rows=query))]

    def measure(self, ask: Ask) -> Cells:
        cells = self._plain([ask(pb.Query(columns={})).columns.cells])
        check_preview(self._listed, cells.times)
        return cells

    def measures_alike(self, ask: Ask, shown: Cells) -> bool:
        again = self.measure(ask)
        return np.array_equal(again.times, shown.times) and np.array_equal(again.codes, shown.codes)

    def check_complete(self, chunks: Sequence[pb.Chunk], count: int, shown: Cells) -> None:
        listed, cells = self._listed, self._plain([chunk.columns.cells for chunk in chunks])
        distinct = len(np.unique(cells.times))
        require(
            distinct == len(cells.times) == count, f"{distinct:,} distinct rows came, not {count:,}"
        )
        first, last = cells.times.min(), cells.times.max()
        require(listed.first_time <= first and last <= listed.last_time, "it covers other times")
        if count == listed.rows:
            require((first, last) == (listed.first_time, listed.last_time), "it covers other times")
            filled = (cells.codes != EMPTY).sum(axis=0)
            require(np.array_equal(filled, listed.filled), "it has other empty cells than listed")
        due = len(listed.runs.preview_rows(np.sort(cells.times[: listed.history_rows])))
        previewed = len(np.intersect1d(cells.times, shown.times))
        require(previewed == due, f"{previewed:,} of {due:,} rows were previewed")

    def compare(self, chunks: Sequence[pb.Chunk], shown: Cells) -> int:
        cells = self._cells([chunk.columns.cells for chunk in chunks])
        _, in_delivery, in_preview = np.intersect1d(cells.times, shown.times, return_indices=True)
        differing = np.sum(cells.codes[in_delivery] != shown.codes[in_preview])
        require(not differing, f"{differing:,} cells differ from the preview at the same ε")
        return len(in_preview)

    def _plain(self, parts: Sequence[columns_pb2.ColumnCells]) -> Cells:
        """As a learner that knows of no scopes must be able to read them."""
        require(all(part.HasField("times") for part in parts), "only a scope's rows may lack times")
        return self._cells(parts)

    def _cells(self, parts: Sequence[columns_pb2.ColumnCells]) -> Cells:
        read = [columns.unpack_cells(part, self._book, is_delivery=True) for part in parts]
        return Cells(
            np.concatenate([part.times for part in read]),
            np.concatenate([part.codes for part in read]),
        )


class KeyedArm(Arm[Records]):
    prefixes = (250_000, 4_096, 256)

    def __init__(self, listing: pb.Listing) -> None:
        super().__init__(listing)
        self._edition, self._rows = Edition.of(listing), listing.rows

    @staticmethod
    def knows(listing: pb.Listing) -> bool:
        return listing.keyed_listing.coding in keyed.CODINGS

    def bad_queries(self) -> list[BadQuery]:
        return [
            (wire.REASON_MISMATCH, "a column query", pb.Query(columns={})),
            (wire.REASON_LISTING_CHANGED, "another salt", pb.Query(keyed={"salt": bytes(16)})),
        ]

    def measure(self, ask: Ask) -> Records:
        preview = keyed.previewed(self._edition, self._rung, ask(keyed.query(self._edition)))
        found = audit.occupancy(self._edition, preview)
        require(found.verdict is not Verdict.FAILED, found.evidence)
        return preview

    def measures_alike(self, ask: Ask, shown: Records) -> bool:
        return np.array_equal(self.measure(ask).codes, shown.codes)

    def check_complete(self, chunks: Sequence[pb.Chunk], count: int, shown: Records) -> None:
        keys = self._records(chunks).keys
        require(np.array_equal(keys, np.arange(count)), f"it is not the first {count:,} records")

    def compare(self, chunks: Sequence[pb.Chunk], shown: Records) -> int:
        came = self._records(chunks)
        _, in_delivery, in_preview = np.intersect1d(came.keys, shown.keys, return_indices=True)
        differing = np.sum(came.codes[in_delivery] != shown.codes[in_preview])
        require(not differing, f"{differing:,} slots differ from the preview at the same ε")
        return len(in_preview)

    def _records(self, chunks: Sequence[pb.Chunk]) -> Records:
        everything, parts = Spans((0, self._rows)), [chunk.keyed for chunk in chunks]
        return keyed.unpack_records(parts, everything, self._edition, self._rung)


Moments = tuple[NDArray[np.float32], NDArray[np.float32]]


class RowArm(Arm[Moments]):
    def __init__(self, listing: pb.Listing) -> None:
        super().__init__(listing)
        self._listed = rows.RowDescription.from_listing(listing)
        width = self._listed.dimension
        require(1 <= width <= limits.MAX_DIMENSION, f"a row has {width:,} features")
        entries = np.random.default_rng(0).uniform(-1, 1, (_DIRECTIONS, width))
        self._directions = entries / math.sqrt(width)

    def bad_queries(self) -> list[BadQuery]:
        width = self._listed.dimension
        too_many = np.zeros((limits.MAX_DIRECTIONS + 1, width))
        return [
            (wire.REASON_MISMATCH, "a column query", pb.Query(columns={})),
            (wire.REASON_MISMATCH, "another dimension", _query(np.ones((1, width + 1)))),
            (wire.REASON_MALFORMED, "a query of NaN", _query(np.full((1, width), np.nan))),
            (wire.REASON_TOO_LARGE, f"{len(too_many)} directions", _query(too_many)),
        ]

    def measure(self, ask: Ask) -> Moments:
        offset, second = found = _moments(ask, self._directions)
        require(_same((offset, second.T), found), "the second moment is not symmetric")
        return found

    def measures_alike(self, ask: Ask, shown: Moments) -> bool:
        # Other directions in the same span, so that remembering each query's answer is not enough.
        mix = np.tri(_DIRECTIONS) / _DIRECTIONS
        due = (mix @ shown[0], mix @ shown[1] @ mix.T)
        return _same(due, _moments(ask, mix @ self._directions))

    def check_complete(self, chunks: Sequence[pb.Chunk], count: int, shown: Moments) -> None:
        rows.from_chunks(chunks, self._listed, self._rung)

    def compare(self, chunks: Sequence[pb.Chunk], shown: Moments) -> int:
        sold, along = rows.from_chunks(chunks, self._listed, self._rung), self._directions
        projected = (along @ sold.offset, along @ sold.second @ along.T)
        require(_same(projected, shown), "the delivered moments are not the measured ones")
        return sum(part.size for part in shown)


def _query(directions: NDArray[np.floating]) -> pb.Query:
    return pb.Query(rows=rows_pb2.RowQuery(directions=pack(directions, np.float32)))


def _moments(ask: Ask, directions: NDArray[np.float64]) -> Moments:
    answer, count = ask(_query(directions)).rows, len(directions)
    return (
        unpack(answer.offset, np.float32, (count,), "the offset"),
        unpack(answer.second, np.float32, (count, count), "the second moment"),
    )


def _same(first: Sequence[NDArray[np.floating]], second: Moments) -> bool:
    return all(
        np.abs(one - other).max() <= _MOMENT_ROUNDING * np.abs(other).max()
        for one, other in zip(first, second, strict=True)
    )


ARMS: dict[str, type[Arm[Any]]] = {
    "column_listing": ColumnArm,
    "coded_listing": ColumnArm,
    "keyed_listing": KeyedArm,
    "row_listing": RowArm,
    "table_listing": RowArm,
}


def of(listing: pb.Listing) -> type[Arm[Any]] | None:
    arm = ARMS.get(listing.WhichOneof("kind") or "")
    return arm if arm and arm.knows(listing) else None
