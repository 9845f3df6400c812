"""Column listings and their cells on the wire. Whatever is decoded here has been checked."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from peer.base import limits
from peer.base.errors import ProtocolError
from peer.base.types import Floats
from peer.privacy.response import EMPTY, LEVELS, channels
from peer.protocol.arrays import pack, unpack
from peer.v1 import columns_pb2, market_pb2
from peer.valuation.columns.codes import Cells, Codebook
from peer.valuation.columns.runs import Runs

_YEAR_1, _YEAR_10000 = np.array(["0001", "10000"], "datetime64[us]").astype(np.int64).tolist()
_LARGEST_CENTRE = 1e300
_LEAST_SHARE = 1e-9


@dataclass(frozen=True, kw_only=True)
class Description:
    """What is public about a column listing."""

    names: tuple[str, ...]
    rows: int
    history_rows: int
    step: int
    first_time: int
    last_time: int
    filled: NDArray[np.int64]
    centres: Floats
    shares: Floats
    delay: int = 0  # microseconds; the seller's settings give it, not its draw

    @property
    def runs(self) -> Runs:
        return Runs.of(self.step, self.history_rows)

    def codebooks(self) -> dict[float, Codebook]:
        return codebooks(self.centres, self.shares, self.history_rows)


def codebooks(centres: Floats, shares: Floats, history_rows: int) -> dict[float, Codebook]:
    """How each rung's codes are read. The noise follows from the protocol, not from any claim."""
    return {
        rung: Codebook(centres, shares, channel.levels, float(channel.keep))
        for rung, channel in channels(history_rows, len(centres)).items()
    }


def pack_description(description: Description) -> market_pb2.Listing:
    message = columns_pb2.ColumnListing(
        names=description.names,
        step=description.step,
        first_time=description.first_time,
        last_time=description.last_time,
        history_rows=description.history_rows,
        filled=description.filled.tolist(),
        centres=pack(description.centres, np.float64),
        shares=pack(description.shares, np.float64),
    )
    return market_pb2.Listing(rows=description.rows, for_sale=True, column_listing=message)


def unpack_description(listing: market_pb2.Listing) -> Description:
    message = listing.column_listing
    names = tuple(message.names)
    if not 1 <= len(set(names)) == len(names) <= limits.MAX_COLUMNS:
        raise ProtocolError(f"a listing must name 1 to {limits.MAX_COLUMNS} distinct columns")
    if max(map(len, names)) > limits.MAX_TEXT_CHARS:
        raise ProtocolError(f"a column's name is over {limits.MAX_TEXT_CHARS:,} characters")
    if not 1 <= message.history_rows <= listing.rows <= limits.MAX_SERIES_ROWS:
        raise ProtocolError(
            f"a listing must have 1 to {limits.MAX_SERIES_ROWS:,} rows, its history among them"
        )
    if not _YEAR_1 <= message.first_time <= message.last_time < _YEAR_10000:
        raise ProtocolError("a listing's times must run forwards, within the years 1 to 9999")
    if not 1 <= message.step <= message.last_time - message.first_time:
        raise ProtocolError("a listing's step must be positive and within its range of times")
    if len(message.filled) != len(names) or max(message.filled) > listing.rows:
        raise ProtocolError("a listing must count each column's values, within its rows")
    centres = unpack(message.centres, np.float64, (len(names), LEVELS), "centres")
    shares = unpack(message.shares, np.float64, (len(names), LEVELS), "shares")
    if np.abs(centres).max() > _LARGEST_CENTRE or (np.diff(centres) < 0).any():
        raise ProtocolError(f"a column's centres must never fall, nor pass {_LARGEST_CENTRE:g}")
    if shares.min() < _LEAST_SHARE or shares.max() > 1 or not np.allclose(shares.sum(axis=1), 1):
        raise ProtocolError(f"a column's shares must be {_LEAST_SHARE:g} or more, and sum to 1")
    return Description(
        names=names,
        rows=listing.rows,
        history_rows=message.history_rows,
        step=message.step,
        first_time=message.first_time,
        last_time=message.last_time,
        filled=np.array(message.filled, np.int64),
        centres=centres,
        shares=shares,
        delay=message.delay * message.step,
    )


def pack_cells(cells: Cells) -> columns_pb2.ColumnCells:
    return columns_pb2.ColumnCells(
        times=pack(cells.times, np.int64), codes=pack(cells.codes, np.uint8)
    )


def unpack_cells(message: columns_pb2.ColumnCells, book: Codebook) -> Cells:
    times = unpack(message.times, np.int64, (None,), "times")
    codes = unpack(message.codes, np.uint8, (len(times), len(book.centres)), "codes")
    if ((times < _YEAR_1) | (times >= _YEAR_10000)).any():
        raise ProtocolError("times must lie within the years 1 to 9999")
    if ((codes >= book.levels) & (codes != EMPTY)).any():
        raise ProtocolError(f"codes at this ε must be below {book.levels}, or {EMPTY} if empty")
    return Cells(times, codes)
