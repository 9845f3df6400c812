"""Choosing the code for a listing's kind, which is imported only when it is needed."""

from collections.abc import Sequence

from peer.base.errors import InputError
from peer.home.settings import SellerSettings
from peer.kinds.selling import Blocks, Draft, Stock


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
        from peer.kinds.rows.draft import RowDraft

        return RowDraft(settings, top_rung, blocks)
    from peer.kinds.columns.draft import ColumnDraft

    return ColumnDraft(settings, top_rung, blocks, not_before=restored_at)


def stock(
    holds_rows: bool, blocks: Blocks, preview_rung: float, withdrawn: Sequence[tuple[int, int]] = ()
) -> Stock:
    if holds_rows:
        from peer.kinds.rows.stock import RowStock

        return RowStock(blocks, preview_rung)
    from peer.kinds.columns.stock import ColumnStock

    return ColumnStock(blocks, preview_rung, withdrawn=withdrawn)
