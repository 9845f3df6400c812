"""The gain of any set of sellers at any rung, predicted from their previews.

A decoded input is its true value times a reliability that the codebook gives, plus noise. So the
previews' covariances are corrected for attenuation once, and attenuated again for the rungs asked.
The true covariances are made a valid matrix, so that no set gains over 1.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Self

import numpy as np

from peer.base.types import Floats
from peer.kinds.columns.align import Places
from peer.kinds.columns.preview import Preview

# Finer levels may at most double a correlation, whatever a seller's table of levels claims.
_MOST_REFINEMENT = 2.0
# Times an input's sampling error, as a ridge. Without it, a chance difference between two like
# inputs would pass for a signal that only the pair holds.
_RIDGE = 0.25
# Two inputs that are never seen together are taken to be unrelated, as if on so many rows.
_PRIOR_ROWS = 100
# Like inputs are rounded to their levels alike, by this power of their correlation.
_ROUNDING_POWER = 7
_PRIOR_VARIANCES = np.geomspace(1e-6, 1e2, 33)
_TINY = 1e-9


@dataclass(frozen=True)
class _Attenuation:
    """What a rung does to inputs of variance 1."""

    reliability: Floats  # each one's correlation with its true value
    noise: Floats  # [input, input]: the covariance of the channel's noise
    left: float = 1  # the share of all that which a further noise, common to them all, leaves

    @classmethod
    def of(cls, preview: Preview, rung: float) -> Self:
        shown, sold = preview.books[preview.rung], preview.books[rung]
        if shown.joint and rung < preview.rung:
            # Its columns then move together, so that no mix of them can cancel the further noise.
            left = min(sold.kept.sum() / shown.kept.sum(), 1)
            return replace(cls.of(preview, preview.rung), left=left)
        most = shown.kept * (_MOST_REFINEMENT * sold.keep / shown.keep) ** 2
        # A seller with a finer step has its cells averaged, and some of their noise with them.
        spread = np.sqrt(1 - sold.noise * (1 - preview.shared.diagonal().max()))
        lag, column = np.divmod(np.arange(preview.novel.shape[1]), len(spread))
        noise = sold.shared_noise / np.outer(spread, spread)
        reliability = np.sqrt(np.minimum(sold.kept, most)) / spread
        noise = _among(preview.shared, lag) * _among(noise, column)
        return cls(reliability[column], noise)


def _together(sellers: Sequence[_Attenuation]) -> tuple[Floats, Floats, Floats]:
    """Their reliabilities, their noise, and what is left [input, input] within each seller."""
    reliability = np.concatenate([each.reliability for each in sellers])
    noise, start = np.zeros((len(reliability), len(reliability))), 0
    left = np.ones_like(noise)
    for each in sellers:
        own = slice(start, start + len(each.noise))
        noise[own, own], left[own, own], start = each.noise, each.left, own.stop
    return reliability, noise, left


class Gains:
    """Moments of all previews together. A set's gain reads only those of its own inputs."""

    def __init__(self, residual: Floats, previews: Sequence[Preview]) -> None:
        self._at = cache(lambda seller, rung: _Attenuation.of(previews[seller], rung))
        shown = [self._at(seller, preview.rung) for seller, preview in enumerate(previews)]
        self._reliability, self._noise, _ = _together(shown)
        ends = np.cumsum([preview.novel.shape[1] for preview in previews])
        self._inputs = np.split(np.arange(ends[-1]), ends[:-1])
        self._coverage = np.concatenate([preview.coverage for preview in previews])
        self._loadings = np.hstack([preview.loadings for preview in previews])
        novel, self._with_residual, self._rows = _covariances(residual, previews)
        self._signal = novel - self._noise

    def gain(self, rungs: Mapping[int, float]) -> float:
        """The share of the learner's loss that these sellers remove, each at its rung."""
        if not rungs:
            return 0.0
        reliability, noise, left = _together([self._at(*each) for each in rungs.items()])
        inputs = np.concatenate([self._inputs[seller] for seller in rungs])
        true = self._true
        covariance = _among(true, inputs) * np.outer(reliability, reliability)
        variance = covariance.diagonal() + 1 - reliability**2
        error = (reliability / self._reliability[inputs]) ** 2 / np.sqrt(self._rows[inputs])
        rounding = np.sqrt(np.maximum(1 - noise.diagonal() - reliability**2, 0))
        alike = _among(self._rounded_alike, inputs)
        covariance += noise + alike * np.outer(rounding, rounding)
        # An input that is missing from some future rows counts as a noisier one.
        variance /= np.maximum(self._coverage[inputs], _TINY)
        np.fill_diagonal(covariance, variance + _RIDGE * error + _TINY)
        target = true[-1, inputs] * reliability
        return _explained(covariance / left, target) / float(true[-1, -1])

    def similarity(self) -> Floats:
        """For each pair of sellers, the strongest correlation of their inputs before noise."""
        starts = [inputs[0] for inputs in self._inputs]
        highest, lowest = (
            pick.reduceat(pick.reduceat(self._correlations, starts), starts, axis=1)
            for pick in (np.maximum, np.minimum)
        )
        above = np.triu(np.where(highest >= -lowest, highest, lowest), 1)
        return np.asarray(above + above.T + np.eye(len(above)))

    @cached_property
    def _correlations(self) -> Floats:
        """Of the true values, whatever the own inputs explain of them."""
        spread = np.sqrt(np.maximum(1 - self._noise.diagonal(), _TINY))
        kept = self._reliability / spread
        levels = (self._signal + self._loadings.T @ self._loadings) / np.outer(spread, spread)
        levels = levels.clip(-1, 1)
        # Coarse levels weaken a faint correlation by what they keep, and a perfect one not at all.
        true = (levels**3 + (levels - levels**3) / np.outer(kept, kept)).clip(-1, 1)
        np.fill_diagonal(true, 1)
        return np.asarray(true)

    @cached_property
    def _rounded_alike(self) -> Floats:
        return self._correlations**_ROUNDING_POWER

    @cached_property
    def _true(self) -> Floats:
        """The covariances of the true values and, last, the residual, given the own inputs."""
        reliability = self._reliability
        explained = self._loadings / reliability
        true = np.ones((len(reliability) + 1, len(reliability) + 1))
        true[:-1, :-1] = self._correlations - explained.T @ explained
        signal = true[:-1, :-1] * np.outer(reliability, reliability)
        shrunk = _shrink(signal, self._with_residual, self._rows)
        true[-1, :-1] = true[:-1, -1] = shrunk / reliability
        # Sampling error leaves moments that no data has, so the nearest possible ones are taken.
        variances, axes = np.linalg.eigh(true)
        return np.asarray(axes * variances.clip(min=0) @ axes.T)


