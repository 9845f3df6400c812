"""Recursive least squares with forgetting, in information form.

The state is the weighted Gram matrix of [constant, own inputs, target, bought inputs]. The model
of any set of inputs is a solve of its rows, so there is no inverse to update, and none to drift.
A missing input is filled in by its expectation, with its variance. That leaves every model without
it exact, and keeps what was known of it.
"""

import numpy as np
from numpy.typing import NDArray

from peer.base.types import Floats

Indices = NDArray[np.intp]

# A bought input's coefficient starts as if this many rows had shown it to be 0.
_BOUGHT_PENALTY = 10.0
_JITTER = 1e-9
# A value this many times its column's usual size, such as -999 for "missing", counts for little.
_OUTLIER = 30.0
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


def tamed(rows: Floats) -> Floats:
    """Standardised rows, of which those with a wild value count for as little as in `learn`."""
    return np.asarray(rows / np.maximum(rows**2 / _OUTLIER**2, 1).max(axis=1, keepdims=True))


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


def penalised(gram: Floats, target: int) -> Floats:
    """Add the ridge. That of the own inputs scales with the error, to spare near-exact fits."""
    own_error = _regress(gram, np.arange(target), np.array([target]))[1].item() / gram[0, 0]
    penalty = np.full(len(gram), _BOUGHT_PENALTY)
    penalty[:target], penalty[target] = max(own_error, _JITTER * max(gram[0, 0], 1)), 0
    return gram + np.diag(penalty)


def fit(system: Floats, target: int, inputs: Indices) -> tuple[Floats, float]:
    """The coefficients of these inputs, and the mean squared error that they leave."""
    cross = system[inputs, target]
    weights = np.linalg.solve(system[inputs[:, None], inputs], cross)
    return weights, max(float(system[target, target] - cross @ weights), 0) / system[0, 0]


def recalibrated(reach: float, *, missed: bool, coverage: float, rate: float) -> float:
    """An interval's next width, as a multiple of the model's own.

    Its logarithm sums the excess of misses, so while it stays bounded the rate of misses tends to
    1 - coverage, whatever the errors' distribution.
    """
    reach *= np.exp(rate * (missed - (1 - coverage)))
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
