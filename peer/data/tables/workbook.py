"""A sheet of an Excel or OpenDocument workbook."""

from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta

import numpy as np

from peer.base.errors import InputError
from peer.data.source import Column, Source
from peer.data.tables import arrow, layout
from peer.data.tables.layout import quote
from peer.data.tables.table import Chunk, Table, describe, without_blank_rows


class SheetTable(Table):
    def __init__(self, source: Source, wanted: Sequence[Column]) -> None:
        from python_calamine import CalamineError, CalamineWorkbook

        try:
            with CalamineWorkbook.from_path(source.data) as book:
                titles = book.sheet_names
                sheets = {
                    title: book.get_sheet_by_name(title, load_merged_cells=False).to_python(
                        skip_empty_area=False
                    )
                    for title in titles
                    if source.sheet is None or layout.fold(source.sheet) == layout.fold(title)
                }
        except CalamineError as error:
            raise InputError(
                f"it is damaged, locked or not a workbook ({quote(error)}); save it again"
            ) from error
        depth = layout.HEAD_ROWS + (source.header or 0)
        heads = {
            title: [list(map(_spell, row)) for row in rows[:depth]]
            for title, rows in sheets.items()
            if rows
        }
        hits = {t: max(layout.names_found(row, wanted) for row in heads[t]) for t in heads}
        best = [title for title in heads if hits[title] == max(hits.values())]
        if len(best) != 1:
            cause = "several sheets could hold the table" if best else "no such sheet has data"
            raise InputError(f"{cause}; set `sheet` to one of {layout.listed(best or titles)}")
        found = layout.find_layout(heads[best[0]], wanted, source.header)
        self._rows, self._rows_above = sheets[best[0]], found.rows_above
        self.names = found.names
        self.description = f"sheet {quote(best[0])}, {describe(found, self.unit)}"

    def _read(self, columns: list[int], also: Sequence[int]) -> Iterator[Chunk]:
        rows = self._rows[self._rows_above :]
        arrays = [arrow.texts([_spell(row[at]) for row in rows]) for at in [*columns, *also]]
        lines = np.arange(len(rows)) + self._rows_above + 1
        yield without_blank_rows(arrays, lines, len(columns))


def _spell(cell: object) -> str:
    if isinstance(cell, datetime):
        # A sheet keeps a time as a fraction of a day, so an hour may come back as 00:59:59.999.
        nudged = cell + timedelta(milliseconds=5)
        cell = nudged.replace(microsecond=0) if nudged.microsecond <= 10_000 else cell
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    return str(cell)
