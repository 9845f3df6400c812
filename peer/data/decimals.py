"""Turn cells into numbers, working out the decimal mark and never guessing it."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from peer.base.errors import InputError
from peer.base.types import Places
from peer.data import arrow
from peer.data.layout import EMPTY_WORDS
from peer.data.source import Source
from peer.data.table import Cells, Table

NO_NUMBER = (*EMPTY_WORDS, "none", "nil", "n.a.", "-nan", "-", "--", "–", "—", "?", ".")
_SPACERS = " '\u2019\u00a0\u202f\u2009"
_OTHER_MARK = {".": ",", ",": "."}
_DOUBTFUL = 'could have a decimal mark or a thousands mark; set `decimal` to "." or ","'
_MOST_SWAYED = 9  # the cells that one row may decide the reading of

_NUMBER_KINDS = (
    pa.types.is_floating,
    pa.types.is_integer,
    pa.types.is_decimal,
    pa.types.is_boolean,
)

_Blame = Callable[[int, str], InputError]
_Flags = NDArray[np.bool_]


def _fits(text: pa.Array, mark: str) -> NDArray[np.bool_]:
    """Which cells are numbers with this decimal mark, and thousands grouped in any usual way."""
    group = f"[{_OTHER_MARK[mark]}{_SPACERS}]"
    whole = rf"\d+|[1-9]\d{{0,2}}({group}\d{{3}})+|[1-9]\d?({group}\d\d)+{group}\d{{3}}"
    number = rf"^[-+]?(({whole})([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$"
    return arrow.flags(pc.match_substring_regex(text, number))


def _ends_in_flags(text: pa.Array) -> bool:
    """Whether cells such as +0046,1 are padded codes, or end in too few digits to be fractions."""
    cells = {cell for cell in text.to_pylist() if cell}
    if any(re.fullmatch(r"[-+]?0\d+,\d", cell) for cell in cells):
        return True
    ends = {cell.partition(",")[2] for cell in cells}
    is_stepped = ends <= {*"05"} or ends <= {*"02468"}  # in halves or fifths
    return len(cells) >= 20 and len(ends) <= 4 and ends <= {*"0123456789"} and not is_stepped


def _mask(text: pa.Array, empty: pa.Array) -> pa.Array:
    return pc.if_else(empty, pa.nulls(1, pa.string())[0], text) if empty.true_count else text


class NumberReader:
    """Reads one table's numbers. All its columns share a decimal mark, which it remembers."""

    def __init__(self, source: Source, table: Table) -> None:
        self.mark: str | None = source.decimal
        self._is_sure, self._witnesses = source.decimal is not None, set[int]()
        self._point_is_decimal = table.point_is_decimal
        self._commas_part_cells = table.point_is_decimal and table.unit == "line"
        self._empty = arrow.texts([*NO_NUMBER, *(w.strip().lower() for w in source.missing)])
        self._sentinels = []
        for word in source.missing:
            with suppress(ValueError):
                self._sentinels.append(float(word.replace(",", ".")))

    def read(self, columns: Sequence[Cells]) -> NDArray[np.float64]:
        """A matrix with NaN for each empty cell."""
        rows = len(columns[0].lines)
        values = np.empty((len(columns), rows))
        written = []
        for at, cells in enumerate(columns):
            kind = cells.values.type
            if pa.types.is_string(kind):
                written.append(at)
            elif not any(is_kind(kind) for is_kind in _NUMBER_KINDS):
                raise cells.error(0, "is not a number; choose another column")
            else:
                values[at] = arrow.to_numpy(cells.values.cast(pa.float64(), safe=False), np.nan)
        if written:
            text = pa.concat_arrays([columns[at].values for at in written])

            def blame(at: int, problem: str) -> InputError:
                return columns[written[at // rows]].error(at % rows, problem)

            self.mark = self.mark or self._find_mark(text, blame)
            if self.mark and not self._is_sure:
                self._confirm_mark(text, columns[0].lines, blame)
            parsed = self._parse(text, blame)
            values[written] = arrow.to_numpy(parsed, np.nan).reshape(-1, rows)
        if self._sentinels:
            with np.errstate(over="ignore"):  # a stored float32 holds -999.9 as another number
                marks = np.r_[self._sentinels, np.array(self._sentinels, np.float32)]
            values[np.isin(values, marks)] = np.nan
        if np.isinf(values).any():
            row, column = np.argwhere(np.isinf(values.T))[0].tolist()
            raise columns[column].error(row, "is not finite; correct it or leave the cell empty")
        return values.T

    def _tidy(self, text: pa.Array) -> pa.Array:
        text = pc.replace_substring(pc.utf8_trim_whitespace(text), "−", "-")
        return _mask(text, pc.is_in(pc.utf8_lower(text), self._empty))

    def _marked(self, text: pa.Array) -> Iterator[tuple[Places, pa.Array, _Flags, _Flags]]:
        """The cells with a mark, and which fit a point and a comma: the first few, and then all."""
        for some in (text[:256], text):
            marked = np.flatnonzero(arrow.flags(pc.match_substring_regex(some, "[.,]")))
            tidy = self._tidy(some.take(arrow.numbers(marked)))
            yield marked, tidy, _fits(tidy, "."), _fits(tidy, ",")

    def _confirm_mark(self, text: pa.Array, lines: NDArray[np.int64], blame: _Blame) -> None:
        """If one row decided how the others are read, what is published would give it away."""
        for marked, tidy, point, comma in self._marked(text):  # noqa: B007
            self._witnesses.update(
                np.unique(lines[marked[point != comma] % len(lines)])[:2].tolist()
            )
            if len(self._witnesses) > 1:
                self._is_sure = True
                return
        swayed = point & comma
        if self._point_is_decimal and self.mark == ".":
            swayed &= arrow.flags(pc.match_substring(tidy, ","))
        if swayed.sum() > _MOST_SWAYED:
            raise blame(marked[swayed.argmax()], _DOUBTFUL)

    def _find_mark(self, text: pa.Array, blame: _Blame) -> str | None:
        for marked, tidy, point, comma in self._marked(text):
            if (point != comma).any():
                if point[(point != comma).argmax()]:
                    return "."
                if self._commas_part_cells and _ends_in_flags(tidy):
                    raise blame(
                        marked[0],
                        "could be a value and a quality flag; split them into two columns, or "
                        'set `decimal` to "," if it is one number',
                    )
                return ","
        doubtful = point
        if self._point_is_decimal:
            doubtful = point & arrow.flags(pc.match_substring(tidy, ","))
            if (point & ~doubtful).any() and not doubtful.any():
                return "."
        if doubtful.any():
            raise blame(marked[doubtful.argmax()], _DOUBTFUL)
        return None

    def _parse(self, text: pa.Array, blame: _Blame) -> pa.Array:
        mark = self.mark or "."
        if mark == "." or not pc.match_substring(text, ".").true_count:
            pointed = text if mark == "." else pc.replace_substring(text, ",", ".")
            with suppress(pa.ArrowInvalid):
                return _mask(pointed, pc.is_in(text, arrow.texts(["", "NA"]))).cast(pa.float64())
        text = self._tidy(text)
        wrong = ~_fits(text, mark) & arrow.flags(text.is_valid())
        if wrong.any():  # a frame holds true and false as 1 and 0
            text = pc.replace_substring_regex(text, "(?i)^true$", "1")
            text = pc.replace_substring_regex(text, "(?i)^false$", "0")
            wrong &= ~_fits(text, mark)
        if wrong.any():
            at = int(wrong.argmax())
            if _fits(text[at : at + 1], _OTHER_MARK[mark])[0]:
                raise blame(at, f'lacks the decimal mark "{mark}"; correct it or set `decimal`')
            raise blame(
                at, "is not a number; correct it, or add it to `missing` if it means no value"
            )
        text = pc.replace_substring_regex(text, f"[{_OTHER_MARK[mark]}{_SPACERS}]", "")
        return pc.replace_substring(text, ",", ".").cast(pa.float64())
