"""A folder of Parquet shards, read as one file of rows. Any machine that sees it can read one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peer.base import progress
from peer.base.errors import InputError
from peer.base.text import counted
from peer.data.files import naming, reading
from peer.data.formats import PARQUET_SUFFIXES, ParquetTable
from peer.data.layout import listed, quote
from peer.data.rows import (
    Coded,
    Contents,
    Part,
    RowFile,
    Version,
    check_roles,
    check_version,
    embedding_columns,
    from_table,
    roles,
    version_of,
)
from peer.data.source import Column, Source

# Like the built-in `map`, wherever the work is done.
Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]


@dataclass(frozen=True)
class _Layout:
    """How the first shard was read. Columns go by name, since their order may differ."""

    source: Source
    columns: frozenset[str]
    target: Column | None
    person: Column | None


@dataclass(frozen=True)
class _Shard:
    source: Source
    contents: Contents


class RowFolder(RowFile):
    """The shards in the order of their paths. Each is checked as a file of its own would be."""

    def __init__(self, source: Source, shards: Sequence[_Shard], notes: dict[str, str]) -> None:
        self._shards = shards
        self._starts = np.cumsum([0, *(shard.contents.rows for shard in shards)]).tolist()
        parts = [shard.contents for shard in shards]
        targets = [part.targets for part in parts if part.targets is not None]
        whole = replace(
            parts[0],
            rows=self._starts[-1],
            where=self._where,
            notes=parts[0].notes | notes,
            labels=_joined([part.labels for part in parts]),
            targets=np.concatenate(targets) if targets else None,
            persons=_joined([part.persons for part in parts]),
        )
        super().__init__(source, whole)

    def parts(self, size: int) -> Iterator[Part]:
        for shard, start in zip(self._shards, self._starts, strict=False):
            rows = slice(start, start + shard.contents.rows)
            yield Part(rows, partial(shard.contents.vectors, size))

    def _where(self, at: int) -> str:
        place = int(np.searchsorted(self._starts, at, "right")) - 1
        shard = self._shards[place]
        name = shard.source.data.relative_to(self._source.data)
        return f"{name} {shard.contents.where(at - self._starts[place])}"


def open_shards(
    source: Source, target: Column | None = None, person: Column | None = None, run: Map = map
) -> RowFolder:
    """Open every Parquet file in or below a folder, but for those whose names mark them hidden."""
    if source.where:
        raise InputError("`where` is for one table, not for a folder of shards; remove it")
    paths, others = files_in(source.data)
    layout = _layout(source, paths, target, person)
    shards = []
    with progress.bar("Reading shards", len(paths)) as advance:
        for shard in run(partial(_open, layout), paths):
            shards += [shard] if shard else []
            advance(1)
    first = shards[0]
    for shard in shards:
        if shard.contents.dimension != first.contents.dimension:
            raise InputError(
                f"{shard.source.data}: its rows have {shard.contents.dimension:,} features, and "
                f"those of {first.source.data.name} have {first.contents.dimension:,}; "
                "embed all shards alike"
            )
    notes = {"File": f"{source.data} ({counted(len(paths), 'Parquet shard')})"}
    if others:
        notes["Not read"] = listed(others)
    with naming(source.data):
        return RowFolder(source, shards, notes)


def files_in(folder: Path) -> tuple[list[Path], list[str]]:
    """The shards, and the names of the other files."""
    paths, others = [], []
    with naming(folder):
        for path in sorted(_below(folder)):
            if path.suffix.lower() in PARQUET_SUFFIXES:
                paths.append(path)
            else:
                others.append(str(path.relative_to(folder)))
        if not paths:
            raise InputError("it holds no .parquet file; name a file, or a folder of shards")
    return paths, others


def _below(folder: Path) -> Iterator[Path]:
    # Unlike a glob, this fails on a folder that cannot be read.
    for path in folder.iterdir():
        if not path.name.startswith((".", "_")):
            yield from _below(path) if path.is_dir() else [path]


def _layout(
    source: Source, paths: Sequence[Path], target: Column | None, person: Column | None
) -> _Layout:
    for path in paths:
        with reading(first := source.model_copy(update={"data": path})):
            check_roles(source, target)
            table = ParquetTable(path)
            if table.rows:
                taken = roles(table, first, target, person)
                features = embedding_columns(first, table, taken)
                name = {role: table.names[at] for role, at in taken.items()}
                vector = [table.names[at] for at in features]
                update = {"vector": vector, "ignore": [], "label": name.get("label")}
                named = first.model_copy(update=update)
                return _Layout(
                    named, frozenset(table.names), name.get("target"), name.get("person")
                )
    raise InputError(f"{source.data}: its shards have no rows; check that it is the right folder")


def _open(layout: _Layout, path: Path) -> _Shard | None:
    """All of a shard but its vectors, in a form that can be pickled. None if it has no rows."""
    source = layout.source.model_copy(update={"data": path})
    with reading(source):
        version, table = version_of(source), ParquetTable(path)
        if not table.rows:
            return None
        for name in sorted(layout.columns ^ set(table.names)):
            raise InputError(
                f"it {'lacks' if name in layout.columns else 'has'} the column {quote(name)}, "
                f"unlike {layout.source.data.name}; give every shard the same columns"
            )
        contents = from_table(source, layout.target, layout.person)
    vectors = partial(_vectors, source.model_copy(update={"label": None}), version)
    return _Shard(source, replace(contents, vectors=vectors, where=_row))


def _row(at: int) -> str:
    return f"row {at + 1}"


def _vectors(source: Source, version: Version, size: int) -> Iterator[NDArray[np.float32]]:
    with reading(source):
        check_version(source, version)
        file = RowFile(source, from_table(source, None, None))
        check_version(source, version)
    for vectors, _ in file.batches(size):
        yield vectors


def _joined(columns: Sequence[Coded | None]) -> Coded | None:
    found = [column for column in columns if column is not None]
    if not found:
        return None
    starts = np.cumsum([0, *(len(column.values) for column in found)])
    return Coded(
        [value for column in found for value in column.values],
        np.concatenate([column.which + at for column, at in zip(found, starts, strict=False)]),
    )
