"""Pass values to and from Arrow through buffers.

Arrow's own conversions import pandas wherever it is installed, which takes longer than reading
most files. So does giving a Python or NumPy value to a compute function: wrap it here first.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray


def numbers(values: NDArray[Any]) -> pa.Array:
    values = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
    buffers = [None, pa.py_buffer(values)]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def texts(values: Sequence[str]) -> pa.Array:
    encoded = [value.encode() for value in values]
    ends = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    return pa.StringArray.from_buffers(len(values), *map(pa.py_buffer, (ends, b"".join(encoded))))


def text(value: str) -> pa.Scalar:
    return texts([value])[0]


def to_numpy(values: pa.Array, null: float = 0) -> NDArray[Any]:
    """A read-only view of numbers, with `null` in place of each that is missing."""
    kind = {"float": "float32", "double": "float64"}.get(str(values.type), str(values.type))
    dtype = np.dtype(kind)
    if values.null_count:
        values = values.fill_null(numbers(np.array([null], dtype))[0])
    if not len(values):
        return np.empty(0, dtype)
    return np.frombuffer(values.buffers()[1], dtype, len(values), values.offset * dtype.itemsize)


def flags(mask: pa.Array) -> NDArray[np.bool_]:
    """A condition as NumPy booleans, false where it is null."""
    return to_numpy(mask.cast(pa.uint8())).astype(bool)


def matches(values: pa.Array, pattern: str) -> NDArray[np.bool_]:
    return flags(pc.match_substring_regex(values, pattern))


def masked(values: pa.Array, words: pa.Array) -> pa.Array:
    """With null in place of each of these words."""
    is_word = pc.is_in(values, words)
    return (
        pc.if_else(is_word, pa.nulls(1, values.type)[0], values) if is_word.true_count else values
    )
