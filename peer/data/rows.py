"""Rows in an embedding space, with their labels, streamed from an array file or a table."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from peer.base import limits, progress
from peer.base.errors import InputError
from peer.data import arrays, arrow, spelling
from peer.data.files import reading
from peer.data.formats import open_table
from peer.data.layout import find_column, find_columns, fold, listed, quote
from peer.data.source import Column, Source
from peer.data.table import ColumnCells, Table, closing_note, closing_rows, ends_in_sum
from peer.data.values import CellReader

Batch = tuple[NDArray[np.float32], NDArray[Any] | None]
Version = tuple[int, int]
BATCH_ROWS = 4_096
_ID_NAME = re.compile(
    r"|(.* )?(id|uuid)|index|idx|no\.?|row|row ?(id|name|number)s?|person|unnamed: \d+"
    r"|index level \d+"
)
LABEL_NAMES = ("label", "labels", "class", "category", "target", "split", "fold")
_LEAST_ROWS_FOR_AN_ID = 8


class Coded(NamedTuple):
    """A column as the values that it takes, and which of them each row has."""

    values: list[Any]
    which: NDArray[np.integer[Any]]


@dataclass(frozen=True)
class Contents:
    """What a format's reader found, before the checks that all formats share.

    A table's can be pickled, so that a shard may be read on another machine.
    """

    rows: int
    dimension: int
    vectors: Callable[[int], Iterator[NDArray[Any]]]  # in batches of about this many rows
    where: Callable[[int], str]  # a row's place in the file
    notes: dict[str, str]
    space: str | None = None
    labels: Coded | None = None
    targets: NDArray[np.float64] | None = None
    persons: Coded | None = None
    columns: tuple[str, ...] = ()  # the features' folded names, if each is a column
    mixed: bool = False  # whether the vectors encode a mixed table
    lines: NDArray[np.int64] | None = None  # of a table's rows


@dataclass(frozen=True)
class Part:
    rows: slice
    vectors: Callable[[], Iterable[NDArray[np.float32]]]  # checked, in batches


class RowFile:
    """Labels are held in memory. Vectors are read, and checked, on each pass."""

    def __init__(self, source: Source, contents: Contents, version: Version | None = None) -> None:
        """If the vectors are still on disk, the file must stay at the `version` that was opened."""
        self._source, self._contents, self._version = source, contents, version
        self.rows, self.dimension = contents.rows, contents.dimension
        self.columns, self.lines = contents.columns, contents.lines
        if not self.rows:
            raise InputError("it has no rows; check that it is the right file")
        if not 1 <= self.dimension <= limits.MAX_DIMENSION:
            raise InputError(
                f"its rows have {self.dimension:,} features; "
                f"embed them in 1 to {limits.MAX_DIMENSION:,}"
            )
        if contents.space and source.space and contents.space != source.space:
            raise InputError(
                f"its space is {contents.space!r}, not {source.space!r}; remove the `space` setting"
            )
        self.space = contents.space or source.space or None
        self.classes: tuple[str, ...] | None = None
        self.has_target = contents.targets is not None
        self.y: NDArray[Any] | None = contents.targets
        if contents.targets is not None and not (known := np.isfinite(contents.targets)).all():
            row = contents.where(int(known.argmin()))
            raise InputError(f"{row} has no finite target; give it one or remove it")
        if contents.labels is not None:
            self.classes, self.y = number_labels(contents.labels, "label", contents.where, source)
            if len(self.classes) > limits.MAX_CLASSES:
                raise InputError(
                    f"it has {len(self.classes):,} classes, over the limit of "
                    f"{limits.MAX_CLASSES:,}; if they are quantities, name them in `target`"
                )
            check_classes(self.classes, self.y, contents.where)
        # For each row, a number from 0 that stands for whose it is.
        self.persons: NDArray[np.int64] | None = None
        self.person_ids: tuple[str, ...] = ()
        if contents.persons is not None:
            self.person_ids, self.persons = number_labels(
                contents.persons, "person", contents.where, source
            )

    def batches(self, size: int = BATCH_ROWS) -> Iterator[Batch]:
        """Yield at most `size` rows at a time, with indices into `classes`, targets or None."""
        start = 0
        for part in self.parts(size):
            for batch in part.vectors():
                stop = start + len(batch)
                yield batch, None if self.y is None else self.y[start:stop].copy()
                start = stop

    def parts(self, size: int) -> Iterator[Part]:
        """Runs of rows that can be worked on side by side, in batches of at most `size`."""
        with reading(self._source):
            self._check_version()
            start = 0
            for read in self._contents.vectors(size):
                self._check_version()
                with np.errstate(over="ignore"):
                    vectors = np.require(read, np.float32, ["C", "W"])
                self._check(vectors, start)
                batches = np.split(vectors, range(size, len(vectors), size))
                yield Part(slice(start, start + len(vectors)), batches.copy)
                start += len(vectors)
            if start != self.rows:
                self._check_version()

    def load(self) -> Batch:
        vectors = np.concatenate([batch for batch, _ in self.batches()])
        return vectors, None if self.y is None else self.y.copy()

    def summary(self) -> dict[str, str]:
        """Headed lines in which the owner of a file can see a misreading. They hold true values."""
        lines = {**self._contents.notes}
        if self._contents.mixed:
            lines["Read as"] = "a mixed table, whose columns meet other peers' by name"
            lines["Rows"] = f"{self.rows:,}, with the features {listed(self.columns)}"
        else:
            first = next(self.batches(1))[0][0]
            lines |= {
                "Read as": "embeddings, whose features meet other peers' by position",
                "Rows": f"{self.rows:,}, of {self.dimension:,} features each",
                "First row": ", ".join(f"{v:.6g}" for v in first[:4]) + ", …" * (len(first) > 4),
                "Space": repr(self.space) if self.space else "not named",
            }
        if self.y is None:
            lines["Labels"] = "none"
        elif self.classes:
            counts = np.bincount(self.y)
            lines["Classes"] = f"{len(self.classes):,}: {listed(self.classes)}"
            lines["Rows a class"] = f"{counts.min():,} to {counts.max():,}"
        else:
            lines["Target"] = f"a number, from {self.y.min():.6g} to {self.y.max():.6g}"
        if self.persons is not None:
            lines["Persons"] = f"{self.persons.max() + 1:,}"
        return lines

    def _check_version(self) -> None:
        if self._version and version_of(self._source) != self._version:
            raise InputError("it changed while it was being read; try again when it is complete")

    def _check(self, vectors: NDArray[np.float32], start: int) -> None:
        # One cheap pass finds the suspects: a sum of squares can also overflow or underflow.
        with np.errstate(all="ignore"):
            squares = np.vecdot(vectors, vectors)
        for at in np.flatnonzero(~np.isfinite(squares) | (squares == 0)).tolist():
            row, finite = self._contents.where(start + at), np.isfinite(vectors[at])
            if not finite.all():
                raise InputError(
                    f"{row}: feature {finite.argmin() + 1} is empty or not a finite 32-bit "
                    "number; correct or remove the row"
                )
            if not vectors[at].any():
                raise InputError(f"{row} is all zeros, so it has no direction; remove it")


def open_rows(
    source: Source, target: Column | None = None, *, person: Column | None = None
) -> RowFile:
    """Open a file of rows. `target` names a numeric label, and `person` whose each row is."""
    with reading(source):
        version = version_of(source)
        read = _from_arrays if source.data.suffix.lower() in arrays.SUFFIXES else from_table
        return RowFile(source, read(source, target, person), version)


def number_labels(
    column: Coded | NDArray[Any], noun: str, where: Callable[[int], str], source: Source | None
) -> tuple[tuple[str, ...], NDArray[np.int64]]:
    """The distinct names, whole numbers first and in order, and each row's index among them."""
    values, which = column if isinstance(column, Coded) else _coded(column)
    spelt = spelling.classes([spelling.spell(value) for value in values], source)
    empty = np.array([not name for name in spelt])[which]
    if empty.any():
        raise InputError(f"{where(int(empty.argmax()))} has no {noun}; give it one or remove it")
    names = sorted(set(spelt), key=spelling.rank)
    index = {name: at for at, name in enumerate(names)}
    return tuple(names), np.array([index[name] for name in spelt], np.int64)[which]


