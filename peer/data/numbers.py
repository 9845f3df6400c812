"""Turn cells into numbers, working out the decimal mark and never guessing it."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from peer.data.layout import EMPTY_WORDS
from peer.data.source import Source
from peer.data.table import Cells, Table, flags

_NO_NUMBER = (*EMPTY_WORDS, "none", "nil", "n.a.", "-nan", "-", "--", "–", "—", "?", ".")
_SPACERS = " '’\u00a0\u202f\u2009"
_OTHER_MARK = {".": ",", ",": "."}


def _grammar(mark: str) -> str:
    group = f"[{_OTHER_MARK[mark]}{_SPACERS}]"
    whole = rf"\d+|[1-9]\d{{0,2}}({group}\d{{3}})+|[1-9]\d?({group}\d\d)+{group}\d{{3}}"
    return rf"^[-+]?(({whole})([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$"


class NumberReader:
    """Reads one table's numbers. All its columns share a decimal mark, which it remembers."""

    def __init__(self, source: Source, table: Table) -> None:
        self.mark: str | None = source.decimal
        self._point_is_decimal = table.point_is_decimal
        self._empty = [*_NO_NUMBER, *(word.strip().lower() for word in source.missing)]
        self._sentinels = []
        for word in source.missing:
            with suppress(ValueError):
                self._sentinels.append(float(word.replace(",", ".")))

    def read(self, columns: Sequence[Cells]) -> NDArray[np.float64]:
        """A matrix with NaN for each empty cell."""
        if self.mark is None:
            self.mark = self._find_mark([c for c in columns if pa.types.is_string(c.values.type)])
        values = np.stack([self._read(cells) for cells in columns]).T
        if self._sentinels:
            values[np.isin(values, self._sentinels)] = np.nan
        if np.isinf(values).any():
            row, column = np.argwhere(np.isinf(values))[0]
            raise columns[column].error(row, "is not finite; correct it or leave the cell empty")
        return values

    def _find_mark(self, columns: Sequence[Cells]) -> str | None:
        doubtful = None
        for cells in columns:
            # The first cells nearly always settle it.
            for text in map(self._tidy, (cells.values[:256], cells.values)):
                point, comma = (flags(pc.match_substring_regex(text, _grammar(m))) for m in ".,")
                if (point != comma).any():
                    return "." if point[(point != comma).argmax()] else ","
            marks = "," if self._point_is_decimal else "[.,]"
            marked = point & flags(pc.match_substring_regex(text, marks))
            if marked.any() and doubtful is None:
                doubtful = cells.error(
                    int(marked.argmax()),
                    'could have a decimal mark or a thousands mark; set `decimal` to "." or ","',
                )
        if doubtful:
            raise doubtful
        return None

    def _tidy(self, text: pa.Array) -> pa.Array:
        text = pc.utf8_trim_whitespace(text)
        empty = pc.is_in(pc.utf8_lower(text), pa.array(self._empty))
        return pc.if_else(empty, None, pc.replace_substring(text, "−", "-"))

    def _read(self, cells: Cells) -> NDArray[np.float64]:
        values = cells.values
        if pa.types.is_string(values.type):
            values = self._parse(cells)
        elif pa.types.is_temporal(values.type) or pa.types.is_nested(values.type):
            raise cells.error(0, "is not a number; choose another column")
        return np.asarray(values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))

    def _parse(self, cells: Cells) -> pa.Array:
        mark = self.mark or "."
        if mark == ".":
            with suppress(pa.ArrowInvalid):
                # Arrow takes long to fail on many cells, so empty ones are masked first.
                common = pc.is_in(cells.values, pa.array(["", "NA"]))
                return pc.if_else(common, None, cells.values).cast(pa.float64())
        text = self._tidy(cells.values)
        wrong = flags(pc.invert(pc.match_substring_regex(text, _grammar(mark))))
        if wrong.any():
            at = int(wrong.argmax())
            if flags(pc.match_substring_regex(text[at : at + 1], _grammar(_OTHER_MARK[mark])))[0]:
                raise cells.error(
                    at, f'does not have the decimal mark "{mark}"; correct it or set `decimal`'
                )
            raise cells.error(
                at, "is not a number; correct it, or add it to `missing` if it means no value"
            )
        text = pc.replace_substring_regex(text, f"[{_OTHER_MARK[mark]}{_SPACERS}]", "")
        return pc.replace_substring(text, ",", ".").cast(pa.float64())
