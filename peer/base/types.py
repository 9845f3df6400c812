"""The array types that many packages share."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Times = NDArray[np.int64]  # microseconds since 1970 UTC
Keys = NDArray[np.int64]  # of records, such as their times
Places = NDArray[np.intp]  # in an array
Table = dict[str, NDArray[Any]]  # columns of equal length, by name


def union(*parts: Keys) -> Keys:
    """Each key once, rising. Asked for counts, NumPy sorts: 100 times as fast as its hashing."""
    return np.unique(np.concatenate([np.empty(0, np.int64), *parts]), return_counts=True)[0]
