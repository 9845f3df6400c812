"""What every format of table offers: chosen columns, a chunk at a time.

Cells of text files and sheets are strings, so that one set of rules turns them into numbers
and times.
"""

import csv
import re
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from lzma import LZMAError
from tokenize import TokenError
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from peer.base.errors import InputError, explained
from peer.base.types import Floats, Places
from peer.data import arrow, layout, spelling
from peer.data.layout import quote

_SAMPLE_ROWS = 1_000
_FOOTER_ROWS = 50
_FEWEST_TERMS = 10  # fewer numbers may add up to the next by chance
_TOTAL = re.compile(
    r"((grand |sub)?total(s|e|es)?|sum|average|mean|gesamt(summe)?|summe|somme|totaal|合计|合計)"
    r"( ?\(.*\))?[ :]*",
    re.IGNORECASE,
)
_SUBTOTAL = re.compile(r"(?P<before>.+? )??(?P<sub>sub-?)?total:?(?P<after> .+)?", re.IGNORECASE)
_FRACTION = r"^-?\d+\.\d+(e[-+]\d+)?$"
_NO_ROWS = "it has no rows of data; check that it is the right file"
# What the libraries raise for a file that they cannot parse.
_DAMAGE = (
    *(pa.ArrowException, csv.Error, zipfile.BadZipFile, zlib.error, LZMAError, TokenError),
    *(EOFError, KeyError, RuntimeError, SyntaxError, ValueError),
)

Chunk = tuple[list[pa.Array], NDArray[np.int64]]


@dataclass(frozen=True)
class ColumnCells:
    """Some of a column's cells, with where each stands in the file."""

    name: str
    values: pa.Array
    lines: NDArray[np.int64]
    unit: str
    # The lines whose text only spells a stored number or time, as in a sheet. It is never sliced.
    stored: NDArray[np.int64]

    @property
    def is_written(self) -> bool:
        """Whether the cells are text, and not stored with a type."""
        return bool(pa.types.is_string(self.values.type))

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, part: slice) -> "ColumnCells":
        return replace(self, values=self.values[part], lines=self.lines[part])

    def take(self, rows: NDArray[np.intp]) -> "ColumnCells":
        return replace(self, values=self.values.take(arrow.numbers(rows)), lines=self.lines[rows])

    def without_stored_points(self) -> "ColumnCells":
        """With a stored 28.125 as 28125e-3, which is the same under either decimal mark."""
        if not self.is_written or not len(self.stored):
            return self
        has_point = np.isin(self.lines, self.stored) & arrow.matches(self.values, _FRACTION)
        texts = self.texts()
        for at in np.flatnonzero(has_point).tolist():
            whole, _, fraction = f"{Decimal(texts[at]):f}".partition(".")
            texts[at] = f"{whole}{fraction}e-{len(fraction)}"
        return replace(self, values=arrow.texts(texts))

    def matching(self, pattern: str) -> "ColumnCells":
        return self.take(np.flatnonzero(arrow.matches(self.values, pattern)))

    def written(self, at: int) -> str:
        """A cell as text. Arrow would import pandas to spell a stored time, so NumPy does that."""
        cell = self.values[int(at)]
        if not cell.is_valid:
            return ""
        if pa.types.is_timestamp(cell.type):
            return str(np.datetime64(cell.value, cell.type.unit)) + "Z" * bool(cell.type.tz)
        try:
            return str(cell.as_py())
        except (OverflowError, ValueError):  # such as a date that Python cannot hold
            return str(cell.type)

    def texts(self) -> list[str]:
        return [text or "" for text in self.as_text().to_pylist()]

    def distinct(self) -> tuple[list[str], Places]:
        """The texts that the cells hold, and which of them each row has."""
        found = self.as_text().dictionary_encode(null_encoding="encode")
        which = arrow.to_numpy(found.indices).astype(np.intp)
        return [text or "" for text in found.dictionary.to_pylist()], which

    def as_text(self) -> pa.Array:
        if pa.types.is_nested(self.values.type):
            raise self.error(0, "is not a single value; choose another column")
        try:
            return self.values.cast(pa.string())
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError):
            if "binary" not in str(self.values.type):
                raise self.error(0, "cannot be read as text; choose another column") from None
        cells = (cell or b"" for cell in self.values.to_pylist())
        return arrow.texts([str(UUID(bytes=c)) if len(c) == 16 else c.hex() for c in cells])

    def where(self, at: int) -> str:
        return f"{self.unit} {self.lines[at]}"

    def error(self, at: int, problem: str) -> InputError:
        shown = quote(value) if (value := self.written(at)) else "the cell"
        return InputError(f"{self.where(at)}: {shown} in column {quote(self.name)} {problem}")

    def refuse(self, wrong: NDArray[np.bool_], problem: str) -> None:
        """Raise for the first row that is `wrong`, if any is."""
        if wrong.any():
            raise self.error(int(wrong.argmax()), problem)


