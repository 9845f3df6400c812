"""Read chosen columns of a delimited text, Parquet or spreadsheet file, a chunk at a time.

Arrow parses text and Parquet. Cells of text files and sheets arrive as strings, so that one
set of rules turns them into numbers and times.
"""

import csv
import io
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from peer.data import arrow, layout
from peer.data.arrow import flags
from peer.data.layout import quote
from peer.data.source import Column, Source
from peer.errors import InputError

_PARQUET_SUFFIXES = (".parquet", ".pq")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
# In order of preference: a comma comes late because it may be a decimal mark.
_DELIMITERS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}
_BLOCK_BYTES = 4 * 2**20
_PARQUET_CHUNK_CELLS = 2**22

_Chunk = tuple[list[pa.Array], NDArray[np.int64]]


@dataclass(frozen=True)
class Cells:
    """Some of a column's cells, with where each stands in the file."""

    name: str
    values: pa.Array
    lines: NDArray[np.int64]
    unit: str

    def __getitem__(self, part: slice) -> "Cells":
        return Cells(self.name, self.values[part], self.lines[part], self.unit)

    def texts(self) -> list[str]:
        if pa.types.is_nested(self.values.type):
            raise self.error(0, "is not a single value; choose another column")
        return [text or "" for text in self.values.cast(pa.string()).to_pylist()]

    def where(self, at: int) -> str:
        return f"{self.unit} {self.lines[at]}"

    def error(self, at: int, problem: str) -> InputError:
        value = self.values[int(at)].as_py()
        shown = "the cell" if value in (None, "") else quote(value)
        return InputError(f"{self.where(at)}: {shown} in column {quote(self.name)} {problem}")


class Table(ABC):
    names: tuple[str, ...]
    description: str
    unit = "row"
    # Whether a lone "1.234" has a decimal point. Where commas don't part cells, it may be 1234.
    point_is_decimal = True

    @abstractmethod
    def _read(self, columns: list[int], also: Sequence[int]) -> Iterator[_Chunk]:
        """Yield the cells of distinct columns, and their lines."""

    def chunks(self, columns: Sequence[int], also: Sequence[int] = ()) -> Iterator[list[Cells]]:
        """Yield the columns in parts, less the rows that are blank in them and in `also`."""
        distinct = list(dict.fromkeys(columns))
        for arrays, lines in self._read(distinct, also):
            if len(lines):
                read = dict(zip(distinct, arrays, strict=True))
                yield [Cells(self.name(at), read[at], lines, self.unit) for at in columns]

    def read(
        self, columns: Sequence[int], also: Sequence[int] = (), most: float = np.inf
    ) -> list[Cells]:
        chunks, rows = [], 0
        for chunk in self.chunks(columns, also):
            chunks.append(chunk)
            rows += len(chunk[0].lines)
            if rows > most:
                raise InputError(f"it has more than the limit of {most:,} rows; split it")
        if not chunks:
            raise InputError("it has no rows of data; check that it is the right file")
        lines = np.concatenate([chunk[0].lines for chunk in chunks])
        return [
            Cells(parts[0].name, pa.concat_arrays([p.values for p in parts]), lines, self.unit)
            for parts in zip(*chunks, strict=True)
        ]

    def name(self, at: int) -> str:
        return self.names[at] or f"column {at + 1}"


def open_table(source: Source, wanted: Sequence[Column], *, growing: bool = False) -> Table:
    """Open a table. The `wanted` columns help to find its header; `growing` is for text files."""
    suffix = source.data.suffix.lower()
    if suffix in _PARQUET_SUFFIXES:
        return _Parquet(source.data)
    if suffix in _WORKBOOK_SUFFIXES:
        return _Sheet(source, wanted)
    return _Text(source, wanted, growing)


@contextmanager
def _parsing(kind: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, csv.Error) as error:
        if "invalid UTF8" in str(error):
            raise UnicodeError from error
        raise InputError(
            f"it is damaged or is not {kind} ({quote(error)}); save it again"
        ) from error


def _describe(found: layout.Layout, unit: str) -> str:
    header = f"header on {unit} {found.header_line}" if found.header_line else "no header"
    return f"{header}, data from {unit} {found.rows_above + 1}"


