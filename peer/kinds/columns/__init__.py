"""Listings of time series: other features for the same times."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from peer.home.holdings import Delivery, Unsettled
from peer.home.settings import LearnerSettings, SellerSettings
from peer.kinds.base import Kind
from peer.protocol.commitments import Due
from peer.protocol.offers import COLUMN_ARMS, outline
from peer.protocol.scopes import Spans
from peer.v1 import market_pb2 as pb

if TYPE_CHECKING:
    from peer.base.types import Keys
    from peer.home.home import Home
    from peer.kinds.buying import Task
    from peer.kinds.selling import Blocks, Draft, Stock


class ColumnKind(Kind):
    name = "columns"
    arms = COLUMN_ARMS
    has_times = True
    delta = 1e-8  # a listing with text may, by this chance, name a category that one row holds
    sold_as = "noised values"
    score_means = "Score is its gain at ε = ln 10, by which all are ranked alike."
    exports_table = True

    def draft(
        self,
        settings: SellerSettings,
        top_rung: float,
        blocks: Blocks,
        not_before: int | None = None,
    ) -> Draft:
        from peer.kinds.columns.draft import ColumnDraft

        return ColumnDraft(settings, top_rung, blocks, not_before=not_before)

    def stock(
        self, blocks: Blocks, settings: SellerSettings, preview_rung: float, withdrawn: Spans
    ) -> Stock:
        from peer.kinds.columns.stock import ColumnStock

        delay = settings.daily_gate or settings.delay - settings.ahead
        return ColumnStock(blocks, preview_rung, withdrawn, delay)

    def shortened(self, chunk: pb.Chunk) -> pb.Chunk:
        from peer.kinds.columns import wire

        wire.shorten(chunk.columns.cells)
        return chunk

    def draw_of(self, listing: pb.Listing) -> bytes:
        listed = outline(listing)
        shape = repr((list(listed.names), listed.step, listed.history_rows)).encode()
        return shape + listed.centres.data + listed.shares.data

    def span(self, listing: pb.Listing) -> Spans:
        listed = outline(listing)
        return Spans.of([(listed.first_time, listed.last_time + 1)])

    def delivery_bytes(self, listing: pb.Listing, rows: int) -> int:
        return rows * (8 + 2 * len(outline(listing).names))

    def keys(self, delivery: Delivery) -> tuple[Keys, int]:
        from peer.kinds.columns import held

        return held.cells(delivery).times, 1

    def check_block(self, listing: pb.Listing, epsilon: float, due: Due, chunk: pb.Chunk) -> None:
        from peer.kinds.columns import held

        held.check_block(listing, epsilon, due, chunk)

    def task(self, settings: LearnerSettings, seed: int) -> Task[Any]:
        from peer.kinds.columns.task import ColumnTask

        return ColumnTask(settings)

    def unsettled(self, home: Home) -> Unsettled:
        from peer.kinds.columns import open_rows

        return open_rows.unsettled(home)


KIND = ColumnKind()
