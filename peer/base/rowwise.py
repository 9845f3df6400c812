"""Work on a long array a block of rows at a time, so that what it needs on the way stays small."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Element = TypeVar("Element", bound=np.generic)

ROWS_AT_ONCE = 2**15


def blocks(rows: int) -> Iterator[slice]:
    return (slice(start, start + ROWS_AT_ONCE) for start in range(0, rows, ROWS_AT_ONCE))


def mapped(work: Callable[[Any], NDArray[Element]], rows: NDArray[Any]) -> NDArray[Element]:
    """`work(rows)`, where each row of the answer depends on its own row alone."""
    first, *others = blocks(max(len(rows), 1))
    start = work(rows[first])
    if not others:
        return start
    whole = np.empty((len(rows), *start.shape[1:]), start.dtype)
    whole[first] = start
    for block in others:
        whole[block] = work(rows[block])
    return whole
