"""Open a table by its file's suffix: Parquet, Feather, a workbook, or else delimited text."""

import json
import logging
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
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from peer.base.errors import InputError
from peer.data import arrow, layout
from peer.data.delimited import TextTable
from peer.data.files import reading
from peer.data.frames import stored_lines
from peer.data.layout import quote
from peer.data.long import Selection, conditions
from peer.data.source import Column, Source
from peer.data.spelling import SHEET_DIGITS
from peer.data.table import Chunk, Table, data_rows, parsing

log = logging.getLogger(__name__)

PARQUET_SUFFIXES = (".parquet", ".pq")
_FEATHER_SUFFIXES = (".feather", ".arrow", ".ipc")
# Formats that people keep tables in, and that would only be refused as text in another encoding.
_OTHER_SUFFIXES = (
    *(".json", ".jsonl", ".xml", ".nc", ".h5", ".hdf5", ".grib", ".mat", ".pkl", ".pickle", ".npy"),
    *(".npz", ".db", ".sqlite", ".dta", ".sav", ".rds", ".orc", ".avro", ".numbers", ".pdf"),
    *(".xz", ".7z", ".rar", ".tar", ".tgz"),
)
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_CHUNK_CELLS = 2**21
# For each frequency of pandas' periods: NumPy's unit, how many make a period, and where 0 starts.
_PERIODS = {
    **dict.fromkeys(("Y-DEC", "A-DEC"), ("Y", 1, 0)),
    **dict.fromkeys(("h", "H"), ("h", 1, 0)),
    **dict.fromkeys(("min", "T"), ("m", 1, 0)),
    **dict.fromkeys(("s", "S"), ("s", 1, 0)),
    "Q-DEC": ("M", 3, 0),
    "M": ("M", 1, 0),
    "W-SUN": ("D", 7, -10),
    "D": ("D", 1, 0),
}
# A formula whose result is empty text is marked t="str".
_BARE_FORMULA = re.compile(
    rb'<c r="([A-Z]{1,3})(\d{1,7})"(?![^>]*t="str")[^>]*>'
    rb"<f(?:[^>]*/>|[^>]*>[^<]*</f>)(?:<v ?/>|<v></v>)?</c>"
)


def open_table(source: Source, wanted: Sequence[Column], *, growing: bool = False) -> Table:
    """Open a table. The `wanted` columns help to find its header; `growing` is for text files."""
    table = _open(source, wanted, growing)
    return Selection(table, source) if source.where else table


def predicted_rows(
    source: Source, wanted: Sequence[Column], lines: NDArray[np.int64]
) -> NDArray[np.int64]:
    """The place of each of these lines among all rows below the header. It warns of any others."""
    with reading(source):
        table = _open(source, wanted, growing=False)
        count = table.lines(range(len(table.names)))[-1] - table.lines_above
    if left_out := count - len(lines):
        why = "outside `where`, " * bool(source.where) + "empty, or totals or remarks"
        log.warning("%s of %s rows have no prediction: they are %s", left_out, count, why)
    return lines - table.lines_above


def _open(source: Source, wanted: Sequence[Column], growing: bool) -> Table:
    suffix = source.data.suffix.lower()
    wanted = [*wanted, *(column for column, _ in conditions(source))]
    if suffix in PARQUET_SUFFIXES:
        return ParquetTable(source.data)
    if suffix in _FEATHER_SUFFIXES:
        return FeatherTable(source.data)
    if suffix in _OTHER_SUFFIXES:
        raise InputError(f"the {suffix} format is not read as a table; save it as CSV or Parquet")
    if suffix in _WORKBOOK_SUFFIXES:
        return SheetTable(source, wanted)
    return TextTable(source, wanted, growing)


class ParquetTable(Table):
    description = "Parquet"

    def __init__(self, path: Path) -> None:
        self._path = path
        with parsing("Parquet"), self._open() as file:
            self.names = tuple(file.schema_arrow.names)
            self._fields = list(file.schema_arrow)
            # Spark and Hive write instants in a type that cannot say so.
            instants = {leaf.path for leaf in file.schema if leaf.physical_type == "INT96"}
            self.revised = tuple(at for at, name in enumerate(self.names) if name in instants)
            self.index, self.stored = _index_of(file.schema_arrow), stored_lines(file.schema_arrow)
            self.rows: int = file.metadata.num_rows

    def _open(self) -> Any:
        import pyarrow.parquet

        return pyarrow.parquet.ParquetFile(
            self._path,
            buffer_size=2**16,
            pre_buffer=False,
            coerce_int96_timestamp_unit="us",
            page_checksum_verification=True,
        )

    def lines(self, filled: Sequence[int]) -> NDArray[np.int64]:
        return np.arange(1, self.rows + 1)

    def _read(self, columns: list[int], also: Sequence[int]) -> Iterator[Chunk]:
        names = [self.names[at] for at in columns]
        for name in names:
            if self.names.count(name) > 1:
                raise InputError(f"two columns are named {quote(name)}; rename one")
        width = sum(1024 if pa.types.is_nested(self._fields[at].type) else 1 for at in columns)
        count = 0
        with parsing("Parquet"), self._open() as file:
            # One group at a time, or Arrow keeps all that it has read.
            for group in range(file.num_row_groups):
                size = _CHUNK_CELLS // max(width, 1)
                for batch in file.iter_batches(size, [group], names, use_threads=False):
                    rows = np.arange(count + 1, count + 1 + len(batch))
                    yield [self._column(batch[self.names[at]], at) for at in columns], rows
                    count += len(rows)

    def _column(self, values: pa.Array, at: int) -> pa.Array:
        if at in self.revised:
            return values.cast(pa.timestamp("us", "UTC"))
        return _plain(values, self._fields[at])


