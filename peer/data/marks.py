"""Marks: what people write in a cell in place of a value, such as NA, a dash or -999.

Which cells are empty is public. So a seller's cell is empty only if its spelling can mean nothing
else, or if the seller has said so. Its size never decides.
"""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from peer.base.errors import InputError
from peer.base.types import Floats
from peer.data.source import Source

_NINES = [float("9" * count + end) for count in range(2, 10) for end in ("", ".9", ".99", ".999")]
_LOW = [*(-nines for nines in _NINES), -6999, -7999, -8888, -32767, -32768, -(2**31)]
_HIGH = [*_NINES, 32767, 65535, 2**31 - 1, 2**32 - 1]
# A float32 holds -999.9 as another number.
_CUSTOMARY = np.array(_LOW + _HIGH, np.float32)
_HUGE = 1e20  # from here on lie the fill values of gridded data, such as 9.96921e36
_LEAST_LONE_MARK = 999  # one 99 may well be a peak


@dataclass(frozen=True)
class Undeclared:
    """A mark in one column that was read as empty, but may stand for a value."""

    keys: NDArray[np.int64]  # of its rows: their lines, or in a series their times
    complaint: str


def refuse_undeclared(marks: tuple[Undeclared, ...]) -> None:
    """What a seller does before it draws the rows."""
    for mark in marks:
        if len(mark.keys):
            raise InputError(mark.complaint)


def meanings(source: Source) -> dict[str, str]:
    """What each declared mark, in lower case, stands for. It is "" for no value."""
    pairs = [*((word, "=", "") for word in source.missing)]
    pairs += [text.rpartition("=") for text in source.marks]
    return {" ".join(mark.lower().split()): meaning.strip() for mark, _, meaning in pairs}


def _numeric(source: Source) -> dict[float, float]:
    found = {}
    for mark, meaning in meanings(source).items():
        with suppress(ValueError), np.errstate(over="ignore"):
            number = float(mark.replace(",", "."))
            found[number] = found[float(np.float32(number))] = float(meaning or "nan")
    return found


def as_declared(values: Floats, source: Source) -> Floats:
    """With its meaning in place of each declared mark that is a number."""
    meant = values
    for mark, meaning in _numeric(source).items():
        meant = np.where(values == mark, meaning, meant)
    return meant


def suspect(column: Floats, source: Source, *, high: bool) -> float | None:
    """A number far outside its column that looks like a mark. `high` ones are sought too."""
    if "none" in map(str.lower, source.missing):
        return None
    if true := [*_numeric(source).values()]:
        column = np.where(np.isin(column, true), np.nan, column)
    mark = _customary(column, high)
    return _home_made(column) if mark is None else mark


def far_marks(values: Floats, low: Floats, high: Floats, source: Source) -> NDArray[np.bool_]:
    """The cells of live rows that hold a customary mark far outside their column's usual range."""
    is_far = np.where(values < 0, values / 2 < low, values / 2 > np.maximum(abs(low), abs(high)))
    marked = is_far & (np.abs(values) >= _LEAST_LONE_MARK) & _are_customary(values)
    marked &= ~np.isin(values, [*_numeric(source).values()])
    return np.asarray(marked & ("none" not in map(str.lower, source.missing)))


def _customary(column: Floats, high: bool) -> float | None:
    if not _are_customary(np.array([np.fmin.reduce(column), np.fmax.reduce(column)])).any():
        return None
    marked = _are_customary(column)
    rest = np.unique(column[~marked & ~np.isnan(column)])
    for mark, count in zip(*np.unique(column[marked], return_counts=True), strict=True):
        if abs(mark) < _LEAST_LONE_MARK and count < 2:
            continue
        if mark < 0 and (rest[0] > mark / 2 if len(rest) else mark > -_HUGE):
            return float(mark)
        if mark > 0 and high and len(rest) > 2 and np.abs(rest).max() < min(mark / 2, _HUGE / 1e6):
            return float(mark)
    return None


def _are_customary(values: Floats) -> NDArray[np.bool_]:
    with np.errstate(over="ignore"):
        return np.isin(values.astype(np.float32), _CUSTOMARY) | (np.abs(values) >= _HUGE)


def _home_made(column: Floats) -> float | None:
    """A negative number, such as -200, that comes again and again far below all others."""
    lowest = float(np.fmin.reduce(column))
    if not lowest < 0 or np.count_nonzero(column == lowest) < 2:
        return None
    rest = np.unique(column[column > lowest])
    return lowest if len(rest) > 9 and rest[0] - lowest > 5 * (rest[-1] - rest[0]) else None
