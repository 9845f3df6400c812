"""Listings keyed by id: other features for the same persons or things."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from peer.home.holdings import Delivery
from peer.home.settings import LearnerSettings, SellerSettings
from peer.kinds.base import Kind
from peer.kinds.keyed import wire
from peer.privacy.categories import LONE_NAME_CHANCE
from peer.privacy.mechanisms import DELTA
from peer.protocol.scopes import Spans
from peer.v1 import market_pb2 as pb

if TYPE_CHECKING:
    from peer.base.types import Keys
    from peer.kinds.buying import Task
    from peer.kinds.selling import Block, Blocks, Draft, Stock
    from peer.protocol.commitments import Due
    from peer.v1.keyed_pb2 import LabelTable


class KeyedKind(Kind):
    name = "keyed"
    arms = ("keyed_listing",)
    has_times = False
    has_editions = True
    delta = DELTA  # of a score's fit
    sold_as = "a noised table in which a learner can look up any id"
    score_means = "Score is its gain at ε = ln 10, by which all are ranked alike."
    exports_table = True

    def draft(
        self,
        settings: SellerSettings,
        top_rung: float,
        blocks: Blocks,
        not_before: int | None = None,
    ) -> Draft:
        from peer.kinds.keyed.draft import ChangesDraft, KeyedDraft
        from peer.kinds.keyed.scores import OfferDraft, ScoreDraft
        from peer.kinds.keyed.stock import edition_of

        if blocks and edition_of(blocks[0]).has_changes:
            return ChangesDraft(settings, top_rung, blocks)
        if settings.commissions:
            return OfferDraft(settings, top_rung, blocks)
        return (ScoreDraft if settings.is_score else KeyedDraft)(settings, top_rung, blocks)

    def commissioned(self, settings: SellerSettings, offered: Block, labels: LabelTable) -> Draft:
        from peer.kinds.keyed.scores import CommissionDraft

        return CommissionDraft(settings, offered, labels)

    def stock(
        self, blocks: Blocks, settings: SellerSettings, preview_rung: float, withdrawn: Spans
    ) -> Stock:
        from peer.kinds.keyed.stock import KeyedStock

        return KeyedStock(blocks, preview_rung)

    def draw_of(self, listing: pb.Listing) -> bytes:
        """A new edition only adds keys, so what was offered or committed before it stands."""
        return listing.keyed_listing.origin + repr(listing.keyed_listing.width).encode()

    def span(self, listing: pb.Listing) -> Spans:
        return Spans.of([(0, listing.rows)])

    def on_sale(self, listing: pb.Listing) -> int:
        return listing.rows - listing.keyed_listing.first

    def has_changes(self, listing: pb.Listing) -> bool:
        return listing.keyed_listing.coding in wire.WITH_CHANGES.values()

    def delivery_bytes(self, listing: pb.Listing, rows: int) -> int:
        return wire.delivery_bytes(listing, rows)

    def keys(self, delivery: Delivery) -> tuple[Keys, int]:
        return wire.delivered(delivery).keys, 1

    def check_block(self, listing: pb.Listing, epsilon: float, due: Due, chunk: pb.Chunk) -> None:
        wire.check_block(listing, epsilon, due, chunk)

    def delta_of(self, block: Block) -> float:
        from peer.kinds.keyed.stock import edition_of

        return self.delta if edition_of(block).is_score else LONE_NAME_CHANCE

    def task(self, settings: LearnerSettings, seed: int) -> Task[Any]:
        from peer.kinds.keyed.task import KeyedTask

        return KeyedTask(settings)


KIND = KeyedKind()
