"""The one reader of cells. A series, a keyed table and a table of rows are views of what it gives.

A cell is empty, a quantity or a category. A quantity is a number, or a date or a duration in days.
Dates are counted as spreadsheets count them, so one that was saved as its serial number agrees.
"""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from peer.base.errors import InputError
from peer.base.types import Floats, Places
from peer.data import arrow, marks, spelling, times
from peer.data.layout import find_columns, fold, quote
from peer.data.marks import Undeclared
from peer.data.source import Column, Source
from peer.data.table import ColumnCells, Table

Categories = Mapping[str, tuple[str, ...]]

_PLAIN = re.compile(r"^-?\d+([.,]\d+)?$", re.ASCII)
# A number with a bound, a unit or a flag, such as "<0.1" or "12 kW". A few may be bands or sizes.
_AMOUNT = re.compile(r"\W{0,3}\d[\d.,]*\D{0,8}")
_MOST_BANDS = 20
_IF_TEXT = "if it is text, name the column in `categorical`"
_DOUBTFUL = 'could have a decimal mark or a thousands mark; set `decimal` to "." or ","'
_FIRST_ROWS = 256  # which nearly always show the mark
_MOST_SWAYED = 9  # the cells that one row may decide the reading of


class _Type(IntEnum):
    NUMBER = 0
    DATE = 1
    DURATION = 2
    TEXT = 3
    DECLARED = 4  # a mark that stands for a quantity
    EMPTY = 5
    MARK = 6  # which may or may not stand for a value


@dataclass(frozen=True)
class _Typed:
    """A column's distinct cells."""

    cells: ColumnCells
    written: list[str]
    which: Places  # for each row, its place among them
    types: NDArray[np.int8]
    digits: list[str]  # of a number that awaits the decimal mark, and otherwise ""
    given: Floats  # any other quantity but a date

    @cached_property
    def counts(self) -> Floats:
        """The rows of each type."""
        return np.bincount(self.types[self.which], minlength=len(_Type)).astype(float)

    @property
    def is_mostly_text(self) -> bool:
        return bool(self.counts[_Type.TEXT] > self.counts[: _Type.TEXT].sum())

    @property
    def holds_measurements(self) -> bool:
        """Whether the quantities vary more than the words, which are then marks such as "calm"."""
        texts = {
            spelling.as_mark(self.written[at]) for at in np.flatnonzero(self.types == _Type.TEXT)
        }
        words = sum(not _AMOUNT.fullmatch(text) for text in texts)
        amounts = max(len(texts) - words - _MOST_BANDS, 0)
        return bool(np.count_nonzero(self.types < _Type.TEXT) + amounts > words)

    @property
    def usual(self) -> _Type:
        """The commonest type of quantity."""
        return _Type(int(self.counts[: _Type.TEXT].argmax()))

    def unlike(self, usual: _Type) -> NDArray[np.bool_]:
        """Text, and quantities of another type, such as a number that became a date."""
        return np.asarray((self.types <= _Type.TEXT) & (self.types != usual))


def chosen_columns(table: Table, columns: Sequence[Column]) -> list[int]:
    chosen = find_columns(table.names, columns)
    for at in chosen:
        if chosen.count(at) > 1:
            raise InputError(f"column {quote(table.name(at))} is named twice; name it once")
    return chosen


