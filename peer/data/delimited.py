"""Delimited text. The first lines show its layout, and Arrow parses the rows."""

import csv
import io
import itertools
import re
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from numpy.typing import NDArray

from peer.base.errors import InputError
from peer.data import arrow, layout
from peer.data.layout import quote
from peer.data.source import Column, Source
from peer.data.table import Chunk, Table, data_rows, parsing

# In order of preference: a comma comes late because it may be a decimal mark.
_DELIMITERS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}
TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".dat")
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_BLOCK_BYTES = 4 * 2**20


class TextTable(Table):
    unit = "line"

    def __init__(self, source: Source, wanted: Sequence[Column], growing: bool) -> None:
        self._source, self._growing = source, growing
        self._is_aligned = False
        with parsing("a table"), io.TextIOWrapper(self._open(), "utf-8-sig") as text:
            head = list(itertools.islice(text, layout.HEAD_ROWS + (source.header or 0)))
            if zeros := [number for number, line in enumerate(head, 1) if "\0" in line]:
                raise InputError(
                    f"line {zeros[0]} holds a zero byte, as no text does; remove it, save the "
                    'table as CSV, or set `encoding`, for example to "utf-16"'
                )
            if not "".join(head).strip():
                raise InputError("it is empty; check that it is the right file")
            self.delimiter = source.delimiter or self._find_delimiter(head, wanted)
            if self.delimiter == " " and _is_aligned(head):
                self._is_aligned, head = True, [_closed_up(line) for line in head]
            reader = csv.reader(head, delimiter=self.delimiter, skipinitialspace=True)
            rows, ends = zip(*((row, reader.line_num) for row in reader), strict=True)
        found = layout.find_layout(rows, wanted, source.header)
        self.lines_above = (0, *ends)[min(found.rows_above, len(ends))]
        self._has_rows = self.lines_above < len(head)
        self.names, self._layout = found.names, found
        parted = _DELIMITERS.get(self.delimiter, quote(self.delimiter))
        self.description = f"text parted by {parted}, {found.described(self.unit)}"

    def _open(self) -> pa.NativeFile:
        """As UTF-8."""
        stream = pa.transcoding_input_stream(
            _stream(self._source.data), self._source.encoding, "utf-8"
        )
        if not self._growing and not self._is_aligned:
            return stream
        with stream:
            written = stream.read()
        if self._growing:
            written = written[: written.rfind(b"\n") + 1]
        return pa.BufferReader(
            _closed_up(written.decode()).encode() if self._is_aligned else written
        )

    @staticmethod
    def _find_delimiter(head: list[str], wanted: Sequence[Column]) -> str:
        if len(wanted) == 1 and layout.names_found(head[:1], wanted):
            return ","  # a single column

        def merit(delimiter: str) -> tuple[bool, int, bool]:
            if not any(delimiter in line for line in head):
                return False, 0, False
            lines = map(_closed_up, head) if delimiter == " " and _is_aligned(head) else head
            rows = [row for row in csv.reader(lines, delimiter=delimiter) if any(row)]
            width = layout.usual_width(rows)
            even = sum(len(row) == width for row in rows[len(rows) // 2 :]) > 0.4 * len(rows)
            found = max((layout.names_found(row, wanted) for row in rows[:30]), default=0)
            return width > 1 and delimiter != " ", found, width > 1 and even

        best = max(_DELIMITERS, key=merit)
        return best if any(merit(best)) else ","

    def _read(self, columns: list[int], also: Sequence[int]) -> Iterator[Chunk]:
        if not self._has_rows:
            return
        last = len(self.names) - 1
        odd: list[pyarrow.csv.InvalidRow] = []

        def set_aside(row: pyarrow.csv.InvalidRow) -> str:
            odd.append(row)
            return "skip" if self._is_note(row.text) else "error"

        keys = [str(at) for at in range(last + 1)]
        places = [*dict.fromkeys([*columns, *also, last])]
        read = [keys[at] for at in places]
        types = dict.fromkeys(read, pa.binary()) | {keys[at]: pa.string() for at in columns}
        count = self.lines_above
        with parsing("a table"), self._open() as stream:
            try:
                for batch in pyarrow.csv.open_csv(
                    stream,
                    pyarrow.csv.ReadOptions(
                        use_threads=False,
                        block_size=_BLOCK_BYTES,
                        skip_rows=self.lines_above,
                        column_names=keys,
                    ),
                    pyarrow.csv.ParseOptions(
                        delimiter=self.delimiter,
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
                    self._refuse_open_quote(batch[keys[last]], lines, is_read=last in columns)
                    cells = dict(zip(places, batch.columns, strict=True))
                    arrays, lines = data_rows(cells, lines, self._layout.headings)
                    yield arrays[: len(columns)], lines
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
        text = line.strip(f' \t\x1a"{self.delimiter}')
        is_remark = text[:1].isalpha() and " " in text and self.delimiter not in line
        if self._layout.starts_with_value and text[:1].isalpha():
            is_remark |= layout.is_prose(text.partition(self.delimiter)[0])
        is_note = text.startswith("#") or (is_remark and not layout.is_value(text[:20]))
        return not text or (is_note and self._layout.is_numeric)

    def _refuse_open_quote(
        self, cells: pa.Array, lines: NDArray[np.int64], *, is_read: bool
    ) -> None:
        """A quote left open in the last column swallows later rows without changing the width."""
        mark = f"\\x{{{ord(self.delimiter):x}}}"
        row = f"\\n[^\\n{mark}]*\\d[^\\n{mark}]*" + f"{mark}[^\\n{mark}]*" * (len(self.names) - 1)
        # A text that is read may have lines of its own, but they do not run to the file's end.
        row += r"\n$" * is_read
        if (swallowed := arrow.matches(cells, row)).any():
            line = lines[swallowed.argmax()]
            raise InputError(f"line {line}: a quote is never closed; close or remove it")


def _stream(path: Path) -> pa.NativeFile:
    if (suffix := path.suffix.lower()) != ".zip":
        return pa.input_stream(path, compression=_COMPRESSIONS.get(suffix))
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not re.search(r"/$|(^|/)\.", name)]
        if len(names) != 1 or not names[0].lower().endswith(TEXT_SUFFIXES):
            raise InputError(
                f"it is a zip archive of {layout.listed(names) or 'nothing'}, and not of one "
                "text table; unpack it, and name the file to read"
            )
        return pa.PythonFile(archive.open(names[0]), "r")


def _is_aligned(head: list[str]) -> bool:
    """Whether runs of spaces line the columns up. Otherwise two spaces enclose an empty cell."""
    later = [line.rstrip("\r\n") for line in head[len(head) // 2 :] if line.strip()]
    widths = Counter(len(line.split()) for line in later)
    is_padded = any(re.search("^ |  ", line) for line in head)
    is_even = len({line.count(" ") for line in head if line.strip()}) == 1
    return is_padded and not is_even and 10 * max(widths.values(), default=0) >= 8 * len(later)


def _closed_up(text: str) -> str:
    return re.sub(r"(?m)^\ufeff? +| +(?=[ \r\n]|\Z)", "", text)
