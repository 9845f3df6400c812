"""Delivered columns: checking their form, and decoding what is held or streamed."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from peer.base import limits
from peer.base.archive import archived
from peer.base.errors import ProtocolError
from peer.base.types import Floats, union
from peer.home.holdings import Delivery, Holding
from peer.kinds.columns import KIND, wire
from peer.kinds.columns.align import Signal
from peer.kinds.columns.codes import SET_CODES, Cells, Codebook
from peer.models.model import FARTHEST_BOUGHT
from peer.protocol.commitments import Due
from peer.protocol.offers import outline
from peer.v1 import market_pb2 as pb

_CODES = 256  # the last is an empty cell's
_RARE = 0.002  # a level with a smaller share counts as empty
_ALARM = 14.0  # the log odds of a run: noise reaches them once in a million rows, for each level


def cells(delivery: Delivery) -> Cells:
    """In the order in which they came."""
    listed = wire.unpack_description(delivery.listing)
    book = listed.codebooks()[delivery.epsilon]
    parts = [chunk.columns.cells for chunk in delivery.chunks]
    rows = sum(rows for part in parts for rows in part.codes.shape[:1])
    if rows > limits.MAX_SERIES_ROWS:
        raise ProtocolError(f"a delivery has more than {limits.MAX_SERIES_ROWS:,} rows")
    whole, end = Cells(np.empty(rows, np.int64), np.empty((rows, len(listed.names)), np.uint8)), 0
    for message in parts:
        part = wire.unpack_cells(message, book, is_delivery=True)
        if not book.knows(part.codes):
            raise ProtocolError("a delivery has codes of levels that its listing lacks")
        start, end = end, end + len(part.times)
        whole.times[start:end], whole.codes[start:end] = part.times, part.codes
    return whole


def check_block(listing: pb.Listing, epsilon: float, due: Due, chunk: pb.Chunk) -> None:
    times = cells(Delivery(listing, epsilon, [chunk])).times
    block = due.block
    within = (block.start <= times) & (times < block.end)
    if due.among > 1 or not len(times) == len(union(times[within])) == block.rows:
        raise ProtocolError("a block does not hold the rows that were committed for its range")


def described(holding: Holding) -> wire.Description:
    """The newest listing with all the levels that any delivery had: an old one may come late."""
    listings = [each.listing for each in reversed(KIND.current(holding))]
    return wire.unpack_description(max(listings, key=lambda each: len(outline(each).later_levels)))


def merged(deliveries: Sequence[Delivery]) -> tuple[Cells, dict[float, NDArray[np.bool_]]]:
    """Each row once, by rising time, at the highest rung that it came at; and each rung's rows."""
    parts = [(each.epsilon, cells(each)) for each in deliveries]
    times = union(*(part.times for _, part in parts))
    codes = np.empty((len(times), parts[0][1].codes.shape[1]), np.uint8)
    rungs: dict[float, NDArray[np.bool_]] = {}
    is_free = np.ones(len(times), np.bool_)
    for rung, part in sorted(parts, key=lambda pair: -pair[0]):
        rows = times.searchsorted(part.times)
        if (is_new := is_free[rows]).any():
            rows = rows[is_new]
            codes[rows], is_free[rows] = part.codes[is_new], False
            rungs.setdefault(rung, np.zeros(len(times), np.bool_))[rows] = True
    return Cells(times, codes), rungs


@archived("columns.Bought")
@dataclass(frozen=True)
class Bought:
    """What is held of a listing, decoded to the columns' own units."""

    names: tuple[str, ...]
    signal: Signal
    shares: Floats  # of the levels, by which most of it was decoded
    draw: str = ""  # a hash of the draw that those are of, since release 3

    @classmethod
    def of(cls, holding: Holding) -> Self:
        """Each rung's codes are read with the levels' shares refitted to them."""
        listed, (held, rungs) = described(holding), merged(KIND.current(holding))
        values, books = np.empty(held.codes.shape), {}
        for rung, rows in rungs.items():
            books[rung] = listed.codebooks()[rung].refitted(held.codes[rows])
            values[rows] = books[rung].values(held.codes[rows])
        main = books[max(rungs, key=lambda rung: np.count_nonzero(rungs[rung]))]
        signal = listed.signal(held.times, values)
        return cls(listed.names, signal, main.shares, _draw(holding.deliveries[-1]))

    def extended(self, holding: Holding) -> Self:
        """With the rows that it lacks, each from the highest rung at which it came.

        No row's value depends on the other later rows, so a forecast can always be made again.
        """
        times, values = [self.signal.times], [self.signal.values]
        for delivery in sorted(holding.deliveries, key=lambda each: -each.epsilon):
            listed = wire.unpack_description(delivery.listing)
            if (listed.names, listed.step) != (self.names, self.signal.step):
                continue  # its name has passed to other data
            book, part = listed.codebooks()[delivery.epsilon], cells(delivery)
            if self.draw in ("", _draw(delivery)):
                book = replace(book, shares=self.shares)
            times.append(part.times)
            values.append(book.values(part.codes))
        rising, first = np.unique(np.concatenate(times), return_index=True)
        return replace(
            self, signal=replace(self.signal, times=rising, values=np.vstack(values)[first])
        )


def _draw(delivery: Delivery) -> str:
    return hashlib.sha256(KIND.draw_of(delivery.listing)).hexdigest()


def bought_of(holdings: Mapping[str, Holding]) -> dict[str, Bought]:
    return {name: Bought.of(holding) for name, holding in holdings.items()}


class Onsets:
    """One stream's decoder, which is given each row once, in order of time.

    A series may settle on a level that its history left empty. One code of such a level is nearly
    always the channel's noise, and decodes to about the mean. A run of them is not, and reads as
    the level itself. The test for a run is Page's cumulative sum.
    """

    def __init__(self, book: Codebook) -> None:
        self._evidence = np.zeros((len(book.mean), _CODES))  # of a run of each code
        self.read_by(book)

    def read_by(self, book: Codebook) -> None:
        self._book = book
        self._shares, self._centres = np.ones((2, len(book.mean), _CODES))
        for number, each in enumerate((book, *book.later)):
            shares, sums = (
                fine.reshape(len(fine), book.levels, -1).sum(axis=2)
                for fine in (each.shares, each.shares * each.centres)
            )
            own = slice(number * SET_CODES, number * SET_CODES + book.levels)
            self._shares[:, own], self._centres[:, own] = shares, sums / shares
        self._is_empty = self._shares < _RARE

    def values(self, codes: NDArray[np.uint8]) -> tuple[Floats, Floats]:
        """[row, column] in the columns' own units: the likeliest, and what a model is shown."""
        book, columns = self._book, np.arange(codes.shape[1])
        plain = book.values(codes)
        if not (self._evidence.any() or self._is_empty[columns, codes].any()):
            return plain, plain
        values, chance = plain.copy(), (1 - book.keep) / book.levels
        for row, found in zip(codes, values, strict=True):
            usual = book.keep * self._shares[columns, row] + chance
            in_run = book.keep * (row[:, None] == np.arange(_CODES)) + chance
            step = np.log(in_run / usual[:, None]) * (row < _CODES - 1)[:, None] * self._is_empty
            self._evidence = (self._evidence + step).clip(0, 2 * _ALARM)
            is_on = self._evidence[columns, row] > _ALARM
            found[is_on] = self._centres[columns, row][is_on]
        # The correction at each tick has no bounds of its own.
        reach = FARTHEST_BOUGHT * book.deviation * np.sqrt(book.kept)
        return values, values.clip(plain - reach, plain + reach)
