"""Recognising a series that has been drawn before, whatever its name, units and times.

A fingerprint is a hash of one stretch of a column. Unrelated columns share none, and a copy shares
many, so a sample of them is enough. Stored ones go on guarding, so no family may ever change.
"""

import numpy as np
from numpy.typing import NDArray

from peer.base.types import Floats, Times

Hashes = NDArray[np.uint64]
Flags = NDArray[np.bool_]

# A fair coin's runs hold two bits each, so even binary data gives 64 bits.
_RUNS = 32
# These span about 150 rows of noise, in which a neighbour's readings go another way at least once.
_SWINGS = 80
_FEWEST_CHANGES = 6  # in a stretch's pattern of runs
_KEPT_ONE_IN = 8
_MOST_REPEATS = 2
_MOST_STATES = 64  # of a schedule. Neighbouring sensors, too, may change together and alike

Directions = NDArray[np.int64]  # [entry, 3]: a time, a column, and 1 or -1

# Rounding can flatten a step but never turn it round, while even a close neighbour's steps often go
# the other way. So a draw also keeps, for a few of its times, whether each column rose or fell.
_KEPT = 1_024  # of each column
_FEWEST_EACH_WAY = 60  # all meters rise together
_EDITED = 0.003  # the share of a copy's steps that may have been corrected
_UNLIKE = 0.05  # and the share that go the other way if its times were changed
_FURTHEST_MOVE = 256  # steps. A longer one makes enough rows look new to have fingerprints


def fingerprints(times: Times, values: Floats, new: Flags | None = None) -> Hashes:
    """Hashes of a column's stretches that hold a `new` row."""
    known = ~np.isnan(values)
    present = values[known] + 0.0  # the sum turns -0.0 into 0.0
    is_new = known[known] if new is None else new[known]
    steps = np.diff(present / 2)
    # Rounding makes equal steps differ, and differently in other units.
    bends = np.diff(steps / 2) > 1e-6 * np.abs(present[1:-1])
    found = [
        _exact(present, is_new),
        _swings(steps > 0, is_new[1:]),
        _swings(bends, is_new[2:]),  # a meter's readings only rise, but its use swings
        _schedule(times[known], present, is_new),
    ]
    return np.unique(np.concatenate(found))


def _exact(values: Floats, new: Flags) -> Hashes:
    """Of the values themselves, in runs of equal ones."""
    starts, lengths = _runs(values)
    return _distinctive(mix(mix(values[starts].view(np.uint64)) + lengths), _RUNS, starts, new)


def _swings(rises: Flags, new: Flags) -> Hashes:
    """Of how long each rise and each fall lasts, which other units and float32 leave alone."""
    starts, lengths = _runs(rises)
    # The file's ends cut two runs short.
    starts, lengths, new = starts[1:-1], lengths[1:-1], new[: starts.max(initial=0)]
    return _distinctive(mix(lengths), _SWINGS, starts, new, fewest_changes=_SWINGS // 3)


def _schedule(times: Times, values: Floats, new: Flags) -> Hashes:
    """Of when a column with few states switches. A regular one is known by nothing else."""
    starts, _ = _runs(values)
    if len(starts) <= _RUNS or len(np.unique(values[starts[:4_096]])) > _MOST_STATES:
        return np.empty(0, np.uint64)
    rises = (values[starts[1:]] > values[starts[:-1]]).astype(np.uint64)
    hashes = _windows(mix(mix(times[starts[1:]].view(np.uint64)) + rises), _RUNS)
    # Two columns that both change at every step have only their directions to tell them apart.
    is_slow = starts[_RUNS:] - starts[1 : 1 - _RUNS] > 1.5 * _RUNS
    kept: Flags = is_slow & (hashes % _KEPT_ONE_IN == 0)
    kept &= _hold(new[starts[1:]], np.arange(len(rises)), _RUNS)
    return hashes[kept]


def _runs(values: Floats | Flags) -> tuple[NDArray[np.intp], Hashes]:
    starts = np.flatnonzero(np.r_[True, values[1:] != values[:-1]][: len(values)])
    return starts, np.diff(starts, append=len(values)).astype(np.uint64)


def _distinctive(
    runs: Hashes,
    width: int,
    starts: NDArray[np.intp],
    new: Flags,
    fewest_changes: int = _FEWEST_CHANGES,
) -> Hashes:
    if len(runs) < width:
        return np.empty(0, np.uint64)
    hashes = _windows(runs, width)
    # Plain alternation, as of a flag for day and night, is common to unrelated files.
    changes = np.r_[0, np.cumsum(runs[2:] != runs[:-2])]
    varied = changes[width - 2 :] - changes[: len(hashes)] >= fewest_changes
    kept = varied & (hashes % _KEPT_ONE_IN == 0)
    # A stretch that keeps coming back, as of a calendar or a tariff, identifies no record.
    _, places, repeats = np.unique(hashes[kept], return_inverse=True, return_counts=True)
    kept[np.flatnonzero(kept)[repeats[places] > _MOST_REPEATS]] = False
    return np.asarray(hashes[kept & _hold(new, starts, width)])


def _windows(runs: Hashes, width: int) -> Hashes:
    """A hash of every `width` runs in a row, by doubling. The last two halves may overlap."""
    hashes, covered = runs, 1
    while covered < width:
        further = min(covered, width - covered)
        hashes = mix(mix(hashes[:-further]) + hashes[further:])
        covered += further
    return hashes


def _hold(new: Flags, starts: NDArray[np.intp], width: int) -> Flags:
    """Which windows hold a new row."""
    new_runs = np.r_[0, np.cumsum(np.logical_or.reduceat(new, starts))]
    return np.asarray(new_runs[width:] > new_runs[:-width])


def mix(words: Hashes) -> Hashes:
    for _ in range(2):
        words = (words ^ words >> np.uint64(32)) * np.uint64(0x9E3779B97F4A7C15)
    return words ^ words >> np.uint64(29)


def _signs(values: Floats) -> NDArray[np.int64]:
    """From the row before; 0 if it is level, or either is missing."""
    signs = np.zeros(values.shape, np.int64)
    signs[1:] = (values[1:] > values[:-1]) * 1 - (values[1:] < values[:-1])
    return signs


def directions_of(times: Times, values: Floats, new: Flags) -> Directions:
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


def have_moved(stored: Directions, times: Times, values: Floats, step: int) -> bool:
    """Whether the columns rise and fall as they did a few steps away, and no longer in place."""
    signs, reach = _signs(values), _FURTHEST_MOVE * step
    stored = stored[(stored[:, 0] > times[0] - reach) & (stored[:, 0] < times[-1] + reach)]
    then, columns, ways = stored[:: len(stored) // _KEPT + 1].T

    def agree(shift: int, fewest: int) -> bool:
        rows = times.searchsorted(then + shift).clip(max=len(times) - 1)
        agreed = signs[rows, columns] * ways * (times[rows] == then + shift)
        alike = (agreed > 0).sum()
        return bool(alike >= fewest and (agreed < 0).sum() <= _UNLIKE * alike)

    shifts = range(-reach, reach + 1, step)
    return not agree(0, 1) and any(agree(shift, _FEWEST_EACH_WAY) for shift in shifts)
