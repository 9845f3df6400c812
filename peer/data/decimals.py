"""Turn digits into numbers, working out the decimal mark and never guessing it."""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from peer.base.types import Floats, Places
from peer.data import arrow, marks, spelling
from peer.data.source import Source
from peer.data.table import ColumnCells, Table

_DOUBTFUL = 'could have a decimal mark or a thousands mark; set `decimal` to "." or ","'
_FIRST_ROWS = 256  # which nearly always show the mark
_MOST_SWAYED = 9  # the cells that one row may decide the reading of


class Decimals:
    """All columns of a table share a decimal mark, which this remembers."""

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
