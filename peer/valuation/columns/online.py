"""Recursive least squares with forgetting, in information form.

The state is the weighted Gram matrix of [constant, own inputs, target, bought inputs]. The model
of any set of inputs is a solve of its rows, so there is no inverse to update, and none to drift.
A missing input is filled in by its expectation, with its variance. That leaves every model without
it exact, and keeps what was known of it.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from peer.base.types import Floats

Indices = NDArray[np.intp]

# A bought input's coefficient starts as if this many rows had shown it to be 0.
_BOUGHT_PENALTY = 10.0
_JITTER = 1e-9
# A value this many times its column's usual size, such as -999 for "missing", counts for little.
_OUTLIER = 30.0
_INTERVAL_RATE = 0.05
_WIDEST_INTERVAL = 1e3


def learn(gram: Floats, row: Floats, forgetting: float) -> Floats:
    """Take in one row, with NaN for the inputs that are missing."""
    seen = ~np.isnan(row)
    values = row[seen]
    usual = np.maximum(gram.diagonal()[seen] / gram[0, 0], 1)
    excess = max(1.0, float((values**2 / usual).max()) / _OUTLIER**2)
    added = np.outer(values / excess, values / excess)
    if len(values) < len(row):
        added = complete(gram, np.flatnonzero(seen), added)
    return forgetting * gram + added


def complete(gram: Floats, known: Indices, moments: Floats) -> Floats:
    """Extend the `known` columns' moments to the rest, which depend on them as in `gram`."""
    rest = np.delete(np.arange(len(gram)), known)
    slopes, left = _regress(gram, known, rest)
    lift = np.zeros((len(known), len(gram)))
    lift[np.arange(len(known)), known], lift[:, rest] = 1, slopes
    whole = lift.T @ moments @ lift
    whole[rest[:, None], rest] += left * (moments[0, 0] / gram[0, 0])
    return np.asarray((whole + whole.T) / 2)


def estimate(own: Floats, bought: Floats, noise: Floats) -> Floats:
    """Mean moments of [own, bought], from rows in which bought inputs may be NaN.

    `noise` is a lower bound on the variance of each bought input that nothing can explain.
    """
    slopes, residuals = np.zeros((own.shape[1], bought.shape[1])), np.zeros_like(bought)
    seen = ~np.isnan(bought)
    for column, rows in enumerate(seen.T):
        here, values = own[rows], bought[rows, column]
        if len(here) > 2 * own.shape[1]:
            system = here.T @ here + _JITTER * len(here) * np.eye(own.shape[1])
            slopes[:, column] = np.linalg.solve(system, values @ here)
        residuals[rows, column] = values - here @ slopes[:, column]
    together = seen.T.astype(np.float64) @ seen
    # Inputs that are seldom seen together are taken to be unrelated.
    counts = np.maximum(together, np.minimum.outer(together.diagonal(), together.diagonal()) / 4)
    left = _at_least(residuals.T @ residuals / np.maximum(counts, 1), noise)
    lift = np.hstack([np.eye(own.shape[1]), slopes])
    moments = lift.T @ (own.T @ own / len(own)) @ lift
    moments[own.shape[1] :, own.shape[1] :] += left
    return np.asarray(moments)


def retune(gram: Floats, ratios: Floats, noise: Floats) -> Floats:
    """The moments if each bought input kept `ratios` times as much of its signal.

    A decoded input is a posterior mean, so its variance and its covariances scale alike.
    """
    if (ratios == 1).all():
        return gram
    own, bought = np.split(np.arange(len(gram)), [len(gram) - len(ratios)])
    scales = np.r_[np.ones(len(own)), ratios]
    tuned = gram * np.outer(scales, scales)
    tuned[bought, bought] = gram.diagonal()[bought] * ratios
    left = _regress(tuned, own, bought)[1]
    tuned[bought[:, None], bought] += _at_least(left, noise * gram[0, 0]) - left
    return np.asarray(tuned)


def own_error(gram: Floats, target: int) -> float:
    """The mean squared error that the own inputs leave. It is never quite 0."""
    left = _regress(gram, np.arange(target), np.array([target]))[1]
    return max(float(left.item() / gram[0, 0]), _JITTER)


def penalised(gram: Floats, target: int) -> Floats:
    """Add the ridge. That of the own inputs scales with the error, to spare near-exact fits."""
    penalty = np.full(len(gram), _BOUGHT_PENALTY)
    penalty[:target], penalty[target] = max(own_error(gram, target), _JITTER * gram[0, 0]), 0
    return gram + np.diag(penalty)


def fit(system: Floats, target: int, inputs: Indices) -> tuple[Floats, float]:
    """The coefficients of these inputs, and the mean squared error that they leave."""
    cross = system[inputs, target]
    weights = np.linalg.solve(system[inputs[:, None], inputs], cross)
    return weights, max(float(system[target, target] - cross @ weights), 0) / system[0, 0]


def gains(gram: Floats, target: int, groups: Sequence[Indices]) -> Callable[[Sequence[int]], float]:
    """The share of the own model's error that a set of groups should remove from future rows."""
    left = _regress(penalised(gram, target), np.arange(target), np.arange(target, len(gram)))[1]

    def gain(members: Sequence[int]) -> float:
        inputs = np.concatenate([groups[member] for member in members]) - target
        explained = left[0, inputs] @ np.linalg.solve(
            left[inputs[:, None], inputs], left[inputs, 0]
        )
        unexplained = 1 - explained / max(left[0, 0], _JITTER * gram[0, 0])
        return float(np.clip(1 - unexplained * (1 + len(inputs) / gram[0, 0]), 0, 1))

    return gain


def recalibrated(reach: float, *, missed: bool, coverage: float) -> float:
    """An interval's next half-width, in standard errors.

    Its logarithm sums the excess of misses, so while it stays bounded the rate of misses tends to
    1 - coverage, whatever the errors' distribution.
    """
    reach *= np.exp(_INTERVAL_RATE * (missed - (1 - coverage)))
    return min(max(float(reach), 1 / _WIDEST_INTERVAL), _WIDEST_INTERVAL)


def _regress(gram: Floats, known: Indices, rest: Indices) -> tuple[Floats, Floats]:
    """The slopes of `rest` on `known`, and the Gram matrix of what they leave."""
    system = gram[known[:, None], known] + _JITTER * gram[0, 0] * np.eye(len(known))
    cross = gram[known[:, None], rest]
    slopes = np.linalg.solve(system, cross)
    return slopes, gram[rest[:, None], rest] - cross.T @ slopes


def _at_least(covariance: Floats, noise: Floats) -> Floats:
    variances, axes = np.linalg.eigh(covariance - np.diag(noise))
    return np.asarray(covariance - (axes * variances.clip(max=0)) @ axes.T)
