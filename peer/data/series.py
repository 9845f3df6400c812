"""Time series from a user's file: sorted, in UTC, and with only the named columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from peer.base import clock, limits, progress, zones
from peer.base.calendar import Calendar, Gate, spell_length
from peer.base.errors import InputError
from peer.base.types import Floats, Times
from peer.base.zones import DAY
from peer.data.files import reading
from peer.data.layout import find_columns, fold, listed, quote
from peer.data.marks import Undeclared, refuse_undeclared
from peer.data.source import Column, Source

if TYPE_CHECKING:
    from peer.data.table import ColumnCells

_HOUR = DAY // 24
_INTERVALS = "its times are intervals, whose end was read as an offset from UTC"
_INSTANTS = "its stored times are UTC instants, which were read as local"
_YEAR_1 = -62_135_596_800 * limits.MICROS_PER_SECOND

Rows = tuple[Times, Floats]  # that arrive after a history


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
    undeclared: tuple[Undeclared, ...] = ()

    @property
    def calendar(self) -> Calendar:
        return Calendar.parse(self.step, self.spacing)

    def refuse_undeclared(self, new: Times) -> None:
        """Refuse to draw these times if one holds a mark that may stand for a value."""
        for mark in self.undeclared if len(new) else ():
            marked = in_phase(mark.keys, self.step, int(new[0]))[0]
            refuse_undeclared((replace(mark, keys=marked[np.isin(marked, new)]),))

    def summary(self) -> dict[str, str]:
        """Headed lines in which the owner of a file can see a misreading. They hold true values."""
        calendar = self.calendar
        step = str(calendar)
        slack = self.step // 8  # for a logger's clock, or daylight saving
        late = self.times[1:] - calendar.shift(self.times[:-1], 1)
        longer, shorter = np.count_nonzero(late > slack), np.count_nonzero(late < -slack)
        if longer:
            step += (
                f"; longer gaps: {longer:,}, up to {spell_length(int(np.diff(self.times).max()))}"
            )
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
    ahead: int | Gate = 0,
    growing: bool = False,
    step: int = 0,
    spacing: str = "",
) -> Series:
    """Read the named columns against time.

    `text` and `categories` say which hold text, as for `CellReader.matrix`.
    With `issued`, each time takes the newest row that was issued `ahead` steps before it, or by
    that gate.
    With `growing`, a last line that has no line end is still being written, and is left out.
    A `step` that is already known, with its `spacing`, lets a file of one row be read.
    """
    # Imported here, so that a process that only handles a Series never loads Arrow.
    from peer.data.formats import open_table
    from peer.data.long import refuse_several_series
    from peer.data.table import without_footer
    from peer.data.timeline import find_calendar, read_latest_instants, read_timeline
    from peer.data.values import CellReader, chosen_columns

    calendar = Calendar.parse(step, spacing) if step else None
    parts = source.time if isinstance(source.time, list) else [source.time]
    issue = [] if issued is None else [issued]
    with reading(source), progress.bar(f"Reading {source.data.name}"):
        if not parts or not columns:
            raise InputError("nothing to read; name the `time` and at least one other column")
        table = open_table(source, [*parts, *issue, *columns], growing=growing)
        if parts == ["time"] and "time" not in map(fold, table.names) and len(table.index) == 1:
            parts = [table.index[0] + 1]  # a frame keeps its times in its index
        timing = find_columns(table.names, parts, "time")
        chosen = chosen_columns(table, columns)
        used = [*timing, *chosen, *find_columns(table.names, issue, "issued")]
        cells = without_footer(table.read(used, most=limits.MAX_SERIES_ROWS))
        valued, reader = cells[len(timing) :][: len(chosen)], CellReader(source, table)
        values, categories = reader.matrix(dict(zip(chosen, valued, strict=True)), text, categories)
        if categories and source.repeats == "mean":
            raise InputError('categories have no mean; set `repeats` to "first" or "last"')
        issues = read_latest_instants(cells[-1], source) if issue else None
        blank = np.asarray(np.isnan(values).all(axis=1))
        line = read_timeline(cells[: len(timing)], source, step=step, blank=blank, groups=issues)
        if not growing:  # a series that is being followed is not stopped on a suspicion
            for column, written in zip(values.T, valued, strict=True):
                if written.name not in categories:
                    reader.refuse_suspects(column, written, high=True)
            if not issue:
                refuse_several_series(
                    table, source, used, line.cells, line.times, values[line.rows]
                )
        times, values, clock = line.times, values[line.rows], line.cells
        notes = reader.notes() | {"Times": line.note}
        if issues is not None:
            calendar = calendar or find_calendar(np.unique(times), line.clock)
            rows = _newest(times, issues[line.rows], blank[line.rows], calendar, ahead, growing)
            notes["Forecasts"] = (
                f"for each time, the newest by {quote(cells[-1].name)} that came "
                f"{_how_early(ahead)}; "
                f"{len(np.unique(times)) - len(np.unique(times[rows])):,} times have none"
            )
            times, values, clock = times[rows], values[rows], clock.take(rows)
        times, values = _in_order(times, values, clock, source)
        calendar = calendar or find_calendar(times, line.clock)
    if merged := len(clock.lines) - len(times):
        kept = source.repeats if source.repeats not in (None, "update") else "latest of each cell"
        notes["Repeated times"] = f"{merged:,}; kept the {kept}"
    is_revised = {*timing} & {*table.revised} and source.timezone not in ("UTC", "Z")
    return Series(
        times,
        values,
        tuple(column.name for column in valued),
        calendar.step,
        notes,
        categories,
        calendar.spelt(),
        revision=_INTERVALS if line.intervals else _INSTANTS if is_revised else "",
        local=line.local,
        undeclared=tuple(
            replace(mark, keys=line.times[np.isin(line.cells.lines, mark.keys)])
            for mark in reader.undeclared
        ),
    )


def _how_early(ahead: int | Gate) -> str:
    if isinstance(ahead, Gate):
        return f"by {ahead} on the day before its time"
    return f"{ahead:,} steps before its time"


def _newest(
    times: Times,
    issues: Times,
    blank: NDArray[np.bool_],
    calendar: Calendar,
    ahead: int | Gate,
    growing: bool,
) -> NDArray[np.intp]:
    """The rows of each time's newest issue among those that came early enough."""
    if isinstance(ahead, Gate):
        due = ahead.before(calendar.instants(times))
    else:
        due = calendar.instants(calendar.shift(times, -ahead))
    in_time = (issues <= due) & ~blank
    if not in_time.any():
        remedy = "set a later `gate`" if isinstance(ahead, Gate) else "lower `ahead`"
        raise InputError(
            f"no forecast was issued {_how_early(ahead)}; {remedy}, or check `issued` and `time`"
        )
    if growing and len(gaps := np.diff(np.unique(issues))):
        # A time waits for the next issue, if that would still be early enough.
        settled = in_time & (due < issues.max() + gaps.min())
        in_time = settled if settled.any() else in_time
    rows = np.flatnonzero(in_time)
    distinct, which = np.unique(times[rows], return_inverse=True)
    newest = np.full(len(distinct), issues.min())
    np.maximum.at(newest, which, issues[rows])
    return np.compress(issues[rows] == newest[which], rows)


