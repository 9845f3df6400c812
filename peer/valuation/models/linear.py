"""Ridge and logistic regression. A ridge predicts as if refitted without any missing input."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from peer.base.types import Floats

Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]

# Penalties for each row, on inputs of unit variance. An infinite one leaves its inputs out.
_STRENGTHS = np.r_[np.inf, 10.0 ** np.arange(2, -8.1, -0.5)]
_LOGISTIC_STRENGTHS = 10.0 ** np.arange(1, -4.1, -0.5)
_JITTER = 1e-9


def centre_and_scale(x: Floats) -> tuple[Floats, Floats]:
    """Each column's mean and standard deviation. A constant or empty column's scale is not 0."""
    counts = np.maximum((~np.isnan(x)).sum(axis=0), 1)
    centre = np.nansum(x, axis=0) / counts
    scale = np.sqrt(np.nansum((x - centre) ** 2, axis=0) / counts)
    return centre, np.where(scale > 1e-13 * np.abs(centre), scale, np.maximum(np.abs(centre), 1))


def patterns(missing: Mask) -> Iterator[tuple[Indices, Mask]]:
    """Each distinct row of a mask, after the places where it stands."""
    if not missing.size or (missing == missing[0]).all():
        yield from [(np.arange(len(missing)), missing[0])] if len(missing) else []
        return
    packed = np.ascontiguousarray(np.packbits(missing, axis=1))
    kinds = np.unique(packed.view(f"V{packed.shape[1]}").ravel(), return_inverse=True)[1]
    order = np.argsort(kinds, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(kinds[order])) + 1):
        yield rows, missing[rows[0]]


@dataclass(frozen=True)
class Ridge:
    """Mean moments of the standardised [inputs, target], from which any subset's fit follows."""

    centre: Floats
    scale: Floats
    moments: Floats
    penalty: Floats  # of each input

    @classmethod
    def fit(cls, x: Floats, y: Floats, penalty: Floats) -> Self:
        table = np.column_stack([x, y])
        centre, scale = centre_and_scale(table)
        shift, moments = _moments((table - centre) / scale)
        return cls(centre + shift * scale, scale, moments, penalty)

    @cached_property
    def used(self) -> Indices:
        return np.flatnonzero(np.isfinite(self.penalty))

    @cached_property
    def weights(self) -> Floats:
        """Of the standardised inputs that are `used`."""
        return np.linalg.solve(self._system, self.moments[self.used, -1])

    def first(self, count: int) -> "Ridge":
        """The fit to so many of the inputs."""
        kept = np.r_[:count, -1]
        moments = self.moments[np.ix_(kept, kept)]
        return Ridge(self.centre[kept], self.scale[kept], moments, self.penalty[:count])

    def predict(self, x: Floats) -> Floats:
        return np.asarray(self._expected(x) @ self.weights * self.scale[-1] + self.centre[-1])

    def fill(self, x: Floats) -> Floats:
        """The inputs, each missing one replaced by what the others imply."""
        filled = np.tile(self.centre[:-1], (len(x), 1))
        filled[:, self.used] += self._expected(x) * self.scale[self.used]
        return np.where(np.isnan(x), filled, x)

    def _expected(self, x: Floats) -> Floats:
        z = (x[:, self.used] - self.centre[self.used]) / self.scale[self.used]
        for rows, missing in patterns(np.isnan(z)):
            gone, seen = np.flatnonzero(missing), np.flatnonzero(~missing)
            if not len(gone):
                continue
            if len(gone) < len(seen):  # both ways agree, so the smaller system is solved
                inverse = self._inverse[gone]
                slopes = -np.linalg.solve(inverse[:, gone], inverse[:, seen]).T
            else:
                slopes = np.linalg.solve(self._system[seen][:, seen], self._system[seen][:, gone])
            z[rows[:, None], gone] = z[rows][:, seen] @ slopes
        return np.asarray(z)

    @cached_property
    def _system(self) -> Floats:
        return self.moments[np.ix_(self.used, self.used)] + np.diag(self.penalty[self.used])

    @cached_property
    def _inverse(self) -> Floats:
        return np.asarray(np.linalg.inv(self._system), np.float64)


def choose_penalty(x: Floats, y: Floats, tiers: Indices, folds: Sequence[Indices]) -> Floats:
    """One cross-validated penalty for each tier of inputs, lowest tier first.

    A tier is left out unless it lowers the error on unseen folds.
    """
    table = np.column_stack([x, y])
    centre, scale = centre_and_scale(table)
    table = np.column_stack([np.ones(len(y)), _novel((table - centre) / scale)[0]])
    grams = np.array([table[rows].T @ table[rows] for rows in folds]) / len(y)
    penalty = np.r_[_JITTER, np.full(len(tiers), np.inf)]
    for tier in np.unique(tiers):
        settled, added = np.flatnonzero(np.isfinite(penalty)), np.flatnonzero(tiers == tier) + 1
        errors = sum(
            _path(grams.sum(axis=0) - test, test, penalty, settled, added) for test in grams
        )
        penalty[added] = _STRENGTHS[np.argmin(errors)]
    return np.asarray(penalty[1:])


