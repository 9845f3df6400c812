"""Columns that are stored with Arrow's types, and the Feather files that hold them as they are."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from peer.base.errors import InputError
from peer.data.tables import arrow
from peer.data.tables.layout import quote
from peer.data.tables.table import Chunk, Table, parsing

# For each frequency of pandas' periods: NumPy's unit, how many make a period, and where 0 starts.
_PERIODS = {
    **dict.fromkeys(("Y-DEC", "A-DEC"), ("Y", 1, 0)),
    **dict.fromkeys(("h", "H"), ("h", 1, 0)),
    **dict.fromkeys(("min", "T"), ("m", 1, 0)),
    **dict.fromkeys(("s", "S"), ("s", 1, 0)),
    "Q-DEC": ("M", 3, 0),
    "M": ("M", 1, 0),
    "W-SUN": ("D", 7, -10),
    "D": ("D", 1, 0),
}


class FeatherTable(Table):
    description = "Feather"

    def __init__(self, path: Path) -> None:
        self._path = path
        with parsing("Feather"), pa.OSFile(str(path)) as file:
            self._schema = pa.ipc.open_file(file).schema
            self.names, self.index = tuple(self._schema.names), index_of(self._schema)

    def _read(self, columns: list[int], also: Sequence[int]) -> Iterator[Chunk]:
        count = 0
        with parsing("Feather"), pa.OSFile(str(self._path)) as file:
            reader = pa.ipc.open_file(file)
            for batch in map(reader.get_batch, range(reader.num_record_batches)):
                batch.validate(full=True)  # its buffers are used as they lie in the file
                rows = np.arange(count + 1, count + 1 + len(batch))
                yield [plain(batch[at], self._schema.field(at)) for at in columns], rows
                count += len(batch)


def index_of(schema: pa.Schema) -> tuple[int, ...]:
    """The columns that were a pandas index."""
    with suppress(ValueError, TypeError, KeyError):
        stored = schema.pandas_metadata["index_columns"]
        return tuple(at for at, name in enumerate(schema.names) if name in stored)
    return ()


def plain(values: pa.Array, field: pa.Field) -> pa.Array:
    """The values in one of the few types that the readers of cells know."""
    # Arrow knows pandas' types only in a process that has loaded them.
    metadata = field.metadata or {}
    name = metadata.get(b"ARROW:extension:name", b"").decode(errors="replace")
    details = metadata.get(b"ARROW:extension:metadata", b"")
    if isinstance(values, pa.ExtensionArray):
        name = values.type.extension_name
        details = getattr(values.type, "__arrow_ext_serialize__", bytes)()
        values = values.storage
    if name == "pandas.period":
        return _period_starts(values, details, field.name)
    if pa.types.is_dictionary(values.type):
        values = plain(values.dictionary, pa.field("", pa.null())).take(values.indices)
    kind = values.type
    if pa.types.is_large_string(kind) or pa.types.is_string_view(kind) or pa.types.is_null(kind):
        values = values.cast(pa.string())
    return values


def _period_starts(counts: pa.Array, details: bytes, name: str) -> pa.Array:
    with suppress(ValueError, TypeError, KeyError, OverflowError):
        unit, size, zero = _PERIODS[re.sub(r"^\d+", "", json.loads(details)["freq"])]
        starts = (arrow.to_numpy(counts) * size + zero).astype(f"M8[{unit}]").astype("M8[us]")
        times = arrow.numbers(starts.view(np.int64)).cast(pa.timestamp("us"))
        return pc.if_else(counts.is_valid(), times, pa.nulls(len(times), times.type))
    raise InputError(
        f"column {quote(name)} holds pandas periods that are not plain calendar ones; "
        "convert them with to_timestamp()"
    )
