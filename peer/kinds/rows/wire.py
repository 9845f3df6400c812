"""A row listing's public facts and deliveries on the wire."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from peer import ladder
from peer.base import limits
from peer.base.errors import ProtocolError
from peer.base.text import plain
from peer.home.holdings import Delivery, Holding
from peer.kinds.rows import KIND
from peer.kinds.rows.released import DeliveredMoments, HeldMoments, View, squares_range
from peer.privacy.frame import Frame
from peer.privacy.moments import (
    Moments,
    Parts,
    covers_schema,
    from_means,
    noise_levels,
    split,
    upper,
    value_count,
)
from peer.privacy.schema import MOST_CHARS, MOST_FIELDS, Field, Schema
from peer.protocol.arrays import pack, unpack
from peer.v1 import market_pb2 as pb
from peer.v1 import rows_pb2

if TYPE_CHECKING:  # a pickled model loads no cryptography
    from peer.protocol.commitments import Due, Rung

MAX_TARGET = 1e30
UNLABELLED = ""  # the class of rows whose own is not public; no label is spelt so
_CHUNK_VALUES = (limits.MAX_CHUNK_BYTES - 1024) // 4
_SURPRISE = 30  # honest rungs contradict each other less than once in 10^12 times
_ROUNDING = 2.0**-22  # of float32, with room to spare


@dataclass(frozen=True)
class TableTerms:
    """What a mixed table's listing adds."""

    schema: Schema
    outcome: str  # the name of the label or target
    schema_budget: float

    @property
    def least_rung(self) -> float:
        """The lowest ε within which the schema and a rung's moments lie together."""
        return next(rung for rung in ladder.LADDER if covers_schema(rung, self.schema_budget))

    def to_wire(self, rows: rows_pb2.RowListing | None = None) -> rows_pb2.TableListing:
        columns = [rows_pb2.TableColumn(**asdict(field)) for field in self.schema.fields]
        return rows_pb2.TableListing(
            rows=rows, columns=columns, outcome=self.outcome, schema_budget=self.schema_budget
        )

    @classmethod
    def from_wire(cls, table: rows_pb2.TableListing) -> Self:
        fields = tuple(Field(c.name, tuple(c.knots), tuple(c.categories)) for c in table.columns)
        if not 1 <= len({field.name for field in fields}) == len(fields) <= MOST_FIELDS:
            raise ProtocolError(f"a table must have 1 to {MOST_FIELDS} columns, named apart")
        for field in fields:
            if field.fault:
                raise ProtocolError(f"the column {plain(field.name[:40])!r} {field.fault}")
        if len(table.outcome) > MOST_CHARS:
            raise ProtocolError(f"the table's outcome has a name of over {MOST_CHARS} characters")
        return cls(Schema(fields), table.outcome, table.schema_budget)


@dataclass(frozen=True)
class RowDescription:
    rows: int
    frame: Frame
    space: str
    classes: tuple[str, ...]
    numeric: bool
    table: TableTerms | None = None  # None for embeddings

    @property
    def schema(self) -> Schema | None:
        return self.table.schema if self.table else None

    @property
    def dimension(self) -> int:
        return len(self.frame.centre)

    @property
    def outputs(self) -> int:
        return 1 if self.numeric else len(self.classes)

    @property
    def values(self) -> int:
        """How many a delivery has."""
        return value_count(self.dimension, self.outputs)

    def noise(self, rung: float) -> Parts:
        spent = self.table.schema_budget if self.table else 0
        return noise_levels(rung, self.rows, self.frame.radius, spent)

    def to_listing(self) -> pb.Listing:
        rows = rows_pb2.RowListing(
            dimension=self.dimension,
            space=self.space,
            classes=self.classes,
            numeric_target=self.numeric,
            centre=pack(self.frame.centre, np.float32),
            radius=self.frame.radius,
        )
        arm = {"table_listing": self.table.to_wire(rows)} if self.table else {"row_listing": rows}
        return pb.Listing(rows=self.rows, for_sale=self.outputs > 0, **arm)

    @classmethod
    def from_listing(cls, listing: pb.Listing) -> Self:
        kind, table = encoded_rows(listing), None
        centre = unpack(kind.centre, np.float32, (kind.dimension,), "the centre")
        classes = tuple(kind.classes)
        preview = listing.preview_epsilon
        if not listing.rows or (preview and ladder.as_rung(preview) is None):
            raise ProtocolError("the listing must have rows, and a preview ε on the ladder")
        if not 0.001 <= kind.radius <= 1 or np.linalg.norm(centre.astype(np.float64)) > 1.1:
            raise ProtocolError("the listing's centre or radius cannot be that of unit rows")
        if len(set(classes)) < len(classes) or (classes and kind.numeric_target):
            raise ProtocolError("the listing must have distinct classes or a numeric target")
        if len(classes) > limits.MAX_CLASSES:
            raise ProtocolError(f"the listing has over {limits.MAX_CLASSES:,} classes")
        if max(map(len, (kind.space, *classes))) > limits.MAX_TEXT_CHARS:
            raise ProtocolError(f"the listing has a name over {limits.MAX_TEXT_CHARS:,} characters")
        if listing.HasField("table_listing"):
            table = TableTerms.from_wire(listing.table_listing)
            if not kind.dimension == table.schema.dimension <= limits.MAX_DIRECTIONS:
                raise ProtocolError(
                    f"a table's dimension is its slots and one more, up to {limits.MAX_DIRECTIONS}"
                )
            spent = table.schema_budget
            if spent < 0 or not covers_schema(preview, spent):
                raise ProtocolError("the table's schema spent more than its preview's ε allows")
        frame = Frame(centre, kind.radius)
        return cls(listing.rows, frame, kind.space, classes, kind.numeric_target, table)