class CellReader:
    """Reads one table's cells. It remembers their decimal mark, and the marks that it met."""

    def __init__(self, source: Source, table: Table, *, dates: bool = True) -> None:
        """Without `dates`, they and durations are text."""
        self._source, self._table = source, table
        self._is_old = source.spelling == 2
        self._reads_dates = dates and not self._is_old
        self._decimals, self._meanings = _Decimals(source, table), marks.meanings(source)
        self._undeclared: dict[tuple[str, str], Undeclared] = {}

    @property
    def undeclared(self) -> tuple[Undeclared, ...]:
        return tuple(self._undeclared.values())

    def notes(self) -> dict[str, str]:
        notes = {"File": f"{self._source.data} ({self._table.description})"}
        if self._decimals.mark == ",":
            notes["Numbers"] = "with a decimal comma"
        if self._undeclared:
            found = (f"{quote(mark)} in {quote(name)}" for name, mark in self._undeclared)
            notes["Read as empty"] = f"{', '.join(found)}; if one stands for a value, set `marks`"
        return notes

    def matrix(
        self,
        columns: Mapping[int, ColumnCells],
        text: Sequence[Column],
        categories: Categories | None,
        label: int | None = None,
    ) -> tuple[Floats, Categories]:
        """Quantities, and text as places among each column's categories. NaN is an empty cell.

        The columns in `text` may hold categories, and the `label` does. With the `categories` of
        an earlier reading, exactly its columns are text, and a new category is empty.
        """
        known = {fold(name): values for name, values in (categories or {}).items()}
        if categories is None:
            texts = self._text_columns(columns, text, label)
        else:
            texts = [at for at, cells in columns.items() if fold(cells.name) in known]
        places = {at: place for place, at in enumerate(columns)}
        values, found = self.quantities([*columns.values()], [places[at] for at in texts]), {}
        for at in texts:
            cells = columns[at]
            found[cells.name], values[:, places[at]] = self._places(
                cells, known.get(fold(cells.name)), is_label=at == label
            )
        return values, found

    def quantities(self, columns: Sequence[ColumnCells], skipped: Sequence[int] = ()) -> Floats:
        """A matrix with NaN for each empty cell. Text is refused, unless it is `skipped`."""
        read = {at: c.without_stored_points() for at, c in enumerate(columns) if at not in skipped}
        self._decimals.settle([*read.values()])
        values = np.zeros((len(columns[0]), len(columns)))
        for at, cells in read.items():
            values[:, at] = self._written(cells) if cells.is_written else self._stored(cells)
        values = marks.as_declared(values, self._source)
        if np.isinf(values).any():
            row, column = np.argwhere(np.isinf(values))[0].tolist()
            raise columns[column].error(row, "is not finite; correct it or leave the cell empty")
        return values

    def categories(self, cells: ColumnCells) -> tuple[list[str], Places]:
        """The name of each distinct cell, which is "" if it is empty, and each row's place."""
        written, which = cells.distinct()
        doubtful = () if self._is_old else spelling.DASHES
        names = [self._name(cells, text, doubtful, which, at) for at, text in enumerate(written)]
        return names, which

    def either(self, cells: ColumnCells) -> tuple[list[str], Places]:
        """As `categories`, but a quantity is named by its value, so that it may stand among text.

        A seller finds out in private which of the two a column mostly holds.
        """
        if pa.types.is_temporal(cells.values.type):
            cells = replace(cells, values=arrow.numbers(self._stored(cells)))
        if cells.values.type in (pa.int64(), pa.float64()) and not self._meanings:
            distinct, which = np.unique(self._stored(cells), return_inverse=True)
            if not np.isinf(distinct).any():
                return spelling.numerals(distinct.tolist()), which
        cells = cells.without_stored_points()
        typed = self._typed(cells)
        is_numeric = typed.counts[: _Type.TEXT].sum() > typed.counts[_Type.TEXT]
        doubtful = spelling.MARKS if is_numeric else spelling.DASHES
        usual = _Type.NUMBER if typed.is_mostly_text else typed.usual
        is_word = typed.unlike(usual) | (typed.types >= _Type.EMPTY)
        numbers = np.full(len(is_word), np.nan)
        try:
            if not is_word.all():
                self._decimals.settle([cells])
                numbers = marks.as_declared(self._parsed(typed, usual), self._source)
        except InputError as error:
            raise InputError(f"{error}; {_IF_TEXT}") from None
        names = spelling.numerals(numbers.tolist())
        for at in np.flatnonzero(is_word).tolist():
            names[at] = self._name(cells, typed.written[at], doubtful, typed.which, at)
        return names, typed.which

    def refuse_suspects(self, column: Floats, cells: ColumnCells, *, high: bool) -> None:
        """Refuse a number such as -999. Tables of people are often capped at a true, `high` one."""
        if (mark := marks.suspect(column, self._source, high=high)) is not None:
            spelt = f"{mark:.9g}" if abs(mark) < 1e20 else repr(mark)
            cells.refuse(
                column == mark,
                f'looks like a mark for no value; add "{spelt}" to `missing`, '
                f'or "{spelt}={spelt}" to `marks` if it is a true value',
            )

    def _text_columns(
        self, columns: Mapping[int, ColumnCells], text: Sequence[Column], label: int | None
    ) -> list[int]:
        allowed = find_columns(self._table.names, text)
        declared = find_columns(self._table.names, self._source.categorical, "categorical")
        for at in {*declared} & {*columns} - {*allowed, label}:
            raise InputError(
                f"column {quote(columns[at].name)} must hold numbers; remove it from `categorical`"
            )
        return [
            at
            for at, cells in columns.items()
            if at in (*declared, label) or (at in allowed and self._is_text(cells))
        ]

    def _is_text(self, cells: ColumnCells) -> bool:
        """Whether most filled cells are. A stray word among numbers is a slip."""
        if not cells.is_written:
            return False
        if not self._meanings and arrow.matches(cells.values, _PLAIN.pattern).mean() >= 0.5:
            return False
        typed = self._typed(cells)
        return typed.is_mostly_text and (self._is_old or not typed.holds_measurements)

    def _stored(self, cells: ColumnCells) -> Floats:
        kind = cells.values.type
        if self._reads_dates and (days := times.stored_days(cells.values)) is not None:
            return days
        kinds = pa.types.is_floating, pa.types.is_integer, pa.types.is_decimal, pa.types.is_boolean
        if not any(is_kind(kind) for is_kind in kinds):
            raise cells.error(0, "is not a number; choose another column")
        blank = math.nan
        with suppress(ValueError):
            blank = float(self._meanings.get("", ""))
        return arrow.to_numpy(cells.values.cast(pa.float64(), safe=False), blank)

    def _written(self, cells: ColumnCells) -> Floats:
        if not self._source.marks and (plain := self._decimals.read_if_plain(cells)) is not None:
            return plain
        typed = self._typed(cells)
        cells.refuse(
            typed.unlike(typed.usual)[typed.which],
            f"is not a {typed.usual.name.lower()}; correct it, add it to `missing` if it means no "
            f'value, or give it one in `marks`, as in "<0.1=0.05"; {_IF_TEXT}',
        )
        for at in np.flatnonzero(typed.types == _Type.MARK).tolist():
            self._note(cells, spelling.as_mark(typed.written[at]), typed.which == at)
        return self._parsed(typed, typed.usual)[typed.which]

    def _typed(self, cells: ColumnCells) -> _Typed:
        written, which = cells.distinct()
        types, digits = np.zeros(len(written), np.int8), written.copy()
        given = np.full(len(written), np.nan)
        is_stored = not cells.is_written
        for at, text in enumerate(written):
            if is_stored or text in self._meanings or not _PLAIN.fullmatch(text):
                types[at], digits[at], given[at] = self._type(text, is_stored)
        return _Typed(cells, written, which, types, digits, given)

    def _type(self, written: str, is_stored: bool) -> tuple[_Type, str, float]:
        text, mark = " ".join(written.split()), spelling.as_mark(written)
        if meaning := self._meanings.get(mark):
            with suppress(ValueError):
                return _Type.DECLARED, "", float(meaning)
            return _Type.TEXT, "", math.nan
        if meaning == "" or mark in spelling.NO_QUANTITY:
            return _Type.EMPTY, "", math.nan
        if mark in spelling.MARKS:
            return _Type.MARK, "", math.nan
        if mark in spelling.TRUTHS:
            return _Type.NUMBER, "", float(spelling.TRUTHS[mark])
        if digits := spelling.digits(text, adorned=not self._is_old):
            # A stored number has a point, whatever mark the written ones have.
            given = float(digits) if is_stored else math.nan
            return _Type.NUMBER, "" if is_stored else digits, given
        if self._reads_dates and (days := times.duration(text)) is not None:
            return _Type.DURATION, "", days
        is_date = self._reads_dates and times.is_date(text)
        return _Type.DATE if is_date else _Type.TEXT, "", math.nan

    def _parsed(self, typed: _Typed, usual: _Type) -> Floats:
        """The value of each distinct cell."""
        self._refuse_two_currencies(typed)
        numbers = self._decimals.read(typed.cells, typed.digits, typed.which)
        values = np.where(np.isnan(typed.given), numbers, typed.given)
        if usual == _Type.DATE:
            rows = np.flatnonzero(typed.types[typed.which] == _Type.DATE)
            days = times.written_days(typed.cells.take(rows), self._source.time_format)
            values[typed.which[rows]] = days
        return values

    @staticmethod
    def _refuse_two_currencies(typed: _Typed) -> None:
        pairs = enumerate(zip(typed.written, typed.digits, strict=True))
        found = {spelling.currency(text): at for at, (text, bare) in pairs if bare and text != bare}
        found.pop("", None)
        if len(found) > 1:
            (first, _), (_, other), *_ = found.items()
            typed.cells.refuse(
                typed.which == other, f"is not in {first} like others; use one currency"
            )

    def _name(
        self, cells: ColumnCells, text: str, doubtful: Collection[str], which: Places, at: int
    ) -> str:
        mark = spelling.as_mark(text)
        meant = self._meanings.get(mark, self._meanings.get(spelling.spell(text).lower()))
        if meant is None and mark in doubtful:
            self._note(cells, mark, which == at)
            return ""
        return spelling.category(text if meant is None else meant, self._source.spelling)

    def _places(
        self, cells: ColumnCells, known: tuple[str, ...] | None, *, is_label: bool
    ) -> tuple[tuple[str, ...], Floats]:
        written, which = cells.distinct()
        spelt = [spelling.spell(text) for text in written]
        names = spelling.classes(spelt, self._source) if is_label else self.categories(cells)[0]
        if known is None:
            known = tuple(sorted({*names} - {""}, key=spelling.rank))
            places = {name: at for at, name in enumerate(known)}
            return known, np.array([places.get(name, np.nan) for name in names])[which]
        # These may have been named under older rules, which are tried first.
        places = {spelling.category(name) or name: at for at, name in enumerate(known)}
        places |= {name: at for at, name in enumerate(known)}
        tried = zip(spelt, (spelling.category(text, 2) for text in spelt), names, strict=True)
        codes = [next((places[n] for n in each if n in places), np.nan) for each in tried]
        return known, np.array(codes, float)[which]

    def _note(self, cells: ColumnCells, mark: str, rows: NDArray[np.bool_]) -> None:
        # In `missing`, "none" also says that numbers such as -999 are true.
        empty = f'"{mark}=" to `marks`' if mark == "none" else f'"{mark}" to `missing`'
        error = cells.error(
            int(rows.argmax()),
            f"may stand for a value, and which cells are empty is public; add {empty} if it "
            f'means no value, or "{mark}=0" to `marks` if it means 0',
        )
        first = Undeclared(cells.lines[:0], f"{self._source.data}: {error}")
        noted = self._undeclared.get((cells.name, mark), first)
        lines = np.r_[noted.keys, cells.lines[rows]]
        self._undeclared[cells.name, mark] = replace(noted, keys=lines)


