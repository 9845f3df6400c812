"""A table of quantities, categories and gaps, as rows whose columns meet other peers' by name."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from peer.base import progress
from peer.base.errors import InputError
from peer.base.types import Floats, Places
from peer.data import arrays, arrow, rows, spelling
from peer.data.files import reading
from peer.data.formats import FrameTable, open_table
from peer.data.frames import as_arrow
from peer.data.layout import find_columns, fold, listed, quote
from peer.data.marks import Undeclared
from peer.data.rows import Contents, RowFile
from peer.data.source import Column, Source
from peer.data.table import ColumnCells, Table, closing_rows, ends_in_sum
from peer.data.values import CellReader
from peer.privacy.schema import EMPTY, MOST_CHARS, MOST_FIELDS, Field, Schema, Values

_NUMBER = (
    r"^\s*[-+−]?((\d{1,3}([ ,.'\x{a0}\x{202f}]\d{3})+|\d+)([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?\s*$"
)
_SPELT = re.compile(r"-?[0-9]{1,18}(\.[0-9]+)?(e-[0-9]+|e\+[0-9]{1,2})?")
_SURELY_EMBEDDED = 16  # so many numbered columns are a vector, whatever text stands beside them


@dataclass(frozen=True)
class Mixed:
    source: Source
    columns: dict[str, Values]  # the features, by their folded names
    outcome: str  # the folded name of the label or target, if there is one
    contents: Contents  # all but the vectors, which depend on a schema
    undeclared: tuple[Undeclared, ...]
    _cells: list[ColumnCells]  # of the features, and then of the outcome
    _reader: CellReader

    @property
    def titles(self) -> tuple[str, ...]:
        """The features' names as they are written."""
        return tuple(cells.name for cells in self._cells[: len(self.columns)])

    def encoded(self, schema: Schema | None = None) -> RowFile:
        """The rows as vectors. With no schema, only their labels and persons are of use."""
        schema = schema or Schema(tuple(map(Field, self.columns)))

        def vectors(size: int) -> Iterator[Floats]:
            for start in range(0, self.contents.rows, size):
                part = slice(start, start + size)
                yield schema.encode({name: cells[part] for name, cells in self.columns.items()})

        with reading(self.source):
            contents = replace(self.contents, dimension=schema.dimension, vectors=vectors)
            return RowFile(self.source, contents)

    def for_peers(self, name: str) -> Values:
        """A feature with its categories as they are written, less case and spacing.

        Release 2 tells true from 1, and "clerk." from "clerk", so it meets only these names.
        """
        values = self.columns[name]
        is_word = np.isnan(values.numbers) | np.isin(values.numbers, (0, 1))
        written, which = self._cells[[*self.columns].index(name)].distinct()
        ours = np.empty(len(written), np.intp)
        ours[which] = values.which
        names, numbers = values.texts[ours], values.numbers[ours]
        for at in np.flatnonzero(is_word[ours]).tolist():
            text = public_name(written[at])
            if spelling.category(text) == names[at] and not _SPELT.fullmatch(text):
                names[at], numbers[at] = text, np.nan
        distinct, first, merged = np.unique(names, return_index=True, return_inverse=True)
        return replace(values, texts=distinct, numbers=numbers[first], which=merged[which])

    def as_release_2(self) -> list[Values]:
        """The features and the outcome, as every release takes their fingerprints."""
        declared = {fold(str(column)) for column in self.source.categorical}
        return [
            _old_values(cells, self.source, None if fold(cells.name) in declared else self._reader)
            for cells in self._cells
        ]


class NewRows(dict[str, Values]):
    """Features by their folded names, and the line of each row."""

    def __init__(self, columns: Mapping[str, Values], lines: NDArray[np.int64]) -> None:
        super().__init__(columns)
        self.lines = lines


def public_name(value: object) -> str:
    """A category as a listing names it. A short code keeps its case until `published` sees all."""
    text = " ".join(spelling.spell(value).split())
    if not spelling.category(text):
        return EMPTY
    return text if spelling.category(text) == text else text.casefold()