class FeatherTable(Table):
    description = "Feather"

    def __init__(self, path: Path) -> None:
        self._path = path
        with parsing("Feather"), pa.OSFile(str(path)) as file:
            self._schema = pa.ipc.open_file(file).schema
            self.names, self.index = tuple(self._schema.names), _index_of(self._schema)

    def _read(self, columns: list[int], also: Sequence[int]) -> Iterator[Chunk]:
        count = 0
        with parsing("Feather"), pa.OSFile(str(self._path)) as file:
            reader = pa.ipc.open_file(file)
            for batch in map(reader.get_batch, range(reader.num_record_batches)):
                batch.validate(full=True)  # its buffers are used as they lie in the file
                rows = np.arange(count + 1, count + 1 + len(batch))
                yield [_plain(batch[at], self._schema.field(at)) for at in columns], rows
                count += len(batch)


class FrameTable(Table):
    description = "a data frame"

    def __init__(self, table: pa.Table) -> None:
        self._table, self.names = table, tuple(table.schema.names)
        self.stored = stored_lines(table.schema)

    def _read(self, columns: list[int], also: Sequence[int]) -> Iterator[Chunk]:
        table = self._table
        cells = [_plain(table[at].combine_chunks(), table.schema.field(at)) for at in columns]
        yield cells, np.arange(1, len(table) + 1)


def _index_of(schema: pa.Schema) -> tuple[int, ...]:
    """The columns that were a pandas index."""
    with suppress(ValueError, TypeError, KeyError):
        stored = schema.pandas_metadata["index_columns"]
        return tuple(at for at, name in enumerate(schema.names) if name in stored)
    return ()


def _plain(values: pa.Array, field: pa.Field) -> pa.Array:
    """The values in one of the few types that the readers of cells know."""
    # Arrow knows pandas' types only in a process that has loaded them.
    metadata = field.metadata or {}
    name = metadata.get(b"ARROW:extension:name", b"").decode(errors="replace")
    details = metadata.get(b"ARROW:extension:metadata", b"")
    if isinstance(values, pa.ExtensionArray):
        name = values.type.extension_name
        details = getattr(values.type, "__arrow_ext_serialize__", bytes)()
        values = values.storage
    if name == "pandas.period":
        return _period_starts(values, details, field.name)
    if name == "pandas.interval":  # as `pandas.cut` makes
        ends = (pc.struct_field(values, [end]).cast(pa.string()) for end in (0, 1))
        return pc.binary_join_element_wise(*ends, arrow.text(" to "))
    if pa.types.is_dictionary(values.type):
        values = _plain(values.dictionary, pa.field("", pa.null())).take(values.indices)
    kind = values.type
    if pa.types.is_large_string(kind) or pa.types.is_string_view(kind) or pa.types.is_null(kind):
        return values.cast(pa.string())
    return values.cast(pa.float32()) if pa.types.is_float16(kind) else values


def _period_starts(counts: pa.Array, details: bytes, name: str) -> pa.Array:
    with suppress(ValueError, TypeError, KeyError, OverflowError):
        unit, size, zero = _PERIODS[re.sub(r"^\d+", "", json.loads(details)["freq"])]
        starts = (arrow.to_numpy(counts) * size + zero).astype(f"M8[{unit}]").astype("M8[us]")
        times = arrow.numbers(starts.view(np.int64)).cast(pa.timestamp("us"))
        return pc.if_else(counts.is_valid(), times, pa.nulls(len(times), times.type))
    raise InputError(
        f"column {quote(name)} holds pandas periods that are not plain calendar ones; "
        "convert them with to_timestamp()"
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
        self._rows, self.lines_above = sheets[best[0]], found.rows_above
        self.stored = {
            at: np.flatnonzero([not isinstance(cell, str) for cell in column]) + 1
            for at, column in enumerate(zip(*self._rows, strict=True))
        }
        self._path, self._title = source.data, best[0]
        self.names, self._headings = found.names, found.headings
        self.description = f"sheet {quote(best[0])}, {found.described(self.unit)}"

    def _read(self, columns: list[int], also: Sequence[int]) -> Iterator[Chunk]:
        rows = self._rows[self.lines_above :]
        read = dict.fromkeys([*columns, *also])
        cells = {at: arrow.texts([_spell(row[at]) for row in rows]) for at in read}
        if any(row[at] == "" for at in columns for row in rows):
            self._refuse_bare_formulas(columns)
        lines = np.arange(len(rows)) + self.lines_above + 1
        arrays, lines = data_rows(cells, lines, self._headings)
        yield arrays[: len(columns)], lines

    def _refuse_bare_formulas(self, columns: list[int]) -> None:
        """A program that writes formulas leaves their cells empty, until a spreadsheet saves it."""
        for letters, row in _BARE_FORMULA.findall(_sheet_xml(self._path, self._title)):
            at = reduce(lambda number, letter: 26 * number + letter - 64, letters, 0) - 1
            if at in columns and int(row) > self.lines_above:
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
        minutes, seconds = divmod(abs(cell.total_seconds()), 60)
        clock = f"{minutes // 60:02.0f}:{minutes % 60:02.0f}:{seconds:09.6f}"
        return "-" * (cell.days < 0) + clock.removesuffix(".000000")
    if isinstance(cell, float) and cell.is_integer():
        # The point tells a number that has been rounded from an id that was kept as text.
        return f"{cell:.1f}" if abs(cell) >= 10**SHEET_DIGITS else str(int(cell))
    return str(cell)
