"""A table with one row for each id, such as a customer's number."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from peer.base import limits, memory, progress
from peer.base.errors import InputError
from peer.base.types import Floats
from peer.data.files import reading
from peer.data.source import Column, Source
from peer.data.summaries import describe_columns
from peer.data.tables.layout import find_column, listed, quote


@dataclass(frozen=True, eq=False)
class Keyed:
    """Rows in the file's order."""

    id_name: str
    ids: NDArray[np.object_]  # text as it was written, or stored numbers, to give back to the owner
    keys: list[str]  # distinct, and the same however a spreadsheet has saved the id
    values: Floats  # a row for each id, a column for each name; NaN if missing
    names: tuple[str, ...]
    # By the name of each column of text. Its values are places in this list.
    categories: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    notes: Mapping[str, str] = field(default_factory=dict)  # how the file was read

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
) -> Keyed:
    """Read the named columns, if any, against `source.id`.

    `text` and `categories` are those of `read_series`. The `label` is always read as categories.
    """
    table = _read(source, columns, text, categories)
    memory.give_back()
    return table


def _read(
    source: Source,
    columns: Sequence[Column],
    text: Sequence[Column],
    categories: Mapping[str, tuple[str, ...]] | None,
) -> Keyed:
    from peer.data.rows import labels
    from peer.data.tables.decimals import NumberReader
    from peer.data.tables.formats import open_table
    from peer.data.tables.ids import read_ids
    from peer.data.tables.sentinels import refuse_sentinels
    from peer.data.tables.table import without_footer
    from peer.data.tables.values import choose, read_values

    with reading(source), progress.bar(f"Reading {source.data.name}"):
        if source.id is None:
            raise InputError("name the `id` column")
        table = open_table(source, [source.id, *columns])
        key = find_column(table.names, source.id, "id")
        choice = choose(table, source, columns, text, categories)
        if key in choice.columns:
            raise InputError(f"column {quote(table.name(key))} is the `id`; name it only there")
        read = table.read([key, *choice.columns], most=limits.MAX_SERIES_ROWS)
        written, *cells = without_footer(read, timed=False)
        ids, keys = read_ids(written)
        numbers = NumberReader(source, table)
        values, found = np.empty((len(keys), 0)), categories or {}
        if cells:
            values, found = read_values(cells, choice, source, numbers)
        plain = [at for at, column in enumerate(cells) if column.name not in found]
        # Tables of people are often capped at a true 99999.
        refuse_sentinels(values[:, plain], [cells[at] for at in plain], source, high=False)
        if source.label is not None and source.label in columns and categories is None:
            at = choice.columns.index(find_column(table.names, source.label))
            rows = np.flatnonzero(~np.isnan(values[:, at]))
            classes = values[rows, at].astype(np.int64)
            labels.check_classes(found[cells[at].name], classes, cells[at].take(rows).where)
        notes = {"File": f"{source.data} ({table.description})"}
        if numbers.mark == ",":
            notes["Numbers"] = "with a decimal comma"
        names = tuple(column.name for column in cells)
        return Keyed(written.name, ids, keys, np.ascontiguousarray(values), names, found, notes)
