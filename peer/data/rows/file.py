"""Rows in an embedding space, with their labels, streamed from an array file or a table."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peer.base import limits
from peer.base.errors import InputError
from peer.data.files import reading
from peer.data.rows import arrays, labels
from peer.data.rows.contents import Contents
from peer.data.rows.labels import Coded
from peer.data.source import Column, Source
from peer.data.tables.layout import listed, quote

Batch = tuple[NDArray[np.float32], NDArray[Any] | None]
Version = tuple[int, int]
BATCH_ROWS = 4_096


@dataclass(frozen=True)
class Part:
    rows: slice
    vectors: Callable[[], Iterable[NDArray[np.float32]]]  # checked, in batches


class RowFile:
    """Labels are held in memory. Vectors are read, and checked, on each pass."""

    def __init__(self, source: Source, contents: Contents) -> None:
        self._source, self._contents = source, contents
        self._version = version_of(source)
        self.rows, self.dimension, self.columns = (
            contents.rows,
            contents.dimension,
            contents.columns,
        )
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
            self.classes, self.y = self._encode(contents.labels, "label")
            if len(self.classes) > limits.MAX_CLASSES:
                raise InputError(
                    f"it has {len(self.classes):,} classes, over the limit of "
                    f"{limits.MAX_CLASSES:,}; if they are quantities, name them in `target`"
                )
            labels.check_classes(self.classes, self.y, contents.where)
        # For each row, a number from 0 that stands for whose it is.
        self.persons: NDArray[np.int64] | None = None
        self.person_ids: tuple[str, ...] = ()
        if contents.persons is not None:
            self.person_ids, self.persons = self._encode(contents.persons, "person")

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
            check_version(self._source, self._version)
            start = 0
            for read in self._contents.vectors(size):
                check_version(self._source, self._version)
                with np.errstate(over="ignore"):
                    vectors = np.require(read, np.float32, ["C", "W"])
                self._check(vectors, start)
                batches = np.split(vectors, range(size, len(vectors), size))
                yield Part(slice(start, start + len(vectors)), batches.copy)
                start += len(vectors)
            if start != self.rows:
                check_version(self._source, self._version)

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

    def _encode(self, values: Coded, noun: str) -> tuple[tuple[str, ...], NDArray[np.int64]]:
        return labels.encode(values, noun, self._contents.where, self._source.missing)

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
        check_roles(source, target)
        if source.data.suffix.lower() in arrays.SUFFIXES:
            return RowFile(source, _from_arrays(source, target, person))
        from peer.data.rows.from_table import from_table

        return RowFile(source, from_table(source, target, person))


def check_roles(source: Source, target: Column | None) -> None:
    if source.label is not None and target is not None:
        raise InputError("both `label` and `target` are set; keep the one to predict")


def version_of(source: Source) -> Version:
    status = source.data.stat()
    return status.st_size, status.st_mtime_ns


def check_version(source: Source, version: Version) -> None:
    if version_of(source) != version:
        raise InputError("it changed while it was being read; try again when it is complete")


def _from_arrays(source: Source, target: Column | None, person: Column | None) -> Contents:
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
    y = per_row(named or "y") if named or file.find("y") else None
    is_numeric = y is not None and source.label is None and (target or y.dtype.kind == "f")
    if is_numeric and y is not None and y.dtype.kind in "US":
        raise InputError(f"{quote(named)} holds text; name it in `label`, not in `target`")
    space = file.load("space").ravel().astype(str) if "space" in file.names else ()
    return Contents(
        rows,
        dimension,
        vectors=lambda size: file.batches(matrix, size),
        where=lambda at: f"row {at + 1} (index {at})",
        notes={"File": f"{source.data} (arrays {listed(file.names)})"},
        space=" ".join(space),
        labels=None if is_numeric or y is None else labels.coded(y),
        targets=y.astype(np.float64) if is_numeric and y is not None else None,
        persons=None if person is None else labels.coded(per_row(person)),
    )
