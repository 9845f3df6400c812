"""A table of numbers, categories and gaps, read as it is."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from peer.base import progress
from peer.base.errors import InputError
from peer.base.types import Floats
from peer.data import arrays, arrow
from peer.data.decimals import NumberReader
from peer.data.files import reading
from peer.data.formats import open_table, plain
from peer.data.frames import as_arrow
from peer.data.layout import EMPTY_WORDS, find_column, find_columns, fold, listed, quote
from peer.data.marks import refuse_sentinels
from peer.data.rows import (
    LABEL_NAMES,
    Contents,
    RowFile,
    check_roles,
    coded_cells,
    is_id,
    is_list,
    is_text,
    not_a_feature,
)
from peer.data.source import Column, Source
from peer.data.spelling import spell
from peer.data.table import Cells, Chunk, Table
from peer.privacy.schema import EMPTY, MOST_CHARS, MOST_FIELDS, Field, Schema, Values

_NUMBER = (
    r"^\s*[-+−]?((\d{1,3}([ ,.'\x{a0}\x{202f}]\d{3})+|\d+)([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?\s*$"
)
_SPELT = re.compile(r"-?[0-9]{1,18}(\.[0-9]+)?(e-[0-9]+|e\+[0-9]{1,2})?")
_UNITS = r"\p{Sc}|%\s*$"
_SURELY_EMBEDDED = 16  # so many numbered columns are a vector, whatever text stands beside them


@dataclass(frozen=True)
class Mixed:
    source: Source
    columns: dict[str, Values]  # the features, by their folded names
    outcome: dict[str, Values]  # the label or target, if there is one
    contents: Contents  # all but the vectors, which depend on a schema

    def encoded(self, schema: Schema | None = None) -> RowFile:
        """The rows as vectors. With no schema, only their labels and persons are of use."""
        schema = schema or Schema(tuple(map(Field, self.columns)))

        def vectors(size: int) -> Iterator[Floats]:
            for start in range(0, self.contents.rows, size):
                rows = slice(start, start + size)
                yield schema.encode({name: cells[rows] for name, cells in self.columns.items()})

        with reading(self.source):
            contents = replace(self.contents, dimension=schema.dimension, vectors=vectors)
            return RowFile(self.source, contents)


def open_mixed(
    source: Source, target: Column | None, person: Column | None = None, *, surely: bool = False
) -> Mixed | None:
    """Read a mixed table, or return None if the file holds embeddings and is not `surely` one."""
    if source.data.is_dir() or source.data.suffix.lower() in arrays.SUFFIXES:
        return None
    if not surely and (source.vector or source.space):
        return None
    with reading(source):
        check_roles(source, target)
        roles = {"label": source.label, "target": target, "person": person}
        named = {role: column for role, column in roles.items() if column is not None}
        table = open_table(source, [*named.values(), *source.ignore])
        taken = {role: find_column(table.names, column, role) for role, column in named.items()}
        unused = {
            *taken.values(),
            *table.index,
            *find_columns(table.names, source.ignore, "ignore"),
        }
        unused.update([] if source.id is None else [find_column(table.names, source.id, "id")])
        features = [at for at, n in enumerate(table.names) if at not in unused and not is_id(n)]
        if not features or (not surely and _holds_embeddings(table, features, source)):
            return None
        for at in features if source.label is None and target is None else ():
            if fold(table.names[at]) in LABEL_NAMES:
                raise not_a_feature(table, at, "seems to hold labels")
        # By name, since new rows may have their columns in other places.
        declared = [
            table.name(at) for at in find_columns(table.names, source.categorical, "categorical")
        ]
        return _read(source.model_copy(update={"categorical": declared}), table, features, taken)


def read_columns(source: Source, names: Sequence[str]) -> dict[str, Values]:
    """The named features of new rows. Other columns are left alone."""
    with reading(source):
        return _named(open_table(source, names), names, source)


def frame_columns(frame: Any, names: Sequence[str], source: Source) -> dict[str, Values]:
    """Likewise from a data frame, or a dict of columns."""
    if not is_frame(frame):
        raise InputError(f"this model reads the columns {listed(names)} by name; pass a data frame")
    return _named(_Frame(frame), names, source)


def frame_vectors(frame: Any, names: Sequence[str], source: Source) -> Floats:
    """The named columns of a data frame, in that order."""
    table = _Frame(frame)
    return NumberReader(source, table).read(table.read(_places(table, names)))


def is_frame(data: Any) -> bool:
    return isinstance(data, Mapping) or hasattr(data, "__arrow_c_stream__")


class _Frame(Table):
    description = "a data frame"

    def __init__(self, frame: Any) -> None:
        self._table = as_arrow(frame)
        self.names = tuple(self._table.schema.names)

    def _read(self, columns: list[int], also: Sequence[int]) -> Iterator[Chunk]:
        table = self._table
        cells = [plain(table[at].combine_chunks(), table.schema.field(at)) for at in columns]
        yield cells, np.arange(1, len(table) + 1)


def _places(table: Table, names: Sequence[str]) -> list[int]:
    given = [fold(table.name(at)) for at in range(len(table.names))]
    if absent := [name for name in names if given.count(name) != 1]:
        raise InputError(
            f"the model needs one column named each of {listed(absent)}, "
            f"but the columns are {listed(table.names)}"
        )
    return [given.index(name) for name in names]


def _named(table: Table, names: Sequence[str], source: Source) -> dict[str, Values]:
    read = table.read(_places(table, names), also=range(len(table.names)))
    return _features(names, read, source, NumberReader(source, table))


def category(value: object) -> str:
    """A category as peers match it, whatever its case and spacing."""
    text = " ".join(spell(value).casefold().split())
    return EMPTY if text in (*EMPTY_WORDS, "?") else text


def _holds_embeddings(table: Table, features: list[int], source: Source) -> bool:
    sample = table.sample(features)
    if any(map(is_list, sample)):
        return True
    numeric = [cells for cells in sample if not is_text(cells, source)]
    stems = {re.sub(r"\d+$", "#", cells.name) for cells in numeric}
    if len(stems) != 1 or not stems.pop().endswith("#"):
        return False
    return len(numeric) >= _SURELY_EMBEDDED or all(
        arrow.flags(pc.match_substring_regex(cells.as_text(), _NUMBER)).all() for cells in sample
    )


def _read(source: Source, table: Table, features: list[int], taken: dict[str, int]) -> Mixed:
    names = [fold(table.name(at)) for at in features]
    if len(names) > MOST_FIELDS:
        raise InputError(
            f"it has {len(names):,} feature columns, and a mixed table at most {MOST_FIELDS}; "
            "name some in `ignore`, or name their `space` if they are an embedding"
        )
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"two columns are named {quote(repeated[0])}; rename one")
    if max(map(len, names)) > MOST_CHARS:
        raise InputError(f"a column's name is over {MOST_CHARS} characters; shorten it")
    with progress.bar(f"Reading {source.data.name}"):
        read = table.read([*features, *taken.values()])
    cells, lines = dict(zip(taken, read[len(names) :], strict=True)), read[0].lines
    numbers = NumberReader(source, table)
    notes = {"File": f"{source.data} ({table.description})"}
    used = {*features, *taken.values()}
    if unused := [table.name(at) for at in range(len(table.names)) if at not in used]:
        notes["Left out"] = listed(unused)
    contents = Contents(
        len(lines),
        0,
        lambda _size: iter(()),
        lambda at: f"{table.unit} {lines[at]}",
        notes,
        labels=coded_cells(cells["label"]) if "label" in cells else None,
        targets=numbers.read([cells["target"]])[:, 0] if "target" in cells else None,
        persons=coded_cells(cells["person"]) if "person" in cells else None,
        columns=tuple(names),
        mixed=True,
    )
    columns = _features(names, read[: len(names)], source, numbers)
    for values, written in zip(columns.values(), read, strict=False):
        refuse_sentinels(values.numbers[values.which, None], [written], source, high=False)
    outcome = {
        fold(found.name)[:MOST_CHARS]: _values(found, source, numbers)
        for role, found in cells.items()
        if role != "person"
    }
    return Mixed(source, columns, outcome, contents)


def _features(
    names: Sequence[str], read: Sequence[Cells], source: Source, reader: NumberReader
) -> dict[str, Values]:
    declared = {fold(str(column)) for column in source.categorical}
    return {
        name: _values(cells, source, None if name in declared else reader)
        for name, cells in zip(names, read, strict=True)
    }


def _values(cells: Cells, source: Source, reader: NumberReader | None) -> Values:
    """With no reader, every cell is a category."""
    coded = coded_cells(cells)
    spelt = np.array(list(map(category, coded.values)), object)
    spelt[np.isin(spelt, np.array(list(map(category, source.missing)), object))] = EMPTY
    bare = pc.replace_substring_regex(arrow.texts(coded.values), _UNITS, "")
    numeric = np.flatnonzero(arrow.flags(pc.match_substring_regex(bare, _NUMBER)))
    if reader and len(numeric):
        # Every row is read, not each spelling once: the reader counts the cells that it doubts.
        rows = np.flatnonzero(np.isin(coded.which, numeric))
        texts = bare.take(arrow.numbers(coded.which[rows].astype(np.int64)))
        some = replace(cells, values=texts, lines=cells.lines[rows])
        first = np.unique(coded.which[rows], return_index=True)[1]
        # A stored number's text has a point, whatever mark the written ones have.
        written = pa.types.is_string(cells.values.type)
        some = some if written else replace(some, values=some.values.cast(pa.float64()))
        try:
            spelt[numeric] = list(map(category, reader.read([some])[first, 0].tolist()))
        except InputError as error:
            raise InputError(f"{error}; if it is text, name the column in `categorical`") from None
    distinct, merged = np.unique(spelt, return_inverse=True)
    # A number follows from its spelling alone, or one person's cell could change how others' read.
    numbers = np.array([float(t) if reader and _SPELT.fullmatch(t) else np.nan for t in distinct])
    return Values(distinct, numbers, merged[coded.which])
