"""Finding listings that resell one draw."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from peer.base.types import Times
from peer.kinds.columns.codes import Cells, Codebook, surprise

# The chance that a pair of independent draws is taken for one, whatever their data.
_FALSE_MATCH = 1e-8
_TWEAKED = 0.05
_MOST_TIMES = 16_384


def find_copies(previews: Sequence[tuple[Cells, Codebook]]) -> dict[int, int]:
    """Map each listing that shares a column's draw with an earlier one to the first such.

    Independent noise limits how often two previews agree, even on the same data. Rungs of one
    draw agree more often than that.
    """
    times, listings = np.unique(np.concatenate([c.times for c, _ in previews]), return_counts=True)
    times = times[listings > 1]
    times = times[:: 1 + len(times) // _MOST_TIMES]
    halves = np.hstack([_halves(cells, book, times) for cells, book in previews])
    owner = np.repeat(np.arange(len(previews)), [len(book.centres) for _, book in previews])
    keep = np.array([book.keep for _, book in previews])[owner]
    trials = (np.abs(halves).T @ np.abs(halves)).astype(np.float64)
    agreed = (trials + np.abs(halves.T @ halves)) / 2  # a column turned upside down counts too
    alarm = math.log(2 / _FALSE_MATCH)
    limit = (1 + np.outer(keep, keep)) / 2
    too_alike = (agreed > limit * trials) & (surprise(agreed, trials, limit) > alarm)
    # At the ends of the ladder, one draw agrees with itself barely more than two would. There the
    # noisy shares of the levels give it away, if the cells bear them out.
    shares = np.vstack([book.shares for _, book in previews])
    table = np.unique(shares, axis=0, return_inverse=True)[1].ravel()
    due = (1 + np.minimum.outer(keep, keep) / np.maximum.outer(keep, keep)) / 2
    fits = (agreed > (due - _TWEAKED) * trials) | (surprise(agreed, trials, due) < alarm)
    same = too_alike | (table[:, None] == table) & fits
    copy_of: dict[int, int] = {}
    for later, earlier in sorted(owner[np.argwhere(same)].tolist()):
        if earlier < later:
            copy_of.setdefault(later, copy_of.get(earlier, earlier))
    return copy_of


def _halves(cells: Cells, book: Codebook, times: Times) -> NDArray[np.float32]:
    """[time, column]: -1 for the lower half of the levels, 1 for the upper, 0 for no value."""
    _, places, rows = np.intersect1d(times, cells.times, assume_unique=True, return_indices=True)
    codes = cells.codes[rows]
    halves = np.zeros((len(times), codes.shape[1]), np.float32)
    halves[places] = np.where(codes < book.levels // 2, -1, codes < book.levels)
    return halves