def encoded_rows(listing: pb.Listing) -> rows_pb2.RowListing:
    """What both arms of this kind say of their vectors."""
    return listing.table_listing.rows if listing.HasField("table_listing") else listing.row_listing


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


def from_chunks(chunks: Sequence[pb.Chunk], listing: RowDescription, rung: float) -> Moments:
    parts = [unpack(chunk.rows.values, np.float32, (None,), "a chunk") for chunk in chunks]
    found, wanted = sum(map(len, parts)), listing.values
    if found != wanted:
        raise ProtocolError(f"the delivery has {found:,} values, but must have {wanted:,}")
    frame = _frame_of(chunks[0], listing)
    return from_means(np.concatenate(parts), frame, listing.rows, listing.noise(rung))


def _chunk_part(place: int) -> slice:
    """The values of a delivery that a committed block holds."""
    return slice(place * _CHUNK_VALUES, (place + 1) * _CHUNK_VALUES)


def _frame_of(first: pb.Chunk, listing: RowDescription) -> Frame:
    """The listing's frame, with the range of a numeric target, which only a delivery tells."""
    if not listing.numeric:
        return listing.frame
    low, high = first.rows.target_low, first.rows.target_high
    if not -MAX_TARGET <= low < high <= MAX_TARGET:
        raise ProtocolError(f"the delivery's target cannot range from {low:g} to {high:g}")
    return replace(listing.frame, target_range=(low, high))


def delivered(delivery: Delivery) -> DeliveredMoments:
    listed = RowDescription.from_listing(delivery.listing)
    moments = from_chunks(delivery.chunks, listed, delivery.epsilon)
    frame, noise = moments.frame, moments.noise
    centre = frame.centre.astype(np.float64)
    view = View(centre, frame.radius, moments.offset, moments.second, noise.offset, noise.second)
    labelled = moments.cross, moments.totals, noise.cross, noise.totals
    return DeliveredMoments(listed.rows, view, *labelled, listed.classes, frame.target_range)


def purchase(holding: Holding) -> HeldMoments:
    """The highest rung of the listing's present draw. The lower ones add nothing to it."""
    best = max(KIND.current(holding), key=lambda each: each.epsilon)
    return HeldMoments(delivered(best), RowDescription.from_listing(holding.listing).schema)


def check_block(listing: pb.Listing, epsilon: float, due: "Due", chunk: pb.Chunk) -> None:
    listed = RowDescription.from_listing(listing)
    values = range(listed.values)
    if not values[_chunk_part(due.among - 1)] or values[_chunk_part(due.among)]:
        raise ProtocolError("the commitment has too few blocks for the listing, or too many")
    unpack(chunk.rows.values, np.float32, (len(values[_chunk_part(due.place)]),), "a block")
    if not due.place:
        _frame_of(chunk, listed)


def contradiction(listing: pb.Listing, place: int, lower: "Rung", higher: "Rung") -> str | None:
    """A lower rung is the higher one plus noise of a known size, so their gap is that noise."""
    listed = RowDescription.from_listing(listing)
    if lower.epsilon == higher.epsilon:
        return None if lower.chunk.rows == higher.chunk.rows else "it gave one rung in two ways"
    ends = [(each.chunk.rows.target_low, each.chunk.rows.target_high) for each in (lower, higher)]
    added = _variances(listed, lower.epsilon) - _variances(listed, higher.epsilon)
    added = added[_chunk_part(place)]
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
    least, most = squares_range(len(added), _SURPRISE)
    if least <= widest and squares <= most:
        return None
    return (
        f"its two rungs differ by {math.sqrt(squares / len(added)):.3g} times the noise that "
        "lies between them"
    )


def _variances(listed: RowDescription, rung: float) -> NDArray[np.float64]:
    """Of each value of a delivery."""
    variances = np.empty(listed.values)
    parts = split(variances, listed.dimension)
    for part, noise in zip(parts, listed.noise(rung), strict=True):
        part[:] = noise**2
    parts[1][upper(np.eye(listed.dimension, dtype=bool))] *= 2
    return variances
