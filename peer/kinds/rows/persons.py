"""Whose rows a file holds, for the guards on what one person can lose."""

import numpy as np

from peer.base.errors import InputError
from peer.data import arrays
from peer.data.files import reading
from peer.data.formats import open_table
from peer.data.layout import quote
from peer.data.persons import owner_columns
from peer.data.shards import files_in
from peer.home.settings import SellerSettings


def refuse_repeated_ids(settings: SellerSettings) -> None:
    """With ε for each row, someone with many rows would lose many times the quoted ε."""
    if settings.person is not None or settings.per_row:
        return
    path = files_in(settings.data)[0][0] if settings.data.is_dir() else settings.data
    if path.suffix.lower() in arrays.SUFFIXES:
        return
    source = settings.model_copy(update={"data": path})
    used = [c for c in (source.label, source.target, *source.vector) if c is not None]
    with reading(source):
        table = open_table(source, used)
        ids = owner_columns(table, used)
        for cells in table.read(ids) if ids else ():
            names, codes = cells.distinct()
            counts = np.bincount(codes, minlength=len(names)) * [bool(name) for name in names]
            if counts.max() > 1:
                raise InputError(
                    f"up to {counts.max():,} rows share one {quote(cells.name)}, and would lose ε "
                    "each; set `person` to that column, or `per_row` if you accept that"
                )
