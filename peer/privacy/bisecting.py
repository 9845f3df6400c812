"""Nested cells by bisecting 2-means, for rows that are levels [row, column]. It adds no noise.

Split 0 parts all rows, and the sides of split s are parted by splits 2s + 1 and 2s + 2.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from peer.base.types import Floats
from peer.privacy.response import LEVELS

Codes = NDArray[np.uint8]

_SPLITS = LEVELS - 1
_ROUNDS = 10


def spread(tables: Sequence[Floats], rows: Codes) -> Floats:
    """Each column's levels looked up in its table [level, feature], side by side."""
    return np.hstack([table[column] for table, column in zip(tables, rows.T, strict=True)])


def split(tables: Sequence[Floats], rows: Codes) -> Floats:
    """Leans [split, column, level]: a row takes a split's upper side if its own sum to over 0."""
    points, at = spread(tables, rows), np.zeros(len(rows), np.intp)
    starts = np.cumsum([table.shape[1] for table in tables])[:-1]
    leans = np.zeros((_SPLITS, len(tables), len(tables[0])))
    for number in range(_SPLITS):
        here = at == number
        normal, offset = _plane(points[here])
        leans[number] = list(map(np.matmul, tables, np.split(normal, starts)))
        leans[number, 0] -= offset
        at[here] = 2 * number + 1 + (points[here] @ normal > offset)
    return leans


def assign(leans: Floats, rows: Codes) -> Codes:
    at = np.zeros(len(rows), np.intp)
    for _ in range(_SPLITS.bit_length()):
        at = 2 * at + 1 + (sum(leans[at, column, own] for column, own in enumerate(rows.T)) > 0)
    return (at - _SPLITS).astype(np.uint8)


def _plane(points: Floats) -> tuple[Floats, float]:
    """Between two means, starting from the longest axis. Points that are all alike stay below."""
    normal, offset = np.zeros(points.shape[1]), 0.0
    if len(points) and np.ptp(points, axis=0).any():
        centred = points - points.mean(axis=0)
        upper = centred @ np.linalg.eigh(centred.T @ centred)[1][:, -1] > 0
        for _ in range(_ROUNDS):
            if upper.all() or not upper.any():
                break
            high, low = points[upper].mean(axis=0), points[~upper].mean(axis=0)
            normal, offset = high - low, float((high - low) @ (high + low) / 2)
            upper = points @ normal > offset
    return normal, offset
