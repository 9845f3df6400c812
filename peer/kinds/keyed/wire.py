"""A keyed listing's messages. What comes from a seller is checked, and raises ProtocolError."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from peer import ladder
from peer.base import limits
from peer.base.archive import archived
from peer.base.errors import ProtocolError
from peer.base.types import Floats, Keys
from peer.home.holdings import Delivery
from peer.privacy import slots
from peer.privacy.cells import MOST_OUTPUTS
from peer.privacy.response import LEVELS, Noise
from peer.privacy.scorecard import BINS, MOST_COLUMNS
from peer.privacy.slots import WIDTHS, Codes
from peer.protocol.arrays import pack, unpack
from peer.protocol.scopes import Spans
from peer.v1 import keyed_pb2
from peer.v1 import market_pb2 as pb

if TYPE_CHECKING:  # a pickled model loads no cryptography
    from peer.protocol.commitments import Due

JOINT, SCORE, COMMISSION = "slots/1", "score/1", "commission/1"
WITH_CHANGES = {JOINT: "slots-changes/1", SCORE: "score-changes/1"}
CODINGS = (JOINT, SCORE, COMMISSION, *WITH_CHANGES.values())
MOST_SLOTS = 80_000_000  # of an edition, so that its preview fits one message
_MOST_KEYS = 2**40
_PREVIEW_ONE_IN = 8
_EDGE_BYTES = 10


def preview_records(records: int) -> int:
    return -(-records // _PREVIEW_ONE_IN)


@archived("Edition")
@dataclass(frozen=True, eq=False)
class Edition:
    """One draw of a table. Its records have the keys from `first` up to `end`."""

    salt: str  # in hex, as a stored model has it
    first: int
    records: int
    width: int  # the slots in a record
    names: tuple[str, ...]
    centres: Floats  # [name, cell]
    shares: Floats  # [cell]
    id_case: str = ""  # as `spelling.in_case` takes it
    coding: str = JOINT

    @property
    def is_score(self) -> bool:
        return self.coding not in (JOINT, WITH_CHANGES[JOINT])

    @property
    def has_changes(self) -> bool:
        """Then it is the first edition, and each later one has as many records, after its own."""
        return self.coding in WITH_CHANGES.values()

    @property
    def change_noise(self) -> Noise:
        return slots.change_noise(self.is_score)

    @property
    def noise(self) -> Noise:
        return slots.noise(self.records, self.is_score)

    @property
    def draw(self) -> tuple[str, int, int, int]:
        """What tells it from any other."""
        return self.salt, self.first, self.records, self.width

    @property
    def end(self) -> int:
        return self.first + self.records

    @property
    def span(self) -> Spans:
        return Spans((self.first, self.end))

    @property
    def preview(self) -> Spans:
        return Spans((self.first, self.first + preview_records(self.records)))

    def listing(self, origin: str) -> pb.Listing:
        listed = keyed_pb2.KeyedListing(
            coding=self.coding,
            salt=bytes.fromhex(self.salt),
            first=self.first,
            width=self.width,
            origin=bytes.fromhex(origin),
            names=self.names,
            centres=pack(self.centres, np.float64),
            shares=pack(self.shares, np.float64),
            id_case=self.id_case,
        )
        is_offer = self.coding == COMMISSION
        return pb.Listing(rows=self.end, for_sale=True, commission=is_offer, keyed_listing=listed)

    @classmethod
    def of(cls, listing: pb.Listing) -> Self:
        listed, records = listing.keyed_listing, listing.rows - listing.keyed_listing.first
        names, (records, odd) = tuple(listed.names), divmod(records, 1 + listed.changes)
        if odd or (listed.first if listed.coding in WITH_CHANGES.values() else listed.changes):
            raise ProtocolError("editions of changes need their coding, and the first one's size")
        if {len(listed.salt), len(listed.origin)} != {limits.SALT_BYTES}:
            raise ProtocolError(f"a keyed listing's salts have {limits.SALT_BYTES} bytes")
        if listed.width not in WIDTHS:
            raise ProtocolError(f"a record's width must be one of {WIDTHS}")
        if not 0 < records * listed.width <= MOST_SLOTS or listing.rows > _MOST_KEYS:
            raise ProtocolError(f"an edition has 1 to {MOST_SLOTS:,} slots")
        if not 0 < len(set(names)) == len(names) <= MOST_OUTPUTS or any(
            len(name) > limits.MAX_TEXT_CHARS for name in names
        ):
            raise ProtocolError(f"a keyed listing has 1 to {MOST_OUTPUTS} short, distinct names")
        centres = unpack(listed.centres, np.float64, (len(names), LEVELS), "centres")
        shares = unpack(listed.shares, np.float64, (LEVELS,), "shares")
        if not ((shares > 0) & (shares <= 1)).all() or abs(shares.sum() - 1) > 1e-6:
            raise ProtocolError("the cells' shares must be positive, and sum to 1")
        if listing.commission != (listed.coding == COMMISSION):
            raise ProtocolError(f"a listing takes commissions only under the coding {COMMISSION}")
        _check_scorecard(listing)
        if listed.id_case not in ("", "lower", "upper"):
            raise ProtocolError('the case of the ids must be "lower", "upper" or empty')
        outline = names, centres, shares, listed.id_case, listed.coding
        return cls(listed.salt.hex(), listed.first, records, listed.width, *outline)


def _check_scorecard(listing: pb.Listing) -> None:
    columns = listing.keyed_listing.scorecard
    if len(columns) > MOST_COLUMNS or any(
        not 0 < len(each.bins) == len(each.points) <= BINS
        or not np.isfinite(each.points).all()
        or max(map(len, (each.name, *each.bins))) > limits.MAX_TEXT_CHARS
        for each in columns
    ):
        raise ProtocolError(f"a scorecard has up to {MOST_COLUMNS} columns of {BINS} short bins")


@dataclass(frozen=True, eq=False)
class Records:
    rung: float
    keys: Keys
    codes: Codes  # [record, slot]


def pack_records(keys: Keys, codes: Codes) -> keyed_pb2.KeyedRecords:
    """The keys must rise."""
    breaks = np.flatnonzero(np.diff(keys) > 1)
    edges = np.column_stack([keys[np.r_[0, breaks + 1]], keys[np.r_[breaks, -1]] + 1])
    return keyed_pb2.KeyedRecords(edges=edges.ravel().tolist(), codes=pack(codes, np.uint8))


def unpack_records(
    messages: Sequence[keyed_pb2.KeyedRecords], within: Spans, edition: Edition, epsilon: float
) -> Records:
    rung, width = ladder.as_rung(epsilon) or ladder.LADDER[0], edition.width
    keys, codes = [np.empty(0, np.int64)], [np.empty((0, width), np.uint8)]
    for message in messages:
        spans = Spans.from_wire(message.edges)
        if not spans or spans - within:
            raise ProtocolError("it sent no records, or others than were due")
        count = sum(end - start for start, end in spans)
        codes.append(unpack(message.codes, np.uint8, (count, width), "codes"))
        keys += [np.arange(*span) for span in spans]
        if codes[-1].max() >= (levels := edition.noise.channels[rung].levels):
            raise ProtocolError(f"a code at ε = {ladder.label(rung)} must be below {levels}")
    return Records(rung, np.concatenate(keys), np.concatenate(codes))


def query(edition: Edition) -> pb.Query:
    return pb.Query(keyed=keyed_pb2.KeyedQuery(salt=bytes.fromhex(edition.salt)))


def previewed(edition: Edition, epsilon: float, response: pb.MeasurementResponse) -> Records:
    if tuple(response.keyed.edges) != edition.preview.edges:
        raise ProtocolError("a preview is the first eighth of the edition's records")
    return unpack_records([response.keyed], edition.preview, edition, epsilon)


def delivered(delivery: Delivery) -> Records:
    chunks = [chunk.keyed for chunk in delivery.chunks]
    everything = Spans.of([(0, delivery.listing.rows)])
    return unpack_records(chunks, everything, Edition.of(delivery.listing), delivery.epsilon)


def delivery_bytes(listing: pb.Listing, records: int) -> int:
    return records * listing.keyed_listing.width + 2 * limits.MAX_SPANS * _EDGE_BYTES


def check_block(listing: pb.Listing, epsilon: float, due: "Due", chunk: pb.Chunk) -> None:
    within = Spans.of([(max(due.block.start, 0), min(due.block.end, listing.rows))])
    records = unpack_records([chunk.keyed], within, Edition.of(listing), epsilon)
    if len(records.keys) != due.block.rows or due.among > 1:
        raise ProtocolError("a block must be one chunk, with the records that were committed to")
