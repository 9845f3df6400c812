"""Time series from a user's file: sorted, in UTC, and with only the named columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from peer.base import limits, progress
from peer.base.errors import InputError
from peer.data.files import reading
from peer.data.source import Column, Source
from peer.data.tables.layout import find_column, quote

if TYPE_CHECKING:
    from peer.data.tables.table import Cells

_SECOND = limits.MICROS_PER_SECOND
_HOUR = 3_600 * _SECOND
_DAY = 24 * _HOUR
_TOTALS = ("total", "totals", "grand total", "sum", "average", "mean")
_UNITS = {"day": _DAY, "hour": _HOUR, "minute": 60 * _SECOND, "second": _SECOND, "microsecond": 1}


@dataclass(frozen=True, eq=False)
class Series:
    times: NDArray[np.int64]  # sorted and unique
    values: NDArray[np.float64]  # a row for each time, a column for each name; NaN if missing
    names: tuple[str, ...]
    step: int  # the usual spacing
    notes: Mapping[str, str] = field(default_factory=dict)  # how the file was read

    def summary(self) -> dict[str, str]:
        """Headed lines in which the owner of a file can see a misreading. They hold true values."""
        gaps = np.diff(self.times)
        step = _spell_step(self.step)
        if longer := np.count_nonzero(gaps > self.step):
            step += f"; longer gaps: {longer:,}, up to {_spell_step(int(gaps.max()))}"
        if shorter := np.count_nonzero(gaps < self.step):
            step += f"; shorter gaps: {shorter:,}"
        lines = {
            **self.notes,
            "Rows": f"{len(self.times):,}",
            "Range": f"{_spell_time(self.times[0])} to {_spell_time(self.times[-1])}",
            "Step": step,
        }
        for name, column in zip(self.names, self.values.T, strict=True):
            known = column[~np.isnan(column)]
            first = ", ".join("empty" if np.isnan(v) else f"{v:.10g}" for v in column[:3])
            span = f"from {known.min():.10g} to {known.max():.10g}; " if len(known) else ""
            empty = len(column) - len(known)
            lines[f"Column {quote(name)}"] = f"starts {first}; {span}empty cells: {empty:,}"
        return lines


def read_series(
    source: Source, columns: Sequence[Column], *, growing: bool = False, step: int = 0
) -> Series:
    """Read the named columns against time.

    With `growing`, a last line that has no line end is still being written, and is left out.
    A `step` that is already known lets a file of one row be read.
    """
    # Imported here, so that a process that only handles a Series never loads Arrow.
    from peer.data.tables.decimals import NumberReader
    from peer.data.tables.formats import open_table
    from peer.data.tables.times import join_parts, parse_times
    from peer.data.tables.zones import to_utc

    parts = source.time if isinstance(source.time, list) else [source.time]
    with reading(source), progress.bar(f"Reading {source.data.name}"):
        if not parts or not columns:
            raise InputError("nothing to read; name the `time` and at least one other column")
        table = open_table(source, [*parts, *columns], growing=growing)
        chosen = [find_column(table.names, part, "time") for part in parts]
        chosen += [find_column(table.names, column) for column in columns]
        for at in chosen[len(parts) :]:
            if chosen[len(parts) :].count(at) > 1:
                raise InputError(f"column {quote(table.name(at))} is named twice; name it once")
        cells = table.read(chosen, most=limits.MAX_SERIES_ROWS)
        if len(cells[0].lines) > 1 and _written(cells[0], -1).strip(" :").lower() in _TOTALS:
            cells = [column[:-1] for column in cells]
        clock = join_parts(cells[: len(parts)], source.time_format)
        stamps = parse_times(clock, source.time_format)
        times, zone = to_utc(stamps, clock, source, step)
        numbers = NumberReader(source, table)
        values = numbers.read(cells[len(parts) :])
        times, values = _in_order(times, values, clock, source)
        notes = {
            "File": f"{source.data} ({table.description})",
            "Times": f"{quote(_written(clock, 0))} read as {stamps.spelling}; {zone}",
        }
        if numbers.mark == ",":
            notes["Numbers"] = "with a decimal comma"
        if merged := len(clock.lines) - len(times):
            notes["Repeated times"] = f"{merged:,}; kept the {source.repeats}"
        names = tuple(column.name for column in cells[len(parts) :])
        return Series(times, np.ascontiguousarray(values), names, step or _usual_step(times), notes)


def in_phase(
    times: NDArray[np.int64], step: int, anchor: int
) -> tuple[NDArray[np.int64], NDArray[np.intp]]:
    """Sorted times put back on a daily series' own hour, and the rows that they belong to.

    A file that holds only one season cannot show whether its times follow daylight saving. Read
    the other way, they are an hour off, and would pass for new records.
    """
    if step % _DAY:
        return times, np.arange(len(times))
    shift = (times - anchor + _HOUR) % _DAY - _HOUR
    return np.unique(np.where(np.abs(shift) == _HOUR, times - shift, times), return_index=True)


def _written(cells: "Cells", at: int) -> str:
    """A cell as text. Arrow would import pandas to spell a stored time, so NumPy does that."""
    cell = cells.values[at]
    if cell.is_valid and str(cell.type).startswith("timestamp"):
        return str(np.datetime64(cell.value, cell.type.unit)) + "Z" * bool(cell.type.tz)
    return str(cell)


def _in_order(
    times: NDArray[np.int64], values: NDArray[np.float64], clock: "Cells", source: Source
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    if (np.diff(times) > 0).all():
        return times, values
    order = np.argsort(times, kind="stable")
    times, values = times[order], values[order]
    is_new = np.r_[True, np.diff(times) > 0]
    if source.repeats is None and not is_new.all():
        at = is_new.argmin()
        raise clock.error(
            order[at],
            f'repeats the time of {clock.where(order[at - 1])}; set `repeats` to "first", "last" '
            'or "mean", or `timezone` if the clocks went back',
        )
    starts = np.flatnonzero(is_new)
    if source.repeats == "mean":
        known = ~np.isnan(values)
        counts = np.add.reduceat(known, starts, dtype=np.int64)
        sums = np.add.reduceat(np.where(known, values, 0), starts)
        return times[starts], sums / np.where(counts, counts, np.nan)
    kept = np.r_[starts[1:], len(times)] - 1 if source.repeats == "last" else starts
    return times[kept], values[kept]


def _usual_step(times: NDArray[np.int64]) -> int:
    if len(times) < 2:
        raise InputError("it has only one time, so no step; give it at least two rows")
    gaps, counts = np.unique(np.diff(times), return_counts=True)
    is_regular = 4 * counts.max() >= counts.sum()
    step = int(gaps[counts.argmax()] if is_regular else np.median(np.diff(times)))
    if step >= 28 * _DAY - _HOUR and (gaps % step).any():
        raise InputError(
            "its rows are calendar months or years apart, and those differ in length, so lags "
            "have no fixed step; use days or weeks, or number the periods and set `time_format` "
            'to "unix"'
        )
    if step % _DAY == 0 and set(gaps % _DAY) - {0} in ({_HOUR}, {23 * _HOUR}, {_HOUR, 23 * _HOUR}):
        moved = times[(np.diff(times) % _DAY != 0).argmax() + 1]
        raise InputError(
            f"its daily times move by an hour at {_spell_time(moved)}, as with daylight saving; "
            'set `timezone` to the place, such as "Europe/Berlin"'
        )
    return step


def _spell_time(micros: int) -> str:
    return f"{np.datetime64(int(micros), 'us').astype('M8[s]')}Z"


def _spell_step(micros: int) -> str:
    unit = next(unit for unit, size in _UNITS.items() if micros % size == 0)
    count = micros // _UNITS[unit]
    return f"{count:,} {unit}{'s' * (count != 1)}"
