"""Recognising a series at its own times, however coarsely it has been rounded.

Rounding can flatten a step but never turn it round, while even a close neighbour's steps often go
the other way. So a draw keeps, for a few of its times, whether each column rose or fell.
"""

import numpy as np
from numpy.typing import NDArray

from peer.base.types import Floats, Times
from peer.kinds.columns.fingerprints import Flags, mix

Directions = NDArray[np.int64]  # [entry, 3]: a time, a column, and 1 or -1

_KEPT = 1_024  # of each column
_FEWEST_EACH_WAY = 60
_EDITED = 0.003


def _signs(values: Floats) -> NDArray[np.int64]:
    """From the row before; 0 if it is level, or either is missing."""
    signs = np.zeros(values.shape, np.int64)
    signs[1:] = (values[1:] > values[:-1]) * 1 - (values[1:] < values[:-1])
    return signs


def sample(times: Times, values: Floats, new: Flags) -> Directions:
    order, parts = np.flatnonzero(new), []
    order = order[np.argsort(mix(times[order].view(np.uint64)))[: 16 * _KEPT]]
    for column, signs in enumerate(_signs(values).T):
        rows = order[signs[order] != 0][:_KEPT]
        parts.append(np.column_stack([times[rows], np.full(len(rows), column), signs[rows]]))
    return np.vstack(parts)


def are_followed(stored: Directions, times: Times, values: Floats, new: Flags) -> bool:
    """Whether one of these columns goes as a stored one does in its new rows, or just opposite."""
    rows = times.searchsorted(stored[:, 0]).clip(1, len(times) - 1)
    met = (times[rows] == stored[:, 0]) & new[rows]
    stored, rows = stored[met], rows[met]
    signs = _signs(np.stack([values[rows - 1], values[rows]]))[1]
    for column in np.unique(stored[:, 1]):
        own = stored[:, 1] == column
        then, now = stored[own, 2:], signs[own]
        each_way = np.minimum(*(((then == way) & (now != 0)).sum(axis=0) for way in (1, -1)))
        against = np.minimum(*((then * now == way).sum(axis=0) for way in (1, -1)))
        if ((each_way >= _FEWEST_EACH_WAY) & (against <= 2 * _EDITED * each_way)).any():
            return True
    return False