class _Text(Table):
    unit = "line"

    def __init__(self, source: Source, wanted: Sequence[Column], growing: bool) -> None:
        self._source, self._growing = source, growing
        with _parsing("a table"), io.TextIOWrapper(self._open(), source.encoding) as text:
            head = list(itertools.islice(text, layout.HEAD_ROWS + (source.header or 0)))
            if any("\0" in line for line in head):
                raise UnicodeError
            if not "".join(head).strip("\ufeff \r\n"):
                raise InputError("it is empty; check that it is the right file")
            head[0] = head[0].removeprefix("\ufeff")
            self._delimiter = source.delimiter or self._find_delimiter(head, wanted)
            reader = csv.reader(head, delimiter=self._delimiter, skipinitialspace=True)
            rows, ends = zip(*((row, reader.line_num) for row in reader), strict=True)
        found = layout.find_layout(rows, wanted, source.header)
        self._lines_above = (0, *ends)[min(found.rows_above, len(ends))]
        self._may_hold_notes = found.is_numeric
        self._has_rows = self._lines_above < len(head)
        self.names = found.names
        self.point_is_decimal = self._delimiter == ","
        parted = _DELIMITERS.get(self._delimiter, quote(self._delimiter))
        self.description = f"text parted by {parted}, {_describe(found, self.unit)}"

    def _open(self) -> pa.NativeFile:
        if not self._growing:
            return pa.input_stream(self._source.data)
        written = self._source.data.read_bytes()
        newline = "\n".encode(self._source.encoding).removeprefix("".encode(self._source.encoding))
        whole = written.rfind(newline) + len(newline) if newline in written else 0
        return pa.BufferReader(memoryview(written)[:whole])

    @staticmethod
    def _find_delimiter(head: list[str], wanted: Sequence[Column]) -> str:
        if len(wanted) == 1 and layout.names_found(head[:1], wanted):
            return ","  # a single column

        def merit(delimiter: str) -> tuple[bool, int, bool]:
            if not any(delimiter in line for line in head):
                return False, 0, False
            rows = [row for row in csv.reader(head, delimiter=delimiter) if any(row)]
            width = layout.usual_width(rows)
            even = sum(len(row) == width for row in rows[len(rows) // 2 :]) > 0.4 * len(rows)
            found = max((layout.names_found(row, wanted) for row in rows[:30]), default=0)
            return width > 1 and delimiter != " ", found, width > 1 and even

        best = max(_DELIMITERS, key=merit)
        return best if any(merit(best)) else ","

    def _read(self, columns: list[int], also: Sequence[int]) -> Iterator[_Chunk]:
        if not self._has_rows:
            return
        last = len(self.names) - 1
        odd: list[pyarrow.csv.InvalidRow] = []

        def set_aside(row: pyarrow.csv.InvalidRow) -> str:
            odd.append(row)
            return "skip" if self._is_note(row.text) else "error"

        keys = [str(at) for at in range(last + 1)]
        read = [keys[at] for at in dict.fromkeys([*columns, *also, last])]
        types = dict.fromkeys(read, pa.binary()) | {keys[at]: pa.string() for at in columns}
        count = self._lines_above
        with _parsing("a table"), self._open() as stream:
            try:
                for batch in pyarrow.csv.open_csv(
                    stream,
                    pyarrow.csv.ReadOptions(
                        use_threads=False,
                        block_size=_BLOCK_BYTES,
                        skip_rows=self._lines_above,
                        column_names=keys,
                        encoding=self._source.encoding,
                    ),
                    pyarrow.csv.ParseOptions(
                        delimiter=self._delimiter,
                        newlines_in_values=True,
                        ignore_empty_lines=False,
                        invalid_row_handler=set_aside,
                    ),
                    pyarrow.csv.ConvertOptions(column_types=types, include_columns=read),
                ):
                    lines = np.arange(count + 1, count + 1 + len(batch))
                    count += len(batch)
                    skipped = [row.number - before for before, row in enumerate(odd)]
                    lines += np.searchsorted(skipped, lines, side="right")
                    if last not in columns:
                        self._refuse_open_quote(batch[keys[last]], lines)
                    yield _without_blank_rows(batch.columns, lines, len(columns))
            except pa.ArrowInvalid as error:
                if not odd or self._is_note(odd[-1].text):
                    raise
                raise InputError(
                    f"line {odd[-1].number}: {quote(odd[-1].text)} does not have the table's "
                    f"{last + 1} cells; if it was cut short, complete or "
                    "remove it, or else check `delimiter` and `header`"
                ) from error

    def _is_note(self, line: str) -> bool:
        """Whether a line of the wrong width is blank, a comment or a lone remark."""
        text = line.strip(f' \t\x1a"{self._delimiter}')
        is_remark = text[:1].isalpha() and " " in text and self._delimiter not in line
        is_note = text.startswith("#") or (is_remark and not layout.is_value(text[:20]))
        return not text or (is_note and self._may_hold_notes)

    def _refuse_open_quote(self, cells: pa.Array, lines: NDArray[np.int64]) -> None:
        """A quote left open in the last column swallows later rows without changing the width."""
        mark = f"\\x{{{ord(self._delimiter):x}}}"
        row = f"\\n[^\\n{mark}]*\\d[^\\n{mark}]*" + f"{mark}[^\\n{mark}]*" * (len(self.names) - 1)
        swallowed = flags(pc.match_substring_regex(cells, row))
        if swallowed.any():
            line = lines[swallowed.argmax()]
            raise InputError(f"line {line}: a quote is never closed; close or remove it")


def _without_blank_rows(arrays: list[pa.Array], lines: NDArray[np.int64], kept: int) -> _Chunk:
    blank = np.ones(len(lines), bool)
    for cells in arrays:
        blank &= flags(pc.match_substring_regex(cells, r"^\s*$"))
        if not blank.any():
            return arrays[:kept], lines
    filled = arrow.numbers(np.flatnonzero(~blank))
    return [cells.take(filled) for cells in arrays[:kept]], lines[~blank]


class _Parquet(Table):
    description = "Parquet"

    def __init__(self, path: Path) -> None:
        self._path = path
        with _parsing("Parquet"), self._open() as file:
            self.names = tuple(file.schema_arrow.names)
            self._types = file.schema_arrow.types

    def _open(self) -> Any:
        import pyarrow.parquet

        return pyarrow.parquet.ParquetFile(
            self._path, buffer_size=2**16, pre_buffer=False, page_checksum_verification=True
        )

    def _read(self, columns: list[int], also: Sequence[int]) -> Iterator[_Chunk]:
        names = [self.names[at] for at in columns]
        for name in names:
            if self.names.count(name) > 1:
                raise InputError(f"two columns are named {quote(name)}; rename one")
        width = sum(1024 if pa.types.is_nested(self._types[at]) else 1 for at in columns)
        count = 0
        with _parsing("Parquet"), self._open() as file:
            # One group at a time, or Arrow keeps all that it has read.
            for group in range(file.num_row_groups):
                size = _PARQUET_CHUNK_CELLS // width
                for batch in file.iter_batches(size, [group], names, use_threads=False):
                    arrays = [_plain(batch[name]) for name in names]
                    yield arrays, np.arange(count + 1, count + 1 + len(batch))
                    count += len(batch)


def _plain(values: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if pa.types.is_large_string(values.type) or pa.types.is_string_view(values.type):
        values = values.cast(pa.string())
    return values


class _Sheet(Table):
    def __init__(self, source: Source, wanted: Sequence[Column]) -> None:
        from python_calamine import CalamineError, CalamineWorkbook

        try:
            with CalamineWorkbook.from_path(source.data) as book:
                titles = book.sheet_names
                sheets = {
                    title: book.get_sheet_by_name(title).to_python(skip_empty_area=False)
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
        self.description = f"sheet {quote(best[0])}, {_describe(found, self.unit)}"

    def _read(self, columns: list[int], also: Sequence[int]) -> Iterator[_Chunk]:
        rows = self._rows[self._rows_above :]
        arrays = [arrow.texts([_spell(row[at]) for row in rows]) for at in [*columns, *also]]
        lines = np.arange(len(rows)) + self._rows_above + 1
        yield _without_blank_rows(arrays, lines, len(columns))


def _spell(cell: object) -> str:
    if isinstance(cell, datetime):
        # A sheet keeps a time as a fraction of a day, so an hour may come back as 00:59:59.999.
        nudged = cell + timedelta(milliseconds=5)
        cell = nudged.replace(microsecond=0) if nudged.microsecond <= 10_000 else cell
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    return str(cell)
