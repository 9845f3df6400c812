"""Sellers of columns that misbehave, for the testbed alone."""

from dataclasses import replace

import numpy as np

from peer.data.series import read_series
from peer.home.settings import SellerSettings
from peer.kinds.columns.draft import ColumnDraft
from peer.kinds.columns.stock import ColumnStock
from peer.kinds.selling import Draft, Stock
from peer.privacy.response import EMPTY


def draft(behaviour: str, settings: SellerSettings) -> Draft:
    """A first draft. With "noise", the values are shuffled in time before they are drawn."""
    series = read_series(settings, settings.columns)
    if behaviour == "noise":
        series = replace(series, values=np.random.default_rng().permutation(series.values))
    return ColumnDraft(settings, settings.top_rung, [], series)


def stock(behaviour: str, stock: ColumnStock, _shown: Stock | None = None) -> Stock:
    """With "switch", the preview is true and the history's other values are shuffled."""
    if behaviour != "switch":
        return stock
    first, *later = stock.blocks
    codes = first["codes"].copy()
    hidden = codes[0] != EMPTY
    hidden[stock.description.runs.preview_rows(first["times"])] = False
    rng = np.random.default_rng(0)  # a restarted liar must tell the same lie
    for column, cells in enumerate(hidden.T):
        rows = np.flatnonzero(cells)
        codes[:, rows, column] = codes[:, rng.permutation(rows), column]
    blocks = [{**first, "codes": codes}, *later]
    return ColumnStock(blocks, stock.preview_rung, stock.withdrawn, stock.delay)
