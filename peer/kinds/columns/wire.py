"""Column listings and their cells on the wire. Whatever is decoded here has been checked."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from peer import ladder
from peer.base import limits
from peer.base.calendar import Calendar, Gate
from peer.base.errors import ProtocolError
from peer.base.types import Floats, Times
from peer.kinds.columns.align import Signal
from peer.kinds.columns.codes import FIRST_CODING, SCHEMES, Cells, Codebook, Runs, Scheme
from peer.privacy.response import EMPTY, LEVELS
from peer.protocol.arrays import pack, unpack
from peer.protocol.offers import outline
from peer.v1 import columns_pb2, market_pb2

YEAR_1, YEAR_10000 = np.array(["0001", "10000"], "datetime64[us]").astype(np.int64).tolist()
_LARGEST_CENTRE = 1e300
_LEAST_SHARE = 1e-9
_OUTSIDE_THE_YEARS = "times must lie within the years 1 to 9999"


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
    # Microseconds from a row's time to its publication: negative for values known ahead.
    delay: int = 0
    spacing: str = ""  # the calendar, which `Calendar.parse` reads
    gate: Gate | None = None  # if so, `delay` is the least by which a row is early
    scheme: Scheme = SCHEMES[FIRST_CODING]
    later: tuple[tuple[Floats, Floats], ...] = ()  # the centres and shares of later levels

    @property
    def runs(self) -> Runs:
        return Runs.of(self.step, self.history_rows)

    def signal(self, times: Times, values: Floats) -> Signal:
        return Signal(times, values, self.step, self.delay, self.spacing, self.gate)

    def codebooks(self) -> dict[float, Codebook]:
        """How each rung's codes are read. The noise follows from the protocol, not any claim."""
        return self._codebooks

    @cached_property
    def _codebooks(self) -> dict[float, Codebook]:
        return self.scheme.decoders(self.history_rows, [(self.centres, self.shares), *self.later])

    def decoded(self) -> Floats:
        """The value [rung, column, code] that each code stands for, or 0."""
        books, codes = self.codebooks(), np.arange(LEVELS * (1 + len(self.later)), dtype=np.uint8)
        return np.nan_to_num([books[rung].values(codes[:, None]).T for rung in ladder.LADDER])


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
        delay=max(description.delay // description.step, 0),
        ahead=max(-description.delay // description.step, 0),
        calendar=description.spacing,
    )
    if gate := description.gate:
        message.gate, message.gate_zone = gate.at, gate.zone
    if description.scheme.name != FIRST_CODING:
        message.coding = description.scheme.name
        message.decoded.CopyFrom(pack(description.decoded(), np.float64))
    for centres, shares in description.later:
        message.later_levels.add(centres=pack(centres, np.float64), shares=pack(shares, np.float64))
    listing = market_pb2.Listing(rows=description.rows, for_sale=True)
    getattr(listing, _arm(description)).CopyFrom(message)
    return listing


def _arm(description: Description) -> str:
    """A learner that knows of no codings must not see a listing that it would decode wrongly."""
    scheme = description.scheme
    return (
        "coded_listing" if scheme.joint or scheme.changes or description.later else "column_listing"
    )


def unpack_description(listing: market_pb2.Listing) -> Description:
    return _description(listing.SerializeToString())


# Each block of a delivery is checked against its listing, and deliveries run side by side.
@lru_cache(limits.LEARNER_THREADS)
def _description(serialised: bytes) -> Description:
    listing = market_pb2.Listing.FromString(serialised)
    message = outline(listing)
    names, scheme = tuple(message.names), SCHEMES.get(message.coding or FIRST_CODING)
    if scheme is None:
        raise ProtocolError(f"the coding {message.coding[:40]!r} is unknown; upgrade peermarket")
    if not 1 <= len(set(names)) == len(names) <= scheme.most_columns:
        raise ProtocolError(f"a listing must name 1 to {scheme.most_columns} distinct columns")
    if max(map(len, names)) > limits.MAX_TEXT_CHARS:
        raise ProtocolError(f"a column's name is over {limits.MAX_TEXT_CHARS:,} characters")
    if not 1 <= message.history_rows <= listing.rows <= limits.MAX_SERIES_ROWS:
        raise ProtocolError(
            f"a listing must have 1 to {limits.MAX_SERIES_ROWS:,} rows, its history among them"
        )
    if not YEAR_1 <= message.first_time <= message.last_time < YEAR_10000:
        raise ProtocolError("a listing's times must run forwards, within the years 1 to 9999")
    if not 1 <= message.step <= message.last_time - message.first_time:
        raise ProtocolError("a listing's step must be positive and within its range of times")
    if len(message.filled) != len(names) or max(message.filled) > listing.rows:
        raise ProtocolError("a listing must count each column's values, within its rows")
    if (message.ahead and message.delay) or message.ahead * message.step > YEAR_10000:
        raise ProtocolError("a listing that is ahead must have no delay, and be within 8,000 years")
    gate = _gate(message)
    if len(message.later_levels) >= (most := scheme.most_sets(len(names))):
        raise ProtocolError(f"this listing may have at most {most - 1} later sets of levels")
    centres, shares = _unpack_levels(message, len(names), scheme)
    description = Description(
        names=names,
        rows=listing.rows,
        history_rows=message.history_rows,
        step=message.step,
        first_time=message.first_time,
        last_time=message.last_time,
        filled=np.array(message.filled, np.int64),
        centres=centres,
        shares=shares,
        delay=-gate.leads[0] if gate else (message.delay - message.ahead) * message.step,
        gate=gate,
        spacing=message.calendar,
        scheme=scheme,
        later=tuple(_unpack_levels(each, len(names), scheme) for each in message.later_levels),
    )
    if listing.WhichOneof("kind") != _arm(description):
        raise ProtocolError(f"a listing with this coding and levels must be a {_arm(description)}")
    return description


def _gate(message: columns_pb2.ColumnListing) -> Gate | None:
    """It checks the calendar too."""
    try:
        Calendar.parse(message.step, message.calendar)
        gate = Gate(message.gate, message.gate_zone[:64]) if message.gate else None
    except ValueError as error:
        raise ProtocolError(f"a listing's calendar or gate is not usable: {error}") from None
    if gate and (message.delay or message.ahead != gate.leads[0] // message.step):
        raise ProtocolError("a listing's `ahead` must follow from its gate, with no delay")
    return gate


def _unpack_levels(
    message: columns_pb2.ColumnListing | columns_pb2.ColumnLevels, columns: int, scheme: Scheme
) -> tuple[Floats, Floats]:
    centres = unpack(message.centres, np.float64, (columns, LEVELS), "centres")
    shares = unpack(message.shares, np.float64, (columns, LEVELS), "shares")
    if np.abs(centres).max() > _LARGEST_CENTRE or (
        not scheme.joint and (np.diff(centres) < 0).any()
    ):
        raise ProtocolError(f"a column's centres must never fall, nor pass {_LARGEST_CENTRE:g}")
    if shares.min() < _LEAST_SHARE or shares.max() > 1 or not np.allclose(shares.sum(axis=1), 1):
        raise ProtocolError(f"a column's shares must be {_LEAST_SHARE:g} or more, and sum to 1")
    if scheme.joint and (shares != shares[0]).any():
        raise ProtocolError("the columns of joint cells must all have the same shares")
    return centres, shares


def pack_cells(cells: Cells) -> columns_pb2.ColumnCells:
    # A reader that knows of no later levels takes their rows for an outage.
    first = np.where(cells.codes < LEVELS, cells.codes, EMPTY)
    message = columns_pb2.ColumnCells(
        times=pack(cells.times, np.int64), codes=pack(first, np.uint8)
    )
    if not np.array_equal(first, cells.codes):
        message.later_codes.CopyFrom(pack(cells.codes, np.uint8))
    return message


def shorten(message: columns_pb2.ColumnCells) -> None:
    """Give the times as their gaps, if they rise and that takes fewer bytes."""
    times = unpack(message.times, np.int64, (None,), "times")
    gaps = np.diff(times)
    if not len(gaps) or gaps.min() <= 0:
        return
    starts = np.flatnonzero(np.diff(gaps, prepend=0))
    unit = int(np.gcd.reduce(gaps[starts]))
    short = columns_pb2.TimeGaps(
        first=int(times[0]),
        unit=unit,
        gaps=(gaps[starts] // unit).tolist(),
        counts=np.diff(starts, append=len(gaps)).tolist(),
    )
    if short.ByteSize() < message.times.ByteSize():
        message.time_gaps = short.SerializeToString()
        message.ClearField("times")


def _unpack_times(message: columns_pb2.ColumnCells, rows: int) -> Times:
    """There are `rows` of them. Codes have come for each, so a short message cannot make many."""
    if not message.time_gaps:
        times = unpack(message.times, np.int64, (rows,), "times")
        if ((times < YEAR_1) | (times >= YEAR_10000)).any():
            raise ProtocolError(_OUTSIDE_THE_YEARS)
        return times
    try:
        short = columns_pb2.TimeGaps.FromString(message.time_gaps)
    except DecodeError:
        raise ProtocolError("time_gaps does not parse") from None
    if message.HasField("times") or not len(short.gaps) == len(short.counts) < rows:
        raise ProtocolError("time_gaps must come without times, and have a count for each gap")
    gaps, counts = np.array(short.gaps, np.uint64), np.array(short.counts, np.int64)
    if not (short.unit and gaps.all() and counts.all()) or 1 + counts.sum() != rows:
        raise ProtocolError(f"time_gaps must give {rows:,} rising times, one for each row of codes")
    # Within these bounds, the sums below are far from overflowing.
    length = short.unit * float(gaps.astype(np.float64) @ counts)
    if not YEAR_1 <= short.first < YEAR_10000 or length > 2 * (YEAR_10000 - YEAR_1):
        raise ProtocolError(_OUTSIDE_THE_YEARS)
    steps = np.repeat((gaps * np.uint64(short.unit)).astype(np.int64), counts)
    times = np.append(short.first, steps).cumsum()
    if times[-1] >= YEAR_10000:
        raise ProtocolError(_OUTSIDE_THE_YEARS)
    return times


def unpack_cells(
    message: columns_pb2.ColumnCells, book: Codebook, *, is_delivery: bool = False
) -> Cells:
    """A stream's codes may be of later levels than the book has: see `Codebook.knows`."""
    if message.time_gaps and not is_delivery:  # whose size is bounded by its contract
        raise ProtocolError("only a delivery may have time_gaps")
    codes = unpack(message.codes, np.uint8, (None, len(book.centres)), "codes")
    times = _unpack_times(message, len(codes))
    if ((codes >= book.levels) & (codes != EMPTY)).any():
        raise ProtocolError(f"codes at this ε must be below {book.levels}, or {EMPTY} if empty")
    if message.HasField("later_codes"):
        first, codes = codes, unpack(message.later_codes, np.uint8, codes.shape, "later_codes")
        if (np.where(codes < LEVELS, codes, EMPTY) != first).any() or (
            (codes != EMPTY)
            & ((codes % LEVELS >= book.levels) | (codes >= EMPTY // LEVELS * LEVELS))
        ).any():
            raise ProtocolError("later_codes must agree with codes, and be levels of this ε")
    if book.joint and ((codes != codes.min(axis=1, keepdims=True)) & (codes != EMPTY)).any():
        raise ProtocolError("the filled columns of a row must all have its cell's code")
    return Cells(times, codes)
