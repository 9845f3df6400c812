"""Sellers of columns that misbehave, for the testbed alone."""

from dataclasses import replace

import numpy as np

from peer.home.settings import SellerSettings
from peer.kinds.columns import reading
from peer.kinds.columns.draft import ColumnDraft
from peer.kinds.columns.stock import ColumnStock
from peer.kinds.selling import Draft, Stock
from peer.privacy.response import EMPTY


def draft(behaviour: str, settings: SellerSettings) -> Draft:
    """A first draft. With "noise", the values are shuffled in time before they are drawn."""
    series = reading.read(settings, None)
    if behaviour == "noise":
        series = replace(series, values=np.random.default_rng().permutation(series.values))
    return ColumnDraft(settings, settings.top_rung, [], series)


def stock(behaviour: str, stock: ColumnStock, _shown: Stock | None = None) -> Stock:
    """With "switch", the preview is true and the history's other values are shuffled."""
    if behaviour != "switch":
        return stock
    first, *later = stock.blocks
    codes = first["codes"].copy()
    hidden = (codes[0] != EMPTY).all(axis=1)
    hidden[stock.description.runs.preview_rows(first["times"])] = False
    rows = np.flatnonzero(hidden)
    # A restarted liar must tell the same lie.
    codes[:, rows] = codes[:, np.random.default_rng(0).permutation(rows)]
    blocks = [{**first, "codes": codes}, *later]
    return ColumnStock(blocks, stock.preview_rung, stock.withdrawn, stock.delay)