def _in_order(
    times: Times, values: Floats, clock: "ColumnCells", source: Source
) -> tuple[Times, Floats]:
    if (times[1:] > times[:-1]).all():
        return times, values
    order = np.argsort(times, kind="stable")
    times, values = times[order], values[order]
    is_new = np.r_[True, np.diff(times) > 0]
    starts, known = np.flatnonzero(is_new), ~np.isnan(values)
    if source.repeats is None:
        # A row that only fills the gaps of the one before leaves nothing to choose.
        keeps = ((values[1:] == values[:-1]) | ~known[:-1] | ~known[1:]).all(axis=1)
        completes = np.r_[False, keeps & (known[1:] & ~known[:-1]).any(axis=1)]
        earlier = np.fmin.reduceat(values, starts) < np.fmax.reduceat(values, starts)
        differs = np.asarray(earlier.any(axis=1))[np.cumsum(is_new) - 1]
        if (doubtful := ~is_new & (differs | ~completes)).any():
            at = doubtful.argmax()
            raise clock.error(
                order[at],
                f'repeats the time of {clock.where(order[at - 1])}; set `repeats` to "first", '
                '"last", "mean" or "update", or `timezone` if the clocks went back',
            )
    if source.repeats == "mean":
        counts = np.add.reduceat(known, starts, dtype=np.int64)
        sums = np.add.reduceat(np.where(known, values, 0), starts)
        return times[starts], sums / np.where(counts, counts, np.nan)
    if source.repeats in (None, "update"):
        places = np.where(known | is_new[:, None], np.arange(len(times))[:, None], 0)
        return times[starts], np.take_along_axis(values, np.maximum.reduceat(places, starts), 0)
    kept = np.r_[starts[1:], len(times)] - 1 if source.repeats == "last" else starts
    return times[kept], values[kept]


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


def check_rows(rows: Rows, newest: int, step: int, ahead: int = 0) -> None:
    """Refuse, before any is used, sorted rows that would spoil a series for good."""
    times, values = rows
    if (np.abs(values) > limits.MAX_LIVE_VALUE).any():
        raise InputError(f"a value is past ±{limits.MAX_LIVE_VALUE:g}; leave that cell empty")
    now, leap = clock.now() + ahead * step, limits.MAX_LEAP_SECONDS * limits.MICROS_PER_SECOND
    for time in times.tolist():
        if not _YEAR_1 <= time <= max(now, newest + step) + leap:
            raise InputError(
                f"a row's time is far past both the clock and the newest row, {clock.iso(newest)}, "
                "or before the year 1; correct it"
            )
        newest = max(newest, time)
