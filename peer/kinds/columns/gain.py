"""The gain of any set of sellers at any rung, predicted from their previews."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Self

import numpy as np

from peer.base.types import Floats
from peer.kinds.columns.align import Places
from peer.kinds.columns.preview import Preview
from peer.ladder import LADDER

# Finer levels may at most double a correlation, whatever a seller's table of levels claims.
_MOST_REFINEMENT = 2.0
_PRIOR_VARIANCES = np.geomspace(1e-6, 1e2, 33)
_ASSUMED_ROWS = 100
_TINY = 1e-9
_PAIRS_AT_ONCE = 2**13  # whose terms stay in the processor's cache


@dataclass(frozen=True)
class _Sold:
    """Inputs as they would be delivered, each seller's at its own rung."""

    # How much more each correlates with anything else than in the preview.
    lift: Floats
    hermite: Floats  # [input, power]
    noise: Floats  # [input, input]

    @classmethod
    def of(cls, preview: Preview, rung: float) -> Self:
        shown, sold = preview.books[preview.rung], preview.books[rung]
        # The variance of each column's mean over a step, where one cell's is 1.
        averaged = 1 - preview.shared.diagonal().max()
        before, spread = np.sqrt(1 - shown.noise * averaged), np.sqrt(1 - sold.noise * averaged)
        lift = np.minimum(
            np.sqrt(sold.kept / shown.kept), _MOST_REFINEMENT * sold.keep / shown.keep
        )
        lag, column = np.divmod(np.arange(preview.novel.shape[1]), len(spread))
        share = sold.shared_noise / (spread[:, None] * spread)
        noise = _among(preview.shared, lag) * _among(share, column)
        return cls(
            (lift * before / spread)[column], (sold.hermite / spread[:, None])[column], noise
        )

    @classmethod
    def together(cls, sellers: Sequence[Self]) -> Self:
        lift = np.concatenate([each.lift for each in sellers])
        noise, start = np.zeros((len(lift), len(lift))), 0
        for each in sellers:
            own = slice(start, start + len(each.lift))
            noise[own, own], start = each.noise, own.stop
        return cls(lift, np.concatenate([each.hermite for each in sellers]), noise)


class Gains:
    """Moments of all previews together. A set's gain reads only those of its own inputs."""

    def __init__(self, residual: Floats, previews: Sequence[Preview]) -> None:
        self._previews = previews
        self._sold = cache(lambda seller, rung: _Sold.of(previews[seller], rung))
        self._widths = np.array([preview.novel.shape[1] for preview in previews])
        self._starts = self._widths.cumsum() - self._widths
        self._coverage = np.concatenate([preview.coverage for preview in previews])
        loadings = np.hstack([preview.loadings for preview in previews])
        self._explained = loadings.T @ loadings
        novel, self._measured, self._with_residual, self._rows = _correlations(residual, previews)
        self._shown = _Sold.together([self._sold(i, p.rung) for i, p in enumerate(previews)])
        self._signal = novel - self._shown.noise
        self._latent = _invert_series(self._shown.hermite, self._signal + self._explained)

    def gain(self, rungs: Mapping[int, float]) -> float:
        """The share of the learner's loss that these sellers remove, each at its rung.

        A lower rung is a noisier copy of a higher, so whatever more it seems to add is error.
        """
        if not rungs:
            return 0.0
        clearest = dict.fromkeys(rungs, max(rungs.values()))
        return min(map(self._gain, [rungs] if rungs == clearest else [rungs, clearest]))

    def _gain(self, rungs: Mapping[int, float]) -> float:
        sellers = sorted(rungs)
        parts, kept = zip(*(self._taken(seller, rungs[seller]) for seller in sellers), strict=True)
        sold, widths = _Sold.together(parts), self._widths[sellers]
        owners = np.repeat(np.arange(len(sellers)), widths)
        inputs = np.arange(len(owners)) + (self._starts[sellers] + widths - widths.cumsum())[owners]
        joint = self._joint(sold, inputs, self._linear)
        # A difference between inputs that is below their sampling error is not to be relied on.
        doubt = 0.25 * sold.lift**2 / np.sqrt(self._rows[inputs]) + _TINY
        # Half of that doubt goes towards any repair, so that few sets need one.
        joint += _repair(joint + np.diag(np.append(doubt / 2, 0)))
        joint[:-1, :-1] += sold.noise
        variance = joint.diagonal()[:-1] / np.maximum(self._coverage[inputs], _TINY) + doubt
        np.fill_diagonal(joint[:-1, :-1], variance)
        if min(kept) < 1:
            fade, owners = np.sqrt([*kept, 1]), np.append(owners, len(sellers))
            joint *= np.where(owners[:, None] == owners, 1, np.outer(fade[owners], fade[owners]))
        target = joint[-1, :-1]
        return float(target @ np.linalg.solve(joint[:-1, :-1], target) / joint[-1, -1])

    def similarity(self) -> Floats:
        """For each pair of sellers, the strongest correlation of their inputs before noise."""
        # Where previews seldom meet, a correlation is part guess and part luck.
        evident = self._latent * self._measured**2
        highest, lowest = (
            pick.reduceat(pick.reduceat(evident, self._starts), self._starts, axis=1)
            for pick in (np.maximum, np.minimum)
        )
        above = np.triu(np.where(highest >= -lowest, highest, lowest), 1)
        return np.asarray(above + above.T + np.eye(len(above)))

    def _taken(self, seller: int, rung: float) -> tuple[_Sold, float]:
        """Below its preview, a joint code is taken as that preview, of which only a share is kept.

        Its columns then move together, so they cannot each keep their own link with the residual.
        """
        books, shown = self._previews[seller].books, self._previews[seller].rung
        if rung >= shown or not books[rung].joint:
            return self._sold(seller, rung), 1
        return self._sold(seller, shown), min(books[rung].kept.sum() / books[shown].kept.sum(), 1)

    @cached_property
    def _linear(self) -> Floats:
        """The part of the moments that grows with the inputs' lifts. The residual comes last.

        Many sellers' sampling errors show in their moments together, though not in those of a few.
        So all are repaired at once, at the rung whose noise hides the least.
        """
        inputs = np.arange(len(self._explained))
        linear = np.ones((len(inputs) + 1, len(inputs) + 1))
        linear[:-1, :-1] = -self._explained
        linear[-1, :-1] = linear[:-1, -1] = _shrink(
            self._signal, self._shown.noise, self._with_residual, self._rows
        )
        if len(self._previews) > 1:
            sellers = range(len(self._previews))
            clearest = _Sold.together([self._sold(each, LADDER[-1]) for each in sellers])
            lift = np.append(clearest.lift, 1)
            linear += _repair(self._joint(clearest, inputs, linear)) / np.outer(lift, lift)
        return linear

    def _joint(self, sold: _Sold, inputs: Places, linear: Floats) -> Floats:
        """The covariances of the inputs' signal and the residual, given the own inputs."""
        signal = _series(sold.hermite, _among(self._latent, inputs))
        np.fill_diagonal(signal, 1 - sold.noise.diagonal())
        lift = np.append(sold.lift, 1)
        joint: Floats = _among(linear, np.append(inputs, -1)) * lift[:, None] * lift
        joint[:-1, :-1] += signal
        return joint


