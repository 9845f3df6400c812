"""A published keyed listing. It holds only noised slots."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peer import ladder
from peer.base.types import Keys, Places
from peer.kinds.keyed import wire
from peer.kinds.keyed.wire import Edition
from peer.kinds.selling import Block, Blocks
from peer.protocol.envelope import RefusalError
from peer.v1 import envelope_pb2
from peer.v1 import market_pb2 as pb

SCORECARD = "listed_scorecard"  # in a block: a KeyedListing that has nothing else
_RECORDS_A_CHUNK = 15_000  # of the widest, they fit a chunk, and so does a committed block


def codes_name(rung: float) -> str:
    """In a block, each rung is an array of its own, so that only those in demand are loaded."""
    return f"codes_{ladder.LADDER.index(rung)}"


def stored(edition: Edition) -> dict[str, NDArray[Any]]:
    return {
        "salt": np.array(edition.salt),
        "keys": np.array(edition.span.edges),
        "width": np.array(edition.width),
        "names": np.array(edition.names, str),
        "centres": edition.centres,
        "shares": edition.shares,
        "id_case": np.array(edition.id_case),
        "coding": np.array(edition.coding),
    }


def edition_of(block: Block) -> Edition:
    first, end = block["keys"].tolist()
    outline = tuple(block["names"].tolist()), block["centres"], block["shares"]
    coding = str(block.get("id_case", "")), str(block.get("coding", wire.JOINT))
    return Edition(str(block["salt"]), first, end - first, int(block["width"]), *outline, *coding)


class KeyedStock:
    """Each block is an edition. The newest is listed, and deals on the others are still served.

    With editions of changes, the first one is listed, and all are on sale.
    """

    def __init__(self, blocks: Blocks, preview_rung: float) -> None:
        self.blocks, self.preview_rung = blocks, preview_rung
        self._editions = list(map(edition_of, blocks))
        self._listed = 0 if self._editions[0].has_changes else -1
        self.edition = self._editions[self._listed]
        self.keys: Keys = np.arange(self._editions[-1].end)

    def describe(self) -> pb.Listing:
        listing = self.edition.listing(self._editions[0].salt)
        if self.edition.has_changes:
            listing.rows, listing.keyed_listing.changes = len(self.keys), len(self.blocks) - 1
        if SCORECARD in self.blocks[0]:
            listing.keyed_listing.MergeFromString(self.blocks[0][SCORECARD].tobytes())
        return listing

    def measure(self, query: pb.Query) -> pb.MeasurementResponse:
        if not query.HasField("keyed"):
            raise RefusalError(envelope_pb2.REASON_MISMATCH, "this listing is keyed by id")
        if query.keyed.salt.hex() != self.edition.salt:
            raise RefusalError(
                envelope_pb2.REASON_LISTING_CHANGED, "the listing has a new edition; ask again"
            )
        keys = np.arange(*self.edition.preview.edges)
        codes = self.blocks[self._listed][codes_name(self.preview_rung)][: len(keys)]
        return pb.MeasurementResponse(keyed=wire.pack_records(keys, codes))

    def chunks(self, epsilon: float, places: Places) -> Iterator[pb.Chunk]:
        for start in range(0, len(places), _RECORDS_A_CHUNK):
            keys = self.keys[places[start : start + _RECORDS_A_CHUNK]]
            codes = [
                block[codes_name(epsilon)][own - edition.first]
                for block, edition in zip(self.blocks, self._editions, strict=True)
                if len(own := keys[edition.span.hold(keys)])
            ]
            yield pb.Chunk(keyed=wire.pack_records(keys, np.concatenate(codes)))
