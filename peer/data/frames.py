"""Take a DataFrame or arrays in place of a file, by keeping them as one.

Settings are stored, and purchases resumed, with a path. The file is named by its digest, so the
same data always has the same path. Neither pandas nor polars is imported.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from peer.base import clock, limits
from peer.base.errors import InputError
from peer.base.files import disk_fault, private_file, writing

_GRACE_MICROS = 3_600 * limits.MICROS_PER_SECOND
# Arrow's errors derive from these.
_UNCONVERTED = (ValueError, TypeError, OverflowError, NotImplementedError)
_STORED = b"peermarket.stored"  # a column's metadata, with a byte for each row
_KINDS = "a path, a DataFrame, a dict of columns, a matrix, or a matrix and its labels as (X, y)"


def keep(data: object, folder: Path) -> Path:
    """A path as it is, or else that of a private copy of the data in `folder`."""
    if isinstance(data, str | os.PathLike):
        return Path(data)
    data = unpaired(data, {})[0]
    arrays = _as_arrays(data)
    with writing(folder):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder, prefix=".") as scratch:
            draft = Path(scratch, "draft")
            with private_file(draft) as file:
                if arrays is None:
                    _write_parquet(as_arrow(data), file)
                else:
                    np.savez(file, **arrays)  # it stamps no time, so equal arrays give equal bytes
            with draft.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            path = folder.resolve() / f"frame-{digest[:32]}.{'npz' if arrays else 'parquet'}"
            if not path.exists():  # a reader would take a new copy for a change
                draft.replace(path)
    return path


def unpaired(data: Any, settings: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """(X, y) as one table, if X is a frame with more than numbers, and the settings that name y.

    As in an array file, floats are a target and all else is a label, unless `settings` say.
    """
    is_pair = isinstance(data, tuple) and len(data) == 2
    if not is_pair or not (isinstance(data[0], Mapping) or hasattr(data[0], "__arrow_c_stream__")):
        return data, {}
    with suppress(ValueError, TypeError):
        if np.asarray(data[0]).dtype.kind not in "mM" and np.asarray(data[0], float).ndim == 2:
            return data, {}
    table, y = as_arrow(data[0]), np.asarray(data[1])
    if y.shape not in ((len(table),), (len(table), 1)):
        raise InputError(f"y has shape {y.shape}; give one value for each of {len(table):,} rows")
    usual = "target" if y.dtype.kind == "f" else "label"
    role = next((key for key in ("label", "target") if settings.get(key) is not None), usual)
    name = str(settings.get(role) or getattr(data[1], "name", None) or "y")
    while name in table.schema.names:
        name += " (outcome)"
    return table.append_column(name, as_arrow({name: y.ravel()})[0]), {"kind": "rows", role: name}


@contextmanager
def borrowed(data: object, folder: Path) -> Iterator[Path]:
    """As `keep`, for data that is read once. Its copy goes when the block ends."""
    if isinstance(data, str | os.PathLike):
        yield Path(data)
        return
    with writing(folder):
        if is_writable := not disk_fault(folder.parent):
            folder.mkdir(mode=0o700, exist_ok=True)
        scratch = TemporaryDirectory(dir=folder if is_writable else None, prefix=".")
    with scratch as name:
        yield keep(data, Path(name))


def prune(folder: Path, in_use: Iterable[Path]) -> None:
    """Remove the copies that nothing names. A recent one may be about to be, so it stays."""
    names = {path.name for path in in_use}  # the home may have been elsewhere then
    for path in [copy for copy in folder.glob("frame-*") if copy.name not in names]:
        with suppress(OSError):
            if clock.now() - path.stat().st_mtime_ns // 1_000 > _GRACE_MICROS:
                path.unlink()


def as_arrow(frame: Any) -> pa.Table:
    """A DataFrame, a dict of columns or a record array as a table. An index becomes columns."""
    if fields := getattr(getattr(frame, "dtype", None), "names", None):
        frame = {name: frame[name] for name in fields}
    elif hasattr(frame, "to_frame") and hasattr(frame, "dtype"):  # a single series
        frame = frame.to_frame()
    if not isinstance(frame, Mapping) and not hasattr(frame, "__arrow_c_stream__"):
        raise InputError(f"`data` has the type {type(frame).__name__}; give {_KINDS}")
    try:
        try:
            table = _converted(frame)
        except _UNCONVERTED:
            table = _noting_stored(_converted(_with_text(frame)), frame)
    except _UNCONVERTED as error:
        cause = " ".join("; ".join(map(str, error.args)).split())[:300]
        raise InputError(
            f"the frame cannot be read ({cause}); give each column its own name and one length"
        ) from error
    return _with_range_index(table)


def _converted(frame: Any) -> pa.Table:
    """It raises unless Parquet can hold the table."""
    if isinstance(frame, Mapping):
        table = pa.table({str(name): _column(values) for name, values in frame.items()})
    else:
        table = pa.RecordBatchReader.from_stream(frame).read_all()
    table = _without_views(table)
    _write_parquet(table[:1], pa.BufferOutputStream())
    return table


def _with_text(frame: Any) -> Any:
    """With text for each column that has no one type that Parquet holds, as a CSV file would."""

    def typed(values: Any) -> Any:
        with suppress(*_UNCONVERTED):
            _converted({"values": values})
            return values
        cells = values.to_pylist() if hasattr(values, "to_pylist") else values
        return ["" if cell is None else str(cell) for cell in cells]

    if not hasattr(frame, "isetitem"):  # it is not pandas', and has no index to keep
        names = frame if isinstance(frame, Mapping) else frame.schema.names
        return {name: typed(frame[name]) for name in (names() if callable(names) else names)}
    frame = frame.copy(deep=False)
    for at in range(frame.shape[1]):
        frame.isetitem(at, typed(frame.iloc[:, at]))
    if frame.index.nlevels == 1 and isinstance(index := typed(frame.index), list):
        frame = frame.set_axis(index).rename_axis(frame.index.name)
    return frame


def _noting_stored(table: pa.Table, frame: Any) -> pa.Table:
    """With a note of the cells that were no text in the frame, so that they keep their value."""
    for at, (_, cells) in enumerate(frame.items() if hasattr(frame, "items") else ()):
        if (field := table.field(at)).type in (pa.string(), pa.large_string()):
            flags = bytes(not isinstance(cell, str | pa.Scalar) for cell in cells)
            table = table.set_column(at, field.with_metadata({_STORED: flags}), table[at])
    return table


def stored_lines(schema: pa.Schema) -> dict[int, NDArray[np.int64]]:
    """The rows of those cells, from 1, by column."""
    noted = enumerate((field.metadata or {}).get(_STORED) for field in schema)
    return {at: np.flatnonzero(np.frombuffer(flags, bool)) + 1 for at, flags in noted if flags}


def _column(values: Any) -> Any:
    """Arrow holds NumPy's days and seconds, but not its months or hours, nor durations in them."""
    if (kind := str(getattr(values, "dtype", ""))).endswith(("[Y]", "[M]", "[W]", "[h]", "[m]")):
        return values.astype(kind[:-3] + "[s]")
    return values.astype("m8[s]") if kind == "timedelta64[D]" else values


