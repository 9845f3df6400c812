"""Delivered columns: checking their form, and decoding all that is held of a listing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from peer import ladder
from peer.base import limits
from peer.base.errors import ProtocolError
from peer.base.types import Floats, Keys, union
from peer.home.holdings import Delivery, Holding
from peer.kinds.columns import KIND, wire
from peer.kinds.columns.align import Signal
from peer.kinds.columns.codes import Cells
from peer.protocol import scopes
from peer.protocol.commitments import Due
from peer.protocol.listings import outline
from peer.v1 import market_pb2 as pb


@dataclass(frozen=True)
class Decoded:
    """Bought columns. A value, in its own unit, is `centre + scale * signal`."""

    names: tuple[str, ...]
    signal: Signal
    centre: Floats
    scale: Floats
    shares: Floats  # of the levels, by which most of the codes were decoded
    rungs: Mapping[float, NDArray[np.bool_]]  # the rows that are held at each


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


def keys(delivery: Delivery) -> tuple[Keys, int]:
    return cells(delivery).times, 1


def check_block(listing: pb.Listing, epsilon: float, due: Due, chunk: pb.Chunk) -> None:
    times = cells(Delivery(listing, epsilon, [chunk])).times
    block = due.block
    within = (block.start <= times) & (times < block.end)
    if due.among > 1 or not len(times) == len(union(times[within])) == block.rows:
        raise ProtocolError("a block does not hold the rows that were committed for its range")


def _current(holding: Holding) -> list[Delivery]:
    draw = KIND.draw_of(holding.listing)
    return [each for each in holding.deliveries if KIND.draw_of(each.listing) == draw]


def described(holding: Holding) -> wire.Description:
    """The newest listing with all the levels that any delivery had: an old one may come late."""
    listings = [each.listing for each in reversed(_current(holding))]
    return wire.unpack_description(max(listings, key=lambda each: len(outline(each).later_levels)))


def merged(deliveries: Sequence[Delivery]) -> tuple[Cells, NDArray[np.uint8]]:
    """Each row once, by rising time, at the highest rung that it came at: its place in HELD_AT."""
    best_last = sorted(deliveries, key=lambda each: -each.epsilon)[::-1]
    parts = list(map(cells, best_last))
    times = union(*(part.times for part in parts))
    codes = np.empty((len(times), parts[0].codes.shape[1]), np.uint8)
    levels = np.empty(len(times), np.uint8)
    for delivery, part in zip(best_last, parts, strict=True):
        rows = times.searchsorted(part.times)
        codes[rows], levels[rows] = part.codes, scopes.level(delivery.epsilon)
    return Cells(times, codes), levels


def _rungs(levels: NDArray[np.uint8]) -> dict[float, NDArray[np.bool_]]:
    """The rows that are held at each rung, highest first."""
    rows = ((rung, levels == scopes.level(rung)) for rung in reversed(ladder.LADDER))
    return {rung: mask for rung, mask in rows if mask.any()}


def decoded(holding: Holding) -> Decoded:
    """Each rung's codes are read with the levels' shares refitted to them."""
    listed, (held, levels) = described(holding), merged(_current(holding))
    books, rungs = listed.codebooks(), _rungs(levels)
    fitted = {rung: books[rung].refitted(held.codes[rows]) for rung, rows in rungs.items()}
    main = fitted[max(rungs, key=lambda rung: np.count_nonzero(rungs[rung]))]
    tables = np.zeros((len(scopes.HELD_AT), *main.table.shape))
    for rung, book in fitted.items():
        shift, deviation = (book.mean - main.mean)[:, None], book.deviation[:, None]
        tables[scopes.level(rung)] = (shift + deviation * book.table) / main.deviation[:, None]
    scores = tables[levels[:, None], np.arange(len(listed.names)), held.codes]
    signal = listed.signal(held.times, scores)
    return Decoded(listed.names, signal, main.mean, main.deviation, main.shares, rungs)
