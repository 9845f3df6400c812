"""Choosing the code for a listing's kind, which is imported only when it is needed."""

from collections.abc import Sequence

from peer.errors import InputError
from peer.seller.stock import Blocks, Draft, Stock
from peer.settings import SellerSettings


def draft(
    settings: SellerSettings, top_rung: float, blocks: Blocks, restored_at: int | None = None
) -> Draft:
    """After a restore, nothing is drawn that the lost home may have drawn since its backup."""
    if restored_at is not None and not blocks:
        raise InputError(
            "this home is a restored copy, and its original may have drawn these records; "
            "if it did not, or you accept a second draw, add --spend-again"
        )
    if settings.holds_rows:
        from peer.seller.rows import RowDraft

        return RowDraft(settings, top_rung, blocks)
    from peer.seller.columns import ColumnDraft

    return ColumnDraft(settings, top_rung, blocks, not_before=restored_at)


def stock(
    holds_rows: bool, blocks: Blocks, preview_rung: float, withdrawn: Sequence[tuple[int, int]] = ()
) -> Stock:
    if holds_rows:
        from peer.seller.rows import RowStock

        return RowStock(blocks, preview_rung)
    from peer.seller.columns import ColumnStock

    return ColumnStock(blocks, preview_rung, withdrawn=withdrawn)
