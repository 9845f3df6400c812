"""Time series from a user's file: sorted, in UTC, and with only the named columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from peer.base import memory, progress, rowwise, zones
from peer.base.calendar import Calendar, spell_length
from peer.base.errors import InputError
from peer.base.types import Floats, Times
from peer.base.zones import DAY
from peer.data.files import reading
from peer.data.layout import listed, quote
from peer.data.source import Column, Source

_HOUR = DAY // 24


@dataclass(frozen=True, eq=False)
class Series:
    times: Times  # sorted and unique
    values: Floats  # a row for each time, a column for each name; NaN if missing
    names: tuple[str, ...]
    step: int  # the usual spacing
    notes: Mapping[str, str] = field(default_factory=dict)  # how the file was read
    # By the name of each column of text. Its values are places in this list.
    categories: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    spacing: str = ""  # the calendar, as it is stored and sent
    revision: str = ""  # what release 1 would have read to other times, zone rules apart
    local: bool = False  # the times went through the rules of daylight saving

    @property
    def calendar(self) -> Calendar:
        return Calendar.parse(self.step, self.spacing)

    def summary(self) -> dict[str, str]:
        """Headed lines in which the owner of a file can see a misreading. They hold true values."""
        calendar = self.calendar
        step = str(calendar)
        slack = self.step // 8  # for a logger's clock, or daylight saving
        longer = shorter = longest = 0
        for block in rowwise.blocks(len(self.times) - 1):
            times = self.times[block.start : block.stop + 1]
            late = times[1:] - calendar.shift(times[:-1], 1)
            longer += int(np.count_nonzero(late > slack))
            shorter += int(np.count_nonzero(late < -slack))
            longest = max(longest, int(np.diff(times).max()))
        if longer:
            step += f"; longer gaps: {longer:,}, up to {spell_length(longest)}"
        if shorter:
            step += f"; shorter gaps: {shorter:,}"
        ends = self.times[[0, -1]]
        if calendar.dates:
            first, last = calendar.wall(ends).astype("M8[us]").astype("M8[D]").astype(str)
        else:
            first, last = (f"{time}Z" for time in ends.astype("M8[us]").astype("M8[s]"))
        return {
            **self.notes,
            "Rows": f"{len(self.times):,}",
            "Range": f"{first} to {last}",
            "Step": step,
            **describe_columns(self.names, self.values, self.categories),
        }


def read_series(
    source: Source,
    columns: Sequence[Column],
    *,
    text: Sequence[Column] = (),
    categories: Mapping[str, tuple[str, ...]] | None = None,
    issued: Column | None = None,
    ahead: int = 0,
    growing: bool = False,
    step: int = 0,
    spacing: str = "",
) -> Series:
    """Read the named columns against time.

    Those also named in `text` may hold categories. With the `categories` of an earlier reading,
    exactly its columns are text, with the same values, and a new category is missing.
    With `issued`, each time takes the newest row that was issued `ahead` steps before it.
    With `growing`, a last line that has no line end is still being written, and is left out.
    A `step` that is already known, with its `spacing`, lets a file of one row be read.
    """
    # Imported here, so that a process that only handles a Series never loads Arrow.
    from peer.data.timed import read_timed

    known = Calendar.parse(step, spacing) if step else None
    with reading(source), progress.bar(f"Reading {source.data.name}"):
        series = read_timed(source, columns, text, categories, issued, ahead, growing, known)
    memory.give_back()
    return series


def in_phase(times: Times, step: int, anchor: int) -> tuple[Times, NDArray[np.intp]]:
    """Sorted times put back on a daily series' own hour, and the rows that they belong to.

    A file that holds only one season cannot show whether its times follow daylight saving. Read
    the other way, they are an hour off, and would pass for new records.
    """
    if step % DAY:
        return times, np.arange(len(times))
    shift = (times - anchor + _HOUR) % DAY - _HOUR
    return np.unique(np.where(np.abs(shift) == _HOUR, times - shift, times), return_index=True)


def check_unmoved(source: Source, series: Series) -> None:
    """Refuse a series that release 1 would have read to other times. What it drew stays on sale."""
    cause = series.revision
    if not cause and series.local and _arrow_errs(series.times, source.timezone):
        cause = f"the rules of {source.timezone} were misapplied"
    if cause:
        raise InputError(
            f"{source.data}: it was drawn by an earlier release at other times, as {cause}; to "
            "sell newer rows, put them in a file of their own and publish it under a new name"
        )


def _arrow_errs(times: Times, zone: str) -> bool:
    """Whether Arrow's rules, which release 1 used, differ here from those of `zoneinfo`."""
    import pyarrow as pa
    import pyarrow.compute as pc

    from peer.data import arrow

    if zones.fixed_offset(zone) is not None:
        return False
    try:
        local = pc.local_timestamp(arrow.numbers(times).cast(pa.timestamp("us", zone)))
    except pa.ArrowInvalid:  # release 1 could not have read the file on this machine
        return False
    return not np.array_equal(arrow.to_numpy(local.cast(pa.int64())), zones.to_wall(times, zone))


def describe_columns(
    names: Sequence[str], values: Floats, categories: Mapping[str, Sequence[str]]
) -> dict[str, str]:
    lines = {}
    for name, column in zip(names, values.T, strict=True):
        empty = np.count_nonzero(np.isnan(column))
        if name in categories:
            found = categories[name]
            held = f"text with {len(found):,} categories, such as {listed(found[:5])}; "
        else:
            first = ", ".join("empty" if np.isnan(v) else f"{v:.10g}" for v in column[:3])
            least, most = (pick.reduce(column, initial=np.nan) for pick in (np.fmin, np.fmax))
            span = f"from {least:.10g} to {most:.10g}; " if empty < len(column) else ""
            held = f"starts {first}; {span}"
        lines[f"Column {quote(name)}"] = f"{held}empty cells: {empty:,}"
    return lines
