"""Notice numbers such as -999 that stand for an empty cell."""

from collections.abc import Sequence

import numpy as np

from peer.base.types import Floats
from peer.data.source import Source
from peer.data.tables.table import Cells

_NINES = [float("9" * count + end) for count in range(2, 10) for end in ("", ".9", ".99", ".999")]
_LOW = [*(-nines for nines in _NINES), -6999, -7999, -8888, -32767, -32768, -(2**31), -1e30]
_HIGH = [*_NINES, 32767, 65535, 2**31 - 1, 2**32 - 1, 1e20, 1e30, 9.96921e36]
# A float32 holds -999.9 as another number.
_MARKS = np.array(_LOW + _HIGH, np.float32)


def refuse_sentinels(
    values: Floats, cells: Sequence[Cells], source: Source, *, high: bool = True
) -> None:
    """Refuse a customary mark that lies far outside its column. `high` ones are sought too."""
    if "none" in (word.lower() for word in source.missing):
        return
    for column, written in zip(values.T, cells, strict=True):
        with np.errstate(over="ignore"):
            ends = np.array([np.fmin.reduce(column), np.fmax.reduce(column)], np.float32)
            if not (ends[:, None] == _MARKS).any():
                continue
            marked = np.isin(column.astype(np.float32), _MARKS)
        rest = np.unique(column[~marked & ~np.isnan(column)])
        for mark, count in zip(*np.unique(column[marked], return_counts=True), strict=True):
            if (high or mark < 0) and _stands_out(mark, count, rest):
                raise written.error(
                    int((column == mark).argmax()),
                    f'looks like a mark for no value; add "{mark:.9g}" to `missing`, '
                    'or add "none" if it is a true value',
                )


def _stands_out(mark: float, count: int, rest: Floats) -> bool:
    if abs(mark) < 999 and count < 2:  # one 99 may well be a peak
        return False
    if mark < 0:
        return not len(rest) or bool(rest[0] > mark / 2)
    return len(rest) > 2 and bool(np.abs(rest).max() < mark / 2)
