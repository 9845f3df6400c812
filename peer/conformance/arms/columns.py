"""Trying a listing of columns."""

from collections.abc import Sequence

import numpy as np

from peer.conformance.arms.base import Arm, Ask, BadQuery
from peer.conformance.probe import require
from peer.kinds.columns import wire as columns
from peer.kinds.columns.codes import Cells
from peer.kinds.columns.schemes import FIRST_CODING, SCHEMES
from peer.kinds.columns.task import check_preview
from peer.privacy.response import EMPTY
from peer.protocol.arrays import pack, unpack
from peer.protocol.listings import outline
from peer.v1 import columns_pb2, rows_pb2
from peer.v1 import envelope_pb2 as wire
from peer.v1 import market_pb2 as pb

_ROUNDING = 1e-3  # of a column's largest value, since keep may be rounded down


class ColumnArm(Arm[Cells]):
    prefixes = (250_000, 4_096, 256)

    def __init__(self, listing: pb.Listing) -> None:
        super().__init__(listing)
        self._listed = columns.unpack_description(listing)
        self._book = self._listed.codebooks()[self._rung]
        if self._listed.scheme.name != FIRST_CODING:
            due = self._listed.decoded()
            listed = unpack(outline(listing).decoded, np.float64, due.shape, "decoded")
            room = _ROUNDING * np.abs(due).max(axis=(0, 2), keepdims=True)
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
