"""The gain of any set of sellers at any rung, predicted from their previews."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from peer.base.types import Floats
from peer.valuation.columns.preview import Preview

# Finer levels may at most double a correlation, whatever a seller's table of levels claims.
_MOST_REFINEMENT = 2.0
_PRIOR_VARIANCES = np.geomspace(1e-6, 1e2, 33)
_ASSUMED_ROWS = 100
_TINY = 1e-9
_PAIRS_AT_ONCE = 2**13  # whose terms stay in the processor's cache


class Gains:
    """Moments of all previews together. Each rung's are derived once, on first use."""

    def __init__(self, residual: Floats, previews: Sequence[Preview]) -> None:
        self._previews = previews
        ends = np.cumsum([preview.novel.shape[1] for preview in previews])
        self._starts = np.append(0, ends[:-1])
        self._inputs = np.split(np.arange(ends[-1]), ends[:-1])
        loadings = np.hstack([preview.loadings for preview in previews])
        self._explained = loadings.T @ loadings
        novel, self._measured, with_residual, self._rows = _correlations(residual, previews)
        shown = [preview.rung for preview in previews]
        noise = self._noise(shown)
        signal = novel - noise
        self._with_residual = _shrink(signal, noise, with_residual, self._rows)
        self._latent = _invert_series(self._hermite(shown), signal + self._explained)
        self._moments: dict[tuple[float, ...], tuple[Floats, Floats]] = {}

    def gain(self, rungs: Mapping[int, float]) -> float:
        """The share of the learner's loss that these sellers remove, each at its rung."""
        if not rungs:
            return 0.0
        sellers, top = sorted(rungs), max(rungs.values())
        levels = tuple(rungs.get(seller, top) for seller in range(len(self._previews)))
        if levels not in self._moments:
            self._moments[levels] = self._coarsened(levels)
        covariance, with_residual = self._moments[levels]
        inputs = np.concatenate([self._inputs[seller] for seller in sellers])
        target = with_residual[inputs]
        return float(target @ np.linalg.solve(covariance[inputs[:, None], inputs], target))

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

    def _coarsened(self, rungs: Sequence[float]) -> tuple[Floats, Floats]:
        """As `_at`. Below its preview, a joint code is taken as that preview with more noise.

        Its columns then move together, so they cannot each keep their own link with the residual.
        """
        pairs = list(zip(self._previews, rungs, strict=True))
        taken = [max(rung, p.rung) if p.books[rung].joint else rung for p, rung in pairs]
        covariance, with_residual = self._at(taken)
        ratios = [
            p.books[rung].kept.sum() / p.books[at].kept.sum()
            for (p, rung), at in zip(pairs, taken, strict=True)
        ]
        owners = np.repeat(np.arange(len(pairs)), [len(inputs) for inputs in self._inputs])
        fade = np.sqrt(np.minimum(ratios, 1))[owners]
        faded = np.where(owners[:, None] == owners, 1, np.outer(fade, fade))
        return covariance * faded, with_residual * fade

    def _at(self, rungs: Sequence[float]) -> tuple[Floats, Floats]:
        """The inputs' covariance given the own inputs, and their covariance with the residual."""
        lift = np.concatenate(list(map(_lift, self._previews, rungs)))
        noise = self._noise(rungs)
        signal = _series(self._hermite(rungs), self._latent)
        np.fill_diagonal(signal, 1 - np.diag(noise))
        signal -= self._explained * np.outer(lift, lift)
        target = self._with_residual * lift
        # Sampling error can leave moments that no data could have, and gains above 1.
        joint = np.block([[signal, target[:, None]], [target, np.ones(1)]])
        variances, axes = np.linalg.eigh(joint)
        joint = (axes * variances.clip(min=0)) @ axes.T
        covariance = joint[:-1, :-1] + noise
        coverage = np.concatenate([preview.coverage for preview in self._previews])
        gaps = np.diag(covariance) * (1 / np.maximum(coverage, _TINY) - 1)
        # A difference between inputs that is below their sampling error is not to be relied on.
        doubt = 0.25 * lift**2 / np.sqrt(self._rows) + _TINY
        return covariance + np.diag(gaps + doubt), joint[:-1, -1] / np.sqrt(joint[-1, -1])

    def _noise(self, rungs: Sequence[float]) -> Floats:
        noise = np.zeros_like(self._explained)
        for preview, inputs, rung in zip(self._previews, self._inputs, rungs, strict=True):
            spread = np.sqrt(_variance(preview, rung))
            share = preview.books[rung].shared_noise / np.outer(spread, spread)
            noise[inputs[:, None], inputs] = np.kron(preview.shared, share)
        return noise

    def _hermite(self, rungs: Sequence[float]) -> Floats:
        return np.vstack(
            [
                np.tile(
                    preview.books[rung].hermite / np.sqrt(_variance(preview, rung))[:, None],
                    (len(preview.shared), 1),
                )
                for preview, rung in zip(self._previews, rungs, strict=True)
            ]
        )


def _variance(preview: Preview, rung: float) -> Floats:
    """The variance of each column's mean over a step, where one cell's is 1."""
    return np.asarray(1 - preview.books[rung].noise * (1 - np.diag(preview.shared).max()))


def _lift(preview: Preview, rung: float) -> Floats:
    """How much more each input correlates with anything else at `rung` than in the preview."""
    shown, sold = preview.books[preview.rung], preview.books[rung]
    lift = np.minimum(np.sqrt(sold.kept / shown.kept), _MOST_REFINEMENT * sold.keep / shown.keep)
    averaging = np.sqrt(_variance(preview, preview.rung) / _variance(preview, rung))
    return np.tile(lift * averaging, len(preview.shared))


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
    return np.vstack([_polynomial(terms, latent[rows]) for rows, terms in _pair_terms(hermite)])


def _invert_series(hermite: Floats, correlation: Floats) -> Floats:
    """By bisection, the latent correlations that would show as these."""
    latent = np.zeros_like(correlation)
    for rows, terms in _pair_terms(hermite):
        for halving in range(1, 12):
            latent[rows] += (
                np.sign(correlation[rows] - _polynomial(terms, latent[rows])) / 2**halving
            )
    return latent


def _pair_terms(hermite: Floats) -> Iterator[tuple[slice, Floats]]:
    """The coefficients [power, input, input] of each pair's series, a few rows at a time."""
    by_power, height = np.ascontiguousarray(hermite.T), max(1, _PAIRS_AT_ONCE // len(hermite))
    for start in range(0, len(hermite), height):
        rows = slice(start, start + height)
        yield rows, by_power[:, rows, None] * by_power[:, None]


def _polynomial(terms: Floats, latent: Floats) -> Floats:
    total = np.zeros_like(latent)
    for term in terms[::-1]:
        total += term
        total *= latent
    return total
