"""Delivered columns: checking their form, and decoding all that is held of a listing."""

from dataclasses import dataclass

import numpy as np

from peer.base.errors import ProtocolError
from peer.base.types import Floats, Keys
from peer.home.holdings import Delivery, Holding
from peer.kinds.columns import KIND, wire
from peer.protocol.commitments import Due
from peer.protocol.listings import outline
from peer.v1 import market_pb2 as pb
from peer.valuation.columns.align import Signal
from peer.valuation.columns.codes import Cells


@dataclass(frozen=True)
class Decoded:
    """Bought columns. A value, in its own unit, is `centre + scale * signal`."""

    names: tuple[str, ...]
    signal: Signal
    centre: Floats
    scale: Floats
    shares: Floats  # of the levels, by which most of the codes were decoded


def cells(delivery: Delivery) -> Cells:
    """In the order in which they came."""
    listed = wire.unpack_description(delivery.listing)
    book = listed.codebooks()[delivery.epsilon]
    parts = [wire.unpack_cells(chunk.columns.cells, book) for chunk in delivery.chunks]
    if not all(book.knows(part.codes) for part in parts):
        raise ProtocolError("a delivery has codes of levels that its listing lacks")
    return Cells(
        np.concatenate([np.empty(0, np.int64), *(part.times for part in parts)]),
        np.concatenate([np.empty((0, len(listed.names)), np.uint8), *(p.codes for p in parts)]),
    )


def keys(delivery: Delivery) -> tuple[Keys, int]:
    return cells(delivery).times, 1


def check_block(listing: pb.Listing, epsilon: float, due: Due, chunk: pb.Chunk) -> None:
    times = cells(Delivery(listing, epsilon, [chunk])).times
    block = due.block
    within = (block.start <= times) & (times < block.end)
    if due.among > 1 or not len(times) == len(np.unique(times[within])) == block.rows:
        raise ProtocolError("a block does not hold the rows that were committed for its range")


def _current(holding: Holding) -> list[Delivery]:
    draw = KIND.draw_of(holding.listing)
    return [each for each in holding.deliveries if KIND.draw_of(each.listing) == draw]


def described(holding: Holding) -> wire.Description:
    """The newest listing with all the levels that any delivery had: an old one may come late."""
    listings = [each.listing for each in reversed(_current(holding))]
    return wire.unpack_description(max(listings, key=lambda each: len(outline(each).later_levels)))


def by_rung(holding: Holding) -> dict[float, Cells]:
    """Each held row once, at the highest rung that it came at, by rising time."""
    best_first = sorted(_current(holding), key=lambda each: -each.epsilon)
    parts = list(map(cells, best_first))
    times, first = np.unique(np.concatenate([part.times for part in parts]), return_index=True)
    codes = np.concatenate([part.codes for part in parts])[first]
    rungs = np.repeat([each.epsilon for each in best_first], [len(p.times) for p in parts])[first]
    return {
        rung: Cells(times[rungs == rung], codes[rungs == rung])
        for rung in dict.fromkeys(each.epsilon for each in best_first)
    }


def decoded(holding: Holding) -> Decoded:
    """Each rung's codes are read with the levels' shares refitted to them."""
    listed, held = described(holding), by_rung(holding)
    books = listed.codebooks()
    fitted = {rung: books[rung].refitted(part.codes) for rung, part in held.items()}
    main = fitted[max(held, key=lambda rung: len(held[rung].times))]
    scores = np.concatenate(
        [
            (book.mean - main.mean + book.deviation * book.decode(held[rung].codes))
            / main.deviation
            for rung, book in fitted.items()
        ]
    )
    times = np.concatenate([part.times for part in held.values()])
    order = np.argsort(times, kind="stable")
    signal = Signal(times[order], scores[order], listed.step, listed.delay, listed.spacing)
    return Decoded(listed.names, signal, main.mean, main.deviation, main.shares)
