"""Ridge and logistic regression. A ridge predicts as if refitted without any missing input."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from peer.base.archive import archived
from peer.base.types import Floats

Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]

# Penalties for each row, on inputs of unit variance. An infinite one leaves its inputs out.
_STRENGTHS = np.r_[np.inf, 10.0 ** np.arange(2, -8.1, -0.5)]
_LOGISTIC_STRENGTHS = 10.0 ** np.arange(1, -4.1, -0.5)
_JITTER = 1e-9


def centre_and_scale(x: Floats) -> tuple[Floats, Floats]:
    """Each column's mean and standard deviation. A constant or empty column's scale is not 0."""
    seen = ~np.isnan(x)
    counts = np.maximum(seen.sum(axis=0), 1)
    centre = x.sum(axis=0, dtype=np.float64, where=seen) / counts
    scale = np.sqrt(np.sum((x - centre) ** 2, axis=0, where=seen) / counts)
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


@archived("Ridge")
@dataclass(frozen=True)
class Ridge:
    """Mean moments of the standardised [inputs, target], from which any subset's fit follows."""

    centre: Floats
    scale: Floats
    moments: Floats
    penalty: Floats  # of each input

    @classmethod
    def fit(cls, x: Floats, y: Floats, penalty: Floats) -> Self:
        table = _Table(x, y)
        shift, moments = table.moments()
        return cls(table.centre + shift * table.scale, table.scale, moments, penalty)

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
        z, scores = self._standardised(x), np.empty(len(x))
        gaps = np.isnan(z)
        z[gaps] = 0
        for rows, missing in patterns(gaps):
            scores[rows] = z[rows] @ self._weights_without(missing)
        return np.asarray(scores * self.scale[-1] + self.centre[-1])

    def fill(self, x: Floats) -> Floats:
        """The inputs, each missing one replaced by what the others imply."""
        z = self._standardised(x)
        for rows, missing in patterns(np.isnan(z)):
            part = self._inverse[missing]
            slopes = -np.linalg.solve(part[:, missing], part[:, ~missing])
            z[np.ix_(rows, missing)] = z[np.ix_(rows, ~missing)] @ slopes.T
        filled = np.tile(self.centre[:-1], (len(x), 1))
        filled[:, self.used] += z * self.scale[self.used]
        return np.where(np.isnan(x), filled, x)

    def _standardised(self, x: Floats) -> Floats:
        z = x.take(self.used, axis=1).astype(np.float64, copy=False)
        z -= self.centre[self.used]
        z /= self.scale[self.used]
        return z

    def _weights_without(self, missing: Mask) -> Floats:
        """Both ways agree, so the smaller system is solved."""
        if not missing.any():
            return self.weights
        if 2 * missing.sum() < len(missing):
            part = self._inverse[missing]
            return self.weights - np.linalg.solve(part[:, missing], self.weights[missing]) @ part
        weights, seen = np.zeros(len(missing)), ~missing
        system = self._system[np.ix_(seen, seen)]
        weights[seen] = np.linalg.solve(system, self.moments[self.used[seen], -1])
        return weights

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
    grams = _Table(x, y).grams(folds)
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


class _Table:
    """The columns [1, inputs, target], standardised and with 0 in each gap."""

    def __init__(self, x: Floats, y: Floats) -> None:
        self.centre, self.scale = map(np.append, centre_and_scale(x), centre_and_scale(y[:, None]))
        self._holed = 1 + np.flatnonzero(np.isnan(x).any(axis=0))
        self._whole = np.delete(np.arange(x.shape[1] + 2), self._holed)
        self._gaps = np.isnan(x)[:, self._holed - 1]
        self._values = np.column_stack([np.ones(len(y)), x, y])
        self._values[:, 1:] -= self.centre
        self._values[:, 1:] /= self.scale
        self._values[np.isnan(self._values)] = 0
        self._products = self._values.T @ self._values

    def grams(self, folds: Sequence[Indices]) -> Floats:
        """Each fold's products over all the rows' number. Gaps are filled from whole inputs."""
        holed, known = self._holed, self._whole[:-1]
        slopes = self._slopes(known)
        grams = []
        for rows in folds:
            part = self._values[rows]
            part[:, holed] += self._gaps[rows] * (part[:, known] @ slopes)
            grams.append(part.T @ part)
        return np.asarray(np.array(grams) / len(self._values))

    def moments(self) -> tuple[Floats, Floats]:
        """Means and covariances of all but the first column.

        One that has gaps is regressed on the whole ones, the target among them. That is the
        likeliest fit for one outage, and stays fair when an outage falls in an unusual season.
        """
        holed, whole = self._holed, self._whole
        slopes, moments = self._slopes(whole), self._products / len(self._values)
        moments[holed] = slopes.T @ moments[whole]
        moments[:, holed] = moments[:, whole] @ slopes
        mean = moments[0]
        moments = moments - np.outer(mean, mean)
        if len(holed):
            seen = (~self._gaps).astype(np.float64)
            left = (self._values[:, holed] - self._values[:, whole] @ slopes) * seen
            together, products = seen.T @ seen, left.T @ left
            # Columns that are seldom seen together are taken to be less related.
            counts = np.maximum(together, np.minimum.outer(*[together.diagonal()] * 2) / 2)
            variances, axes = np.linalg.eigh(products / np.maximum(counts, 1))
            moments[np.ix_(holed, holed)] += (axes * np.abs(variances)) @ axes.T
        return mean[1:], moments[1:, 1:]

    def _slopes(self, known: Indices) -> Floats:
        """[known, holed]: each column that has gaps, regressed on these where it has none."""
        slopes = np.empty((len(known), len(self._holed)))
        for columns, missing in patterns(self._gaps.T):
            unseen = self._values[np.ix_(missing, known)]
            system = self._products[np.ix_(known, known)] - unseen.T @ unseen + np.eye(len(known))
            cross = self._products[np.ix_(known, self._holed[columns])]
            slopes[:, columns] = np.linalg.solve(system, cross)
        return slopes


@archived("Logistic")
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
