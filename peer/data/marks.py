"""Notice numbers such as -999 that stand for an empty cell."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from peer.base.types import Floats
from peer.data.source import Source
from peer.data.table import Cells

_NINES = [float("9" * count + end) for count in range(2, 10) for end in ("", ".9", ".99", ".999")]
_LOW = [*(-nines for nines in _NINES), -6999, -7999, -8888, -32767, -32768, -(2**31)]
_HIGH = [*_NINES, 32767, 65535, 2**31 - 1, 2**32 - 1]
# A float32 holds -999.9 as another number.
_MARKS = np.array(_LOW + _HIGH, np.float32)
_HUGE = 1e20  # from here on lie the fill values of gridded data, such as 9.96921e36
_LEAST_LONE_MARK = 999  # one 99 may well be a peak


def refuse_sentinels(
    values: Floats, cells: Sequence[Cells], source: Source, *, high: bool = True
) -> None:
    """Refuse a mark that lies far outside its column. `high` ones are sought too."""
    if "none" in (word.lower() for word in source.missing):
        return
    for column, written in zip(values.T, cells, strict=True):
        mark = _customary(column, high)
        if (mark := _home_made(column) if mark is None else mark) is not None:
            at = int((column == mark).argmax())
            spelt = f"{mark:.9g}" if abs(mark) < _HUGE else repr(mark)
            raise written.error(
                at,
                f'looks like a mark for no value; add "{spelt}" to `missing`, '
                'or add "none" if it is a true value',
            )


def _customary(column: Floats, high: bool) -> float | None:
    if not _are_marks(np.array([np.fmin.reduce(column), np.fmax.reduce(column)])).any():
        return None
    marked = _are_marks(column)
    rest = np.unique(column[~marked & ~np.isnan(column)])
    for mark, count in zip(*np.unique(column[marked], return_counts=True), strict=True):
        if abs(mark) < _LEAST_LONE_MARK and count < 2:
            continue
        if mark < 0 and (rest[0] > mark / 2 if len(rest) else mark > -_HUGE):
            return float(mark)
        if mark > 0 and high and len(rest) > 2 and np.abs(rest).max() < min(mark / 2, _HUGE / 1e6):
            return float(mark)
    return None


def far_marks(values: Floats, low: Floats, high: Floats) -> NDArray[np.bool_]:
    """The cells of live rows that hold a customary mark far outside their column's usual range."""
    is_far = np.where(values < 0, values / 2 < low, values / 2 > np.maximum(abs(low), abs(high)))
    marked = is_far & (np.abs(values) >= _LEAST_LONE_MARK)
    marked[marked] = _are_marks(values[marked])
    return np.asarray(marked)


def _are_marks(values: Floats) -> NDArray[np.bool_]:
    with np.errstate(over="ignore"):
        short = values.astype(np.float32)
    listed = (short[:, None] == _MARKS).any(axis=1) if len(short) <= 2 else np.isin(short, _MARKS)
    return np.asarray(listed | (np.abs(values) >= _HUGE))


def _home_made(column: Floats) -> float | None:
    """A negative number, such as -200, that comes again and again far below all others."""
    lowest = float(np.fmin.reduce(column))
    if not lowest < 0 or np.count_nonzero(column == lowest) < 2:
        return None
    rest = np.unique(column[column > lowest])
    return lowest if len(rest) > 9 and rest[0] - lowest > 5 * (rest[-1] - rest[0]) else None
