"""Choosing the code for a listing's kind, which is imported only when it is needed."""

from peer.seller.stock import Blocks, Draft, Stock
from peer.settings import SellerSettings


def draft(settings: SellerSettings, top_rung: float, blocks: Blocks) -> Draft:
    if settings.holds_rows:
        from peer.seller.rows import RowDraft

        return RowDraft(settings, top_rung, blocks)
    from peer.seller.columns import ColumnDraft

    return ColumnDraft(settings, top_rung, blocks)


def stock(holds_rows: bool, blocks: Blocks, preview_rung: float) -> Stock:
    if holds_rows:
        from peer.seller.rows import RowStock

        return RowStock(blocks, preview_rung)
    from peer.seller.columns import ColumnStock

    return ColumnStock(blocks, preview_rung)