def published(field: Field) -> Field:
    """With one name for each category, which is case-folded unless its case sets it apart."""
    names = {spelling.category(name): name for name in sorted(field.categories, reverse=True)}
    folded = Counter(name.casefold() for name in names.values())
    spelt = (name.casefold() if folded[name.casefold()] == 1 else name for name in names.values())
    return replace(field, categories=tuple(sorted(spelt)))


@lru_cache(maxsize=2**12)
def _likeness(name: str) -> str:
    """What a category has in common with any release's name for it."""
    folded = spelling.category(name).casefold()
    return EMPTY if folded == "na" or folded in spelling.DASHES else folded


def open_mixed(
    source: Source, target: Column | None, person: Column | None = None, *, surely: bool = False
) -> Mixed | None:
    """Read a mixed table, or return None if the file holds embeddings and is not `surely` one."""
    if source.data.is_dir() or source.data.suffix.lower() in arrays.SUFFIXES:
        return None
    if not surely and (source.vector or source.space):
        return None
    with reading(source):
        table, taken = rows.open_with_roles(source, target, person)
        features = rows.possible_features(table, source, taken)
        sample = table.sample(features) if features else []
        if not surely and _holds_embeddings(sample, source):
            return None
        pairs = zip(features, sample, strict=True)
        features = [at for at, cells in pairs if not pa.types.is_nested(cells.values.type)]
        if not features:
            return None
        for at in features if source.label is None and target is None else ():
            if fold(table.names[at]) in rows.LABEL_NAMES:
                raise rows.not_a_feature(table, at, "seems to hold labels")
        # By name, since new rows may have their columns in other places.
        declared = [
            table.name(at) for at in find_columns(table.names, source.categorical, "categorical")
        ]
        return _read(source.model_copy(update={"categorical": declared}), table, features, taken)


def read_columns(source: Source, names: Sequence[str], known: Collection[str] = ()) -> NewRows:
    """The named features of new rows, less closing totals, which no `known` category names."""
    with reading(source):
        table = open_table(source, names)
        places = _places(table, names)
        read = table.read(places, also=range(len(table.names)))
        count = len(read[0]) - closing_rows(table, dict(zip(places, read, strict=True)), known)
        read = [cells[:count] for cells in read]
        columns = _features(names, read, source, CellReader(source, table))
    if any(ends_in_sum(values.row_numbers) for values in columns.values()):
        return NewRows({name: values[:-1] for name, values in columns.items()}, read[0].lines[:-1])
    return NewRows(columns, read[0].lines)


def frame_columns(frame: Any, names: Sequence[str], source: Source) -> dict[str, Values]:
    """Those of every row of a data frame, or of a dict of columns."""
    if not is_frame(frame):
        raise InputError(f"this model reads the columns {listed(names)} by name; pass a data frame")
    table = FrameTable(as_arrow(frame))
    return _features(names, table.read(_places(table, names)), source, CellReader(source, table))


def frame_vectors(frame: Any, names: Sequence[str], source: Source) -> Floats:
    """The named columns of a data frame, in that order."""
    table = FrameTable(as_arrow(frame))
    return CellReader(source, table, dates=False).quantities(table.read(_places(table, names)))


def is_frame(data: Any) -> bool:
    is_sparse = hasattr(data, "todense")  # one of SciPy's sparse arrays is a dict
    return (isinstance(data, Mapping) and not is_sparse) or hasattr(data, "__arrow_c_stream__")


def _places(table: Table, names: Sequence[str]) -> list[int]:
    given = [fold(table.name(at)) for at in range(len(table.names))]
    if absent := [name for name in names if given.count(name) != 1]:
        raise InputError(
            f"the model needs one column named each of {listed(absent)}, "
            f"but the columns are {listed(table.names)}"
        )
    return [given.index(name) for name in names]


