"""Trying a listing of rows."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from peer.base import limits
from peer.conformance.arms.base import Arm, Ask, BadQuery
from peer.conformance.probe import require
from peer.kinds.rows import wire as rows
from peer.protocol.arrays import pack, unpack
from peer.v1 import envelope_pb2 as wire
from peer.v1 import market_pb2 as pb
from peer.v1 import rows_pb2

_DIRECTIONS = 8
_ROUNDING = 1e-4  # of the largest value: well past float32's, and far below any noise

Moments = tuple[NDArray[np.float32], NDArray[np.float32]]


class RowArm(Arm[Moments]):
    def __init__(self, listing: pb.Listing) -> None:
        super().__init__(listing)
        self._listed = rows.Description.from_listing(listing)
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
        np.abs(one - other).max() <= _ROUNDING * np.abs(other).max()
        for one, other in zip(first, second, strict=True)
    )