def check_classes(
    classes: Sequence[str], codes: NDArray[np.int64], where: Callable[[int], str]
) -> None:
    """Refuse names that are a slip of the hand: each would silently become a class of its own."""
    seen: dict[str, str] = {}
    for code in np.argsort(-np.bincount(codes), kind="stable"):
        name = classes[code]
        # Short names, such as a and A, may well differ only in case.
        usual = seen.setdefault(name.casefold().rstrip(".") if len(name) > 2 else name, name)
        if usual != name:
            problem = f"is spelt {quote(usual)} in other rows; spell it one way"
        elif spelling.CONTROL.search(name):
            problem = "holds a line break or control character; correct it"
        else:
            continue
        raise InputError(f"{where(int((codes == code).argmax()))}: label {quote(name)} {problem}")


def _coded(column: NDArray[Any]) -> Coded:
    values, which = np.unique(column, return_inverse=True)
    return Coded(values.tolist(), which)


def _check_roles(source: Source, target: Column | None) -> None:
    if source.label is not None and target is not None:
        raise InputError("both `label` and `target` are set; keep the one to predict")


def version_of(source: Source) -> Version:
    status = source.data.stat()
    return status.st_size, status.st_mtime_ns


def _from_arrays(source: Source, target: Column | None, person: Column | None) -> Contents:
    _check_roles(source, target)
    if source.where:
        raise InputError("`where` is for a table; remove it")
    file = arrays.ArrayFile(source.data)
    matrix = file.names[0] if len(file.names) == 1 else file.require("X")
    rows, dimension = file.matrix_shape(matrix)

    def per_row(name: Column) -> NDArray[Any]:
        values = file.load(file.require(str(name)))
        if values.shape not in ((rows,), (rows, 1)) or values.dtype.kind not in "fiubUS":
            raise InputError(
                f"{name} has shape {values.shape} and type {values.dtype}; "
                f"save one number or text for each of the {rows:,} rows"
            )
        return values.ravel()

    named = source.label if target is None else target
    labels, targets = None, None
    if named or file.find("y"):
        y = per_row(named or "y")
        if source.label is not None or (target is None and y.dtype.kind != "f"):
            labels = _coded(y)
        elif y.dtype.kind in "US":
            raise InputError(f"{quote(named)} holds text; name it in `label`, not in `target`")
        else:
            targets = y.astype(np.float64)
    space = file.load("space").ravel().astype(str) if "space" in file.names else ()
    return Contents(
        rows,
        dimension,
        vectors=partial(file.batches, matrix),
        where=lambda at: f"row {at + 1} (index {at})",
        notes={"File": f"{source.data} (arrays {listed(file.names)})"},
        space=" ".join(space),
        labels=labels,
        targets=targets,
        persons=None if person is None else _coded(per_row(person)),
    )


