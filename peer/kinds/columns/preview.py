"""A listing's preview, or what is held of it, set against the learner's errors and against dummies.

The training rows are cut into stretches. A dummy is the errors with the signs of some stretches
turned over. It keeps their memory, their seasons and their bursts, and loses only their link with
the listing. Each stretch's mean is taken out first, or two unrelated trends would pass.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from peer.base.types import Floats
from peer.kinds.columns.align import Places, Signal
from peer.kinds.columns.codes import Codebook
from peer.kinds.columns.fitting import OwnModel
from peer.kinds.evidence import DUMMIES, dummies_beaten
from peer.models.linear import patterns

FEWEST_ROWS = 10
_STRETCHES = 32  # few enough that each outlasts the errors' memory
_APPRAISED_LAGS = 4
_NEAREST_LAGS = 2  # these are also tested by themselves, so that many others cannot hide them
_MOST_JOINT_TERMS = 64
_RIDGE = 0.01  # of a term's variance
_MOST_CELLS = 2**23
_TINY = 1e-12


@dataclass(frozen=True)
class Preview:
    """The strongest inputs (lag by lag, then column by column) on the training rows that they meet.

    Each input is scaled to variance 1, and split into what the learner's own inputs explain
    (`loadings` on its controls) and the rest (`novel`).
    """

    books: Mapping[float, Codebook]
    rung: float
    coverage: Floats  # for each input, the share of future rows expected to have a true value
    rows: Places
    seen: NDArray[np.bool_]  # [row, input]
    novel: Floats  # [row, input]; zero where not seen
    loadings: Floats  # [control, input]
    shared: Floats  # [lag, lag]: the covariance of unit noise in the cells, after alignment


@dataclass(frozen=True)
class HorizonFit:
    """What the cells show of one horizon. Shares are of the own model's squared error."""

    preview: Preview
    statistics: Floats  # [1 + dummy, statistic]; the first row is of the true errors
    met: float  # the share of the training rows in the listing's range that have a value
    straight: float  # what its strongest inputs explain, less what they would by chance
    curved: float  # what their curves add to that
    error: float  # the standard error of the two together


def examine(
    alone: OwnModel,
    signal: Signal,
    lags: Sequence[int],
    books: Mapping[float, Codebook],
    rung: float,
    coverage: Floats,
) -> HorizonFit | None:
    """None if the signal meets too few training rows to be judged."""
    columns = signal.values.shape[1]
    stride = 1 + len(alone.times) * len(lags) * columns // _MOST_CELLS | 1
    rows = np.arange(0, len(alone.times), stride)
    values = alone.inputs.bought(alone.own, signal, lags, alone.times[rows])
    seen = ~np.isnan(values)
    seen[:, seen.sum(axis=0) < FEWEST_ROWS] = False
    if not seen.any():
        return None
    meets = seen.any(axis=1)
    met = float(seen.sum(axis=0).max() * stride / len(alone.times))
    rows, values, seen = rows[meets], values[meets], seen[meets]
    # Terms [power, row, input]. With more than two levels, a square and a cube show any curve.
    powers = 3 if books[rung].levels > 2 else 1
    terms, loadings = _terms(values, seen, alone.controls[rows], powers)
    errors, starts = _within_stretches(alone.residual, rows)
    sums = _sums(terms * errors[:, None], starts)
    # One wild stretch, such as a heat wave, would decide every dummy. Its signs play no part here.
    sizes = _sums(errors[:, None] ** 2, starts) / np.maximum(np.diff(starts), 1)[:, None]
    even = sums / (sizes + sizes.mean() / 2 + _TINY)
    nearest = even[0, :, : _NEAREST_LAGS * columns]
    found = [_statistics(part) for part in (nearest, *even[:2])]

    links = np.sum(sums.sum(axis=1) ** 2, axis=0) / (seen.sum(axis=0) + 1)
    kept = np.sort(np.argsort(-links.reshape(len(lags), -1).sum(axis=1))[:_APPRAISED_LAGS])
    inputs = np.arange(len(links)).reshape(len(lags), -1)[kept].ravel()

    def explained(some: Floats, among: Places | slice) -> Floats:
        return _joint(np.hstack([*some[..., among]]), seen[:, among], errors, starts)

    straight = explained(terms[:1], inputs)
    whole = explained(terms, inputs) if powers > 1 else straight
    # A joint fit shows what no term does alone, such as the change from one lag to the next.
    together = np.zeros(len(whole))
    if terms.size <= _MOST_JOINT_TERMS * len(rows):
        together = explained(terms, slice(None)) if len(kept) < len(lags) else whole
    linear, total = (each[0] - each[1:].mean() for each in (straight, whole))
    # The dummies of a true link hold a stretch's worth of it, which is not chance.
    chance = max(whole[1:].mean() - max(total, 0) / (len(starts) - 1), whole[1:].mean() / 4)
    error = np.sqrt(2 * max(total, 0) * chance / len(inputs) + whole[1:].var())

    here = seen[:, inputs].any(axis=1)
    strongest = np.array(lags)[kept].tolist()
    moments = alone.inputs.moments(alone.own, signal, strongest, alone.times[rows[here]])
    preview = Preview(
        books=books,
        rung=rung,
        coverage=np.tile(coverage, len(kept)),
        rows=rows[here],
        seen=seen[here][:, inputs],
        novel=terms[0][here][:, inputs],
        loadings=loadings[:, inputs],
        shared=_shared_noise(*signal.span(moments, alone.own)),
    )
    curved = max(total - max(linear, 0), 0)
    return HorizonFit(
        preview, np.column_stack([*found, together]), met, linear, curved, float(error)
    )