class Table(ABC):
    names: tuple[str, ...]
    description: str
    unit = "row"
    index: tuple[int, ...] = ()  # the columns that were a frame's index, and so are no features
    revised: tuple[int, ...] = ()  # the columns of stored times that release 1 took as local
    delimiter = ""  # of a text file
    stored: Mapping[int, NDArray[np.int64]] = {}  # by column, as `ColumnCells` has them
    lines_above = 0  # the first row of data

    @abstractmethod
    def _read(self, columns: list[int], also: Sequence[int]) -> Iterator[Chunk]:
        """Yield the cells of distinct columns, and their lines."""

    def chunks(
        self, columns: Sequence[int], also: Sequence[int] = ()
    ) -> Iterator[list[ColumnCells]]:
        """Yield the columns in parts, less the rows that are blank in them and in `also`."""
        distinct = list(dict.fromkeys(columns))
        for arrays, lines in self._read(distinct, also):
            if len(lines):
                read = dict(zip(distinct, arrays, strict=True))
                yield [self._cells(at, read[at], lines) for at in columns]

    def read(
        self, columns: Sequence[int], also: Sequence[int] = (), most: float = np.inf
    ) -> list[ColumnCells]:
        chunks, rows = [], 0
        for chunk in self.chunks(columns, also):
            chunks.append(chunk)
            rows += len(chunk[0])
            if rows > most:
                raise InputError(f"it has more than the limit of {most:,} rows; split it")
        if not rows:
            raise InputError(_NO_ROWS)
        lines = np.concatenate([chunk[0].lines for chunk in chunks])
        # The parts are let go a column at a time, so that no more than one is held twice.
        whole = (pa.concat_arrays([chunk.pop(0).values for chunk in chunks]) for _ in columns)
        return [self._cells(at, next(whole), lines) for at in columns]

    def _cells(self, at: int, values: pa.Array, lines: NDArray[np.int64]) -> ColumnCells:
        return ColumnCells(self.name(at), values, lines, self.unit, self.stored.get(at, lines[:0]))

    def beside(self, columns: Sequence[int], lines: NDArray[np.int64]) -> list[ColumnCells]:
        """More columns, on the lines of rows that were read before."""
        read = self.read(columns, also=range(len(self.names)))
        return [cells.take(cells.lines.searchsorted(lines)) for cells in read]

    def sample(self, columns: Sequence[int]) -> list[ColumnCells]:
        """The first rows."""
        for chunk in self.chunks(columns):
            return [cells[:_SAMPLE_ROWS] for cells in chunk]
        raise InputError(_NO_ROWS)

    def lines(self, filled: Sequence[int]) -> NDArray[np.int64]:
        """Where the rows stand, less those that are blank in the `filled` columns."""
        return np.concatenate([lines for _, lines in self._read([], filled)])

    def name(self, at: int) -> str:
        return self.names[at] or f"column {at + 1}"


@contextmanager
def parsing(kind: str) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:  # a spoilt length asks for any amount
        raise InputError(f"{explained(error)}; if the file is small, save it again") from error
    except (InputError, UnicodeError):
        raise
    except _DAMAGE as error:
        if "invalid UTF8" in str(error):
            raise UnicodeError from error
        raise InputError(
            f"it is damaged or is not {kind} ({quote(error)}); save it again"
        ) from error