def from_table(source: Source, target: Column | None, person: Column | None) -> Contents:
    table, taken = open_with_roles(source, target, person)
    reader = CellReader(source, table, dates=False)
    features = embedding_columns(source, table, taken)
    dimension = len(features)
    if dimension == 1:  # perhaps of lists
        dimension = _vectors(table.sample(features), reader).shape[1]
    roles = [*taken.values()]
    with progress.bar(f"Reading {source.data.name}"):
        read = dict(zip(roles, table.read(roles, also=features), strict=True)) if roles else {}
        lines = read[roles[0]].lines if roles else table.lines(features)
        # A total is named beside its features, and lists have none.
        closing = 0
        if dimension == len(features) and (table.index or 0 not in features):
            closing = closing_rows(
                table, read or {features[0]: table.beside(features[:1], lines)[0]}
            )
    found = labelled(table, reader, features, taken, read, lines[: len(lines) - closing])
    if found.targets is not None and ends_in_sum(found.targets):
        found = labelled(table, reader, features, taken, read, lines[: found.rows - 1])
    return replace(
        found,
        dimension=dimension,
        vectors=partial(_table_vectors, table, reader, features, roles, dimension, found.rows),
        notes=found.notes | {"Features": listed([table.name(at) for at in features])},
        space=None if source.space else _space_of([table.names[at] for at in features]),
        columns=found.columns if dimension == len(features) else (),
    )


