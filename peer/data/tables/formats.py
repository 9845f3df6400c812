"""Choose a table's reader by the file's suffix."""

from collections.abc import Sequence

from peer.base.errors import InputError
from peer.data.source import Column, Source
from peer.data.tables.delimited import TextTable
from peer.data.tables.long import Selection, conditions
from peer.data.tables.table import Table

PARQUET_SUFFIXES = (".parquet", ".pq")
_FEATHER_SUFFIXES = (".feather", ".arrow", ".ipc")
# Formats that people keep tables in, and that would only be refused as text in another encoding.
_OTHER_SUFFIXES = (
    *(".json", ".jsonl", ".xml", ".nc", ".h5", ".hdf5", ".grib", ".mat", ".pkl", ".pickle", ".npy"),
    *(".npz", ".db", ".sqlite", ".dta", ".sav", ".rds", ".orc", ".avro", ".numbers", ".pdf"),
    *(".xz", ".7z", ".rar", ".tar", ".tgz"),
)
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def open_table(source: Source, wanted: Sequence[Column], *, growing: bool = False) -> Table:
    """Open a table. The `wanted` columns help to find its header; `growing` is for text files."""
    table = _open(source, [*wanted, *(column for column, _ in conditions(source))], growing)
    return Selection(table, source) if source.where else table


def _open(source: Source, wanted: Sequence[Column], growing: bool) -> Table:
    # Each format is imported when it is met, since loading all takes as long as a small file.
    suffix = source.data.suffix.lower()
    if suffix in PARQUET_SUFFIXES:
        from peer.data.tables.parquet import ParquetTable

        return ParquetTable(source.data)
    if suffix in _FEATHER_SUFFIXES:
        from peer.data.tables.stored import FeatherTable

        return FeatherTable(source.data)
    if suffix in _OTHER_SUFFIXES:
        raise InputError(f"the {suffix} format is not read as a table; save it as CSV or Parquet")
    if suffix in _WORKBOOK_SUFFIXES:
        from peer.data.tables.workbook import SheetTable

        return SheetTable(source, wanted)
    return TextTable(source, wanted, growing)
