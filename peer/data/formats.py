"""Open a table by its file's suffix: Parquet, Feather, a workbook, or else delimited text."""

import json
import posixpath
import re
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from datetime import datetime, timedelta
from functools import reduce
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from peer.base.errors import InputError
from peer.data import arrow, layout
from peer.data.delimited import TextTable
from peer.data.layout import quote
from peer.data.long import Selection, conditions
from peer.data.source import Column, Source
from peer.data.table import Cells, Chunk, Table, describe, parsing, without_blank_rows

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
_DIRECT_CELLS = 2**25
_BAND_COLUMNS = 64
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
    table = _open(source, [*wanted, *(column for column, _ in conditions(source))], growing)
    return Selection(table, source) if source.where else table


def _open(source: Source, wanted: Sequence[Column], growing: bool) -> Table:
    suffix = source.data.suffix.lower()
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
            leaves = (file.schema.column(at) for at in range(file.metadata.num_columns))
            instants = {leaf.path for leaf in leaves if leaf.physical_type == "INT96"}
            self.revised = tuple(at for at, name in enumerate(self.names) if name in instants)
            self.index = index_of(file.schema_arrow)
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

    def sample(self, columns: Sequence[int]) -> list[Cells]:
        sample = []
        for start in range(0, len(columns), _BAND_COLUMNS):
            band = super().sample(columns[start : start + _BAND_COLUMNS])
            # Copied, to free the rest of the chunk.
            sample += [replace(cells, values=pa.concat_arrays([cells.values])) for cells in band]
        rows = min(len(cells.lines) for cells in sample)
        return [cells[:rows] for cells in sample]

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
                for parts in _batches(file, group, names, _CHUNK_CELLS // max(width, 1)):
                    read = {name: part[name] for part in parts for name in part.schema.names}
                    rows = np.arange(count + 1, count + 1 + len(parts[0]))
                    yield [self._column(read[self.names[at]], at) for at in columns], rows
                    count += len(rows)

    def _column(self, values: pa.Array, at: int) -> pa.Array:
        if at in self.revised:
            return values.cast(pa.timestamp("us", "UTC"))
        return plain(values, self._fields[at])


def _batches(file: Any, group: int, names: list[str], size: int) -> Iterator[Sequence[Any]]:
    """Yield a group's rows, `size` at a time, as batches that lie side by side."""
    rows = file.metadata.row_group(group).num_rows
    if len(names) <= _BAND_COLUMNS or rows * len(names) <= _DIRECT_CELLS:
        yield from zip(file.iter_batches(size, [group], names, use_threads=False))
        return
    # Arrow holds up to 3 MB for each open column, so a few at a time are unpacked to disk.
    with ExitStack() as stack:
        bands, schema = [], file.schema_arrow
        for start in range(0, len(names), _BAND_COLUMNS):
            band = names[start : start + _BAND_COLUMNS]
            spool = stack.enter_context(tempfile.TemporaryFile())
            with pa.ipc.new_stream(spool, pa.schema(map(schema.field, band))) as writer:
                for batch in file.iter_batches(size, [group], band, use_threads=False):
                    writer.write_batch(batch)
            spool.seek(0)
            bands.append(pa.ipc.open_stream(spool))
        yield from zip(*bands, strict=True)


class FeatherTable(Table):
    description = "Feather"

    def __init__(self, path: Path) -> None:
        self._path = path
        with parsing("Feather"), pa.OSFile(str(path)) as file:
            self._schema = pa.ipc.open_file(file).schema
            self.names, self.index = tuple(self._schema.names), index_of(self._schema)

    def _read(self, columns: list[int], also: Sequence[int]) -> Iterator[Chunk]:
        count = 0
        with parsing("Feather"), pa.OSFile(str(self._path)) as file:
            reader = pa.ipc.open_file(file)
            for batch in map(reader.get_batch, range(reader.num_record_batches)):
                batch.validate(full=True)  # its buffers are used as they lie in the file
                rows = np.arange(count + 1, count + 1 + len(batch))
                yield [plain(batch[at], self._schema.field(at)) for at in columns], rows
                count += len(batch)


def index_of(schema: pa.Schema) -> tuple[int, ...]:
    """The columns that were a pandas index."""
    with suppress(ValueError, TypeError, KeyError):
        stored = schema.pandas_metadata["index_columns"]
        return tuple(at for at, name in enumerate(schema.names) if name in stored)
    return ()


def plain(values: pa.Array, field: pa.Field) -> pa.Array:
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
    if pa.types.is_dictionary(values.type):
        values = plain(values.dictionary, pa.field("", pa.null())).take(values.indices)
    kind = values.type
    if pa.types.is_large_string(kind) or pa.types.is_string_view(kind) or pa.types.is_null(kind):
        values = values.cast(pa.string())
    return values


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
