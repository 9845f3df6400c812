"""Parquet, streamed in bounded memory however long or wide it is."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
from numpy.typing import NDArray

from peer.base.errors import InputError
from peer.data.tables.layout import quote
from peer.data.tables.stored import index_of, plain
from peer.data.tables.table import Cells, Chunk, Table, parsing

_CHUNK_CELLS = 2**21
_DIRECT_CELLS = 2**25
_BAND_COLUMNS = 64


class ParquetTable(Table):
    description = "Parquet"

    def __init__(self, path: Path) -> None:
        self._path = path
        with parsing("Parquet"), self._open() as file:
            self.names = tuple(file.schema_arrow.names)
            self._fields = list(file.schema_arrow)
            # Spark and Hive write instants in a type that cannot say so.
            leaves = (file.schema.column(at) for at in range(file.metadata.num_columns))
            instants = {leaf.path for leaf in leaves if leaf.physical_type == "INT96"}
            self.revised = tuple(at for at, name in enumerate(self.names) if name in instants)
            self.index = index_of(file.schema_arrow)
            self.rows: int = file.metadata.num_rows

    def _open(self) -> Any:
        import pyarrow.parquet

        return pyarrow.parquet.ParquetFile(
            self._path,
            buffer_size=2**16,
            pre_buffer=False,
            coerce_int96_timestamp_unit="us",
            page_checksum_verification=True,
        )

    def sample(self, columns: Sequence[int]) -> list[Cells]:
        sample = []
        for start in range(0, len(columns), _BAND_COLUMNS):
            band = super().sample(columns[start : start + _BAND_COLUMNS])
            # Copied, to free the rest of the chunk.
            sample += [replace(cells, values=pa.concat_arrays([cells.values])) for cells in band]
        rows = min(len(cells.lines) for cells in sample)
        return [cells[:rows] for cells in sample]

    def lines(self, filled: Sequence[int]) -> NDArray[np.int64]:
        return np.arange(1, self.rows + 1)

    def _read(self, columns: list[int], also: Sequence[int]) -> Iterator[Chunk]:
        names = [self.names[at] for at in columns]
        for name in names:
            if self.names.count(name) > 1:
                raise InputError(f"two columns are named {quote(name)}; rename one")
        width = sum(1024 if pa.types.is_nested(self._fields[at].type) else 1 for at in columns)
        count = 0
        with parsing("Parquet"), self._open() as file:
            # One group at a time, or Arrow keeps all that it has read.
            for group in range(file.num_row_groups):
                for parts in _batches(file, group, names, _CHUNK_CELLS // max(width, 1)):
                    read = {name: part[name] for part in parts for name in part.schema.names}
                    rows = np.arange(count + 1, count + 1 + len(parts[0]))
                    yield [self._column(read[self.names[at]], at) for at in columns], rows
                    count += len(rows)

    def _column(self, values: pa.Array, at: int) -> pa.Array:
        if at in self.revised:
            return values.cast(pa.timestamp("us", "UTC"))
        return plain(values, self._fields[at])


def _batches(file: Any, group: int, names: list[str], size: int) -> Iterator[Sequence[Any]]:
    """Yield a group's rows, `size` at a time, as batches that lie side by side."""
    rows = file.metadata.row_group(group).num_rows
    if len(names) <= _BAND_COLUMNS or rows * len(names) <= _DIRECT_CELLS:
        yield from zip(file.iter_batches(size, [group], names, use_threads=False))
        return
    # Arrow holds up to 3 MB for each open column, so a few at a time are unpacked to disk.
    with ExitStack() as stack:
        bands, schema = [], file.schema_arrow
        for start in range(0, len(names), _BAND_COLUMNS):
            band = names[start : start + _BAND_COLUMNS]
            spool = stack.enter_context(tempfile.TemporaryFile())
            with pa.ipc.new_stream(spool, pa.schema(map(schema.field, band))) as writer:
                for batch in file.iter_batches(size, [group], band, use_threads=False):
                    writer.write_batch(batch)
            spool.seek(0)
            bands.append(pa.ipc.open_stream(spool))
        yield from zip(*bands, strict=True)