def _path(train: Floats, test: Floats, penalty: Floats, settled: Indices, added: Indices) -> Floats:
    """The test error at each strength of the added inputs, from one decomposition."""
    rest = np.append(added, -1)
    cross = train[np.ix_(settled, rest)]
    slopes = np.linalg.solve(train[np.ix_(settled, settled)] + np.diag(penalty[settled]), cross)
    left = train[np.ix_(rest, rest)] - cross.T @ slopes
    variances, axes = np.linalg.eigh(left[:-1, :-1])
    contrasts = np.zeros((len(train), len(_STRENGTHS)))
    shrunk = (left[-1, :-1] @ axes)[:, None] / (variances.clip(min=0)[:, None] + _STRENGTHS)
    contrasts[added], contrasts[-1] = axes @ shrunk, -1
    contrasts[settled] = -slopes @ contrasts[rest]
    return np.asarray((contrasts * (test @ contrasts)).sum(axis=0))


def _novel(table: Floats) -> tuple[Floats, Floats]:
    """Gaps filled from the inputs that have none, and what those leave of the other cells."""
    return _regressed(table, np.append(~np.isnan(table[:, :-1]).any(axis=0), False))


def _regressed(table: Floats, whole: Mask) -> tuple[Floats, Floats]:
    gaps = np.isnan(table)
    holed = np.flatnonzero(gaps.any(axis=0))
    if not len(holed):
        return table, table[:, :0]
    known, filled = np.column_stack([np.ones(len(table)), table[:, whole]]), table.copy()
    total, left = known.T @ known, np.zeros((len(table), len(holed)))
    for columns, missing in patterns(gaps[:, holed].T):
        values = np.nan_to_num(table[:, holed[columns]])
        system = total - known[missing].T @ known[missing] + np.eye(len(total))
        expected = known @ np.linalg.solve(system, known.T @ values)
        filled[:, holed[columns]] = np.where(missing[:, None], expected, values)
        left[:, columns] = np.where(missing[:, None], 0, values - expected)
    return filled, left


def _moments(table: Floats) -> tuple[Floats, Floats]:
    """Means and covariances, where some columns have gaps.

    Such a column is regressed on the whole ones, the target among them. That is the likeliest fit
    for one outage, and stays fair when an outage falls in an unusual season.
    """
    gaps = np.isnan(table)
    holed = np.flatnonzero(gaps.any(axis=0))
    filled, left = _regressed(table, np.asarray(~gaps.any(axis=0)))
    if len(holed):
        filled[:, holed] -= left
    mean = filled.mean(axis=0)
    moments = filled.T @ filled / len(table) - np.outer(mean, mean)
    if len(holed):
        seen = (~gaps[:, holed]).astype(np.float32)
        together = (seen.T @ seen).astype(np.float64)
        # Columns that are seldom seen together are taken to be less related.
        counts = np.maximum(together, np.minimum.outer(*[together.diagonal()] * 2) / 2)
        variances, axes = np.linalg.eigh(left.T @ left / np.maximum(counts, 1))
        moments[np.ix_(holed, holed)] += (axes * np.abs(variances)) @ axes.T
    return mean, moments


@dataclass(frozen=True)
class Logistic:
    """A missing input counts as its mean."""

    centre: Floats
    weights: Floats  # [input, class]
    intercepts: Floats

    @classmethod
    def path(
        cls, x: Floats, y: Indices, classes: int, strengths: Sequence[float] | None = None
    ) -> Iterator[tuple[float, Self]]:
        """The fit at each strength, strongest first. Each starts from the one before."""
        from sklearn.linear_model import LogisticRegression

        centre, scale = centre_and_scale(x)
        # A rare flag would otherwise be stretched until its few rows could be fitted exactly.
        scale = np.where((np.isnan(x) | (x == 0) | (x == 1)).all(axis=0), 0.5, scale)
        z, present = np.nan_to_num((x - centre) / scale), np.unique(y)
        solver = LogisticRegression(warm_start=True, max_iter=200, tol=1e-3)
        for strength in _LOGISTIC_STRENGTHS.tolist() if strengths is None else strengths:
            weights, intercepts = np.zeros((x.shape[1], classes)), np.full(classes, -50.0)
            intercepts[present] = np.log(np.bincount(y)[present] / len(y))
            if len(present) > 1 and x.shape[1]:
                with warnings.catch_warnings():
                    # Validation judges a fit that stopped early, or has a class for each row.
                    warnings.simplefilter("ignore", UserWarning)
                    solver.set_params(C=1 / (strength * len(y))).fit(z, y)
                fitted = present[-len(solver.coef_) :]  # of two classes, only the second is
                intercepts[present] = 0
                weights[:, fitted], intercepts[fitted] = solver.coef_.T, solver.intercept_
            yield strength, cls(centre, weights / scale[:, None], intercepts)

    def predict(self, x: Floats) -> Floats:
        return softmax(np.nan_to_num(x - self.centre) @ self.weights + self.intercepts)


def softmax(scores: Floats) -> Floats:
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    return np.asarray(odds / odds.sum(axis=1, keepdims=True))
