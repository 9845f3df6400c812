"""Listings of rows: other samples in a shared embedding space, or of a mixed table."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from peer import ladder
from peer.home.holdings import Delivery
from peer.home.settings import LearnerSettings, SellerSettings
from peer.kinds.base import Kind
from peer.protocol.scopes import Spans
from peer.v1 import market_pb2 as pb

if TYPE_CHECKING:
    from peer.base.types import Keys
    from peer.kinds.buying import Task
    from peer.kinds.selling import Blocks, Draft, Stock
    from peer.protocol.commitments import Due, Rung


class RowKind(Kind):
    name = "rows"
    arms = ("row_listing", "table_listing")
    has_times = False
    sold_as = "noised sums, never as rows"
    score_means = "Score rises towards 0 as its rows cover the learner's own."
    exports_table = False
    sample_share = 0.6  # of the agreed ε, which leaves enough signal to show false labels

    @property
    def delta(self) -> float:  # type: ignore[override]
        from peer.privacy.mechanisms import DELTA

        return DELTA

    def draft(
        self,
        settings: SellerSettings,
        top_rung: float,
        blocks: Blocks,
        not_before: int | None = None,
    ) -> Draft:
        if blocks:  # a daemon that only serves has no use for the readers
            from peer.kinds.rows.stock import FrozenDraft

            return FrozenDraft(blocks[0])
        from peer.kinds.rows.draft import RowDraft

        return RowDraft(settings, top_rung)

    def stock(
        self, blocks: Blocks, settings: SellerSettings, preview_rung: float, withdrawn: Spans
    ) -> Stock:
        from peer.kinds.rows.stock import RowStock

        return RowStock(blocks, preview_rung)

    def draw_of(self, listing: pb.Listing) -> bytes:
        arms = listing.row_listing.SerializeToString(), listing.table_listing.SerializeToString()
        return b"".join([repr(listing.rows).encode(), *arms])

    def span(self, listing: pb.Listing) -> Spans:
        return Spans((0, 1))

    def delivery_bytes(self, listing: pb.Listing, rows: int) -> int:
        from peer.kinds.rows.wire import encoded_rows
        from peer.privacy.moments import value_count

        listed = encoded_rows(listing)
        return 4 * value_count(listed.dimension, max(len(listed.classes), 1))

    def contradiction(
        self, listing: pb.Listing, place: int, lower: Rung, higher: Rung
    ) -> str | None:
        from peer.kinds.rows import wire

        return wire.contradiction(listing, place, lower, higher)

    def least_rung(self, listing: pb.Listing) -> float:
        from peer.kinds.rows.wire import RowDescription

        table = RowDescription.from_listing(listing).table
        return table.least_rung if table else ladder.LADDER[0]

    def sample_rung(self, epsilon: float) -> float:
        return ladder.round_down(max(self.sample_share * epsilon, ladder.LADDER[0]))

    def keys(self, delivery: Delivery) -> tuple[Keys, int]:
        import numpy as np

        from peer.kinds.rows import wire

        return np.zeros(1, np.int64), wire.delivered(delivery).rows

    def check_block(self, listing: pb.Listing, epsilon: float, due: Due, chunk: pb.Chunk) -> None:
        from peer.kinds.rows import wire

        wire.check_block(listing, epsilon, due, chunk)

    def task(self, settings: LearnerSettings, seed: int) -> Task[Any]:
        from peer.kinds.rows.task import RowTask

        return RowTask(settings, seed)


KIND = RowKind()