class _Decimals:
    """Turns digits into numbers. All columns share a decimal mark, which is never guessed."""

    def __init__(self, source: Source, table: Table) -> None:
        self.mark: str | None = source.decimal
        self._source, self._table = source, table
        self._is_sure = source.decimal is not None
        self._witnesses = set[int]()  # the lines with a number that fits only one mark
        self._empty = arrow.texts(["", "NA", *source.missing])
        self._declared = marks.meanings(source)

    def settle(self, columns: Sequence[ColumnCells]) -> None:
        """Find the mark, or refuse a number that could be read in two ways.

        It takes two rows. If one decided how the others are read, what is published would give
        it away.
        """
        for part in (slice(_FIRST_ROWS), slice(None)):
            doubtful = []
            for cells in columns:
                if cells.is_written and not self._is_sure:
                    doubtful.append(self._doubtful(cells[part]))
            if self._is_sure:
                return
        # Where semicolons or tabs part the cells, "1.234" may well be 1234.
        is_point = self._table.delimiter in ("", ",") and self.mark != ","
        swayed = [cells.matching(",") for cells in doubtful] if is_point else doubtful
        if sum(map(len, swayed)) > (_MOST_SWAYED if self.mark else 0):
            raise next(filter(len, swayed)).error(0, _DOUBTFUL)
        if any(map(len, doubtful)):
            self.mark = self.mark or "."

    def read_if_plain(self, cells: ColumnCells) -> Floats | None:
        """None unless each cell is empty or bare digits. Most columns are so."""
        text = arrow.masked(cells.values, self._empty)
        if self.mark == ",":
            if pc.match_substring(text, ".").true_count:
                return None
            text = pc.replace_substring(text, ",", ".")
        with suppress(pa.ArrowInvalid):
            return arrow.to_numpy(text.cast(pa.float64()), np.nan)
        return None

    def read(self, cells: ColumnCells, digits: Sequence[str], which: Places) -> Floats:
        """The number for each of a column's distinct `digits`, or NaN where those are ""."""
        text, mark = arrow.masked(arrow.texts(digits), arrow.texts([""])), self.mark or "."
        wrong = arrow.flags(text.is_valid()) & ~arrow.matches(text, spelling.number_pattern(mark))
        cells.refuse(wrong[which], f'lacks the decimal mark "{mark}"; correct it or set `decimal`')
        groups = f"[{spelling.OTHER_MARK[mark]}{spelling.SPACERS}]"
        text = pc.replace_substring(pc.replace_substring_regex(text, groups, ""), ",", ".")
        return arrow.to_numpy(text.cast(pa.float64()), np.nan)

    def _doubtful(self, column: ColumnCells) -> ColumnCells:
        """The cells that fit both marks. The others are witnesses, and the first gives the mark."""
        if not len(cells := column.matching("[.,\u066b\uff0c\uff0e]")):
            return cells
        written, which = cells.distinct()
        digits = arrow.texts([self._digits(text) for text in written])
        point, comma = (arrow.matches(digits, spelling.number_pattern(m))[which] for m in ".,")
        telling = np.flatnonzero(point != comma)
        if len(telling) and not self.mark:
            self.mark = "." if point[telling[0]] else ","
            if self.mark == "," and self._table.delimiter == "," and _end_in_flags(written):
                raise cells.error(
                    0,
                    "could be a value and a quality flag; split them into two columns, or "
                    'set `decimal` to "," if it is one number',
                )
        self._witnesses.update(cells.lines[telling[:2]].tolist())
        if len(self._witnesses) > 1:
            self._is_sure = True
        return cells.take(np.flatnonzero(point & comma))

    def _digits(self, text: str) -> str:
        if text.strip() in self._declared:
            return ""
        return spelling.digits(" ".join(text.split()), adorned=self._source.spelling > 2) or ""


def _end_in_flags(cells: Sequence[str]) -> bool:
    """Whether cells such as +0046,1 are padded codes, or end in too few digits to be fractions."""
    if any(re.fullmatch(r"[-+]?0\d+,\d", cell) for cell in cells):
        return True
    ends = {cell.partition(",")[2] for cell in cells}
    is_stepped = ends <= {*"05"} or ends <= {*"02468"}  # in halves or fifths
    return len(cells) >= 20 and len(ends) <= 4 and ends <= {*"0123456789"} and not is_stepped