def _table_vectors(
    table: Table,
    reader: CellReader,
    features: list[int],
    also: list[int],
    width: int,
    rows: int,
    _size: int,
) -> Iterator[NDArray[Any]]:
    """Of the first `rows`, which leave out any totals."""
    for chunk in table.chunks(features, also):
        if rows > 0:
            yield _vectors([cells[:rows] for cells in chunk], reader, width)
        rows -= len(chunk[0])


def open_with_roles(
    source: Source, target: Column | None, person: Column | None
) -> tuple[Table, dict[str, int]]:
    """The table, and the column of each role that is filled."""
    _check_roles(source, target)
    given = {"label": source.label, "target": target, "person": person}
    named = {role: column for role, column in given.items() if column is not None}
    table = open_table(source, [*named.values(), *source.vector, *source.ignore])
    return table, {role: find_column(table.names, column, role) for role, column in named.items()}


def possible_features(table: Table, source: Source, taken: dict[str, int]) -> list[int]:
    unused = {*taken.values(), *table.index, *find_columns(table.names, source.ignore, "ignore")}
    unused.update([] if source.id is None else [find_column(table.names, source.id, "id")])
    return [at for at, name in enumerate(table.names) if at not in unused and not is_id(name)]


def labelled(
    table: Table,
    reader: CellReader,
    features: list[int],
    taken: dict[str, int],
    read: dict[int, ColumnCells],
    lines: NDArray[np.int64],
) -> Contents:
    """All but the vectors, from the cells of the `taken` columns. Rows after `lines` are totals."""
    cells = {role: read[at][: len(lines)] for role, at in taken.items()}
    targets = reader.quantities([cells["target"]])[:, 0] if "target" in cells else None
    notes, used = reader.notes(), {*features, *taken.values()}
    if unused := [table.name(at) for at in range(len(table.names)) if at not in used]:
        notes["Left out"] = listed(unused)
    notes |= closing_note(max(map(len, read.values()), default=len(lines)) - len(lines))
    return Contents(
        len(lines),
        0,
        lambda _size: iter(()),
        partial(_where, table.unit, lines),
        notes,
        labels=Coded(*cells["label"].distinct()) if "label" in cells else None,
        targets=targets,
        persons=Coded(*cells["person"].distinct()) if "person" in cells else None,
        columns=tuple(fold(table.name(at)) for at in features),
        lines=lines,
    )


def _where(unit: str, lines: NDArray[np.int64], at: int) -> str:
    return f"{unit} {lines[at]}"


def _space_of(names: list[str]) -> str | None:
    """Name a space after features that have names, as peers match features by position alone."""
    if len(names) == 1 or all(re.fullmatch(r"\D*\d+|", name) for name in names):
        return None
    folded = [fold(name) for name in names]
    digest = hashlib.sha256("\n".join(folded).encode()).hexdigest()[:12]
    return f"columns {', '.join(folded):.120} ({digest})"