def beaten(statistics: Floats) -> int:
    """The dummies beaten, in one test for all [horizon, target], so that junk has no more chances.

    A listing may serve one target, or all a little. Each dummy, too, is judged by whichever
    statistic flatters it most.
    """
    targets = statistics.mean(axis=0)
    roots = np.sqrt(np.hstack([*targets, targets.mean(axis=0)]))
    return dummies_beaten(((roots - roots.mean(axis=0)) / (roots.std(axis=0) + _TINY)).max(axis=1))


@cache
def _signs(stretches: int) -> Floats:
    """[1 + dummy, stretch]. The first row stands for the true errors."""
    turned = np.random.default_rng(stretches).choice([-1.0, 1.0], (DUMMIES, stretches))
    return np.vstack([np.ones(stretches), turned])


def _statistics(sums: Floats) -> Floats:
    """[1 + dummy, statistic], from each stretch's sums of products [stretch, term].

    The best term finds one good lag among hundreds, and their sum many weak ones.
    """
    squares = (_signs(len(sums)) @ sums) ** 2 / (np.sum(sums**2, axis=0) + _TINY)
    return np.column_stack([squares.max(axis=1), squares.sum(axis=1)])


def _terms(
    values: Floats, seen: NDArray[np.bool_], controls: Floats, powers: int
) -> tuple[Floats, Floats]:
    """Each power of each input, less what the controls and its lower powers explain."""
    terms = np.zeros((powers, values.shape[1], len(values)))
    loadings = np.zeros((controls.shape[1], values.shape[1]))
    for inputs, here in patterns(seen.T):
        if not here.any():
            continue
        known = controls[here] - controls[here].mean(axis=0)
        project = np.linalg.solve(known.T @ known + np.eye(len(loadings)), known.T)
        lower: list[Floats] = []
        for power in range(powers):
            term = lower[0] * lower[-1] if lower else values[:, inputs][here]
            term = term - term.mean(axis=0)
            for other in lower:
                term -= other * np.mean(other * term, axis=0)
            spread = term.std(axis=0)
            lower.append(term / np.where(spread > 1e-6, spread, np.inf))
            fit = project @ lower[-1]
            terms[power][np.ix_(inputs, here)] = (lower[-1] - known @ fit).T
            if not power:
                loadings[:, inputs] = fit
    return terms.swapaxes(1, 2), loadings


def _within_stretches(residual: Floats, rows: Places) -> tuple[Floats, Places]:
    """The errors at these rows, less their stretches' means, and where each stretch starts."""
    count = int(np.clip((rows[-1] + 1 - rows[0]) // 2, 1, _STRETCHES))
    edges = rows[0] + np.arange(count + 1) * (rows[-1] + 1 - rows[0]) // count
    means = np.add.reduceat(residual[: edges[-1]], edges[:-1]) / np.diff(edges)
    starts = np.searchsorted(rows, edges)
    return residual[rows] - np.repeat(means, np.diff(starts)), starts


def _sums(products: Floats, starts: Places) -> Floats:
    """[..., stretch, term]"""
    sums: Floats = np.add.reduceat(products, starts[:-1], axis=-2)
    sums[..., starts[:-1] == starts[1:], :] = 0  # it takes one row for an empty stretch
    return sums


def _joint(terms: Floats, seen: NDArray[np.bool_], errors: Floats, starts: Places) -> Floats:
    """The share of the errors that the terms explain together, and then each dummy's.

    The terms are [row, power and input], and `seen` is [row, input].
    """
    rows, count = terms.shape
    # Inputs at distant lags see different rows, and each counts as if it saw them all.
    weight = np.resize(np.sqrt(rows / np.maximum(seen.sum(axis=0), 1)), count)
    system = terms.T @ terms + _RIDGE * rows * np.eye(count)
    whiten = np.linalg.inv(np.linalg.cholesky(system)).T * weight
    fits = _signs(len(starts) - 1) @ (_sums(terms * errors[:, None], starts) @ whiten)
    return np.asarray(np.vecdot(fits, fits) / (errors @ errors + _TINY))


def _shared_noise(start: Places, stop: Places) -> Floats:
    """Means over several cells have less noise, and lags that read one cell have the same."""
    cells = stop - start
    lags = cells.shape[1]
    shared = np.zeros((lags, lags))
    for lag in range(lags):
        both = (cells > 0) & (cells[:, [lag]] > 0)
        same = both & (stop == stop[:, [lag]])
        shared[lag] = (same / np.maximum(cells, 1)).sum(axis=0) / np.maximum(both.sum(axis=0), 1)
    return (shared + shared.T) / 2
