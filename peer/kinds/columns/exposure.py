"""Measuring exposure: a trial draw of the seller's own columns, and a learner's best guess at them.

The trial has noise of its own and goes nowhere, so it spends no privacy.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from peer import ladder
from peer.base.types import Floats, Times
from peer.base.zones import DAY
from peer.data.series import Series
from peer.kinds.columns.codes import Runs, Scheme, newest
from peer.kinds.columns.coding import Coding
from peer.kinds.selling import Exposed, Exposure, Recovery
from peer.privacy.response import EMPTY

_MOST_ROWS = 2**19  # the latest: a year of minutes
# What changes give away of a slow swing depends on how the noise happens to add up.
_TRIALS_OF_CHANGES = 5
_WORTH_TELLING = 0.1  # by which the worst trial may exceed the middle one

# Each stretch of time is guessed by a model that saw the truth of the other stretches only.
_STRETCHES, _FOLDS = 12, 3
_MEMORIES = (2, 5, 12, 36, 120, 400, 1_500, 10_000)  # in steps
_CYCLES = ((DAY, 48), (7 * DAY, 168))  # each length, and its parts
_MOST_TRAINING_ROWS = 12_000
_FEWEST_FOR_TREES = 100
_FEWEST_PERIODS = 6
_FEWEST_GAPS = 0.01  # of the steps


def measure(scheme: Scheme, series: Series, cap: float, preview: float) -> Exposure:
    series = replace(series, times=series.times[-_MOST_ROWS:], values=series.values[-_MOST_ROWS:])
    trials = _TRIALS_OF_CHANGES if scheme.changes else 1
    found = [_trial(scheme, series, cap, preview) for _ in range(trials)]
    columns = [_typical(column) for column in zip(*found, strict=True)]
    as_changes = None
    if not scheme.changes and not series.categories:
        worst = max(columns, key=_most)
        other = newest(joint=scheme.joint, changes=True)
        (as_changes,) = _trial(other, series, cap, 0, only=worst.name)
    return Exposure(series.times, columns, as_changes)


def _typical(trials: Sequence[Exposed]) -> Exposed:
    middle = sorted(trials, key=_most)[len(trials) // 2]
    previews = [trial.preview for trial in trials if trial.preview]
    return replace(
        middle,
        cap=_summed_up(middle.cap, [trial.cap for trial in trials]),
        preview=middle.preview and _summed_up(middle.preview, previews),
    )


def _summed_up(shown: Recovery, trials: Sequence[Recovery]) -> Recovery:
    """Each figure's median, and its worst where that is well above."""
    shares, worst = {}, {}
    for what in shown.shares:
        found = sorted(trial.shares[what] for trial in trials)
        shares[what] = found[len(found) // 2]
        if found[-1] - shares[what] > _WORTH_TELLING:
            worst[what] = found[-1]
    return replace(shown, shares=shares, worst=worst)


def _most(column: Exposed) -> float:
    return max(column.cap.shares.values())


def _trial(
    scheme: Scheme, series: Series, cap: float, preview: float, only: str | None = None
) -> list[Exposed]:
    coding = Coding.found(scheme, series)
    records = coding.records(series)
    codes = coding.draw(records, cap)
    truths = series.values if scheme.changes else coding.sets[0].outputs(records)
    # Which cells are empty, and which times have no row, is public.
    late = np.r_[0, series.times[1:] - series.calendar.shift(series.times[:-1], 1)]
    skipped = np.maximum(np.rint(late / series.step), 0)
    absent = int(skipped.sum())
    gaps = np.column_stack([np.isnan(series.values), skipped > 0])
    hidden = np.ones(len(records), bool)
    hidden[Runs.of(series.step, len(records)).preview_rows(series.times)] = False

    def seen(rung: float, *, is_preview: bool) -> Floats:
        own = codes[ladder.LADDER.index(rung)]
        own = np.where(hidden[:, None], EMPTY, own) if is_preview else own
        return coding.decoder(rung).refitted(own).decode(own)

    def recovered(rung: float, scores: Floats, at: int) -> Recovery:
        truth, times = truths[:, at], series.times
        guess = _guess(scores, at, truth, times, gaps, are_changes=scheme.changes)
        shares = _shares(times, series.step, truth, guess)
        return Recovery(rung, guess, shares, with_gaps=with_gaps(truth, guess, absent))

    sold, shown = seen(cap, is_preview=False), seen(preview or cap, is_preview=True)
    return [
        Exposed(
            name,
            truths[:, at],
            recovered(cap, sold, at),
            recovered(preview, shown, at) if preview else None,
        )
        for at, name in enumerate(coding.names)
        if only in (None, name)
    ]


def _guess(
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
    inputs = list(np.nan_to_num(scores).T)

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


def _shares(times: Times, step: int, truth: Floats, guessed: Floats) -> dict[str, float]:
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