def without_footer(cells: list[ColumnCells], *, timed: bool = True) -> list[ColumnCells]:
    """The rows less any totals and remarks that close the table, as its first column shows."""
    first = cells[0]
    end = count = len(first)
    for at in range(count - 1, max(count - _FOOTER_ROWS, 0), -1):
        text = first.written(at)
        is_remark = layout.is_prose(text) or text.startswith("#")
        if _TOTAL.fullmatch(text.strip()):
            end = at
        elif not (is_remark and (timed or not layout.is_prose(first.written(0)))):
            break
        # A remark beside a number may be a row with a mistyped time, unless it stands apart.
        elif first.lines[at] - first.lines[at - 1] > 1 or (
            end == at + 1 and not any(layout.is_value(other.written(at)) for other in cells[1:])
        ):
            end = at
    return cells if end == count else [column[:end] for column in cells]


def closing_rows(table: Table, read: dict[int, ColumnCells], known: Collection[str] = ()) -> int:
    """How many totals and remarks close a table that has no time or id to tell them by.

    A `known` category names neither.
    """
    lines = next(iter(read.values())).lines
    # A total's name may stand in the index or the first column, though neither is a feature.
    places = [*dict.fromkeys([*table.index, *sorted({0, *read})])]
    if unread := [at for at in places if at not in read]:
        with suppress(InputError, UnicodeError):  # an unused column may be unreadable
            read = read | dict(zip(unread, table.beside(unread, lines), strict=True))
    columns, count = [read[at] for at in places if at in read], len(lines)
    for at in range(count - 1, max(count - _FOOTER_ROWS, -1), -1):
        filled = [(cells, text) for cells in columns if (text := cells.written(at).strip())]
        if not filled:
            return count - 1 - at
        cells, text = filled[0]
        if spelling.category(text) in known:
            return count - 1 - at
        for named, _ in filled:
            if _is_subtotal(named, at, columns):
                raise named.error(at, "is a subtotal, and no record; delete all such rows")
        is_remark = len(filled) == 1 < len(columns) and (layout.is_prose(text) or text[0] == "#")
        # "average" may be a grade like any other, but then earlier rows have it too.
        if not (_TOTAL.fullmatch(text) or is_remark) or text in map(str.strip, cells[:at].texts()):
            return count - 1 - at
    return 0


def _is_subtotal(named: ColumnCells, at: int, columns: Sequence[ColumnCells]) -> bool:
    """Whether this cell closes the last of several groups. "Total" may also be a category."""
    if not (found := _SUBTOTAL.fullmatch(text := named.written(at).strip())):
        return False
    earlier = [*map(str.strip, named[:at].texts())]
    if text not in earlier:
        return any(group.strip() in earlier for group in found.group("before", "after") if group)
    first = slice(earlier.index(text) + 1)
    return bool(found["sub"]) or any(ends_in_sum(_amounts(cells[first])) for cells in columns)


def _amounts(cells: ColumnCells) -> Floats:
    """Near enough to tell a sum, since a decimal comma mostly scales all of them alike."""
    found = (spelling.digits(cells.written(at).strip()) or "0" for at in range(len(cells)))
    return np.array([re.sub(f"[,{spelling.SPACERS}]|[.](?=.*[.,])", "", n) for n in found], float)


def closing_note(rows: int) -> dict[str, str]:
    return {"Closing rows": f"{rows} left out, as totals or remarks"} if rows else {}


def ends_in_sum(column: Floats) -> bool:
    """Whether the last number adds up the others, as a total does whatever it is called."""
    last, terms = column[-1], column[:-1][np.abs(column[:-1]) > 0]
    is_apart = len(terms) >= _FEWEST_TERMS and abs(last) > np.abs(terms).max()
    return bool(is_apart and np.isclose(last, terms.sum(), rtol=1e-4, atol=0))


def data_rows(
    arrays: Mapping[int, pa.Array], lines: NDArray[np.int64], headings: Sequence[layout.Row]
) -> Chunk:
    """Columns of text by their places, less the rows that are blank or repeat a heading."""
    dropped = np.zeros(len(lines), bool)
    for heading in [(), *headings]:
        same = np.ones(len(lines), bool)
        for at, cells in arrays.items():
            word = heading[at] if at < len(heading) else ""
            bare = pc.ascii_trim_whitespace(cells.view(pa.string()))
            same &= arrow.flags(pc.is_in(bare, arrow.texts([word, f"\ufeff{word}"])))
            if not same.any():
                break
        dropped |= same
    if not dropped.any():
        return [*arrays.values()], lines
    kept = arrow.numbers(np.flatnonzero(~dropped))
    return [cells.take(kept) for cells in arrays.values()], lines[~dropped]
