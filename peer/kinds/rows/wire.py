"""A row listing's public facts and deliveries on the wire."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from peer import ladder
from peer.base import limits
from peer.base.errors import ProtocolError
from peer.privacy.frame import Frame
from peer.privacy.moments import Moments, Parts, from_means, noise_levels, value_count
from peer.protocol.arrays import pack, unpack
from peer.v1 import market_pb2 as pb
from peer.v1 import rows_pb2

MAX_TARGET = 1e30
UNLABELLED = ""  # the class of rows whose own is not public; no label is spelt so
_CHUNK_VALUES = (limits.MAX_CHUNK_BYTES - 1024) // 4


@dataclass(frozen=True)
class Description:
    rows: int
    frame: Frame
    space: str
    classes: tuple[str, ...]
    numeric: bool

    @property
    def dimension(self) -> int:
        return len(self.frame.centre)

    @property
    def outputs(self) -> int:
        return 1 if self.numeric else len(self.classes)

    def noise(self, rung: float) -> Parts:
        return noise_levels(rung, self.rows, self.frame.radius)

    def to_listing(self) -> pb.Listing:
        return pb.Listing(
            rows=self.rows,
            for_sale=self.outputs > 0,
            row_listing=rows_pb2.RowListing(
                dimension=self.dimension,
                space=self.space,
                classes=self.classes,
                numeric_target=self.numeric,
                centre=pack(self.frame.centre, np.float32),
                radius=self.frame.radius,
            ),
        )

    @classmethod
    def from_listing(cls, listing: pb.Listing) -> Self:
        kind = listing.row_listing
        centre = unpack(kind.centre, np.float32, (kind.dimension,), "the centre")
        classes = tuple(kind.classes)
        if not listing.rows or ladder.as_rung(listing.preview_epsilon) is None:
            raise ProtocolError("the listing must have rows, and a preview ε on the ladder")
        if not 0.001 <= kind.radius <= 1 or np.linalg.norm(centre.astype(np.float64)) > 1.1:
            raise ProtocolError("the listing's centre or radius cannot be that of unit rows")
        if len(set(classes)) < len(classes) or (classes and kind.numeric_target):
            raise ProtocolError("the listing must have distinct classes or a numeric target")
        if len(classes) > limits.MAX_CLASSES:
            raise ProtocolError(f"the listing has over {limits.MAX_CLASSES:,} classes")
        if max(map(len, (kind.space, *classes))) > limits.MAX_TEXT_CHARS:
            raise ProtocolError(f"the listing has a name over {limits.MAX_TEXT_CHARS:,} characters")
        frame = Frame(centre, kind.radius)
        return cls(listing.rows, frame, kind.space, classes, kind.numeric_target)


def space_mismatch(
    asked: tuple[int, str], listed: tuple[int, str], whose: str = "the listing's"
) -> str | None:
    """Why two (dimension, space) pairs do not match, or None. An unnamed space matches any."""
    remedy = "embed both with one model, or list the same columns in `vector`"
    if asked[0] != listed[0]:
        return f"{whose} rows have {listed[0]:,} features, not {asked[0]:,}; {remedy}"
    if asked[1] and listed[1] and asked[1] != listed[1]:
        return f"{whose} space is {listed[1][:200]!r}, not {asked[1][:200]!r}; {remedy}"
    return None


def to_chunks(values: NDArray[Any], frame: Frame) -> Iterator[pb.Chunk]:
    for start in range(0, len(values), _CHUNK_VALUES):
        chunk = rows_pb2.RowChunk(values=pack(values[start : start + _CHUNK_VALUES], np.float32))
        if frame.target_range and not start:
            chunk.target_low, chunk.target_high = frame.target_range
        yield pb.Chunk(rows=chunk)


def from_chunks(chunks: Sequence[pb.Chunk], listing: Description, rung: float) -> Moments:
    parts = [unpack(chunk.rows.values, np.float32, (None,), "a chunk") for chunk in chunks]
    found, wanted = sum(map(len, parts)), value_count(listing.dimension, listing.outputs)
    if found != wanted:
        raise ProtocolError(f"the delivery has {found:,} values, but must have {wanted:,}")
    frame = frame_of(chunks[0], listing)
    return from_means(np.concatenate(parts), frame, listing.rows, listing.noise(rung))


def chunk_part(place: int) -> slice:
    """The values of a delivery that a committed block holds."""
    return slice(place * _CHUNK_VALUES, (place + 1) * _CHUNK_VALUES)


def frame_of(first: pb.Chunk, listing: Description) -> Frame:
    """The listing's frame, with the range of a numeric target, which only a delivery tells."""
    if not listing.numeric:
        return listing.frame
    low, high = first.rows.target_low, first.rows.target_high
    if not -MAX_TARGET <= low < high <= MAX_TARGET:
        raise ProtocolError(f"the delivery's target cannot range from {low:g} to {high:g}")
    return replace(listing.frame, target_range=(low, high))
