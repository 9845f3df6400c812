"""Trying a listing of columns by id."""

from collections.abc import Sequence

import numpy as np

from peer.conformance.arms.base import Arm, Ask, BadQuery
from peer.conformance.probe import require
from peer.kinds.keyed import checks
from peer.kinds.keyed import wire as keyed
from peer.kinds.keyed.wire import Edition, Records
from peer.protocol.scopes import Spans
from peer.v1 import envelope_pb2 as wire
from peer.v1 import market_pb2 as pb
from peer.valuation.checks import Verdict


class KeyedArm(Arm[Records]):
    prefixes = (250_000, 4_096, 256)

    def __init__(self, listing: pb.Listing) -> None:
        super().__init__(listing)
        self._edition = Edition.of(listing)

    @staticmethod
    def knows(listing: pb.Listing) -> bool:
        return listing.keyed_listing.coding == keyed.CODING

    def bad_queries(self) -> list[BadQuery]:
        return [
            (wire.REASON_MISMATCH, "a column query", pb.Query(columns={})),
            (wire.REASON_LISTING_CHANGED, "another salt", pb.Query(keyed={"salt": bytes(16)})),
        ]

    def measure(self, ask: Ask) -> Records:
        preview = keyed.previewed(self._edition, self._rung, ask(keyed.query(self._edition)))
        found = checks.occupancy(self._edition, preview)
        require(found.verdict is not Verdict.FAILED, found.evidence)
        return preview

    def measures_alike(self, ask: Ask, shown: Records) -> bool:
        return np.array_equal(self.measure(ask).codes, shown.codes)

    def check_complete(self, chunks: Sequence[pb.Chunk], count: int, shown: Records) -> None:
        keys = self._records(chunks).keys
        require(np.array_equal(keys, np.arange(count)), f"it is not the first {count:,} records")

    def compare(self, chunks: Sequence[pb.Chunk], shown: Records) -> int:
        came = self._records(chunks)
        _, in_delivery, in_preview = np.intersect1d(came.keys, shown.keys, return_indices=True)
        differing = np.sum(came.codes[in_delivery] != shown.codes[in_preview])
        require(not differing, f"{differing:,} slots differ from the preview at the same ε")
        return len(in_preview)

    def _records(self, chunks: Sequence[pb.Chunk]) -> Records:
        everything, parts = Spans((0, self._edition.end)), [chunk.keyed for chunk in chunks]
        return keyed.unpack_records(parts, everything, self._edition.width, self._rung)