def _holds_embeddings(sample: list[ColumnCells], source: Source) -> bool:
    if any(map(rows.is_list, sample)):
        return True
    numeric = [cells for cells in sample if not rows.is_text(cells, source)]
    stems = {re.sub(r"\d+$", "#", cells.name) for cells in numeric}
    if len(stems) != 1 or not stems.pop().endswith("#"):
        return False
    return len(numeric) >= _SURELY_EMBEDDED or (
        len(numeric) == len(sample)
        and all(arrow.matches(c.as_text(), _NUMBER).all() for c in sample)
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
        used = [*features, *taken.values()]
        cells = dict(zip(used, table.read(used), strict=True))
        count = len(cells[used[0]]) - closing_rows(table, cells)
    reader, read = CellReader(source, table), [cells[at][:count] for at in features]
    columns = _features(names, read, source, reader)
    numbers = [values.numbers[values.which] for values in columns.values()]
    targets = [cells[at][:count] for role, at in taken.items() if role == "target"]
    if any(map(ends_in_sum, [*numbers, *(reader.quantities([each])[:, 0] for each in targets)])):
        count -= 1
        read = [written[:count] for written in read]
        columns = {name: values[:count] for name, values in columns.items()}
    for column, written in zip(numbers, read, strict=True):
        reader.refuse_suspects(column[:count], written, high=False)
    contents = replace(
        rows.labelled(table, reader, features, taken, cells, read[0].lines), mixed=True
    )
    outcome = [cells[at][:count] for role, at in taken.items() if role != "person"]
    name = fold(outcome[0].name)[:MOST_CHARS] if outcome else ""
    return Mixed(source, columns, name, contents, reader.undeclared, [*read, *outcome], reader)


def _features(
    names: Sequence[str], read: Sequence[ColumnCells], source: Source, reader: CellReader
) -> dict[str, Values]:
    if source.spelling == 2 and source.marks:
        raise InputError("a mixed table takes no `marks` with `spelling = 2`; write the values")
    declared, columns = {fold(str(column)) for column in source.categorical}, {}
    for name, cells in zip(names, read, strict=True):
        if source.spelling == 2:
            columns[name] = _old_values(cells, source, None if name in declared else reader)
        else:
            named = reader.categories(cells) if name in declared else reader.either(cells)
            columns[name] = replace(_values(*named, name in declared), likeness=_likeness)
    return columns


def _values(names: Sequence[str], which: Places, is_categorical: bool) -> Values:
    distinct, merged = np.unique(np.array(names, object), return_inverse=True)
    # A number follows from its spelling alone, or one person's cell could change how others' read.
    numbers = [float(t) if not is_categorical and _SPELT.fullmatch(t) else np.nan for t in distinct]
    return Values(distinct, np.array(numbers), merged[which])


def _old_values(cells: ColumnCells, source: Source, reader: CellReader | None) -> Values:
    """By the rules of release 2, whose models read rows so. With no reader, all are categories."""

    def category(value: object) -> str:
        text = " ".join(spelling.spell(value).casefold().split())
        return EMPTY if text in (*spelling.EMPTY_WORDS, "?") else text

    (written, which), empty = cells.distinct(), {*map(category, source.missing)}
    bare = pc.replace_substring_regex(arrow.texts(written), r"\p{Sc}|%\s*$", "")
    numeric = np.flatnonzero(arrow.matches(bare, _NUMBER))
    names = np.array(written, object)
    words = np.setdiff1d(np.arange(len(names)), numeric[: len(numeric) if reader else 0])
    names[words] = [EMPTY if name in empty else name for name in map(category, names[words])]
    if reader and len(numeric):
        places = np.flatnonzero(np.isin(which, numeric))
        digits = bare.take(arrow.numbers(which[places]))
        # A stored number's text has a point, whatever mark the written ones have.
        digits = digits if cells.is_written else digits.cast(pa.float64())
        numbers = reader.quantities([replace(cells.take(places), values=digits)])[:, 0]
        first = np.unique(which[places], return_index=True)[1]
        names[numeric] = spelling.numerals(numbers[first].tolist())
    return _values(names.tolist(), which, not reader)
