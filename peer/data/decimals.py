"""Turn digits into numbers, working out the decimal mark and never guessing it."""

import copy
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from peer.base.errors import InputError
from peer.base.types import Floats, Places
from peer.data import arrow
from peer.data.source import Source
from peer.data.spelling import OTHER_MARK, SPACERS, number_pattern
from peer.data.table import ColumnCells, Table

_DOUBTFUL = 'could have a decimal mark or a thousands mark; set `decimal` to "." or ","'
_MOST_SWAYED = 9  # the cells that one row may decide the reading of

_Blame = Callable[[int, str], InputError]
_Flags = NDArray[np.bool_]


class Decimals:
    """All columns of a table share a decimal mark, which this remembers."""

    def __init__(self, source: Source, table: Table) -> None:
        self.mark: str | None = source.decimal
        self._is_sure, self._witnesses = source.decimal is not None, set[int]()
        self._point_is_decimal = table.point_is_decimal
        self._commas_part_cells = table.point_is_decimal and table.unit == "line"
        self._empty = ["", "NA", *source.missing]

    def stands_alone(self, cells: ColumnCells) -> bool:
        """Whether no other column has a say in how this one is read."""
        if not self._is_sure:
            trial = copy.deepcopy(self)
            with suppress(InputError):
                trial._settle_mark([cells[:256]], _masked(cells.values[:256], self._empty))
            if trial._is_sure:
                self.mark, self._is_sure = trial.mark, True
        return self._is_sure or not pc.match_substring_regex(cells.values, "[.,]").true_count

    def read_if_plain(self, columns: Sequence[ColumnCells]) -> Floats | None:
        """[column, row], or None unless each cell is empty or bare digits. Most files are so."""
        text = _masked(pa.concat_arrays([cells.values for cells in columns]), self._empty)
        mark = self.mark or ("," if pc.match_substring(text[:256], ",").true_count else ".")
        if mark == "," and pc.match_substring(text, ".").true_count:
            return None
        with suppress(pa.ArrowInvalid):
            numbers = _cast(pc.replace_substring(text, ",", ".") if mark == "," else text, columns)
            self._settle_mark(columns, text)
            return numbers if (self.mark or ".") == mark else None
        return None

    def read(self, columns: Sequence[ColumnCells], digits: pa.Array) -> Floats:
        """[column, row], from each cell's digits, or "", one column after another."""
        text = _masked(digits, [""])
        self._settle_mark(columns, text)
        mark = self.mark or "."
        if (wrong := ~_fits(text, mark) & arrow.flags(text.is_valid())).any():
            problem = f'lacks the decimal mark "{mark}"; correct it or set `decimal`'
            raise _blame(columns)(int(wrong.argmax()), problem)
        text = pc.replace_substring_regex(text, f"[{OTHER_MARK[mark]}{SPACERS}]", "")
        return _cast(pc.replace_substring(text, ",", "."), columns).copy()

    def _settle_mark(self, columns: Sequence[ColumnCells], text: pa.Array) -> None:
        self.mark = self.mark or self._find_mark(text, _blame(columns))
        if self.mark and not self._is_sure:
            self._confirm_mark(text, columns[0].lines, _blame(columns))

    def _confirm_mark(self, text: pa.Array, lines: NDArray[np.int64], blame: _Blame) -> None:
        """If one row decided how the others are read, what is published would give it away."""
        for marked, cells, point, comma in _marked(text):  # noqa: B007
            self._witnesses.update(
                np.unique(lines[marked[point != comma] % len(lines)])[:2].tolist()
            )
            if len(self._witnesses) > 1:
                self._is_sure = True
                return
        swayed = point & comma
        if self._point_is_decimal and self.mark == ".":
            swayed &= arrow.flags(pc.match_substring(cells, ","))
        if swayed.sum() > _MOST_SWAYED:
            raise blame(marked[swayed.argmax()], _DOUBTFUL)

    def _find_mark(self, text: pa.Array, blame: _Blame) -> str | None:
        for marked, cells, point, comma in _marked(text):
            if (point != comma).any():
                if point[(point != comma).argmax()]:
                    return "."
                if self._commas_part_cells and _ends_in_flags(cells):
                    raise blame(
                        marked[0],
                        "could be a value and a quality flag; split them into two columns, or "
                        'set `decimal` to "," if it is one number',
                    )
                return ","
        doubtful = point
        if self._point_is_decimal:
            doubtful = point & arrow.flags(pc.match_substring(cells, ","))
            if (point & ~doubtful).any() and not doubtful.any():
                return "."
        if doubtful.any():
            raise blame(marked[doubtful.argmax()], _DOUBTFUL)
        return None


def _blame(columns: Sequence[ColumnCells]) -> _Blame:
    rows = len(columns[0].lines)
    return lambda at, problem: columns[at // rows].error(at % rows, problem)


def _cast(text: pa.Array, columns: Sequence[ColumnCells]) -> Floats:
    return arrow.to_numpy(text.cast(pa.float64()), np.nan).reshape(len(columns), -1)


def _masked(text: pa.Array, words: Sequence[str]) -> pa.Array:
    empty = pc.is_in(text, arrow.texts(words))
    return pc.if_else(empty, pa.nulls(1, pa.string())[0], text) if empty.true_count else text


def _fits(text: pa.Array, mark: str) -> _Flags:
    return arrow.flags(pc.match_substring_regex(text, number_pattern(mark)))


def _marked(text: pa.Array) -> Iterator[tuple[Places, pa.Array, _Flags, _Flags]]:
    """The cells with a mark, and which fit a point and a comma: the first few, and then all."""
    for some in (text[:256], text):
        marked = np.flatnonzero(arrow.flags(pc.match_substring_regex(some, "[.,]")))
        cells = some.take(arrow.numbers(marked))
        yield marked, cells, _fits(cells, "."), _fits(cells, ",")


def _ends_in_flags(text: pa.Array) -> bool:
    """Whether cells such as +0046,1 are padded codes, or end in too few digits to be fractions."""
    cells = {cell for cell in text.to_pylist() if cell}
    if any(re.fullmatch(r"[-+]?0\d+,\d", cell) for cell in cells):
        return True
    ends = {cell.partition(",")[2] for cell in cells}
    is_stepped = ends <= {*"05"} or ends <= {*"02468"}  # in halves or fifths
    return len(cells) >= 20 and len(ends) <= 4 and ends <= {*"0123456789"} and not is_stepped
