"""Long tables, which hold several series in one column: select one, or notice that none is."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from peer.base.errors import InputError
from peer.base.types import Floats, Times
from peer.base.zones import DAY
from peer.data import arrow
from peer.data.layout import find_column, find_columns, fold, listed, quote
from peer.data.source import Source
from peer.data.spelling import spell
from peer.data.table import Chunk, ColumnCells, Table

_KEY_NAME = re.compile(
    r"(.* )?(entity|sensor|station|meter|site|device|series|variable|parameter|metric|tag|turbine"
    r"|ticker|symbol|field|measurement|unique) ?(id|name|code|no|number)?"
)
_MOST_SUSPECTS = 8
_LEAST_ROWS_A_SERIES = 4


def conditions(source: Source) -> list[tuple[str, str]]:
    """Each column and value of `where`. A value that a flag split at its commas is rejoined."""
    pairs: list[tuple[str, str]] = []
    for text in [source.where] if isinstance(source.where, str) else source.where or []:
        column, equals, value = text.partition("=")
        if equals and column.strip():
            pairs.append((column.strip(), value.removeprefix("=")))
        elif pairs:
            pairs[-1] = pairs[-1][0], f"{pairs[-1][1]},{text}"
        else:
            raise InputError(f'`where` is {quote(text)}; write it as "column=value"')
    return pairs


class Selection(Table):
    """The rows of a table that meet `where`."""

    def __init__(self, table: Table, source: Source) -> None:
        self._table = table
        self._wanted = [(find_column(table.names, c, "where"), v) for c, v in conditions(source)]
        self.names, self.unit, self.index = table.names, table.unit, table.index
        self.delimiter, self.revised, self.stored = table.delimiter, table.revised, table.stored
        self._spelt = " and ".join(
            f"{quote(self.name(at))} is {quote(v)}" for at, v in self._wanted
        )
        self.description = f"{table.description}, where {self._spelt}"

    def _read(self, columns: list[int], also: Sequence[int]) -> Iterator[Chunk]:
        seen: dict[str, None] = {}
        is_found = False
        for chunk in self._table.chunks([*columns, *(at for at, _ in self._wanted)], also):
            kept = np.ones(len(chunk[0].lines), bool)
            for cells, (_, value) in zip(chunk[len(columns) :], self._wanted, strict=True):
                texts, which = cells.distinct()
                kept &= np.array([_plain(text) == _plain(value) for text in texts])[which]
                seen |= dict.fromkeys(texts[:100] if len(seen) < 100 else ())
            rows = np.flatnonzero(kept)
            is_found |= bool(len(rows))
            yield [cells.take(rows).values for cells in chunk[: len(columns)]], chunk[0].lines[rows]
        if not is_found:
            raise InputError(
                f"there is no row where {self._spelt}; set `where` to a value such as "
                f"{listed(list(seen)[:10])}"
            )


def _plain(value: str) -> str:
    return re.sub(r"\s*,\s*", ",", spell(value))


def refuse_several_series(
    table: Table,
    source: Source,
    used: Sequence[int],
    clock: ColumnCells,
    times: Times,
    values: Floats,
) -> None:
    """Refuse rows that an unread column parts into series over the same stretch of time."""
    gaps = np.diff(times)
    is_sorted = bool((gaps > 0).all() or (gaps < 0).all())
    is_regular = is_sorted and _is_regular(np.abs(gaps, out=gaps))
    left_out = {*used, *find_columns(table.names, source.ignore, "ignore")}
    unread = [at for at in range(len(table.names)) if at not in left_out]
    named = [at for at in unread if _KEY_NAME.fullmatch(fold(table.name(at)))]
    for cells in _suspects(table, named, [] if is_regular else unread, clock.lines):
        found = pc.utf8_trim_whitespace(cells.as_text()).dictionary_encode(null_encoding="encode")
        groups = arrow.to_numpy(found.indices)
        is_named = bool(_KEY_NAME.fullmatch(fold(cells.name)))
        if _parts_series(groups, times, values, is_named, source):
            names = [name or "" for name in found.dictionary[:5].to_pylist()]
            raise InputError(
                f"column {quote(cells.name)} parts the rows into {len(found.dictionary):,} series, "
                f"such as {listed(names)}; choose one by setting `where` to "
                f"{quote(f'{cells.name}={names[0]}', 120)}, or name the column in `ignore`"
            )


def _is_regular(gaps: Times) -> bool:
    some = np.sort(gaps[:: (len(gaps) // 10_000) | 1])
    usual = some[len(some) // 2] if len(some) else 0
    return not len(some) or bool(np.mean(np.abs(some - usual) <= usual / 20) > 0.75)


def _suspects(
    table: Table, named: list[int], others: list[int], lines: NDArray[np.int64]
) -> list[ColumnCells]:
    """The columns that could name a series. A fault in one is none of the reading's."""
    with suppress(InputError, UnicodeError):
        others = [at for at in others if at not in named][:64]
        sample = table.sample(others) if others else []
        repeating = [at for at, cells in zip(others, sample, strict=True) if _repeats(cells)]
        if suspects := [*named, *repeating][:_MOST_SUSPECTS]:
            read = table.beside(suspects, lines)
            return [cells for cells in read if not pa.types.is_nested(cells.values.type)]
    return []


def _repeats(cells: ColumnCells) -> bool:
    """Whether the cells are a few names or whole numbers, over and over."""
    if not (cells.is_written or pa.types.is_integer(cells.values.type)):
        return False
    distinct = cells.as_text().unique()
    has_fractions = pc.match_substring_regex(distinct, r"^\s*-?\d*[.,]\d+\s*$").true_count
    return not has_fractions and 2 * len(distinct) <= len(cells.values)


def _parts_series(
    groups: NDArray[np.int32], times: Times, values: Floats, is_named: bool, source: Source
) -> bool:
    count = int(groups.max()) + 1
    if count < 2 or len(groups) < (2 if is_named else _LEAST_ROWS_A_SERIES) * count:
        return False
    by_group, by_time = np.lexsort((times, groups)), np.argsort(times, kind="stable")
    within = np.diff(groups[by_group]) == 0
    across = np.diff(groups[by_time]) != 0
    if (repeated := np.count_nonzero(np.diff(times[by_time]) == 0)) and source.repeats:
        return False  # the owner has said what to do with them
    if 4 * repeated > len(times):
        return bool(10 * np.count_nonzero(within & (np.diff(times[by_group]) == 0)) < repeated)
    if across.sum() < 2 * count:  # one after another, as when a meter was replaced
        return False
    if is_named or np.count_nonzero(np.diff(groups)) == count - 1:
        return True
    # Each keeps a beat that the whole lacks. A weekday's name would too, but not within a day.
    beats, gaps = np.diff(times[by_group])[within], np.diff(times[by_time])
    is_staggered = across.mean() > 0.4 and _is_regular(beats) and not _is_regular(gaps)
    if is_staggered and np.median(beats) < DAY:
        return True
    # Otherwise the values must show it, by leaping from one series to the next and back.
    leaps = np.abs(np.diff(values[by_time], axis=0))[across]
    steps = np.abs(np.diff(values[by_group], axis=0))[within]
    return across.mean() > 0.4 and bool(
        (np.nansum(leaps, 0) / len(leaps) > 5 * np.nansum(steps, 0) / len(steps)).any()
    )
