"""What a capable learner makes of a noised column: smoothing, as learnt from some true values.

Each stretch of time is guessed by a model that saw the truth of the other stretches only.
"""

import numpy as np
from numpy.typing import NDArray

from peer.base.types import Floats, Times
from peer.base.zones import DAY

_STRETCHES, _FOLDS = 12, 3
_NEAR = 2  # steps on each side
_MEMORIES = (2, 5, 12, 36, 120, 400, 1_500, 10_000)  # in steps
_CYCLES = ((DAY, 48), (7 * DAY, 168))  # each length, and its parts
_MOST_TRAINING_ROWS = 12_000
_FEWEST_FOR_TREES = 100
_FEWEST_PERIODS = 6
_FEWEST_GAPS = 0.01  # of the steps


def guess(
    scores: Floats,
    column: int,
    truth: Floats,
    times: Times,
    gaps: NDArray[np.bool_],
    *,
    are_changes: bool,
) -> Floats:
    """The column's values, from all decoded columns [row, column], with NaN where none came.

    `gaps` [row, pattern] are public, and values are often unusual at one or beside it.
    """
    from sklearn.ensemble import HistGradientBoostingRegressor
    from sklearn.linear_model import Ridge

    known = np.flatnonzero(~np.isnan(truth))
    reach = (np.abs(truth[known]).max() if len(known) else 0) or 1.0  # so that no square overflows
    if len(known) < _STRETCHES or not np.ptp(truth[known] / reach):
        return truth
    inputs, target = _inputs(scores, column, times, are_changes=are_changes), truth / reach
    gaps = gaps[:, gaps.any(axis=0)]
    inputs = np.column_stack([*(np.roll(gaps, lag, 0) for lag in (-1, 0, 1)), inputs])
    folds = np.arange(len(known)) * _STRETCHES // len(known) % _FOLDS
    guesses = np.full((2, len(truth)), np.nan)
    for fold in range(_FOLDS):
        taught, guessed = known[folds != fold], known[folds == fold]
        taught = taught[:: 1 + len(taught) // _MOST_TRAINING_ROWS]
        line = Ridge(1).fit(inputs[taught], target[taught]).predict(inputs)
        guesses[:, guessed] = line[guessed]
        if len(taught) >= _FEWEST_FOR_TREES:
            # Trees would take a profile for a clock, and recall the truth that they were shown.
            both = np.column_stack([inputs[:, : -len(_CYCLES)], line])
            trees = HistGradientBoostingRegressor(
                learning_rate=0.2, max_iter=25, max_leaf_nodes=15, max_bins=63, early_stopping=False
            )
            guesses[1, guessed] = trees.fit(both[taught], target[taught]).predict(both[guessed])
    return np.asarray(reach * guesses[np.nansum((guesses - target) ** 2, axis=1).argmin()])


def _inputs(scores: Floats, column: int, times: Times, *, are_changes: bool) -> Floats:
    from scipy.signal import lfilter

    seen = ~np.isnan(scores[:, column])
    own = np.nan_to_num(scores[:, column] - scores[seen, column].sum() / max(seen.sum(), 1))
    padded = np.pad(own, _NEAR)
    inputs = [*np.nan_to_num(scores).T, *(padded[at:][: len(own)] for at in range(2 * _NEAR + 1))]

    def sums(values: Floats, memory: int) -> tuple[Floats, Floats]:
        """Fading sums of what came up to each row, and after it."""
        fade = [1, 1 / memory - 1]
        return lfilter([1], fade, values), np.r_[lfilter([1], fade, values[:0:-1])[::-1], 0]

    # A longer memory would only be a clock, by which the model recalls the truth that it was shown.
    for memory in (steps for steps in _MEMORIES if steps < max(len(own) / 20, 40)):
        before, after = sums(own, memory)
        weight = np.add(*sums(seen * 1.0, memory)) + 1
        inputs.append((before + after) / weight)
        if are_changes:  # a level shows in the changes before less those after, and in their size
            inputs += [(before - after) / memory**0.5, np.add(*sums(np.abs(own), memory)) / weight]
    for period, parts in _CYCLES:  # a learner knows each row's time, and can average by the clock
        phases = times % period * parts // period
        profile = np.bincount(phases, own, parts) / (np.bincount(phases, seen, parts) + 1)
        inputs.append((profile.cumsum() if are_changes else profile)[phases])
    return np.column_stack(inputs).astype(np.float32)


def shares(times: Times, step: int, truth: Floats, guessed: Floats) -> dict[str, float]:
    """The share of the variance recovered: of the values, and of days' and months' means."""
    known = ~np.isnan(truth)
    reach = np.abs(truth[known]).max(initial=0) or 1.0
    pair = np.array([truth[known], guessed[known]]) / reach
    found = {"values": _explained(*pair)}
    for what, unit, longest in (("daily means", "D", DAY // 2), ("monthly means", "M", 14 * DAY)):
        periods = times[known].astype("M8[us]").astype(f"M8[{unit}]")
        _, members, sizes = np.unique(periods, return_inverse=True, return_counts=True)
        whole = 2 * sizes >= np.median(sizes) if len(sizes) else sizes
        if step <= longest and whole.sum() >= _FEWEST_PERIODS:
            found[what] = _explained(*((np.bincount(members, v) / sizes)[whole] for v in pair))
    return found


def with_gaps(truth: Floats, guessed: Floats, absent: int) -> float | None:
    """The share recovered if each empty cell and `absent` row is a 0. None if there are few."""
    known = ~np.isnan(truth)
    gaps = absent + np.count_nonzero(~known)
    if not known.any() or gaps < _FEWEST_GAPS * (len(truth) + absent):
        return None
    values, guesses = np.array([truth[known], guessed[known]]) / (np.abs(truth[known]).max() or 1)
    variance = values @ values - values.sum() ** 2 / (len(values) + gaps)
    return max(1 - float(np.sum((values - guesses) ** 2) / variance), 0.0) if variance else 1.0


def _explained(truth: Floats, guessed: Floats) -> float:
    """A constant counts as recovered: the levels give it away."""
    error, variance = (
        np.sum((truth - guessed) ** 2),
        np.sum((truth - truth.sum() / max(len(truth), 1)) ** 2),
    )
    return max(1 - float(error / variance), 0.0) if variance > 1e-24 * len(truth) else 1.0
