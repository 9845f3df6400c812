"""A sheet of an Excel or OpenDocument workbook."""

import posixpath
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from functools import reduce
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from peer.base.errors import InputError
from peer.data.source import Column, Source
from peer.data.tables import arrow, layout
from peer.data.tables.layout import quote
from peer.data.tables.table import Chunk, Table, describe, without_blank_rows

# A formula whose result is empty text is marked t="str".
_BARE_FORMULA = re.compile(
    rb'<c r="([A-Z]{1,3})(\d{1,7})"(?![^>]*t="str")[^>]*>'
    rb"<f(?:[^>]*/>|[^>]*>[^<]*</f>)(?:<v ?/>|<v></v>)?</c>"
)


class SheetTable(Table):
    def __init__(self, source: Source, wanted: Sequence[Column]) -> None:
        from python_calamine import CalamineError, CalamineWorkbook

        try:
            with CalamineWorkbook.from_path(source.data) as book, warnings.catch_warnings():
                # New versions ask for a keyword on merged cells, which older ones lack.
                warnings.filterwarnings("ignore", ".*load_merged_cells", DeprecationWarning)
                titles = book.sheet_names
                sheets = {
                    title: book.get_sheet_by_name(title).to_python(skip_empty_area=False)
                    for title in titles
                    if source.sheet is None or layout.fold(source.sheet) == layout.fold(title)
                }
        except BaseException as error:
            # A panic in Rust is no Exception, and has no class to import.
            is_damage = isinstance(error, CalamineError | ValueError | OverflowError)
            if not is_damage and type(error).__name__ != "PanicException":
                raise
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
        self._path, self._title = source.data, best[0]
        self.names = found.names
        self.description = f"sheet {quote(best[0])}, {describe(found, self.unit)}"

    def _read(self, columns: list[int], also: Sequence[int]) -> Iterator[Chunk]:
        rows = self._rows[self._rows_above :]
        arrays = [arrow.texts([_spell(row[at]) for row in rows]) for at in [*columns, *also]]
        if any(row[at] == "" for at in columns for row in rows):
            self._refuse_bare_formulas(columns)
        lines = np.arange(len(rows)) + self._rows_above + 1
        yield without_blank_rows(arrays, lines, len(columns))

    def _refuse_bare_formulas(self, columns: list[int]) -> None:
        """A program that writes formulas leaves their cells empty, until a spreadsheet saves it."""
        for letters, row in _BARE_FORMULA.findall(_sheet_xml(self._path, self._title)):
            at = reduce(lambda number, letter: 26 * number + letter - 64, letters, 0) - 1
            if at in columns and int(row) > self._rows_above:
                raise InputError(
                    f"row {int(row)}: the formula in column {quote(self.name(at))} has no saved "
                    "result; open the workbook in a spreadsheet and save it"
                )


def _sheet_xml(path: Path, title: str) -> bytes:
    """Nothing for the formats that are not XML in a zip archive."""
    damage = (zipfile.BadZipFile, zlib.error, EOFError, SyntaxError, RuntimeError, ValueError)
    with suppress(LookupError, *damage), zipfile.ZipFile(path) as book:
        sheets = ElementTree.fromstring(book.read("xl/workbook.xml")).iterfind(".//{*}sheet")
        links = ElementTree.fromstring(book.read("xl/_rels/workbook.xml.rels"))
        keys = {sheet.get("name"): sheet.attrib.values() for sheet in sheets}[title]
        for link in links:
            if link.get("Id") in keys and "sheet" in link.attrib["Type"].rpartition("/")[2]:
                return book.read(posixpath.join("/xl", link.attrib["Target"])[1:])
    return b""


def _spell(cell: object) -> str:
    if isinstance(cell, datetime) and cell.year < 9999:
        # A sheet keeps a time as a fraction of a day, so an hour may come back as 00:59:59.999.
        nudged = cell + timedelta(milliseconds=5)
        cell = nudged.replace(microsecond=0) if nudged.microsecond <= 10_000 else cell
    if isinstance(cell, timedelta):  # a time of day, which may be 24:00
        minutes, seconds = divmod(cell.total_seconds(), 60)
        return f"{minutes // 60:02.0f}:{minutes % 60:02.0f}:{seconds:09.6f}".removesuffix(".000000")
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    return str(cell)
