"""A folder of Parquet shards, read as one file of rows. Any machine that sees it can read one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from peer.base import progress
from peer.base.errors import InputError
from peer.base.text import counted
from peer.data import rows
from peer.data.files import naming, reading
from peer.data.formats import PARQUET_SUFFIXES, ParquetTable
from peer.data.layout import listed, quote
from peer.data.rows import Coded, Contents, Part, RowFile
from peer.data.source import Column, Source

# Like the built-in `map`, wherever the work is done.
Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]


class _Shard(NamedTuple):
    path: Path
    contents: Contents
    unlabelled: RowFile  # labels are numbered and checked over the whole folder


class RowFolder(RowFile):
    """The shards in the order of their paths. Each is checked as a file of its own would be."""

    def __init__(self, source: Source, shards: Sequence[_Shard], notes: dict[str, str]) -> None:
        parts = [shard.contents for shard in shards]
        self._shards, self._starts = shards, np.cumsum([0, *(p.rows for p in parts)]).tolist()
        targets = [part.targets for part in parts if part.targets is not None]
        whole = replace(
            parts[0],
            rows=self._starts[-1],
            where=self._where,
            notes=parts[0].notes | notes,
            labels=_joined([part.labels for part in parts if part.labels]),
            targets=np.concatenate(targets) if targets else None,
            persons=_joined([part.persons for part in parts if part.persons]),
        )
        super().__init__(source, whole)

    def parts(self, size: int) -> Iterator[Part]:
        for shard, start in zip(self._shards, self._starts, strict=False):
            file = shard.unlabelled
            yield Part(slice(start, start + file.rows), partial(_vectors, file, size))

    def _where(self, at: int) -> str:
        place = int(np.searchsorted(self._starts, at, "right")) - 1
        path, contents, _ = self._shards[place]
        return f"{path.relative_to(self._source.data)} {contents.where(at - self._starts[place])}"


def open_shards(
    source: Source, target: Column | None = None, person: Column | None = None, run: Map = map
) -> RowFolder:
    """Open every Parquet file in or below a folder, but for those whose names mark them hidden."""
    if source.where:
        raise InputError("`where` is for one table, not for a folder of shards; remove it")
    paths, others = files_in(source.data)
    shards = []
    with progress.bar("Reading shards", len(paths)) as advance:
        for shard in run(_opener(source, paths, target, person), paths):
            shards += [shard] if shard else []
            advance(1)
    first = shards[0]
    for path, contents, _ in shards:
        if contents.dimension != first.contents.dimension:
            raise InputError(
                f"{path}: its rows have {contents.dimension:,} features, and those of "
                f"{first.path.name} have {first.contents.dimension:,}; embed all shards alike"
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


def _opener(
    source: Source, paths: Sequence[Path], target: Column | None, person: Column | None
) -> Callable[[Path], _Shard | None]:
    """Reads a shard as the first is read. Columns go by name, since their order may differ."""
    for path in paths:
        with reading(first := source.model_copy(update={"data": path})):
            if ParquetTable(path).rows:
                table, taken = rows.open_with_roles(first, target, person)
                name = {role: table.names[at] for role, at in taken.items()}
                vector = [table.names[at] for at in rows.embedding_columns(first, table, taken)]
                update = {"vector": vector, "ignore": [], "label": name.get("label")}
                named = first.model_copy(update=update)
                return partial(_open, named, {*table.names}, name.get("target"), name.get("person"))
    raise InputError(f"{source.data}: its shards have no rows; check that it is the right folder")


def _open(
    first: Source, columns: set[str], target: str | None, person: str | None, path: Path
) -> _Shard | None:
    """None if the shard has no rows."""
    with reading(source := first.model_copy(update={"data": path})):
        version, table = rows.version_of(source), ParquetTable(path)
        if not table.rows:
            return None
        for name in sorted(columns ^ {*table.names}):
            raise InputError(
                f"it {'lacks' if name in columns else 'has'} the column {quote(name)}, "
                f"unlike {first.data.name}; give every shard the same columns"
            )
        contents = rows.from_table(source, target, person)
        bare = replace(contents, labels=None, targets=None, persons=None)
        return _Shard(path, contents, RowFile(source, bare, version))


def _vectors(file: RowFile, size: int) -> Iterator[NDArray[np.float32]]:
    return (vectors for vectors, _ in file.batches(size))


def _joined(columns: Sequence[Coded]) -> Coded | None:
    values, which = list[Any](), []
    for column in columns:
        which.append(column.which + len(values))
        values += column.values
    return Coded(values, np.concatenate(which)) if columns else None
