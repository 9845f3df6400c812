"""Recognising a series that has been drawn before, whatever its name and times."""

import numpy as np
from numpy.typing import NDArray

# A fair coin's runs hold two bits each, so even binary data gives 64 bits.
_RUNS = 32
_FEWEST_CHANGES = 6
_KEPT_ONE_IN = 8
_MOST_REPEATS = 2


def fingerprints(
    values: NDArray[np.float64], new: NDArray[np.bool_] | None = None
) -> NDArray[np.uint64]:
    """Hashes of a column's stretches that hold a `new` row. Each is 32 runs of equal values."""
    known = ~np.isnan(values)
    present = values[known] + 0.0  # the sum turns -0.0 into 0.0
    starts = np.flatnonzero(np.diff(present, prepend=np.nan) != 0)
    count = len(starts) - _RUNS + 1
    if count < 1:
        return np.zeros(0, np.uint64)
    lengths = np.diff(starts, append=len(present)).astype(np.uint64)
    runs = _mix(_mix(present[starts].view(np.uint64)) + lengths)
    hashes, width = runs, 1
    while width < _RUNS:
        hashes = _mix(_mix(hashes[:-width]) + hashes[width:])
        width *= 2
    # Plain alternation, as of a flag for day and night, is common to unrelated files.
    changes = np.r_[0, np.cumsum(runs[2:] != runs[:-2])]
    varied = changes[_RUNS - 2 :] - changes[:count] >= _FEWEST_CHANGES
    kept = varied & (hashes % _KEPT_ONE_IN == 0)
    # A stretch that keeps coming back, as of a calendar or a tariff, identifies no record.
    _, places, repeats = np.unique(hashes[kept], return_inverse=True, return_counts=True)
    kept[np.flatnonzero(kept)[repeats[places] > _MOST_REPEATS]] = False
    if new is not None:
        new_runs = np.r_[0, np.cumsum(np.logical_or.reduceat(new[known], starts))]
        kept &= new_runs[_RUNS:] > new_runs[:count]
    return np.unique(hashes[kept])


def _mix(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    for _ in range(2):
        words = (words ^ words >> np.uint64(32)) * np.uint64(0x9E3779B97F4A7C15)
    return words ^ words >> np.uint64(29)