def _explained(covariance: Floats, target: Floats) -> float:
    """The variance that inputs explain, from their covariances with each other and the target."""
    try:
        np.linalg.cholesky(covariance)  # to tell that it is sound, ten times as fast as by its axes
    except np.linalg.LinAlgError:
        # Joint cells can leave a mix of inputs a variance below 0, and so any gain at all.
        # The most negative one shows how far off they may all be.
        variances, axes = np.linalg.eigh(covariance)
        return float(np.sum((target @ axes) ** 2 / np.maximum(variances, _TINY - variances[0])))
    return float(target @ np.linalg.solve(covariance, target))


def _among(matrix: Floats, places: Places) -> Floats:
    return matrix[places[:, None], places]


def _covariances(residual: Floats, previews: Sequence[Preview]) -> tuple[Floats, Floats, Floats]:
    """The novel parts' covariances, those with the residual, and each input's number of rows.

    Each pair is taken on the rows that both have.
    """
    rows = np.unique(np.concatenate([preview.rows for preview in previews]))
    width = sum(preview.novel.shape[1] for preview in previews)
    novel, seen = np.zeros((2, len(rows), width), np.float32)
    start = 0
    for preview in previews:
        place = np.searchsorted(rows, preview.rows), slice(start, start + preview.seen.shape[1])
        novel[place], seen[place] = preview.novel, preview.seen
        start = place[1].stop
    counts = (seen.T @ seen).astype(np.float64)
    own_counts = np.maximum(np.diag(counts), 1)
    apart = 1 - counts / np.minimum.outer(own_counts, own_counts)
    covariance = novel.T @ novel / (counts + _PRIOR_ROWS * apart)
    residual = residual[rows]
    with_residual = residual @ novel / np.sqrt(own_counts * (residual**2 @ seen) + _TINY)
    return covariance, with_residual, own_counts


def _shrink(signal: Floats, with_residual: Floats, rows: Floats) -> Floats:
    """The posterior mean of the covariances with the residual, under a fitted Gaussian prior.

    The prior is on the weights of the inputs' `signal`, as channel noise explains nothing. Unlike
    the raw figures, posterior means stay fair when the best of many sets is picked.
    """
    precision = np.sqrt(rows)
    effects = precision[:, None] * signal
    variances, axes = np.linalg.eigh(effects @ effects.T)
    seen = axes.T @ (precision * with_residual)
    spread = 1 + np.outer(_PRIOR_VARIANCES, variances.clip(min=0))
    misfit = (np.log(spread) + seen**2 / spread).sum(axis=1)
    return np.asarray(axes @ (seen * (1 - 1 / spread[misfit.argmin()])) / precision)