def _among(matrix: Floats, places: Places) -> Floats:
    return matrix[places[:, None], places]


def _repair(moments: Floats) -> Floats | float:
    """What to add where sampling error has left moments that no data has, and gains above 1."""
    with suppress(np.linalg.LinAlgError):
        np.linalg.cholesky(moments)
        return 0
    variances, axes = np.linalg.eigh(moments)
    lacking = axes[:, variances < 0] * np.sqrt(-variances[variances < 0])
    return np.asarray(lacking @ lacking.T)


def _correlations(residual: Floats, previews: Sequence[Preview]) -> tuple[Floats, ...]:
    """The novel parts' covariances, how far each is measured, those with the residual, and rows.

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
    products = (novel.T @ novel).astype(np.float64)
    variance = np.diag(products) / own_counts
    residual = residual[rows]
    with_residual = residual @ novel / np.sqrt(own_counts * (residual**2 @ seen) + _TINY)
    # Inputs that are seldom seen together are taken to be alike only through the residual.
    assumed = np.outer(with_residual, with_residual)
    doubted = _ASSUMED_ROWS * (1 - counts / np.minimum.outer(own_counts, own_counts))
    covariance = (products + doubted * assumed) / (counts + doubted)
    np.fill_diagonal(covariance, variance)
    return covariance, counts / (counts + doubted), with_residual, own_counts


def _shrink(signal: Floats, noise: Floats, with_residual: Floats, rows: Floats) -> Floats:
    """The posterior mean of the covariances with the residual, under a fitted Gaussian prior.

    The prior is on the weights of the inputs' `signal`, as channel noise explains nothing. Unlike
    the raw figures, posterior means stay fair when the best of many sets is picked.
    """
    strengths, axes = np.linalg.eigh(signal)
    root = axes * strengths.clip(min=0)
    errors, axes = np.linalg.eigh(root @ axes.T + noise)
    whiten = axes.T / np.sqrt(errors.clip(min=0.01))[:, None] * np.sqrt(rows)
    effects = whiten @ root
    variances, axes = np.linalg.eigh(effects @ effects.T)
    seen = axes.T @ whiten @ with_residual
    spread = 1 + np.outer(_PRIOR_VARIANCES, variances.clip(min=0))
    misfit = (np.log(spread) + seen**2 / spread).sum(axis=1)
    return np.linalg.solve(whiten, axes @ (seen * (1 - 1 / spread[misfit.argmin()])))


def _series(hermite: Floats, latent: Floats) -> Floats:
    """The correlations that these latent ones show as, with 0 on the diagonal."""
    shown = np.zeros_like(latent)
    for pairs, terms in _pair_terms(hermite):
        shown[pairs] = _polynomial(terms, np.ascontiguousarray(latent[pairs]))
    return _mirrored(shown)


def _invert_series(hermite: Floats, correlation: Floats) -> Floats:
    """By bisection, the latent correlations that would show as these."""
    latent = np.zeros_like(correlation)
    for pairs, terms in _pair_terms(hermite):
        found = np.zeros(terms.shape[1:])
        for halving in range(1, 12):
            found += np.sign(correlation[pairs] - _polynomial(terms, found)) / 2**halving
        latent[pairs] = found
    return _mirrored(latent)


def _pair_terms(hermite: Floats) -> Iterator[tuple[tuple[slice, slice], Floats]]:
    """Blocks that cover the pairs above the diagonal, each with its terms [power, input, input]."""
    by_power, height = np.ascontiguousarray(hermite.T), max(1, _PAIRS_AT_ONCE // len(hermite))
    for start in range(0, len(hermite) - 1, height):
        rows, later = slice(start, start + height), slice(start + 1, None)
        yield (rows, later), by_power[:, rows, None] * by_power[:, None, later]


def _mirrored(matrix: Floats) -> Floats:
    above = np.triu(matrix, 1)
    return above + above.T


def _polynomial(terms: Floats, latent: Floats) -> Floats:
    total = np.zeros_like(latent)
    for term in terms[::-1]:
        total += term
        total *= latent
    return total
