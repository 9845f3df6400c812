"""A table whose rows have an id, such as a customer's number."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from peer.base import limits, progress
from peer.base.errors import InputError
from peer.base.types import Floats
from peer.data import arrow, spelling
from peer.data.files import reading
from peer.data.formats import FrameTable, open_table
from peer.data.layout import find_column, listed, quote
from peer.data.marks import Undeclared
from peer.data.rows import check_classes
from peer.data.series import describe_columns
from peer.data.source import Column, Source
from peer.data.table import ColumnCells, Table, closing_note, ends_in_sum, without_footer
from peer.data.values import CellReader, chosen_columns

_PLAIN = r"^([1-9]\d*|[A-Za-z][\w@.-]*)$"
_LOST = "has lost digits by being saved as a number; export the ids as text"


@dataclass(frozen=True, eq=False)
class Keyed:
    """Rows in the file's order."""

    id_name: str
    ids: NDArray[np.object_]  # text as it was written, or stored numbers, to give back to the owner
    keys: list[str]  # the same however a spreadsheet has saved the id
    values: Floats  # a row for each id, a column for each name; NaN if missing
    names: tuple[str, ...]
    # By the name of each column of text. Its values are places in this list.
    categories: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    notes: Mapping[str, str] = field(default_factory=dict)  # how the file was read
    undeclared: tuple[Undeclared, ...] = ()
    lines: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))

    def summary(self) -> dict[str, str]:
        """Headed lines in which the owner of a file can see a misreading. They hold true values."""
        return {
            **self.notes,
            "Rows": f"{len(self.keys):,}",
            "Ids": f"column {quote(self.id_name)}, starting {listed(self.keys[:3])}",
            **describe_columns(self.names, self.values, self.categories),
        }


def read_keyed(
    source: Source,
    columns: Sequence[Column],
    *,
    text: Sequence[Column] = (),
    categories: Mapping[str, tuple[str, ...]] | None = None,
    shared_ids: bool = False,
) -> Keyed:
    """Read the named columns, if any, against `source.id`.

    `text` and `categories` are those of `CellReader.matrix`. The `label` always holds text.
    """
    with reading(source), progress.bar(f"Reading {source.data.name}"):
        if source.id is None:
            raise InputError("name the `id` column")
        table = open_table(source, [source.id, *columns])
        return keyed_table(table, source, columns, text, categories, shared_ids=shared_ids)


def keyed_table(
    table: Table,
    source: Source,
    columns: Sequence[Column],
    text: Sequence[Column],
    categories: Mapping[str, tuple[str, ...]] | None,
    *,
    shared_ids: bool,
) -> Keyed:
    key = find_column(table.names, source.id or "", "id")
    chosen, label = chosen_columns(table, columns), None
    if source.label is not None and source.label in columns and categories is None:
        label = find_column(table.names, source.label, "label")
    if key in chosen:
        raise InputError(f"column {quote(table.name(key))} is the `id`; name it only there")
    read = table.read([key, *chosen], most=limits.MAX_SERIES_ROWS)
    may_close = not isinstance(table, FrameTable)  # an estimator must answer for every row
    written, *cells = without_footer(read, timed=False) if may_close else read
    reader = CellReader(source, table)
    values, found = np.empty((len(written), 0)), categories or {}
    if cells:
        values, found = reader.matrix(
            dict(zip(chosen, cells, strict=True)), text, categories, label
        )
    if may_close and any(map(ends_in_sum, values.T)):
        written, cells, values = written[:-1], [each[:-1] for each in cells], values[:-1]
    ids, keys = _read_ids(written, source.spelling, shared_ids)
    for column, each in zip(values.T, cells, strict=True):
        if each.name not in found:
            reader.refuse_suspects(column, each, high=False)
    if label is not None:
        at = chosen.index(label)
        rows = np.flatnonzero(~np.isnan(values[:, at]))
        classes = values[rows, at].astype(np.int64)
        check_classes(found[cells[at].name], classes, cells[at].take(rows).where)
    names = tuple(column.name for column in cells)
    notes = reader.notes() | closing_note(len(read[0]) - len(written))
    return Keyed(
        written.name, ids, keys, values, names, found, notes, reader.undeclared, written.lines
    )


def _read_ids(
    cells: ColumnCells, release: int, may_repeat: bool
) -> tuple[NDArray[np.object_], list[str]]:
    """The ids as they were given, and as keys."""
    if pa.types.is_floating(cells.values.type):
        cells = _whole_numbers(cells)
    text = cells.as_text()
    written = text.to_pylist()
    keys = written.copy()
    for at in np.flatnonzero(~arrow.matches(text, _PLAIN)).tolist():
        if (key := spelling.id_key(written[at] or "", release)) is None:
            raise cells.error(at, _LOST)
        keys[at] = key
    spelt = arrow.texts(spelling.in_case(keys, "lower" if release > 2 else ""))
    empty = arrow.flags(pc.is_in(pc.utf8_lower(spelt), arrow.texts(spelling.EMPTY_WORDS)))
    if release > 2:  # Namibia's code
        empty &= ~arrow.flags(pc.equal(spelt, arrow.text("NA")))
    cells.refuse(empty, "is no id; give the row one or remove it")
    which = arrow.to_numpy(spelt.dictionary_encode().indices)
    if not may_repeat and (repeated := which != np.arange(len(which))).any():
        at = int(repeated.argmax())
        raise cells.error(
            at,
            f"repeats the id of {cells.where(which[at])}; keep one row for each id, "
            "or choose among them with `where`",
        )
    is_stored = pa.types.is_integer(cells.values.type)
    return np.array(cells.values.to_pylist() if is_stored else written, object), keys


def _whole_numbers(cells: ColumnCells) -> ColumnCells:
    exact = 2.0 ** (53 if pa.types.is_float64(cells.values.type) else 24)
    numbers = arrow.to_numpy(cells.values.cast(pa.float64()), np.nan)
    cells.refuse(np.abs(numbers) > exact, _LOST)
    cells.refuse(numbers != np.round(numbers), "is no id; give the row a whole number or text")
    return replace(cells, values=arrow.numbers(numbers.astype(np.int64)))
