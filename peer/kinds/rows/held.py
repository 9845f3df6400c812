"""Delivered moments: checking their form, and the best that is held of a listing."""

import math
from typing import TYPE_CHECKING

import numpy as np

from peer.base.errors import ProtocolError
from peer.base.types import Floats, Keys
from peer.home.holdings import Delivery, Holding
from peer.kinds.rows import KIND, wire
from peer.kinds.rows.released import DeliveredMoments, View
from peer.privacy.moments import split, upper, value_count
from peer.protocol.arrays import unpack
from peer.v1 import market_pb2 as pb

if TYPE_CHECKING:  # a pickled model loads no cryptography
    from peer.protocol.commitments import Due, Rung

# Honest rungs pass these bounds less than once in 10^12 times.
_SURPRISE = 30
_ROUNDING = 2.0**-22  # of float32, with room to spare


def bought(delivery: Delivery) -> DeliveredMoments:
    listed = wire.RowDescription.from_listing(delivery.listing)
    moments = wire.from_chunks(delivery.chunks, listed, delivery.epsilon)
    frame, noise = moments.frame, moments.noise
    centre = frame.centre.astype(np.float64)
    view = View(centre, frame.radius, moments.offset, moments.second, noise.offset, noise.second)
    return DeliveredMoments(
        moments.rows,
        view,
        moments.cross,
        moments.totals,
        noise.cross,
        noise.totals,
        listed.classes,
        frame.target_range,
    )


def best(holding: Holding) -> Delivery:
    """The highest rung of the listing's present draw. The lower ones add nothing to it."""
    draw = KIND.draw_of(holding.listing)
    current = (each for each in holding.deliveries if KIND.draw_of(each.listing) == draw)
    return max(current, key=lambda each: each.epsilon)


def keys(delivery: Delivery) -> tuple[Keys, int]:
    return np.zeros(1, np.int64), bought(delivery).rows


def check_block(listing: pb.Listing, epsilon: float, due: "Due", chunk: pb.Chunk) -> None:
    listed = wire.RowDescription.from_listing(listing)
    values = range(value_count(listed.dimension, listed.outputs))
    if not values[wire.chunk_part(due.among - 1)] or values[wire.chunk_part(due.among)]:
        raise ProtocolError("the commitment has too few blocks for the listing, or too many")
    unpack(chunk.rows.values, np.float32, (len(values[wire.chunk_part(due.place)]),), "a block")
    if not due.place:
        wire.frame_of(chunk, listed)


def contradiction(listing: pb.Listing, place: int, lower: "Rung", higher: "Rung") -> str | None:
    """A lower rung is the higher one plus noise of a known size, so their gap is that noise."""
    listed = wire.RowDescription.from_listing(listing)
    if lower.epsilon == higher.epsilon:
        return None if lower.chunk.rows == higher.chunk.rows else "it gave one rung in two ways"
    ends = [(each.chunk.rows.target_low, each.chunk.rows.target_high) for each in (lower, higher)]
    added = (_variances(listed, lower.epsilon) - _variances(listed, higher.epsilon))[
        wire.chunk_part(place)
    ]
    low, high = (
        unpack(each.chunk.rows.values, np.float32, added.shape, "a chunk").astype(float)
        for each in (lower, higher)
    )
    if ends[0] != ends[1]:
        return "its two rungs give the target different ranges"
    gaps, rounding = np.abs(low - high), _ROUNDING * (1 + abs(low))
    squares = float(np.sum(gaps**2 / (added + rounding**2)))
    # Too small a gap shows one rung sold as another. Rounding may hide a gap, so it is added here.
    widest = float(np.sum((gaps + rounding) ** 2 / added))
    # Laurent and Massart's bounds on a chi-squared variable.
    width = 2 * math.sqrt(len(added) * _SURPRISE)
    if len(added) - width <= widest and squares <= len(added) + width + 2 * _SURPRISE:
        return None
    return (
        f"its two rungs differ by {math.sqrt(squares / len(added)):.3g} times the noise that "
        "lies between them"
    )


def _variances(listed: wire.RowDescription, rung: float) -> Floats:
    """Of each value of a delivery."""
    variances = np.empty(value_count(listed.dimension, listed.outputs))
    parts = split(variances, listed.dimension)
    for part, noise in zip(parts, listed.noise(rung), strict=True):
        part[:] = noise**2
    parts[1][upper(np.eye(listed.dimension, dtype=bool))] *= 2
    return variances