def embedding_columns(source: Source, table: Table, taken: dict[str, int]) -> list[int]:
    """The features, in order."""
    if source.vector:
        return [find_column(table.names, column, "vector") for column in source.vector]
    left = possible_features(table, source, taken)
    sample = dict(zip(left, table.sample(left), strict=True)) if left else {}
    lists = [at for at, cells in sample.items() if is_list(cells)]
    if len(lists) > 1:
        names = listed([table.name(at) for at in lists])
        raise InputError(f"several columns hold lists; set `vector` to one of {names}")
    if lists:
        return lists
    for at, cells in sample.items():
        name, textual = fold(cells.name), is_text(cells, source)
        if textual and taken.keys() & {"label", "target"}:
            left.remove(at)
        elif textual or name in LABEL_NAMES or (name == "y" and "x" not in map(fold, table.names)):
            raise not_a_feature(table, at, "holds labels or text")
    if not left:
        raise InputError("it has no feature columns; name them in `vector`")
    _refuse_ids(table, left, CellReader(source, table).quantities([sample[at] for at in left]))
    # Numbered columns mean the same in any order: a tool may have sorted them as f1, f10, f2.
    numbered = {at: re.fullmatch(r"(\D*)(\d+)", table.names[at]) for at in left}
    ranks = {at: (match[1], int(match[2])) for at, match in numbered.items() if match}
    if len(ranks) == len(left) and len({stem for stem, _ in ranks.values()}) == 1:
        left.sort(key=ranks.__getitem__)
    return left


def _refuse_ids(table: Table, columns: list[int], values: NDArray[np.float64]) -> None:
    if len(values) >= _LEAST_ROWS_FOR_AN_ID:
        whole = (values == np.round(values)).all(axis=0)
        ordered = np.diff(np.sort(values, axis=0), axis=0)
        # An id counts up, in any order, or is the rare whole-numbered column with no repeats.
        counts = (ordered == 1).all(axis=0) | (np.diff(values, axis=0) > 0).all(axis=0)
        ids = whole & (counts | ((ordered > 0).all(axis=0) & (whole.mean() < 0.5)))
        if ids.any():
            raise not_a_feature(table, columns[ids.argmax()], "looks like an id")


def not_a_feature(table: Table, at: int, why: str) -> InputError:
    return InputError(
        f"column {quote(table.name(at))} {why}; name it in `label`, `target` or `ignore`, "
        "or list the true features in `vector`"
    )


def is_id(name: str) -> bool:
    return _ID_NAME.fullmatch(fold(re.sub(r"(?<=[a-z])(Id|ID)$", " id", name))) is not None


def is_list(cells: ColumnCells) -> bool:
    kind = cells.values.type
    if not isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return False
    return bool(pa.types.is_floating(kind.value_type) or pa.types.is_integer(kind.value_type))


def is_text(cells: ColumnCells, source: Source) -> bool:
    """Whether a column beside an embedding's features holds something other than numbers."""
    if not cells.is_written:
        kind = cells.values.type
        return bool(pa.types.is_temporal(kind) or pa.types.is_nested(kind) or "binary" in str(kind))
    words = {*spelling.EMPTY_WORDS, "inf", *(word.lower() for word in source.missing)}
    first = ((cell or "").strip().lower() for cell in cells.values[:100].to_pylist())
    filled = [cell for cell in first if cell not in words]
    return bool(filled) and all(re.match(r"[./\\]*[^\W\d]", cell) for cell in filled)


def _vectors(
    chunk: list[ColumnCells], reader: CellReader, width: int | None = None
) -> NDArray[Any]:
    cells = chunk[0]
    if len(chunk) > 1 or not is_list(cells):
        return reader.quantities(chunk)
    lengths = arrow.to_numpy(pc.list_value_length(cells.values))
    width = width or int(lengths[0])
    cells.refuse(lengths != width, f"does not have {width} features like the first row; correct it")
    flat = cells.values.flatten()
    return arrow.to_numpy(flat.cast(pa.float32(), safe=False), np.nan).reshape(len(lengths), width)