def _without_views(table: pa.Table) -> pa.Table:
    """Not every version of Arrow can write polars' text to Parquet."""
    for at, kind in enumerate(table.schema.types):
        if pa.types.is_dictionary(kind) and pa.types.is_string_view(kind.value_type):
            chunks = [
                c.dictionary.cast(pa.large_string()).take(c.indices) for c in table[at].chunks
            ]
            plain = pa.chunked_array(chunks, pa.large_string())
        elif pa.types.is_string_view(kind):
            plain = table[at].cast(pa.large_string())
        else:
            continue
        table = table.set_column(at, table.schema.names[at], plain)
    return table


def _with_range_index(table: pa.Table) -> pa.Table:
    """pandas only describes an index that counts, though a named one may hold the ids."""
    described = table.schema.pandas_metadata or {}
    for index in described.get("index_columns", ()):
        if isinstance(index, dict) and (name := index["name"]) and name not in table.schema.names:
            counts = np.arange(index["start"], index["stop"], index["step"])
            metadata = {"pandas": json.dumps(described | {"index_columns": [str(name)]})}
            return table.append_column(str(name), [counts]).replace_schema_metadata(metadata)
    return table


def _as_arrays(data: Any) -> dict[str, Any] | None:
    """Rows of features as the arrays of an .npz file, or None for a table."""
    if isinstance(data, tuple) and len(data) == 2:
        given = {"X": data[0], "y": data[1]}
    elif isinstance(data, Mapping):
        given = {str(name): values for name, values in data.items()}
        if len(getattr(given.get("X"), "shape", ())) != 2:
            return None
    elif isinstance(data, list) or (
        hasattr(data, "__array__")
        and not hasattr(data, "__arrow_c_stream__")
        and not getattr(data.dtype, "names", None)
    ):
        given = {"X": data}
    else:
        return None
    try:
        arrays = {name: np.asarray(values) for name, values in given.items()}
        for name, values in arrays.items():
            if values.dtype.hasobject:
                arrays[name] = values.astype(float) if name == "X" else _plain(values)
    except (ValueError, TypeError) as error:
        raise InputError(f"X is not a matrix of numbers; give {_KINDS}") from error
    return arrays


def _plain(objects: Any) -> Any:
    """Python objects as numbers or text, since a pickle is never loaded."""
    cells = ["" if cell is None else cell for cell in objects.ravel().tolist()]
    found = np.array(cells)
    return (found.astype(str) if found.dtype.hasobject else found).reshape(objects.shape)


def _write_parquet(table: pa.Table, file: BinaryIO) -> None:
    import pyarrow.parquet

    pyarrow.parquet.write_table(table.combine_chunks(), file)
