"""Write a table as CSV or Parquet."""

import io
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray

from peer.base import progress
from peer.base.errors import InputError
from peer.data.files import replacing

Values = Sequence[Any] | NDArray[Any]

_CHUNK_ROWS = 65_536
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
# A spreadsheet set to semicolons or tabs starts a new cell after one, even inside our quotes.
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[-=+@\uff1d\uff0b\uff0d\uff20])")
_NEEDS_QUOTES = re.compile(r'[",\n]')
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def write_table(columns: Mapping[str, Values], path: Path | None) -> None:
    """Write CSV to standard output, or replace `path` whole with CSV or Parquet, by its suffix."""
    lengths = {len(values) for values in columns.values()}
    if len(lengths) > 1:
        raise ValueError("the columns differ in length")
    if path is None:
        _write_csv(columns, sys.stdout, lambda _rows: None)
    elif path.suffix.lower() == ".csv":
        with replacing(path) as file, progress.bar("Writing", sum(lengths)) as advance:
            text = io.TextIOWrapper(file, "utf-8", newline="")
            _write_csv(columns, text, advance)
            text.detach()
    elif path.suffix.lower() in (".parquet", ".pq"):
        import pyarrow.parquet

        table = pyarrow.table({name: _to_arrow(values) for name, values in columns.items()})
        with replacing(path) as file:
            pyarrow.parquet.write_table(table, file)
    else:
        raise InputError(f"{path}: the name gives no format; end it with .csv or .parquet")


def _is_times(values: Values) -> bool:
    return len(values) > 0 and isinstance(values[0], np.datetime64)


def _to_arrow(values: Values) -> object:
    import pyarrow as pa

    if _is_times(values):
        return pa.array(np.asarray(values, "M8[us]"), pa.timestamp("us", "UTC"))
    return pa.array(values, from_pandas=True)  # NaN becomes null


def _write_csv(
    columns: Mapping[str, Values], file: TextIO, advance: Callable[[float], None]
) -> None:
    import pyarrow.compute as pc

    from peer.data import arrow

    # A row of one empty cell would be a blank line, which readers skip.
    empty = '""' if len(columns) == 1 else ""
    file.write(",".join(_spell(name) or empty for name in columns) + "\n")
    whole = [_coarsest(values) if _is_times(values) else values for values in columns.values()]
    for start in range(0, len(whole[0]) if whole else 0, _CHUNK_ROWS):
        cells = [_spell_all(values[start : start + _CHUNK_ROWS], empty) for values in whole]
        lines = pc.binary_join_element_wise(*cells, arrow.text(","))
        print("\n".join(lines.to_pylist()), file=file)
        advance(len(lines))


def _coarsest(values: Values) -> NDArray[np.datetime64]:
    """Times in whole seconds, unless that would lose something."""
    times = np.asarray(values, "M8[us]")
    seconds = times.astype("M8[s]")
    return seconds if np.array_equal(seconds, times, equal_nan=True) else times


def _spell_all(values: Values, empty: str) -> Any:
    """Cells as Arrow strings."""
    import pyarrow as pa
    import pyarrow.compute as pc

    from peer.data import arrow

    def ended(cells: pa.Array, end: str) -> pa.Array:
        return pc.binary_join_element_wise(cells, arrow.text(end), arrow.text(""))

    if not isinstance(values, np.ndarray) or values.dtype.kind not in "MfiubU":
        return arrow.texts([_spell(value) or empty for value in values])
    if values.dtype.kind in "bU":
        # Labels and flags repeat, so each is spelt once.
        distinct, places = np.unique(values, return_inverse=True)
        return _spell_all(distinct.tolist(), empty).take(arrow.numbers(places))
    if values.dtype.kind == "M":
        times = arrow.numbers(np.where(np.isnat(values), 0, values.view(np.int64)))
        cells = times.view(pa.from_numpy_dtype(values.dtype)).cast(pa.string())
        cells = ended(pc.binary_replace_slice(cells, 10, 11, "T"), "Z")
    else:
        cells = arrow.numbers(values).cast(pa.string())
    if values.dtype.kind == "f" and (values == np.trunc(values)).any():
        # Whole values keep a decimal point, so that the column is read back as it was.
        is_whole = pc.ascii_is_decimal(pc.ascii_ltrim(cells, "-"))
        cells = pc.if_else(is_whole, ended(cells, ".0"), cells)
    if (is_empty := np.isnan(values)).any():
        mask = arrow.numbers(is_empty.view(np.uint8)).cast(pa.bool_())
        cells = pc.if_else(mask, arrow.text(empty), cells)
    return cells


def _spell(value: object) -> str:
    if value is None or value != value:
        return ""
    text = str(value)
    if isinstance(value, float) or _NUMBER.fullmatch(text):
        return text
    text = _CONTROL.sub("\ufffd", re.sub(r"\r\n?", "\n", text))
    text = _FORMULA.sub(r"\1'", text)
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text
