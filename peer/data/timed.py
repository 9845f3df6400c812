"""From a table's rows to a series with one row for each time."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from peer.base import limits, memory, sorted_keys
from peer.base.calendar import Calendar
from peer.base.errors import InputError
from peer.base.types import Floats, Times
from peer.data.decimals import NumberReader
from peer.data.formats import open_table
from peer.data.layout import find_column, find_columns, fold, quote
from peer.data.long import refuse_several_series
from peer.data.marks import refuse_sentinels
from peer.data.series import Series
from peer.data.source import Column, Source
from peer.data.table import Cells, without_footer
from peer.data.timeline import find_calendar, read_latest_instants, read_timeline
from peer.data.values import Categories, choose, read_values


def read_timed(
    source: Source,
    columns: Sequence[Column],
    text: Sequence[Column],
    categories: Categories | None,
    issued: Column | None,
    ahead: int,
    growing: bool,
    calendar: Calendar | None,
) -> Series:
    parts = source.time if isinstance(source.time, list) else [source.time]
    if not parts or not columns:
        raise InputError("nothing to read; name the `time` and at least one other column")
    issue = [] if issued is None else [issued]
    table = open_table(source, [*parts, *issue, *columns], growing=growing)
    if parts == ["time"] and "time" not in map(fold, table.names) and len(table.index) == 1:
        parts = [table.index[0] + 1]  # a frame keeps its times in its index
    timing = find_columns(table.names, parts, "time")
    choice = choose(table, source, columns, text, categories)
    used = [*timing, *choice.columns, *(find_column(table.names, c, "issued") for c in issue)]
    cells = without_footer(table.read(used, most=limits.MAX_SERIES_ROWS))
    valued = cells[len(timing) :][: len(choice.columns)]

    numbers = NumberReader(source, table)
    values, categories = read_values(valued, choice, source, numbers)
    memory.give_back()
    issues = read_latest_instants(cells[-1], source) if issue else None
    step, blank = calendar.step if calendar else 0, np.asarray(np.isnan(values).all(axis=1))
    line = read_timeline(cells[: len(timing)], source, step=step, blank=blank, groups=issues)
    memory.give_back()
    if not growing:  # a series that is being followed is not stopped on a suspicion
        for at, column in enumerate(valued):
            if column.name not in categories:
                refuse_sentinels(values[:, at : at + 1], [column], source)
        if not issue:
            refuse_several_series(table, source, used, line.cells, line.times, values[line.rows])
    times, values = line.times, values[line.rows]

    notes = {"File": f"{source.data} ({table.description})", "Times": line.note}
    if numbers.mark == ",":
        notes["Numbers"] = "with a decimal comma"
    clock = line.cells
    if issues is not None:
        calendar = calendar or find_calendar(np.unique(times), line.clock)
        rows = _newest(times, issues[line.rows], blank[line.rows], calendar, ahead, growing)
        notes["Forecasts"] = (
            f"for each time, the newest by {quote(cells[-1].name)} that is {ahead:,} steps early; "
            f"{len(np.unique(times)) - len(np.unique(times[rows])):,} times have none"
        )
        times, values, clock = times[rows], values[rows], clock.take(rows)
    if categories and source.repeats == "mean":
        raise InputError('categories have no mean; set `repeats` to "first" or "last"')
    times, values = _in_order(times, values, clock, source)
    if merged := len(clock.lines) - len(times):
        kept = source.repeats if source.repeats not in (None, "update") else "latest of each cell"
        notes["Repeated times"] = f"{merged:,}; kept the {kept}"
    calendar = calendar or find_calendar(times, line.clock)
    revision = ""
    if line.intervals:
        revision = "its times are intervals, whose end was read as an offset from UTC"
    elif {*timing} & {*table.revised} and not re.fullmatch("UTC|Z", source.timezone):
        revision = "its stored times are UTC instants, which were read as local"
    names = tuple(column.name for column in valued)
    series = Series(times, np.ascontiguousarray(values), names, calendar.step, notes, categories)
    return replace(series, spacing=calendar.spelt(), revision=revision, local=line.local)


def _newest(
    times: Times,
    issues: Times,
    blank: NDArray[np.bool_],
    calendar: Calendar,
    ahead: int,
    growing: bool,
) -> NDArray[np.intp]:
    """The rows of each time's newest issue among those that came `ahead` steps before it."""
    due = calendar.instants(calendar.shift(times, -ahead))
    in_time = (issues <= due) & ~blank
    if not in_time.any():
        raise InputError(
            f"no forecast was issued {ahead:,} steps before its time; "
            "lower `ahead`, or check `issued` and `time`"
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


def _in_order(times: Times, values: Floats, clock: Cells, source: Source) -> tuple[Times, Floats]:
    if sorted_keys.rise(times):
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
