"""One seller's preview set against the learner's training rows, and against dummies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Self

import numpy as np
from numpy.typing import NDArray

from peer.base.types import Floats
from peer.valuation.columns.align import Signal
from peer.valuation.columns.baseline import Baseline
from peer.valuation.columns.codes import Codebook

DUMMIES = 200
FEWEST_ROWS = 10
# Each stretch of a dummy has its own shift. One shift for all would keep a daily or yearly
# season in step, and a true neighbour would tie with it.
_STRETCHES = 24
_APPRAISED_LAGS = 4
_AT_ONCE = 2**17  # values of the dummies
_TINY = 1e-12


@dataclass(frozen=True)
class Preview:
    """A preview's inputs (lag by lag, then column by column) on the training rows that it meets.

    Each input is scaled to variance 1, and split into what the learner's own inputs explain
    (`loadings` on the baseline's controls) and the rest (`novel`).
    """

    books: Mapping[float, Codebook]
    rung: float
    coverage: Floats  # for each input, the share of future rows expected to have a true value
    rows: NDArray[np.intp]
    seen: NDArray[np.bool_]  # [row, input]
    novel: Floats  # [row, input]; zero where not seen
    loadings: Floats  # [control, input]
    shared: Floats  # [lag, lag]: the covariance of unit noise in the cells, after alignment


@dataclass(frozen=True)
class DummyTest:
    explained: float  # the share of the residual that the preview explains in sample
    dummies: Floats  # the same for each dummy
    error: float  # the standard error of `explained`

    @classmethod
    def pooled(cls, tests: Sequence[Self]) -> Self:
        """One test for all horizons, so that more of them give junk no more chances."""
        return cls(
            fmean(test.explained for test in tests),
            np.mean([test.dummies for test in tests], axis=0),
            fmean(test.error for test in tests),
        )

    @property
    def trust(self) -> float:
        """From 0 for a tie with the best dummy to 1 for twice its lead over the average one.

        One junk seller in 200 beats every dummy by luck, and then seldom by much.
        """
        average = self.dummies.mean()
        lead = (self.explained - average) / (self.dummies.max() - average + _TINY)
        return float(np.clip(lead - 1, 0, 1))


def align_preview(
    baseline: Baseline,
    signal: Signal,
    books: Mapping[float, Codebook],
    rung: float,
    coverage: Floats,
) -> Preview | None:
    """None if the preview meets too few training rows to be judged."""
    moments, own_step = baseline.moments(signal.delay), baseline.design.own.step
    start, stop = signal.span(moments, own_step)
    rows = np.flatnonzero((stop > start).any(axis=1))
    if len(rows) < FEWEST_ROWS:
        return None
    values = signal.read(moments[rows], own_step).reshape(len(rows), -1)
    seen = ~np.isnan(values)
    seen[:, seen.sum(axis=0) < FEWEST_ROWS] = False
    if not seen.any():
        return None
    novel = np.zeros_like(values)
    loadings = np.zeros((baseline.controls.shape[1], values.shape[1]))
    for index in np.flatnonzero(seen.any(axis=0)):
        here = seen[:, index]
        column = values[here, index] - values[here, index].mean()
        column /= max(column.std(), 1e-6)
        controls = baseline.controls[rows[here]]
        controls = controls - controls.mean(axis=0)
        fit = np.linalg.solve(controls.T @ controls + np.eye(len(loadings)), controls.T @ column)
        loadings[:, index] = fit
        novel[here, index] = column - controls @ fit
    return Preview(
        books=books,
        rung=rung,
        coverage=np.tile(coverage, moments.shape[1]),
        rows=rows,
        seen=seen,
        novel=novel,
        loadings=loadings,
        shared=_shared_noise(start[rows], stop[rows]),
    )


def against_dummies(baseline: Baseline, preview: Preview, rng: np.random.Generator) -> DummyTest:
    """Explain the residual from the preview, and then copies of it that are shifted in time."""
    rows, novel = preview.rows, preview.novel
    total, inputs = len(baseline.residual), novel.shape[1]
    stretch = np.arange(len(rows)) * _STRETCHES // len(rows)
    shifts = rng.integers(total // 20, total - total // 20, (DUMMIES + 1, _STRETCHES))
    shifts[0] = 0
    # Inputs at distant lags see different rows, and each counts as if it saw them all.
    weight = np.sqrt(len(rows) / np.maximum(preview.seen.sum(axis=0), 1))
    system = novel.T @ novel + (0.01 * len(rows) + 4 * inputs) * np.eye(inputs)
    whitened = novel @ np.linalg.inv(np.linalg.cholesky(system)).T * weight
    twice, shares = np.tile(baseline.residual, 2), []
    for some in np.array_split(shifts, min(len(shifts), 1 + len(shifts) * len(rows) // _AT_ONCE)):
        shifted = twice.take(rows + some.take(stretch, axis=1))
        fits = shifted @ whitened
        shares.append(np.vecdot(fits, fits) / (np.vecdot(shifted, shifted) + _TINY))
    explained = np.concatenate(shares)
    residual = baseline.residual[rows]
    fitted = whitened @ (residual @ whitened)
    influence = residual**2 * (1 - explained[0]) - (residual - fitted) ** 2
    sums = np.bincount(stretch, influence - influence.mean())
    error = np.sqrt(sums @ sums) / (residual @ residual + _TINY)
    return DummyTest(
        float(explained[0]), explained[1:], float(np.hypot(error, explained[1:].std()))
    )


def strongest_lags(baseline: Baseline, preview: Preview) -> Preview:
    """Keep a few lags. Short runs show too little of how many lags vary together."""
    lags = len(preview.shared)
    links = (baseline.residual[preview.rows] @ preview.novel) ** 2 / (preview.seen.sum(axis=0) + 1)
    kept = np.sort(np.argsort(-links.reshape(lags, -1).sum(axis=1))[:_APPRAISED_LAGS])
    inputs = np.arange(len(links)).reshape(lags, -1)[kept].ravel()
    rows = np.flatnonzero(preview.seen[:, inputs].any(axis=1))
    return replace(
        preview,
        coverage=preview.coverage[inputs],
        rows=preview.rows[rows],
        seen=preview.seen[np.ix_(rows, inputs)],
        novel=preview.novel[np.ix_(rows, inputs)],
        loadings=preview.loadings[:, inputs],
        shared=preview.shared[np.ix_(kept, kept)],
    )


def _shared_noise(start: NDArray[np.int64], stop: NDArray[np.int64]) -> Floats:
    """Means over several cells have less noise, and lags that read one cell have the same."""
    cells = stop - start
    lags = cells.shape[1]
    shared = np.zeros((lags, lags))
    for lag in range(lags):
        both = (cells > 0) & (cells[:, [lag]] > 0)
        same = both & (stop == stop[:, [lag]])
        shared[lag] = (same / np.maximum(cells, 1)).sum(axis=0) / np.maximum(both.sum(axis=0), 1)
    return (shared + shared.T) / 2
